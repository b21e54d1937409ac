"""Every way of comparing a column that applies to it. None gains by knowing a row's set."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .cells import TEXT
from .columns import COMMON_ROWS, MANY_VALUES, Column
from .vectors import Vectors

POLYNOMIALS, COMMON_VALUES, MOST_SPIKES = 6, 64, 3


class View(NamedTuple):
    """The mean of the rows' `vectors`, or the shares of their `labels`, in which −1 is all the rest."""

    name: str  # "order", "content", "values", "odd values", "forms" or "repeats"
    vectors: Vectors | None = None
    labels: np.ndarray | None = None
    sparse: bool = False  # The labels are many and rare, and the rest does not count.


def views_of(column: Column) -> list[View]:
    """The first is the one that speaks for most of its rows."""
    views = [] if column.role else list(_of_values(column))
    form_sizes = np.bincount(column.forms, column.sizes)
    if column.role or np.count_nonzero(column.sizes) > 2 or not views:
        # Among many values these would be lost. The commonest form is what the others leave.
        for form in np.argsort(-form_sizes, kind="stable")[1 : np.count_nonzero(form_sizes)]:
            views.append(View("forms", labels=np.where(column.forms == form, 0, -1)[column.codes]))
    if (repeated := repeated_rows(column)) is not None:
        views.append(View("repeats", labels=repeated - 1))
    return views


def _of_values(column: Column) -> Iterator[View]:
    sizes, ordered, is_text = column.sizes, ~np.isnan(column.numbers), column.has_form(TEXT)
    by_size = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    common = by_size[:COMMON_VALUES][sizes[by_size[:COMMON_VALUES]] >= COMMON_ROWS]
    rare = by_size[len(common) :][(is_text & (sizes > 1))[by_size[len(common) :]]]
    main = []
    if np.count_nonzero(ordered) > 1:
        main.append((sizes[ordered].sum(), View("order", _anderson_darling(column, ordered))))
    if column.vectors is not None:
        covered = np.diff(column.vectors.starts) > 0
        main.append((sizes[covered & (sizes < COMMON_ROWS)].sum() + 0.5, View("content", column.vectors)))
    # The last value of all is what the others leave.
    if len(tested := (common if len(common) else by_size[:1][is_text[by_size[:1]]])[: len(by_size) - 1]):
        main.append((sizes[common].sum() - 0.5, View("values", labels=_labelled(column, tested))))
    yield from (view for _, view in sorted(main, key=lambda pair: -pair[0]))
    if len(rare) > 1 and not is_prose(column, sizes):  # Do their rows keep to one side?
        yield View("values", labels=_labelled(column, rare), sparse=True)
    for values in column.ordered_forms:
        yield from _odd_numbers(column, values)


def is_prose(column: Column, sizes: np.ndarray) -> bool:
    """Whether most of its rows of text are rare."""
    of_texts = sizes[column.has_form(TEXT)]
    return bool(
        np.count_nonzero(of_texts) > MANY_VALUES
        and 2 * of_texts[of_texts < COMMON_ROWS].sum() > of_texts.sum()
    )


def _labelled(column: Column, values: np.ndarray, together: bool = False) -> np.ndarray:
    labels = np.full(len(column.sizes), -1, np.int32)
    labels[values] = 0 if together else np.arange(len(values))
    return labels[column.codes]


def _anderson_darling(column: Column, ordered: np.ndarray) -> Vectors:
    """Features of the ranks whose mean's squared length is that statistic."""
    orders = np.arange(1, POLYNOMIALS + 1)
    terms = np.polynomial.legendre.legvander(2 * column.ranks[ordered] - 1, POLYNOMIALS)[:, 1:]
    terms -= np.average(terms, 0, column.sizes[ordered])  # so that more blanks do not move it
    terms *= np.sqrt((2 * orders + 1) / (orders * (orders + 1)))
    return Vectors.dense(terms, np.flatnonzero(ordered), len(ordered))


def _odd_numbers(column: Column, values: np.ndarray) -> Iterator[View]:
    """What ranks make little of: rows far beyond the others, and values that repeat where few do."""
    numbers, sizes = column.numbers[values], column.sizes[values]
    low, high = numbers[sizes.cumsum().searchsorted([0.05 * sizes.sum(), 0.95 * sizes.sum()])]
    with np.errstate(all="ignore"):
        outliers = [numbers < low - 10 * (high - low), numbers > high + 10 * (high - low)]
    for marked in outliers:
        if sizes[marked].sum() >= COMMON_ROWS:
            yield View("odd values", labels=_labelled(column, values[marked], together=True))
    spikes = np.flatnonzero(sizes >= COMMON_ROWS * np.median(sizes))
    for spike in spikes[np.argsort(-sizes[spikes], kind="stable")[:MOST_SPIKES]]:
        yield View("odd values", labels=_labelled(column, values[[spike]]))


@functools.lru_cache(3)
def _shuffled(count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(count)


def later_copies(codes: np.ndarray) -> np.ndarray:
    """1 for all rows of a value but a random one."""
    order, kept, marks = _shuffled(len(codes)), np.full(codes.max() + 1, -1), (codes > 0).astype(np.int8)
    kept[codes[order]] = order
    marks[kept[kept >= 0]] = 0
    return marks


def repeated_rows(column: Column) -> np.ndarray | None:
    """None where repeats say nothing: for a few values, or a clock too coarse to tell rows apart."""
    if np.count_nonzero(column.sizes) <= MANY_VALUES and not column.role:
        return None
    within = [later_copies(codes) for codes in column.of_sets(column.codes)]
    if column.role == "clock" and min(part.mean() for part in within) > 0.2:
        return None
    # A larger set has more repeats of its own, and two snapshots of the same things share their values. So
    # repeats have changed only as far as both counts say so.
    counts = later_copies(column.codes), np.concatenate(within)
    marks = min(counts, key=lambda rows: np.ptp([part.mean() for part in column.of_sets(rows)]))
    return marks if marks.sum() >= COMMON_ROWS else None
