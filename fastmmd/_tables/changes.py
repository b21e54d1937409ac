"""How much a column changed between two sets, and which way, in the data's own units."""

import datetime
import math
import re
from typing import NamedTuple

import numpy as np

from .columns import BLANK, PRESENT, REPEATED, Column, largest_gap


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
    return Size(
        largest_gap(np.sort(first), np.sort(second)),
        math.sqrt((1 / len(first) + 1 / len(second)) / independent_share),
    )


def change_of(column: Column, n: int, independent_share: float, of_vectors: Size | None) -> Change:
    """The first `n` rows are one set. `of_vectors` is the size of the change in its text or its lists."""
    sizes, lines = [], []
    if column.numbers is not None:
        first, second = (part[~np.isnan(part)] for part in np.split(column.numbers, [n]))
        if len(first) and len(second):
            sizes.append(size_of_numbers(first, second, independent_share))
            lines.append((sizes[-1].at_least(1), _describe_numbers(column, first, second, sizes[-1].value)))
    if of_vectors is not None:
        sizes.append(of_vectors)
        lines.append((of_vectors.at_least(1) - (column.kind == "lists") / 10, "its content changed"))

    codes, labels = column.codes, column.labels
    if column.kind == "text":  # Sentences that stand alone are no categories.
        common = np.bincount(codes, minlength=len(labels)) >= 5
        common |= np.array([label == BLANK for label in labels])
        codes = np.where(common[codes], codes, len(labels))
        labels = [*labels, PRESENT]
    before, after = (np.bincount(part, minlength=len(labels)) / len(part) for part in np.split(codes, [n]))
    spread = math.sqrt((1 / n + 1 / (len(codes) - n)) / independent_share)
    shares = np.bincount(codes) / len(codes)
    bias = spread * np.sqrt(shares * (1 - shares) / (2 * math.pi)).sum()
    sizes.append(
        Size(float(np.abs(after - before).sum() / 2), spread, bias if np.count_nonzero(shares) > 2 else 0.0)
    )
    if sizes[-1].value or not lines:
        # Labels beside numbers are few and rare, so their chance variation is far under the bound.
        lines.append((sizes[-1].value - 2 * bias, _describe_labels(labels, before, after, sizes[-1].value)))
    lines.sort(reverse=True)
    return Change(
        sizes,
        "; ".join(
            text
            for index, (evidence, text) in enumerate(lines)
            if not index or evidence > max(0.02, lines[0][0] / 2)
        ),
    )


def _shares(before: float, after: float) -> str:
    digits = 0 if abs(after - before) >= 0.02 else 1 if abs(after - before) >= 0.002 else 2
    return f"{before:.{digits}%} → {after:.{digits}%}"


def _describe_labels(labels: list[str], before: np.ndarray, after: np.ndarray, size: float) -> str:
    gaps = np.abs(after - before) * [label != PRESENT for label in labels]
    # Of two that moved alike, a blank or the commoner one says more.
    index = int(np.argmax(gaps + 1e-9 * before + 1e-6 * np.array([label == BLANK for label in labels])))
    if gaps[index] < size / 5:
        new, gone = after[before == 0].sum(), before[after == 0].sum()
        if max(new, gone) > size / 2:
            return f"{new:.0%} of rows have new values, and {gone:.0%} had values that are gone"
    name = {BLANK: "blank", REPEATED: "repeated", PRESENT: "filled"}.get(
        labels[index], repr(labels[index][:40])
    )
    return f"{name} {_shares(before[index], after[index])}"


def _describe_numbers(column: Column, first: np.ndarray, second: np.ndarray, gap: float) -> str:
    """One value's share, if that is most of the change. Else the median, or the quantiles that moved more."""
    values, index = np.unique(np.concatenate([first, second]), return_inverse=True)
    counts = [np.bincount(part, minlength=len(values)) for part in np.split(index, [len(first)])]
    before, after = (each / each.sum() for each in counts)
    moved = np.abs(after - before)
    surprise = moved**2 / ((counts[0] + counts[1]) / len(index)) / (1 / len(first) + 1 / len(second))
    spike = int(surprise.argmax())
    gap_surprise = 4 * gap**2 / (1 / len(first) + 1 / len(second))
    if moved[spike] > 0.75 * gap > 0 or surprise[spike] > max(10, gap_surprise):
        if len(values) > 2 and max(before.max(), after.max()) == 1 and min(before.max(), after.max()) < 0.5:
            spike = int(np.maximum(before, after).argmax())
        return f"{_in_units(column, [values[spike]])[0]} in {_shares(before[spike], after[spike])} of rows"
    levels = [0.5, 0.1, 0.9]
    old, new = (np.quantile(part, levels, method="nearest") for part in (first, second))
    ranks = (np.cumsum(before) + np.cumsum(after)) / 2
    shifts = np.abs(ranks[values.searchsorted(new)] - ranks[values.searchsorted(old)])
    each = "list mean: " if column.kind == "lists" else ""
    if not shifts.any():
        return each + "mean {} → {}".format(*_in_units(column, [first.mean(), second.mean()]))
    if shifts[0] >= shifts.max() / 2:
        return each + "median {} → {}".format(*_in_units(column, [old[0], new[0]]))
    return each + "middle 80% from {} to {} → from {} to {}".format(*_in_units(column, [*old[1:], *new[1:]]))


def _in_units(column: Column, values: list[float]) -> list[str]:
    if column.kind == "dates":
        unit = "D" if np.ptp(values) > 2 * 86400 or not any(value % 86400 for value in values) else "s"
        return [
            str(np.datetime64(int(value), "s").astype(f"datetime64[{unit}]")).replace("T", " ")
            for value in values
        ]
    if column.kind == "times":
        return [str(datetime.timedelta(seconds=round(value))) for value in values]
    for digits in range(3, 16):  # as few as tell the values apart
        texts = [
            f"{value:,.0f}" if 10**digits <= abs(value) < 1e15 else f"{value:,.{digits}g}" for value in values
        ]
        texts = [re.sub(r"^(\d),(\d{3})$", r"\1\2", text) for text in texts]  # as years are written
        if len(set(texts)) == len(set(values)):
            break
    return texts
