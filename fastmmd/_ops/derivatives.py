"""Makes a derivative that the ops cannot supply an error, where autograd would take it to be zero."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

Gradients = tuple[Tensor | None, ...]


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError("fastmmd has no second derivatives; the formulas in fastmmd.reference do")


def first_order(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """Unlike `once_differentiable`, this ties the gradients to the saved inputs, so no path slips past."""

    @functools.wraps(backward)
    def guarded(ctx: Any, *upstream: Tensor | None) -> Gradients:
        if not torch.is_grad_enabled():
            return backward(ctx, *upstream)
        with torch.no_grad():
            gradients = backward(ctx, *upstream)
        sources = [t for t in (*ctx.saved_tensors, *upstream) if t is not None and t.requires_grad]
        return tuple(g if g is None else _Final.apply(g, *sources) for g in gradients)

    return guarded


def refuse_tangents(*tensors: Tensor | None) -> None:
    if forward_ad._current_level >= 0 and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise RuntimeError("fastmmd has no forward-mode derivatives; the formulas in fastmmd.reference do")


def needs_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()
