"""Tables and lists of sentences, as spreadsheets and programs save them. They need the `tables` extra.

Cells stay text here. They are typed later, a column at a time, from both sets.
"""

import csv
import gzip
import io
import re
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from .._frames import check_width
from .._tables.cells import evident_mark
from .images import IMAGE_SUFFIXES

TEXT_SUFFIXES, PARQUET_SUFFIXES = (".csv", ".tsv", ".tab", ".txt"), (".parquet", ".pq")
SEPARATORS, HEAD_ROWS, HEAD_CHARACTERS = ";\t,|", 60, 1 << 22
FEW_EMPTY_ROWS, FEW_EMPTY_SHARE = 3, 0.02  # Up to here, rows without any cell are layout and not data.
LINES_COLUMN = "text"


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(path: Path) -> bool:
    if path.is_dir():
        # A hub's folder of images has its metadata in Parquet, and a table's folder may hold a plot.
        suffixes = [file.suffix.lower() for file in path.rglob("*") if file.stem.lower() != "metadata"]
        pictures, parts = (
            sum(map(kind.__contains__, suffixes)) for kind in (IMAGE_SUFFIXES, PARQUET_SUFFIXES)
        )
        return pictures <= parts and any(file.suffix.lower() in PARQUET_SUFFIXES for file in path.rglob("*"))
    return _suffix(path) in (*TEXT_SUFFIXES, *PARQUET_SUFFIXES, ".xlsx")


def load_table(path: Path, encoding: str = "utf-8-sig") -> Any:
    """A pandas frame, whose index holds each row's number as a spreadsheet shows it.

    Its `attrs` have any `notes`, the file's `separator` and `decimal` mark, and whether it is `lines`.
    """
    import pandas as pd

    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if _suffix(path) in TEXT_SUFFIXES and not path.is_dir():
        return _from_text(path, _decoded(path, encoding))
    try:
        if _suffix(path) == ".xlsx":
            sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=str, na_filter=False)
        else:
            frame = pd.read_parquet(path)
    except (ValueError, OSError, LookupError, zipfile.BadZipFile) as error:
        kind = "an Excel workbook" if _suffix(path) == ".xlsx" else "Parquet"
        raise ValueError(f"cannot read {path} as {kind}: {str(error).partition(chr(10))[0]}") from error
    if _suffix(path) != ".xlsx":
        named = [name for name in frame.index.names if name is not None and name not in frame.columns]
        frame = (frame.reset_index(named) if named else frame).reset_index(drop=True)
        return frame.set_axis(frame.index + 1)
    filled = {name: sheet for name, sheet in sheets.items() if sheet.size}
    if not filled:
        raise ValueError(f"{path} is empty")
    name = next(iter(filled))
    grid = next(iter(filled.values())).to_numpy(object)
    frame = _from_grid(path, grid, _header_row(path, grid[:HEAD_ROWS].tolist()), blank_lines=None)
    if len(filled) > 1:
        frame.attrs["notes"] += (f"{path} has {len(filled)} sheets, of which only {name!r} was read.",)
    return frame


def _decoded(path: Path, encoding: str) -> str:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding=encoding) as file:
            content = file.read().removeprefix("\ufeff")
    except UnicodeError as error:
        name = "UTF-8" if encoding == "utf-8-sig" else encoding
        raise ValueError(
            f"{path} is not {name} text; name its encoding, as in --encoding cp1252 or --encoding utf-16"
        ) from error
    except LookupError as error:
        raise ValueError(f"--encoding {encoding} is not an encoding that Python knows") from error
    except (EOFError, gzip.BadGzipFile) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    if "\0" in content:
        raise ValueError(
            f"{path} holds NUL characters; if it is text, name its encoding, as in --encoding utf-16"
        )
    if not content.strip(SEPARATORS + ' \n"'):
        raise ValueError(f"{path} is empty")
    return content


def _from_text(path: Path, content: str) -> Any:
    import pandas as pd

    csv.field_size_limit(max(csv.field_size_limit(), HEAD_CHARACTERS))
    heads = {separator: _head(content, separator) for separator in SEPARATORS}
    separator = max(SEPARATORS, key=lambda each: _evenness(heads[each]))
    even = _evenness(heads[separator])
    if _suffix(path) == ".txt" and not _is_delimited(content, separator, heads[separator]):
        lines = pd.Series(content.split("\n"), dtype=object)
        frame = lines.set_axis(lines.index + 1)[lambda each: each.str.strip() != ""].to_frame(LINES_COLUMN)
        frame.attrs = {"notes": (), "lines": True}
        return frame
    if even <= 0.5 and separator not in content.partition("\n")[0]:
        separator = "\x1f"  # There is one column, whatever its cells hold.
    head = heads.get(separator) or _head(content, separator)
    header = _header_row(path, head)
    width = max(map(len, head))
    check_width(str(path), width)
    try:
        options = {"na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
        grid = pd.read_csv(
            io.StringIO(content), sep=separator, header=None, names=range(width), dtype=object, **options
        ).to_numpy()
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {str(error).rpartition('error: ')[2].strip()}") from error
    if width > 1 and len(grid) < content.rstrip("\n").count("\n") + 1:
        _refuse_swallowed_rows(path, grid, separator)
    empty_lines = (
        re.findall(rf'^[{separator} "]*$', content.removesuffix("\n"), re.MULTILINE) if width > 1 else None
    )
    frame = _from_grid(path, grid, header, empty_lines and [separator not in line for line in empty_lines])
    marks = (
        Counter(evident_mark(cells[:200].tolist()) for cells in frame.to_numpy().T)
        if separator == ";"
        else Counter()
    )
    frame.attrs |= {
        "separator": separator,
        "decimal": None if marks["."] == marks[","] else max(".,", key=marks.__getitem__),
    }
    return frame


def _head(content: str, separator: str) -> list[list[str]]:
    rows = csv.reader(io.StringIO(content[:HEAD_CHARACTERS]), delimiter=separator, skipinitialspace=True)
    return [row for row, _ in zip(rows, range(HEAD_ROWS), strict=False)]


def _evenness(head: list[list[str]]) -> float:
    """The share of rows of the usual width. Decimal commas split rows evenly too, but not the header."""
    rows = [row for row in head if "".join(row).strip()] or [[]]
    width, count = Counter(map(len, rows)).most_common(1)[0]
    first = next(row for row in rows if len(row) == width)
    is_header = _are_numbered(first) or not all(_is_number(cell) for cell in first)
    return count / len(rows) if width > 1 and is_header else 0


def _is_delimited(content: str, separator: str, head: list[list[str]]) -> bool:
    """Whether a .txt file is a table. Sentences have a space after each comma, and no even number of them."""
    lines = [line for line in content[:HEAD_CHARACTERS].split("\n", HEAD_ROWS)[:HEAD_ROWS] if line.strip()]
    if all(_is_number(line.replace(",", ".")) for line in lines[1:]) and not _is_number(lines[0]):
        return len(lines) > 1
    sentences = separator != "\t" and sum(f"{separator} " in line for line in lines) > len(lines) / 2
    numbers = any(_is_number(cell) for row in head for cell in row)
    return _evenness(head) >= 0.9 and (numbers or not sentences)


def _header_row(path: Path, head: list[list[str]]) -> int:
    filled = [sum(bool(cell.strip()) for cell in row) for row in head]
    if not any(filled):
        raise ValueError(f"{path} starts with {len(head)} empty rows")
    # A title fills fewer cells than the header, which fills them all but for a saved index.
    least = max(min(2, max(filled)), Counter(count for count in filled if count).most_common(1)[0][0] - 1)
    header = next(
        index
        for index, count in enumerate(filled)
        if count >= least and not head[index][0].startswith("sep=")
    )
    names = [cell.strip() for cell in head[header] if cell.strip()]
    if not _are_numbered(names) and all(_is_number(part) for name in names for part in name.split(",")):
        raise ValueError(f"{path} starts with numbers; it needs a header row that names the columns")
    return header


def _refuse_swallowed_rows(path: Path, grid: np.ndarray, separator: str) -> None:
    """A cell may hold line breaks, but not whole rows."""
    for number, row in enumerate(grid.tolist(), 1):
        for cell in row:
            if (
                "\n" in cell
                and sum(
                    line.count(separator) == len(row) - 1 and f"{separator} " not in line
                    for line in cell.split("\n")[1:-1]
                )
                > 1
            ):
                raise ValueError(
                    f"{path}, row {number}: a quotation mark opens a cell that takes in the next "
                    f"{cell.count(chr(10))} rows; remove it, or double it and put the cell in quotes"
                )


def _from_grid(path: Path, grid: np.ndarray, header: int, blank_lines: list[bool] | None) -> Any:
    """`blank_lines` says, of each row without any cell, whether its line had not even a separator."""
    import pandas as pd

    names = np.array([name.strip() for name in grid[header]], dtype=object)
    numbers = np.arange(1, len(grid) + 1)
    filled = grid != ""
    kept = (numbers > header + 1) & (
        (grid != grid[header]).any(1) | (grid.shape[1] == 1)
    )  # Joined files repeat their header.
    empty = ~filled.any(1)
    if blank_lines:
        places = empty.nonzero()[0]
        kept[places[: len(blank_lines)][blank_lines[: len(places)]]] = False
    notes = []
    if (count := np.count_nonzero(empty & kept)) > max(FEW_EMPTY_ROWS, FEW_EMPTY_SHARE * kept.sum()):
        notes.append(f"{path} has {count:,} empty rows, which count as rows of blanks.")
    else:
        kept &= ~empty
    if not (kept & ~empty).any():
        raise ValueError(f"{path} has no rows below its header")
    used = (names != "") | filled[kept].any(0)
    for place in (used & (names == "")).nonzero()[0]:
        if (
            place
            and place > (names != "").nonzero()[0].max()
            and 2 * np.count_nonzero(filled[kept, place]) <= kept.sum()
        ):
            row = numbers[kept & filled[:, place]][0]
            raise ValueError(
                f"{path} has a cell in row {row}, column {place + 1}, which the header gives no name"
            )
        names[place] = f"Column {place + 1}" if place else "Unnamed"
    seen: Counter[str] = Counter()
    for place in used.nonzero()[0]:  # Surveys repeat a name, as in "Other".
        seen[key := names[place].casefold()] += 1
        names[place] += f" ({seen[key]})" if seen[key] > 1 else ""
    frame = pd.DataFrame(grid[kept][:, used], index=numbers[kept], columns=names[used], dtype=object)
    frame.attrs["notes"] = tuple(notes)
    return frame


def _are_numbered(names: list[str]) -> bool:
    """As pandas names the columns of an array."""
    return names == [str(index) for index in range(len(names))]


def _is_number(cell: str) -> bool:
    return cell.strip().lstrip("+-").replace(".", "", 1).lower().replace("e-", "").replace("e+", "").isdigit()
