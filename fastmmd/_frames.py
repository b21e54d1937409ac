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


def column_keys(name: Any) -> tuple[str, str]:
    """With its inner spaces, and without. The first serves where they alone tell two names apart."""
    spaced = unicodedata.normalize("NFC", str(name)).casefold().strip()
    return spaced, "".join(spaced.split())


def columns_by_key(owner: str, frame: Any) -> dict[str, Any]:
    frame = as_pandas(frame)
    if 0 in frame.shape:
        raise ValueError(
            f"{owner} is empty, with shape {frame.shape}; it needs at least one row and one column"
        )
    check_width(owner, frame.shape[1])
    both = list(map(column_keys, frame.columns))
    alike = Counter(short for _, short in both)
    keys = [short if alike[short] == 1 else spaced for spaced, short in both]
    if repeated := [key for key, count in Counter(keys).items() if count > 1]:
        raise ValueError(f"{owner} has more than one column named {repeated[0]!r}; rename one")
    return {key: series for key, (_, series) in zip(keys, frame.items(), strict=True)}


def check_width(owner: str, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise ValueError(
            f"{owner} has {columns:,} columns, past the limit of {MOST_COLUMNS:,} for a table; pass its "
            "numbers as an array"
        )


def matched_columns(
    frames: dict[str, dict[str, Any]], ignored: Sequence[str] = (), unshared_allowed: bool = False
) -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
    """For each shared column's key, its series in each set; and for each other column's name, its set."""
    skipped = named_keys(ignored, frames, "ignore")
    shared = [key for key in next(iter(frames.values())) if all(key in frame for frame in frames.values())]
    known = skipped.union(shared)
    unshared: dict[str, str] = {}
    for owner, frame in frames.items():
        # A column without a name is a saved index, which only one of two files may have.
        extra = {
            key: str(each.name)
            for key, each in frame.items()
            if key not in known and not key.startswith("unnamed")
        }
        if extra and not unshared_allowed:
            lacks = next(other for other in frames if next(iter(extra)) not in frames[other])
            listed = ", ".join(map(repr, extra.values()))
            raise ValueError(
                f"{owner} has the columns {listed}, which {lacks} lacks; rename them, or leave them out"
            )
        unshared |= dict.fromkeys(extra.values(), owner)
    if skipped.issuperset(shared):
        raise ValueError(
            "no column is left to compare" if shared else f"{' and '.join(frames)} have no column in common"
        )
    return {
        key: {owner: frame[key] for owner, frame in frames.items()} for key in shared if key not in skipped
    }, unshared


def named_keys(names: Sequence[str], frames: dict[str, dict[str, Any]], purpose: str) -> set[str]:
    keys = set()
    for name in names:
        found = {next((key for key in column_keys(name) if key in frame), None) for frame in frames.values()}
        if found == {None}:
            raise ValueError(f"there is no column {name!r} to {purpose}")
        keys |= {key for key in found if key is not None}
    return keys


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

    matched, _ = matched_columns({owner: columns_by_key(owner, frame) for owner, frame in frames.items()})
    return named | {
        name: pd.concat([series[name].reset_index(drop=True) for series in matched.values()], axis=1)
        for name in frames
    }
