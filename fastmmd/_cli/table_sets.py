"""The sets that a command compares, from tables and files of sentences."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._frames import column_key
from .._networks import SentenceEncoder
from .._readers import tables
from .._tables.cells import Conventions
from .._tables.columns import Typing
from .._tables.table import Table, pooled_table

TABLE_HELP = (
    "a table (.csv, .tsv, .xlsx, .parquet or a Parquet folder; text may be .gz) or a .txt file, which is a "
    "table if its lines split evenly at tabs, semicolons, bars or commas or are a header over numbers, and "
    "else one sentence a line"
)


class Tables(NamedTuple):
    table: Table
    frames: dict[str, Any]  # by a name for each set
    notes: list[str]  # about the files

    def cells(self, side: int, rows: list[int], names: Sequence[str]) -> Any:
        """As the file has them, with its row numbers."""
        frame = list(self.frames.values())[side]
        keys = [column_key(name) for name in frame.columns]
        return frame.iloc[rows, [keys.index(column_key(name)) for name in names]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ignore", nargs="+", default=[], metavar="COLUMN", help="columns to leave out")
    parser.add_argument(
        "--categories",
        nargs="+",
        default=[],
        metavar="COLUMN",
        help="columns whose cells are labels, as written",
    )
    parser.add_argument("--decimal", choices=["point", "comma"], help="where a file leaves it open")
    parser.add_argument("--dates", choices=["dmy", "mdy"], help="where a file leaves it open")
    parser.add_argument(
        "--encoding",
        metavar="NAME",
        help="of text that is not UTF-8, such as cp1252; or one for each file, with commas",
    )


def load_tables(
    paths: list[Path], args: argparse.Namespace, also_ignored: Sequence[str] = ()
) -> Tables | None:
    """None if the paths are not tables."""
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
    tabular = [tables.is_table(path) for path in paths]
    if not any(tabular):
        if args.features == "text":
            raise ValueError(f"--features text is for tables and text, which {paths[0]} is not")
        return None
    if not all(tabular):
        raise ValueError(
            f"{paths[tabular.index(True)]} is a table but {paths[tabular.index(False)]} is not; give sets "
            "of one kind"
        )
    if args.features not in (None, "none", "text"):
        raise ValueError(f"--features {args.features} is for images; for tables, it may only be text")
    encodings = args.encoding.split(",") if args.encoding else ["utf-8-sig"]
    if len(encodings) not in (1, len(paths)):
        raise ValueError(
            f"--encoding has {len(encodings)} names for {len(paths)} files; give one, or one each"
        )
    frames: dict[str, Any] = {}
    for path, encoding in zip(paths, encodings * len(paths), strict=False):
        name = str(path)
        while name in frames:
            name += " again"
        frames[name] = tables.load_table(path, encoding)
    if len({bool(frame.attrs.get("lines")) for frame in frames.values()}) > 1:
        lines = next(name for name, frame in frames.items() if frame.attrs.get("lines"))
        if any(list(map(column_key, frame.columns)) != [tables.LINES_COLUMN] for frame in frames.values()):
            raise ValueError(
                f"{lines} is read as one sentence a line, but another file as a table; name a table .csv "
                "or .tsv"
            )
    forced = dict.fromkeys(args.categories, "categories")
    typing = Typing(
        Conventions({"point": ".", "comma": ",", None: None}[args.decimal], args.dates, strict=True)
    )
    if by_meaning := args.features == "text" or args.model:
        typing = typing._replace(embed=SentenceEncoder(args.model, args.device))
        if all(frame.attrs.get("lines") for frame in frames.values()):
            forced = {tables.LINES_COLUMN: "text"}
    try:
        table = pooled_table(frames, [*args.ignore, *also_ignored], forced, typing)
    except ValueError as error:
        message = (
            str(error).replace(f"{also_ignored[0]!r} to ignore", f"{also_ignored[0]!r} to group by")
            if also_ignored
            else str(error)
        )
        raise ValueError(message + (" with --ignore" if message.endswith(" out") else "")) from None
    notes = [note for frame in frames.values() for note in frame.attrs.get("notes", ())]
    if by_meaning and not any(column.kind == "text" for column in table.columns):
        notes.append("No column holds free text, so no sentence model was used.")
    return Tables(table, frames, notes)
