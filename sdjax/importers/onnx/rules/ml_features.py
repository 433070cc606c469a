"""The scalers, encoders and other feature preprocessing of ai.onnx.ml."""

import math

import numpy as np

from sdjax.importers.onnx.registry import ML, Floats, Ints, OnnxBuilder, Strings, rule
from sdjax.importers.onnx.rules.ml_models import either, floats
from sdjax.ir.dtypes import STRING, HostArray, as_strings, is_float
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import Value


@rule("ArrayFeatureExtractor", 1, ML)
def array_feature_extractor(b: OnnxBuilder, x: Value, indices: Value) -> Value:
    return b("gather", b("as_rows", x), b("reshape", indices, (-1,)), -1)


@rule("Binarizer", 1, ML)
def binarizer(b: OnnxBuilder, x: Value, *, threshold: float = 0.0) -> Value:
    return b("cast_like", b("gt", x, threshold), x)


@rule("Scaler", 1, ML)
def scaler(b: OnnxBuilder, x: Value, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Value:
    return b("cast", b("mul", b("sub", x, floats(b, offset)), floats(b, scale)), "float32")


@rule("Normalizer", 1, ML)
def normalizer(b: OnnxBuilder, x: Value, *, norm: str = "MAX") -> Value:
    return b("normalize_rows", b("cast", x, "float32"), norm)


@rule("Imputer", 1, ML)
def imputer(
    b: OnnxBuilder,
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    if bool(imputed_value_floats) == bool(imputed_value_int64s):
        raise ValueError("it needs either floats or integers as its imputed values")
    if imputed_value_floats:
        values, replaced = floats(b, imputed_value_floats), replaced_value_float
    else:
        values, replaced = b.constant(np.array(imputed_value_int64s, np.int64)), replaced_value_int64
    missing = b("is_nan", x) if math.isnan(replaced) else b("eq", x, replaced)
    return b("where", missing, b("cast_like", values, x), x)


@rule("FeatureVectorizer", 1, ML)
def feature_vectorizer(b: OnnxBuilder, *inputs: Value, inputdimensions: Ints) -> Value:
    return b("concat", *(b("fit_columns", x, width) for x, width in zip(inputs, inputdimensions, strict=True)), axis=1)


def _positions(b: OnnxBuilder, x: Value, keys: HostArray) -> Value:
    return b("text_position_in" if keys.dtype == STRING else "position_in", x, b.constant(keys))


@rule("OneHotEncoder", 1, ML)
def one_hot_encoder(
    b: OnnxBuilder, x: Value, *, cats_int64s: Ints = (), cats_strings: Strings = (), zeros: int = 1
) -> Value:
    keys = either(cats_int64s, cats_strings)
    positions = _positions(b, x if cats_strings else b("cast", x, "int64"), keys)
    return b("mark_categories", positions, len(keys), allow_unknown=bool(zeros))


def _mapped(b: OnnxBuilder, x: Value, keys: HostArray, values: HostArray, default: object) -> Value:
    if len(keys) != len(values):
        raise ValueError(f"it has {len(keys)} keys and {len(values)} values")
    values = np.append(values, np.array(default, values.dtype))
    if values.dtype == STRING or not (b.type(x).dtype == keys.dtype == np.int64 and _are_dense(keys)):
        return b("gather", b.constant(values), _positions(b, x, keys))
    # A table needs no search. An isolation forest has two such maps for each tree.
    below, above = int(keys.min()) - 1, int(keys.max()) + 1
    positions = {key: position for position, key in enumerate(keys.tolist())}
    table = values[[positions.get(key, -1) for key in range(below, above + 1)]]
    return b("gather", b.constant(table), b("sub", b("minimum", b("maximum", x, below), above), below))


def _are_dense(keys: HostArray) -> bool:
    return keys.size > 0 and -4 * keys.size < keys.min() and keys.max() < 4 * keys.size


@rule("CategoryMapper", 1, ML)
def category_mapper(
    b: OnnxBuilder,
    x: Value,
    *,
    cats_int64s: Ints = (),
    cats_strings: Strings = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Value:
    if (dtype := b.type(x).dtype) is None:
        raise UnsupportedError("on a tensor of which it is not known whether it holds strings")
    ints, strings = np.array(cats_int64s, np.int64), as_strings(cats_strings)
    if dtype == STRING:
        return _mapped(b, x, strings, ints, default_int64)
    return _mapped(b, x, ints, strings, default_string)


@rule("LabelEncoder", 1, ML)
def label_encoder_1(
    b: OnnxBuilder, x: Value, *, classes_strings: Strings = (), default_int64: int = -1, default_string: str = "_Unused"
) -> Value:
    ints = range(len(classes_strings))
    return category_mapper(
        b, x, cats_int64s=ints, cats_strings=classes_strings, default_int64=default_int64, default_string=default_string
    )


def _the_one(what: str, tensor: HostArray | None, floats: Floats, ints: Ints, strings: Strings) -> HostArray:
    given: list[HostArray] = [np.array(floats, np.float32), np.array(ints, np.int64), as_strings(strings)]
    given = [each for each in given if each.size] + ([] if tensor is None else [tensor.ravel()])
    if len(given) != 1:
        raise ValueError(f"it has {len(given)} lists of {what}, not one")
    return given[0]


@rule("LabelEncoder", 2, ML)
def label_encoder(
    b: OnnxBuilder,
    x: Value,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: HostArray | None = None,
    keys_floats: Floats = (),
    keys_int64s: Ints = (),
    keys_strings: Strings = (),
    keys_tensor: HostArray | None = None,
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_strings: Strings = (),
    values_tensor: HostArray | None = None,
) -> Value:
    keys = _the_one("keys", keys_tensor, keys_floats, keys_int64s, keys_strings)
    values = _the_one("values", values_tensor, values_floats, values_int64s, values_strings)
    default = default_string if values.dtype == STRING else default_float if is_float(values.dtype) else default_int64
    return _mapped(b, x, keys, values, default if default_tensor is None else default_tensor.item())


@rule("DictVectorizer", 1, ML)
def dict_vectorizer(b: OnnxBuilder, x: Value, *, int64_vocabulary: Ints = (), string_vocabulary: Strings = ()) -> Value:
    return b("map_row", x, b.constant(either(int64_vocabulary, string_vocabulary)))


@rule("CastMap", 1, ML)
def cast_map(
    b: OnnxBuilder, x: Value, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Value:
    dtype = {"TO_FLOAT": "float32", "TO_INT64": "int64", "TO_STRING": "string"}.get(cast_to)
    if dtype is None or map_form not in ("DENSE", "SPARSE"):
        raise ValueError(f"it has cast_to={cast_to!r} and map_form={map_form!r}")
    return b("map_row", x, b("range", 0, max_map) if map_form == "SPARSE" else None, dtype)
