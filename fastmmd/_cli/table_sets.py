"""The sets that a command compares, from tables and files of sentences."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._frames import column_keys, columns_by_key
from .._networks import SentenceEncoder
from .._readers import tables
from .._readers.text_tables import LINES_COLUMN
from .._tables.cells import Conventions
from .._tables.table import Reading, Table, pooled_table

TABLE_HELP = (
    "a table (.csv, .tsv, .jsonl, .xlsx, .parquet, .feather or a folder of them; text may be .gz) or a .txt "
    "file, which is a table if its lines split evenly or are a header over numbers, and else one "
    "sentence a line"
)


class Tables(NamedTuple):
    table: Table
    frames: dict[str, Any]  # by a name for each set
    notes: list[str]  # about the files

    def cells(self, side: int, rows: list[int], names: Sequence[str]) -> Any:
        """As the file has them, with its row numbers."""
        owner, frame = list(self.frames.items())[side]
        keys = list(columns_by_key(owner, frame))
        places = [next(keys.index(key) for key in column_keys(name) if key in keys) for name in names]
        return frame.iloc[rows, places].astype(object).fillna("")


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
        help="of text that is not Unicode, such as cp1252; or one for each file, with commas",
    )


def load_tables(
    paths: list[Path], args: argparse.Namespace, group: str | None = None, by_reference: bool = False
) -> Tables | None:
    """None if the paths are not tables. Only to be ranked `by_reference` must they share all columns."""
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
    encodings = args.encoding.split(",") if args.encoding else [None]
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
        if any(list(columns_by_key(*named)) != [LINES_COLUMN] for named in frames.items()):
            raise ValueError(
                f"{lines} is read as one sentence a line, but another file as a table; name a table .csv "
                "or .tsv"
            )
    reading = Reading(
        ignored=[*args.ignore, *filter(None, [group])],
        categories=args.categories,
        conventions=Conventions(
            {"point": ".", "comma": ",", None: None}[args.decimal], args.dates, strict=True
        ),
        embed=SentenceEncoder(args.model, args.device) if args.features == "text" or args.model else None,
        by_reference=by_reference,
        unshared_allowed=not by_reference,
    )
    try:
        table = pooled_table(frames, reading)
    except ValueError as error:
        message = str(error).replace(f"{group!r} to ignore", f"{group!r} to group by")
        raise ValueError(message + " with --ignore" * message.endswith(" out")) from None
    notes = [note for frame in frames.values() for note in frame.attrs.get("notes", ())]
    if isinstance(reading.embed, SentenceEncoder) and not reading.embed.was_used:
        notes.append("No column holds free text, so no sentence model was used.")
    return Tables(table, frames, notes)
