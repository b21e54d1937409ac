"""Loads the C++ loops, which are compiled at install time. Without them, `loops` is None."""

import ctypes
import importlib.util
import platform
import struct
from typing import Any

import torch

from .. import task, tolerances, torch_compat
from . import sources

FUNCTIONS = (
    "configure",
    "pair_sum",
    "conditioned",
    "matrix",
    "margins",
    "rates",
    "dependence",
    "solve",
    "multiply",
    "product",
)
# In the order of `Tolerances` in native/arguments.h.
TOLERANCES = struct.pack(
    "23d",
    *(
        tolerances.NEAR_PAIR,
        tolerances.NEAR_PAIR_FLOAT64,
        tolerances.HARMLESS,
        tolerances.CLUSTER,
        tolerances.NEARER,
    ),
    *(tolerances.LEAST_SIZE, tolerances.MOST_SIZE, tolerances.GRADIENT_BOUND, tolerances.TERM_ERROR),
    *(tolerances.VALUE_RELATIVE, tolerances.VALUE_ABSOLUTE, tolerances.VALUE_ERROR),
    *(tolerances.ALIKE, tolerances.ALIKE_DOT, tolerances.CENTRED_SHARE),
    *(tolerances.DIAGONAL_MASS, tolerances.DIAGONAL_GRADIENT, tolerances.MOST_ALIGNMENT),
    *(tolerances.FLAT_SHARE, tolerances.MOST_CONDITION),
    *(task.BLIND_BELOW, task.BLIND_ABOVE, task.TYPICAL_DISTANCE),
)


def instruction_set() -> str:
    if platform.machine().lower() in ("arm64", "aarch64"):
        return "neon"
    return torch.backends.cpu.get_cpu_capability().lower()


def load(name: str, torch_threads: bool = True) -> dict[str, Any]:
    """The functions of one build, by name. Raises `OSError` if it is missing or damaged."""
    spec = importlib.util.find_spec(f"{__package__}._{name}")
    if spec is None:
        raise OSError(f"the install did not build them for {name}")
    return load_file(str(spec.origin), torch_threads)


def load_file(path: str, torch_threads: bool = True) -> dict[str, Any]:
    # The loops let go of the GIL themselves, and take it back now and then to check for Ctrl-C.
    shared = ctypes.PyDLL(path)
    # A build from other sources would read the packed arguments as other structs.
    if not hasattr(shared, "fastmmd_digest") or shared.fastmmd_digest() != sources.digest():
        raise OSError("they were built from another version of their sources")
    functions = {name: getattr(shared, f"fastmmd_{name}") for name in FUNCTIONS}
    for function in functions.values():
        function.argtypes = [ctypes.c_char_p, ctypes.c_int]
    python = ctypes.pythonapi
    parallel = torch_compat.openmp_parallel() if torch_threads else None
    host: tuple[Any, ...] = (
        parallel,
        python.PyEval_SaveThread,
        python.PyEval_RestoreThread,
        python.PyErr_CheckSignals,
    )
    addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in host]
    functions["configure"](struct.pack("4Q", *addresses) + TOLERANCES, 0)
    return functions


loops: dict[str, Any] | None = None
why_missing = ""
try:
    loops = load(instruction_set())
except OSError as error:
    why_missing = str(error)
