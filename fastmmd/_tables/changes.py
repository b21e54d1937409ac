"""How much a column changed between two sets, and which way, in its units and in shares of all rows."""

import datetime
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .columns import BLANK, COMMON_ROWS, DATE, DEFAULT_DATE, FORMS, LIST, TEXT, TIME, Column, largest_gap
from .views import View, is_prose, repeated_shares

CONTENT = "its content changed"
CLEAR = 3.5  # deviations, from which a view is described beside the one that fired most


class Size(NamedTuple):
    """From 0 to 1. Chance adds more than `bias` + `spread` · √(log(2 / α) / 2) in at most α of samples."""

    value: float
    spread: float = 1.0
    bias: float = 0.0

    def at_least(self, level: float) -> float:
        return self.value - self.bias - self.spread * math.sqrt(math.log(2 / level) / 2)


class Change(NamedTuple):
    sizes: list[Size]  # of each thing that was compared
    description: str

    @property
    def size(self) -> float:
        return max(size.value for size in self.sizes)


def size_of_order(counts: np.ndarray, independent_share: float) -> Size:
    """From (2, values) counts. Dependent rows count as that share of independent ones.

    The spread is the DKW inequality's.
    """
    return Size(largest_gap(*counts), math.sqrt((1 / counts.sum(1)).sum() / independent_share))


def _size_of_shares(counts: np.ndarray, independent_share: float) -> Size:
    rows = counts.sum(1)
    spread, shares = math.sqrt((1 / rows).sum() / independent_share), counts.sum(0) / rows.sum()
    bias = spread * np.sqrt(shares * (1 - shares) / (2 * math.pi)).sum() * (np.count_nonzero(shares) > 2)
    return Size(float(np.abs(counts[0] / rows[0] - counts[1] / rows[1]).sum() / 2), spread, bias)


def change_of(
    column: Column, fired: Sequence[tuple[float, View]], independent_share: float, of_content: Size | None
) -> Change:
    """`fired` has each view with its deviate."""
    sizes = [size_of_order(column.set_sizes[:, values], independent_share) for values in _in_both(column)]
    sizes += [of_content] if of_content else []
    # Numbers, identifiers and sentences that stand alone are no categories.
    least = math.inf if column.role else COMMON_ROWS * is_prose(column, column.sizes)
    labels = column.labels(apart=(column.forms == TEXT) & (column.sizes >= least))
    counts = [[np.bincount(labels, each) for each in column.set_sizes]]
    for _, view in fired:
        if view.name == "repeats" and view.labels is not None:
            counts.append([np.bincount(part, minlength=2) for part in column.of_sets(view.labels + 1)])
    sizes += [_size_of_shares(np.array(each), independent_share) for each in counts]

    fired = sorted(fired, key=lambda pair: -pair[0])
    lines = [_describe(column, view) for at, (deviate, view) in enumerate(fired) if not at or deviate > CLEAR]
    # One value's share, or a form's, also moves the order, the repeats and the content, and says more.
    lines.sort(key=lambda line: -line[0])
    texts = list(dict.fromkeys(text for weight, text in lines if text and weight >= 0.75 * lines[0][0]))
    return Change(sizes, "; ".join(texts[: 1 if texts and "→" in texts[0] else 2]) or "no change")


def _in_both(column: Column) -> list[np.ndarray]:
    """The values of each form whose order is compared."""
    forms = [] if column.role else column.ordered_forms
    return [values for values in forms if column.set_sizes[:, values].any(1).all()]


def _moved(before: float, after: float) -> str:
    digits = 0 if abs(after - before) >= 0.02 else 1 if abs(after - before) >= 0.002 else 2
    return f"{before:.{digits}%} → {after:.{digits}%}"


def _describe(column: Column, view: View) -> tuple[float, str]:
    """About what share of the rows the words account for, and the words."""
    if view.name == "order":
        return max((_describe_order(column, values) for values in _in_both(column)), default=(0, ""))
    if view.labels is None:
        return 0.1 * (is_prose(column, column.sizes) or LIST in column.forms), CONTENT
    if view.name == "repeats":
        return np.ptp(shares := repeated_shares(column)) / 2, f"repeats in {_moved(*shares)} of rows"
    before, after = shares = column.set_sizes / np.array(column.counts)[:, None]
    members = np.flatnonzero(view.labels >= 0)
    total, form = shares[:, members].sum(1), column.forms[members[0]]
    if view.name == "forms" and form != BLANK and len(members) > 1:
        return 0.7 * np.ptp(total), f"{form_in_words(column, form)} {_moved(*total)}"
    if view.name == "odd values" and len(members) > 1:
        edge, side = (members[-1], "less") if column.ranks[members[0]] < 0.5 else (members[0], "more")
        return 0.99 * np.ptp(total), f"{value_in_words(column, edge)} or {side} in {_moved(*total)} of rows"
    if view.labels.max() > 0 or (view.name != "forms" and np.count_nonzero(column.sizes) == 2):
        members = np.flatnonzero(column.sizes)
    gaps, worded = np.abs(after - before), column.forms == TEXT
    # Of two that moved alike, a blank or the commoner one says more.
    value = members[np.argmax(gaps[members] + 1e-9 * before[members] + 1e-6 * (members == 0))]
    new, gone = after[worded & (before == 0)].sum(), before[worded & (after == 0)].sum()
    spread = gaps[worded].sum()
    many_replaced = gaps[value] < spread / 10 and max(new, gone) > spread / 4
    if worded[value] and many_replaced and not is_prose(column, column.sizes):
        return max(new, gone), f"{new:.0%} of rows have new values, and {gone:.0%} had values that are gone"
    pattern = "{} {}" if np.isnan(column.numbers[value]) else "{} in {} of rows"
    return gaps[value], pattern.format(value_in_words(column, value), _moved(before[value], after[value]))


def form_in_words(column: Column, form: int) -> str:
    if form >= len(FORMS):
        return f"written with {column.form_names[form]!r}"
    return "filled" if column.role == "identifier" and form == TEXT else FORMS[form]


def value_in_words(column: Column, value: int) -> str:
    if not value or column.texts[value]:
        return repr(column.texts[value][:40]) if value else "blank"
    return _in_units(column, column.forms[value], [column.numbers[value]], digits=12)[0]


def _describe_order(column: Column, values: np.ndarray) -> tuple[float, str]:
    """The median, or the quantiles that moved more."""
    numbers, counts, form = column.numbers[values], column.set_sizes[:, values], column.forms[values[0]]
    rows, below = counts.sum(1), counts.cumsum(1)
    old, new = (each.searchsorted(np.rint((each[-1] - 1) * np.array([0.5, 0.1, 0.9])) + 1) for each in below)
    shifts = np.abs((lower := below.sum(0) - counts.sum(0))[new] - lower[old])
    if not shifts.any() and np.isfinite(numbers).all():
        pattern, shown = "mean {} → {}", (counts / rows[:, None] * numbers).sum(1)
    elif shifts[0] >= shifts.max() / 2:
        pattern, shown = "median {} → {}", numbers[[old[0], new[0]]]
    else:
        pattern, shown = "middle 80% from {} to {} → from {} to {}", numbers[[*old[1:], *new[1:]]]
    words = "list mean: " * int(form == LIST) + pattern.format(*_in_units(column, form, list(shown)))
    return 0.7 * largest_gap(*counts) * rows.min() / min(column.counts), words


def _in_units(column: Column, form: int, values: list[float], digits: int = 3) -> list[str]:
    if form in (DATE, DEFAULT_DATE):
        unit = "D" if np.ptp(values) > 2 * 86400 or not any(value % 86400 for value in values) else "s"
        moments = np.array(values).astype("datetime64[s]").astype(f"datetime64[{unit}]")
        return [str(moment).replace("T", " ") for moment in moments]
    if form == TIME:
        texts = [str(datetime.timedelta(seconds=round(value))) for value in values]
        return texts if any(value % 60 for value in values) else [text[:-3] for text in texts]
    unit = column.form_names[form] if form >= len(FORMS) else column.unit * int(form != LIST)
    values = [100 * value if unit == "%" else value for value in values]
    for kept in range(digits, 16):  # as few as tell the values apart
        texts = [f"{each:,.0f}" if 10**kept <= abs(each) < 1e15 else f"{each:,.{kept}g}" for each in values]
        if len(set(texts)) == len(set(values)):
            break
    texts = [re.sub(r"^(\d),(\d{3})$", r"\1\2", text) for text in texts]  # as years are written
    return [f"{text}{' ' * (unit not in '%')}{unit}" for text in texts]
