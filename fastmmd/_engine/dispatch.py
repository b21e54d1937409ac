"""The one entry to the devices: chooses a route for a primitive, and runs it."""

import contextlib
import functools
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import fallback, torch_compat
from .cpu import library
from .cpu import route as cpu_route
from .recorder import record
from .task import BuildError, Task

ROUTES = ("cpu", "triton-direct", "triton-fused", "triton-cublas", "triton-float64", "torch")
AVOID = "FASTMMD_AVOID"
MOST_DIRECT_FEATURES, MOST_FUSED_FEATURES = 4, 128
# Names that `FASTMMD_AVOID` took in version 0.2, and the routes that do their work.
_FORMER_ROUTES = {
    **dict.fromkeys(("cpu-paired", "cpu-few-rows", "cpu-direct", "cpu-tiled", "cpu-solve"), "cpu"),
    **dict.fromkeys(("triton-few-rows", "triton-halves", "triton-solve", "torch-paired"), ""),
    "triton-tiled": "triton-cublas",
}


class Device(NamedTuple):
    kind: str  # "cpu", "cuda", ...
    capability: int = 0  # 86 for sm_86


class Step(NamedTuple):
    route: str
    function: Callable[..., Any]


_unbuilt: dict[torch.device, frozenset[str]] = {}
_steering: list[tuple[Device | None, frozenset[str]]] = []


def run(primitive: str, task: Task, a: Tensor, *operands: Any) -> Any:
    """The precision guard: autocast is off in here, for this thread alone, and no route changes or obeys a
    global setting."""
    if torch_compat.is_autocast_enabled():
        with torch_compat.autocast_off():
            return _run(primitive, task, a, operands)
    return _run(primitive, task, a, operands)


def _run(primitive: str, task: Task, a: Tensor, operands: tuple[Any, ...]) -> Any:
    step = choose(primitive, task.backend, a)
    if step is None:
        raise BuildError(f"backend='triton' has no route left for this work; see {AVOID}")
    try:
        with torch.cuda.device(a.device) if a.is_cuda else _NO_CONTEXT:
            result = step.function(task, a, *operands)
    except BuildError as error:
        if task.backend != "auto":
            raise
        _unbuilt[a.device] = _unbuilt.get(a.device, _NONE) | {step.route}
        warnings.warn(
            f"fastmmd cannot build its {step.route} route on {a.device}, and now uses a slower one. {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return _run(primitive, task, a, operands)
    record(step.route)
    return result


_NO_CONTEXT, _NONE = contextlib.nullcontext(), frozenset[str]()


def choose(primitive: str, backend: str, a: Tensor) -> Step | None:
    """How a primitive would run on rows like `a`. None if no route that is allowed has it."""
    device, pretended, without = a.device, *(_steering[-1] if _steering else (None, _NONE))
    if _unbuilt:
        without |= _unbuilt.get(device, _NONE)
    return _plan(primitive, backend, pretended or device, a.dtype, a.shape[2], without)


@functools.lru_cache(1024)
def _plan(
    primitive: str,
    backend: str,
    device: Device | torch.device,
    dtype: torch.dtype,
    features: int,
    without: frozenset[str],
) -> Step | None:
    """Neither the number of rows nor any bandwidth is part of a plan."""
    facts = device if isinstance(device, Device) else describe(device)
    for route in candidates(primitive, backend, facts, dtype == torch.float64, features):
        if route not in without | avoided() and (function := _load(route, primitive, backend)):
            return Step(route, function)
    return None


def candidates(primitive: str, backend: str, device: Device, float64: bool, features: int) -> list[str]:
    """The routes that suit some work, best first. It is pure, so it can be asked about any GPU."""
    routes = []
    if backend == "triton" or (backend == "auto" and device.kind == "cuda"):
        suits = {
            "triton-direct": not float64 and features <= MOST_DIRECT_FEATURES,
            # Triton uses no tensor cores before sm_80. A capability of 0 is the interpreter's.
            "triton-fused": not float64
            and features <= MOST_FUSED_FEATURES
            and not 0 < device.capability < 80,
            "triton-cublas": not float64,
            "triton-float64": True,
        }
        routes += [route for route, fits in suits.items() if fits]
    # Solves and float64 products are the vendor's work on a GPU, whichever backend is named.
    if backend != "triton" or primitive == "solve" or (primitive == "multiply" and float64):
        if device.kind == "cpu" and library.loops is not None and not (routes and primitive != "solve"):
            routes.append("cpu")
        routes.append("torch")
    return routes


def _load(route: str, primitive: str, backend: str) -> Callable[..., Any] | None:
    family, _, name = route.partition("-")
    if family != "triton":
        return getattr(fallback if family == "torch" else cpu_route, primitive, None)
    try:
        return importlib.import_module(f"{__package__}.triton.routes").ROUTES[name].get(primitive)
    except ImportError as error:
        package = "triton-windows" if sys.platform == "win32" else "triton"
        advice = f"the Triton kernels cannot be loaded ({error}); pip install {package}"
        if backend == "triton":
            raise _MissingTriton(f"backend='triton' needs the triton package: {advice}") from error
        warnings.warn(f"fastmmd is using plain float64 torch ops, which are slow: {advice}", stacklevel=1)
        return None


class _MissingTriton(BuildError, ImportError):
    pass


def describe(device: torch.device) -> Device:
    if device.type != "cuda":
        return Device(device.type)
    major, minor = torch.cuda.get_device_capability(device)
    return Device("cuda", 10 * major + minor)


def avoided() -> frozenset[str]:
    names = set(os.environ.get(AVOID, "").replace(",", " ").split())
    if unknown := names - {*ROUTES[:-1], *_FORMER_ROUTES}:
        raise ValueError(f"{AVOID} holds {', '.join(sorted(unknown))}; it may hold {', '.join(ROUTES[:-1])}")
    return frozenset(_FORMER_ROUTES.get(name, name) for name in names)


@contextlib.contextmanager
def steered(without: Iterable[str] = (), device: Device | None = None) -> Iterator[None]:
    """Plan without some routes, or as if for another device. It holds for all threads, so it is for
    checks."""
    earlier_device, earlier_without = _steering[-1] if _steering else (None, _NONE)
    _steering.append((device or earlier_device, earlier_without | frozenset(without)))
    try:
        yield
    finally:
        _steering.pop()
