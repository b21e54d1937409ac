"""The pair sum for few, long rows, where one tile would occupy one multiprocessor.

Three kernels: distances split over the features, then all bandwidths and weights, then the gradient.
Differences are direct throughout, so nothing needs centring or repair.
"""

import dataclasses
from typing import Any

import torch
import triton
import triton.language as tl

from ..interface import PairSum, PairSumResult
from .distances import clamped_rows, direct_distances, pulls
from .launch import ceil_div, configure, launch
from .weights import pair_weights, weights_of

MOST_ROWS = 256
MOST_PAIRS = 1 << 22
MOST_SPLITS = tl.constexpr(16)
TARGET_PROGRAMS = 1024
FLOAT64_FEATURES = 32  # so little work that float64 is free, and few features average no rounding away


@triton.jit(do_not_specialize=["n", "m", "side", "first_block", "blocks", "splits"])
def partial_distances_kernel(
    a_ptr: tl.tensor, b_ptr: tl.tensor, partials_ptr: tl.tensor,
    n: tl.tensor, m: tl.tensor, side: tl.tensor, features: tl.tensor,
    first_block: tl.tensor, blocks: tl.tensor, splits: tl.tensor, split_features: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    # partials: (problems, blocks, splits, side, side)
    across, down = tl.cdiv(side, COLUMNS), tl.cdiv(side, ROWS)
    tile, plane = tl.program_id(0) % (across * down), tl.program_id(0) // (across * down)
    split, block, problem = plane % splits, first_block + plane // splits % blocks, plane // (splits * blocks)
    left_ptr, right_ptr, height, width = a_ptr, b_ptr, n, m
    if block == 0:
        right_ptr, width = a_ptr, n
    if block == 1:
        left_ptr, height = b_ptr, m
    top, left = tile // across * ROWS, tile % across * COLUMNS
    if (top < height) & (left < width) & ((block == 2) | (left + COLUMNS > top)):
        rows, columns = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
        start = split * split_features
        distances = direct_distances(
            left_ptr, right_ptr, clamped_rows(problem, rows, height), clamped_rows(problem, columns, width),
            features, start, tl.minimum(start + split_features, features), FEATURES, a_ptr.dtype.element_ty,
        )  # fmt: skip
        place = (plane.to(tl.int64) * side + rows[:, None]) * side + columns[None, :]
        tl.store(partials_ptr + place, distances, (rows[:, None] < height) & (columns[None, :] < width))


@triton.jit(
    do_not_specialize=[
        "kind", "n", "m", "side", "sigmas", "first_block", "blocks", "splits",
        "self_pairs", "per_sigma", "moment", "differentiate",
    ]
)  # fmt: skip
def pair_terms_kernel(
    partials_ptr: tl.tensor, gammas_ptr: tl.tensor, slopes_ptr: tl.tensor, scales_ptr: tl.tensor,
    a_weights_ptr: tl.tensor, b_weights_ptr: tl.tensor, a_groups_ptr: tl.tensor, b_groups_ptr: tl.tensor,
    aa_ptr: tl.tensor, bb_ptr: tl.tensor, ab_ptr: tl.tensor, sums_ptr: tl.tensor, coefficients_ptr: tl.tensor,
    kind: tl.tensor, n: tl.tensor, m: tl.tensor, side: tl.tensor, sigmas: tl.tensor,
    first_block: tl.tensor, blocks: tl.tensor, splits: tl.tensor,
    self_pairs: tl.tensor, per_sigma: tl.tensor, moment: tl.tensor, differentiate: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    # A program takes COLUMNS consecutive pairs of one block, in float64.
    # sums: (problems, 3, chunks, outputs); coefficients: (problems, n + m, n + m)
    chunks = tl.cdiv(side * side, COLUMNS)
    chunk, plane = tl.program_id(0) % chunks, tl.program_id(0) // chunks
    block, problem = first_block + plane % blocks, plane // blocks
    left_weights_ptr, left_groups_ptr, height, top = a_weights_ptr, a_groups_ptr, n, n * 0
    right_weights_ptr, right_groups_ptr, width, left = b_weights_ptr, b_groups_ptr, m, n
    dense_ptr = ab_ptr
    if block == 0:
        right_weights_ptr, right_groups_ptr, dense_ptr = a_weights_ptr, a_groups_ptr, aa_ptr
        width, left = n, n * 0
    if block == 1:
        left_weights_ptr, left_groups_ptr, height, top, dense_ptr = b_weights_ptr, b_groups_ptr, m, n, bb_ptr
    pairs = chunk * COLUMNS + tl.arange(0, COLUMNS)
    rows, columns = pairs // side, pairs % side
    inside, symmetric = (rows < height) & (columns < width), block != 2

    stored = tl.where(symmetric & (columns < rows), columns * side + rows, pairs)
    partials_ptr += plane.to(tl.int64) * splits * side * side + stored
    distances = tl.zeros((COLUMNS,), tl.float64)
    for split in tl.static_range(MOST_SPLITS):  # Unrolled, so that all loads are in flight together.
        present = inside & (rows < tl.where(split < splits, height, 0))
        distances += tl.load(partials_ptr + split * side * side, present, 0.0).to(tl.float64)
    weights = pair_weights(
        left_weights_ptr, right_weights_ptr, left_groups_ptr, right_groups_ptr, dense_ptr, kind,
        problem, rows, columns, height, width, symmetric, 0, self_pairs,
    ).to(tl.float64)  # fmt: skip
    factors = tl.where(moment != 0, weights * tl.minimum(distances, 1e300), weights)

    sums_ptr += ((problem.to(tl.int64) * 3 + block) * chunks + chunk) * tl.where(per_sigma != 0, sigmas, 1)
    mixture, slope = tl.zeros_like(distances), tl.zeros_like(distances)
    for sigma in range(sigmas):
        values = tl.exp(-tl.load(gammas_ptr + problem * sigmas + sigma) * distances)
        mixture += values
        slope += tl.load(slopes_ptr + problem * sigmas + sigma) * values
        if per_sigma != 0:
            tl.store(sums_ptr + sigma, tl.sum(factors * values, 0))
    if per_sigma == 0:
        tl.store(sums_ptr, tl.sum(factors * mixture, 0))

    if differentiate != 0:
        slope *= weights * tl.load(scales_ptr + problem * 3 + block) * tl.where(symmetric, -4.0, -2.0)
        coefficients_ptr += problem.to(tl.int64) * (n + m) * (n + m)
        tl.store(coefficients_ptr + (top + rows) * (n + m) + left + columns, slope, inside)
        if block == 2:
            tl.store(coefficients_ptr + (left + columns) * (n + m) + rows, slope, inside)


@triton.jit(do_not_specialize=["n", "m", "count", "top"])
def pooled_gradient_kernel(
    own_ptr: tl.tensor, a_ptr: tl.tensor, b_ptr: tl.tensor,
    coefficients_ptr: tl.tensor, gradient_ptr: tl.tensor,
    n: tl.tensor, m: tl.tensor, count: tl.tensor, top: tl.tensor, features: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    # Σ_j C_ij (z_i − z_j) for the `count` rows of one set, which start at row `top` of C.
    slices, down = tl.cdiv(features, FEATURES), tl.cdiv(count, ROWS)
    problem = tl.program_id(0) // (slices * down)
    rows = tl.program_id(0) // slices % down * ROWS + tl.arange(0, ROWS)
    kept = tl.program_id(0) % slices * FEATURES + tl.arange(0, FEATURES)
    feature, own_rows = kept[None, None, :], clamped_rows(problem, rows, count)
    own = tl.load(own_ptr + own_rows[:, None, None] * features + feature, feature < features, 0.0)
    coefficients_ptr += (problem.to(tl.int64) * (n + m) + top + tl.minimum(rows, count - 1))[:, None] * (
        n + m
    )
    total = tl.zeros((ROWS, COLUMNS, FEATURES), own.dtype)
    for first in range(0, tl.maximum(n, m), COLUMNS):
        # a_j and b_j go together: when the sets are close, their pulls cancel before they meet the total.
        columns = first + tl.arange(0, COLUMNS)
        to_a = tl.load(coefficients_ptr + columns[None, :], columns[None, :] < n, 0.0)
        to_b = tl.load(coefficients_ptr + n + columns[None, :], columns[None, :] < m, 0.0)
        from_a = pulls(a_ptr, clamped_rows(problem, columns, n), own, to_a, feature, features)
        total += from_a + pulls(b_ptr, clamped_rows(problem, columns, m), own, to_b, feature, features)
    inside = (rows[:, None] < count) & (kept[None, :] < features)
    tl.store(gradient_ptr + own_rows[:, None] * features + kept[None, :], tl.sum(total, 1), inside)


def suits(task: PairSum) -> bool:
    side = max(rows.shape[1] for rows in task.sets)
    return side <= MOST_ROWS and len(task.gammas) * side * side <= MOST_PAIRS


def pair_sum(task: PairSum) -> PairSumResult:
    a, b = task.sets
    (problems, n, features), m = a.shape, b.shape[1]
    if a.dtype == torch.float32 and features <= FLOAT64_FEATURES:
        sums, gradients = pair_sum(_in_float64(task))
        return PairSumResult(sums, [g if g is None else g.float() for g in gradients])
    variant = "direct" if a.dtype == torch.float32 else "float64"
    side, blocks, differentiate = max(n, m), len(task.blocks), any(task.wanted)

    config = configure("partial_distances", variant, a.device)
    programs = problems * blocks * ceil_div(side, config.tiles.rows) * ceil_div(side, config.tiles.columns)
    splits = min(MOST_SPLITS.value, ceil_div(TARGET_PROGRAMS, programs))
    step = max(16, config.tiles.features)
    split_features = ceil_div(features, splits * step) * step
    splits = ceil_div(features, split_features)
    partials = a.new_empty(problems, blocks, splits, side, side)
    launch(
        partial_distances_kernel, config, programs * splits,
        a, b, partials, n, m, side, features, task.blocks[0], blocks, splits, split_features,
    )  # fmt: skip

    config = configure("pair_terms", variant, a.device)
    chunks = ceil_div(side * side, config.tiles.columns)
    allocate = torch.empty if blocks == 3 else torch.zeros
    sums = allocate(problems, 3, chunks, task.outputs, dtype=torch.float64, device=a.device)
    coefficients = (
        allocate(problems, n + m, n + m, dtype=a.dtype, device=a.device) if differentiate else partials
    )
    weights = weights_of(task)
    launch(
        pair_terms_kernel, config, problems * blocks * chunks,
        partials, task.gammas, task.slopes, task.scales, *weights.rows, *weights.groups, *weights.dense,
        sums, coefficients, weights.kind, n, m, side, task.gammas.shape[1], task.blocks[0], blocks, splits,
        int(task.self_pairs), int(task.per_sigma), int(task.moment), int(differentiate),
    )  # fmt: skip

    config = configure("pooled_gradient", variant, a.device)
    gradients = [
        torch.empty_like(rows) if wanted else None
        for rows, wanted in zip(task.sets, task.wanted, strict=True)
    ]
    for own, gradient, top in zip(task.sets, gradients, (0, n), strict=True):
        if gradient is not None:
            count = own.shape[1]
            programs = (
                problems * ceil_div(count, config.tiles.rows) * ceil_div(features, config.tiles.features)
            )
            launch(
                pooled_gradient_kernel, config, programs,
                own, a, b, coefficients, gradient, n, m, count, top, features,
            )  # fmt: skip
    return PairSumResult(sums.sum(2), gradients)


def _in_float64(task: PairSum) -> PairSum:
    held: dict[str, Any] = {name: getattr(task, name) for name in ("sets", "row_weights", "dense")}
    held = {name: group and tuple(t.double() for t in group) for name, group in held.items()}
    return dataclasses.replace(task, **held)
