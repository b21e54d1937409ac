"""The text in a table's cells as numbers, dates and booleans. What could be read two ways is an error."""

from pathlib import Path
from typing import Any

from .._frames import column_key

MISSING = {
    "",
    "na",
    "n/a",
    "n.a.",
    "#n/a",
    "nan",
    "null",
    "none",
    "<na>",
    "nat",
    "-",
    "--",
    "–",
    "—",
    "?",
    ".",
}
BOOLEANS = {"true": 1.0, "yes": 1.0, "y": 1.0, "false": 0.0, "no": 0.0, "n": 0.0}
NUMERIC_DATE = r"^(\d{1,2})[./-](\d{1,2})[./-](?:\d{4}|\d{2})(?:[ ,T].*)?$"
MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
OTHER_DATE = rf"(?i)\d{{4}}[./-]\d\d?[./-]\d\d?([ T].*)?|.*\b({MONTHS})[a-z]*\b.*\d\d"
MOSTLY = 0.8  # A column with this share of numbers or dates is meant to hold nothing else.


def _number_pattern(mark: str) -> str:
    group = "[,' ]" if mark == "." else "[.' ]"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)"
    return rf"[-+]?(?:(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?%?|[iI]nf(?:inity)?)"


def _bare(column: Any) -> Any:
    """Without currency signs, and with plain spaces and minus signs."""
    column = (
        column.str.replace("[\u00a0\u202f\u2009]", " ", regex=True)
        .str.replace("−", "-")
        .str.replace("’", "'")
    )
    column = column.str.replace(r'^[=\']"?|"$| ?[$€£¥] ?', "", regex=True).str.replace(" %", "%")
    return column.str.replace(r"^\((.*)\)$|^([\d., ]+)-$", r"-\1\2", regex=True)


def typed_columns(
    path: Path, rows: Any, separator: str, decimal: str | None, dates: str | None, text: tuple[str, ...]
) -> Any:
    import pandas as pd

    kept, columns = set(map(column_key, text)), [rows.iloc[:, index] for index in range(rows.shape[1])]
    columns = [column[~column.str.lower().isin(MISSING)] for column in columns]
    bare = {
        index: _bare(column) for index, column in enumerate(columns) if column_key(column.name) not in kept
    }
    fits = {mark: {i: c.str.fullmatch(_number_pattern(mark)) for i, c in bare.items()} for mark in ".,"}
    numeric = [i for i in bare if len(bare[i]) and (fits["."][i] | fits[","][i]).mean() >= MOSTLY]
    mark = decimal or _decimal_mark(path, {i: bare[i] for i in numeric}, fits, separator)
    typed = []
    for index, column in enumerate(columns):
        if index in numeric:
            _refuse_strays(path, column, fits[mark][index], "numbers")
            digits = (
                bare[index]
                .str.replace("[,' %]" if mark == "." else "[.' %]", "", regex=True)
                .str.replace(",", ".")
            )
            column = digits.where(~bare[index].str.endswith("%"), digits + "e-2").astype(float)
        elif index in bare and len(column):
            column = _dates_or_booleans(path, column, dates)
        typed.append(column.reindex(rows.index))
    return pd.concat(typed, axis=1)


def _decimal_mark(
    path: Path, columns: dict[int, Any], fits: dict[str, dict[int, Any]], separator: str
) -> str:
    votes = {
        mark: sum((fits[mark][i] & ~fits[other][i]).sum() for i in columns) for mark, other in (".,", ",.")
    }
    if any(votes.values()):
        return max(votes, key=votes.__getitem__)
    for column in columns.values():  # Nothing settles it, so every mark stands before exactly three digits.
        if len(marked := column[column.str.contains("[.,]" if separator == ";" else ",")]):
            raise ValueError(
                f"{path}, row {marked.index[0]}: {marked.iloc[0]!r} in {column.name!r} may have "
                f"a decimal mark or "
                "a thousands mark; give --decimal point or --decimal comma"
            )
    return "."


def _refuse_strays(path: Path, column: Any, fits: Any, kind: str) -> None:
    if len(strays := column[~fits]):
        raise ValueError(
            f"{path}, row {strays.index[0]}: {strays.iloc[0][:40]!r} is among the {kind} of {column.name!r}; "
            "correct or empty that cell, or name the column in --categories or --ignore"
        )


def _dates_or_booleans(path: Path, column: Any, order: str | None) -> Any:
    import pandas as pd

    if column.str.lower().isin(BOOLEANS).all():
        return column.str.lower().map(BOOLEANS).astype(float)
    parts = column.str.extract(NUMERIC_DATE).dropna().astype(int)
    if (len(parts) + column.str.fullmatch(OTHER_DATE).sum()) < MOSTLY * len(column):
        return column
    day_first, month_first = (parts > 12).any()
    if len(parts) and order is None and day_first == month_first:
        raise ValueError(
            f"{path}, row {parts.index[0]}: {column[parts.index[0]]!r} in {column.name!r} may "
            f"have the day or the "
            "month first; give --dates dmy or --dates mdy"
        )
    swapped = column.str.replace(r"^(\d{1,2})[./-](\d{1,2})[./-](?=\d\d)", r"\2/\1/", regex=True)
    column_in_order = swapped if order == "dmy" or (order is None and day_first) else column
    found = pd.to_datetime(column_in_order, format="mixed", errors="coerce", utc=True)
    if found.notna().mean() < MOSTLY:
        return column
    _refuse_strays(path, column, found.notna(), "dates")
    return found
