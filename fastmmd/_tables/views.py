"""Every way of comparing a column that applies to it. None gains by knowing a row's set."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .columns import COMMON_ROWS, MANY_VALUES, TEXT, Column, commonest
from .vectors import Vectors

POLYNOMIALS, COMMON_VALUES, MOST_SPIKES = 6, 64, 3
_DEGREES = np.arange(1, POLYNOMIALS + 1)


class View(NamedTuple):
    """The mean of the rows' `vectors`, or the shares of their `labels`, in which −1 is all the rest."""

    name: str  # "order", "content", "values", "odd values", "forms" or "repeats"
    vectors: Vectors | np.ndarray | None = None  # for each value; an array is (entries, values)
    labels: np.ndarray | None = None  # for each value, but those of "repeats" are for each row
    sparse: bool = False  # The labels are many and rare, and the rest does not count.


def views_of(column: Column) -> list[View]:
    """The first is the one that speaks for most of its rows."""
    views = [] if column.role else list(_of_values(column))
    if column.role or np.count_nonzero(column.sizes) > 2 or not views:
        # Among many values these would be lost. The commonest form is what the others leave.
        for form in commonest(np.bincount(column.forms, column.sizes), len(column.form_names), least=1)[1:]:
            views.append(View("forms", labels=(column.forms == form) - np.int8(1)))
    if (repeated := _repeated_rows(column)) is not None:
        views.append(View("repeats", labels=repeated - 1))
    return views


def _of_values(column: Column) -> Iterator[View]:
    sizes, ordered, is_text = column.sizes, ~np.isnan(column.numbers), column.forms == TEXT
    common, main = commonest(sizes, COMMON_VALUES), []
    if np.count_nonzero(ordered) > 1:
        main.append((sizes @ ordered, View("order", _anderson_darling(column, ordered))))
    if column.vectors is not None:
        covered = np.diff(column.vectors.starts) > 0
        main.append((sizes @ (covered & (sizes < COMMON_ROWS)) + 0.5, View("content", column.vectors)))
    tested = common if len(common) or not is_text[sizes.argmax()] else commonest(sizes, 1, least=1)
    if len(tested := tested[: np.count_nonzero(sizes) - 1]):  # The last value is what the others leave.
        main.append((sizes[common].sum() - 0.5, View("values", labels=_labelled(column, tested))))
    yield from (view for _, view in sorted(main, key=lambda pair: -pair[0]))
    is_text[common] = False
    if len(rare := np.flatnonzero(is_text & (sizes > 1))) > 1 and not is_prose(column, sizes):
        yield View("values", labels=_labelled(column, rare), sparse=True)  # Do their rows keep to one side?
    for values in column.ordered_forms:
        yield from _odd_numbers(column, values)


def is_prose(column: Column, sizes: np.ndarray) -> bool:
    """Whether most of its rows of text are rare."""
    sizes = sizes[column.forms == TEXT]
    return bool(np.count_nonzero(sizes) > MANY_VALUES and 2 * sizes @ (sizes < COMMON_ROWS) > sizes.sum())


def _labelled(column: Column, values: np.ndarray, together: bool = False) -> np.ndarray:
    labels = np.full(len(column.sizes), -1, np.int32)
    labels[values] = 0 if together else np.arange(len(values))
    return labels


def _anderson_darling(column: Column, ordered: np.ndarray) -> np.ndarray:
    """Features of the ranks whose mean's squared length is that statistic."""
    terms = np.polynomial.legendre.legvander(np.where(ordered, 2 * column.ranks - 1, 0), POLYNOMIALS).T[1:]
    sizes = column.sizes * ordered
    terms -= (terms * sizes).sum(1, keepdims=True) / sizes.sum()  # so that more blanks do not move it
    return terms * ordered * np.sqrt((2 * _DEGREES + 1) / (_DEGREES * (_DEGREES + 1)))[:, None]


def _odd_numbers(column: Column, values: np.ndarray) -> Iterator[View]:
    """What ranks make little of: rows far beyond the others, and values that repeat where few do."""
    numbers, sizes = column.numbers[values], column.sizes[values]
    low, high = numbers[sizes.cumsum().searchsorted([0.05 * sizes.sum(), 0.95 * sizes.sum()])]
    for marked in (numbers < low - 10 * (high - low), numbers > high + 10 * (high - low)):
        if sizes[marked].sum() >= COMMON_ROWS:
            yield View("odd values", labels=_labelled(column, values[marked], together=True))
    if sizes.max() >= COMMON_ROWS:
        for spike in commonest(sizes, MOST_SPIKES, COMMON_ROWS * np.median(sizes)):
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


def repeated_shares(column: Column) -> np.ndarray:
    """Of each set's rows, that repeat an earlier one's value."""
    filled = column.set_sizes[:, 1:]
    return (filled.sum(1) - (filled > 0).sum(1)) / column.counts


def _repeated_rows(column: Column) -> np.ndarray | None:
    """None where repeats say nothing: for a few values, or a clock too coarse to tell rows apart."""
    if np.count_nonzero(column.sizes) <= MANY_VALUES and not column.role:
        return None
    if column.sizes[1:].max(initial=0) < 2 or (
        column.role == "clock" and repeated_shares(column).min() > 0.2
    ):
        return None
    # A larger set has more repeats of its own, and two snapshots of the same things share their values. So
    # repeats have changed only as far as both counts say so.
    marks = later_copies(column.codes)
    if np.ptp([part.mean() for part in column.of_sets(marks)]) > np.ptp(repeated_shares(column)):
        marks = np.concatenate(list(map(later_copies, column.of_sets(column.codes))))
    return marks if marks.sum() >= COMMON_ROWS else None
