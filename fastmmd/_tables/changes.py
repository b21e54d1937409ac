"""How much a column changed between two sets, and which way, in its units and in shares of all rows."""

import datetime
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .cells import BLANK, DATE, LIST, NUMBER, TEXT, TIME
from .columns import COMMON_ROWS, Column
from .roles import DEFAULT_DATE, largest_gap
from .views import View, is_prose, later_copies

FORMS = {BLANK: "blank", TEXT: "text", LIST: "lists", DATE: "dates", TIME: "times", NUMBER: "plain numbers"}
FORMS |= {DEFAULT_DATE: "default dates"}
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


def size_of_numbers(first: np.ndarray, second: np.ndarray, independent_share: float) -> Size:
    """Dependent rows count as this share of independent ones. The spread is the DKW inequality's."""
    return Size(largest_gap(first, second), math.sqrt((1 / len(first) + 1 / len(second)) / independent_share))


@np.errstate(all="ignore")
def change_of(
    column: Column, fired: Sequence[tuple[float, View]], independent_share: float, of_content: Size | None
) -> Change:
    """`fired` has each view with its deviate."""
    fired = sorted(fired, key=lambda pair: -pair[0])
    numbers = [] if column.role else _numbers_by_form(column)
    sizes = [size_of_numbers(first, second, independent_share) for _, first, second in numbers]
    sizes += [of_content] if of_content else []
    # Numbers, identifiers and sentences that stand alone are no categories.
    labelled = (
        column.has_form(TEXT)
        & (column.sizes >= COMMON_ROWS * is_prose(column, column.sizes))
        & (not column.role)
    )
    labels = np.where(labelled, len(column.form_names) + np.arange(len(labelled)), column.forms)[column.codes]
    spread = math.sqrt(sum(1 / count for count in column.counts) / independent_share)
    for rows in (
        labels,
        *(np.add(view.labels, 1) for _, view in fired if view.name == "repeats" and view.labels is not None),
    ):
        (before, after), shares = _shares(column, rows), np.bincount(rows) / len(rows)
        bias = spread * np.sqrt(shares * (1 - shares) / (2 * math.pi)).sum() * (np.count_nonzero(shares) > 2)
        sizes.append(Size(float(np.abs(after - before).sum() / 2), spread, bias))

    lines = [
        _describe(column, view, numbers)
        for place, (deviate, view) in enumerate(fired)
        if not place or deviate > CLEAR
    ]
    # One value's share, or a form's, also moves the order, the repeats and the content, and says more.
    lines.sort(key=lambda line: -line[0])
    texts = dict.fromkeys(text for weight, text in lines if text and weight >= 0.75 * lines[0][0])
    return Change(
        sizes, "; ".join(list(texts)[: 1 + (len(lines) > 1 and "→" not in lines[0][1])]) or "no change"
    )


def _numbers_by_form(column: Column) -> list[tuple[str, np.ndarray, np.ndarray]]:
    found = []
    for values in column.ordered_forms:
        form = column.forms[values[0]]
        first, second = (
            column.numbers[codes[column.forms[codes] == form]] for codes in column.of_sets(column.codes)
        )
        if len(first) and len(second):
            found.append((column.form_names[form], first, second))
    return found


def _shares(column: Column, labels: np.ndarray) -> list[np.ndarray]:
    return [np.bincount(part, minlength=labels.max() + 1) / len(part) for part in column.of_sets(labels)]


def _moved(before: float, after: float) -> str:
    digits = 0 if abs(after - before) >= 0.02 else 1 if abs(after - before) >= 0.002 else 2
    return f"{before:.{digits}%} → {after:.{digits}%}"


def _describe(
    column: Column, view: View, numbers: list[tuple[str, np.ndarray, np.ndarray]]
) -> tuple[float, str]:
    """About what share of the rows the words account for, and the words."""
    if view.name == "order":
        lines = [
            (largest_gap(*pair) * min(map(len, pair)), _describe_order(column, form, *pair))
            for form, *pair in numbers
        ]
        rows, text = max(lines, default=(0, ""))
        return 0.7 * rows / min(column.counts), text
    if view.labels is None:
        return 0.1 * (is_prose(column, column.sizes) or LIST in column.form_names), CONTENT
    if view.name == "repeats":
        shares = [later_copies(codes).mean() for codes in column.of_sets(column.codes)]
        return abs(shares[1] - shares[0]) / 2, f"repeats in {_moved(*shares)} of rows"
    before, after = _shares(column, column.codes)
    members = np.unique(column.codes[view.labels >= 0])
    total = before[members].sum(), after[members].sum()
    if view.name == "forms":
        form = column.form_names[column.forms[members[0]]]
        if form != BLANK and len(members) > 1:
            name = "filled" if column.role and form == TEXT else FORMS.get(form) or f"written with {form!r}"
            return 0.7 * abs(total[1] - total[0]), f"{name} {_moved(*total)}"
    elif len(members) > 1 and view.name == "odd values":
        low = column.ranks[members[0]] < 0.5
        edge = value_in_words(column, members[-1 if low else 0])
        return 0.99 * abs(
            total[1] - total[0]
        ), f"{edge} or {'less' if low else 'more'} in {_moved(*total)} of rows"
    elif view.labels.max() > 0 or np.count_nonzero(column.sizes) == 2:
        members = np.flatnonzero(column.sizes)
    gaps = np.abs(after - before)
    # Of two that moved alike, a blank or the commoner one says more.
    value = members[np.argmax((gaps + 1e-9 * before + 1e-6 * (np.arange(len(gaps)) == 0))[members])]
    worded = column.has_form(TEXT)
    new, gone, spread = (
        after[worded & (before == 0)].sum(),
        before[worded & (after == 0)].sum(),
        gaps[worded].sum(),
    )
    if (
        column.texts[value]
        and gaps[value] < spread / 10
        and max(new, gone) > spread / 4
        and not is_prose(column, column.sizes)
    ):
        return max(new, gone), f"{new:.0%} of rows have new values, and {gone:.0%} had values that are gone"
    words, moved = value_in_words(column, value), _moved(before[value], after[value])
    return gaps[value], f"{words} {moved}" if np.isnan(
        column.numbers[value]
    ) else f"{words} in {moved} of rows"


def value_in_words(column: Column, value: int) -> str:
    if not value or column.texts[value]:
        return repr(column.texts[value][:40]) if value else "blank"
    return _in_units(column, column.form_names[column.forms[value]], [column.numbers[value]], digits=12)[0]


def _describe_order(column: Column, form: str, first: np.ndarray, second: np.ndarray) -> str:
    """The median, or the quantiles that moved more."""
    old, new = (np.quantile(part, [0.5, 0.1, 0.9], method="nearest") for part in (first, second))
    pooled = np.sort(np.concatenate([first, second]))
    shifts = np.abs(pooled.searchsorted(new) - pooled.searchsorted(old))
    each = "list mean: " if form == LIST else ""
    if not shifts.any():
        return each + "mean {} → {}".format(*_in_units(column, form, [first.mean(), second.mean()]))
    if shifts[0] >= shifts.max() / 2:
        return each + "median {} → {}".format(*_in_units(column, form, [old[0], new[0]]))
    return each + "middle 80% from {} to {} → from {} to {}".format(
        *_in_units(column, form, [*old[1:], *new[1:]])
    )


def _in_units(column: Column, form: str, values: list[float], digits: int = 3) -> list[str]:
    if form in (DATE, DEFAULT_DATE):
        unit = "D" if np.ptp(values) > 2 * 86400 or not any(value % 86400 for value in values) else "s"
        return [
            str(np.datetime64(int(value), "s").astype(f"datetime64[{unit}]")).replace("T", " ")
            for value in values
        ]
    if form == TIME:
        return [str(datetime.timedelta(seconds=round(value))) for value in values]
    unit = "" if form == LIST else form or column.unit
    values = [100 * value if unit == "%" else value for value in values]
    for kept in range(digits, 16):  # as few as tell the values apart
        texts = [
            f"{value:,.0f}" if 10**kept <= abs(value) < 1e15 else f"{value:,.{kept}g}" for value in values
        ]
        texts = [re.sub(r"^(\d),(\d{3})$", r"\1\2", text) for text in texts]  # as years are written
        if len(set(texts)) == len(set(values)):
            break
    return [f"{text}{' ' * (unit not in '%')}{unit}" for text in texts]
