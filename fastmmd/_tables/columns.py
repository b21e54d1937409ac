"""Types a column once, from the cells of all sets. Every column keeps something that can be compared."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from . import cells
from .cells import Cells, Conventions, Parsed
from .text import hashed_ngrams

BLANK, PRESENT, REPEATED = "\0blank", "\0present", "\0repeated"  # No cell of text holds a NUL.
MANY_VALUES = 20  # from which values that seldom repeat are identifiers, or free text
MOSTLY = 0.8
MOST_LIST_ENTRIES = 1024
_NAMED_AS_KEY = re.compile(r"(?i:(^|[\W_])(id|uuid|key)$|^id[\W_])|[a-z](Id|ID)$")
_NAMED_AS_COUNTER = re.compile(r"(^|[\W_])(index|idx|row|no|nr|number)$|^unnamed|^$", re.IGNORECASE)

Embed = Callable[[list[str]], np.ndarray]


@dataclass
class Column:
    """The rows of all sets, one set after another."""

    name: str
    kind: str  # "numbers", "dates", "times", "categories", "identifier", "text" or "lists"
    codes: np.ndarray  # of each row's label
    labels: list[str]  # the categories; for the other kinds PRESENT, BLANK, and any stray words or units
    numbers: np.ndarray | None = None  # NaN where a row holds none
    vectors: np.ndarray | None = None  # for each label of a text column, and for each row of lists
    note: str = ""  # what was not compared in full, or was read in a way that the user may not expect
    partial: bool = False  # whether the note is of the first kind


class Typing(NamedTuple):
    conventions: Conventions = Conventions()
    embed: Embed = hashed_ngrams


class _Part(NamedTuple):
    """One set's column: already `typed` as numbers, dates or times, or `cells` with each row's place."""

    typed: str | None
    values: np.ndarray | None = None
    cells: Cells | None = None
    cell_of_row: np.ndarray | None = None
    precision: Any = np.float64


def type_column(name: str, series: dict[str, Any], typing: Typing, forced: str | None = None) -> Column:
    """`series` has each set's pandas series by the set's name. `forced` is "categories" or "text"."""
    if forced is None and all(_holds_numbered_categories(each) for each in series.values()):
        forced = "categories"
    parts = _plain_numbers(series, typing.conventions) if forced is None else None
    parts = parts or [_part(source, each, as_text=forced is not None) for source, each in series.items()]
    if forced is None:
        for kind, parse in (("numbers", cells.numbers), ("dates", cells.dates), ("times", cells.times)):
            if column := _quantities(name, kind, parse, parts, typing.conventions):
                return column
        parts = [
            part if part.cells else _part(*named, as_text=True)
            for part, named in zip(parts, series.items(), strict=True)
        ]
        if column := _lists(name, parts):
            return column
    return _words(name, parts, typing.embed, forced)


def _plain_numbers(series: dict[str, Any], conventions: Conventions) -> list[_Part] | None:
    """A shortcut for files in which every cell is a number as programs write it."""
    parts = []
    for each in series.values():
        texts = each.to_numpy().tolist() if each.attrs.get("separator", ";") != ";" else None
        if texts is None or conventions.decimal == "," or (values := cells.plain_numbers(texts)) is None:
            return None
        parts.append(_Part("numbers", values))
    return parts


def _holds_numbered_categories(series: Any) -> bool:
    return series.dtype.name == "category" and series.dtype.categories.dtype.kind in "iuf"


def _part(source: str, series: Any, as_text: bool) -> _Part:
    import pandas as pd

    if isinstance(series.dtype, pd.PeriodDtype):
        series = series.dt.to_timestamp()
    kind = series.dtype.kind
    if kind in "iuf" and not as_text:
        precision = {2: np.float16, 4: np.float32}.get(
            series.dtype.itemsize if kind == "f" else 8, np.float64
        )
        return _Part("numbers", series.to_numpy(float, na_value=np.nan), precision=precision)
    if kind == "M" and not as_text:
        return _Part("dates", cells.seconds(pd.to_datetime(series, utc=True).astype("datetime64[us, UTC]")))
    if kind == "m" and not as_text:
        return _Part("times", pd.to_timedelta(series).dt.total_seconds().to_numpy(float, na_value=np.nan))
    given = series.to_numpy(object)
    try:
        index, distinct = pd.factorize(given, use_na_sentinel=False)
    except TypeError:  # Lists and dictionaries cannot be hashed.
        index, distinct = pd.factorize(np.array([_as_text(cell) for cell in given], dtype=object))
    texts = [cell.strip() if type(cell) is str and cell.isascii() else _as_text(cell) for cell in distinct]
    first_rows = series.index.to_numpy()[np.unique(index, return_index=True)[1]]
    marks = series.attrs.get("separator", ","), series.attrs.get("decimal")
    return _Part(None, cells=Cells(texts, np.bincount(index), first_rows, source, *marks), cell_of_row=index)


def _as_text(cell: Any) -> str:
    import pandas as pd

    if isinstance(cell, list | tuple | np.ndarray):
        return str(np.asarray(cell, dtype=object).tolist())
    return (
        ""
        if not isinstance(cell, str) and pd.isna(cell) is True
        else unicodedata.normalize("NFC", str(cell).strip())
    )


def _coded(labels_of_parts: Sequence[Sequence[str]], indices: Sequence[Any]) -> tuple[np.ndarray, list[str]]:
    """Each row's code, and the labels, which are sorted so that no code depends on a row's set or place."""
    labels = sorted(set().union(*labels_of_parts))
    code_of = {label: code for code, label in enumerate(labels)}
    codes = [
        np.array([code_of[label] for label in each], np.int32)[index]
        for each, index in zip(labels_of_parts, indices, strict=True)
    ]
    return np.concatenate(codes), labels


def _quantities(
    name: str, kind: str, parse: Any, parts: list[_Part], conventions: Conventions
) -> Column | None:
    """A column of numbers, dates or times, if most of its cells are that. The others become labels."""
    texts = [part.cells for part in parts if part.cells]
    typed = {part.typed for part in parts if part.values is not None and not np.isnan(part.values).all()}
    if typed - {kind} or not (typed or cells.is_plausible(kind, texts)):
        return None
    results = iter(parse(name, texts, conventions))
    parsed: list[Parsed] = [next(results) if part.cells else Parsed(part.values) for part in parts]  # type: ignore[arg-type]
    units = {unit for each in parsed for unit in each.units or () if unit}
    values, labels, indices, shares = [], [], [], []
    for part, each in zip(parts, parsed, strict=True):
        failed = np.isnan(each.values)
        strays = {i: part.cells.texts[i] for i in failed.nonzero()[0]} if part.cells else {}
        strays = {i: text for i, text in strays.items() if text.lower() not in cells.BLANK_AMONG_NUMBERS}
        if len(units) > 1:
            strays |= {i: f"in {unit}" for i, unit in enumerate(each.units or ()) if unit}
        index = failed.astype(np.int32)
        index[list(strays)] = 2 + np.arange(len(strays))
        rows = slice(None) if part.cell_of_row is None else part.cell_of_row
        values.append(each.values[rows])
        labels.append([PRESENT, BLANK, *strays.values()])
        indices.append(index[rows])
        shares.append((np.count_nonzero(~failed[rows]), np.count_nonzero(indices[-1] != 1)))
    parsed_rows, filled_rows = np.sum(shares, 0)
    if not parsed_rows or (
        2 * parsed_rows <= filled_rows and not any(fit > MOSTLY * filled for fit, filled in shares)
    ):
        return None
    if len(units) > MANY_VALUES:  # Codes such as "12A" and "7F".
        return None
    column = Column(name, kind, *_coded(labels, indices), np.concatenate(values))
    if stray_labels := [label for label in column.labels if label not in (PRESENT, BLANK)]:
        column.note = (
            f"besides its {kind}, it holds {_listed(stray_labels)}, which are compared as categories"
        )
    if kind == "numbers":
        column.numbers = _without_rounding_noise(values, [part.precision for part in parts])
        return _as_identifier(column, values) or column
    if kind == "dates" and _hardly_overlap(values):
        column.numbers, column.partial = None, True
        column.note = "its dates hardly overlap, as time moves on, so only its blanks are compared"
    return column


def _listed(labels: Sequence[str]) -> str:
    return ", ".join(repr(label[:30]) for label in labels[:3]) + (
        f" and {len(labels) - 3} more" if len(labels) > 3 else ""
    )


def _without_rounding_noise(parts: list[np.ndarray], precisions: list[Any]) -> np.ndarray:
    """Makes equal again the values that a shorter float, or arithmetic, moved in one set."""
    pooled = np.concatenate(parts)
    with np.errstate(all="ignore"):
        for short, shorter_bits in ((np.float16, 6), (np.float32, 12)):
            for part, precision in zip(parts, precisions, strict=True):
                probe = part[np.isfinite(part)][:64]
                # Numbers that need most of a short float's bits, and no more, have been one.
                fits = (probe.astype(short) == probe).all() and (
                    (np.frexp(probe)[0] * 2**shorter_bits % 1 != 0) & (probe % 1 != 0)
                ).any()
                if precision is short or (fits and np.array_equal(part.astype(short), part, equal_nan=True)):
                    return pooled.astype(short).astype(float)
        distinct, index = np.unique(pooled, return_inverse=True)
        starts = np.concatenate([[True], ~(np.diff(distinct) < 1e-15 * np.abs(distinct[1:]))])
    return distinct[starts][np.cumsum(starts) - 1][index]


def _hardly_overlap(parts: list[np.ndarray]) -> bool:
    present = [np.sort(part[~np.isnan(part)]) for part in parts[:2]]
    return len(present) == 2 and all(map(len, present)) and largest_gap(*present) > MOSTLY


def largest_gap(first: np.ndarray, second: np.ndarray) -> float:
    """The Kolmogorov–Smirnov distance of two sorted arrays."""
    every = np.concatenate([first, second])
    return float(
        np.abs(
            first.searchsorted(every, "right") / len(first)
            - second.searchsorted(every, "right") / len(second)
        ).max()
    )


def _seldom_repeats(parts: Sequence[np.ndarray]) -> bool:
    """Whether some set has many values, of which most stand alone."""
    return any(
        len(distinct) > MANY_VALUES and len(distinct) > MOSTLY * len(part)
        for part in parts
        for distinct in [np.unique(part)]
    )


def _as_identifier(column: Column, parts: list[np.ndarray]) -> Column | None:
    """Whole numbers that count up, or are named like a key. Their sizes mean nothing."""
    pooled = np.concatenate(parts)
    present = [part[~np.isnan(part)] for part in parts]
    if not np.isfinite(every := np.concatenate(present)).all() or (every % 1).any():
        return None
    is_key = _NAMED_AS_KEY.search(column.name)
    distinct = np.unique(every)
    unique = [len(part) > 0 and len(np.unique(part)) == len(part) for part in present]
    counts_up = any(
        alone and len(part) > MANY_VALUES and np.ptp(part) == len(part) - 1
        for alone, part in zip(unique, present, strict=True)
    )
    counts_up |= all(unique) and len(distinct) > MANY_VALUES and np.ptp(distinct) == len(distinct) - 1
    if (
        counts_up
        or (is_key and (any(unique) or _seldom_repeats(present)))
        or (_NAMED_AS_COUNTER.search(column.name) and all(unique))
    ):
        return _identifier(
            column.name,
            np.unique(pooled, return_inverse=True)[1],
            np.isnan(pooled),
            [len(part) for part in parts],
        )
    if not is_key:
        return None
    values, codes = np.unique(pooled, return_inverse=True)
    return Column(
        column.name, "categories", codes, [BLANK if np.isnan(value) else f"{value:.0f}" for value in values]
    )


def _identifier(name: str, codes: np.ndarray, blank: np.ndarray, counts: list[int]) -> Column:
    # Two snapshots of the same things share their keys, which is no repeat.
    parts = np.split(np.where(blank, -1, codes), np.cumsum(counts)[:-1])
    repeats = any(len(np.unique(part[part >= 0])) < np.count_nonzero(part >= 0) for part in parts)
    states = np.where(blank, 0, 1 + (repeats & (np.bincount(codes)[codes] > 1)))
    note = "it is an identifier, so only its blanks and repeats are compared"
    return Column(name, "identifier", states, [BLANK, PRESENT, REPEATED], note=note, partial=True)


def _lists(name: str, parts: list[_Part]) -> Column | None:
    texts = [part.cells.texts for part in parts if part.cells]
    if not any(
        cells.listed_numbers(text) is not None for each in texts for text in each[: cells.PROBED_CELLS]
    ):
        return None
    lists = [[cells.listed_numbers(text) for text in each] for each in texts]
    labels = [
        [
            PRESENT if values is not None else BLANK if text.lower() in cells.BLANK_AMONG_NUMBERS else text
            for text, values in zip(*pair, strict=True)
        ]
        for pair in zip(texts, lists, strict=True)
    ]
    codes, names = _coded(labels, [part.cell_of_row for part in parts])
    if np.mean(np.isin(codes, [names.index(label) for label in (PRESENT, BLANK) if label in names])) < MOSTLY:
        return None
    longest = max(len(values) for each in lists for values in each if values is not None)
    width = min(longest, MOST_LIST_ENTRIES)
    vectors = []
    means = []
    for each, part in zip(lists, parts, strict=True):
        table = np.zeros((len(each), width + 2))
        mean = np.full(len(each), np.nan)
        for row, values in enumerate(each):
            if values is not None and len(values := np.nan_to_num(values, posinf=0, neginf=0)):
                table[row, : min(width, len(values))], table[row, -2:], mean[row] = (
                    values[:width],
                    (len(values), values.std()),
                    values.mean(),
                )
        vectors.append(table[part.cell_of_row])
        means.append(mean[part.cell_of_row])
    note = (
        f"past {MOST_LIST_ENTRIES:,} entries, its lists are compared on their length, mean and spread alone"
        if longest > width
        else ""
    )
    return Column(
        name, "lists", codes, names, np.concatenate(means), np.concatenate(vectors), note, bool(note)
    )


def _words(name: str, parts: list[_Part], embed: Embed, forced: str | None) -> Column:
    texts = [part.cells.texts for part in parts if part.cells]
    every = set().union(*texts)
    blanks = {text for text in every if text.lower() in (cells.BLANKS if forced is None else {""})}
    label_of = dict.fromkeys(blanks, BLANK)
    if forced == "categories":  # so that 1 and 1.0 are one category
        label_of |= {text: text.partition(".")[0] for text in every if re.fullmatch(r"-?\d+\.0*", text)}
    elif all(text.lower() in cells.BOOLEANS for text in every - blanks):
        label_of |= {text: "yes" if cells.BOOLEANS[text.lower()] else "no" for text in every - blanks}
    codes, labels = _coded(
        [[label_of.get(text, text) for text in each] for each in texts], [part.cell_of_row for part in parts]
    )
    column = Column(name, "categories", codes, labels)
    if spelled := sorted(blanks - {""}):
        column.note = f"{_listed(spelled)} counts as blank, unless the column is read as categories"
    if labels == [BLANK]:
        column.note = "it is empty in every set"
    if forced == "categories" or (forced is None and len(labels) <= MANY_VALUES):
        return column

    counts = [len(part.cell_of_row) for part in parts]  # type: ignore[arg-type]
    blank = codes == (labels.index(BLANK) if BLANK in labels else -1)
    seldom = _seldom_repeats(
        [part[part >= 0] for part in np.split(np.where(blank, -1, codes), np.cumsum(counts)[:-1])]
    )
    probe = labels[:: max(1, len(labels) // cells.PROBED_CELLS)]
    wordy = np.mean([" " in label or label.isalpha() or not label.isascii() for label in probe]) > 0.5
    if forced == "text" or (
        wordy
        and not _NAMED_AS_KEY.search(name)
        and (seldom or np.mean([label.count(" ") for label in probe]) > 3)
    ):
        column.kind = "text"
        column.vectors = embed(["" if label == BLANK else label for label in labels])
        return column
    return _identifier(name, codes, blank, counts) if seldom else column
