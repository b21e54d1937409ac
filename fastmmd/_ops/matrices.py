"""Ops with a matrix result. The gram matrix's gradient is a pair sum, and is registered beside that op."""

from typing import Any

import torch
from torch import Tensor

from .. import _dispatch
from .._inputs import Options
from ..backends.interface import robust_centre
from .derivatives import Gradients, first_order, refuse_tangents


def gram(a: Tensor, b: Tensor | None, gammas: Tensor, options: Options) -> Tensor:
    refuse_tangents(a, b, gammas)
    return gram_op(a, b, gammas, options.backend, options.precision)


def squared_distances(a: Tensor, b: Tensor | None, options: Options) -> Tensor:
    refuse_tangents(a, b)
    return distances_op(a, b, options.backend, options.precision)


def kernel_matmul(a: Tensor, b: Tensor, vectors: Tensor, gammas: Tensor, options: Options) -> Tensor:
    """K_s(a, b) @ vectors for each bandwidth, without K and without a gradient."""
    return kernel_matmul_op(a, b, vectors, gammas, options.backend, options.precision)


def _matrix(a: Tensor, b: Tensor | None, gammas: Tensor | None, backend: str, precision: str) -> Tensor:
    a, b = a.contiguous(), b if b is None else b.contiguous()
    return _dispatch.run(backend, a.device, lambda chosen: chosen.gram(a, b, gammas, precision))


@torch.library.custom_op("fastmmd::gram", mutates_args=())
def gram_op(a: Tensor, b: Tensor | None, gammas: Tensor, backend: str, precision: str) -> Tensor:
    return _matrix(a, b, gammas.contiguous(), backend, precision)


@torch.library.custom_op("fastmmd::squared_distances", mutates_args=())
def distances_op(a: Tensor, b: Tensor | None, backend: str, precision: str) -> Tensor:
    return _matrix(a, b, None, backend, precision)


@gram_op.register_fake
@distances_op.register_fake
def _(a: Tensor, b: Tensor | None, *rest: Any) -> Tensor:
    return a.new_empty(*a.shape[:2], (a if b is None else b).shape[1])


def _save_sets(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


@first_order
def _distances_backward(ctx: Any, upstream: Tensor) -> Gradients:
    a, b = ctx.saved_tensors
    centre = robust_centre(a)
    left, right = a - centre, (a if b is None else b) - centre
    grad_a = 2 * (upstream.sum(2).unsqueeze(2) * left - upstream @ right)
    grad_b = 2 * (upstream.sum(1).unsqueeze(2) * right - upstream.mT @ left)
    return (grad_a + grad_b, None, None, None) if b is None else (grad_a, grad_b, None, None)


distances_op.register_autograd(_distances_backward, setup_context=_save_sets)


@torch.library.custom_op("fastmmd::kernel_matmul", mutates_args=())
def kernel_matmul_op(
    a: Tensor, b: Tensor, vectors: Tensor, gammas: Tensor, backend: str, precision: str
) -> Tensor:
    a, b, vectors, gammas = (tensor.contiguous() for tensor in (a, b, vectors, gammas))
    return _dispatch.run(
        backend, a.device, lambda chosen: chosen.kernel_matmul(a, b, vectors, gammas, precision)
    )


@kernel_matmul_op.register_fake
def _(a: Tensor, b: Tensor, vectors: Tensor, gammas: Tensor, *rest: Any) -> Tensor:
    return a.new_empty(*gammas.shape, a.shape[1], vectors.shape[2])
