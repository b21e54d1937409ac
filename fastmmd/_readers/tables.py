"""CSV, TSV and Parquet files, as spreadsheets and programs save them. They need the `tables` extra."""

import csv
import io
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

from .cells import MISSING, typed_columns

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
SUFFIXES = (*TEXT_SUFFIXES, ".parquet", ".pq")
SEPARATORS, HEAD_ROWS = ";\t,|", 60


def load_table(
    path: Path, decimal: str | None = None, dates: str | None = None, text: tuple[str, ...] = ()
) -> Any:
    """A pandas frame. For a text file, its index holds each row's number as a spreadsheet shows it."""
    import pandas as pd

    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist")
    if path.suffix.lower() not in TEXT_SUFFIXES:
        try:
            frame = pd.read_parquet(path).reset_index(drop=True)
        except (ValueError, OSError) as error:
            raise ValueError(f"cannot read {path} as Parquet: {str(error).partition(chr(10))[0]}") from error
        return frame.set_axis(frame.index + 1)
    try:
        content = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (byte {error.start}); save it as CSV UTF-8") from error
    separator, header, width = _shape(path, content)
    try:
        cells = pd.read_csv(
            io.StringIO(content), sep=separator, header=None, names=range(width), dtype=str, na_filter=False,
            skip_blank_lines=False, skipinitialspace=True,
        )  # fmt: skip
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {str(error).rpartition('error: ')[2].strip()}") from error
    cells = (
        cells.fillna("")
        .apply(lambda column: column.str.strip().str.normalize("NFC"))
        .set_axis(cells.index + 1)
    )
    names, rows = cells.iloc[header], cells.iloc[header + 1 :]
    blank = rows.apply(lambda column: column.str.lower().isin(MISSING)) if width > 1 else rows == ""
    rows = rows[~blank.all(axis=1) & (rows != names).any(axis=1)]  # Joined files repeat their header.
    if rows.empty:
        raise ValueError(f"{path} has no rows below its header")
    rows = rows.loc[:, (names != "") | (rows != "").any()]
    for place in rows.columns:
        if place and not names[place]:
            row = rows.index[rows[place] != ""][0]
            raise ValueError(
                f"{path} has a cell in row {row}, column {place + 1}, which the header gives no name"
            )
    rows.columns = [names[place] or "Unnamed" for place in rows.columns]
    return typed_columns(path, rows, separator, decimal, dates, text)


def _shape(path: Path, content: str) -> tuple[str, int, int]:
    """The separator, the number of rows above the header, and the most cells in a row."""

    def head(separator: str) -> list[list[str]]:
        try:
            return list(
                islice(
                    csv.reader(io.StringIO(content), delimiter=separator, skipinitialspace=True), HEAD_ROWS
                )
            )
        except csv.Error as error:
            raise ValueError(f"cannot read {path}: {error}") from error

    def evenness(separator: str) -> float:
        """The share of rows of the usual width. Decimal commas split rows evenly too, but not the header."""
        rows = [row for row in head(separator) if "".join(row).strip()]
        width, count = Counter(map(len, rows)).most_common(1)[0]
        first = next(row for row in rows if len(row) == width)
        return count / len(rows) if width > 1 and not all(_is_number(cell) for cell in first) else 0

    if not content.strip(SEPARATORS + ' \n"') or "\0" in content:
        raise ValueError(f"{path} is empty, or is not UTF-8 text; save it as CSV UTF-8")
    separator = max(SEPARATORS, key=evenness)
    separator = separator if evenness(separator) > 0.5 or separator in content.partition("\n")[0] else ";"
    rows = head(separator)
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    # A title fills fewer cells than the header, which fills them all but for a saved index.
    least = max(min(2, max(filled)), Counter(count for count in filled if count).most_common(1)[0][0] - 1)
    header = next(
        index
        for index, count in enumerate(filled)
        if count >= least and not rows[index][0].startswith("sep=")
    )
    names = [cell for cell in rows[header] if cell.strip()]
    numbered = [name.strip() for name in names] == [str(index) for index in range(len(names))]
    if not numbered and all(_is_number(part) for name in names for part in name.split(",")):
        raise ValueError(f"{path} starts with numbers; it needs a header row that names the columns")
    return separator, header, max(map(len, rows))


def _is_number(cell: str) -> bool:
    return cell.strip().lstrip("+-").replace(".", "", 1).lower().replace("e-", "").replace("e+", "").isdigit()
