"""A column's distinct values in all sets. Equal values are one, however each set spells them."""

import contextlib
import functools
import re
import unicodedata
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from . import cells, names
from .cells import BLANK, DATE, LIST, NUMBER, TEXT, TIME, Cells, Conventions
from .vectors import Vectors

BLANKS = ["", "na", "n/a", "n.a.", "#n/a", "nan", "null", "<na>", "nat", "\\n", "-", "--", "–", "—", "?", "."]
BOOLEANS = {"true": "yes", "yes": "yes", "y": "yes", "false": "no", "no": "no", "n": "no"}
COMMON_ROWS, MANY_VALUES = 5, 20
YEAR = 365.25 * 86400


@dataclass
class Column:
    """Value 0 is the blank. The others are sorted, so that no code depends on a row's set or place."""

    name: str
    codes: np.ndarray  # of each row's value, one set after another
    counts: list[int]  # of each set's rows
    numbers: np.ndarray  # for each value, or NaN; of a list, its mean
    texts: np.ndarray  # for each value, unless it is a number
    forms: np.ndarray  # for each value, its place in `form_names`
    form_names: list[str]
    unit: str = ""  # of the plain numbers, if every set writes it
    blanks: tuple[str, ...] = ()  # the words that were read as blank
    role: str = ""  # "clock" or "identifier", if its values are expected to be new
    vectors: Vectors | None = None  # of its rare texts and its lists

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.numbers))

    def of_sets(self, rows: np.ndarray) -> list[np.ndarray]:
        return [rows[start:stop] for start, stop in pairwise(accumulate(self.counts, initial=0))]

    def has_form(self, name: str) -> np.ndarray:
        return self.forms == (self.form_names.index(name) if name in self.form_names else -1)

    def give_form(self, values: np.ndarray, name: str) -> None:
        self.forms[values], self.form_names = len(self.form_names), [*self.form_names, name]
        self.forget_order()

    def forget_order(self) -> None:
        for name in ("ordered_forms", "ranks"):
            vars(self).pop(name, None)

    def filled_sets(self) -> list[np.ndarray]:
        return [codes[codes > 0] for codes in self.of_sets(self.codes)]

    @functools.cached_property
    def ordered_forms(self) -> list[np.ndarray]:
        """The values of each form that has an order, from the least up."""
        ordered = np.flatnonzero(~np.isnan(self.numbers))
        ordered = ordered[np.argsort(self.numbers[ordered], kind="stable")]
        return [
            ordered[self.forms[ordered] == form] for form in np.flatnonzero(np.bincount(self.forms[ordered]))
        ]

    @functools.cached_property
    def ranks(self) -> np.ndarray:
        """In (0, 1), of each value among the rows of its form; NaN if it has no order."""
        ranks = np.full(len(self.numbers), np.nan)
        for values in self.ordered_forms:
            sizes = self.sizes[values]
            ranks[values] = (sizes.cumsum() - sizes / 2) / sizes.sum()
        return ranks


def read_column(series: dict[str, Any], conventions: Conventions, as_written: bool = False) -> Column:
    """`series` has each set's pandas series by the set's name. `as_written`, its cells are all labels."""
    import pandas as pd

    name = str(next(iter(series.values())).name)
    as_written |= all(
        each.dtype.name == "category" and each.cat.categories.dtype.kind in "iuf" for each in series.values()
    )
    sets = [
        (not as_written and cells.plain_numbers(source, each, conventions))
        or _cells_of(source, each, as_written)
        for source, each in series.items()
    ]
    written = [each for each in sets if each.texts is not None]
    if not as_written:
        cells.parse(sets, conventions)
        _read_bare_times(name, sets)
    unit = _merge_units(sets)
    numbers, forms = (np.concatenate([getattr(each, part) for each in sets]) for part in ("numbers", "forms"))
    is_number, starts = ~np.isnan(numbers), np.cumsum([0, *(len(each.numbers) for each in sets)])

    form_of_cell, form_names = pd.factorize(forms[is_number], sort=True)
    snapped, keys = _without_rounding_noise(numbers[is_number], sets * conventions.coarsest)
    # Past 2⁵³ a float would make neighbouring keys equal, so their last digits keep them apart.
    if (tails := np.concatenate(list(map(_last_digits, sets)))[is_number]).any() or form_of_cell.any():
        keys = np.unique((form_of_cell * len(numbers) + keys) * 10_000 + tails, return_inverse=True)[1]
    value_of_cell, firsts = np.zeros(len(numbers), np.int32), np.zeros(keys.max(initial=-1) + 1, int)
    value_of_cell[is_number], firsts[keys] = keys + 1, np.arange(len(keys))

    labels: Any = np.empty(0, object)
    blanks: tuple[str, ...] = ()
    if written:
        unread = [each.texts[np.isnan(each.numbers)] for each in written]
        places = [
            start + np.flatnonzero(np.isnan(each.numbers))
            for start, each in zip(starts, sets, strict=False)
            if each.texts is not None
        ]
        texts, blanks = _spelled_alike(
            pd.concat(unread, ignore_index=True), as_written, bool(is_number.any())
        )
        index, labels = pd.factorize(texts, sort=True)
        value_of_cell[np.concatenate(places)] = np.where(index < 0, 0, index + 1 + len(firsts))
    column = Column(
        name,
        np.concatenate(
            [value_of_cell[start + each.cell_of_row] for start, each in zip(starts, sets, strict=False)]
        ),
        [len(each.cell_of_row) for each in sets],
        np.concatenate([[np.nan], snapped[firsts], np.full(len(labels), np.nan)]),
        np.concatenate([np.array([""], object).repeat(1 + len(firsts)), np.asarray(labels, object)]),
        np.concatenate([[0], 2 + form_of_cell[firsts], np.ones(len(labels), int)]),
        [BLANK, TEXT, *form_names],
        unit,
        blanks,
    )
    if len(labels) and not as_written:
        _read_lists(column, 1 + len(firsts) + np.flatnonzero(labels.str.fullmatch(r"(?s:[\[({].*[\])}])")))
    return column


def _cells_of(source: str, series: Any, as_written: bool) -> Cells:
    import pandas as pd

    if isinstance(series.dtype, pd.PeriodDtype):
        series = series.dt.to_timestamp()
    kind = series.dtype.kind
    if kind in "iufMm" and not as_written:
        if kind == "M":
            numbers = cells.seconds(pd.to_datetime(series, utc=True).astype("datetime64[us, UTC]"))
        else:
            typed = pd.to_timedelta(series).dt.total_seconds() if kind == "m" else series
            numbers = typed.to_numpy(float, na_value=np.nan)
        return Cells.typed(source, series, numbers, {"M": DATE, "m": TIME}.get(kind, NUMBER))
    # Lists cannot be hashed, and True would be taken for 1.
    mixed = kind == "O" and pd.api.types.infer_dtype(series) not in ("string", "categorical")
    hashable = np.array(list(map(_as_text, series)), object) if mixed else series
    index, distinct = pd.factorize(hashable, use_na_sentinel=False)
    if not isinstance(series.dtype, pd.StringDtype):
        distinct = list(map(_as_text, distinct))
    texts = pd.Series(distinct, dtype="string").fillna("").str.strip()
    if (accented := ~texts.str.fullmatch("[\t-~]*")).any():
        texts[accented] = texts[accented].map(functools.partial(unicodedata.normalize, "NFKC")).str.strip()
    return Cells(source, series, texts, index)


def _as_text(cell: Any) -> str:
    import pandas as pd

    if isinstance(cell, list | tuple | np.ndarray):
        return str(np.asarray(cell, dtype=object).tolist())
    return "" if pd.isna(cell) is True else str(cell).encode(errors="replace").decode()


def _spelled_alike(texts: Any, as_written: bool, among_numbers: bool) -> tuple[Any, tuple[str, ...]]:
    """With the blanks missing, and the words that stood for them."""
    if as_written:  # 1 and 1.0 are one category.
        return texts.str.replace(r"^(-?\d+)\.0*$", r"\1", regex=True).mask(texts == ""), ()
    lower = texts.str.lower()
    blank = lower.isin(BLANKS + ["none"] * among_numbers)
    spelled = () if among_numbers else tuple(sorted(set(texts[blank]) - {""}))
    if (blank | lower.isin(list(BOOLEANS))).all():
        texts = lower.map(BOOLEANS).astype("string")
    return texts.mask(blank), spelled


def _last_digits(each: Cells) -> np.ndarray:
    tails = np.zeros(len(each.numbers), np.int64)
    if (long := np.abs(each.numbers) >= 2**53).any():
        texts = (each.series if each.texts is None else each.texts)[long].astype("string")
        tails[long] = texts.str[-4:].where(texts.str.fullmatch(r"-?\d+"), "0").astype(int)
    return tails


def _merge_units(sets: list[Cells]) -> str:
    """A set's only unit means what the first set's plain numbers do. Gives the unit that all sets write."""
    units = [set(each.forms[~np.isnan(each.numbers)]) - {NUMBER, DATE, TIME} for each in sets]
    for each, own in zip(sets, units, strict=True):
        if len(implied := units[0] or own) == 1:
            each.forms[each.forms == min(implied)] = NUMBER
    return min(units[0]) if len(units[0]) == 1 and all(own == units[0] for own in units) else ""


def _without_rounding_noise(pooled: np.ndarray, sets: list[Cells]) -> tuple[np.ndarray, np.ndarray]:
    """Makes equal again what a shorter float, or arithmetic, moved in one set. Also gives each one's rank."""
    with np.errstate(all="ignore"):
        for short, shorter_bits in ((np.float32, 12), (np.float16, 6)):
            for each in sets:
                probe, dtype = each.numbers[np.isfinite(each.numbers)][:64], each.series.dtype
                # Numbers that need most of a short float's bits, and no more, have been one.
                fine = ((np.frexp(probe)[0] * 2**shorter_bits % 1 != 0) & (probe % 1 != 0)).any()
                fits = (
                    fine
                    and (probe.astype(short) == probe).all()
                    and np.array_equal(each.numbers.astype(short), each.numbers, equal_nan=True)
                )
                if fits or (dtype.kind == "f" and dtype.itemsize == short().itemsize):
                    pooled = np.where(
                        np.isinf(rounded := pooled.astype(short).astype(float)), pooled, rounded
                    )
        distinct, index = np.unique(pooled, return_inverse=True)
        sizes = np.abs(distinct)
        typical = np.median(sizes[np.isfinite(sizes)]) if np.isfinite(sizes).any() else 0
        noise = np.maximum(1e-10 * sizes, 1e-13 * typical).clip(max=1e-7)
        starts = np.concatenate([[True], ~(np.diff(distinct) < noise[1:])])
    ranks = (np.cumsum(starts) - 1)[index]
    return distinct[starts[: len(distinct)]][ranks], ranks


def is_monotone(rows: np.ndarray) -> bool:
    """Up or down, blanks aside. Another collation may order a few neighbours otherwise."""
    steps = np.sign(np.diff(rows[np.isfinite(rows)]))
    return bool(abs(steps.sum()) >= 0.95 * np.abs(steps).sum())


def _read_bare_times(name: str, sets: list[Cells]) -> None:
    """Numbers are dates if spelt as 20240301, or if they count from an epoch and something says so."""
    import pandas as pd

    plain = [(each, each.forms == NUMBER) for each in sets]
    middles = [
        np.median(part) for each, mask in plain if len(part := each.numbers[mask & np.isfinite(each.numbers)])
    ]
    if not middles or max(middles) < 10_000 or names.is_amount(name):
        return
    beside_dates = any(np.mean(each.forms[each.cell_of_row] == DATE) > 0.5 for each in sets)
    rising = max(middles) < 1.3 * min(middles) and all(
        is_monotone(each.numbers[each.cell_of_row]) for each in sets
    )

    def calendar(numbers: np.ndarray) -> np.ndarray:
        digits = pd.Series(np.where(numbers < 1e8, numbers * 1e6, numbers)).map("{:.0f}".format)
        return cells.seconds(pd.to_datetime(digits, format="%Y%m%d%H%M%S", errors="coerce", utc=True))

    readings: list[tuple[float, float, Any]] = [(1.9e7, 2.1e7, calendar), (1.9e13, 2.1e13, calendar)]
    if beside_dates or names.is_time(name) or rising:
        readings += [
            (3e8 * tick, 4e9 * tick, lambda numbers, tick=tick: numbers / tick) for tick in (1, 1e3, 1e6, 1e9)
        ]
    if beside_dates or names.is_date(name):  # Excel's serial numbers
        readings.append((1e4, 8e4, lambda days: np.round((days - 25569) * 86400)))
    for low, high, convert in readings:
        if any(low <= middle <= high for middle in middles):
            with np.errstate(all="ignore"):
                found = [convert(each.numbers[mask]) for each, mask in plain]
            valid = [np.abs(times) < 8100 * YEAR for times in found]
            if any(len(each) and each.mean() > 0.9 for each in valid):
                for (each, mask), times, kept in zip(plain, found, valid, strict=True):
                    places = np.flatnonzero(mask)[kept]
                    each.numbers[places], each.forms[places] = times[kept], DATE
            return


def listed_numbers(text: str) -> np.ndarray:
    """Of a cell such as "[1.5, 2]", or NumPy's "[1.5 2. ]"."""
    entries = np.array(re.sub(r"np\.\w+|[,;()]", " ", text[1:-1]).split(), dtype=float)
    return np.nan_to_num(entries, posinf=0, neginf=0)


def _read_lists(column: Column, bracketed: np.ndarray) -> None:
    for value in bracketed:
        with contextlib.suppress(ValueError):
            if len(entries := listed_numbers(column.texts[value])):
                column.numbers[value] = entries.mean()
    if len(lists := bracketed[~np.isnan(column.numbers[bracketed])]):
        column.give_form(lists, LIST)
