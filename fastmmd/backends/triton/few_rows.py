"""The pair sum for few, long rows, where one tile would occupy one multiprocessor.

Three launches: t split over the features, then all widths and weights, then the total and the gradients.
Differences are direct throughout, so nothing needs centring or repair.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import tolerances
from ..tasks import PairWeights, Shape, Sums, Task
from .formulas import constants, mixture
from .launch import Launcher, ceil_div
from .pairs import clamped_rows, direct_arguments

MOST_SPLITS = tl.constexpr(16)
TARGET_PROGRAMS = 1024
FLOAT64_FEATURES = 32  # so little work that float64 is free, and few features average no rounding away
BLOCKS = {"all": (0, 3), "own": (0, 1), "cross": (2, 1)}  # the first, and their number


@triton.jit(do_not_specialize=["n", "m", "side", "first_block", "blocks", "splits"])
def distances_kernel(
    a_ptr: tl.tensor, b_ptr: tl.tensor, partials_ptr: tl.tensor,
    n: tl.tensor, m: tl.tensor, side: tl.tensor, features: tl.tensor,
    first_block: tl.tensor, blocks: tl.tensor, splits: tl.tensor, split_features: tl.tensor,
    RADIAL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, FEATURES: tl.constexpr,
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
        t = direct_arguments(
            left_ptr, right_ptr, clamped_rows(problem, rows, height),
            clamped_rows(problem, columns, width), features,
            start, tl.minimum(start + split_features, features),
            FEATURES, partials_ptr.dtype.element_ty, RADIAL,
        )  # fmt: skip
        place = (plane.to(tl.int64) * side + rows[:, None]) * side + columns[None, :]
        tl.store(partials_ptr + place, t, (rows[:, None] < height) & (columns[None, :] < width))


@triton.jit(
    do_not_specialize=[
        "n", "m", "side", "widths", "first_block", "blocks", "splits",
        "average", "self_pairs", "differentiate",
    ]
)  # fmt: skip
def terms_kernel(
    partials_ptr: tl.tensor, rates_ptr: tl.tensor, aa_ptr: tl.tensor, bb_ptr: tl.tensor, ab_ptr: tl.tensor,
    sums_ptr: tl.tensor, coefficients_ptr: tl.tensor,
    n: tl.tensor, m: tl.tensor, side: tl.tensor, widths: tl.tensor,
    first_block: tl.tensor, blocks: tl.tensor, splits: tl.tensor,
    average: tl.tensor, self_pairs: tl.tensor, differentiate: tl.tensor,
    NAME: tl.constexpr, P: tl.constexpr, C: tl.constexpr, SQUARED: tl.constexpr, RADIAL: tl.constexpr,
    WEIGHTED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    # A program takes COLUMNS consecutive pairs of one block, in float64.
    # sums: (problems, blocks, chunks); coefficients: (problems, n + m, n + m, 2), each as a high and a low
    # part
    chunks = tl.cdiv(side * side, COLUMNS)
    chunk, plane = tl.program_id(0) % chunks, tl.program_id(0) // chunks
    block, problem = first_block + plane % blocks, plane // blocks
    dense_ptr, height, top, width, left = ab_ptr, n, n * 0, m, n
    if block == 0:
        dense_ptr, width, left = aa_ptr, n, n * 0
    if block == 1:
        dense_ptr, height, top = bb_ptr, m, n
    pairs = chunk * COLUMNS + tl.arange(0, COLUMNS)
    rows, columns = pairs // side, pairs % side
    inside, symmetric = (rows < height) & (columns < width), block != 2

    stored = tl.where(symmetric & (columns < rows), columns * side + rows, pairs)
    partials_ptr += plane.to(tl.int64) * splits * side * side + stored
    t = tl.zeros((COLUMNS,), tl.float64)
    for split in tl.static_range(MOST_SPLITS):  # Unrolled, so that all loads are in flight together.
        present = inside & (rows < tl.where(split < splits, height, 0))
        t += tl.load(partials_ptr + split * side * side, present, 0.0).to(tl.float64)
    left_out = symmetric & (self_pairs == 0)
    weights = (inside & (columns != tl.where(left_out, rows, -1))).to(tl.float64)
    if WEIGHTED:
        dense_ptr += problem.to(tl.int64) * height * width
        mirror = tl.where(symmetric, columns * width + rows, rows * width + columns)
        straight = tl.load(dense_ptr + rows * width + columns, inside, 0.0).to(tl.float64)
        weights *= (straight + tl.load(dense_ptr + mirror, inside, 0.0).to(tl.float64)) / 2
    count = tl.where(average != 0, height * (width - left_out.to(tl.int32)), 1).to(tl.float64)
    weights *= tl.where((block == 2) & (blocks == 3), -2.0, 1.0) / count

    values, slopes = mixture(t, rates_ptr + problem * widths, widths, NAME, P, C, SQUARED)
    tl.store(sums_ptr + tl.program_id(0), tl.sum(weights * values, 0))
    if differentiate != 0:
        slopes *= weights * tl.where(symmetric, 2.0, 1.0) * (2 if RADIAL else 1)
        high = slopes.to(coefficients_ptr.dtype.element_ty)
        parts = tl.join(high, (slopes - high).to(high.dtype))
        part_ptrs = coefficients_ptr + problem.to(tl.int64) * (n + m) * (n + m) * 2 + tl.arange(0, 2)[None, :]
        tl.store(part_ptrs + 2 * ((top + rows) * (n + m) + left + columns)[:, None], parts, inside[:, None])
        if block == 2:
            tl.store(part_ptrs + 2 * ((left + columns) * (n + m) + rows)[:, None], parts, inside[:, None])


@triton.jit(
    do_not_specialize=["n", "m", "problems", "parts", "a_strips", "b_strips", "first_block", "blocks"]
)
def finish_kernel(
    a_ptr: tl.tensor, b_ptr: tl.tensor, sums_ptr: tl.tensor, coefficients_ptr: tl.tensor,
    totals_ptr: tl.tensor, grad_a_ptr: tl.tensor, grad_b_ptr: tl.tensor,
    n: tl.tensor, m: tl.tensor, features: tl.tensor, problems: tl.tensor, parts: tl.tensor,
    a_strips: tl.tensor, b_strips: tl.tensor, first_block: tl.tensor, blocks: tl.tensor, least: tl.tensor,
    RADIAL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    # The first programs each add up a problem's sums. The others each form a piece of a gradient.
    if tl.program_id(0) < problems:
        total = tl.zeros((128,), tl.float64)
        for start in range(0, parts, 128):
            places = start + tl.arange(0, 128)
            total += tl.load(sums_ptr + tl.program_id(0) * parts + places, places < parts, 0.0)
        result = tl.sum(total, 0)
        tl.store(totals_ptr + tl.program_id(0), tl.where(result < least, least, result))
    else:
        piece, slices = tl.program_id(0) - problems, tl.cdiv(features, FEATURES)
        problem, strip = piece // (slices * (a_strips + b_strips)), piece // slices % (a_strips + b_strips)
        own_ptr, gradient_ptr, count, top = a_ptr, grad_a_ptr, n, n * 0
        a_partners, b_partners = tl.where(first_block == 0, n, 0), tl.where(first_block + blocks == 3, m, 0)
        if strip >= a_strips:
            own_ptr, gradient_ptr, count, top, strip = b_ptr, grad_b_ptr, m, n, strip - a_strips
            a_partners, b_partners = n, tl.where(blocks == 3, m, 0)
        rows, kept = strip * ROWS + tl.arange(0, ROWS), piece % slices * FEATURES + tl.arange(0, FEATURES)
        feature, own_rows = kept[None, None, :], clamped_rows(problem, rows, count)
        own = tl.load(own_ptr + own_rows[:, None, None] * features + feature, feature < features, 0.0)
        own = own.to(coefficients_ptr.dtype.element_ty)
        pooled_rows = problem.to(tl.int64) * (n + m) + top + tl.minimum(rows, count - 1)
        row_ptr = coefficients_ptr + pooled_rows[:, None, None] * (n + m) * 2
        gradient = tl.zeros((ROWS, COLUMNS, FEATURES), own.dtype)
        for first in range(0, tl.maximum(a_partners, b_partners), COLUMNS):
            columns = first + tl.arange(0, COLUMNS)[None, :, None]
            a_ptrs, b_ptrs = row_ptr + 2 * columns, row_ptr + 2 * (n + columns)
            to_a, to_b = (
                tl.load(a_ptrs, columns < a_partners, 0.0),
                tl.load(b_ptrs, columns < b_partners, 0.0),
            )
            low = tl.load(a_ptrs + 1, columns < a_partners, 0.0) + tl.load(
                b_ptrs + 1, columns < b_partners, 0.0
            )
            a = tl.load(
                a_ptr + clamped_rows(problem, columns, n) * features + feature, feature < features, 0.0
            ).to(own.dtype)
            b = tl.load(
                b_ptr + clamped_rows(problem, columns, m) * features + feature, feature < features, 0.0
            ).to(own.dtype)
            # When the sets are close, the pulls of a_j and b_j cancel. So the stronger one acts for both,
            # and the other adds only their difference.
            b_leads = tl.abs(to_b) > tl.abs(to_a)
            leader, rest = tl.where(b_leads, b, a), tl.where(b_leads, -to_a, to_b)
            if RADIAL:
                gradient += (to_a + to_b + low) * (own - leader) + rest * (a - b)
            else:
                gradient += to_a * a + to_b * b
        inside = (rows[:, None] < count) & (kept[None, :] < features)
        tl.store(gradient_ptr + own_rows[:, None] * features + kept[None, :], tl.sum(gradient, 1), inside)


def pair_sum(
    launcher: Launcher,
    task: Task,
    shape: Shape,
    a: Tensor,
    b: Tensor,
    rates: Tensor,
    weights: PairWeights,
    totals: Tensor,
    least: float,
) -> Sums:
    (problems, n, m, features), radial = shape, task.profile.radial
    narrow = a.dtype == torch.float32 and radial and features > FLOAT64_FEATURES
    narrow = narrow and tolerances.averages_out(n, m, features)
    dtype, variant = (torch.float32, "") if narrow else (torch.float64, " float64")
    side, (first_block, blocks), differentiate = max(n, m), BLOCKS[task.blocks], task.want_a or task.want_b

    tiles = launcher.tiles("distances" + variant)
    programs = problems * blocks * ceil_div(side, tiles.rows) * ceil_div(side, tiles.columns)
    splits, step = min(MOST_SPLITS.value, ceil_div(TARGET_PROGRAMS, programs)), max(16, tiles.features)
    split_features = ceil_div(features, splits * step) * step
    splits = ceil_div(features, split_features)
    partials = a.new_empty((problems, blocks, splits, side, side), dtype=dtype)
    launcher(
        distances_kernel, "distances" + variant, programs * splits,
        a, b, partials, n, m, side, features, first_block, blocks, splits, split_features, RADIAL=radial,
    )  # fmt: skip

    parts = blocks * ceil_div(side * side, launcher.tiles("terms").columns)
    sums = rates.new_empty((problems, parts))
    coefficients = partials.new_empty((problems, n + m, n + m, 2)) if differentiate else partials
    dense = [weights.block(block).dense() for block in range(3)]
    launcher(
        terms_kernel, "terms", problems * parts,
        partials, rates, *(rates if matrix is None else matrix for matrix in dense), sums, coefficients,
        n, m, side, rates.shape[1], first_block, blocks, splits,
        int(task.average), int(task.self_pairs), int(differentiate),
        WEIGHTED=dense[0] is not None, **constants(task.profile),
    )  # fmt: skip

    tiles = launcher.tiles("finish" + variant)
    grad_a, grad_b = (
        torch.empty_like(a) if task.want_a else None,
        torch.empty_like(b) if task.want_b else None,
    )
    strips = ceil_div(n, tiles.rows) * task.want_a, ceil_div(m, tiles.rows) * task.want_b
    launcher(
        finish_kernel, "finish" + variant, problems * (1 + sum(strips) * ceil_div(features, tiles.features)),
        a, b, sums, coefficients, totals, a if grad_a is None else grad_a, b if grad_b is None else grad_b,
        n, m, features, problems, parts, *strips, first_block, blocks, least, RADIAL=radial,
    )  # fmt: skip
    return totals, grad_a, grad_b
