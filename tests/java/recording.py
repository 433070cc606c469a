"""What Java gave for each call: its file, its results and its gradients.

`python -m tests.java.recording [PATTERN]` records the calls anew.
"""

import functools
import io
import json
import lzma
import re
import sys
from pathlib import Path

import numpy as np

from tests.java.bridge import Java, JavaError
from tests.java.calling import all_calls

FIXTURES = Path(__file__).with_name("recorded.xz")


def cotangent(like, call):
    """Weights for the elements of a result, whose weighted sum is what is differentiated.

    They are unequal, except for losses, whose gradients Java takes as if nothing came after them.
    """
    if "loss." in call.name:
        return np.ones_like(like)
    return np.cos(np.arange(like.size) * 1.7 + 0.3).reshape(like.shape).astype(like.dtype)


def gradients_in_java(sd, outputs, feeds, call):
    """Java differentiates only for the sake of a variable, so the float feeds become variables."""
    terms = [
        sd.getVariable(k).mul(sd.constant(cotangent(v, call))).sum([])
        for k, v in outputs.items()
        if v.dtype.kind == "f"
    ]
    wrt = [name for name, array in feeds.items() if array.dtype.kind == "f"]
    if not terms or not wrt:
        return {}
    for name in wrt:
        sd.associateArrayWithVariable(feeds[name], name)
        sd.convertToVariable(sd.getVariable(name))
    feeds = {name: array for name, array in feeds.items() if name not in wrt}
    sd.setLossVariables([functools.reduce(lambda a, b: a.add(b), terms).name()])
    return {name: array for name, array in sd.calculateGradients(feeds, wrt).items() if array is not None}


def record(java, call):
    """`error` says why Java cannot build, run or save the call."""
    found = {}
    try:
        sd, results, feeds = call.in_java(java)
        outputs = dict(sorted(sd.output(feeds, [result.name() for result in results]).items()))
        sd = call.in_java(java)[0]  # a run changes some ops' arguments
        found = {"feeds": feeds, "outputs": outputs, "file": np.frombuffer(sd.asFlatBuffers(True), np.uint8)}
        found["gradients"] = {} if call.random else gradients_in_java(sd, outputs, feeds, call)
        if found["gradients"]:
            backward = sd.getFunction("grad")
            found["backward_ops"] = sorted({op.opName() for op in backward.ops()})
            found["backward_names"] = {
                name: backward.getVariable(name).getGradient().name() for name in found["gradients"]
            }
            found["backward_file"] = np.frombuffer(backward.asFlatBuffers(False), np.uint8)
    except JavaError as error:
        return {"gradients": {}} | found if found else {"error": str(error).strip().splitlines()[0][:300]}
    return found


@functools.cache
def recorded():
    text, _, data = lzma.decompress(FIXTURES.read_bytes()).partition(b"\n")

    def restore(item):
        if "at" not in item:
            return item
        return np.frombuffer(data, item["dtype"], np.prod(item["shape"], dtype=int), item["at"]).reshape(item["shape"])

    return json.loads(text, object_hook=restore)


def store(records):
    """One line of JSON and then the arrays, compressed together, since the files have most of their bytes in common."""
    data, seen = io.BytesIO(), set()
    for found in records.values():  # a gradient graph is kept only for the sake of a new op
        if seen >= (ops := set(found.get("backward_ops", ()))) or "invoke" in ops:  # which calls a graph not saved
            found.pop("backward_file", None)
        seen |= ops

    def place(array):
        at = data.tell()
        data.write(array.tobytes())
        return {"at": at, "dtype": array.dtype.name, "shape": array.shape}

    text = json.dumps(records, default=place).encode()
    FIXTURES.write_bytes(lzma.compress(text + b"\n" + data.getvalue()))


def main(pattern=""):
    """Record the calls that match `pattern`, and those that have no record."""
    old = recorded() if FIXTURES.exists() else {}
    with Java(patience=60) as java:
        calls = all_calls().items()
        store({k: old[k] if k in old and not re.search(pattern, k) else record(java, call) for k, call in calls})


if __name__ == "__main__":
    main(*sys.argv[1:])
