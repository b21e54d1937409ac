"""Data frames at the door: as their values for the losses, and encoded as a table for the tests."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._tables.table import Table, as_pandas, matched_columns, pooled_table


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


def encoded_table(named: dict[str, Any], ignored: Sequence[str] = ()) -> Table | None:
    """None if the sets are arrays."""
    frames = [name for name, value in named.items() if is_frame(value)]
    if frames and len(frames) < len(named):
        raise TypeError(
            f"{frames[0]} is a data frame, so {' and '.join(named)} must all be frames, with the same columns"
        )
    return pooled_table(named, ignored) if frames else None


def warn_of_partly_compared(table: Table | None) -> None:
    if table is not None and table.partly_compared:
        listed = "; ".join(f"{name!r} ({why})" for name, why in table.partly_compared.items())
        warnings.warn(f"fastmmd leaves out the values of these columns: {listed}", stacklevel=3)


def as_rows(**named: Any) -> dict[str, Any]:
    """Arrays as they are, and frames encoded as tensors."""
    warn_of_partly_compared(table := encoded_table(named))
    return named if table is None else dict(zip(named, table.rows(), strict=True))
