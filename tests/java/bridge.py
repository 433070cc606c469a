"""Java objects in Python: real SameDiff runs in a JVM of its own, which starts again after a native crash."""

import base64
import functools
import json
import os
import platform
import select
import subprocess
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

PROJECT = Path(__file__).parent
DTYPES = {
    "BOOL": "bool",
    "BYTE": "int8",
    "SHORT": "int16",
    "INT": "int32",
    "LONG": "int64",
    "UBYTE": "uint8",
    "UINT16": "uint16",
    "UINT32": "uint32",
    "UINT64": "uint64",
    "HALF": "float16",
    "BFLOAT16": ml_dtypes.bfloat16,
    "FLOAT": "float32",
    "DOUBLE": "float64",
}
JAVA_NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}
_REAL = ("HALF", "BFLOAT16", "FLOAT", "DOUBLE")


class JavaError(Exception):
    """Java threw, crashed or hung."""


@functools.cache
def class_path():
    """Builds the project if its sources have changed."""
    listed = PROJECT / "target" / "classpath.txt"
    sources = [PROJECT / "pom.xml", *PROJECT.glob("src/**/*.java")]
    if not listed.exists() or listed.stat().st_mtime < max(source.stat().st_mtime for source in sources):
        system = {"Darwin": "macosx"}.get(platform.system(), "linux")
        machine = {"aarch64": "arm64"}.get(platform.machine(), platform.machine())
        goals = ["compile", "dependency:build-classpath", f"-Dplatform={system}-{machine}"]
        subprocess.run(["mvn", "-B", "-q", *goals], cwd=PROJECT, check=True)
        listed.touch()
    return f"{PROJECT / 'target' / 'classes'}{os.pathsep}{listed.read_text().strip()}"


class Proxy:
    """A Java object, or a class, whose constructor is `new`. Give varargs as one list."""

    def __init__(self, java, target):
        self._java, self._target = java, target

    def __getattr__(self, method):
        if method.startswith("__"):
            raise AttributeError(method)
        return lambda *arguments: self._java.call(self._target, method.removesuffix("_"), arguments)


class Java:
    """A JVM. `java["org.nd4j..."]` is a class."""

    def __init__(self, options=("-Xmx1g", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"), threads=1, patience=120):
        self.options, self.threads, self.patience = options, threads, patience
        self.process = None
        self.functions = []

    def __getitem__(self, name):
        return Proxy(self, {"class": name})

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()

    def start(self):
        read, write = os.pipe()
        self.folder = tempfile.TemporaryDirectory()  # for the reports of crashes
        self.process = subprocess.Popen(
            [
                "java",
                *self.options,
                "-XX:-CreateCoredumpOnCrash",
                "-cp",
                class_path(),
                "peer.Bridge",
                f"/dev/fd/{write}",
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[write],
            cwd=self.folder.name,
            env=os.environ | ({"OMP_NUM_THREADS": str(self.threads)} if self.threads else {}),
            bufsize=0,
        )
        os.close(write)
        self.replies = os.fdopen(read, "rb")

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.communicate()
            self.replies.close()
            self.folder.cleanup()
            self.process = None

    def call(self, target, method, arguments):
        if self.process is None:
            if "on" in target:
                raise JavaError("the JVM has crashed")
            self.start()
        reply = self.exchange(target | {"method": method, "arguments": self.encode(arguments)})
        while "function" in reply:
            try:
                returned = self.functions[reply["function"]](*self.decode(reply["arguments"]))
            except BaseException:
                self.stop()  # it still waits for the answer
                raise
            reply = self.exchange({"returned": self.encode(returned)})
        if "error" in reply:
            raise JavaError(reply["error"])
        return self.decode(reply["result"][0])

    def exchange(self, message):
        try:
            pending = memoryview(json.dumps(message).replace("Infinity", "1e999").encode() + b"\n")
            while pending:
                pending = pending[self.process.stdin.write(pending) :]
            line = select.select([self.replies], [], [], self.patience)[0] and self.replies.readline()
        except BrokenPipeError:
            line = None
        if not line:
            self.stop()
            raise JavaError("the JVM crashed or hung")
        return json.loads(line)

    def encode(self, value):
        match value:
            case Proxy():
                return {"object": value._target["on"]}
            case np.ndarray() | np.generic():
                name = JAVA_NAMES[value.dtype]
                data = np.asarray(value).astype("f8" if name in _REAL else "i8").byteswap().tobytes()
                return {"dtype": name, "shape": value.shape, "data": base64.b64encode(data).decode()}
            case bytes():
                return {"bytes": base64.b64encode(value).decode()}
            case dict():
                return {"map": [[key, self.encode(item)] for key, item in value.items()]}
            case list() | tuple():
                return [self.encode(item) for item in value]
        if callable(value):
            self.functions.append(value)
            return {"function": len(self.functions) - 1}
        return value

    def decode(self, value):
        match value:
            case list():
                return [self.decode(item) for item in value]
            case {"object": number}:
                return Proxy(self, {"on": number})
            case {"dtype": name, "shape": shape, "data": data}:
                flat = np.frombuffer(base64.b64decode(data), ">f8" if name in _REAL else ">i8")
                return flat.astype(DTYPES[name]).reshape(shape if flat.size or 0 in shape else 0)
            case {"bytes": data}:
                return base64.b64decode(data)
            case {"map": pairs}:
                return {key: self.decode(item) for key, item in pairs}
        return value
