"""Bandwidths from the data: the summed variance of the rows, and the median of their squared distances."""

import triton
import triton.language as tl

from .layout import constant, decoded, load_rows, row_pointers, sets_of

BINS, PASSES = constant(256), constant(4)  # A float32 is found a byte at a time, the highest first.
# After a program's counts come those of its zeros and its NaNs, and its least value beyond the bytes found.
ZEROS, NANS, BEYOND, RECORD = (constant(256 + entry) for entry in range(4))
LARGEST = constant(0x7F800000)


@triton.jit(do_not_specialize=["n", "part_rows", "draws", "chunks", "splits"])
def moments_kernel(
    a: tl.tensor, b: tl.tensor, n: tl.tensor, part_rows: tl.tensor, draws: tl.tensor, features: tl.tensor,
    moments_ptr: tl.tensor, chunks: tl.tensor, splits: tl.tensor, ROWS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """Float64 (batch, splits, 2, features): sums of the rows less the first row, and of their squares."""
    problem, split = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(1)
    sets = sets_of(a, b, n, part_rows, draws, features, problem)
    k = tl.program_id(0) % chunks * FEATURES + tl.arange(0, FEATURES)
    origin = tl.load(sets.a + k, k < features, 0.0).to(tl.float64)[None, :]
    sums, squares = tl.zeros((ROWS, FEATURES), tl.float64), tl.zeros((ROWS, FEATURES), tl.float64)
    for top in range(split * ROWS, sets.count, splits * ROWS):
        rows = top + tl.arange(0, ROWS)
        present = rows < sets.count
        steps = tl.where(
            present[:, None],
            load_rows(row_pointers(sets, rows), present, k, features).to(tl.float64) - origin,
            0.0,
        )
        sums += steps
        squares += steps * steps
    targets = moments_ptr + (problem * splits + split) * 2 * features + k
    tl.store(targets, tl.sum(sums, 0), k < features)
    tl.store(targets + features, tl.sum(squares, 0), k < features)


@triton.jit
def write_rates(rates_ptr: tl.tensor, constants: tl.tuple, square: tl.tensor) -> None:
    """Where all rows are equal they are infinite, which gives NaN from there on."""
    for term in tl.static_range(len(constants)):
        tl.store(rates_ptr + term, decoded(constants[term]) / square)


@triton.jit(do_not_specialize=["count", "splits"])
def variance_kernel(
    moments_ptr: tl.tensor,
    rates_ptr: tl.tensor,
    constants: tl.tuple,
    count: tl.tensor,
    features: tl.tensor,
    splits: tl.tensor,
    FEATURES: tl.constexpr,
) -> None:
    problem, total = tl.program_id(0).to(tl.int64), tl.zeros((FEATURES,), tl.float64)
    for start in range(0, features, FEATURES):
        k, sums = start + tl.arange(0, FEATURES), tl.zeros((FEATURES,), tl.float64)
        for split in range(splits):
            sources = moments_ptr + (problem * splits + split) * 2 * features + k
            sums += tl.load(sources, k < features, 0.0)
            total += tl.load(sources + features, k < features, 0.0)
        total -= sums * sums / count
    write_rates(rates_ptr + problem * len(constants), constants, tl.sum(total, 0) / (count - 1))


@triton.jit
def descend(
    counts_ptr: tl.tensor, programs: tl.tensor, count: tl.tensor, passes: tl.tensor, PROGRAMS: tl.constexpr
) -> tuple:
    """From the counts of some passes: the leading bytes of the lower middle value, its rank among the values
    that share them, the last pass's counts, and how many values were skipped as zeros."""
    slots, bins = tl.arange(0, PROGRAMS), tl.arange(0, BINS)
    pairs = count * (count - 1) // 2
    zeros = tl.sum(tl.load(counts_ptr + slots * RECORD + ZEROS, (slots < programs) & (passes > 0), 0), 0)
    skipped = tl.where((zeros > pairs // 2) & (zeros < pairs), zeros, 0)
    prefix, rank, counts = tl.zeros((), tl.int32), (skipped + pairs - 1) // 2, tl.zeros((BINS,), tl.int32)
    for index in range(passes):
        counts = tl.zeros((BINS,), tl.int32)
        for program in range(programs):
            counts += tl.load(counts_ptr + (index * programs + program) * RECORD + bins)
        before = tl.cumsum(counts, 0) <= rank
        prefix = prefix * BINS + tl.sum(before.to(tl.int32), 0)
        rank -= tl.sum(tl.where(before, counts, 0), 0)
    return prefix, rank, counts, skipped


@triton.jit(do_not_specialize=["count", "programs", "passes"])
def count_kernel(
    t_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    count: tl.tensor,
    programs: tl.tensor,
    passes: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """After `passes` passes, counts the next byte of those t above the diagonal that share the bytes
    found."""
    problem, program = (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs
    counts_ptr += problem * PASSES * programs * RECORD
    prefix, shift = descend(counts_ptr, programs, count, passes, ROWS)[0], 8 * (PASSES - 1 - passes)
    counts = tl.zeros((BINS,), tl.int32)
    zeros = tl.zeros((COLUMNS,), tl.int32)
    nans = tl.zeros((COLUMNS,), tl.int32)
    beyond = tl.full((COLUMNS,), LARGEST, tl.int32)
    for row in range(program, count, programs):
        for left in range(row + 1, count, COLUMNS):
            j = left + tl.arange(0, COLUMNS)
            t = tl.load(t_ptr + (problem * count + row) * count + j, j < count, 1.0)
            bits = t.to(tl.int32, bitcast=True) & 0x7FFFFFFF
            leading = bits >> shift >> 8
            counts += tl.histogram((bits >> shift) % BINS, BINS, (j < count) & (leading == prefix))
            zeros += (t == 0).to(tl.int32)
            nans += (t != t).to(tl.int32)
            beyond = tl.where((j < count) & (leading > prefix), tl.minimum(beyond, bits), beyond)
    record = counts_ptr + (passes * programs + program) * RECORD
    tl.store(record + tl.arange(0, BINS), counts)
    tl.store(record + ZEROS, tl.sum(zeros, 0))
    tl.store(record + NANS, tl.sum(nans, 0))
    tl.store(record + BEYOND, tl.min(beyond, 0))


@triton.jit(do_not_specialize=["count", "programs"])
def median_kernel(
    counts_ptr: tl.tensor,
    rates_ptr: tl.tensor,
    constants: tl.tuple,
    count: tl.tensor,
    programs: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    problem, slots, bins = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS), tl.arange(0, BINS)
    counts_ptr += problem * PASSES * programs * RECORD
    lower, rank, counts, skipped = descend(counts_ptr, programs, count, PASSES, ROWS)
    last = counts_ptr + ((PASSES - 1) * programs + slots) * RECORD
    # The upper middle value is the same, or the next in the last counts, or the least beyond those.
    following = tl.min(
        tl.where((bins > lower % BINS) & (counts > 0), lower // BINS * BINS + bins, LARGEST), 0
    )
    following = tl.minimum(following, tl.min(tl.load(last + BEYOND, slots < programs, LARGEST), 0))
    repeated = rank + 1 < tl.sum(tl.where(bins == lower % BINS, counts, 0), 0)
    upper = tl.where(repeated | ((skipped + count * (count - 1) // 2) % 2 == 1), lower, following)
    roots = tl.sqrt(lower.to(tl.float32, bitcast=True).to(tl.float64)) + tl.sqrt(
        upper.to(tl.float32, bitcast=True).to(tl.float64)
    )
    has_nan = (tl.sum(tl.load(last + NANS, slots < programs, 0), 0) > 0) | (upper >= LARGEST)
    write_rates(
        rates_ptr + problem * len(constants), constants, tl.where(has_nan, float("nan"), roots * roots / 4)
    )
