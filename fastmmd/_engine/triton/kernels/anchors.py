"""Each row as a short residual from an anchor, so that products of rows keep the digits of their distances.

With z = c + r, for rows i and j of the anchors g and h,

    ‖z_i − z_j‖² = row_offsets[h, i] + column_offsets[g, j] − 2 r_i·r_j,

and no term is much larger than the result. Anchor 0 is the centre, which is all that plain data needs.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ... import tolerances
from .formulas import MOST_SIZE, Formula, Rates, write_params
from .layout import (
    Batch,
    Sets,
    constant,
    is_given,
    median_of_three,
    problem_and_program,
    ranks_of,
    row_pointers,
    scattered,
    sets_of,
)

ANCHORS, SAMPLE = constant(16), constant(64)
CHUNK = constant(32)  # features
CLUSTER, NEARER = constant(tolerances.CLUSTER), constant(tolerances.NEARER)
# The lines of `Anchored.lines`, each with a number for every row. The offsets have a line for each anchor.
NORM, CENTRE_DISTANCE, SCALE, ANCHOR, COLUMN_OFFSETS = (constant(line) for line in range(5))
ROW_OFFSETS, LINES = constant(20), constant(36)


class Anchored(NamedTuple):
    count: Any  # of the anchors in use; in a program, the number itself
    points: Any  # (ANCHORS, features)
    lines: Any  # (LINES, rows)
    # (rows, 2, chunks × CHUNK): one slab of the residuals over their scales, as high and low parts
    halves: Any
    first_chunk: Any
    chunks: Any


@triton.jit
def anchored_of(anchored: Anchored, sets: Sets, problem: tl.tensor) -> Anchored:
    points = anchored.points + problem * ANCHORS * sets.features
    lines = anchored.lines + problem * LINES * sets.count
    halves = anchored.halves + problem * sets.count * 2 * anchored.chunks * CHUNK
    return Anchored(
        tl.load(anchored.count + problem), points, lines, halves, anchored.first_chunk, anchored.chunks
    )


@triton.jit
def halves_pointers(anchored: Anchored, rows: tl.tensor, k: tl.tensor) -> tuple:
    """Of the high and the low parts. `k` counts from the start of the slab."""
    high_ptr = anchored.halves + rows.to(tl.int64) * (2 * anchored.chunks * CHUNK) + k
    return high_ptr, high_ptr + anchored.chunks * CHUNK


@triton.jit
def halves_of(anchored: Anchored, rows: tl.tensor, k: tl.tensor) -> tuple:
    high_ptr, low_ptr = halves_pointers(anchored, rows, k)
    return tl.load(high_ptr), tl.load(low_ptr)


@triton.jit
def line_of(anchored: Anchored, sets: Sets, line: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return tl.load(anchored.lines + (line * sets.count + rows))


@triton.jit
def load_rows(pointers: tl.tensor, k: tl.tensor, features: tl.tensor) -> tl.tensor:
    return tl.load(pointers[:, None] + k[None, :], (k < features)[None, :], 0.0)


@triton.jit
def sample_and_centre(sets: Sets, sample: tl.tensor, k: tl.tensor) -> tuple:
    """Some features of the sample, and their median of three means, which one outlier or NaN cannot move."""
    rows = load_rows(row_pointers(sets, sample), k, sets.features)
    rows = tl.where(tl.abs(rows) < 1e18, rows, 0.0)
    group = (tl.arange(0, SAMPLE) // 21)[:, None]
    first = tl.sum(tl.where(group == 0, rows, 0.0), 0)
    second = tl.sum(tl.where(group == 1, rows, 0.0), 0)
    third = tl.sum(tl.where(group == 2, rows, 0.0), 0)
    return rows, median_of_three(first, second, third) / 21


@triton.jit
def leaders_of(sets: Sets, sample: tl.tensor, FEATURES: tl.constexpr) -> tl.tensor:
    """For each anchor, the row that leads one of the sample's largest clusters; −1 where there is none. It
    looks at no more than FEATURES evenly spread features."""
    order = tl.arange(0, SAMPLE)
    rows, centre = sample_and_centre(
        sets, sample, tl.arange(0, FEATURES) * tl.maximum(sets.features, FEATURES) // FEATURES
    )
    residuals = rows - centre[None, :]
    norms = tl.sum(residuals * residuals, 1)
    squares = norms[:, None] + norms[None, :] - 2 * tl.dot(residuals, residuals.T, input_precision="tf32")
    same_cluster = (squares <= CLUSTER * norms[:, None]) & (norms[:, None] < MOST_SIZE)
    leads = tl.min(tl.where(same_cluster, order[None, :], SAMPLE), 1) == order
    others = tl.sum((same_cluster & (sample[:, None] != sample[None, :])).to(tl.int32), 1)
    # Among many clusters, a lone row of the sample most likely stands for one more.
    chosen = leads & ((others > 0) | (2 * tl.sum((others > 0).to(tl.int32), 0) > SAMPLE))
    place = 1 + ranks_of(tl.where(chosen, others, -1))
    is_leader = chosen[None, :] & (place[None, :] == tl.arange(0, ANCHORS)[:, None])
    return tl.max(tl.where(is_leader, sample[None, :], -1), 1)


@triton.jit
def anchors_kernel(
    batch: Batch, formula: Formula, rates: Rates, anchored: Anchored, gaps_ptr: tl.tensor, chunks: tl.tensor,
    FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """All programs choose the same anchors. Each writes one chunk of their features, and that chunk's share
    of their squared gaps. The first also writes the parameters, if `rates` are given."""
    problem, chunk = problem_and_program(chunks)
    sets = sets_of(batch, problem)
    sample, slots = scattered(sets, tl.arange(0, SAMPLE)), tl.arange(0, ANCHORS)
    leaders = leaders_of(sets, sample, FEATURES) if formula.radial else tl.full((ANCHORS,), -1, tl.int32)
    anchors = 1 + tl.sum((leaders >= 0).to(tl.int32), 0)
    if chunk == 0:
        tl.store(anchored.count + problem, anchors)
        if is_given(rates):
            write_params(rates, formula, sets, problem, None)

    k = chunk * FEATURES + tl.arange(0, FEATURES)
    centre = tl.zeros((FEATURES,), tl.float32)
    if formula.radial or formula.centred:
        centre = sample_and_centre(sets, sample, k)[1]
    leading = load_rows(row_pointers(sets, tl.maximum(leaders, 0)), k, sets.features)
    points = tl.where((leaders >= 0)[:, None] & (tl.abs(leading) < 1e18), leading, centre[None, :])
    targets = anchored.points + (problem * ANCHORS + slots[:, None]) * sets.features + k[None, :]
    tl.store(targets, points, (k < sets.features)[None, :])
    for anchor in range(anchors):
        steps = points - tl.sum(tl.where(slots[:, None] == anchor, points, 0.0), 0)[None, :]
        tl.store(
            gaps_ptr + (tl.program_id(0).to(tl.int64) * ANCHORS + anchor) * ANCHORS + slots,
            tl.sum(steps * steps, 1),
        )


@triton.jit
def project(
    sets: Sets, anchored: Anchored, pointers: tl.tensor, own: tl.tensor, FEATURES: tl.constexpr
) -> tuple:
    """For the residuals from the anchors `own`: their squared norms, and their products with each anchor less
    the centre. The norm of a row that is not finite is NaN."""
    norms, shifts = tl.zeros(own.shape, tl.float32), tl.zeros((own.shape[0], ANCHORS), tl.float32)
    for start in range(0, sets.features, FEATURES):
        k = start + tl.arange(0, FEATURES)
        rows = load_rows(pointers, k, sets.features)
        residuals = rows - load_rows(anchored.points + own * sets.features, k, sets.features)
        norms += tl.sum(residuals * residuals + 0 * rows, 1)
        centre = tl.load(anchored.points + k, k < sets.features, 0.0)
        for anchor in range(1, anchored.count):
            moved = tl.load(anchored.points + anchor * sets.features + k, k < sets.features, 0.0) - centre
            shift = tl.sum(residuals * moved[None, :], 1)
            shifts += tl.where(tl.arange(0, ANCHORS)[None, :] == anchor, shift[:, None], 0.0)
    return norms, shifts


@triton.jit
def halves_scale(sizes: tl.tensor) -> tl.tensor:
    """A power of two that brings numbers up to these sizes under 2¹⁴, for float16."""
    exponents = tl.minimum(tl.maximum(sizes, 1e-30), 1e38).to(tl.int32, bitcast=True) & 0x7F800000
    return (exponents - (13 << 23)).to(tl.float32, bitcast=True)


@triton.jit
def split_in_halves(values: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tuple:
    """The high and low parts of the values over their `halves_scale`."""
    values *= (0x7F000000 - scales.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    high = values.to(dtype)
    return high, (values - high.to(tl.float32)).to(dtype)


@triton.jit
def assign(
    sets: Sets,
    anchored: Anchored,
    gaps_ptr: tl.tensor,
    chunks: tl.tensor,
    rows: tl.tensor,
    FEATURES: tl.constexpr,
) -> tuple:
    """Gives each row its anchor, and writes its lines. Returns the anchors and the scales."""
    present, pointers = rows < sets.count, row_pointers(sets, tl.minimum(rows, sets.count - 1))
    lines, own, slots = anchored.lines + rows, tl.zeros_like(rows), tl.arange(0, ANCHORS)
    norms, shifts = project(sets, anchored, pointers, own, FEATURES)
    tl.store(lines + CENTRE_DISTANCE * sets.count, norms, present)
    if anchored.count > 1:
        gaps = tl.zeros((ANCHORS, ANCHORS), tl.float32)
        for chunk in range(chunks):
            square = (chunk * ANCHORS + slots[:, None]) * ANCHORS + slots[None, :]
            gaps += tl.load(gaps_ptr + square, slots[:, None] < anchored.count, 0.0)
        to_centre = tl.sum(tl.where(slots[:, None] == 0, gaps, 0.0), 0)
        # The offsets between two anchors are accurate only if they are about as far apart as from the centre.
        crowded = (slots[:, None] < slots[None, :]) & (gaps < CLUSTER / 4 * to_centre[None, :])
        usable = (slots > 0) & (slots < anchored.count) & (tl.max(crowded.to(tl.int32), 0) == 0)
        distances = norms[:, None] + to_centre[None, :] - 2 * shifts
        distances = tl.where(usable[None, :] & (distances < NEARER * norms[:, None]), distances, float("inf"))
        own = tl.argmin(distances, 1).to(tl.int32)
        norms, shifts = project(sets, anchored, pointers, own, FEATURES)
        is_own = slots[None, :] == own[:, None]
        offsets = norms[:, None] + 2 * (tl.sum(tl.where(is_own, shifts, 0.0), 1)[:, None] - shifts)
        own_gaps = tl.sum(tl.where(is_own[:, :, None], gaps[None, :, :], 0.0), 1)
        targets = lines[:, None] + slots[None, :] * sets.count
        tl.store(targets + COLUMN_OFFSETS * sets.count, offsets, present[:, None])
        tl.store(targets + ROW_OFFSETS * sets.count, offsets + own_gaps, present[:, None])
    scales = halves_scale(tl.sqrt(norms))
    tl.store(lines + NORM * sets.count, norms, present)
    tl.store(lines + SCALE * sets.count, scales, present)
    tl.store(lines + ANCHOR * sets.count, own.to(tl.float32), present)
    return own, scales


@triton.jit
def pack_kernel(
    batch: Batch, anchored: Anchored, gaps_ptr: tl.tensor, chunks: tl.tensor, programs: tl.tensor,
    assigned: tl.tensor, ROWS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """Writes one slab of the halves. The first launch also assigns the rows to their anchors."""
    problem, block = problem_and_program(programs)
    sets = sets_of(batch, problem)
    anchored, rows = anchored_of(anchored, sets, problem), block * ROWS + tl.arange(0, ROWS)
    present, i = rows < sets.count, tl.minimum(rows, sets.count - 1)
    pointers = row_pointers(sets, i)
    if assigned != 0:
        own, scales = line_of(anchored, sets, ANCHOR, i).to(tl.int32), line_of(anchored, sets, SCALE, i)
    else:
        own, scales = assign(
            sets, anchored, gaps_ptr + problem * chunks * ANCHORS * ANCHORS, chunks, rows, FEATURES
        )
    for start in range(0, anchored.chunks * CHUNK, FEATURES):
        k = start + tl.arange(0, FEATURES)
        residuals = load_rows(pointers, anchored.first_chunk * CHUNK + k, sets.features)
        residuals -= load_rows(
            anchored.points + own * sets.features, anchored.first_chunk * CHUNK + k, sets.features
        )
        halves = split_in_halves(residuals, scales[:, None], anchored.halves.dtype.element_ty)
        targets = halves_pointers(anchored, rows[:, None], k[None, :])
        for half in tl.static_range(2):
            tl.store(targets[half], halves[half], present[:, None] & (k < anchored.chunks * CHUNK)[None, :])
