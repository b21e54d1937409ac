"""The weights of single rows: from class labels, or from a caller's unnormalised ones.

Each tuple holds one item for `a` and one for `b`.
"""

import triton
import triton.language as tl

from .layout import Numbers, number_of, problem_and_program


@triton.jit
def labels_kernel(
    labels: tl.tuple, weights: tl.tuple, counts: tl.tuple, ridges: Numbers, programs: tl.tensor,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Each row's weight, 1 / (the size of its class + ridge)."""
    problem, block = problem_and_program(programs)
    for side in tl.static_range(2):
        labels_ptr, i = labels[side] + problem * counts[side], block * ROWS + tl.arange(0, ROWS)
        own, sizes = tl.load(labels_ptr + i, i < counts[side], 0), tl.zeros((ROWS, ROWS), tl.int32)
        for left in range(0, counts[side], ROWS):
            j = left + tl.arange(0, ROWS)[None, :]
            same = own[:, None] == tl.load(labels_ptr + j, j < counts[side], 0)
            sizes += (same & (j < counts[side])).to(tl.int32)
        weight = 1 / (tl.sum(sizes, 1).to(tl.float64) + number_of(ridges, problem, 1, 0))
        tl.store(weights[side] + problem * counts[side] + i, weight, i < counts[side])


@triton.jit
def shares_kernel(
    given: tl.tuple, sets: tl.tuple, cleaned: tl.tuple, shares: tl.tuple, own_shares: tl.tuple,
    counts: tl.tuple, features: tl.tensor, programs: tl.tensor, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`Shares.explicit`. Every program adds up the weights for itself, which spares a launch."""
    problem, block = problem_and_program(programs)
    lanes = tl.arange(0, COLUMNS)
    sizes = (
        sizes_of(given[0], problem * counts[0], counts[0], lanes, own_shares is None),
        sizes_of(given[1], problem * counts[1], counts[1], lanes, own_shares is None),
    )
    lacks_pairs = (sizes[0][2] == 0) | (sizes[1][2] == 0)
    for side in tl.static_range(2):
        count, first = counts[side], problem * counts[side]
        unit, total, pairs = sizes[side]
        for left in range(block * COLUMNS, count, programs * COLUMNS):
            i = left + lanes
            weights = load_weights(given[side], first, i, count) / unit
            tl.store(shares[side] + first + i, tl.where(lacks_pairs, 0 * total, weights / total), i < count)
            if own_shares is not None:
                own = tl.where(lacks_pairs, 0 * total, weights / tl.sqrt(pairs))
                tl.store(own_shares[side] + first + i, own, i < count)
        if given[side] is not None:
            size = count.to(tl.int64) * features
            for start in range(block.to(tl.int64) * COLUMNS, size, programs * COLUMNS):
                places, inside = first * features + start + lanes, start + lanes < size
                values = tl.load(sets[side] + places, inside, 0.0)
                kept = (0 * values == 0) | (tl.load(given[side] + places // features, inside, 0.0) > 0)
                tl.store(cleaned[side] + places, tl.where(kept, values, 0.0), inside)


@triton.jit
def sizes_of(
    weights_ptr: tl.tensor, first: tl.tensor, count: tl.tensor, lanes: tl.tensor, SELF_PAIRS: tl.constexpr
) -> tuple:
    """A unit for a set's weights, and in that unit their sum and the sum of their pairs' products."""
    COLUMNS: tl.constexpr = lanes.shape[0]
    largest, sums = tl.zeros((COLUMNS,), tl.float64), tl.zeros((COLUMNS,), tl.float64)
    for left in range(0, count, COLUMNS):
        weights = load_weights(weights_ptr, first, left + lanes, count)
        # A bad weight makes the largest infinite, and then every share NaN.
        largest = tl.maximum(largest, tl.where(weights >= 0, weights, float("inf")))
    unit = tl.max(largest, 0)
    unit = tl.where(unit == 0, 1.0, unit)
    for left in range(0, count, COLUMNS):
        sums += load_weights(weights_ptr, first, left + lanes, count) / unit
    total = tl.sum(sums, 0) + 0 * unit
    pairs = total * total
    if not SELF_PAIRS:
        sums = tl.zeros((COLUMNS,), tl.float64)
        for left in range(0, count, COLUMNS):
            weights = load_weights(weights_ptr, first, left + lanes, count) / unit
            sums += weights * (total - weights)
        pairs = tl.sum(sums, 0)
    return unit, total, pairs


@triton.jit
def load_weights(weights_ptr: tl.tensor, first: tl.tensor, i: tl.tensor, count: tl.tensor) -> tl.tensor:
    if weights_ptr is None:
        weights = tl.where(i < count, 1.0, 0.0)
    else:
        weights = tl.load(weights_ptr + first + i, i < count, 0.0)
    return weights.to(tl.float64)
