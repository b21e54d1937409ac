"""A column's distinct values in all sets."""

import functools
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from .vectors import Vectors

# A value's form. Each unit, and each common word of identifiers, is a further one.
FORMS = ("blank", "text", "lists", "dates", "times", "plain numbers", "default dates")
BLANK, TEXT, LIST, DATE, TIME, NUMBER, DEFAULT_DATE = range(len(FORMS))
COMMON_ROWS, MANY_VALUES = 5, 20


@dataclass
class Column:
    """Value 0 is the blank. The others are sorted, so that no code depends on a row's set or place."""

    name: str
    codes: np.ndarray  # of each row's value, one set after another
    counts: list[int]  # of each set's rows
    numbers: np.ndarray  # for each value, or NaN; of a list, its mean. Dates and times are in seconds.
    texts: np.ndarray  # for each value, unless it is a number
    forms: np.ndarray  # for each value, its place in `form_names`
    form_names: tuple[str, ...]
    unit: str = ""  # of the plain numbers, if every set writes it
    blanks: tuple[str, ...] = ()  # the words that were read as blank
    role: str = ""  # "clock" or "identifier", if its values are expected to be new
    vectors: Vectors | None = None  # of its rare texts and its lists

    @functools.cached_property
    def set_sizes(self) -> np.ndarray:
        """(sets, values): how many rows have each."""
        return np.stack([np.bincount(part, minlength=len(self.numbers)) for part in self.of_sets(self.codes)])

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return self.set_sizes.sum(0)

    def of_sets(self, rows: np.ndarray) -> list[np.ndarray]:
        return [rows[start:stop] for start, stop in pairwise(accumulate(self.counts, initial=0))]

    def filled_sets(self) -> list[np.ndarray]:
        return [codes[codes > 0] for codes in self.of_sets(self.codes)]

    def labels(self, apart: np.ndarray) -> np.ndarray:
        """For each value, its form; but those set `apart` each have their own number, after the forms."""
        return np.where(apart, len(self.form_names) - 1 + apart.cumsum(), self.forms)

    def give_form(self, values: np.ndarray | slice, form: int) -> None:
        self.forms[values] = form
        for name in ("ordered_forms", "ranks"):
            vars(self).pop(name, None)

    @functools.cached_property
    def ordered_forms(self) -> list[np.ndarray]:
        """The values of each form that has an order, from the least up."""
        ordered = np.flatnonzero(~np.isnan(self.numbers))
        ordered = ordered[np.argsort(self.numbers[ordered], kind="stable")]
        forms = self.forms[ordered]
        return [ordered[forms == form] for form in np.flatnonzero(np.bincount(forms))]

    @functools.cached_property
    def ranks(self) -> np.ndarray:
        """In (0, 1), of each value among the rows of its form; NaN if it has no order."""
        ranks = np.full(len(self.numbers), np.nan)
        for values in self.ordered_forms:
            ranks[values] = mid_ranks(self.sizes[values])
        return ranks

    def row_scores(self, rows: np.ndarray | slice) -> np.ndarray:
        """(scores, rows) that show whether rows are alike: ranks and their sizes, common values, blanks."""
        codes, sizes = self.codes[rows], np.where(np.isnan(self.numbers), self.sizes, 0)
        ranks = np.where(np.isnan(self.ranks), 0, self.ranks - 0.5)[codes]
        scores = [ranks, np.abs(ranks)] if ranks.any() else []
        common = commonest(sizes, 3 if scores or np.count_nonzero(sizes) != 2 else 1)
        return np.array([*scores, *(codes == value for value in common)] or [ranks])


def mid_ranks(sizes: np.ndarray) -> np.ndarray:
    """In (0, 1), of values in order that have so many rows."""
    return (sizes.cumsum() - sizes / 2) / sizes.sum()


def commonest(sizes: np.ndarray, count: int, least: float = COMMON_ROWS) -> np.ndarray:
    common = np.flatnonzero(sizes >= least)
    return common[np.argsort(-sizes[common], kind="stable")[:count]]


def is_monotone(rows: np.ndarray) -> bool:
    """Up or down, blanks aside. Another collation may order a few neighbours otherwise."""
    rows = rows[rows == rows]
    up, down = np.count_nonzero(rows[1:] > rows[:-1]), np.count_nonzero(rows[1:] < rows[:-1])
    return bool(abs(up - down) >= 0.95 * (up + down))


def largest_gap(first: np.ndarray, second: np.ndarray) -> float:
    """The Kolmogorov–Smirnov distance, from two sets' counts of the same values in order."""
    return float(np.abs(first.cumsum() / first.sum() - second.cumsum() / second.sum()).max())
