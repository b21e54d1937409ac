"""Tables, as spreadsheets and programs save them. They need the `tables` extra.

Cells of text stay text here. They are read later, a column at a time, from all sets.
"""

import codecs
import contextlib
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from .._frames import columns_by_key
from .grids import HEAD_ROWS, MOST_BYTES, NoRows, TooLarge, below_header, check_size, header_row
from .images import IMAGE_SUFFIXES
from .text_tables import TextFile

DELIMITED, RECORDS = (".csv", ".tsv", ".tab"), (".jsonl", ".ndjson")
COLUMNAR = {".parquet": "parquet", ".pq": "parquet", ".feather": "feather"}
MOST_WORKBOOK_BYTES = 1 << 30  # unpacked
LZ4_MAGIC, ZSTD_MAGIC = 0x184D2204, 0xFD2FB528
COVER_CELLS = 100  # A sheet with fewer is a cover, if a later one has ten times as many.


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _parts(folder: Path) -> list[Path]:
    """Those of a folder's commonest kind of table."""
    shown = [
        file
        for file in sorted(folder.rglob("*"))
        if not any(name[0] in "._" for name in file.relative_to(folder).parts)
    ]
    kinds = (
        [file for file in shown if _suffix(file) in kind and file.is_file()]
        for kind in (COLUMNAR, DELIMITED, RECORDS)
    )
    return max(kinds, key=len)


def is_table(path: Path) -> bool:
    if not path.is_dir():
        return _suffix(path) in (*DELIMITED, *RECORDS, *COLUMNAR, ".txt", ".xlsx")
    # A folder of images may have its labels in a table, and a table's folder may hold a plot.
    parts, pictures = _parts(path), sum(file.suffix.lower() in IMAGE_SUFFIXES for file in path.rglob("*"))
    return bool(parts) and pictures <= sum(file.stem.lower() != "metadata" for file in parts)


def load_table(path: Path, encoding: str | None = None) -> Any:
    """A pandas frame, whose index holds each row's number as a spreadsheet shows it.

    Its `attrs` have any `notes`, the file's `separator` and `decimal` mark, and whether it is `lines`.
    """
    try:
        codecs.lookup(encoding or "utf-8")
    except LookupError:
        raise ValueError(f"--encoding {encoding} is not an encoding that Python knows") from None
    if path.is_dir():
        return _from_folder(path, encoding)
    if (suffix := _suffix(path)) in COLUMNAR:
        return _from_columnar(path, COLUMNAR[suffix])
    if suffix == ".xlsx":
        return _from_workbook(path)
    file = TextFile(path, encoding)
    return file.records() if suffix in RECORDS else file.table(may_be_sentences=suffix == ".txt")


def _from_folder(folder: Path, encoding: str | None) -> Any:
    """A column that only some files have is blank in the others. Folders named `year=2024` add a column."""
    import pandas as pd

    frames, attrs, rows, size = [], [], 0, 0
    names: dict[str, Any] = {}
    for file in _parts(folder):
        try:
            frame = load_table(file, encoding)
        except NoRows:
            continue
        attrs.append(frame.attrs)
        named = [name.partition("=") for name in file.relative_to(folder).parts[:-1] if "=" in name]
        levels = {unquote(name): unquote(level) for name, _, level in named}
        columns = columns_by_key(str(file), frame.assign(**levels))
        frames.append(pd.DataFrame({names.setdefault(key, each.name): each for key, each in columns.items()}))
        rows, size = rows + len(frame), size + int(frame.memory_usage().sum())
        check_size(folder, rows, len(names), size)
    if not frames:
        raise ValueError(f"{folder} has no rows")
    whole = pd.concat(frames, ignore_index=True)
    whole = whole.set_axis(whole.index + 1)
    whole.attrs = attrs[0] | {"notes": tuple(note for each in attrs for note in each.get("notes", ()))}
    return whole


@contextlib.contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except TooLarge:
        raise
    except (
        ValueError,
        OSError,
        LookupError,
        SyntaxError,
        TypeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise ValueError(f"cannot read {path} as {kind}: {str(error).partition(chr(10))[0]}") from error


def _from_columnar(path: Path, kind: str) -> Any:
    import pyarrow as pa
    from pyarrow import dataset, parquet

    with _reading(path, kind.capitalize()):
        spelling: Any = kind
        if kind == "parquet":  # Its text stays in dictionaries, as one long value may fill every row.
            metadata, schema = parquet.read_metadata(path), parquet.read_schema(path)
            groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
            cells = sum(
                group.column(index).num_values for group in groups for index in range(group.num_columns)
            )
            size = sum(group.total_byte_size for group in groups)
            check_size(path, metadata.num_rows, len(schema), max(size, 8 * cells))
            texts = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
            spelling = dataset.ParquetFileFormat(dictionary_columns=texts)
        else:
            check_size(path, size=_unpacked_size(path))
        source, batches, size = dataset.dataset(path, format=spelling), [], 0
        check_size(path, source.count_rows(), len(source.schema))
        for batch in source.to_batches(batch_readahead=1):
            batches.append(batch)
            check_size(path, size=(size := size + batch.nbytes))
        frame = pa.Table.from_batches(batches, source.schema).to_pandas()
    if not len(frame):
        raise NoRows(f"{path} has no rows")
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = (frame.reset_index(named) if named else frame).reset_index(drop=True)
    return frame.set_axis(frame.index + 1)


def _unpacked_size(path: Path) -> int:
    """Of a Feather file, which Arrow tells only by unpacking it. Each packed buffer follows its length."""
    if not 8 <= (size := path.stat().st_size) <= MOST_BYTES:
        return size
    words = np.memmap(path, "<i8", "r", shape=size // 8)
    starts = words.view("<u4")[2::2]
    places = np.flatnonzero((starts == LZ4_MAGIC) | (starts == ZSTD_MAGIC))
    lengths, headers = words[places], words[places + 1]
    # Numbers may look alike, but their neighbours are then of their own size.
    return int(lengths[(lengths >> 40 == 0) & (headers >> 40 != 0)].sum())


def _from_workbook(path: Path) -> Any:
    """Its first visible sheet that is no cover."""
    import openpyxl
    import pandas as pd

    with _reading(path, "an Excel workbook"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and extensions that it does not keep
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MOST_WORKBOOK_BYTES:
                raise TooLarge(
                    f"{path} unpacks to over {MOST_WORKBOOK_BYTES:,} bytes, the limit; save it as CSV"
                )
        with contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            sheets = {
                sheet.title: _rows_of(path, sheet)
                for sheet in book.worksheets
                if sheet.sheet_state == "visible"
            }
    sizes = {name: sum(bool(cell) for row in rows for cell in row) for name, rows in sheets.items() if rows}
    if not sizes:
        raise ValueError(f"{path} is empty")
    name = next(
        name for name, size in sizes.items() if size >= COVER_CELLS or 10 * size > max(sizes.values())
    )
    grid = pd.DataFrame(sheets[name], dtype="string").fillna("")
    frame = below_header(path, grid, header_row(path, grid[:HEAD_ROWS].to_numpy().tolist()))
    if len(sizes) > 1:
        frame.attrs["notes"] += (f"{path} has {len(sizes)} sheets, of which only {name!r} was read.",)
    return frame


def _rows_of(path: Path, sheet: Any) -> list[list[str]]:
    sheet.reset_dimensions()  # They may be wrong.
    rows: list[list[str]] = []
    width = visited = 0
    for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        check_size(path, number, size=8 * (visited := visited + len(cells)))
        if cells.count(None) < len(cells):
            used = 1 + max(place for place, cell in enumerate(cells) if cell is not None)
            check_size(path, number, width := max(width, used))
            rows += [[]] * (number - 1 - len(rows))
            rows.append(["" if cell is None else str(cell) for cell in cells[:used]])
    return rows
