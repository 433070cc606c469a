"""Choosing, loading and registering the library of native kernels."""

import ctypes
import functools
import os
import re
from typing import NamedTuple

import jax
import jaxlib.version

from sdjax.ir.errors import ArgumentError, listing
from sdjax.kernels.native import build

# XLA also refuses handlers that are too old, and does not say from when. These releases are known to accept ours.
_NEWEST_JAXLIB = (0, 12)


class Status(NamedTuple):
    instruction_set: str  # empty if sdjax runs on XLA alone
    reason: str = ""

    def __str__(self) -> str:
        return self.instruction_set or f"off, so XLA computes everything: {self.reason}"


class Library(NamedTuple):
    functions: ctypes.CDLL
    target: str  # its name in XLA
    vector_size: int


def status() -> Status:
    """The instruction set in use: the one that SDJAX_NATIVE names, or else the best that this CPU has.

    The portable build is not measured to beat XLA anywhere, so it runs only if it is asked for.
    """
    wanted = os.environ.get("SDJAX_NATIVE", "").lower()
    if wanted == "off":
        return Status("", "SDJAX_NATIVE is off")
    if wanted and wanted not in build.INSTRUCTION_SETS:
        raise ArgumentError(f"SDJAX_NATIVE must be one of {listing([*build.INSTRUCTION_SETS, 'off'])}, not {wanted!r}.")
    names, reason = available()
    if not names:
        return Status("", reason)
    if wanted and wanted not in names:
        return Status("", f"SDJAX_NATIVE asks for {wanted}, but this machine has only {listing(names)}")
    if not wanted and names[0] == "portable":
        return Status("", "only their portable build suits this CPU, and it is opt-in: SDJAX_NATIVE=portable")
    return Status(wanted or names[0])


@functools.cache
def available() -> tuple[tuple[str, ...], str]:
    """The instruction sets that can run here, best first, and the reason if there are none."""
    digest = build.source_digest()
    built = [name for name in build.INSTRUCTION_SETS if (build.LIBRARIES / build.library_name(name, digest)).exists()]
    if "portable" not in built:
        problem = "their sources have changed" if any(build.LIBRARIES.glob("*.so")) else "they were not compiled"
        return (), f"{problem}; reinstall sdjax with a C++17 compiler on the PATH"
    try:
        portable = _open("portable")
        installed = _installed_ffi_version()
    except OSError as error:
        return (), f"they cannot be loaded ({error})"
    # A handler that XLA refuses stops JAX's whole CPU backend from starting, so this is checked before registering.
    major, minor = portable.sdjax_ffi_major(), portable.sdjax_ffi_minor()
    if installed[:1] != (major,) or installed < (major, minor) or jaxlib.version.__version_info__[:2] > _NEWEST_JAXLIB:
        return (), f"they were built for another jaxlib than {jaxlib.version.__version__}"
    return tuple(name for name in built if portable.sdjax_supports(name.encode())), ""


@functools.cache
def load(instruction_set: str) -> Library:
    if instruction_set not in available()[0]:
        raise ArgumentError(f"The native kernels for {instruction_set!r} cannot run here.")
    functions = _open(instruction_set)
    # Programs that are cached on disk name their target, and so never meet another version of it.
    target = f"sdjax_{instruction_set}_{build.source_digest()}"
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(functions.sdjax_call), platform="cpu")
    return Library(functions, target, functions.sdjax_vector_size())


def _open(instruction_set: str) -> ctypes.CDLL:
    functions = ctypes.CDLL(str(build.LIBRARIES / build.library_name(instruction_set, build.source_digest())))
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    functions.sdjax_pack.argtypes = [pointer, integer * 4, integer * 3, ctypes.c_bool, pointer, integer]
    functions.sdjax_pack_codes.argtypes = [pointer, pointer, ctypes.c_bool, integer * 3, pointer]
    functions.sdjax_pack.restype = functions.sdjax_supports.restype = ctypes.c_bool
    functions.sdjax_vector_size.restype = integer
    return functions


def _installed_ffi_version() -> tuple[int, ...]:
    header = (build.jaxlib_headers() / "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))
