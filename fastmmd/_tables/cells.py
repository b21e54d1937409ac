"""One set's distinct cells of a column, as numbers, dates and times. pandas parses them all at once."""

import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# A value's form. That of a number with a unit is the unit, and no unit holds a NUL.
BLANK, TEXT, LIST, DATE, TIME, NUMBER = "\0blank", "\0text", "\0list", "\0date", "\0time", ""
MOST_UNITS = 20  # More are the letters of codes, such as "12A" and "7F".

# These patterns mean the same to Python and to Arrow.
_LETTER = "[A-Za-z°À-ɏͰ-ӿ一-鿿]"
_CURRENCY = "[" + "".join(c for c in map(chr, range(0x20D0)) if unicodedata.category(c) == "Sc") + "]"
_EXPONENT = "(?:[eE][-+]?[0-9]+)?"
_PLAIN = rf"(?:[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+){_EXPONENT}|[-+]?(?i:inf|infinity))"
_WITH_COMMA = "[^0-9]{0,5}[0-9.,' ]*,[0-9.,]+[^0-9]{0,5}"
# Letters before a number are a unit only if a space follows, as "A12" is a code.
_WITH_UNIT = (
    rf"^(?P<sign>[-+(]?)(?P<before>{_LETTER}{{0,3}}{_CURRENCY} ?|{_LETTER}{{2,3}}\.? )?(?P<inner>[-+]?)"
    rf"(?P<digits>[0-9.,](?:[0-9.,' ]*[0-9])?{_EXPONENT}) ?"
    rf"(?P<after>%|{_LETTER}{{0,3}}{_CURRENCY}|{_LETTER}{{1,3}}\.?)?(?P<end>[-)]?)$"
)
_DIGITS = {
    mark: rf"(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group}' ][0-9]{{3}})+)"
    rf"(?:[{mark}][0-9]*)?|[{mark}][0-9]+){_EXPONENT}"
    for mark, group in (".,", ",.")
}
_MAGNITUDES = {"k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9, "bn": 1e9}
_NUMERIC_DATE = r"^(\d\d?)[./-](\d\d?)[./-]((?:\d{4}|\d\d)(?:[ ,T].*)?)$"
_MONTHS = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_OTHER_DATE = (
    rf"(?:\d{{4}}[./-]\d\d?[./-]\d\d?(?:[ T].*)?|\d{{4}}-\d\d|\d\d{_MONTHS}\d\d.{{0,18}}"
    rf"|.{{0,16}}\b{_MONTHS}[a-z]{{0,6}}\b.{{0,7}}\d\d.{{0,24}})"
)
_TIME = r"^(?:(\d+) days?,? )?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?([AaPp][Mm])?$"


class Conventions(NamedTuple):
    """What settles cells that could be read two ways."""

    decimal: str | None = None  # "." or ","
    dates: str | None = None  # "dmy" or "mdy"
    strict: bool = False  # Stop at a doubt that nothing settles, where a flag could.
    coarsest: bool = True  # Round every set to the shortest float that any has been.


class Cells:
    """`numbers` has NaN for the `texts` that are nothing else so far. Dates and times are in seconds."""

    def __init__(self, source: str, series: Any, texts: Any, cell_of_row: np.ndarray) -> None:
        self.source, self.series, self.texts, self.cell_of_row = source, series, texts, cell_of_row
        count = cell_of_row.max() + 1
        self.numbers, self.forms = np.full(count, np.nan), np.array([TEXT], object).repeat(count)
        self.open: Any = None  # the cells that may yet prove to be numbers, dates or times
        self.separator = series.attrs.get("separator", ",")

    @staticmethod
    def typed(source: str, series: Any, numbers: np.ndarray, form: str) -> "Cells":
        import pandas as pd

        if (np.abs(numbers) >= 2**53).any():  # Floats would make neighbouring keys equal.
            cell_of_row, distinct = np.arange(len(numbers)), numbers.copy()
        else:
            cell_of_row, distinct = pd.factorize(numbers, use_na_sentinel=False)
        cells = Cells(source, series, None, cell_of_row)
        cells.numbers, cells.forms[:] = distinct, form
        return cells

    def unread(self, pattern: str) -> Any:
        """The cells of that pattern, by their places."""
        texts = self.open
        return texts[texts.str.fullmatch(pattern)] if len(texts) else texts

    def read(self, texts: Any, numbers: Any, forms: Any) -> None:
        if len(texts):
            self.numbers[texts.index], self.forms[texts.index] = numbers, forms
            self.open = self.open[np.isnan(self.numbers[self.open.index])]

    def refuse(self, doubtful: Any, alike: Any, doubt: str) -> None:
        """Only where most rows are `alike`, as a few such cells among words may be anything."""
        filled = self.cell_of_row[(self.texts != "").to_numpy(bool)[self.cell_of_row]]
        if len(doubtful) and np.isin(filled, alike).mean() > 0.5:
            row = self.series.index[np.argmax(self.cell_of_row == doubtful.index[0])]
            where = f"{self.source}, row {row}: {doubtful.iloc[0]!r} in {self.series.name!r}"
            raise ValueError(f"{where} may have {doubt}")


def plain_numbers(source: str, series: Any, conventions: Conventions) -> Cells | None:
    """The quick way, for Arrow's text in which every cell is a number as programs write it."""
    if getattr(series.dtype, "storage", "") != "pyarrow" or _may_have_commas(series, conventions):
        return None
    import pyarrow as pa
    from pyarrow import compute

    try:
        for texts in (pa.array(series.array[:20]), pa.array(series.array)):
            numbers = compute.if_else(compute.equal(texts, ""), None, texts).cast(pa.float64())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
    return Cells.typed(source, series, numbers.to_numpy(zero_copy_only=False), NUMBER)


def _may_have_commas(series: Any, conventions: Conventions) -> bool:
    return series.attrs.get("separator") == ";" or conventions.decimal == ","


def parse(every: Sequence[Cells], conventions: Conventions) -> None:
    """A set may leave a convention open that another shows."""
    sets = [cells for cells in every if cells.texts is not None]
    for cells in sets:
        cells.open = cells.texts[
            cells.texts.str.contains(f"^.{{0,8}}[0-9]|^.?(?i:inf)|{_MONTHS}.{{0,14}}[0-9]")
        ]
        plain = cells.unread(_PLAIN)
        if _may_have_commas(cells.series, conventions) or len(cells.unread(_WITH_COMMA)):
            plain = plain[~plain.str.contains(".", regex=False)]
        cells.read(plain, plain.astype(float), NUMBER)
    # Only numbers with a decimal point have been read with fractions so far.
    marks = {cells: "." if (np.modf(cells.numbers)[0] > 0).any() else None for cells in every}
    sets = [cells for cells in sets if len(cells.open)]
    pieces = [_pieces_of_numbers(cells.unread(".{1,40}")) for cells in sets]
    marks |= {
        cells: evident_mark(each["digits"]) or marks[cells] for cells, each in zip(sets, pieces, strict=True)
    }
    dates = [cells.unread(_NUMERIC_DATE) for cells in sets]
    orders = list(map(_evident_order, dates))
    for cells, own_pieces, own_dates, order in zip(sets, pieces, dates, orders, strict=True):
        alike = [mark for other, mark in marks.items() if other.separator == cells.separator]
        mark = (
            marks[cells]
            or conventions.decimal
            or next(filter(None, alike), cells.series.attrs.get("decimal"))
        )
        _read_numbers(cells, own_pieces, mark, conventions.strict)
        order = conventions.dates or order or next(filter(None, orders), None)
        _read_dates(cells, own_dates, order, conventions.strict)
        _read_times(cells)


def _pieces_of_numbers(texts: Any) -> Any:
    for pattern, plain in (("−", "-"), ("’", "'"), ('^[=\']"?|"$', "")):
        texts = texts.str.replace(pattern, plain, regex=True)
    pieces = texts[texts.str.fullmatch(_WITH_UNIT)].str.extract(_WITH_UNIT).fillna("")
    return pieces[(pieces["sign"] == "(") == (pieces["end"] == ")")]


def evident_mark(digits: Any) -> str | None:
    """The decimal mark with which more of these cells are numbers, if there is one."""
    points, commas = (digits.str.fullmatch(_DIGITS[mark]).sum() for mark in ".,")
    return None if points == commas else "." if points > commas else ","


def _read_numbers(cells: Cells, pieces: Any, mark: str | None, strict: bool) -> None:
    pieces = pieces[pieces["digits"].str.fullmatch(_DIGITS[mark or "."])]
    if pieces.empty:
        return
    if mark is None and strict:  # Every mark stands before exactly three digits.
        marked = pieces.index[pieces["digits"].str.contains("[.,]" if cells.separator == ";" else ",")]
        doubt = "a decimal mark or a thousands mark; give --decimal point or --decimal comma"
        cells.refuse(cells.texts[marked], [*pieces.index, *np.flatnonzero(~np.isnan(cells.numbers))], doubt)
    digits = pieces["digits"].str.replace("[.' ]" if mark == "," else "[,' ]", "", regex=True)
    numbers = digits.str.replace(",", ".").astype(float).to_numpy()
    negative = pieces["sign"].isin(["-", "("]) | (pieces["inner"] == "-") | (pieces["end"] == "-")
    after = pieces["after"]
    if after.isin(["", *_MAGNITUDES]).all():
        numbers, after = numbers * after.map(_MAGNITUDES).astype(float).fillna(1).to_numpy(), after.str[:0]
    if (units := pieces["before"].str.strip() + after).nunique() <= MOST_UNITS:
        cells.read(pieces, np.where(negative, -numbers, numbers) / np.where(after == "%", 100, 1), units)


def _evident_order(dates: Any) -> str | None:
    over_twelve = r"(?:1[3-9]|[2-9]\d)[./-].*"
    day_first, month_first = (dates.str.fullmatch(start + over_twelve).any() for start in ("", r"\d\d?[./-]"))
    return None if day_first == month_first else "dmy" if day_first else "mdy"


def _read_dates(cells: Cells, numeric: Any, order: str | None, strict: bool) -> None:
    import pandas as pd

    month_first, day_first = (
        numeric.str.replace(_NUMERIC_DATE, written, regex=True) for written in (r"\1/\2/\3", r"\2/\1/\3")
    )
    if order is None and strict:
        doubt = "the day or the month first; give --dates dmy or --dates mdy"
        cells.refuse(numeric[month_first != day_first], numeric.index, doubt)
    texts = pd.concat([day_first if order == "dmy" else month_first, cells.unread(_OTHER_DATE)])
    # ISO, SAS, the first cell's own format, and then each cell by itself, which is slow.
    for spelling in ("ISO8601", "%d%b%Y:%H:%M:%S", None, "mixed"):
        if len(texts) and (spelling := spelling or pd.tseries.api.guess_datetime_format(texts.iloc[0])):
            found = seconds(pd.to_datetime(texts, format=spelling, errors="coerce", utc=True))
            cells.read(texts[found == found], found[found == found], DATE)
            texts = texts[found != found]


def seconds(moments: Any) -> np.ndarray:
    """Since 1970, of a pandas series of time stamps in UTC."""
    stamps = moments.dt.tz_localize(None).to_numpy("datetime64[us]")
    return np.where(np.isnat(stamps), np.nan, stamps.astype(np.int64) / 1e6)


def _read_times(cells: Cells) -> None:
    """Times of day, and durations."""
    if len(texts := cells.unread(_TIME)):
        pieces = texts.str.extract(_TIME)
        days, hours, minutes, rest = pieces[[0, 1, 2, 3]].fillna("0").to_numpy(float).T
        half = pieces[4].fillna("").str.lower()
        hours = np.where(half == "", hours, hours % 12 + 12 * (half == "pm").to_numpy(bool))
        cells.read(texts, ((24 * days + hours) * 60 + minutes) * 60 + rest, TIME)
