"""Delimited text, sentences one to a line, and JSON lines. Each may be packed with gzip."""

import contextlib
import csv
import gzip
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from .._tables.amounts import evident_mark
from .grids import HEAD_ROWS, NoRows, TooLarge, are_numbered, below_header, check_size, header_row, is_number

SEPARATORS, HEAD_CHARACTERS, LONGEST_LINE = ";\t,|", 1 << 22, 1 << 24
CELLS_AT_ONCE = 1 << 21
LINES_COLUMN = "text"


class TextFile:
    """It is measured in constant memory before anything is kept of it."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self.encoding, self.lines, size = path, encoding, 1, 0
        with self._opened("rb") as file:
            self.encoding = encoding or json.detect_encoding(file.peek(4)[:4])  # type: ignore[attr-defined]
            while block := file.read(LONGEST_LINE):
                size, self.lines = size + len(block), self.lines + block.count(b"\n")
                check_size(path, self.lines, size=size)
                if len(block) == LONGEST_LINE and b"\n" not in block and b"\r" not in block:
                    raise TooLarge(f"{path} has a line of over {LONGEST_LINE:,} bytes, which is the limit")
        with self._opened() as file:
            self.head = file.read(HEAD_CHARACTERS).removeprefix("\ufeff")
        if "\0" in self.head:
            raise ValueError(f"{path} holds NUL characters; if it is text, name its encoding with --encoding")
        if not self.head.strip(SEPARATORS + ' \n"'):
            raise NoRows(f"{path} is empty")

    @contextlib.contextmanager
    def _opened(self, mode: str = "rt") -> Iterator[IO[Any]]:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        try:
            with opener(self.path, mode, encoding=self.encoding if mode == "rt" else None) as file:
                yield file
        except UnicodeError as error:
            name = str(self.encoding).upper().removesuffix("-SIG")
            raise ValueError(
                f"{self.path} is not {name} text; name its encoding, as in --encoding cp1252"
            ) from error
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"cannot read {self.path}: {error}") from error

    def records(self) -> Any:
        import pandas as pd

        records, names = {}, set()
        with self._opened() as file:
            for number, line in enumerate(file, 1):
                if line := line.strip("\ufeff \t\n"):
                    try:
                        records[number] = record = json.loads(line)
                        names |= record.keys()
                    except (ValueError, AttributeError, RecursionError):
                        raise ValueError(f"{self.path}, line {number}, is not one JSON object") from None
                    check_size(self.path, self.lines, len(names))
        return pd.DataFrame(list(records.values()), list(records))

    def table(self, may_be_sentences: bool) -> Any:
        import pandas as pd

        csv.field_size_limit(max(csv.field_size_limit(), HEAD_CHARACTERS))
        # R separates by spaces, and then quotes the names.
        heads = {
            separator: self._head(separator) for separator in SEPARATORS + " " * self.head.startswith('"')
        }
        separator = max(heads, key=lambda each: _evenness(heads[each]))
        if may_be_sentences and not self._is_delimited(separator, heads[separator]):
            with self._opened() as file:
                lines = pd.Series(file.read().removeprefix("\ufeff").split("\n"), dtype="string")
            frame = lines.set_axis(lines.index + 1)[lambda each: each.str.strip() != ""].to_frame(
                LINES_COLUMN
            )
            frame.attrs["lines"] = True
            return frame
        if _evenness(heads[separator]) <= 0.5 and separator not in self.head.partition("\n")[0]:
            separator = "\x1f"  # There is one column, whatever its cells hold.
        head = heads.get(separator) or self._head(separator)
        header, width = header_row(self.path, head), max(map(len, head))
        check_size(self.path, self.lines, width)
        grid = self._grid(separator, width)
        below = [row for row in head[header + 1 : -1] if row]
        if (
            len(head[header]) == width - 1
            and all(len(row) == width for row in below)
            and any(row[-1] for row in below)
        ):
            grid.iloc[header] = ["", *grid.iloc[header, :-1]]  # R gives the row names no heading.
        frame = below_header(self.path, grid, header, lambda: self._blank_lines(separator))
        # A column that leaves the decimal mark open follows the others, unless their cells could be lists.
        # On a copy, as pandas 2 would keep the columns that it gave out, without the attributes below.
        probe = frame[:200].items() if separator == ";" else ()
        marks = Counter(evident_mark(cells) for _, cells in probe)
        decimal = None if marks["."] == marks[","] else max(".,", key=marks.__getitem__)
        frame.attrs |= {"separator": separator, "decimal": decimal}
        return frame

    def _head(self, separator: str) -> list[list[str]]:
        lines = (line[0] for line in re.finditer(".*\n|.+", self.head))
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        return [row for row, _ in zip(rows, range(HEAD_ROWS), strict=False)]

    def _grid(self, separator: str, width: int) -> Any:
        import pandas as pd

        options = {"na_filter": False, "skip_blank_lines": False, "skipinitialspace": True, "index_col": None}
        options |= {"sep": separator, "names": range(width), "chunksize": max(1000, CELLS_AT_ONCE // width)}  # type: ignore[dict-item]
        if (grid := self._even_grid(separator, width)) is None:
            with self._opened() as file:
                try:
                    grid = pd.concat(
                        pd.read_csv(file, header=None, dtype="string", **options), ignore_index=True
                    )
                except pd.errors.ParserError as error:
                    cause = str(error).rpartition("error: ")[2].strip()
                    raise ValueError(f"cannot read {self.path}: {cause}") from error
        # A cell may hold line breaks, but not whole rows.
        for _, cells in grid.items() if width > 1 and len(grid) < self.lines - 1 else ():
            for row, cell in cells[cells.str.contains("\n", regex=False)].items():
                inner = cell.split("\n")[1:-1]
                if (
                    sum(line.count(separator) == width - 1 and f"{separator} " not in line for line in inner)
                    > 1
                ):
                    raise ValueError(
                        f"{self.path}, row {row + 1}: a quotation mark opens a cell that takes in the next "
                        f"{len(inner) + 1} rows; remove it, or double it and put the cell in quotes"
                    )
        return grid

    def _even_grid(self, separator: str, width: int) -> Any:
        """By Arrow, which is several times as fast as pandas, but takes only rows of one width."""
        import pandas as pd
        import pyarrow as pa
        from pyarrow import csv as arrow

        if f'{separator} "' in self.head or not str(self.encoding).startswith("utf-8"):
            return None
        names = list(map(str, range(width)))
        reading = arrow.ReadOptions(column_names=names, block_size=LONGEST_LINE // 4)
        parsing = arrow.ParseOptions(delimiter=separator, newlines_in_values=True, ignore_empty_lines=False)
        as_text = arrow.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()))
        with self._opened("rb") as file, contextlib.suppress(pa.ArrowInvalid):
            return arrow.read_csv(file, reading, parsing, as_text).to_pandas(
                types_mapper=lambda _: pd.StringDtype("pyarrow")
            )

    def _blank_lines(self, separator: str) -> list[bool]:
        with self._opened() as file:
            return [
                separator not in line for line in filter(re.compile(rf'[{separator} "]*\n?').fullmatch, file)
            ]

    def _is_delimited(self, separator: str, head: list[list[str]]) -> bool:
        """Sentences have a space after each comma, and no even number of them."""
        lines = [line for line in self.head.split("\n", HEAD_ROWS)[:HEAD_ROWS] if line.strip()]
        if all(is_number(line.replace(",", ".")) for line in lines[1:]) and not is_number(lines[0]):
            return len(lines) > 1
        sentences = separator != "\t" and sum(f"{separator} " in line for line in lines) > len(lines) / 2
        return _evenness(head) >= 0.9 and (
            not sentences or any(is_number(cell) for row in head for cell in row)
        )


def _evenness(head: list[list[str]]) -> float:
    """The share of rows of the usual width. Decimal commas split rows evenly too, but not the header."""
    rows = [row for row in head if "".join(row).strip()] or [[]]
    width, count = Counter(map(len, rows)).most_common(1)[0]
    first = next(row for row in rows if len(row) == width or 1 < len(row) == width - 1)
    return count / len(rows) if width > 1 and (are_numbered(first) or not all(map(is_number, first))) else 0
