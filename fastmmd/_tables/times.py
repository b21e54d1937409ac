"""Dates and times, in text or as bare numbers."""

import contextlib
import datetime
import functools
import re
import time
from typing import Any

import numpy as np

from . import names
from .cells import Cells, Conventions, respelled, seconds
from .columns import DATE, NUMBER, TIME, is_monotone

YEAR = 365.25 * 86400
MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_NUMERIC_DATE = r"^(\d\d?)[./-](\d\d?)[./-]((?:\d{4}|\d\d)(?:[ ,T].*)?)$"
_OTHER_DATE = (
    r"(?:\d{4}(?:[./年년-] ?\d\d?[./月월-]|:\d\d:) ?\d\d?[日일.]?(?:[ T_].*)?|\d{8}T\d{4}.*"
    r"|(?:19|20)\d\d(?:[/-]\d\d|[ -]?Q[1-4]|-?W\d\d)|(?:\d\d?[/-]|Q[1-4][ /-]?)(?:19|20)\d\d"
    rf"|\d\d{MONTH}\d\d.{{0,18}}|.{{0,16}}\b{MONTH}[a-z]{{0,6}}\b.{{0,7}}\d\d.{{0,24}})"
)
_RESPELLINGS = (  # into what pandas reads
    (r"^(\d{4})[./:年년] ?(\d\d?)[./:月월] ?(\d\d?)[日일.]?", r"\1-\2-\3"),
    (rf"^(\d\d?)[/-]?({MONTH})[/-]?(\d{{4}}|\d\d)(?:[: ]|$)", r"\1 \2 \3 "),
    (r"^(.{8,11})[_ T](\d\d)[.-](\d\d)[.-](\d\d)", r"\1 \2:\3:\4"),
    (r"(:\d\d),(\d)", r"\1.\2"),
    (r"(?: [A-Z]{1,3}T| UTC|\[.*\]| )$", ""),
    *((rf"^(?:Q{q}[ /-]?(\d+)|(\d+)[ -]?Q{q})$", rf"\1\2-{3 * q - 2:02}-01") for q in range(1, 5)),
    (r"^(\d{4})-?W(\d\d)$", r"\1-W\2-1"),
)
_UNGUESSED = ("%G-W%V-%u", "%b-%y", "%m/%d/%y", "%m/%d/%y %H:%M", "%m/%d/%y %H:%M:%S", "%d %b %y")
_TIME = r"^(?:(\d+) days?,? )?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?([AaPp][Mm])?$"


def read_times(sets: list[Cells], conventions: Conventions) -> None:
    """A set may leave the order of day and month open that another shows."""
    numeric = {cells: cells.unread(_NUMERIC_DATE) for cells in sets if len(cells.open)}
    orders = list(map(_evident_order, numeric.values()))
    for (cells, dates), order in zip(numeric.items(), orders, strict=True):
        if len(dates):
            order = conventions.dates or order or next(filter(None, orders), None)
            written = functools.partial(dates.str.replace, _NUMERIC_DATE, regex=True)
            if order is None and conventions.strict:
                doubt = "the day or the month first; give --dates dmy or --dates mdy"
                cells.refuse(dates[written(r"\1") != written(r"\2")], dates.index, doubt)
            _read_dates(cells, written(r"\2/\1/\3" if order == "dmy" else r"\1/\2/\3"))
        _read_dates(cells, cells.unread(_OTHER_DATE))
        if len(texts := cells.unread(_TIME)):  # Times of day, and durations
            pieces = texts.str.extract(_TIME)
            days, hours, minutes, rest = pieces[[0, 1, 2, 3]].fillna("0").to_numpy(float).T
            half = pieces[4].fillna("").str.lower()
            hours = np.where(half == "", hours, hours % 12 + 12 * (half == "pm").to_numpy(bool))
            cells.read(texts, ((24 * days + hours) * 60 + minutes) * 60 + rest, TIME)


def _evident_order(dates: Any) -> str | None:
    over_twelve = r"(?:1[3-9]|[2-9]\d)[./-].*"
    day_first, month_first = (dates.str.fullmatch(start + over_twelve).any() for start in ("", r"\d\d?[./-]"))
    return None if day_first == month_first else "dmy" if day_first else "mdy"


def _read_dates(cells: Cells, texts: Any) -> None:
    import pandas as pd

    texts = respelled(texts, _RESPELLINGS)
    # Two formats in bulk, and then each cell by itself, which is slow.
    for spelling in (None, None, "mixed"):
        if len(texts) and (spelling := spelling or _format_of(texts.iloc[0])):
            found = seconds(pd.to_datetime(texts, format=spelling, errors="coerce", utc=True, cache=False))
            if names.is_birth(str(cells.series.name)):  # Where the year has two digits, it is a past one.
                found -= 100 * YEAR * ((found > time.time()) & ~texts.str.contains(r"\d{4}").to_numpy(bool))
            cells.read(texts[found == found], found[found == found], DATE)
            texts = texts[found != found]


def _format_of(text: str) -> str | None:
    import pandas as pd

    if re.match(r"\d{4}-\d|\d{8}T", text):
        return "ISO8601"
    for spelling in _UNGUESSED:
        with contextlib.suppress(ValueError):
            datetime.datetime.strptime(text, spelling)
            return spelling
    # pandas would take a month in capitals for plain text, and it warns of a day before a month's name.
    titled, months = re.subn(f"{MONTH}[A-Za-z]*", lambda month: month[0].title(), text)
    return pd.tseries.api.guess_datetime_format(titled, dayfirst=bool(months) and text[0].isdigit())


def read_bare_times(name: str, sets: list[Cells]) -> None:
    """Numbers are dates if spelt as 20240301, or if they count from an epoch and something says so."""
    if not any((cells.numbers >= 1e4).any() for cells in sets) or names.is_amount(name):
        return
    plain = {cells: np.flatnonzero((cells.forms == NUMBER) & np.isfinite(cells.numbers)) for cells in sets}
    plain = {cells: places for cells, places in plain.items() if len(places) and not cells.units}
    if not (middles := [np.median(cells.numbers[places]) for cells, places in plain.items()]):
        return
    beside_dates = any(np.mean(cells.forms[cells.cell_of_row] == DATE) > 0.5 for cells in sets)
    rising = max(middles) < 1.3 * min(middles) and all(
        is_monotone(cells.numbers[cells.cell_of_row]) for cells in sets
    )
    readings: list[tuple[float, float, Any]] = [
        (190_000 * 100**more, 210_000 * 100**more, functools.partial(_packed, 6 + 2 * more))
        for more in range(5)
    ]
    if beside_dates or names.is_time(name) or rising:
        readings += [(3e8 * tick, 4e9 * tick, lambda x, tick=tick: x / tick) for tick in (1, 1e3, 1e6, 1e9)]
    if beside_dates or names.is_date(name):  # Excel's serial numbers
        readings.append((1e4, 8e4, lambda days: np.round((days - 25569) * 86400)))
    for low, high, convert in readings:
        if any(low <= middle <= high for middle in middles):
            found = [convert(cells.numbers[places]) for cells, places in plain.items()]
            valid = [np.abs(times) < 8100 * YEAR for times in found]
            if any(each.mean() > 0.9 for each in valid):
                for (cells, places), times, kept in zip(plain.items(), found, valid, strict=True):
                    cells.numbers[places[kept]], cells.forms[places[kept]] = times[kept], DATE
                return


def _packed(digits: int, numbers: np.ndarray) -> np.ndarray:
    """From 202403 to 20240301100000; NaN for what is no date."""
    whole = numbers * 10 ** (14 - digits) + 1e6 * (digits == 6)
    month, day, hour, minute, second = (whole // 100**place % 100 for place in range(4, -1, -1))
    months = ((whole // 1e10 - 1970) * 12 + month - 1).astype(int).astype("datetime64[M]")
    days = months + (day - 1).astype(int).astype("timedelta64[D]")
    is_day = (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    fits = is_day & (hour < 24) & (minute < 60) & (second < 60) & (numbers % 1 == 0) & (whole >= 1e13)
    return np.where(fits, days.astype(float) * 86400 + (hour * 60 + minute) * 60 + second, np.nan)
