"""The gradient of many rows by direct differences: for small D, for float64, and after cancellation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import AB, PairSum
from .distances import clamped_rows, direct_distances, gaussian, pulls
from .launch import ceil_div, configure, launch
from .weights import pair_weights, weights_of


@triton.jit
def coefficient_tile(
    distances: tl.tensor, weights: tl.tensor, factor: tl.tensor,
    gammas_ptr: tl.tensor, slopes_ptr: tl.tensor, sigmas: tl.tensor,
) -> tl.tensor:  # fmt: skip
    slope = tl.zeros_like(distances)
    for sigma in range(sigmas):
        slope += (factor * tl.load(slopes_ptr + sigma)).to(slope.dtype) * gaussian(
            distances, tl.load(gammas_ptr + sigma)
        )
    return slope * weights.to(slope.dtype)


@triton.jit(do_not_specialize=["kind", "n", "m", "sigmas", "side", "within", "across"])
def direct_gradient_kernel(
    own_ptr: tl.tensor, other_ptr: tl.tensor, own_weights_ptr: tl.tensor, other_weights_ptr: tl.tensor,
    own_groups_ptr: tl.tensor, other_groups_ptr: tl.tensor,
    own_dense_ptr: tl.tensor, cross_dense_ptr: tl.tensor,
    gammas_ptr: tl.tensor, slopes_ptr: tl.tensor, scales_ptr: tl.tensor, skip_ptr: tl.tensor,
    running_ptr: tl.tensor, gradient_ptr: tl.tensor, terms_ptr: tl.tensor,
    kind: tl.tensor, n: tl.tensor, m: tl.tensor, features: tl.tensor, sigmas: tl.tensor,
    side: tl.tensor, within: tl.tensor, across: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, FEATURES: tl.constexpr, DTYPE: tl.constexpr,
) -> None:  # fmt: skip
    # A program owns ROWS rows. `within` and `across` count the columns in its own set and in the other.
    # Its totals outgrow the registers at large D, so they live in `running`, in float64.
    problem = tl.program_id(0) // tl.cdiv(n, ROWS)
    if tl.load(skip_ptr + problem) == 0:
        rows = tl.program_id(0) % tl.cdiv(n, ROWS) * ROWS + tl.arange(0, ROWS)
        own_rows = clamped_rows(problem, rows, n)
        gammas_ptr += problem * sigmas
        slopes_ptr += problem * sigmas
        terms = tl.zeros((ROWS, COLUMNS), DTYPE)
        width = tl.maximum(within, across)
        for left in range(0, width, COLUMNS):
            columns = left + tl.arange(0, COLUMNS)
            near_rows, far_rows = clamped_rows(problem, columns, n), clamped_rows(problem, columns, m)
            to_own, to_other = tl.zeros_like(terms), tl.zeros_like(terms)
            if left < within:
                distances = direct_distances(
                    own_ptr, own_ptr, own_rows, near_rows, features, 0, features, FEATURES, DTYPE
                )
                weights = pair_weights(
                    own_weights_ptr, own_weights_ptr, own_groups_ptr, own_groups_ptr, own_dense_ptr, kind,
                    problem, rows[:, None], columns[None, :], n, n, 1, 0, 0,
                )  # fmt: skip
                factor = -4 * tl.load(scales_ptr + problem * 3 + side)
                to_own = coefficient_tile(distances, weights, factor, gammas_ptr, slopes_ptr, sigmas)
                terms += to_own * distances * to_own
            if left < across:
                distances = direct_distances(
                    own_ptr, other_ptr, own_rows, far_rows, features, 0, features, FEATURES, DTYPE
                )
                weights = pair_weights(
                    own_weights_ptr, other_weights_ptr, own_groups_ptr, other_groups_ptr, cross_dense_ptr,
                    kind, problem, rows[:, None], columns[None, :], n, m, 0, side, 0,
                )  # fmt: skip
                factor = -2 * tl.load(scales_ptr + problem * 3 + 2)
                to_other = coefficient_tile(distances, weights, factor, gammas_ptr, slopes_ptr, sigmas)
                terms += to_other * distances * to_other
            for first in range(0, features, FEATURES):
                kept = first + tl.arange(0, FEATURES)
                feature = kept[None, None, :]
                own = tl.load(
                    own_ptr + own_rows[:, None, None] * features + feature, feature < features, 0.0
                ).to(DTYPE)
                both = pulls(own_ptr, near_rows, own, to_own, feature, features)
                both += pulls(other_ptr, far_rows, own, to_other, feature, features)
                place = own_rows[:, None] * features + kept[None, :]
                inside = (rows[:, None] < n) & (kept[None, :] < features)
                total = tl.sum(both, 1).to(tl.float64) + tl.load(
                    running_ptr + place, inside & (left > 0), 0.0
                )
                tl.debug_barrier()  # Several threads may hold one element: all read it before one writes it.
                if left + COLUMNS < width:
                    tl.store(running_ptr + place, total, inside)
                else:
                    tl.store(gradient_ptr + place, total, inside)
            tl.debug_barrier()
        tl.store(terms_ptr + own_rows, tl.sum(terms, 1), rows < n)


def direct_gradient(
    task: PairSum, side: int, variant: str, skip: Tensor | None = None, gradient: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """One set's gradient, and the size of its terms. Problems marked in `skip` keep their `gradient`."""
    own, other = task.sets[side], task.sets[1 - side]
    (problems, n, features), m = own.shape, other.shape[1]
    config, weights = configure("direct_gradient", variant, own.device), weights_of(task)
    skip = own.new_zeros(problems, dtype=torch.int32) if skip is None else skip
    gradient = torch.empty_like(own) if gradient is None else gradient
    running = gradient if own.dtype == torch.float64 else torch.empty_like(own, dtype=torch.float64)
    terms = own.new_empty(problems, n)
    launch(
        direct_gradient_kernel, config, problems * ceil_div(n, config.tiles.rows),
        own, other, weights.rows[side], weights.rows[1 - side],
        weights.groups[side], weights.groups[1 - side], weights.dense[side], weights.dense[AB],
        task.gammas, task.slopes, task.scales, skip, running, gradient, terms, weights.kind,
        n, m, features, task.gammas.shape[1], side, n * (side in task.blocks), m * (AB in task.blocks),
        DTYPE=tl.float64 if variant == "float64" else tl.float32,
    )  # fmt: skip
    return gradient, terms.sum(1).sqrt()
