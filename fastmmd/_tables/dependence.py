"""Whether a table's rows depend on each other, and what to permute in their place."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from . import names
from .columns import DATE, MANY_VALUES, TEXT, TIME, Column, is_monotone, mid_ranks
from .memory import Memory, block_length, memory_of
from .roles import keeps_to_one_set
from .table import Table, groups_of

PROBED_PLACES = 1 << 14  # of each set
FALSE_EVIDENCE = 0.1  # Its blocks are short, and cost little power.
SUBJECTS_EVIDENCE = 3.5  # in deviations, before their groups give way to blocks
RANK_NOISE = 0.75  # The Cramér–von Mises statistic passes this once in a hundred samples.


class Dependence(NamedTuple):
    groups: tuple[np.ndarray, ...]  # for each set, a label for each row
    units: str  # what is permuted, in words
    reason: str
    kept_variance: np.ndarray  # for each column, the share of its mean's variance that permutations show


@np.errstate(all="ignore")
def dependence_of(table: Table) -> Dependence | None:
    clocks = [_clock_of(table, side) for side in (0, 1)]
    places = [_places_in_time(table, side, clock) for side, clock in enumerate(clocks)]
    if (subjects := _subjects(table)) is not None:
        groups = groups_of(subjects)
        arrivals = [_by_arrival(labels, each) for labels, each in zip(groups, places, strict=True)]
        if not _memories(table, arrivals, SUBJECTS_EVIDENCE):  # Else the subjects form a series themselves.
            units = f"Groups of rows with the same {subjects.name!r}"
            return Dependence(groups, units, "that identifier repeats", np.ones(len(table.columns)))
    memories, unit, of_clock = {}, "row", ""
    if (clock := clocks[0]) and clock is clocks[1] and (clock.set_sizes > 0).sum() < len(clock.codes) / 2:
        # Where many rows share a time, as the shops of a chain share a day, their means are the series.
        ticks = [np.unique(codes, return_inverse=True)[1] for codes in clock.of_sets(clock.codes)]
        if memories := _memories(table, ticks):
            places, unit, of_clock = ticks, "step", f" of {clock.name!r}"
    if not (memories := memories or _memories(table, places)) or _are_one_series(table, memories):
        return None
    places = [
        each if len(each) else np.arange(count) for each, count in zip(places, table.counts, strict=True)
    ]
    length = block_length(list(memories.values()), *(each.max() + 1 for each in places))
    kept = np.ones(len(table.columns))
    kept[list(memories)] -= [memory.loss(length) for memory in memories.values()]
    index, strongest = max(memories.items(), key=lambda pair: pair[1].neighbours)
    reason = f"neighbouring rows are alike in {table.names[index]!r} (correlation {strongest.neighbours:.2f})"
    groups = places[0] // length, table.counts[0] + places[1] // length
    return Dependence(groups, f"Blocks of {length:,} {unit}{'s' * (length > 1)}{of_clock}", reason, kept)


def _by_arrival(labels: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Each row's group, numbered in order of time."""
    _, firsts, groups = np.unique(labels[places.argsort()], return_index=True, return_inverse=True)
    return firsts.argsort().argsort()[groups][places]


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


def _clock_of(table: Table, side: int) -> Column | None:
    """The finest times that the rows follow, or else the finest clock."""
    found = []
    for column in table.columns:
        if (values := np.count_nonzero(column.set_sizes[side, 1:])) > 4 and _tells_time(column, side):
            followed = is_monotone(column.numbers[column.of_sets(column.codes)[side]])
            found += [(followed, values, column)] * (followed or column.role == "clock")
    return max(found, key=lambda each: each[:2])[2] if found else None


def _places_in_time(table: Table, side: int, clock: Column | None) -> np.ndarray:
    """Of a set's rows, by its clock or as they stand. A file that is sorted by another column has none."""
    places = np.arange(table.counts[side])
    if clock is None:
        return places[:0] if any(_is_sorted(column, side) for column in table.columns) else places
    if not is_monotone(times := clock.numbers[clock.of_sets(clock.codes)[side]]):
        places[np.lexsort([np.random.default_rng(0).random(len(places)), times])] = places.copy()
    return places


def _is_sorted(column: Column, side: int) -> bool:
    codes, sizes = column.of_sets(column.codes)[side], column.set_sizes[side, 1:]
    if column.role or sizes.sum() - sizes.max(initial=0) < 5:
        return False
    filled, values = codes[codes > 0], np.count_nonzero(sizes)
    by_class = column.forms[filled[0]] == TEXT and np.count_nonzero(np.diff(filled)) < values <= MANY_VALUES
    return bool(by_class or is_monotone(filled)) and not _tells_time(column, side)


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


def _memories(table: Table, places: list[np.ndarray], evidence: float = 0.0) -> dict[int, Memory]:
    """Of the columns, by their numbers, whose means at neighbouring `places` are alike."""
    evidence = max(evidence, NormalDist().inv_cdf(1 - FALSE_EVIDENCE / (4 * len(table.columns) + 4)))
    probed = [np.flatnonzero(each < PROBED_PLACES * (each.max(initial=0) >= 7)) for each in places]
    rows = np.concatenate([probed[0], table.counts[0] + probed[1]])
    first, second = (each[kept] for each, kept in zip(places, probed, strict=True))
    sizes = np.bincount(slots := np.concatenate([first, (count := first.max(initial=-1) + 1) + second]))

    def series_of(values: np.ndarray) -> list[np.ndarray]:
        means = np.bincount(slots, values) / sizes
        return [part for part in (means[:count], means[count:]) if len(part)]

    def longest(column: Column) -> Memory | None:
        if column.role or any(map(is_monotone, series_of(column.codes[rows]))):
            return None
        found = filter(None, (memory_of(series_of(scores), evidence) for scores in column.row_scores(rows)))
        return max(found, key=lambda memory: (memory.period, memory.loss(50)), default=None)

    return {index: memory for index, memory in enumerate(table.map(longest) if len(rows) else ()) if memory}


def _are_one_series(table: Table, memories: dict[int, Memory]) -> bool:
    """Whether the sets were dealt at random from one series, so that single rows may be dealt anew.

    Their times or row numbers then interleave as by chance, and a row is as like a neighbour from the other
    set as one from its own.
    """
    n, m = table.counts
    ordered = [column for column in table.columns if all(map(is_monotone, column.filled_sets()))]
    clock = max(ordered, key=lambda column: len(column.numbers), default=None)
    if clock is None or any(column.role == "clock" for column in table.columns):
        return False
    rows = np.lexsort([np.random.default_rng(0).random(n + m), clock.codes])
    crosses, chance = np.diff(rows >= n), 2 * n * m / (n + m)
    if chance < MANY_VALUES or abs(crosses.sum() / chance - 1) > min(0.5, 4 / math.sqrt(n + m)):
        return False
    for column in (table.columns[index] for index in memories):
        # Within each set, so that a real change does not set the neighbours apart.
        own = zip(column.set_sizes, column.of_sets(column.codes), strict=True)
        ranks = np.concatenate([mid_ranks(sizes)[codes] for sizes, codes in own])
        steps = np.diff(ranks[rows]) ** 2
        across, within = steps[crosses], min(steps[~crosses], np.diff(ranks) ** 2, key=np.mean)
        excess = across.mean() - within.mean() - RANK_NOISE * (1 / n + 1 / m)
        error = math.sqrt(across.var() / len(across) + within.var() / len(within))
        if excess > min(3 * error, ranks.var() - within.mean() / 2):
            return False
    return True
