"""The ridge solve with the gram matrix of the conditions, in float64."""

from typing import Any

import torch
from torch import Tensor

from .. import _dispatch
from .._inputs import Options
from .derivatives import Gradients, first_order, needs_gradient, refuse_tangents
from .matrices import gram
from .pair_sum import gram_gradients


def ridge_solve(y: Tensor, rhs: Tensor, gammas: Tensor, ridge: float, options: Options) -> Tensor:
    """(K_y + ridge·I)⁻¹ rhs."""
    refuse_tangents(y, rhs, gammas)
    return ridge_solve_op(y, rhs, gammas, ridge, options.backend)


def ridge_weights(y: Tensor, gammas: Tensor, ridge: float, options: Options) -> Tensor:
    """W = A K A: in one fused call, or as two solves when a gradient has to pass through them."""
    if needs_gradient(y) or needs_gradient(gammas):
        half = ridge_solve(y, gram(y, None, gammas, options), gammas, ridge, options)
        return ridge_solve(y, half.mT, gammas, ridge, options)
    refuse_tangents(y, gammas)
    return ridge_solve_op(y, None, gammas, ridge, options.backend)


@torch.library.custom_op("fastmmd::ridge_solve", mutates_args=())
def ridge_solve_op(y: Tensor, rhs: Tensor | None, gammas: Tensor, ridge: float, backend: str) -> Tensor:
    y, rhs, gammas = y.contiguous(), rhs if rhs is None else rhs.contiguous(), gammas.contiguous()
    result = _dispatch.run(backend, y.device, lambda chosen: chosen.ridge_solve(y, rhs, gammas, ridge))
    if y.device.type == "cpu" and result[:, 0, 0].isnan().any():
        given = (tensor for tensor in (y, rhs, gammas) if tensor is not None)
        if all(tensor.isfinite().all() for tensor in given):
            raise ValueError(
                f"ridge={ridge:g} is too small for these conditions: K + ridge·I is singular in float64; "
                "use a larger ridge"
            )
    return result


@ridge_solve_op.register_fake
def _(y: Tensor, rhs: Tensor | None, *rest: Any) -> Tensor:
    return y.new_empty(*y.shape[:2], y.shape[1] if rhs is None else rhs.shape[2])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    y, _, gammas, ctx.ridge, ctx.backend = inputs
    ctx.save_for_backward(y, gammas, output)


@first_order
def _backward(ctx: Any, upstream: Tensor) -> Gradients:
    y, gammas, solution = ctx.saved_tensors
    grad_rhs = ridge_solve_op(y, upstream, gammas, ctx.ridge, ctx.backend)
    needs = (ctx.needs_input_grad[0], False, ctx.needs_input_grad[2])
    grad_kernel = -grad_rhs @ solution.mT
    grad_y, _, grad_gammas = gram_gradients(y, None, gammas, grad_kernel, needs, (ctx.backend, "float32"))
    return grad_y, grad_rhs, grad_gammas, None, None


ridge_solve_op.register_autograd(_backward, setup_context=_save)
