"""Runs a primitive on the route that `plan` names."""

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from . import saved_tuning, torch_routes
from .cpu import library
from .plan import LAST_RESORTS, ROUTES, Device, Work, plan
from .tasks import BuildError, Shape, SmallRoute, Task

AVOID = "FASTMMD_AVOID"

_unbuilt: dict[torch.device, frozenset[str]] = {}
_watchers: list[list[str]] = []


def run(primitive: str, task: Task, a: Tensor, *operands: Any) -> Any:
    if torch._C._is_any_autocast_enabled():
        with torch._C._DisableAutocast():
            return run(primitive, task, a, *operands)
    place, shared = a.device, task.weights == "Dense" and operands[2].aa is operands[2].ab
    shape = Shape.of(a, a if primitive == "solve" else operands[0])
    work = _work(primitive, task, shape, a.dtype is torch.float64, shared)
    device, without = describe(place), _unbuilt.get(place) or avoided()
    while True:
        name = plan(work, device, without)
        if name is None:
            raise BuildError(f"backend='triton' has no route left for this work, without {sorted(without)}")
        try:
            result = _call(name, device, primitive, task, a, operands)
        except BuildError as error:
            if task.backend != "auto":
                raise
            result, _unbuilt[place] = None, (_unbuilt.get(place) or avoided()) | {name}
            warnings.warn(
                f"fastmmd cannot build its {name} route on {place}, and now uses a slower one. {error}",
                RuntimeWarning,
                stacklevel=2,
            )
        if result is not None:  # A paired route declines unless W proves diagonal.
            for taken in _watchers:
                taken.append(name)
            return result
        without |= {name}


@contextlib.contextmanager
def watching() -> Iterator[list[str]]:
    """The routes that `run` takes inside it."""
    taken: list[str] = []
    _watchers.append(taken)
    try:
        yield taken
    finally:
        _watchers.pop()


def _call(name: str, device: Device, primitive: str, task: Task, a: Tensor, operands: tuple[Any, ...]) -> Any:
    method = getattr(route(name, device), primitive)
    if not a.is_cuda:
        return method(task, a, *operands)
    products = torch.backends.cuda.matmul
    before, wanted = products.fp32_precision, "tf32" if task.precision == "tf32" else "ieee"
    changed = wanted != ("ieee" if before == "none" else before)  # Many programs allow tf32 for their model.
    try:
        if changed:
            products.fp32_precision = wanted
        with torch.cuda.device(a.device):
            return method(task, a, *operands)
    finally:
        if changed:
            products.fp32_precision = before


def small_routes(task: Task, shape: Shape, place: torch.device) -> list[Any]:
    """The `into` of each route that a float32 pair sum would try, or none unless all are small routes."""
    work, device = _work("pair_sum", task, shape, False, task.weights == "Dense"), describe(place)
    found, without = [], _unbuilt.get(place) or avoided()
    while (name := plan(work, device, without)) and isinstance(chosen := route(name, device), SmallRoute):
        found.append(chosen.into)
        if not name.endswith("paired"):
            return found
        without |= {name}
    return []


@functools.lru_cache(4096)
def _work(primitive: str, task: Task, shape: Shape, float64: bool, shared_weights: bool) -> Work:
    if primitive == "solve":
        return Work(primitive, *shape, backend=task.backend)
    traits = task.profile.traits
    compiled = traits.compiled and task.profile.order <= (primitive != "pair_sum")
    paired = shared_weights and task.blocks == "all" and traits.bounded and task.self_pairs
    return Work(
        primitive,
        *shape,
        float64,
        traits.radial,
        compiled,
        paired,
        task.per_width,
        task.backend,
        task.precision,
    )


@functools.cache
def describe(place: torch.device) -> Device:
    capability = 0
    if place.type == "cuda":
        major, minor = torch.cuda.get_device_capability(place)
        capability = 10 * major + minor
    return Device(place.type, capability, library.loops is not None, saved_tuning.load(place))


@functools.cache
def avoided() -> frozenset[str]:
    names = frozenset(os.environ.get(AVOID, "").replace(",", " ").split())
    if unknown := names - (allowed := set(ROUTES) - set(LAST_RESORTS)):
        raise ValueError(
            f"{AVOID} holds {', '.join(sorted(unknown))}; it may hold {', '.join(sorted(allowed))}"
        )
    return names


@functools.cache
def route(name: str, device: Device) -> Any:
    family = name.partition("-")[0]
    if family == "torch":
        return torch_routes.route(name, device)
    try:
        module = importlib.import_module(f"{__package__}.{family}.routes")
    except ImportError as error:
        raise _MissingTriton(f"backend='triton' needs the triton package: {error}") from error
    return module.route(name, device)


class _MissingTriton(BuildError, ImportError):
    pass
