"""Cells' text as numbers, dates and times. Each function takes a column's distinct cells in each set."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

BLANKS = {"", "na", "n/a", "n.a.", "#n/a", "nan", "null", "<na>", "nat", "\\n", "-", "--", "–", "—", "?", "."}
BLANK_AMONG_NUMBERS = BLANKS | {"none"}
BOOLEANS = {"true": True, "yes": True, "y": True, "false": False, "no": False, "n": False}
PROBED_CELLS = 200

_CURRENCIES = "".join(chr(code) for code in range(0x20D0) if unicodedata.category(chr(code)) == "Sc")
_SIGN = rf"[^\W\d_]{{0,3}}[{_CURRENCIES}]"
# Letters before a number are a unit only if a space follows, as "A12" is a code.
_WITH_UNIT = re.compile(
    rf"(?P<sign>[-+(]?)(?P<before>{_SIGN} ?|[^\W\d_]{{2,3}}\.? )?(?P<inner>[-+]?)"
    rf"(?P<digits>[\d.,][\d.,' ]*?(?:[eE][-+]?\d+)?) ?(?P<after>%|{_SIGN}|[^\W\d_]{{1,3}}\.?)?(?P<end>[-)]?)"
)
_DIGITS = {
    mark: re.compile(
        rf"(?:(?:0|[1-9]\d*|[1-9]\d{{0,2}}(?:[{group}' "
        rf"]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    )
    for mark, group in (".,", ",.")
}
_PLAIN = str.maketrans({"\u00a0": " ", "\u202f": " ", "\u2009": " ", "−": "-", "’": "'"})
_NUMERIC_DATE = re.compile(r"(\d{1,2})[./-](\d{1,2})[./-]((?:\d{4}|\d{2})(?:[ ,T].*)?)")
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_OTHER_DATE = re.compile(
    rf"\d{{4}}[./-]\d\d?[./-]\d\d?([ "
    rf"T].*)?|\d{{4}}-\d\d|.{{0,16}}\b({_MONTHS})[a-z]{{0,6}}\b.{{0,7}}\d\d.{{0,24}}",
    re.IGNORECASE,
)
_TIME = re.compile(r"(?:(\d+) days?,? )?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?([AaPp][Mm])?")


class Conventions(NamedTuple):
    """What settles cells that could be read two ways."""

    decimal: str | None = None  # "." or ","
    dates: str | None = None  # "dmy" or "mdy"
    strict: bool = False  # Stop at a doubt that nothing settles, where a flag could.


class Cells(NamedTuple):
    """One set's distinct cells of a column."""

    texts: list[str]
    counts: np.ndarray
    first_rows: np.ndarray  # where each first stands, for messages
    source: str
    separator: str = ","  # of its file
    file_mark: str | None = None  # the decimal mark that the file's other columns show


class Parsed(NamedTuple):
    values: np.ndarray  # NaN for a cell that is not of the kind
    units: list[str] | None = None


def is_plausible(kind: str, parts: Sequence[Cells]) -> bool:
    """From a few cells, so that columns of text are not parsed three times over."""
    test: Any = {"numbers": _split_number, "dates": _looks_like_date, "times": _TIME.fullmatch}[kind]
    for part in parts:
        probed = [text for text in part.texts[:PROBED_CELLS] if text.lower() not in BLANK_AMONG_NUMBERS]
        if any(map(test, probed)):
            return True
    return False


def plain_numbers(texts: list[str]) -> np.ndarray | None:
    """The quick way, for cells as programs write them. None if any is not."""
    joined = "\n".join(["", *texts, ""])
    if re.search(r"[^-+.\deE\n]|\n0\d", joined):
        return None
    try:
        return np.array([text or "nan" for text in texts], dtype=float)
    except ValueError:
        return None


def _split_number(text: str) -> tuple[float, str, str] | None:
    """The factor that its signs give, its digits with their marks, and its unit."""
    text = re.sub(r'^[=\']"?|"$', "", text.translate(_PLAIN))  # as spreadsheets protect a cell
    if text.lower().lstrip("+-") in ("inf", "infinity"):
        return float(text), "1", ""
    match = _WITH_UNIT.fullmatch(text)
    if not match or (match["sign"] == "(") != (match["end"] == ")") or not re.search(r"\d", match["digits"]):
        return None
    negative = match["sign"] in ("-", "(") or "-" in (match["inner"], match["end"])
    digits = match["digits"].strip()
    after = match["after"] or ""
    unit = (match["before"] or "").strip() + after.replace("%", "")
    return -1.0 if negative else 1.0, digits + ("%" if after == "%" else ""), unit


def evident_mark(texts: Sequence[str]) -> str | None:
    """The decimal mark with which more of these cells are numbers, if there is one."""
    digits = [
        pieces[1].rstrip("%")
        for text in texts
        if ("," in text or "." in text) and (pieces := _split_number(text))
    ]
    fitting = {
        mark: sum(bool(pattern.fullmatch(each)) for each in digits) for mark, pattern in _DIGITS.items()
    }
    return None if fitting["."] == fitting[","] else max(fitting, key=fitting.__getitem__)


def numbers(name: str, parts: Sequence[Cells], conventions: Conventions) -> list[Parsed]:
    """Two files may have different decimal marks. A doubt is raised only once the column proves numeric."""
    parsed = []
    for part in parts:
        values = plain_numbers(part.texts) if part.separator != ";" and conventions.decimal != "," else None
        parsed.append(
            Parsed(values) if values is not None else _numbers_with_marks(name, part, parts, conventions)
        )
    return parsed


def _numbers_with_marks(name: str, part: Cells, every: Sequence[Cells], conventions: Conventions) -> Parsed:
    pieces = [_split_number(text) for text in part.texts]
    mark = (
        evident_mark(part.texts)
        or conventions.decimal
        or _borrowed_mark(name, part, pieces, every, conventions)
    )
    removed = str.maketrans({**dict.fromkeys(",.' %"), mark: "."})
    values = np.full(len(pieces), np.nan)
    units = [""] * len(pieces)
    for index, piece in enumerate(pieces):
        if piece and _DIGITS[mark].fullmatch(piece[1].rstrip("%")):
            percent = piece[1].endswith("%")
            values[index] = piece[0] * float(piece[1].translate(removed)) / (100 if percent else 1)
            units[index] = piece[2]
    return Parsed(values, units)


def _borrowed_mark(
    name: str, part: Cells, pieces: list, every: Sequence[Cells], conventions: Conventions
) -> str:
    """For cells in which every mark stands before exactly three digits."""
    doubtful = "[.,]" if part.separator == ";" else ","
    marked = [
        i
        for i, piece in enumerate(pieces)
        if piece and re.search(doubtful, piece[1]) and _DIGITS["."].fullmatch(piece[1].rstrip("%"))
    ]
    if not marked:
        return "."
    # The other set speaks for this one if it is written alike. So do a file's other columns, unless they
    # could be lists.
    for other in every:
        if other is not part and other.separator == part.separator and (mark := evident_mark(other.texts)):
            return mark
    if part.separator == ";" and part.file_mark:
        return part.file_mark
    mostly_numbers = (
        2 * sum(count for count, piece in zip(part.counts, pieces, strict=True) if piece) > part.counts.sum()
    )
    if conventions.strict and mostly_numbers:
        raise ValueError(
            f"{part.source}, row {part.first_rows[marked[0]]}: {part.texts[marked[0]]!r} in {name!r} may "
            "have a decimal mark or a thousands mark; give --decimal point or --decimal comma"
        )
    return "."


def _looks_like_date(text: str) -> bool:
    return bool(_NUMERIC_DATE.fullmatch(text) or _OTHER_DATE.fullmatch(text))


def _evident_order(part: Cells) -> str | None:
    matches = [match for text in part.texts if (match := _NUMERIC_DATE.fullmatch(text))]
    day_first, month_first = (any(int(match[place]) > 12 for match in matches) for place in (1, 2))
    return None if day_first == month_first else "dmy" if day_first else "mdy"


def dates(name: str, parts: Sequence[Cells], conventions: Conventions) -> list[Parsed]:
    """In seconds since 1970."""
    import pandas as pd

    orders = [_evident_order(part) for part in parts]
    parsed = []
    for part, evident in zip(parts, orders, strict=True):
        order = conventions.dates or evident or next(filter(None, orders), None)
        texts = []
        for index, text in enumerate(part.texts):
            if match := _NUMERIC_DATE.fullmatch(text):
                if order is None and conventions.strict and match[1] != match[2]:
                    raise ValueError(
                        f"{part.source}, row {part.first_rows[index]}: {text!r} in {name!r} may have the "
                        "day or the month first; give --dates dmy or --dates mdy"
                    )
                text = (
                    f"{match[2]}/{match[1]}/{match[3]}"
                    if order == "dmy"
                    else f"{match[1]}/{match[2]}/{match[3]}"
                )
            texts.append(text if _looks_like_date(text) else None)
        given = pd.Series(texts, dtype=object)
        values = seconds(pd.to_datetime(given, format="ISO8601", errors="coerce", utc=True))
        if (other := np.isnan(values) & given.notna().to_numpy()).any():
            values[other] = seconds(pd.to_datetime(given[other], format="mixed", errors="coerce", utc=True))
        parsed.append(Parsed(values))
    return parsed


def seconds(moments: object) -> np.ndarray:
    """Of a pandas series of time stamps in UTC."""
    stamps = moments.dt.tz_localize(None).to_numpy("datetime64[us]")  # type: ignore[attr-defined]
    return np.where(np.isnat(stamps), np.nan, stamps.astype(np.int64) / 1e6)


def times(name: str, parts: Sequence[Cells], conventions: Conventions) -> list[Parsed]:
    """Times of day and durations, in seconds."""

    def in_seconds(text: str) -> float:
        if not (match := _TIME.fullmatch(text)):
            return np.nan
        days, hours, minutes, rest = (float(match[place] or 0) for place in (1, 2, 3, 4))
        if match[5]:
            hours = hours % 12 + 12 * (match[5].lower() == "pm")
        return ((24 * days + hours) * 60 + minutes) * 60 + rest

    return [Parsed(np.array([in_seconds(text) for text in part.texts])) for part in parts]


def listed_numbers(text: str) -> np.ndarray | None:
    """A cell such as "[1.5, 2]", or NumPy's "[1.5 2. ]"."""
    if text[:1] + text[-1:] not in ("[]", "()", "{}"):
        return None
    try:
        return np.array(re.sub(r"np\.\w+|[,;()]", " ", text[1:-1]).split(), dtype=float)
    except ValueError:
        return None
