import math

import torch
from torch import Tensor

from . import _ops
from ._bandwidths import PAPER_SIGMAS, Sigmas, to_gammas
from ._inputs import Array, Layout, as_tensor, check_options, checked, constant_rows, sample_sets, weights_for


def mmd2(
    a: Array,
    b: Array,
    *,
    sigmas: Sigmas = PAPER_SIGMAS,
    unbiased: bool = False,
    a_weights: Array | None = None,
    b_weights: Array | None = None,
    per_sigma: bool = False,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """MMD² = mean k(a, a) + mean k(b, b) − 2 mean k(a, b), in memory linear in the rows.

    `unbiased` leaves out self-pairs, so the result may be negative. Sample weights are non-negative and
    are normalised to sum to one. `per_sigma` adds a last axis with each bandwidth's share.
    """
    options = check_options(backend, precision)
    sets, layout = sample_sets(batch_dims, a=a, b=as_tensor("b", b))
    gammas = to_gammas("sigmas", sigmas, sets, options)
    scales, weights = estimator_weights(sets, layout, unbiased, a_weights, b_weights)
    total = _ops.pair_sum(
        sets[0],
        sets[1],
        gammas,
        scales,
        options,
        row_weights=weights,
        self_pairs=not unbiased,
        per_sigma=per_sigma,
    )
    return mmd_result(total, layout, unbiased, per_sigma)


def mmd_result(total: Tensor, layout: Layout, unbiased: bool, per_sigma: bool) -> Tensor:
    if not unbiased:  # A squared norm: rounding must not hand a negative number to the caller's sqrt.
        total = total - total.detach().clamp(max=0)
    return layout.restore(total, *(total.shape[1:] if per_sigma else ()))


def pair_count(name: str, rows: int, unbiased: bool) -> int:
    if unbiased and rows < 2:
        raise ValueError(f"unbiased=True needs at least two rows in {name}, got {rows}")
    return rows * (rows - 1) if unbiased else rows * rows


def estimator_weights(
    sets: list[Tensor], layout: Layout, unbiased: bool, a_weights: Array | None, b_weights: Array | None
) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
    """The scale of each block, and the row weights unless they are uniform."""
    a, b = sets
    n, m = a.shape[1], b.shape[1]
    uniform = (1 / pair_count("a", n, unbiased), 1 / pair_count("b", m, unbiased), -2 / (n * m))
    if a_weights is None and b_weights is None:
        return constant_rows(uniform, a), None
    weights = _relative_weights("a", a_weights, a, layout), _relative_weights("b", b_weights, b, layout)
    masses = [side.sum(1) for side in weights]
    scales = []
    for name, side, mass in zip("ab", weights, masses, strict=True):
        pairs = mass.square()
        if unbiased:
            pairs = pairs - side.square().sum(1)
            pairs = checked(
                pairs, pairs > 0, f"unbiased=True needs two positive {name}_weights to give a pair weight"
            )
        scales.append(1 / pairs)
    return torch.stack([*scales, -2 / (masses[0] * masses[1])], 1), weights


def _relative_weights(owner: str, given: Array | None, rows: Tensor, layout: Layout) -> Tensor:
    if given is None:
        return rows.new_ones(rows.shape[:2], dtype=torch.float64)
    name = f"{owner}_weights"
    weights = weights_for(name, given, owner, layout, rows.shape[1]).double()
    weights = checked(
        weights, (weights >= 0) & (weights < math.inf), f"{name} must be non-negative and finite"
    )
    largest = weights.detach().amax(1, keepdim=True)
    weights = weights / checked(largest, largest > 0, f"{name} must have a positive sum")
    # Round as the backend will, so that the scales normalise the very weights that it uses.
    return weights + (weights.to(rows.dtype) - weights).detach()
