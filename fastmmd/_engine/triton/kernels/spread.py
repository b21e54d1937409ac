"""Bandwidths from the data: the summed variance of the rows, and the median of their squared distances."""

import triton
import triton.language as tl

from .counted_rows import counted_before, is_counted, rows_of_rank
from .formulas import Formula, Rates, write_params
from .layout import Batch, Sets, Window, constant, problem_and_program, read_window, row_pointers, sets_of

BINS = constant(256)  # The median is found a byte at a time, the highest first.
# A program's record of one pass: its counts, then those of its zeros and of its NaNs.
ZEROS, NANS, RECORD = (constant(256 + entry) for entry in range(3))
MOST_PROGRAMS, RECORDS_AT_ONCE = constant(128), constant(32)


@triton.jit
def moments_kernel(
    batch: Batch,
    row_weights: tl.tuple,
    moments_ptr: tl.tensor,
    chunks: tl.tensor,
    splits: tl.tensor,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Float64 (batch, splits, 2, features): sums of the counted rows less the first, and of their squares."""
    problem, program = problem_and_program(chunks * splits)
    sets, split = sets_of(batch, problem), program // chunks
    k = program % chunks * FEATURES + tl.arange(0, FEATURES)[None, :]
    first = rows_of_rank(row_weights, sets, problem, tl.zeros((1,), tl.int32))[:, None]
    origin = tl.load(row_pointers(sets, first) + k, k < sets.features, 0.0).to(tl.float64)
    sums, squares = tl.zeros((ROWS, FEATURES), tl.float64), tl.zeros((ROWS, FEATURES), tl.float64)
    for top in range(split * ROWS, sets.count, splits * ROWS):
        rows = top + tl.arange(0, ROWS)[:, None]
        pointers = row_pointers(sets, tl.where(is_counted(row_weights, sets, problem, rows), rows, first))
        steps = tl.load(pointers + k, k < sets.features, 0.0).to(tl.float64) - origin
        sums += steps
        squares += steps * steps
    targets = moments_ptr + (problem * splits + split) * 2 * sets.features + k
    tl.store(targets, tl.sum(sums, 0, keep_dims=True), k < sets.features)
    tl.store(targets + sets.features, tl.sum(squares, 0, keep_dims=True), k < sets.features)


@triton.jit
def variance_kernel(
    batch: Batch,
    formula: Formula,
    rates: Rates,
    moments_ptr: tl.tensor,
    splits: tl.tensor,
    FEATURES: tl.constexpr,
) -> None:
    problem, total = tl.program_id(0).to(tl.int64), tl.zeros((FEATURES,), tl.float64)
    sets = sets_of(batch, problem)
    count = counted_before(rates.row_weights, sets, problem, sets.count)
    for start in range(0, sets.features, FEATURES):
        k, sums = start + tl.arange(0, FEATURES), tl.zeros((FEATURES,), tl.float64)
        for split in range(splits):
            sources = moments_ptr + (problem * splits + split) * 2 * sets.features + k
            sums += tl.load(sources, k < sets.features, 0.0)
            total += tl.load(sources + sets.features, k < sets.features, 0.0)
        total -= sums * sums / count
    write_params(rates, formula, sets, problem, tl.where(count < 2, 0.0, tl.sum(total, 0) / (count - 1)))


@triton.jit
def summed_entry(records_ptr: tl.tensor, programs: tl.tensor, entry: tl.tensor) -> tl.tensor:
    slots = tl.arange(0, MOST_PROGRAMS)
    return tl.sum(tl.load(records_ptr + slots * RECORD + entry, slots < programs, 0), 0)


@triton.jit
def descend(
    records_ptr: tl.tensor, programs: tl.tensor, count: tl.tensor, passes: tl.tensor, KEY: tl.constexpr
) -> tuple:
    """From the records of some passes: the leading bytes of the lower middle value, its rank among the values
    that share them, the last pass's counts, and how many values were skipped as zeros."""
    bins, pairs = tl.arange(0, BINS), count * (count - 1) // 2
    zeros = summed_entry(records_ptr, tl.where(passes > 0, programs, 0), ZEROS)
    skipped = tl.where((zeros > pairs // 2) & (zeros < pairs), zeros, 0)
    prefix, rank, counts = tl.zeros((), KEY), (skipped + pairs - 1) // 2, tl.zeros((BINS,), tl.int32)
    for index in range(passes):
        parts = tl.zeros((RECORDS_AT_ONCE, BINS), tl.int32)
        for first in range(0, programs, RECORDS_AT_ONCE):
            slots = first + tl.arange(0, RECORDS_AT_ONCE)[:, None]
            parts += tl.load(
                records_ptr + (index * programs + slots) * RECORD + bins[None, :], slots < programs, 0
            )
        counts = tl.sum(parts, 0)
        before = tl.cumsum(counts, 0) <= rank
        prefix = prefix * BINS + tl.sum(before.to(tl.int32), 0)
        rank -= tl.sum(tl.where(before, counts, 0), 0)
    return prefix, rank, counts, skipped


@triton.jit
def count_kernel(
    batch: Batch, row_weights: tl.tuple, stored: Window, records_ptr: tl.tensor, beyond_ptr: tl.tensor,
    programs: tl.tensor, passes: tl.tensor, PASSES: tl.constexpr, LARGEST: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """After `passes` passes, counts the next byte of those t above the diagonal that share the bytes found.
    It also keeps the least t beyond those bytes. LARGEST has the bits of infinity."""
    KEY: tl.constexpr = beyond_ptr.dtype.element_ty
    problem, program = problem_and_program(programs)
    records_ptr += problem * PASSES * programs * RECORD
    sets = sets_of(batch, problem)
    count = counted_before(row_weights, sets, problem, sets.count)
    prefix, shift = descend(records_ptr, programs, count, passes, KEY)[0], 8 * (PASSES - 1 - passes)
    counts, beyond = tl.zeros((BINS,), tl.int32), tl.full((COLUMNS,), LARGEST, KEY)
    zeros, nans = tl.zeros((COLUMNS,), tl.int32), tl.zeros((COLUMNS,), tl.int32)
    for row in range(program, stored.rows, programs):
        stop = tl.where(is_counted(row_weights, sets, problem, row + 0 * program), stored.rows, 0)
        for left in range(row + 1, stop, COLUMNS):
            present = is_counted(row_weights, sets, problem, left + tl.arange(0, COLUMNS))
            t = read_window(stored, problem, row, tl.minimum(left + tl.arange(0, COLUMNS), stored.rows - 1))
            bits = tl.abs(t).to(KEY, bitcast=True)
            leading = bits >> shift >> 8
            counts += tl.histogram(
                (bits >> shift).to(tl.int32) & BINS - 1, BINS, present & (leading == prefix)
            )
            zeros += (present & (t == 0)).to(tl.int32)
            nans += (present & (t != t)).to(tl.int32)
            beyond = tl.where(present & (leading > prefix), tl.minimum(beyond, bits), beyond)
    record = records_ptr + (passes * programs + program) * RECORD
    tl.store(record + tl.arange(0, BINS), counts)
    tl.store(record + ZEROS, tl.sum(zeros, 0))
    tl.store(record + NANS, tl.sum(nans, 0))
    tl.store(beyond_ptr + tl.program_id(0), tl.min(beyond, 0))


@triton.jit
def median_kernel(
    batch: Batch, formula: Formula, rates: Rates, records_ptr: tl.tensor, beyond_ptr: tl.tensor,
    programs: tl.tensor, PASSES: tl.constexpr, LARGEST: tl.constexpr,
) -> None:  # fmt: skip
    problem, slots, bins = tl.program_id(0).to(tl.int64), tl.arange(0, MOST_PROGRAMS), tl.arange(0, BINS)
    sets = sets_of(batch, problem)
    records_ptr += problem * PASSES * programs * RECORD
    count = counted_before(rates.row_weights, sets, problem, sets.count)
    lower, rank, counts, skipped = descend(records_ptr, programs, count, PASSES, beyond_ptr.dtype.element_ty)
    # The upper middle value is the same, or the next in the last counts, or the least beyond those.
    following = tl.min(
        tl.where((bins > lower % BINS) & (counts > 0), lower // BINS * BINS + bins, LARGEST), 0
    )
    following = tl.minimum(
        following, tl.min(tl.load(beyond_ptr + problem * programs + slots, slots < programs, LARGEST), 0)
    )
    repeated = rank + 1 < tl.sum(tl.where(bins == lower % BINS, counts, 0), 0)
    upper = tl.where(repeated | ((skipped + count * (count - 1) // 2) % 2 == 1), lower, following)
    roots = tl.sqrt(lower.to(sets.a.dtype.element_ty, bitcast=True).to(tl.float64))
    roots += tl.sqrt(upper.to(sets.a.dtype.element_ty, bitcast=True).to(tl.float64))
    has_nan = (summed_entry(records_ptr, programs, NANS) > 0) | (upper >= LARGEST)
    if roots == 0:  # Squares that were too small for float32 must not pass for equal rows.
        has_nan |= rows_differ(rates.row_weights, sets, problem)
    square = tl.where(count < 2, 0.0, tl.where(has_nan, float("nan"), roots * roots / 4))
    write_params(rates, formula, sets, problem, square)


@triton.jit
def rows_differ(row_weights: tl.tuple, sets: Sets, problem: tl.tensor) -> tl.tensor:
    first = rows_of_rank(row_weights, sets, problem, tl.zeros((1,), tl.int32))[:, None]
    differ = tl.zeros((32, 32), tl.int32)
    for top in range(0, sets.count, 32):
        rows = top + tl.arange(0, 32)[:, None]
        rows = tl.where(is_counted(row_weights, sets, problem, rows), rows, first)
        for start in range(0, sets.features, 32):
            k = tl.minimum(start + tl.arange(0, 32)[None, :], sets.features - 1)
            unequal = tl.load(row_pointers(sets, rows) + k) != tl.load(row_pointers(sets, first) + k)
            differ |= unequal.to(tl.int32)
    return tl.max(tl.max(differ, 1), 0) > 0
