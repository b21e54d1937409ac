"""The usual small loss, with its checks and its plan remembered.

Such a call is mostly Python and views. This one takes the tensors as they are and returns the final scalar,
through the same few-rows code. Anything unusual is left to the general path.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._autograd import BoundKernel
from ._inputs import Options
from ._primitive import is_differentiated, is_traced
from .backends import dispatch
from .backends.tasks import BuildError, Dense, Shape, Task, Uniform
from .kernels import Kernel

MOST_REMEMBERED = 1024
_NOTHING = contextlib.nullcontext()


class Call(NamedTuple):
    tasks: dict[tuple[bool, bool], Task]  # by the gradients that are wanted
    routes: list[Any]  # in the order in which to try them
    shape: Shape
    rates: Tensor
    least: float  # of the result
    general: Callable[..., Tensor]  # the same loss by the general path


calls: dict[Any, Call | None] = {}


def key_of(a: Any, b: Any, weights: Any, kernel: Kernel, *options: Any) -> Any:
    """What a call's checks and plan depend on, or None if it needs the general path."""
    if is_traced(()) or is_differentiated() or not kernel._is_constant() or dispatch._watchers:
        return None
    for tensor in (a, b) if weights is None else (a, b, weights):
        if (
            type(tensor) is not Tensor
            or tensor.dtype is not torch.float32
            or tensor.layout is not torch.strided
        ):
            return None
        if not ((tensor.is_cpu or tensor.is_cuda) and tensor.is_contiguous()) or tensor.is_neg():
            return None
    if weights is not None and weights.requires_grad:
        return None
    return (
        a.shape,
        a.device,
        b.shape,
        b.device,
        None if weights is None else (weights.shape, weights.device),
        kernel,
        *options,
    )


def remember(
    key: Any, kernel: BoundKernel, sets: list[Tensor], options: Options, unbiased: bool, general: Any
) -> None:
    """Called once the general path has checked a call. `general(a, b, weights)` takes that path again."""
    a, b = sets
    if (
        key in calls
        or len(calls) >= MOST_REMEMBERED
        or (a.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return
    weighted, shape = key[4] is not None, Shape.of(a, b)
    task = Task(
        kernel.profile, *options, "all", "Dense" if weighted else "Uniform", not weighted, not unbiased
    )
    tasks = {(x, y): task._replace(want_a=x, want_b=y) for x in (False, True) for y in (False, True)}
    routes, least = dispatch.small_routes(task, shape, a.device), -math.inf if weighted or unbiased else 0.0
    calls[key] = Call(tasks, routes, shape, kernel.rates, least, general) if routes else None


def _compute(call: Call, wanted: tuple[bool, bool], a: Tensor, b: Tensor, weights: Tensor | None) -> Any:
    task, total = call.tasks[wanted], a.new_empty(())
    pairs = Uniform() if weights is None else Dense(weights, weights, weights)
    for route in call.routes:
        if (sums := route(task, call.shape, a, b, call.rates, pairs, total, call.least)) is not None:
            break
    return sums


def _scaled_by(upstream: Tensor, gradients: list[Any]) -> list[Any]:
    """Gradients that the forward pass formed, times what the backward pass brings."""
    plain = not (is_traced((upstream,)) or is_differentiated())
    disposable = plain and not torch._C._autograd._get_current_graph_task_keep_graph()
    if disposable and upstream.is_cpu:  # This spares a pass over them.
        factor = upstream.item()
        return [g if g is None or factor == 1 else g.mul_(factor) for g in gradients]
    return [g if g is None else g * upstream for g in gradients]


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, a: Tensor, b: Tensor, weights: Tensor | None) -> Tensor:
        total, *gradients = _compute(call, ctx.needs_input_grad[1:3], a, b, weights)
        ctx.call = call
        ctx.save_for_backward(a, b, weights, *gradients)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        a, b, weights, *gradients = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return None, *_scaled_by(upstream, gradients), None
        sets = a.view_as(a), b.view_as(b)  # so that one tensor given twice still has two gradients
        wanted = [rows for rows, need in zip(sets, ctx.needs_input_grad[1:3], strict=True) if need]
        found = iter(
            torch.autograd.grad(ctx.call.general(*sets, weights), wanted, upstream, create_graph=True)
        )
        return None, *(next(found) if need else None for need in ctx.needs_input_grad[1:3]), None


_apply = super(torch.autograd.Function, _Loss).apply  # type: ignore[misc]


def loss(key: Any, a: Any, b: Any, weights: Any) -> Tensor | None:
    """None unless a call like this has been remembered."""
    if (call := calls.get(key)) is None:
        return None
    try:
        with torch.cuda.device(a.device) if a.is_cuda else _NOTHING:
            if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
                return _apply(call, a, b, weights)
            return _compute(call, (False, False), a, b, weights)[0]
    except BuildError:  # The general path says so, and finds another route.
        calls[key] = None
        return None
