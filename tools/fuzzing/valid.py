"""Small valid models in each format, which between them use most of what the readers know."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx.parser
from google.protobuf import text_format

import sdjax
from sdjax.formats.protobuf import message
from tools.fuzzing import tflite_models

_TENSORFLOW = Path(__file__).parent / "tensorflow_files"

_ONNX = (
    """<ir_version: 10, opset_import: ["": 21]>
    layers (float[N, 1, 2, 2] x, int64[N] ids) => (float[N, 4] y)
    <float[2, 1, 1, 1] k = {1, 2}, float[2, 2] w = {1, 2, 3, 4}, int64[2] shape = {-1, 2}, float[2] g = {1, 1}> {
        c = Conv<pads = [0, 0, 0, 0], strides = [1, 1], group = 1>(x, k)
        p = MaxPool<kernel_shape = [2, 2]>(c)
        r = Reshape(p, shape)
        m = Gemm<alpha = 0.5, transB = 1>(r, w)
        n = LayerNormalization<axis = -1>(m, g)
        e = Gather<axis = 0>(w, ids)
        a, b = Split<axis = 1, num_outputs = 2>(e)
        j = Concat<axis = 1>(n, a, b)
        f = Cast<to = 1>(j)
        y = Softmax<axis = 1>(f)
    }""",
    """<ir_version: 10, opset_import: ["": 18, "local": 1]>
    control (float[N] x, bool c, int64 n) => (float[N] y, float[M, N] rows, float[N] first) {
        z = If(c) <then_branch = t () => (float[N] a) { a = Neg(x) },
                   else_branch = e () => (float[N] b) { b = local.scale<by = 2.0>(x) }>
        y, rows = Loop(n, c, z) <body = step (int64 i, bool go, float[N] v) => (bool on, float[N] w, float[N] row) {
            on = Identity(go)
            w = Add(v, x)
            row = Identity(v)
        }>
        zero = Constant<value = int64 {0}>()
        list = SequenceConstruct(x, y)
        first = SequenceAt(list, zero)
    }
    <domain: "local", opset_import: ["": 18]>
    scale <by> (x) => (y) {
        k = Constant<value_float: float = @by>()
        y = Mul(x, k)
    }""",
    """<ir_version: 8, opset_import: ["": 13, "ai.onnx.ml": 3]>
    classical (float[N, 2] x, string[N] words) => (float[N, 1] y, int64[N] codes, float[2, 2] filled)
    <float scale = {0.5}, uint8 zero = {3}, int64[2] shape = {2, 2}> {
        q = QuantizeLinear(x, scale, zero)
        d = DequantizeLinear(q, scale, zero)
        y = ai.onnx.ml.TreeEnsembleRegressor<n_targets = 1, nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2],
            nodes_featureids = [1, 0, 0], nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.5, 0.0, 0.0],
            nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0], target_treeids = [0, 0],
            target_nodeids = [1, 2], target_ids = [0, 0], target_weights = [1.0, 2.0]>(d)
        codes = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "b"], values_int64s = [1, 2]>(words)
        filled = ConstantOfShape<value = float[1] {1}>(shape)
    }""",
)


@functools.cache
def _built() -> list[sdjax.SameDiff]:
    trained = sdjax.SameDiff()
    x, y = trained.placeholder("x", (None, 2)), trained.placeholder("y", (None, 2))
    trained.loss.mean_squared_error(y, trained.math.tanh(x @ trained.var("w", np.eye(2, dtype=np.float32))))
    trained.training_config = sdjax.TrainingConfig(sdjax.train.Adam(0.1), features="x", labels="y")
    trained.fit((np.ones((2, 2)), np.ones((2, 2))))

    control = sdjax.SameDiff()
    x = control.placeholder("x", (2, 2))
    _, grown = control.while_loop([0, x.sum()], lambda i, _: i < 3, lambda i, total: (i + 1, total * 2))
    control.if_cond(grown > 0, lambda: x.reshape(4), lambda: control.concat([x[0], x[1]], axis=0))
    return [trained, control]


def native() -> list[bytes]:
    return [sd.as_flat_buffers() for sd in (*_built(), sdjax.load(onnx_models()[2]))]


def java() -> list[bytes]:
    return [sd.as_flat_buffers(format="samediff") for sd in _built()]


def onnx_models() -> list[bytes]:
    return [onnx.parser.parse_model(text).SerializeToString() for text in _ONNX]


def graph_defs() -> list[bytes]:
    return [path.read_bytes() for path in sorted(_TENSORFLOW.glob("*.pb"))]


def text_graph_defs() -> list[bytes]:
    return [text_format.MessageToString(message("GraphDef", data)).encode() for data in graph_defs()]


def saved_models() -> list[dict[str, bytes]]:
    folder = _TENSORFLOW / "saved_model"
    return [{str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*.*"))}]


def tflite() -> list[bytes]:
    return [getattr(tflite_models, name)() for name in ("quantised", "looping", "sparse", "convolutional", "blockwise")]


def xla_modules() -> list[bytes]:
    import jax

    def function(x: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda h, row: (jax.nn.softmax(h + row),) * 2, x[0], x)[1].argmax(0)

    program = jax.export.export(jax.jit(function))(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), "float32"))
    x = {"name": "x", "op": "Placeholder", "attr": {"dtype": {"type": 1}}}
    attributes = {"version": {"i": 9}, "module": {"s": bytes(program.mlir_module_serialized)}}
    call = {"name": "y", "op": "XlaCallModule", "input": ["x"], "attr": attributes}
    return [message("GraphDef", node=[x, call]).SerializeToString()]


def keras_archives(suffix: str = "keras") -> list[bytes]:
    """Written by another process, since Keras's back end would stay in this one."""
    script = (
        "import sys, keras; L = keras.layers; "
        "keras.Sequential([L.Input((4, 2)), L.Conv1D(2, 2), L.BatchNormalization(), L.Dense(2)]).save(sys.argv[1])"
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"model.{suffix}")
        subprocess.run([sys.executable, "-c", script, path], env=os.environ | {"KERAS_BACKEND": "numpy"}, check=True)
        return [path.read_bytes()]


def keras_hdf5() -> list[bytes]:
    return keras_archives("h5")
