"""The maximum mean discrepancy."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._engine.ops import pair_sum
from .._engine.weights import UNIFORM, PairWeights, RankOne
from .._inputs import Array, Layout, Options, check_options, checked, sample_sets, weights_for
from ..kernels import Kernel, Sigmas
from .bandwidths import PAPER_KERNEL, bind_lazily, chosen_kernel

PairSum = Callable[..., Tensor]  # `pair_sum`, or the form of it that several ranks share


def mmd2(
    a: Array,
    b: Array,
    *,
    sigmas: Sigmas | None = None,
    kernel: Kernel | None = None,
    unbiased: bool = False,
    a_weights: Array | None = None,
    b_weights: Array | None = None,
    per_sigma: bool = False,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """MMD² = mean k(a, a) + mean k(b, b) − 2 mean k(a, b), in memory linear in the rows.

    The kernel is `kernel`, or Gaussians of the widths `sigmas`, by default `PAPER_SIGMAS`.
    `unbiased` leaves out self-pairs, so the result may be negative. Sample weights are non-negative and
    are normalised to sum to one. `per_sigma` adds a last axis with each bandwidth's share.
    """
    options, kernel = check_options(backend, precision), chosen_kernel("sigmas", sigmas, kernel, PAPER_KERNEL)
    sets, layout = sample_sets(batch_dims, a=a, b=b)
    return mmd2_by(pair_sum, sets, layout, kernel, options, unbiased, (a_weights, b_weights), per_sigma)


def mmd2_by(
    summed: PairSum,
    sets: list[Tensor],
    layout: Layout,
    kernel: Kernel,
    options: Options,
    unbiased: bool,
    given: tuple[Array | None, Array | None],
    per_sigma: bool,
) -> Tensor:
    if unbiased:
        check_two_rows("unbiased=True", a=sets[0], b=sets[1])
    uniform = given[0] is None and given[1] is None
    weights = UNIFORM if uniform else _sample_weights(sets, layout, unbiased, given)
    total = summed(
        bind_lazily(kernel, sets, options),
        *sets,
        options,
        "all",
        weights,
        None if per_sigma else layout.batch_shape,
        average=uniform,
        self_pairs=not unbiased,
        per_bandwidth=bool(per_sigma),
        balanced=True,
        nonnegative=not unbiased,
        float32_total=layout.dtype is torch.float32,
    )
    return layout.restore(total, *(total.shape[1:] if per_sigma else ()))


def without_negative_rounding(squared_norm: Tensor) -> Tensor:
    """Rounding must not hand a negative number to the caller's square root. The gradient is unchanged."""
    return squared_norm - squared_norm.detach().clamp(max=0)


def check_two_rows(what: str, **named: Tensor) -> None:
    for name, rows in named.items():
        if rows.shape[1] < 2:
            raise ValueError(f"{what} needs at least two rows in {name}, got {rows.shape[1]}")


def _sample_weights(
    sets: list[Tensor], layout: Layout, unbiased: bool, given: tuple[Array | None, Array | None]
) -> PairWeights:
    shares = [_shares(*side, layout) for side in zip("ab", given, sets, strict=True)]
    own = shares
    if unbiased:
        own = []
        for name, side in zip("ab", shares, strict=True):
            pairs = (side * (side.sum(1, keepdim=True) - side)).sum(1, keepdim=True)
            message = f"unbiased=True needs two positive {name}_weights to give a pair weight"
            own.append(side / checked(pairs, pairs > 0, message).sqrt())
    return RankOne(*shares, *own)


def _shares(owner: str, given: Array | None, rows: Tensor, layout: Layout) -> Tensor:
    if given is None:
        return rows.new_full(rows.shape[:2], 1 / rows.shape[1], dtype=torch.float64)
    name = f"{owner}_weights"
    weights = weights_for(name, given, owner, layout, rows.shape[1]).double()
    weights = checked(
        weights, (weights >= 0) & (weights < math.inf), f"{name} must be non-negative and finite"
    )
    largest = weights.detach().amax(1, keepdim=True)
    weights = weights / checked(largest, largest > 0, f"{name} must have a positive sum")
    return weights / weights.sum(1, keepdim=True)
