"""The one rule for columns whose values are expected to be new: clocks, counters and identifiers."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from . import names
from .columns import (
    COMMON_ROWS,
    DATE,
    DEFAULT_DATE,
    FORMS,
    MANY_VALUES,
    NUMBER,
    TEXT,
    Column,
    is_monotone,
    largest_gap,
)
from .times import YEAR

MOSTLY, FEW_ROWS, LONGEST_PAUSE = 0.8, 10, 10 * YEAR
# The more that values repeat, the more they must look like codes, as categories such as "a_b" or "B2" repeat.
CODE, NUMBERED_CODE, LONG_CODE = r"(?=.*[^A-Za-z])[!-~]+", r"(?=.*\d)[!-~]+", r"(?=.*\d)[!-~]{6,}"
WORD, STEM = r"(?<![^\W_])[A-Za-z]{3,}(?![^\W_])", r"([A-Za-z]{3,})[-_ /]?[\d.]+"
MOST_WORDS, PROBED_VALUES, PROBED_COLUMNS = 5, 200, 30


def give_roles(columns: Sequence[Column], reference_alone: bool) -> None:
    """With `reference_alone`, only the first set has a say, and nothing is a clock."""
    for column in columns:
        sets = [codes for codes in column.filled_sets()[: 1 if reference_alone else None] if len(codes)]
        may_name, compared = bool(sets) and not _has_fractions(column), len(sets) > 1
        numbered = may_name and _is_identifier(column, sets)
        if compared and (not numbered or names.is_tick(column.name)) and _is_clock(column):
            column.role = "clock"
        elif numbered or (may_name and compared and _names_subjects(column, columns)):
            column.role = "identifier"
            _keep_words(column, sets)
        elif may_name and names.is_key(column.name) and np.isfinite(column.numbers[1:]).all():
            # Its numbers are labels, whose order means nothing.
            column.texts[1:] = [f"{number:.15g}" for number in column.numbers[1:]]
            column.numbers[:] = np.nan
            column.give_form(slice(1, None), TEXT)


def _is_clock(column: Column) -> bool:
    """Times whose two ranges follow one another. Default dates get their own form, and stay in the test."""
    if names.is_birth(column.name) or names.is_amount(column.name) or not column.ordered_forms:
        return False
    values = max(column.ordered_forms, key=lambda values: column.sizes[values].sum())
    sizes, defaults = column.set_sizes[:2], values[:0]
    dated = sizes @ (column.forms == DATE)
    if is_dates := (2 * dated > sizes[:, 1:].sum(1)).all():
        values, defaults = values[~(default := _are_defaults(column, values))], values[default]
    elif not all(is_monotone(column.numbers[codes]) for codes in column.filled_sets()[:2]):
        return False
    times, sizes = column.numbers[values], sizes[:, values]
    if not sizes.any(1).all() or largest_gap(*sizes) <= MOSTLY:
        return False
    first, second = (times.repeat(each) for each in sizes)
    if np.ptp(second) == 0 < np.ptp(first) and second[0] < first[0]:
        return False
    pause = abs(np.median(second) - np.median(first)) - np.ptp(first) - np.ptp(second)
    if is_dates and pause > LONGEST_PAUSE:
        return False
    goes_on = len(steps := np.diff(times)) >= 2 * MANY_VALUES and steps.max() <= 30 * np.median(steps)
    if not (is_dates or names.is_tick(column.name) or goes_on):  # A count must go on where it stopped.
        return False
    column.give_form(defaults, DEFAULT_DATE)
    return True


def _are_defaults(column: Column, dates: np.ndarray) -> np.ndarray:
    """Past 2100, or one value long before or after all the others."""
    times = column.numbers[dates]
    default = times > 130 * YEAR
    if len(usual := np.flatnonzero(~default)) > 2:
        for end, rest in ((usual[0], usual[1:]), (usual[-1], usual[:-1])):
            default[end] = np.abs(times[rest] - times[end]).min() > max(YEAR, np.ptp(times[rest]))
    return default | ((times <= 0) & (column.sizes[dates] >= COMMON_ROWS) & (times[-1] > 20 * YEAR))


def _has_fractions(column: Column) -> bool:
    """Then it is an amount whatever its name: "user" may be a share of a processor's time."""
    numbers = column.numbers[column.set_sizes[0] > 0]
    return bool(4 * np.count_nonzero(numbers > np.floor(numbers)) > len(numbers))


def _whole_numbers(column: Column, values: np.ndarray) -> np.ndarray | None:
    """In order, if most of these values are such, and have no unit."""
    numbers = column.numbers[values[column.forms[values] == NUMBER]]
    plain = not column.unit and column.form_names == FORMS and len(numbers) > MOSTLY * len(values)
    return numbers if plain and not (numbers - np.floor(numbers)).any() else None


def _is_identifier(column: Column, sets: list[np.ndarray]) -> bool:
    """Many values with few rows each, that count up, are codes, or are named like one."""
    distinct = [np.flatnonzero(np.bincount(codes)) for codes in sets]
    rows_each = [len(codes) / len(values) for codes, values in zip(sets, distinct, strict=True)]
    fewest = int(np.argmin(rows_each))
    if len(distinct[fewest]) <= MANY_VALUES and rows_each[fewest] > 1:
        return False
    if len(sets) > 1 and rows_each[fewest] > 1 / MOSTLY and _is_taken_over(column):
        return False
    if rows_each[fewest] > FEW_ROWS or (len(sets) > 1 and _has_common_values(column)):
        return names.is_subject(column.name)
    if names.is_key(column.name):
        return True
    # A set of a few values shows in the repeats. Every other set must be of the same kind.
    many = [values for values in distinct if len(values) > MANY_VALUES]
    numbers: list = [_whole_numbers(column, values) for values in (distinct[fewest], *many)]
    if all(each is not None for each in numbers):
        dense = all(len(each) ** 2 > 20 * np.ptp(each) for each in numbers[1:])
        named = names.is_counter(column.name) and max(rows_each) == 1
        return named or (dense and _counts_up(column, sets[fewest]))
    all_new = len(sets) > 1 and sum(map(len, distinct)) == np.count_nonzero(column.sizes[1:])
    pattern = CODE if rows_each[fewest] < 1 / MOSTLY else NUMBERED_CODE if all_new else LONG_CODE
    return bool(many) and all(_are_mostly(pattern, column.texts[values]) for values in many)


def _is_taken_over(column: Column) -> bool:
    """By one known value. Moved as one group, its rows could show no change however many they are."""
    first, second = column.set_sizes[:2, 1:]
    return bool((np.abs(first / first.sum() - second / second.sum()) > 1 / 3)[first * second > 0].any())


def _has_common_values(column: Column) -> bool:
    """As products have, before their long tail: several with many rows in both sets."""
    sizes = column.set_sizes[:2, 1:]
    common = sizes[:, (sizes > FEW_ROWS).all(0)]
    return common.shape[1] > 1 and bool((4 * common.sum(1) > sizes.sum(1)).any())


def _are_mostly(pattern: str, texts: np.ndarray) -> bool:
    probe = texts[:: math.ceil(len(texts) / PROBED_VALUES)]
    return 2 * sum(bool(re.fullmatch(pattern, text)) for text in probe) > len(probe)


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
    first, second = column.set_sizes[:2, 1:]
    sizes, share = first + second, first.sum() / max(1, (first + second).sum())
    first, second, sizes = (part[sizes > 1] for part in (first, second, sizes))
    across = np.sum(2 * first * second / (sizes - 1))
    return len(sizes) > 1 and bool(across < 0.75 * 2 * share * (1 - share) * sizes.sum())


def _names_subjects(column: Column, columns: Sequence[Column]) -> bool:
    """Labels are identifiers too if each keeps to one set, and its rows are alike in another column."""
    sizes, is_key = column.sizes[1:], names.is_key(column.name)
    values, rows = len(sizes), sizes.sum()
    if not (2 if is_key else MANY_VALUES / 2) < values < rows / 1.5 or not keeps_to_one_set(column):
        return False
    if not (is_key or (column.forms[1:] == TEXT).all() or _are_labels(column)):
        return False
    filled, chance = np.flatnonzero(column.codes), 1 + 4 * math.sqrt(2 / (values - 2)) + 12 / (values - 2)
    for other in [other for other in columns if other is not column and not other.role][:PROBED_COLUMNS]:
        # Within each set, as a real change would also make a label's rows alike.
        parts = other.of_sets(other.row_scores(slice(None))[0])
        centred = np.concatenate([part - part.mean() for part in parts])[filled]
        means = np.bincount(column.codes[filled], centred)[1:] / sizes
        between = np.sum(means**2 * sizes)
        within = (np.sum(centred**2) - between) / (rows - values)
        # An amount makes the rows of neighbouring values alike too, and a subject's number does not.
        is_smooth = not is_key and column.ordered_forms and np.diff(means).var() < means.var()
        if between / (values - 2) > within * chance + 1e-9 and not is_smooth:
            return True
    return False


def _are_labels(column: Column) -> bool:
    """Whole numbers that leave hardly a gap in either set; or long ones, not round, from one range."""
    sets: list = [_whole_numbers(column, 1 + np.flatnonzero(sizes)) for sizes in column.set_sizes[:2, 1:]]
    if names.is_amount(column.name) or any(each is None for each in sets):
        return False
    return all(len(each) > MOSTLY * np.ptp(each) for each in sets) or (
        all(each[0] >= 1000 and len(np.unique(each % 10)) > 5 for each in sets)
        and largest_gap(*column.set_sizes[:2, 1:]) < 0.5
    )


def _keep_words(column: Column, sets: list[np.ndarray]) -> None:
    """All identifiers are of one form, but for a few common words: those that both sets' have, as in an
    address, and those that start a number, as in "north12"."""
    column.give_form(slice(1, None), TEXT)
    probes = [column.texts[np.unique(codes[:: math.ceil(len(codes) / PROBED_VALUES)])] for codes in sets]
    counts = [Counter(word for text in probe for word in set(re.findall(WORD, text))) for probe in probes]
    total = sum(map(len, probes))
    stems = Counter(found[1] for probe in probes for text in probe if (found := re.fullmatch(STEM, text)))
    stemmed = len(stems) <= MOST_WORDS and stems.total() > 0.4 * total
    words = sorted(stems, key=lambda stem: (-len(stem), stem)) if stemmed else []
    pooled = sum(counts, Counter())
    # Those that split the values most evenly come first.
    for word, count in sorted(pooled.items(), key=lambda pair: (abs(2 * pair[1] - total), pair)):
        if max(COMMON_ROWS, total / 20) <= count < total and all(word in each for each in counts):
            words.append(word)
    for word in words[: 2 * MOST_WORDS]:
        has_it = np.array([word in text for text in column.texts])
        if (column.forms[has_it] == TEXT).all():  # A value has one form.
            column.give_form(has_it, len(column.form_names))
            column.form_names += (word,)
