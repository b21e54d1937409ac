"""The C++ loops for x86 processors, compiled at install time. Without them, `loops` is None."""

import ctypes
import importlib.util

import torch

FUNCTIONS = ("pair_sum", "paired", "matrix", "step", "solve")


def load(instruction_set: str) -> ctypes.CDLL | None:
    spec = importlib.util.find_spec(f"{__package__}._{instruction_set.lower()}")
    if spec is None:
        return None
    loaded = ctypes.CDLL(spec.origin)
    for name in FUNCTIONS:
        getattr(loaded, f"fastmmd_{name}").argtypes = [ctypes.c_char_p, ctypes.c_int]
    return loaded


loops = load(torch.backends.cpu.get_cpu_capability())


def call(name: str, arguments: bytes) -> int:
    """`arguments` is the function's struct in loops/arguments.h."""
    return getattr(loops, f"fastmmd_{name}")(arguments, torch.get_num_threads())
