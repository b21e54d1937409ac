"""Prepare: the rates, the anchors, and each row as a short residual from its anchor.

With z = c + r, for rows i and j of the anchors g and h,

    ‖z_i − z_j‖² = row_offsets[h, i] + column_offsets[g, j] − 2 r_i·r_j,

and no term is much larger than the result. Anchor 0 is the centre, which is all that plain data needs.
"""

import triton
import triton.language as tl

from .. import tolerances
from . import layout
from .formulas import value_and_slope
from .layout import (
    ANCHORS,
    TERMS,
    Buffers,
    Formula,
    Sets,
    buffers_of,
    constant,
    decoded,
    load_rows,
    row_pointers,
    sets_of,
)

SAMPLE = constant(64)
CLUSTER, NEARER, ALIKE = (constant(x) for x in (tolerances.CLUSTER, tolerances.NEARER, tolerances.ALIKE))
MOST_SIZE = constant(tolerances.MOST_SIZE)


@triton.jit
def sample_and_centre(sets: Sets, sample: tl.tensor, k: tl.tensor) -> tuple:
    """Some features of the sample, and their median of three means, which one outlier or NaN cannot move."""
    rows = load_rows(row_pointers(sets, sample), sample >= 0, k, sets.features).to(tl.float32)
    rows = tl.where(tl.abs(rows) < 1e18, rows, 0.0)
    group = (tl.arange(0, SAMPLE) // 21)[:, None]
    first = tl.sum(tl.where(group == 0, rows, 0.0), 0)
    second = tl.sum(tl.where(group == 1, rows, 0.0), 0)
    third = tl.sum(tl.where(group == 2, rows, 0.0), 0)
    return rows, tl.minimum(tl.maximum(third, tl.minimum(first, second)), tl.maximum(first, second)) / 21


@triton.jit
def ranks_of(scores: tl.tensor) -> tl.tensor:
    """0 for the largest, with ties in their order."""
    order = tl.arange(0, SAMPLE)
    tied = (scores[None, :] == scores[:, None]) & (order[None, :] < order[:, None])
    return tl.sum(((scores[None, :] > scores[:, None]) | tied).to(tl.int32), 1)


@triton.jit
def leaders_of(residuals: tl.tensor, norms: tl.tensor, sample: tl.tensor) -> tl.tensor:
    """For each anchor, the row that leads one of the sample's largest clusters; −1 where there is none."""
    order = tl.arange(0, SAMPLE)
    products = tl.dot(residuals, residuals.T, input_precision="tf32")
    near = (norms[:, None] + norms[None, :] - 2 * products <= CLUSTER * norms[:, None]) & (
        norms[:, None] < MOST_SIZE
    )
    leads = tl.min(tl.where(near, order[None, :], SAMPLE), 1) == order
    others = tl.sum((near & (sample[:, None] != sample[None, :])).to(tl.int32), 1)
    # Among many clusters, a lone row of the sample most likely stands for one more.
    chosen = leads & ((others > 0) | (2 * tl.sum((others > 0).to(tl.int32), 0) > SAMPLE))
    place = 1 + ranks_of(tl.where(chosen, others, -1))
    return tl.max(
        tl.where(chosen[None, :] & (place[None, :] == tl.arange(0, ANCHORS)[:, None]), sample[None, :], -1), 1
    )


@triton.jit
def write_facts(
    buffers: Buffers, constants: tl.tuple, mix_ptr: tl.tensor, bandwidths: tl.tensor, typical_norm: tl.tensor,
    anchors: tl.tensor, may_shift: tl.tensor, flat_below: tl.tensor, harmless: tl.tensor, formula: Formula,
) -> None:  # fmt: skip
    for term in tl.static_range(len(constants)):
        tl.store(buffers.rates + term, decoded(constants[term]))
    tl.debug_barrier()
    largest, slope_at_zero = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    for index in range(bandwidths):
        rate = tl.load(buffers.rates + index).to(tl.float32)
        tl.store(buffers.facts + TERMS + 2 * index, rate)
        tl.store(
            buffers.facts + TERMS + 2 * index + 1,
            1.0 if mix_ptr is None else tl.load(mix_ptr + index).to(tl.float32),
        )
        largest = tl.maximum(largest, rate)
        slope_at_zero += rate * value_and_slope(tl.zeros((), tl.float32), formula)[1]
    flat = 2 * typical_norm * largest < (1.0 if formula.bounded and not formula.squared else 0.0)
    shifted = flat & (may_shift != 0)
    tl.store(buffers.facts + layout.ANCHOR_COUNT, anchors.to(tl.float32))
    tl.store(buffers.facts + layout.FLAT, flat.to(tl.float32))
    tl.store(buffers.facts + layout.SHIFT, shifted.to(tl.float32))
    tl.store(buffers.facts + layout.SLOPE_AT_ZERO, slope_at_zero)
    tl.store(buffers.facts + layout.FLAT_BELOW, tl.where(shifted, flat_below / largest, -1.0))
    tl.store(buffers.facts + layout.HARMLESS_NORMS, harmless / largest)
    tl.store(buffers.facts + layout.ALIKE_BELOW, ALIKE * typical_norm)


@triton.jit(do_not_specialize=["n", "part_rows", "draws", "bandwidths", "chunks", "may_shift"])
def anchors_kernel(
    a: tl.tensor, b: tl.tensor, n: tl.tensor, part_rows: tl.tensor, draws: tl.tensor, features: tl.tensor,
    bandwidths: tl.tensor, buffers: Buffers, formula: Formula, gaps_ptr: tl.tensor, constants: tl.tuple,
    mix_ptr: tl.tensor, chunks: tl.tensor, may_shift: tl.tensor, flat_below: tl.tensor, harmless: tl.tensor,
    CLUSTERS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """Each program writes one chunk of the anchors' features, and that chunk's share of their squared gaps.

    All choose the same anchors, from a sample of the rows at no more than FEATURES evenly spread features.
    """
    problem, chunk = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks
    sets = sets_of(a, b, n, part_rows, draws, features, problem)
    buffers = buffers_of(buffers, sets, bandwidths, problem)
    # Golden-ratio steps, which no period in the data can match.
    sample = ((tl.arange(0, SAMPLE) * 40503 % 65536).to(tl.int64) * sets.count >> 16).to(tl.int32)
    spread = tl.arange(0, FEATURES) * tl.maximum(features, FEATURES) // FEATURES
    rows, centre = sample_and_centre(sets, sample, spread)
    residuals = rows - centre[None, :]
    norms = tl.sum(residuals * residuals, 1)
    leaders = leaders_of(residuals, norms, sample) if CLUSTERS else tl.full((ANCHORS,), -1, tl.int32)
    anchors = 1 + tl.sum((leaders >= 0).to(tl.int32), 0)
    if chunk == 0:
        median = tl.sum(tl.where(ranks_of(norms) == SAMPLE // 2, norms, 0.0), 0)
        if mix_ptr is not None:
            mix_ptr += problem * bandwidths
        typical_norm = median * tl.maximum(features, FEATURES) / FEATURES
        write_facts(
            buffers,
            constants,
            mix_ptr,
            bandwidths,
            typical_norm,
            anchors,
            may_shift,
            flat_below,
            harmless,
            formula,
        )

    k, slots = chunk * FEATURES + tl.arange(0, FEATURES), tl.arange(0, ANCHORS)
    own_centre = (
        sample_and_centre(sets, sample, k)[1] if formula.radial else tl.zeros((FEATURES,), tl.float32)
    )
    leading = load_rows(row_pointers(sets, tl.maximum(leaders, 0)), leaders >= 0, k, features).to(tl.float32)
    points = tl.where((leaders >= 0)[:, None] & (tl.abs(leading) < 1e18), leading, own_centre[None, :])
    tl.store(buffers.points + slots[:, None] * features + k[None, :], points, (k < features)[None, :])
    if CLUSTERS:
        for anchor in range(anchors):
            steps = points - tl.sum(tl.where(slots[:, None] == anchor, points, 0.0), 0)[None, :]
            tl.store(
                gaps_ptr + (tl.program_id(0).to(tl.int64) * ANCHORS + anchor) * ANCHORS + slots,
                tl.sum(steps * steps, 1),
            )


@triton.jit
def project(
    sets: Sets,
    buffers: Buffers,
    pointers: tl.tensor,
    present: tl.tensor,
    own: tl.tensor,
    anchors: tl.tensor,
    FEATURES: tl.constexpr,
) -> tuple:
    """For the residuals from the anchors `own`: their squared norms, and their products with each anchor less
    the centre. The norm of a row that is not finite is NaN."""
    norms, shifts = tl.zeros(own.shape, tl.float32), tl.zeros((own.shape[0], ANCHORS), tl.float32)
    for start in range(0, sets.features, FEATURES):
        k = start + tl.arange(0, FEATURES)
        rows = load_rows(pointers, present, k, sets.features)
        residuals = rows - load_rows(buffers.points + own * sets.features, present, k, sets.features)
        norms += tl.sum(residuals * residuals + 0 * rows, 1)
        centre = tl.load(buffers.points + k, k < sets.features, 0.0)
        for anchor in range(1, anchors):
            moved = tl.load(buffers.points + anchor * sets.features + k, k < sets.features, 0.0) - centre
            shift = tl.sum(residuals * moved[None, :], 1)
            shifts += tl.where(tl.arange(0, ANCHORS)[None, :] == anchor, shift[:, None], 0.0)
    return norms, shifts


@triton.jit
def halves_scale(sizes: tl.tensor) -> tl.tensor:
    """A power of two that brings numbers up to these sizes under 2¹⁴, for float16."""
    return (tl.maximum(sizes, 1e-30).to(tl.int32, bitcast=True) & 0x7F800000).to(
        tl.float32, bitcast=True
    ) / 8192


@triton.jit
def split_in_halves(values: tl.tensor) -> tuple:
    """Two float16 numbers whose sum keeps 22 bits."""
    high = values.to(tl.float16)
    return high, (values - high.to(tl.float32)).to(tl.float16)


@triton.jit(do_not_specialize=["n", "part_rows", "draws", "bandwidths", "chunks", "first", "count"])
def pack_kernel(
    a: tl.tensor, b: tl.tensor, n: tl.tensor, part_rows: tl.tensor, draws: tl.tensor, features: tl.tensor,
    bandwidths: tl.tensor, buffers: Buffers, formula: Formula, gaps_ptr: tl.tensor, packed_ptr: tl.tensor,
    chunks: tl.tensor, first: tl.tensor, count: tl.tensor, MODE: tl.constexpr, ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """Gives `count` rows from `first` on their anchors, and writes their residuals as the MODE needs them."""
    blocks = tl.cdiv(count, ROWS)
    problem = (tl.program_id(0) // blocks).to(tl.int64)
    sets = sets_of(a, b, n, part_rows, draws, features, problem)
    buffers = buffers_of(buffers, sets, bandwidths, problem)
    local, slots = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS), tl.arange(0, ANCHORS)
    present, pointers = local < count, row_pointers(sets, first + local)
    lines, own = buffers.rows + first + local, tl.zeros((ROWS,), tl.int32)
    anchors = tl.load(buffers.facts + layout.ANCHOR_COUNT).to(tl.int32)
    norms, shifts = project(sets, buffers, pointers, present, own, anchors, FEATURES)
    tl.store(lines + layout.CENTRE_DISTANCE * sets.count, norms, present)
    if anchors > 1:
        gaps = tl.zeros((ANCHORS, ANCHORS), tl.float32)
        for chunk in range(chunks):
            square = ((problem * chunks + chunk) * ANCHORS + slots[:, None]) * ANCHORS + slots[None, :]
            gaps += tl.load(gaps_ptr + square, slots[:, None] < anchors, 0.0)
        to_centre = tl.sum(tl.where(slots[:, None] == 0, gaps, 0.0), 0)
        # The offsets between two anchors are accurate only if they are about as far apart as from the centre.
        crowded = (slots[:, None] < slots[None, :]) & (gaps < CLUSTER / 4 * to_centre[None, :])
        usable = (slots > 0) & (slots < anchors) & (tl.max(crowded.to(tl.int32), 0) == 0)
        distances = norms[:, None] + to_centre[None, :] - 2 * shifts
        distances = tl.where(usable[None, :] & (distances < NEARER * norms[:, None]), distances, float("inf"))
        own = tl.argmin(distances, 1).to(tl.int32)
        norms, shifts = project(sets, buffers, pointers, present, own, anchors, FEATURES)
        is_own = slots[None, :] == own[:, None]
        offsets = norms[:, None] + 2 * (tl.sum(tl.where(is_own, shifts, 0.0), 1)[:, None] - shifts)
        own_gaps = tl.sum(tl.where(is_own[:, :, None], gaps[None, :, :], 0.0), 1)
        targets = lines[:, None] + slots[None, :] * sets.count
        tl.store(targets + layout.COLUMN_OFFSETS * sets.count, offsets, present[:, None])
        tl.store(targets + layout.ROW_OFFSETS * sets.count, offsets + own_gaps, present[:, None])
    scales = halves_scale(tl.sqrt(norms))
    tl.store(lines + layout.NORM * sets.count, norms, present)
    tl.store(lines + layout.SCALE * sets.count, scales, present)
    tl.store(lines + layout.ANCHOR * sets.count, own.to(tl.float32), present)

    if MODE != layout.DIRECT:
        for start in range(0, features, FEATURES):
            k, places = start + tl.arange(0, FEATURES), problem * count + local[:, None]
            residuals = load_rows(pointers, present, k, features)
            residuals -= load_rows(buffers.points + own * features, present, k, features)
            if MODE == layout.HALVES:
                high, low = split_in_halves(residuals / scales[:, None])
                tl.store(packed_ptr + places * (2 * FEATURES) + k[None, :], high, present[:, None])
                tl.store(packed_ptr + places * (2 * FEATURES) + FEATURES + k[None, :], low, present[:, None])
            else:
                tl.store(
                    packed_ptr + places * features + k[None, :],
                    residuals,
                    present[:, None] & (k < features)[None, :],
                )
