"""Compiles the native kernels, into one shared library for each instruction set.

The install runs this, and so does `python sdjax/kernels/native/build.py` after an edit, which compiles only what has
changed. `CXX` names the compiler and `CXXFLAGS` adds flags. It imports nothing of sdjax, which may not be installed.
"""

import argparse
import functools
import hashlib
import importlib.util
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent / "src"
LIBRARIES = Path(__file__).parent / "lib"

# From the fastest to the most widely supported.
INSTRUCTION_SETS = {
    "avx512": ["-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mfma"],
    "avx2": ["-mavx2", "-mfma"],
    "portable": [],
}
_FLAGS = ["-std=c++17", "-O2", "-DNDEBUG", "-fPIC", "-pthread", "-fvisibility=hidden", "-Wall", "-Wextra"]
_FLAGS += ["-ffp-contract=fast", "-fno-math-errno"]


class BuildError(Exception):
    """There is no compiler, or it failed."""


def jaxlib_headers() -> Path:
    spec = importlib.util.find_spec("jaxlib")
    if spec is None or spec.origin is None:
        raise BuildError("jaxlib, which has the headers, is not installed")
    return Path(spec.origin).parent / "include"


@functools.cache
def source_digest() -> str:
    """A part of each library's name, so that one built from other sources is never loaded."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in _sources("*.h", "*.cc"))).hexdigest()[:12]


def library_name(instruction_set: str, digest: str) -> str:
    return f"{instruction_set}-{digest}.so"


def build(objects: Path, out: Path = LIBRARIES, names: Sequence[str] = (), headers: Path | None = None) -> list[Path]:
    """Builds the libraries for these instruction sets, or for all of this architecture's, and returns their paths."""
    names = names or (list(INSTRUCTION_SETS) if platform.machine().lower() in ("x86_64", "amd64") else ["portable"])
    compiler = [*shlex.split(os.environ.get("CXX", "c++")), *_FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]
    include = ["-isystem", str(headers or jaxlib_headers())]
    header_text = b"".join(path.read_bytes() for path in _sources("*.h"))
    commands: dict[Path, list[str]] = {}

    def object_file(source: Path, name: str) -> str:
        is_shared = source.parent.name == "handlers" or source.stem == "threads"  # these use no vectors
        command = [*compiler, *(include if is_shared else INSTRUCTION_SETS[name]), "-c", str(source)]
        key = hashlib.sha256(repr(command).encode() + header_text + source.read_bytes()).hexdigest()[:12]
        if not (path := objects / f"{source.stem}-{key}.o").exists():
            commands[path] = command
        return str(path)

    digest = source_digest()
    links = {
        out / library_name(name, digest): [*compiler, "-shared", *(object_file(x, name) for x in _sources("*.cc"))]
        for name in names
    }
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for step in (commands, links):
            list(pool.map(_run, step.values(), step))
    for old in out.glob("*.so"):
        if digest not in old.name:
            old.unlink()
    return list(links)


def _sources(*patterns: str) -> list[Path]:
    return sorted(path for pattern in patterns for path in SOURCES.rglob(pattern))


def _run(command: list[str], target: Path) -> None:
    """The target appears whole or not at all, and a process that has loaded the old one keeps it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_suffix(f".{os.getpid()}.partial")
    try:
        result = subprocess.run([*command, "-o", str(partial)], capture_output=True, text=True)
    except OSError as error:
        raise BuildError(f"cannot run the C++ compiler {command[0]!r}: {error.strerror}") from error
    if result.returncode:
        raise BuildError(f"{shlex.join(command)} failed:\n{result.stderr}")
    sys.stderr.write(result.stderr)
    partial.replace(target)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compile sdjax's native CPU kernels.")
    parser.add_argument("names", nargs="*", metavar="INSTRUCTION_SET", help=f"of {', '.join(INSTRUCTION_SETS)}")
    parser.add_argument("--headers", type=Path, help="the include folder of a jaxlib; by default the installed one")
    parser.add_argument("--objects", type=Path, default=Path("build/native"), help="where object files are kept")
    options = parser.parse_args()
    if unknown := set(options.names) - set(INSTRUCTION_SETS):
        parser.error(f"unknown instruction set: {', '.join(sorted(unknown))}")
    try:
        print(*build(options.objects, names=options.names, headers=options.headers), sep="\n")
    except BuildError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
