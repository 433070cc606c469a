"""The forms of ai.onnx.ml and of the string ops that skl2onnx's usual exports and ONNX's node tests leave out."""

import io

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import sdjax
from tests.importers.onnx.making import model, node, run_in_onnxruntime
from tests.ops.harness import floats, ints

DOMAINS = {"ml": "ai.onnx.ml", "ms": "com.microsoft", "": ""}


def one_node(op, inputs, attributes):
    prefix, _, op = op.rpartition(".")
    feeds = {f"x{n}": x for n, x in enumerate(inputs)}
    outputs = "y z" if "Classifier" in op or op == "StringSplit" else "y"
    proto = model([node(op, " ".join(feeds), outputs, domain=DOMAINS[prefix], **attributes)], feeds, outputs, opset=20)
    version = {"TreeEnsemble": 5, "LabelEncoder": 1 if "classes_strings" in attributes else 4}.get(op, 3)
    proto.opset_import.extend([helper.make_opsetid("ai.onnx.ml", version), helper.make_opsetid("com.microsoft", 1)])
    return proto, feeds


def call(op, *inputs, **attributes):
    return pytest.param(op, inputs, attributes, id=op)


def text(*words):
    return np.array(words, object)


def listed(*shape, **options):
    return floats(*shape, **options).ravel().tolist()


ROWS = np.float32(
    [[0, 1, np.nan], [1, np.nan, 0], [np.nan, 0, 1], [-1, 2, 2], [2, -1, -1], [0, 0, 0], [1, 1, 1], [1e-45, 0, 1]]
)
MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]


def stumps(prefix, targets, weights):
    """Twelve trees of one test each: every mode, with NaN sent either way. Their ids are not their positions."""
    return {
        "nodes_treeids": np.repeat(np.arange(12), 3).tolist(),
        "nodes_nodeids": [0, 9, 4] * 12,
        "nodes_modes": [name for mode in MODES * 2 for name in (f"BRANCH_{mode}", "LEAF", "LEAF")],
        "nodes_featureids": np.repeat(np.arange(12) % 3, 3).tolist(),
        "nodes_values": [0.0] * 36,
        "nodes_truenodeids": [4, 0, 0] * 12,
        "nodes_falsenodeids": [9, 0, 0] * 12,
        "nodes_missing_value_tracks_true": [0] * 18 + [1] * 18,
        f"{prefix}_treeids": np.repeat(np.arange(12), 2).tolist(),
        f"{prefix}_nodeids": [4, 9] * 12,
        f"{prefix}_ids": np.resize(targets, 24).tolist(),
        f"{prefix}_weights": weights,
    }


def regressor(**attributes):
    return call("ml.TreeEnsembleRegressor", ROWS, **stumps("target", [0, 1, 1], listed(24)), n_targets=2, **attributes)


def classifier(targets, weights, labels, **attributes):
    return call(
        "ml.TreeEnsembleClassifier", ROWS, **stumps("class", targets, weights), classlabels_int64s=labels, **attributes
    )


def tensor(values, dtype="float64"):
    return numpy_helper.from_array(np.array(values, dtype))


ENSEMBLE = {
    "tree_roots": [0, 2],
    "nodes_modes": tensor([6, 1, 6], "uint8"),
    "nodes_featureids": [0, 1, 2],
    "nodes_splits": tensor([0, 0.5, 0]),
    "nodes_truenodeids": [1, 0, 3],
    "nodes_trueleafs": [0, 1, 1],
    "nodes_falsenodeids": [2, 1, 4],
    "nodes_falseleafs": [1, 1, 1],
    "nodes_missing_value_tracks_true": [1, 0, 0],
    "membership_values": tensor([1, -1, 0, np.nan, 2, 1, np.nan]),
    "leaf_targetids": [0, 1, 1, 0, 1],
    "leaf_weights": tensor([1, 2, -3, 4, 5]),
    "n_targets": 2,
}
X, WORDS = floats(6, 3), text("b", "zz", "a", "")
SENTENCES = text("Ab abc,  é_1 x", "", "a;b c")
TOKENS = {"mark": 0, "mincharnum": 1, "pad_value": "#"}
GRAMS = {
    "ngram_counts": [0, 2],
    "ngram_indexes": [3, 0, 1, 2],
    "min_gram_length": 1,
    "max_gram_length": 2,
    "max_skip_count": 2,
}
CALLS = [
    regressor(base_values=[1.0, 2.0]),
    regressor(aggregate_function="MIN"),
    regressor(aggregate_function="MAX", base_values=[1.0, 2.0], post_transform="SOFTMAX"),
    regressor(aggregate_function="AVERAGE", post_transform="SOFTMAX_ZERO"),
    classifier([0], listed(24), [0, 1], post_transform="LOGISTIC", base_values=[0.3]),
    classifier([0], listed(24), [0, 1]),
    classifier([0], listed(24, low=0, high=1 / 12), [4, 5]),
    classifier([0, 1, 2], listed(24, low=0), [4, 5, 6], post_transform="LOGISTIC", base_values=[0.3, 0.0, -1.0]),
    *(call("ml.TreeEnsemble", ROWS[:-1].astype("f8"), **ENSEMBLE, aggregate_function=how) for how in range(4)),
    call("ml.LinearClassifier", X, coefficients=listed(3), intercepts=[0.5], classlabels_strings=["no", "yes"]),
    call("ml.LinearClassifier", ints(3), coefficients=listed(9), intercepts=listed(3), classlabels_ints=[3, 2, 1]),
    call("ml.LinearRegressor", X, coefficients=listed(6), targets=2, post_transform="SOFTMAX"),
    call("ml.SVMClassifier", X, coefficients=listed(9), rho=[0.5], classlabels_ints=[3, 2, 1], kernel_params=[0.0] * 3),
    call("ml.SVMRegressor", X, coefficients=listed(3), rho=[0.5], one_class=1, kernel_params=[0.0] * 3),
    call("ml.Imputer", ints(4, 3, low=0, high=3, dtype="i8"), imputed_value_int64s=[7, 8, 9], replaced_value_int64=1),
    call("ml.Binarizer", X, threshold=0.5),
    call("ml.Normalizer", np.int64([[0, 0], [-3, -4], [3, -4]]), norm="MAX"),
    call("ml.Scaler", floats(3).astype("f8"), offset=[1.0], scale=[3.0]),
    call("ml.FeatureVectorizer", X, floats(6, 1), inputdimensions=[2, 3]),
    call("ml.ArrayFeatureExtractor", WORDS, np.int64([[2], [0]])),
    call("ml.OneHotEncoder", np.float32([[1.7, 4], [9, -2]]), cats_int64s=[4, -2, 1]),
    call("ml.CategoryMapper", WORDS, cats_strings=["a", "b"], cats_int64s=[5, 6], default_int64=9, default_string="?"),
    call(
        "ml.CategoryMapper",
        np.int64([6, 0]),
        cats_strings=["a", "b"],
        cats_int64s=[5, 6],
        default_int64=9,
        default_string="?",
    ),
    call("ml.LabelEncoder", np.int64([1, 2, 0]), classes_strings=["a", "b"], default_string="?", default_int64=0),
    *(
        call(
            "ml.LabelEncoder",
            np.int64([*range(-4, 7), -(2**63), 2**63 - 1]),
            keys_int64s=keys,
            values_floats=listed(len(keys)),
        )
        for keys in ([4, -2, 0, 1], [4, -2, 1000], [*range(-300, 300, 5)])
    ),
    call("ml.LabelEncoder", ROWS, keys_floats=[np.nan, 2.0, -1.0], values_strings=["none", "two", "less"]),
    call(
        "StringNormalizer",
        text("The", "Straße", "ÉCOLE", "the"),
        stopwords=["THE"],
        case_change_action="UPPER",
        locale="C.UTF-8",
    ),
    call("StringSplit", SENTENCES, maxsplit=1),
    call("StringSplit", SENTENCES, delimiter=" "),
    call("ms.Tokenizer", SENTENCES, **TOKENS, tokenexp=r"\w+"),
    call("ms.Tokenizer", SENTENCES, **TOKENS, tokenexp=r"(\w)\w+"),
    call("ms.Tokenizer", SENTENCES[None], **TOKENS, tokenexp="a|ab|abc"),
    call("ms.Tokenizer", SENTENCES, **TOKENS | {"mark": 1, "mincharnum": 2}, separators=[" ", "[,;]"]),
    call("ms.Tokenizer", SENTENCES, **TOKENS, separators=[""]),
    call("ms.Tokenizer", SENTENCES, **TOKENS, tokenexp="."),
    call(
        "TfIdfVectorizer",
        ints(3, 9, low=0, high=3),
        mode="TFIDF",
        pool_int64s=[1, 2, 0, 1, 2, 2],
        weights=listed(4),
        **GRAMS,
    ),
    call("TfIdfVectorizer", text(*"abcabb"), mode="IDF", pool_strings=list("abacbb"), weights=listed(4), **GRAMS),
    call("CastLike", text("1.5", "-INF"), np.float32([0])),
    call("GatherElements", WORDS, np.int64([2, -4])),
    call("ScatterND", WORDS, np.int64([[1]]), text("new")),
    call("Compress", WORDS, np.array([True, False, True])),
    call("Unique", text("b", "a", "b")),
    call("OneHot", np.int64([1, -1]), np.array(3), text("off", "on")),
]


@pytest.mark.sample(3)
@pytest.mark.parametrize(("op", "inputs", "attributes"), CALLS)
def test_as_onnxruntime(op, inputs, attributes):
    proto, feeds = one_node(op, inputs, attributes)
    results = sdjax.import_onnx(proto).output(feeds).values()
    for actual, expected in zip(results, run_in_onnxruntime(proto, feeds), strict=True):
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)


def test_strings_are_padded_with_empty_ones():
    proto, feeds = one_node("Pad", [WORDS[None], np.int64([0, 1, 1, -2])], {})
    assert sdjax.import_onnx(proto).output(feeds)["y"].tolist() == [["", "b", "zz"], ["", "", ""]]


def test_a_lone_score_is_transformed_too():
    """ONNX Runtime leaves this one as it is, against the specification."""
    proto, feeds = one_node("ml.LinearRegressor", [X], {"coefficients": [1.0, 0.0, 0.0], "post_transform": "LOGISTIC"})
    np.testing.assert_allclose(sdjax.import_onnx(proto).output(feeds)["y"], 1 / (1 + np.exp(-X[:, :1])), rtol=1e-6)


@pytest.mark.parametrize(
    "pattern",
    [
        r"\w+",
        r"[^\W\d]+",
        r"\pL+",
        r"[\p{Lu}\d]\P{N}*",
        "[[:alpha:]]+[[:^digit:]]?",
        r"(?i)É\S*",
        r"a.*$\s?",
        r"\Qa.b\E",
        r"[]a[]+",
        r"\x{e9}\b.*",
        r"(?<first>a)\z",
        "a{,2}",
        r"[+--]",
    ],
)
def test_patterns_mean_what_they_do_in_re2(pattern):
    words = text("a", "ab_1", "é", "éa", "Éa", "٣", "a\n", "a.b", "a[]", "", "1é", "a{,2}", "aa", ",")
    proto, feeds = one_node("RegexFullMatch", [words], {"pattern": pattern})
    (expected,) = run_in_onnxruntime(proto, feeds)
    assert expected.any() and sdjax.import_onnx(proto).output(feeds)["y"].tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("op", "fed", "attributes"),
    [
        ("DictVectorizer", {"b": 2.5, "other": 1.0, "a": -1.0}, {"string_vocabulary": ["a", "c", "b"]}),
        ("DictVectorizer", {7: 2.5}, {"int64_vocabulary": [1, 7]}),
        ("CastMap", {3: 2.5, 1: -1.5}, {"cast_to": "TO_INT64", "map_form": "DENSE", "max_map": 1}),
        ("CastMap", {3: 2.5, 1: -1.5}, {"cast_to": "TO_FLOAT", "map_form": "SPARSE", "max_map": 5}),
    ],
)
def test_a_fed_dict_becomes_a_row(op, fed, attributes):
    proto, _ = one_node(f"ml.{op}", [X], attributes)
    keys = onnx.TensorProto.STRING if "a" in fed else onnx.TensorProto.INT64
    proto.graph.input[0].type.CopyFrom(helper.make_map_type_proto(keys, helper.make_tensor_type_proto(1, [])))
    (expected,) = run_in_onnxruntime(proto, {"x0": fed})
    np.testing.assert_array_equal(sdjax.import_onnx(proto).output({"x0": fed})["y"], expected, strict=True)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"nodes_truenodeids": [0, 0, 0] * 12}, "has a cycle"),
        ({"nodes_truenodeids": [5, 0, 0] * 12}, "tree 0 has no node 5"),
        ({"nodes_values": [0.0]}, "differ in length"),
        ({"n_targets": 1}, "no target 1"),
        ({"n_targets": 2**40}, "bytes"),
        ({"nodes_colour": 1}, "attribute 'nodes_colour'"),
    ],
)
def test_a_broken_forest_is_refused(change, complaint):
    op, inputs, attributes = regressor().values
    with pytest.raises(sdjax.SdjaxError, match=complaint):
        sdjax.import_onnx(one_node(op, inputs, attributes | change)[0])


@pytest.mark.parametrize(
    ("op", "x", "attributes", "complaint"),
    [
        ("ml.TreeEnsemble", ROWS[:, :2].astype("f8"), ENSEMBLE, "reads 3 features, but the rows of .* have 2"),
        ("ml.OneHotEncoder", WORDS, {"cats_strings": ["a", "b"], "zeros": 0}, "category that it does not know"),
        ("RegexFullMatch", WORDS, {"pattern": r"\p{Greek}"}, "Greek"),
    ],
)
def test_what_cannot_be_answered_raises(op, x, attributes, complaint):
    proto, feeds = one_node(op, [x], attributes)
    with pytest.raises(sdjax.SdjaxError, match=complaint):
        sdjax.import_onnx(proto).output(feeds)


def test_an_image_that_is_cut_short_decodes_as_empty():
    from PIL import Image

    pixels = ints(9, 7, 3, low=0, high=256, dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    for data, expected in ((file.getvalue(), pixels), (file.getvalue()[:99], pixels[:0, :0])):
        proto, feeds = one_node("ImageDecoder", [np.frombuffer(data, np.uint8)], {})
        np.testing.assert_array_equal(sdjax.import_onnx(proto).output(feeds)["y"], expected, strict=True)
