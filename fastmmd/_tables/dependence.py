"""Whether a table's rows depend on each other, and what to permute in their place."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from . import names
from .columns import DATE, MANY_VALUES, TEXT, TIME, Column, is_monotone
from .memory import Memory, block_length, memory_of
from .roles import keeps_to_one_set
from .table import Table, groups_of

PROBED_ROWS = 1 << 14  # of each set
FALSE_EVIDENCE = 0.1  # Its blocks are short, and cost little power.
RANK_NOISE = 0.75  # The Cramér–von Mises statistic passes this once in a hundred samples.


class Dependence(NamedTuple):
    groups: tuple[np.ndarray, ...]  # for each set, a label for each row
    units: str  # what is permuted, in words
    reason: str
    kept_variance: np.ndarray  # for each column, the share of its mean's variance that permutations show


@np.errstate(all="ignore")
def dependence_of(table: Table) -> Dependence | None:
    orders = [_order_in_time(table, side) for side in (0, 1)]
    if (subjects := _subjects(table)) is not None:
        firsts = [
            order[np.sort(np.unique(labels[order], return_index=True)[1])]
            for labels, order in zip(groups_of(subjects), orders, strict=True)
        ]
        if not _memories(table, firsts, evidence=3.5):  # Else the subjects form a series themselves.
            units = f"Groups of rows with the same {subjects.name!r}"
            return Dependence(
                groups_of(subjects), units, "that identifier repeats", np.ones(len(table.columns))
            )
    if not (memories := _memories(table, orders)) or _are_one_series(table, memories):
        return None
    length = block_length(list(memories.values()), *table.counts)
    labels = []
    for start, count, order in zip((0, table.counts[0]), table.counts, orders, strict=True):
        labels.append(start + (order.argsort() if len(order) else np.arange(count)) // length)
    kept = [
        1 - memories[index].loss(length) if index in memories else 1.0 for index in range(len(table.columns))
    ]
    index, strongest = max(memories.items(), key=lambda pair: pair[1].neighbours)
    reason = f"neighbouring rows are alike in {table.names[index]!r} (correlation {strongest.neighbours:.2f})"
    return Dependence(tuple(labels), f"Blocks of {length:,} rows", reason, np.array(kept))


def _subjects(table: Table) -> Column | None:
    """The coarsest identifier that repeats in both sets. One that both share can swap only like with like."""

    def repeats(sizes: np.ndarray) -> bool:
        rows = sizes.sum()
        return bool(np.count_nonzero(sizes) < 0.9 * rows and sizes.max() < rows / 1.5)

    balanced = max(table.counts) <= 1.5 * min(table.counts)
    found = [column for column in table.columns if column.role == "identifier"]
    found = [
        each
        for each in found
        if all(map(repeats, each.set_sizes[:, 1:])) and (balanced or keeps_to_one_set(each))
    ]
    return min(found, key=lambda column: len(column.numbers), default=None)


def _order_in_time(table: Table, side: int) -> np.ndarray:
    """A set's rows by its clock, or as they stand. A file that is sorted by another column has none."""
    rows, is_sorted, clock = np.arange(table.counts[side]), False, None
    for column in table.columns:
        codes, sizes = column.of_sets(column.codes)[side], column.set_sizes[side, 1:]
        values = np.count_nonzero(sizes)
        if _tells_time(column, side):
            if values > 4 and is_monotone(column.numbers[codes]):
                return rows
            clock = column.numbers[codes] if column.role == "clock" and values > 4 else clock
        elif not column.role and sizes.sum() - sizes.max(initial=0) >= 5:
            filled = codes[codes > 0]
            by_class = column.forms[filled[0]] == TEXT and values <= MANY_VALUES
            is_sorted |= is_monotone(filled) or bool(by_class and np.count_nonzero(np.diff(filled)) < values)
    if clock is not None:
        return np.lexsort([np.random.default_rng(0).random(len(rows)), clock])
    return rows[:0] if is_sorted else rows


def _tells_time(column: Column, side: int) -> bool:
    """Evenly spaced numbers do so under any name."""
    sizes, forms = column.set_sizes[side], column.forms
    if column.role == "clock" or names.is_tick(column.name) or names.is_elapsed(column.name):
        return True
    if 2 * sizes @ ((forms == DATE) | (forms == TIME)) > sizes.sum():
        return not names.is_birth(column.name)
    if column.role or sizes.max() > 1 or len(steps := np.diff(column.numbers[sizes > 0])) < MANY_VALUES:
        return False
    return bool(np.ptp(steps) < steps.min())


def _memories(table: Table, orders: list[np.ndarray], evidence: float = 0.0) -> dict[int, Memory]:
    """Of the columns, by their places, in which neighbouring rows are alike."""
    starts = 0, table.counts[0]
    rows = [
        start + order[:PROBED_ROWS] for start, order in zip(starts, orders, strict=True) if len(order) >= 8
    ]
    evidence = max(evidence, NormalDist().inv_cdf(1 - FALSE_EVIDENCE / (4 * len(table.columns) + 4)))

    def longest(column: Column) -> Memory | None:
        if column.role or not rows or any(is_monotone(column.codes[each]) for each in rows):
            return None
        scores, n = column.row_scores(np.concatenate(rows)), len(rows[0])
        found = [memory_of([each[:n], each[n:]][: len(rows)], evidence) for each in scores]
        return max(filter(None, found), key=lambda memory: (memory.period, memory.loss(50)), default=None)

    found = table.map(longest)
    return {index: memory for index, memory in enumerate(found) if memory}


def _are_one_series(table: Table, memories: dict[int, Memory]) -> bool:
    """Whether the sets were dealt at random from one series, so that single rows may be dealt anew.

    Their times or row numbers then interleave as by chance, and a row is as like a neighbour from the other
    set as one from its own.
    """
    n, m = table.counts
    ordered = [column for column in table.columns if all(map(is_monotone, column.filled_sets()))]
    if (clock := max(ordered, key=lambda column: len(column.numbers), default=None)) is None:
        return False
    rows = np.lexsort([np.random.default_rng(0).random(n + m), clock.codes])
    crosses, chance = np.diff(rows >= n), 2 * n * m / (n + m)
    if chance < MANY_VALUES or abs(crosses.sum() / chance - 1) > min(0.5, 4 / math.sqrt(n + m)):
        return False
    for column in (table.columns[index] for index in memories):
        # Within each set, so that a real change does not set the neighbours apart.
        own = zip(column.set_sizes, column.of_sets(column.codes), strict=True)
        ranks = np.concatenate([(sizes.cumsum() - sizes / 2)[codes] / len(codes) for sizes, codes in own])
        steps = np.diff(ranks[rows]) ** 2
        across, within = steps[crosses], min(steps[~crosses], np.diff(ranks) ** 2, key=np.mean)
        excess = across.mean() - within.mean() - RANK_NOISE * (1 / n + 1 / m)
        error = math.sqrt(across.var() / len(across) + within.var() / len(within))
        if excess > min(3 * error, ranks.var() - within.mean() / 2):
            return False
    return True
