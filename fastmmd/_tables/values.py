"""All sets' cells as one column, in which equal values are one however each set spells them."""

import contextlib
import re
from typing import Any

import numpy as np

from .amounts import merge_units, read_amounts
from .cells import Cells, Conventions
from .columns import BLANK, LIST, TEXT, Column
from .times import MONTH, read_bare_times, read_times

BLANKS = ["", "na", "n/a", "n.a.", "#n/a", "nan", "null", "<na>", "nat", "\\n", "-", "--", "–", "—", "?", "."]
BOOLEANS = {"true": "yes", "yes": "yes", "y": "yes", "false": "no", "no": "no", "n": "no"}
_MAY_HAVE_ORDER = f"^.{{0,8}}[0-9]|^.?(?i:inf)|{MONTH}.{{0,14}}[0-9]"


def read_column(series: dict[str, Any], conventions: Conventions, as_written: bool = False) -> Column:
    """`series` has each set's pandas series by the set's name. `as_written`, its cells are all labels."""
    name = str(next(iter(series.values())).name)
    as_written |= all(
        each.dtype.kind == "O" and each.dtype == "category" and each.cat.categories.dtype.kind in "iuf"
        for each in series.values()
    )
    sets = [Cells(source, each, conventions, as_written) for source, each in series.items()]
    if not as_written:
        for cells in sets:
            if cells.texts is not None:
                cells.open = cells.texts[cells.texts.str.contains(_MAY_HAVE_ORDER)]
        read_amounts(sets, conventions)
        read_times(sets, conventions)
        read_bare_times(name, sets)
    form_names, unit = merge_units(sets)
    numbers, forms = (np.concatenate([getattr(each, part) for each in sets]) for part in ("numbers", "forms"))
    numbered = np.flatnonzero(~np.isnan(numbers))
    numbers, keys = _without_rounding_noise(numbers[numbered], sets * conventions.coarsest)
    forms, tails = forms[numbered], np.concatenate(list(map(_last_digits, sets)))[numbered]
    if tails.any() or (forms != forms[:1]).any():
        keys = np.unique((forms.astype(int) * len(keys) + keys) * 10_000 + tails, return_inverse=True)[1]
    starts = np.cumsum([0, *(len(cells.numbers) for cells in sets)])
    value_of_cell, firsts = np.zeros(starts[-1], int), np.zeros(keys.max(initial=-1) + 1, int)
    value_of_cell[numbered], firsts[keys] = keys + 1, np.arange(len(keys))

    unread = np.concatenate([np.isnan(cells.numbers) & (cells.texts is not None) for cells in sets])
    index, labels, blanks = _labels(sets, as_written) if unread.any() else (keys[:0], np.array([]), ())
    value_of_cell[unread] = np.where(index < 0, 0, index + 1 + len(firsts))
    column = Column(
        name,
        np.concatenate(
            [value_of_cell[at:][cells.cell_of_row] for at, cells in zip(starts, sets, strict=False)]
        ),
        [len(cells.cell_of_row) for cells in sets],
        np.concatenate([[np.nan], numbers[firsts], np.full(len(labels), np.nan)]),
        np.concatenate([np.array([""], object).repeat(1 + len(firsts)), np.asarray(labels, object)]),
        np.concatenate([[BLANK], forms[firsts], np.full(len(labels), TEXT)], dtype=np.int16),
        form_names,
        unit,
        blanks,
    )
    if len(labels) and not as_written:
        for value in 1 + len(firsts) + np.flatnonzero(labels.str.match(r"(?s:[\[({].*[\])}]$)")):
            with contextlib.suppress(ValueError):
                if len(entries := listed_numbers(column.texts[value])):
                    column.numbers[value], column.forms[value] = entries.mean(), LIST
    return column


def _labels(sets: list[Cells], as_written: bool) -> tuple[Any, ...]:
    """For the texts that are no numbers: each one's label or −1, the labels, and the words for a blank."""
    import pandas as pd

    unread = [cells.texts[np.isnan(cells.numbers)] for cells in sets if cells.texts is not None]
    texts = pd.concat(unread, ignore_index=True)
    if as_written:  # 1 and 1.0 are one category.
        texts = texts.str.replace(r"^(-?\d+)\.0*$", r"\1", regex=True)
        return *pd.factorize(texts.mask(texts == ""), sort=True), ()
    lower, among_numbers = texts.str.lower(), any((cells.numbers == cells.numbers).any() for cells in sets)
    blank = lower.isin(BLANKS + ["none"] * among_numbers)
    spelled = () if among_numbers else tuple(sorted(set(texts[blank]) - {""}))
    if (blank | lower.isin(list(BOOLEANS))).all():
        texts = lower.map(BOOLEANS).astype("string")
    return *pd.factorize(texts.mask(blank), sort=True), spelled


def _last_digits(cells: Cells) -> np.ndarray:
    """Past 2⁵³ a float would make neighbouring keys equal, and these keep them apart."""
    tails = np.zeros(len(cells.numbers), np.int16)
    if (long := np.abs(cells.numbers) >= 2**53).any():
        texts = (cells.series if cells.texts is None else cells.texts)[long].astype("string")
        tails[long] = texts.str[-4:].where(texts.str.fullmatch(r"-?\d+"), "0").astype(int)
    return tails


def _without_rounding_noise(pooled: np.ndarray, sets: list[Cells]) -> tuple[np.ndarray, np.ndarray]:
    """Makes equal again what a shorter float, or arithmetic, moved in one set. Also gives each one's rank."""
    for short, shorter_bits in ((np.float32, 12), (np.float16, 6)):
        if any(_has_been(cells, short, shorter_bits) for cells in sets):
            pooled = np.where(np.isinf(rounded := pooled.astype(short).astype(float)), pooled, rounded)
    distinct, index = np.unique(pooled, return_inverse=True)
    sizes = np.abs(distinct)
    finite = sizes[sizes < np.inf]
    typical = np.partition(finite, len(finite) // 2)[len(finite) // 2] if len(finite) else 0
    starts = np.ones(len(distinct), bool)
    starts[1:] = ~(np.diff(distinct) < np.minimum(np.maximum(1e-10 * sizes[1:], 1e-13 * typical), 1e-7))
    ranks = (starts.cumsum() - 1)[index]
    return distinct[starts][ranks], ranks


def _has_been(cells: Cells, short: Any, shorter_bits: int) -> bool:
    """Numbers that need most of a short float's bits, and no more, have been one."""
    if cells.series.dtype.kind == "f" and cells.series.dtype.itemsize == short().itemsize:
        return True
    if any((np.abs(part.astype(short) - part) > 0).any() for part in (cells.numbers[:8], cells.numbers)):
        return False
    probe = cells.numbers[np.isfinite(cells.numbers)][:64]
    return bool(((np.frexp(probe)[0] * 2**shorter_bits % 1 != 0) & (probe % 1 != 0)).any())


def listed_numbers(text: str) -> np.ndarray:
    """Of a cell such as "[1.5, 2]", or NumPy's "[1.5 2. ]"."""
    entries = np.array(re.sub(r"np\.\w+|[,;()]", " ", text[1:-1]).split(), dtype=float)
    return np.nan_to_num(entries, posinf=0, neginf=0)
