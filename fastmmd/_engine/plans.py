"""The one door to the devices. A warm call looks up its plan, allocates its outputs and runs.

A plan holds all that does not depend on values: the route, its tiles and grids, its compiled kernels and its
packed arguments. It holds no memory and no stream, so threads, streams and CUDA graphs may share it.
"""

import contextlib
import importlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import fallback, recorder
from .cpu import route as cpu_route
from .operands import OPERATIONS, Device, Operand, Request, Run
from .task import BuildError, Task

TRITON_ROUTES = ("triton-few-rows", "triton-direct", "triton-fused", "triton-tiled", "triton-float64")
ROUTES = ("cpu", *TRITON_ROUTES, "torch")
AVOID = "FASTMMD_AVOID"
MOST_PLANS = 1024


class Plan(NamedTuple):
    route: str
    outputs: list[Any]  # a None for each
    allocators: Sequence[Any]  # for each that is wanted: its place, a function, and the place of its argument
    run: Run | None  # None if no route has this work, and the caller is to compose it of other operations


_plans: dict[tuple[Any, ...], Plan] = {}
_planning = threading.RLock()
_unbuilt: set[tuple[torch.device, str]] = set()
_steering: list[tuple[Device | None, frozenset[str]]] = [(None, frozenset())]


def run(operation: str, task: Task, inputs: Sequence[Any]) -> Any:
    """The operation's outputs, or None if no route has it.

    Routes read memory. So this is where autograd's lazy tensors, a zero with no storage or a negated view,
    become plain ones, however the call came in.
    """
    key, plain, addresses = [operation, task, inputs[0].is_cpu or inputs[0].device], [], []
    for value in inputs:
        if value is None:
            key.append(address := None)
        elif type(value) is tuple:
            key.append(len(value))
            address = None
        elif (address := value.data_ptr()) and value.is_contiguous() and not value.is_neg():
            key.append((value.shape, value.dtype, (), not address % 16))
        else:
            value = _materialised(value, OPERATIONS[operation].strided)
            strides, address = () if value.is_contiguous() else value.stride(), value.data_ptr()
            key.append((value.shape, value.dtype, strides, not address % 16))
        plain.append(value)
        addresses.append(address)
    route, outputs, allocators, execute = _plans.get(found := tuple(key)) or _new_plan(found)
    if execute is None:
        return None
    operands, addresses = outputs + plain, outputs + addresses
    for place, allocate, like in allocators:
        operands[place] = output = allocate(operands[like])
        addresses[place] = output.data_ptr()
    execute(operands, addresses)
    if recorder.listeners:
        recorder.record(route)
    return operands[: len(outputs)]


def _materialised(tensor: Tensor, strided: bool) -> Tensor:
    if not tensor.data_ptr():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    tensor = tensor.resolve_neg()
    return tensor if strided and (tensor.ndim == 1 or 1 in tensor.stride()[-2:]) else tensor.contiguous()


def _new_plan(key: tuple[Any, ...]) -> Plan:
    with _planning:
        plan = _plans.get(key) or _choose(*key)
        if len(_plans) >= MOST_PLANS:
            del _plans[next(iter(_plans))]
        _plans[key] = plan
    return plan


def _choose(operation: str, task: Task, where: Any, *signatures: Any) -> Plan:
    device = torch.device("cpu") if where is True else where

    def operands(first_place: int) -> Any:
        return OPERATIONS[operation].inputs(
            *(_operand(first_place + index, signature) for index, signature in enumerate(signatures))
        )

    likes = OPERATIONS[operation].outputs(task, operands(0))
    outputs = type(likes)(*(like and Operand(place, *like) for place, like in enumerate(likes)))
    inputs, (pretended, without) = operands(len(likes)), _steering[-1]
    hardware, without = pretended or describe(device), without | avoided()
    suited = candidates(operation, task.options.backend, hardware, inputs[0].dtype == torch.float64)
    routes = tuple(route for route in suited if route not in without)
    if task.options.backend == "auto":  # A named backend tries again, and raises the cause.
        routes = tuple(route for route in routes if (device, route) not in _unbuilt)
    request = Request(operation, task, inputs, outputs, device, hardware, routes)
    for route in routes:
        try:
            if execute := _plan_on(route, request):
                return Plan(
                    route,
                    [None] * len(likes),
                    [_allocator(each, inputs) for each in outputs if each],
                    execute,
                )
        except BuildError as error:
            if task.options.backend != "auto":
                raise
            missing = isinstance(error, ImportError)
            _unbuilt.update((device, name) for name in (TRITON_ROUTES if missing else [route]))
            warnings.warn(
                f"fastmmd cannot build its {route} route on {device}, and now uses a slower one. {error}",
                RuntimeWarning,
                stacklevel=2,
            )
            return _choose(operation, task, where, *signatures)
    if operation in ("dependence", "product", "margins") or request.has_implicit_weights:
        return Plan("", [], (), None)
    raise BuildError(f"backend='triton' has no route left for this work; see {AVOID}")


def _allocator(output: Operand, inputs: Sequence[Any]) -> tuple[int, Callable[[Tensor], Tensor], int]:
    """Torch takes as long to parse a shape or a type as to allocate, so each is left out where it can be."""
    first = inputs[0]
    for each in inputs[:2]:
        if each and (each.shape, each.dtype, each.strides) == (output.shape, output.dtype, ()):
            return output.place, torch.empty_like, each.place
    if output.dtype != first.dtype:
        return output.place, methodcaller("new_empty", output.shape, dtype=output.dtype), first.place
    return output.place, methodcaller("new_empty", *output.shape or [()]), first.place


def _operand(place: int, signature: Any) -> Operand | None:
    if type(signature) is int:
        return Operand(place, (1, signature), torch.float64, on_host=True)
    return signature and Operand(place, *signature)


def candidates(operation: str, backend: str, device: Device, float64: bool) -> list[str]:
    """The routes that are asked for a plan, in order. Each declines the work that does not suit it."""
    triton = backend == "triton" or (backend == "auto" and device.kind == "cuda")
    routes = list(TRITON_ROUTES) if triton else []
    # Large solves and float64 products are the vendor's work on a GPU, whichever backend is named.
    if backend != "triton" or operation == "solve" or (operation == "multiply" and float64):
        routes += ["cpu", "torch"] if device.kind == "cpu" else ["torch"]
    return routes


def _plan_on(route: str, request: Request) -> Run | None:
    if route not in TRITON_ROUTES:
        return (cpu_route if route == "cpu" else fallback).plan(request)
    try:
        return importlib.import_module(f"{__package__}.triton.routes").plan(route, request)
    except ImportError as error:
        package = "triton-windows" if sys.platform == "win32" else "triton"
        raise _MissingTriton(
            f"A GPU route needs the triton package, which cannot be loaded ({error}); pip install {package}"
        ) from error


class _MissingTriton(BuildError, ImportError):
    pass


def describe(device: torch.device) -> Device:
    if device.type != "cuda":
        return Device(device.type)
    major, minor = torch.cuda.get_device_capability(device)
    return Device("cuda", 10 * major + minor)


def avoided() -> frozenset[str]:
    names, avoidable = frozenset(os.environ.get(AVOID, "").replace(",", " ").split()), frozenset(ROUTES[:-1])
    if unknown := names - avoidable:
        warnings.warn(
            f"{AVOID} holds {', '.join(sorted(unknown))}, which is no route; it may hold "
            f"{', '.join(ROUTES[:-1])}",
            stacklevel=1,
        )
    return names & avoidable


def forget() -> None:
    """Drops every plan, after a change to what plans are made from."""
    with _planning:
        _plans.clear()


@contextlib.contextmanager
def steered(without: Iterable[str] = (), device: Device | None = None) -> Iterator[None]:
    """Plan without some routes, or as if for another device. For checks: it holds for all threads."""
    earlier_device, earlier_without = _steering[-1]
    _steering.append((device or earlier_device, earlier_without | frozenset(without)))
    forget()
    try:
        yield
    finally:
        _steering.pop()
        forget()
