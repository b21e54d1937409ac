"""Data frames as rows of numbers in which every column counts alike.

All scaling uses the pooled rows and not which set they are from, so a permutation test stays exact.
"""

import math
import re
import unicodedata
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

MOST_CATEGORIES, LEAST_CATEGORY_ROWS = 64, 5  # Rarer ones are counted together.
MANY_VALUES = 20  # from which text that seldom repeats is an identifier, or free text
POLYNOMIALS = 6
IDENTIFIER = re.compile(
    r"(^|[\W_])(id|uuid|key|index|idx|row|no|nr|number)$|^id[\W_]|^unnamed|^$", re.IGNORECASE
)


@dataclass(frozen=True)
class Table:
    names: list[str]
    left_out: dict[str, str]  # with the reason
    counts: list[int]  # of each frame's rows
    values: list[np.ndarray]  # of each column: floats with NaN for missing ones, or the numbers of categories

    def rows(self) -> tuple[Tensor, ...]:
        """Each frame for a kernel: numbers by their normal scores, and categories as one-hot columns."""
        return torch.cat([_scaled(torch.from_numpy(column)) for column in self.values], 1).split(self.counts)

    def scores(self) -> tuple[Tensor, ...]:
        """Each frame for tests of single columns, which take `score_widths` of these each."""
        return torch.cat([_scores(torch.from_numpy(column)) for column in self.values], 1).split(self.counts)

    def score_widths(self) -> list[int]:
        return [
            POLYNOMIALS + 1 if column.dtype.kind == "f" else int(column.max()) + 1 for column in self.values
        ]


def is_frame(value: Any) -> bool:
    return any(kind.__module__.partition(".")[0] in ("pandas", "polars") for kind in type(value).__mro__)


def as_rows(**named: Any) -> tuple[dict[str, Any], Table | None]:
    """Arrays as they are, or frames as tensors, with their table."""
    if isinstance(table := next(iter(named.values())), Table):
        return dict(zip(named, table.rows(), strict=True)), table
    frames = [name for name, value in named.items() if is_frame(value)]
    if not frames:
        return named, None
    if len(frames) < len(named):
        raise TypeError(
            f"{frames[0]} is a data frame, so {' and '.join(named)} must all be frames, with the same columns"
        )
    table = pooled_table(named)
    if table.left_out:
        listed = "; ".join(f"{name!r} ({why})" for name, why in table.left_out.items())
        warnings.warn(f"fastmmd leaves out these columns: {listed}", stacklevel=4)
    return dict(zip(named, table.rows(), strict=True)), table


def column_key(name: Any) -> str:
    return " ".join(unicodedata.normalize("NFC", str(name)).casefold().split())


def pooled_table(named: dict[str, Any], ignored: tuple[str, ...] = ()) -> Table:
    frames = {owner: _by_name(owner, frame) for owner, frame in named.items()}
    if unknown := [
        name for name in ignored if not any(column_key(name) in frame for frame in frames.values())
    ]:
        raise ValueError(f"there is no column {unknown[0]!r} to ignore")
    skipped, (first, columns) = set(map(column_key, ignored)), next(iter(frames.items()))
    for owner, frame in frames.items():
        for has, lacks, extra in (
            (first, owner, _extra(columns, frame, skipped)),
            (owner, first, _extra(frame, columns, skipped)),
        ):
            if extra:
                raise ValueError(
                    f"{has} has the columns {extra}, which {lacks} lacks; rename them, or leave them out"
                )
    names, values, left_out = [], [], {}
    for key, column in columns.items():
        if key not in skipped and all(key in frame for frame in frames.values()):
            found = _pooled_column(str(column.name), {owner: frame[key] for owner, frame in frames.items()})
            if isinstance(found, str):
                left_out[str(column.name)] = found
            else:
                names.append(str(column.name))
                values.append(found)
    if not names:
        raise ValueError(f"no column is left to compare; left out: {', '.join(map(repr, left_out)) or 'all'}")
    return Table(names, left_out, [len(next(iter(frame.values()))) for frame in frames.values()], values)


def _extra(frame: dict[str, Any], other: dict[str, Any], skipped: set[str]) -> str:
    """A column without a name is a saved index, which only one of two files may have."""
    keys = [key for key in frame if key not in other and key not in skipped and not key.startswith("unnamed")]
    return ", ".join(repr(str(frame[key].name)) for key in keys)


def _by_name(owner: str, frame: Any) -> dict[str, Any]:
    frame = frame.collect() if type(frame).__name__ == "LazyFrame" else frame
    frame = frame.to_pandas() if type(frame).__module__.startswith("polars") else frame
    frame = frame.to_frame("value") if frame.ndim == 1 else frame
    if 0 in frame.shape:
        raise ValueError(
            f"{owner} is empty, with shape {frame.shape}; it needs at least one row and one column"
        )
    keys = [column_key(name) for name in frame.columns]
    if repeated := [key for key, count in Counter(keys).items() if count > 1]:
        raise ValueError(f"{owner} has more than one column named {repeated[0]!r}; rename one")
    return {key: frame.iloc[:, index] for index, key in enumerate(keys)}


def _kind(column: Any) -> str | None:
    import pandas as pd

    if column.isna().all():
        return None
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "categories"
    found = pd.api.types.infer_dtype(column, skipna=True)
    if found.startswith(("date", "period")):
        return "dates"
    numeric = found in ("integer", "floating", "mixed-integer-float", "decimal", "boolean")
    return "numbers" if numeric else "durations" if found.startswith("timedelta") else "categories"


def _numbers(column: Any, kind: str) -> np.ndarray:
    import pandas as pd

    if kind == "dates":
        column = column.dt.to_timestamp() if isinstance(column.dtype, pd.PeriodDtype) else column
        column = pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")
    return (column if kind == "numbers" else pd.to_timedelta(column).dt.total_seconds()).to_numpy(
        float, na_value=np.nan
    )


def _pooled_column(name: str, parts: dict[str, Any]) -> np.ndarray | str:
    """Its values, or why it is left out."""
    import pandas as pd

    kinds = {owner: kind for owner, part in parts.items() if (kind := _kind(part))}
    if not kinds:
        return "it is empty"
    if len(set(kinds.values())) > 1:
        held = " but ".join(f"{kind} in {owner}" for owner, kind in kinds.items())
        raise ValueError(f"the column {name!r} holds {held}; give it one type, or leave it out")
    kind = next(iter(kinds.values()))
    if kind != "categories":
        each = [
            _numbers(part, kind) if owner in kinds else np.full(len(part), np.nan)
            for owner, part in parts.items()
        ]
        if kind == "numbers" and _is_identifier(name, each):
            return "an identifier"
        if kind != "dates" and any(part.dtype == np.float32 for part in parts.values()):
            each = [part.astype(np.float32).astype(float) for part in each]  # so that equal values stay equal
        return np.concatenate(each)
    text = pd.concat(
        [part.astype(object).map(str, na_action="ignore") for part in parts.values()], ignore_index=True
    )
    codes, distinct = pd.factorize(text, sort=True, use_na_sentinel=False)
    sizes, present = np.bincount(codes), int(text.notna().sum())
    if (
        len(distinct) > MANY_VALUES
        and (sizes <= len(parts)).sum() * len(parts) > 0.8 * present
        and 3 * len(distinct) > present
    ):
        return "an identifier or free text"
    places = np.argsort(np.argsort(-sizes, kind="stable"))
    return np.minimum(places, min(MOST_CATEGORIES, max(1, int((sizes >= LEAST_CATEGORY_ROWS).sum()))))[codes]


def _is_identifier(name: str, parts: list[np.ndarray]) -> bool:
    """Whole numbers that never repeat, and either count up or are named like an identifier."""
    parts = [part[~np.isnan(part)] for part in parts]
    if not all(len(part) and (part % 1 == 0).all() and len(np.unique(part)) == len(part) for part in parts):
        return False
    pooled = np.unique(np.concatenate(parts))
    counts_up = all(np.ptp(part) == len(part) - 1 for part in parts) or np.ptp(pooled) == len(pooled) - 1
    return bool(
        IDENTIFIER.search(name) or name.endswith(("Id", "ID")) or (counts_up and len(pooled) > MANY_VALUES)
    )


def _ranks(column: Tensor) -> tuple[Tensor, Tensor]:
    """Mid-ranks in (0, 1) among the values that are present, and which are missing."""
    missing = column.isnan()
    ordered = column[~missing].sort().values
    ends = torch.searchsorted(ordered, column) + torch.searchsorted(ordered, column, right=True)
    return torch.where(missing, 0.5, ends.double() / (2 * len(ordered))), missing


def _unit_variance(columns: Tensor) -> Tensor:
    centred = columns - columns.mean(0)
    return (centred / centred.square().mean(0).sum().sqrt().clamp(min=1e-9)).float()


def _scaled(column: Tensor) -> Tensor:
    if not column.is_floating_point():
        return _unit_variance(torch.nn.functional.one_hot(column).float())
    ranks, missing = _ranks(column)
    scores = torch.special.ndtri(ranks)[:, None]
    return _unit_variance(torch.cat([scores, 2 * missing[:, None]], 1) if missing.any() else scores)


def _scores(column: Tensor) -> Tensor:
    """Features whose mean's squared length is Pearson's χ², or for numbers the Anderson–Darling statistic."""
    if not column.is_floating_point():
        hot = torch.nn.functional.one_hot(column).float()
        return (hot - hot.mean(0)) / hot.mean(0).clamp(min=1e-9).sqrt()
    ranks, missing = _ranks(column)
    terms = [
        torch.special.legendre_polynomial_p(2 * ranks - 1, j) * math.sqrt((2 * j + 1) / (j * (j + 1)))
        for j in range(1, POLYNOMIALS + 1)
    ]
    present = torch.stack(terms, 1)
    present = torch.where(missing[:, None], 0, present - present[~missing].mean(0))
    return torch.cat([_unit_variance(present), _unit_variance(missing[:, None].double()) / 2**0.5], 1)


def columns_named(frame: Any, names: list[str]) -> Any:
    """These columns of a pandas frame, whatever the case of its own names."""
    keys = [column_key(name) for name in frame.columns]
    return frame.iloc[:, [keys.index(column_key(name)) for name in names]]
