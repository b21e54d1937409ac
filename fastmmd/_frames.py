"""Data frames at the door: their columns matched by name, and their numbers as arrays."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

MOST_COLUMNS = 5000


def as_pandas(frame: Any) -> Any:
    frame = frame.collect() if type(frame).__name__ == "LazyFrame" else frame
    frame = frame.to_pandas() if type(frame).__module__.startswith("polars") else frame
    return frame.to_frame("value") if frame.ndim == 1 else frame


def column_key(name: Any) -> str:
    return " ".join(unicodedata.normalize("NFC", str(name)).casefold().split())


def columns_by_key(owner: str, frame: Any) -> dict[str, Any]:
    frame = as_pandas(frame)
    if 0 in frame.shape:
        raise ValueError(
            f"{owner} is empty, with shape {frame.shape}; it needs at least one row and one column"
        )
    check_width(owner, frame.shape[1])
    keys = [column_key(name) for name in frame.columns]
    if repeated := [key for key, count in Counter(keys).items() if count > 1]:
        raise ValueError(f"{owner} has more than one column named {repeated[0]!r}; rename one")
    return {key: series for key, (_, series) in zip(keys, frame.items(), strict=True)}


def check_width(owner: str, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise ValueError(
            f"{owner} has {columns:,} columns, past the limit of {MOST_COLUMNS:,} for a table; pass its "
            "numbers as an array"
        )


def matched_columns(named: dict[str, Any], ignored: Sequence[str] = ()) -> dict[str, dict[str, Any]]:
    """For each column's key, its series in each set. All sets must have the same columns."""
    frames = {owner: columns_by_key(owner, frame) for owner, frame in named.items()}
    check_named(ignored, frames, "ignore")
    skipped = set(map(column_key, ignored))
    first, columns = next(iter(frames.items()))
    for owner in frames:
        for has, lacks in ((first, owner), (owner, first)):
            # A column without a name is a saved index, which only one of two files may have.
            extra = [
                key
                for key in frames[has]
                if key not in frames[lacks] and key not in skipped and not key.startswith("unnamed")
            ]
            if extra:
                listed = ", ".join(repr(str(frames[has][key].name)) for key in extra)
                raise ValueError(
                    f"{has} has the columns {listed}, which {lacks} lacks; rename them, or leave them out"
                )
    shared = [key for key in columns if key not in skipped and all(key in frame for frame in frames.values())]
    if not shared:
        raise ValueError("no column is left to compare")
    return {key: {owner: frame[key] for owner, frame in frames.items()} for key in shared}


def check_named(names: Sequence[str], frames: dict[str, dict[str, Any]], purpose: str) -> None:
    for name in names:
        if not any(column_key(name) in frame for frame in frames.values()):
            raise ValueError(f"there is no column {name!r} to {purpose}")


def is_frame(value: Any) -> bool:
    return any(kind.__module__.partition(".")[0] in ("pandas", "polars") for kind in type(value).__mro__)


def holds_numbers(frame: Any) -> bool:
    return all(dtype.kind in "biuf" for dtype in as_pandas(frame).dtypes)


def frame_values(name: str, frame: Any) -> np.ndarray:
    """A frame or series of numbers as an array. A series keeps its one axis, so that labels stay labels."""
    table = as_pandas(frame)
    for column, dtype in table.dtypes.items():
        if dtype.kind not in "biuf":
            raise TypeError(
                f"{name} must hold numbers, but its column {column!r} is {dtype}; only the tests encode "
                "other tables"
            )
    kinds = [np.dtype(getattr(dtype, "numpy_dtype", dtype)) for dtype in table.dtypes]
    missing = table.isna().to_numpy().any()
    dtype = np.result_type(*kinds, *([np.float32] if missing or not kinds else []))
    values = table.to_numpy(dtype, na_value=np.nan) if missing else table.to_numpy(dtype)
    return values[:, 0] if len(getattr(frame, "shape", (0, 0))) == 1 else values


def with_matched_columns(named: dict[str, Any]) -> dict[str, Any]:
    """The columns of later frames, in the order of the first frame's."""
    frames = {
        name: value
        for name, value in named.items()
        if is_frame(value) and len(getattr(value, "shape", (0, 0))) == 2
    }
    if len(frames) < 2:
        return named
    import pandas as pd

    matched = matched_columns(frames)
    return named | {
        name: pd.concat([series[name].reset_index(drop=True) for series in matched.values()], axis=1)
        for name in frames
    }
