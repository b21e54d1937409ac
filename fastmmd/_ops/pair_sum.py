"""The weighted pair sum. A scalar loss forms its gradient in the forward pass, with the tiles at hand."""

from typing import Any

import torch
from torch import Tensor

from .. import _dispatch
from .._inputs import Options
from ..backends.interface import AA, AB, BB, BLOCK_SIDES, PairSum
from . import matrices
from .derivatives import Gradients, first_order, needs_gradient, refuse_tangents

TENSOR_ARGUMENTS = 12


def pair_sum(
    a: Tensor,
    b: Tensor | None,
    gammas: Tensor,
    scales: Tensor,
    options: Options,
    *,
    cross_only: bool = False,
    row_weights: tuple[Tensor, Tensor] | None = None,
    groups: tuple[Tensor, Tensor] | None = None,
    dense: Tensor | None = None,
    own_dense: tuple[Tensor, Tensor] | None = None,
    self_pairs: bool = True,
    per_sigma: bool = False,
) -> Tensor:
    """The float64 total of `PairSum`, (P, S) if `per_sigma` and else (P, 1). Without `b`, the block aa alone.

    `dense` weighs every block, unless `own_dense` gives other matrices for aa and bb.
    """
    tensors = (*(row_weights or (None, None)), dense, *(own_dense or (None, None)), *(groups or (None, None)))
    refuse_tangents(a, b, gammas, *tensors)
    # With several outputs the gradient depends on how they are mixed, which only the backward pass knows.
    early = not per_sigma or gammas.shape[1] == 1
    want_a, want_b = early and needs_gradient(a), early and b is not None and needs_gradient(b)
    flags = (cross_only, self_pairs, per_sigma, False, want_a, want_b)
    op = pair_sum_op if _is_traced(a, b, gammas, *tensors) else _EagerPairSum.apply
    return op(a, b, gammas, scales, *tensors, None, *flags, options.backend, options.precision)[0]


def _is_traced(*tensors: Tensor | None) -> bool:
    """Whether a compiler, a transform or a tensor subclass may have to see the pair sum as one op."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or any(t is not None and (type(t) is not Tensor or t.is_meta) for t in tensors)
    )


def _blocks(b: Tensor | None, cross_only: bool) -> tuple[int, ...]:
    return (AA,) if b is None else (AB,) if cross_only else (AA, BB, AB)


def _forward(
    a: Tensor,
    b: Tensor | None,
    gammas: Tensor,
    scales: Tensor,
    a_weights: Tensor | None,
    b_weights: Tensor | None,
    dense: Tensor | None,
    dense_aa: Tensor | None,
    dense_bb: Tensor | None,
    a_groups: Tensor | None,
    b_groups: Tensor | None,
    mix: Tensor | None,
    cross_only: bool,
    self_pairs: bool,
    per_sigma: bool,
    moment: bool,
    want_a: bool,
    want_b: bool,
    backend: str,
    precision: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    def weights(first: Tensor | None, second: Tensor | None) -> tuple[Tensor, Tensor] | None:
        if first is None or second is None:
            return None
        return first.to(a.dtype).contiguous(), second.to(a.dtype).contiguous()

    if dense is not None:
        dense = dense.to(a.dtype).contiguous()
    a = a.contiguous()
    task = PairSum(
        sets=(a, a if b is None else b.contiguous()),
        gammas=gammas.contiguous(),
        scales=scales.contiguous(),
        blocks=_blocks(b, cross_only),
        row_weights=weights(a_weights, b_weights),
        dense=None if dense is None else (*(weights(dense_aa, dense_bb) or (dense, dense)), dense),
        groups=None
        if a_groups is None or b_groups is None
        else (a_groups.contiguous(), b_groups.contiguous()),
        mix=mix,
        self_pairs=self_pairs,
        per_sigma=per_sigma,
        moment=moment,
        wanted=(want_a, want_b),
        precision=precision,
    )
    sums, gradients = _dispatch.run(backend, a.device, lambda chosen: chosen.pair_sum(task))
    grad_a, grad_b = (a.new_empty(0) if gradient is None else gradient for gradient in gradients)
    return (sums * scales.unsqueeze(2)).sum(1), sums, grad_a, grad_b


pair_sum_op = torch.library.custom_op("fastmmd::pair_sum", _forward, mutates_args=())


@pair_sum_op.register_fake
def _(a: Tensor, b: Tensor, gammas: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    *_, per_sigma, _moment, want_a, want_b, _backend, _precision = rest
    problems, outputs = a.shape[0], gammas.shape[1] if per_sigma else 1
    return (
        gammas.new_empty(problems, outputs),
        gammas.new_empty(problems, 3, outputs),
        a.new_empty(a.shape if want_a else 0),
        a.new_empty(b.shape if want_b else 0),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.settings = inputs[TENSOR_ARGUMENTS:]
    ctx.save_for_backward(*inputs[: TENSOR_ARGUMENTS - 1], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


@first_order
def _backward(ctx: Any, upstream: Tensor | None, *_: None) -> Gradients:
    *tensors, sums, grad_a, grad_b = ctx.saved_tensors
    a, b, gammas, scales, a_weights, b_weights, dense, dense_aa, dense_bb, _, _ = tensors
    cross_only, self_pairs, _, _, have_a, have_b, *how = ctx.settings
    needs = ctx.needs_input_grad
    gradients: list[Tensor | None] = [None] * len(needs)
    if upstream is None:
        return tuple(gradients)

    if (needs[0] and not have_a) or (needs[1] and not have_b):
        flags = (cross_only, self_pairs, False, False, needs[0], needs[1])
        _, _, grad_a, grad_b = pair_sum_op(*tensors, upstream.expand_as(gammas), *flags, *how)
        gradients[:2] = grad_a if needs[0] else None, grad_b if needs[1] else None
    else:
        factor = upstream.to(a.dtype).unsqueeze(2)
        gradients[:2] = grad_a * factor if needs[0] else None, grad_b * factor if needs[1] else None
    if not any(needs[2:]):
        return tuple(gradients)

    # The remaining gradients are differences of near-equal sums, so they are formed in float64.
    sets = (a.double(), (a if b is None else b).double())
    blocks = _blocks(b, cross_only)
    if needs[2]:
        flags = (cross_only, self_pairs, True, True, False, False)
        moments = pair_sum_op(sets[0], None if b is None else sets[1], *tensors[2:], None, *flags, *how)[0]
        gradients[2] = -upstream * moments
    if needs[3]:
        gradients[3] = (sums * upstream.unsqueeze(1)).sum(2)
    if needs[4] or needs[5]:
        mix = upstream.expand_as(gammas)
        both = _row_weight_gradients(
            sets, (a_weights, b_weights), gammas, scales, mix, blocks, self_pairs, how
        )
        gradients[4:6] = both[0].to(a_weights.dtype), both[1].to(b_weights.dtype)
    if any(needs[6:9]):
        grams = {}
        for block in blocks:
            left, right = BLOCK_SIDES[block]
            matrix = matrices.gram_op(sets[left], sets[right] if block == AB else None, gammas, *how)
            grams[block] = matrix * (scales[:, block, None] * upstream).unsqueeze(2)
        if dense_aa is not None:
            gradients[7:9] = grams.pop(AA).to(dense_aa.dtype), grams.pop(BB).to(dense_bb.dtype)
        gradients[6] = torch.stack(list(grams.values())).sum(0).to(dense.dtype)
    return tuple(gradients)


def _row_weight_gradients(
    sets: tuple[Tensor, Tensor],
    weights: tuple[Tensor, Tensor],
    gammas: Tensor,
    scales: Tensor,
    mix: Tensor,
    blocks: tuple[int, ...],
    self_pairs: bool,
    how: list[str],
) -> list[Tensor]:
    gradients = [torch.zeros_like(side, dtype=torch.float64) for side in weights]
    for block in blocks:
        for own, other in dict.fromkeys([BLOCK_SIDES[block], BLOCK_SIDES[block][::-1]]):
            vector = weights[other].double()
            products = matrices.kernel_matmul_op(sets[own], sets[other], vector.unsqueeze(2), gammas, *how)[
                ..., 0
            ]
            if block != AB:
                products = 2 * (products if self_pairs else products - vector.unsqueeze(1))
            gradients[own] = gradients[own] + scales[:, block, None] * (products * mix.unsqueeze(2)).sum(1)
    return gradients


pair_sum_op.register_autograd(_backward, setup_context=_save)


class _EagerPairSum(torch.autograd.Function):
    """The op without the dispatcher, which costs as much as a small loss itself."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    backward = staticmethod(_backward)


def gram_gradients(
    a: Tensor,
    b: Tensor | None,
    gammas: Tensor,
    upstream: Tensor,
    needs: tuple[bool, ...],
    how: tuple[str, str],
) -> Gradients:
    """Gradients in a, b and gammas of Σ upstream ∘ K, which is a pair sum with dense weights."""
    weighing = (gammas, gammas.new_ones(a.shape[0], 3), None, None, upstream, *[None] * 5)
    grad_a = grad_b = grad_gammas = None
    if needs[0] or needs[1]:
        _, _, grad_a, grad_b = pair_sum_op(
            a, b, *weighing, True, True, False, False, needs[0], needs[1], *how
        )
    if needs[2]:
        grad_gammas = -pair_sum_op(a, b, *weighing, True, True, True, True, False, False, *how)[0]
    return grad_a if needs[0] else None, grad_b if needs[1] else None, grad_gammas


def _save_gram(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.how = inputs[3:]


@first_order
def _gram_backward(ctx: Any, upstream: Tensor) -> Gradients:
    a, b, gammas = ctx.saved_tensors
    return *gram_gradients(a, b, gammas, upstream, ctx.needs_input_grad, ctx.how), None, None


matrices.gram_op.register_autograd(_gram_backward, setup_context=_save_gram)
