"""A sheet's or a text file's cells as a frame: which row is its header, and which rows are only layout."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .._frames import check_width

MOST_BYTES, MOST_ROWS, MOST_CELLS = 2 << 30, 20_000_000, 200_000_000  # of a table, unpacked
HEAD_ROWS = 60
TOTAL = re.compile("(?i)(grand )?(total[es]?|sum(me)?|gesamt(ergebnis)?|ergebnis):?")
FEW_EMPTY_ROWS, FEW_EMPTY_SHARE = 3, 0.02  # Up to here, rows without any cell are layout and not data.


class NoRows(ValueError):
    """Programs that write a table in parts leave such files among them."""


class TooLarge(ValueError):
    pass


def check_size(path: Path, rows: int = 0, columns: int = 0, size: int = 0) -> None:
    for count, most, what in (
        (size, MOST_BYTES, "bytes"),
        (rows, MOST_ROWS, "rows"),
        (rows * columns, MOST_CELLS, "cells"),
    ):
        if count > most:
            raise TooLarge(
                f"{path} holds over {most:,} {what}, which is the limit for a table; give a sample of it"
            )
    try:
        check_width(str(path), columns)
    except ValueError as error:
        raise TooLarge(*error.args) from None


def header_row(path: Path, head: list[list[str]]) -> int:
    filled = [sum(bool(cell.strip()) for cell in row) for row in head]
    if not any(filled):
        raise ValueError(f"{path} starts with {len(head)} empty rows")
    # A title fills fewer cells than the header, which mostly fills them all but for a saved index.
    least = max(min(2, max(filled)), Counter(count for count in filled if count).most_common(1)[0][0] - 1)
    header = next(i for i, count in enumerate(filled) if count >= least and not head[i][0].startswith("sep="))
    if header and filled[header - 1] > 1 and _is_like_the_rest(head[header], head[header + 1 :]):
        header -= 1
    names = [cell.strip() for cell in head[header] if cell.strip()]
    if not are_numbered(names) and all(is_number(part) for name in names for part in name.split(",")):
        raise ValueError(f"{path} starts with numbers; it needs a header row that names the columns")
    return header


def _is_like_the_rest(row: list[str], below: list[list[str]]) -> bool:
    columns = zip(row, zip(*(other for other in below if len(other) == len(row)), strict=True), strict=False)
    alike = [
        cell in others or (is_number(cell) and any(map(is_number, others)))
        for cell, others in columns
        if cell
    ]
    return 2 * sum(alike) >= len(alike) > 0


def below_header(path: Path, grid: Any, header: int, blank_lines: Callable[[], list[bool]] = list) -> Any:
    """`grid` is a frame of text. `blank_lines` says, of each row without any cell, whether its line had not
    even a separator."""
    import pyarrow as pa
    from pyarrow import compute

    columns, numbers = [pa.array(cells.array) for _, cells in grid.items()], np.arange(1, len(grid) + 1)
    names = [cells[header].as_py().strip() for cells in columns]
    filled = np.stack([compute.not_equal(cells, "") for cells in columns]).T
    # Joined files repeat their header.
    others = np.stack([compute.not_equal(cells, cells[header]) for cells in columns[:20]]).any(0)
    kept = (numbers > header + 1) & (others | (len(names) == 1))
    if (empty := ~filled.any(1)).any() and len(names) > 1:
        kept[[place for place, blank in zip(np.flatnonzero(empty), blank_lines(), strict=False) if blank]] = (
            False
        )
    notes = []
    if (count := np.count_nonzero(empty & kept)) > max(FEW_EMPTY_ROWS, FEW_EMPTY_SHARE * kept.sum()):
        notes.append(f"{path} has {count:,} empty rows, which count as rows of blanks.")
    else:
        kept &= ~empty
    if not (kept & ~empty).any():
        raise NoRows(f"{path} has no rows below its header")
    last = np.flatnonzero(kept & ~empty)[-1]
    if len(names) > 1 and kept.sum() > 2 and _sums_up(columns[filled[last].argmax()], last, header):
        kept[last] = False
        notes.append(f"{path} ends with a row of totals, which was left out.")
    cells, last_named = filled[kept].sum(0), max(place for place, name in enumerate(names) if name)
    used = [place for place, name in enumerate(names) if name or cells[place]]
    seen: Counter[str] = Counter()
    for place in used:
        if place > last_named and 2 * cells[place] <= kept.sum():
            row = numbers[kept & filled[:, place]][0]
            raise ValueError(
                f"{path} has a cell in row {row}, column {place + 1}, which the header gives no name"
            )
        names[place] = names[place] or (f"Column {place + 1}" if place else "Unnamed")
        seen[key := names[place].casefold()] += 1  # Surveys repeat a name, as in "Other".
        names[place] += f" ({seen[key]})" if seen[key] > 1 else ""
    rows = np.flatnonzero(kept)
    frame = grid.iloc[slice(rows[0], rows[-1] + 1) if np.ptp(rows) < len(rows) else rows, used]
    frame = frame.set_axis(numbers[kept]).set_axis([names[place] for place in used], axis=1)
    frame.attrs["notes"] = tuple(notes)
    return frame


def _sums_up(cells: Any, row: int, header: int) -> bool:
    """Whether this cell says "Total", as none above it in its column does."""
    from pyarrow import compute

    label = cells[row].as_py()
    return (
        bool(TOTAL.fullmatch(label.strip())) and compute.index(cells, label, start=header + 1).as_py() == row
    )


def are_numbered(names: list[str]) -> bool:
    """As pandas names the columns of an array."""
    return names == [str(index) for index in range(len(names))]


def is_number(cell: str) -> bool:
    return cell.strip().lstrip("+-").replace(".", "", 1).lower().replace("e-", "").replace("e+", "").isdigit()
