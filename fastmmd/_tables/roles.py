"""The one rule for columns whose values are expected to be new: clocks, counters and identifiers."""

import math
from collections.abc import Sequence

import numpy as np

from . import names
from .cells import DATE, NUMBER, TEXT
from .columns import COMMON_ROWS, MANY_VALUES, YEAR, Column, is_monotone

DEFAULT_DATE = "\0default"
MOSTLY, FEW_ROWS, LONG_CODE, LONGEST_PAUSE = 0.8, 10, 6, 10 * YEAR
PROBED_VALUES, PROBED_COLUMNS = 200, 30


def give_roles(columns: Sequence[Column], reference_alone: bool) -> None:
    """With `reference_alone`, only the first set has a say, and nothing is a clock."""
    for column in columns:
        sets = [codes for codes in column.filled_sets()[: 1 if reference_alone else None] if len(codes)]
        numbered = bool(sets) and _is_identifier(column, sets)
        may_tick = not reference_alone and len(sets) > 1 and (not numbered or names.is_tick(column.name))
        if may_tick and _is_clock(column, sets[:2]):
            column.role = "clock"
        elif numbered or (not reference_alone and _names_subjects(column, columns)):
            column.role = "identifier"
            _keep_stems(column, sets)
        elif names.is_key(column.name) and np.isfinite(column.numbers[1:]).all():  # Its order means nothing.
            column.texts[1:] = [f"{number:.15g}" for number in column.numbers[1:]]
            column.numbers[:], column.forms[1:] = np.nan, column.form_names.index(TEXT)
            column.forget_order()


def largest_gap(first: np.ndarray, second: np.ndarray) -> float:
    """The Kolmogorov–Smirnov distance."""
    every = np.sort(np.concatenate([first, second]))
    every = every[np.append(every[1:] != every[:-1], True)]
    below = [np.sort(part).searchsorted(every, "right") / len(part) for part in (first, second)]
    return float(np.abs(below[0] - below[1]).max())


def _is_clock(column: Column, sets: list[np.ndarray]) -> bool:
    """Times whose two ranges follow one another. Default dates get their own form, and stay in the test."""
    dated = column.has_form(DATE)
    is_dates = all(dated[codes].mean() > 0.5 for codes in sets)
    defaults = _default_dates(column, np.flatnonzero(dated)) if is_dates else np.zeros(0, int)
    times = np.where(dated | (not is_dates), column.numbers, np.nan)
    times[defaults] = np.nan
    first, second = (part[np.isfinite(part)] for part in (times[codes] for codes in sets))
    if names.is_birth(column.name) or names.is_amount(column.name):
        return False
    if not (len(first) and len(second)) or (
        not is_dates and not (is_monotone(first) and is_monotone(second))
    ):
        return False
    if largest_gap(first, second) <= MOSTLY or (
        np.ptp(second) == 0 < np.ptp(first) and second[0] < first.min()
    ):
        return False
    if is_dates and abs(np.median(second) - np.median(first)) > LONGEST_PAUSE + np.ptp(first) + np.ptp(
        second
    ):
        return False
    if not is_dates and not names.is_tick(column.name):  # Only a count that goes on where it stopped is one.
        steps = np.diff(np.unique(np.concatenate([first, second])))
        if len(steps) < 2 * MANY_VALUES or steps.max() > 30 * np.median(steps):
            return False
    if len(defaults):
        column.give_form(defaults, DEFAULT_DATE)
    return True


def _default_dates(column: Column, dates: np.ndarray) -> np.ndarray:
    """Past 2100, or one value long before or after all the others."""
    times = column.numbers[dates]
    default = times > 130 * YEAR
    if len(usual := np.flatnonzero(~default)) > 2:
        for end, rest in ((usual[0], usual[1:]), (usual[-1], usual[:-1])):
            default[end] = np.abs(times[rest] - times[end]).min() > max(YEAR, np.ptp(times[rest]))
    return dates[default | ((times <= 0) & (column.sizes[dates] >= COMMON_ROWS) & (times[-1] > 20 * YEAR))]


def _is_whole(column: Column, codes: np.ndarray) -> bool:
    """Whole numbers of no unit."""
    if column.unit or any(form and form[0] != "\0" for form in column.form_names):
        return False
    numbers = column.numbers[codes[column.has_form(NUMBER)[codes]]]
    return len(numbers) > MOSTLY * len(codes) and bool(
        (numbers == np.floor(numbers)).all() & np.isfinite(numbers).all()
    )


def _is_identifier(column: Column, sets: list[np.ndarray]) -> bool:
    """Many values with few rows each, that count up, are codes, or are named like one."""
    distinct = [np.flatnonzero(np.bincount(codes)) for codes in sets]
    rows_each = [len(codes) / len(values) for codes, values in zip(sets, distinct, strict=True)]
    fewest = int(np.argmin(rows_each))
    if rows_each[fewest] > FEW_ROWS or (len(distinct[fewest]) <= MANY_VALUES and rows_each[fewest] > 1):
        return False
    if names.is_key(column.name):
        return True
    # A set of a few values shows in the repeats. Every other set must be of the same kind.
    many = [values for values in distinct if len(values) > MANY_VALUES]
    if all(_is_whole(column, values) for values in (distinct[fewest], *many)):
        dense = all(len(values) ** 2 > 20 * _range_of(column.numbers[values]) for values in many)
        named = names.is_counter(column.name) and max(rows_each) == 1
        return named or (dense and _counts_up(column, sets[fewest]))
    least_length = 0 if rows_each[fewest] < 1 / MOSTLY else LONG_CODE
    return bool(many) and all(_are_codes(column.texts[values], least_length) for values in many)


def _range_of(numbers: np.ndarray) -> float:
    return float(np.nanmax(numbers) - np.nanmin(numbers))


def _are_codes(texts: np.ndarray, least_length: int) -> bool:
    probe = texts[:: math.ceil(len(texts) / PROBED_VALUES)]
    coded = [text for text in probe if text.isascii() and " " not in text and not text.isalpha()]
    return 2 * sum(len(text) >= max(1, least_length) for text in coded) > len(probe)


def _counts_up(column: Column, codes: np.ndarray) -> bool:
    """Free of repeats where chance would give many, or in runs of one length."""
    numbers = column.numbers[codes]
    values, sizes = np.unique(numbers[numbers == numbers], return_counts=True)
    if len(values) <= MANY_VALUES or names.is_amount(column.name):
        return False
    in_runs = np.ptp(values) == len(values) - 1 and np.ptp(sizes[1:-1]) == 0 and is_monotone(numbers)
    return bool(sizes.max() == 1 or in_runs)


def keeps_to_one_set(column: Column) -> bool:
    """Whether the rows of one value lie in one set much more often than chance would have it."""
    first, second = (np.bincount(codes, minlength=len(column.sizes)) for codes in column.filled_sets()[:2])
    sizes, share = first + second, first.sum() / max(1, (first + second).sum())
    first, second, sizes = (part[sizes > 1] for part in (first, second, sizes))
    across = np.sum(2 * first * second / (sizes - 1))
    return len(sizes) > 1 and bool(across < 0.75 * 2 * share * (1 - share) * sizes.sum())


def _names_subjects(column: Column, columns: Sequence[Column]) -> bool:
    """Labels are identifiers too if each keeps to one set, and its rows are alike in another column."""
    if len(column.counts) < 2 or not (filled := column.codes > 0).any():
        return False
    values, rows = np.count_nonzero(column.sizes[1:]), np.count_nonzero(filled)
    labelled = column.has_form(TEXT)[1:].all() or (
        _is_whole(column, column.codes[filled]) and _numbers_subjects(column)
    )
    if (
        not (names.is_key(column.name) or (labelled and values > MANY_VALUES / 2))
        or not 2 < values < rows / 1.5
    ):
        return False
    if not keeps_to_one_set(column):
        return False
    sizes, freedom, is_key = column.sizes[1:], values - 2, names.is_key(column.name)
    for other in [other for other in columns if other is not column and not other.role][:PROBED_COLUMNS]:
        # Within each set, as a real change would also make a label's rows alike.
        parts = other.of_sets(row_scores(other, other.codes)[0])
        centred = np.concatenate([part - part.mean() for part in parts])[filled]
        means = np.bincount(column.codes[filled], centred)[1:] / sizes
        between = np.dot(means**2, sizes)
        within = (np.dot(centred, centred) - between) / (rows - values)
        # An amount makes the rows of neighbouring values alike too, and a subject's number does not.
        is_smooth = not is_key and not column.texts[1] and np.diff(means).var() < means.var()
        if (
            between / freedom > within * (1 + 4 * math.sqrt(2 / freedom) + 12 / freedom) + 1e-9
            and not is_smooth
        ):
            return True
    return False


def _numbers_subjects(column: Column) -> bool:
    """Whole numbers that leave hardly a gap in either set."""
    numbers = [np.unique(column.numbers[codes]) for codes in column.filled_sets() if len(codes)]
    return not names.is_amount(column.name) and all(len(each) > MOSTLY * np.ptp(each) for each in numbers)


def row_scores(column: Column, codes: np.ndarray) -> np.ndarray:
    """(scores, rows) that show whether rows are alike: ranks and their sizes, common values, and blanks."""
    ranks = np.nan_to_num(column.ranks - 0.5)[codes]
    scores = [ranks, np.abs(ranks)] if ranks.any() else []
    sizes = np.where(np.isnan(column.numbers), column.sizes, 0)
    common = (
        np.argsort(-sizes, kind="stable")[:3] if np.count_nonzero(sizes) != 2 or scores else [sizes.argmax()]
    )
    scores += [codes == value for value in common if sizes[value] >= COMMON_ROWS]
    return np.array(scores or [ranks], np.float32)


def _keep_stems(column: Column, sets: list[np.ndarray]) -> None:
    """All identifiers are of one form, but for a few words that start them all, as in "north12"."""
    import pandas as pd

    column.forms[1:] = column.form_names.index(TEXT)
    probe = [column.texts[codes[:: math.ceil(len(codes) / PROBED_VALUES)]] for codes in sets]
    stems = pd.Series(np.concatenate(probe), dtype="string").str.extract(r"^([A-Za-z]{3,})[-_ ]?\d+$")[0]
    if 0 < stems.nunique() <= 5 and stems.notna().mean() > 0.4:
        for stem in sorted(stems.dropna().unique()):
            column.give_form(np.array([text.startswith(stem) for text in column.texts]), f"{stem}…")
