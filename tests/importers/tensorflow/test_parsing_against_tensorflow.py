"""Serving signatures that take `tf.Example` records or encoded images, against TensorFlow."""

import base64
import io
import itertools

import numpy as np
import pytest
from PIL import Image

import sdjax
from sdjax.ops.image.decoding import decode_image
from tests.importers.tensorflow.oracle import assert_same, compare_saved, normal, text, tf, whole

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("ignore")]


def saved(folder, function, shape=(None,), module=None):
    signature = tf.function(function, input_signature=[tf.TensorSpec(shape, tf.string, "x")], autograph=False)
    tf.saved_model.save(module or tf.Module(), str(folder), signature)
    return folder


def record(**features):
    fields = {bytes: "bytes_list", float: "float_list", int: "int64_list"}
    given = {key: {fields[type(each[0])]: {"value": each}} if each else {} for key, each in features.items()}
    return tf.train.Example(features={"feature": given}).SerializeToString()


def records():
    return text(
        record(age=[3.0, 4.5], ids=[1, -(2**40), 5, 6], city=[b"\xff\x00"], tags=[b"a", b"b"], other=[1]),
        record(age=[1.0, 2.0], tags=[]),
        record(age=[0.0, 0.0], ids=[7, 8]) + record(age=[5.0, 6.0], tags=[b"c"]),  # two messages in a row merge
    )


def flattened(parsed):
    return {str(n): x for n, x in enumerate(tf.nest.flatten(parsed, expand_composites=True))}


@pytest.mark.parametrize("parser", ["parse_example", "parse_single_example"])
def test_features_of_every_kind(parser, tmp_path):
    io = tf.io

    def parse(x):
        first = {
            "age": io.FixedLenFeature([2, 1], tf.float32),
            "city": io.FixedLenFeature([], tf.string, "none"),
            "ids": io.FixedLenSequenceFeature([2], tf.int64, allow_missing=True, default_value=-1),
            "tags": io.VarLenFeature(tf.string),
            "absent": io.VarLenFeature(tf.float32),
        }
        second = {
            "age": io.VarLenFeature(tf.float32),
            "ids": io.RaggedFeature(tf.int64, row_splits_dtype=tf.int32),
            "tags": io.RaggedFeature(tf.string),
            "absent": io.FixedLenFeature([2], tf.int64, [4, 5]),
        }
        return flattened([getattr(io, parser)(x, features) for features in (first, second)])

    single = parser == "parse_single_example"
    feeds = [np.array(each, object) for each in records()] if single else [records(), records()[1:2], records()[:0]]
    compare_saved(saved(tmp_path, parse, () if single else (None,)), *({"x": x} for x in feeds))


def test_the_older_ops(tmp_path):
    def parse(x):
        common = {"dense_defaults": [[0.0, 0.0]], "sparse_types": [tf.int64, tf.string], "dense_shapes": [[2]]}
        keys = {"sparse_keys": ["ids", "tags"], "dense_keys": ["age"]}
        batch = tf.raw_ops.ParseExample(serialized=x, names=tf.constant([], tf.string), **keys, **common)
        return flattened([batch, tf.raw_ops.ParseSingleExample(serialized=x[0], num_sparse=2, **keys, **common)])

    compare_saved(saved(tmp_path, parse), {"x": records()})


def test_a_model_behind_records_has_gradients_and_names_a_bad_record(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(normal(2, 3))

    def predict(x):
        return {"y": tf.io.parse_example(x, {"age": tf.io.FixedLenFeature([2], tf.float32)})["age"] @ module.w}

    sd = compare_saved(saved(tmp_path, predict, module=module), {"x": records()})
    (gradient,) = sd.calculate_gradients({"x": records()}, cotangents={"y": np.ones((3, 3))}).values()
    assert_same(gradient, np.float32([[9] * 3, [12.5] * 3]))
    bad = {
        "no default": record(),
        "2 values": record(age=[1.0]),
        "float_list": record(age=[1, 2]),
        "no serial": b"\xff",
    }
    for words, data in bad.items():
        with pytest.raises(sdjax.ArgumentError, match=words):
            sd.output({"x": text(records()[0], data)})


def encoded(format, mode="RGB", size=(35, 21), frames=1, **options):
    pixels = whole(frames, *size, 4, high=256, dtype=np.uint8)
    first, *others = (Image.fromarray(each).convert("RGB" if mode == "P" else mode).convert(mode) for each in pixels)
    first.save(
        file := io.BytesIO(), format, **options, **({"save_all": True, "append_images": others} if others else {})
    )
    return file.getvalue()


def decoders():
    """Each op's attributes, and the files to try it on."""
    jpegs = [encoded("JPEG", subsampling=n, size=size) for n in range(3) for size in ((35, 21), (32, 48))]
    jpegs += [encoded("JPEG", "L"), encoded("JPEG", progressive=True)]
    pngs = [encoded("PNG", mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")] + [
        encoded("PNG", "P", transparency=3)
    ]
    pngs.append(tf.io.encode_png(whole(5, 4, 1, high=2**16, dtype=np.uint16)).numpy())
    gifs, bmps = (
        [encoded("GIF", "P", frames=n) for n in (1, 3)],
        [encoded("BMP", mode) for mode in ("RGB", "RGBA", "L")],
    )
    jpeg_options = [{"ratio": 2}, {"ratio": 4}, {"fancy_upscaling": False}, {"dct_method": "INTEGER_ACCURATE"}]
    for options in [{}, {"channels": 1}, {"channels": 3}, *jpeg_options]:
        yield "DecodeJpeg", options, jpegs + pngs[:1] + gifs[:1] * ("channels" not in options)
    for channels, dtype in itertools.product((0, 1, 3, 4), (tf.uint8, tf.uint16)):
        yield "DecodePng", {"channels": channels, "dtype": dtype}, pngs
    yield "DecodeGif", {}, gifs + pngs[:1]
    for channels in (0, 3, 4):
        yield "DecodeBmp", {"channels": channels}, bmps
    for dtype, expand in ((tf.uint8, True), (tf.float32, False), (tf.uint16, True)):
        yield "DecodeImage", {"dtype": dtype, "expand_animations": expand}, [jpegs[4], pngs[1], *gifs, bmps[0]]


def test_images_have_the_pixels_that_tensorflow_gives():
    for op, options, files in decoders():
        with tf.Graph().as_default() as graph:
            getattr(tf.raw_ops, op)(contents=tf.compat.v1.placeholder(tf.string, (), "x"), name="y", **options)
        sd = sdjax.import_tensorflow(graph.as_graph_def().SerializeToString())
        for number, data in enumerate(files):
            expected = getattr(tf.raw_ops, op)(contents=data, **options).numpy()
            found = sd.output({"x": np.array(data, object)})["y"]
            np.testing.assert_allclose(found, expected, 1e-6, err_msg=f"{op} {options} {number}", strict=True)
        for data in (b"", b"text", files[0][: len(files[0]) // 2]):
            with pytest.raises(sdjax.ArgumentError, match="needs a whole"):
                sd.output({"x": np.array(data, object)})


def test_a_signature_that_maps_over_encoded_images(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(normal(3, 2))

    def pixels(data):
        image = tf.io.decode_image(data, channels=3, expand_animations=False)
        return tf.image.resize(tf.image.convert_image_dtype(image, tf.float32), (4, 4))

    def predict(x):
        files = tf.io.decode_base64(x)
        images = tf.map_fn(pixels, files, fn_output_signature=tf.float32)
        heads = tf.io.decode_raw(tf.strings.substr(files, 0, 4), tf.uint8)
        return {"y": tf.reduce_mean(images, (1, 2)) @ module.w, "images": images, "heads": heads}

    files = [encoded("JPEG"), encoded("PNG", "L", (5, 9)), encoded("GIF", "P")]
    x = text(*(base64.urlsafe_b64encode(each).rstrip(b"=") for each in files))
    sd = compare_saved(saved(tmp_path, predict, module=module), {"x": x}, {"x": x[1:2]})
    (gradient,) = sd.calculate_gradients({"x": x}, cotangents={"y": np.ones((3, 2))}).values()
    assert_same(gradient[:, 0], sd.output({"x": x})["images"].mean((1, 2)).sum(0))
    with pytest.raises(sdjax.ArgumentError, match="web-safe"):
        sd.output({"x": text("ab+/")})


def test_a_cmyk_jpeg_has_the_pixels_that_tensorflow_gives():
    Image.frombytes("CMYK", (11, 9), np.random.default_rng(0).bytes(396)).save(file := io.BytesIO(), "JPEG")
    found = decode_image(np.array(file.getvalue(), object), 3, np.dtype(np.uint8), "one")
    np.testing.assert_array_equal(found, tf.io.decode_jpeg(file.getvalue(), 3))
