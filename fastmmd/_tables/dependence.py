"""Whether a table's rows depend on each other, and what to permute in their place."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from . import names
from .cells import DATE, TEXT
from .columns import MANY_VALUES, Column, is_monotone
from .roles import keeps_to_one_set, row_scores
from .table import Table, groups_of

PROBED_ROWS = 1 << 14  # of each set
FALSE_EVIDENCE = 0.1  # Its blocks are short, and cost little power.
LONG_LAGS, LONG_EVIDENCE = (8, 64), 5.0
# Blocks lose the covariance across their ends. They are long enough to lose no more than the first share of a
# mean's variance if that leaves enough of them, and never lose more than the second.
SMALL_LOSS, LARGEST_LOSS, ENOUGH_BLOCKS, MOST_BLOCKS = 0.1, 0.35, 12, 1000


class Dependence(NamedTuple):
    groups: tuple[np.ndarray, ...]  # for each set, a label for each row
    units: str  # what is permuted, in words
    reason: str
    kept_variance: np.ndarray  # for each column, the share of its mean's variance that permutations show


class Memory(NamedTuple):
    """Past a cycle of `period` rows, those k apart have the correlation `first` · `decay`^(k − 1)."""

    first: float
    decay: float
    period: int
    neighbours: float  # their correlation, with the cycle

    def loss(self, length: np.ndarray | int) -> np.ndarray:
        lost = 2 * self.first * (1 - self.decay**length) / (length * (1 - self.decay) ** 2)
        return np.asarray(lost / (1 + 2 * self.first / (1 - self.decay)))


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
    if not (memories := _memories(table, orders)):
        return None
    length = _block_length(list(memories.values()), *table.counts)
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
    balanced = max(table.counts) <= 1.5 * min(table.counts)
    found = [
        column
        for column in table.columns
        if column.role == "identifier"
        and all(
            len(codes) and np.median(np.bincount(codes)[codes]) < len(codes) / 1.5
            for codes in column.filled_sets()
        )
        and all(len(np.unique(codes)) < 0.9 * len(codes) for codes in column.filled_sets())
        and (balanced or keeps_to_one_set(column))
    ]
    return min(found, key=lambda column: len(column.numbers), default=None)


def _order_in_time(table: Table, side: int) -> np.ndarray:
    """A set's rows by its clock, or as they stand. A file that is sorted by another column has none."""
    rows, is_sorted, clock = np.arange(table.counts[side]), False, None
    for column in table.columns:
        codes = column.of_sets(column.codes)[side]
        sizes = np.bincount(codes)[1:]
        timed = (
            column.role == "clock" or names.is_tick(column.name) or column.has_form(DATE)[codes].mean() > 0.5
        )
        if timed and not names.is_birth(column.name):
            if np.count_nonzero(sizes) > 4 and is_monotone(column.numbers[codes]):
                return rows
            clock = column.numbers[codes] if column.role == "clock" and np.count_nonzero(sizes) > 4 else clock
        elif not column.role and sizes.sum() - sizes.max(initial=0) >= 5:
            runs = 1 + np.count_nonzero(np.diff(filled := codes[codes > 0]))
            by_class = (
                column.has_form(TEXT)[filled[0]] and runs <= MANY_VALUES and runs == len(np.unique(filled))
            )
            is_sorted |= bool(by_class) or is_monotone(filled)
    if clock is not None:
        return np.lexsort([np.random.default_rng(0).random(len(rows)), clock])
    return rows[:0] if is_sorted else rows


def _memories(table: Table, orders: list[np.ndarray], evidence: float = 0.0) -> dict[int, Memory]:
    """Of the columns, by their places, in which neighbouring rows are alike."""
    orders = [order[:PROBED_ROWS] for order in orders]
    rows = [
        start + order for start, order in zip((0, table.counts[0]), orders, strict=True) if len(order) >= 8
    ]
    evidence = max(evidence, NormalDist().inv_cdf(1 - FALSE_EVIDENCE / (4 * len(table.columns) + 4)))
    memories: dict[int, Memory] = {}
    for index, column in enumerate(table.columns if rows else ()):
        if column.role or any(is_monotone(column.codes[each]) for each in rows):
            continue
        scores = row_scores(column, column.codes[np.concatenate(rows)])
        found = [_memory(np.split(each, [len(rows[0])])[: len(rows)], evidence) for each in scores]
        if any(found):
            memories[index] = max(filter(None, found), key=lambda memory: (memory.period, memory.loss(50)))
    return memories


def _memory(sets: list[np.ndarray], evidence: float) -> Memory | None:
    """A change part of the way through a set, or a memory that only one set has, is drift and no evidence."""
    sets = [series.astype(float) - series.mean(dtype=float) for series in sets]
    steady = list(map(_without_step, sets))
    for lags in (1, *LONG_LAGS):
        if 8 * lags > min(map(len, sets)):
            return None
        if not (sums := np.array([_lagged_sums(series, lags) for series in steady]))[:, 1].all():
            return None
        if sums[:, 0].sum() > (evidence if lags == 1 else LONG_EVIDENCE) * math.sqrt(sums[:, 1].sum()):
            break
    else:
        return None
    deviates, lengths = sums[:, 0] / np.sqrt(sums[:, 1]), np.array(list(map(len, sets)))
    expected = np.sqrt(lengths) * (deviates / np.sqrt(lengths)).max()
    if ((deviates < evidence) & (deviates < expected - 4.5)).any():
        return None
    correlations, total = _correlations(sets), lengths.sum()
    neighbours, period = correlations[1], _period(sets, correlations)
    if period > 1:
        correlations = _correlations([_without_cycle(series, period) for series in sets])
    span = (
        max(lags, int(np.argmax(np.append(correlations, 0) <= 0)) - 1)
        if period == 1 or correlations[1] > 0
        else 1
    )
    # A sample's correlations are too low by about this.
    first = min(
        0.999,
        max(1e-3, correlations[1], correlations[1 : lags + 1].mean()) * (1 + 3 / lengths.mean()) + 2 / total,
    )
    decay = max(first, 1 - first / max(first, correlations[1 : span + 1].sum()))
    return Memory(first, decay, period, neighbours)


def _without_step(series: np.ndarray) -> np.ndarray:
    n, before = len(series), np.arange(1, len(series))
    gains = series.cumsum()[:-1] ** 2 * n / (before * (n - before))
    if gains.max() <= 20 * series.var():
        return series
    parts = np.split(series, [gains.argmax() + 1])
    return np.concatenate([part - part.mean() for part in parts]).round(9)


def _lagged_sums(series: np.ndarray, lags: int) -> tuple[float, float]:
    """The sum of each row times the `lags` before it, and that sum's variance if the rows are independent."""
    sums = series.cumsum() - series
    sums[lags:] -= sums[:-lags].copy()
    products = series * sums
    return products.sum() + lags * np.dot(series, series) / len(series), np.dot(products, products)


def _correlations(sets: list[np.ndarray]) -> np.ndarray:
    lags = max(2, min(map(len, sets)) // 2)
    sums = sum(np.fft.irfft(np.abs(np.fft.rfft(series, 2 * len(series))) ** 2)[:lags] for series in sets)
    return np.asarray(sums / max(sums[0], 1e-300))  # type: ignore[index]


def _without_cycle(series: np.ndarray, period: int) -> np.ndarray:
    phases = np.arange(len(series)) % period
    return (series - (np.bincount(phases, series) / np.bincount(phases))[phases]).round(9)


def _period(sets: list[np.ndarray], correlations: np.ndarray) -> int:
    """The shortest at which the correlation comes back from under zero, or 1."""
    later = correlations[: min(map(len, sets)) // 3].copy()
    later[: np.argmax(later < 0) if (later < 0).any() else len(later)] = 0
    if later.max() < max(correlations[1] / 2, 4 / math.sqrt(sum(map(len, sets)))):
        return 1
    peak = int(np.argmax(later > 0.9 * later.max()))

    def left_over(period: int) -> float:
        return sum(
            np.square(_without_cycle(series, period)).sum() / (len(series) - period) for series in sets
        )

    return min(range(max(2, peak - 1), peak + 3 + min(peak // 8, 30)), key=left_over)


def _block_length(memories: list[Memory], n: int, m: int) -> int:
    lengths = np.unique(np.geomspace(1, n + m, 400).astype(int))
    losses = np.max([memory.loss(lengths) for memory in memories], 0)
    needed, wanted = (
        lengths[np.argmax(np.append(losses[:-1], 0) <= most)] for most in (LARGEST_LOSS, SMALL_LOSS)
    )
    period = max(memory.period for memory in memories)
    length = min(max(wanted, 2, (n + m) // MOST_BLOCKS), (n + m) // ENOUGH_BLOCKS, min(n, m) // 2)
    return int(period * max(length // period, math.ceil(needed / period)))
