"""Data frames as one table of columns, and as rows of numbers."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._frames import column_keys, columns_by_key, is_frame, matched_columns, named_keys
from .cells import Conventions
from .columns import Column, read_column
from .encoding import LEAST_WIDTH, Embed, comparable_cells, content_of, features_of
from .roles import give_roles

SHARED_WIDTH = 512  # of the features for the kernel, between all columns
WHY = {
    "clock": "its times hardly overlap, as a clock's do, so only its blanks and repeats are compared",
    "identifier": "it is an identifier, so only its blanks and repeats are compared",
}


class Reading(NamedTuple):
    ignored: Sequence[str] = ()
    categories: Sequence[str] = ()  # whose cells are labels, as written
    conventions: Conventions = Conventions()
    embed: Embed | None = None  # for sentences, in place of their n-grams
    by_reference: bool = False  # The first set alone decides the encoding.
    unshared_allowed: bool = False


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    fitted: int  # So many of the first rows decide the encoding.
    unshared: dict[str, str]  # the columns that only one set has, with that set's name

    @property
    def counts(self) -> list[int]:
        return self.columns[0].counts

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def partly_compared(self) -> dict[str, str]:
        return {column.name: WHY[column.role] for column in self.columns if column.role}

    def notes(self, with_partial: bool = True) -> list[str]:
        notes = list(self.partly_compared.items()) if with_partial else []
        for column in self.columns:
            if column.blanks:
                listed = ", ".join(map(repr, column.blanks))
                notes.append(
                    (column.name, f"{listed} counts as blank, unless the column is read as categories")
                )
            if len(column.numbers) == 1:
                notes.append((column.name, "it is empty in every set"))
        return [f"{name!r}: {note}." for name, note in notes]

    @functools.cached_property
    def features(self) -> tuple[Tensor, list[int]]:
        """The rows of all sets for a kernel, and how many of the features each column has."""
        width = max(LEAST_WIDTH, SHARED_WIDTH // len(self.columns))
        blocks = [features_of(column, self.fitted, width) for column in self.columns]
        widths = [block.shape[1] for block in blocks]
        # NumPy asks for large pages, and a table this size spends more time on small ones than on its values.
        features = torch.from_numpy(np.empty((sum(self.counts), sum(widths)), np.float32))
        for column, block, target in zip(self.columns, blocks, features.split(widths, 1), strict=True):
            target.copy_(block.index_select(0, torch.from_numpy(column.codes)))
        return features, widths

    def rows(self, names: Sequence[str] | None = None) -> tuple[Tensor, ...]:
        """Each set's rows, of all columns or of some."""
        features, widths = self.features
        if names is not None:
            blocks = dict(zip(self.names, features.split(widths, 1), strict=True))
            features = torch.cat([blocks[name] for name in names], 1)
        return features.split(self.counts)

    def cells(self) -> tuple[Tensor, ...]:
        """Each set's rows with one number for each cell, to find copies by. Identifiers do not count."""
        columns = [column for column in self.columns if not column.role] or self.columns
        cells = np.stack([comparable_cells(column, self.fitted) for column in columns], 1)
        return torch.from_numpy(cells).float().split(self.counts)


@np.errstate(all="ignore")  # A cell may be infinite.
def pooled_table(named: dict[str, Any], reading: Reading) -> Table:
    frames = {owner: columns_by_key(owner, frame) for owner, frame in named.items()}
    as_written = named_keys(reading.categories, frames, "read as categories")
    matched, unshared = matched_columns(frames, reading.ignored, reading.unshared_allowed)
    conventions = reading.conventions._replace(coarsest=not reading.by_reference)
    columns = [read_column(series, conventions, key in as_written) for key, series in matched.items()]
    open_columns = [column for column, key in zip(columns, matched, strict=True) if key not in as_written]
    give_roles(open_columns, reading.by_reference)
    fitted = columns[0].counts[0] if reading.by_reference else len(columns[0].codes)
    for column in open_columns:
        if not column.role:
            sizes = np.bincount(column.codes[:fitted], minlength=len(column.numbers))
            column.vectors = content_of(column, sizes, reading.embed)
    return Table(columns, fitted, unshared)


def group_labels(named: dict[str, Any], name: str) -> tuple[np.ndarray, ...]:
    """A number for each row of each set, by its cell in a column."""
    series = {}
    for owner, frame in named.items():
        columns = columns_by_key(owner, frame)
        if not (keys := [key for key in column_keys(name) if key in columns]):
            raise ValueError(f"{owner} has no column {name!r} to group by")
        series[owner] = columns[keys[0]]
    return groups_of(read_column(series, Conventions(), as_written=True))


def groups_of(column: Column) -> tuple[np.ndarray, ...]:
    """Each blank cell is a group of its own."""
    alone = len(column.numbers) + np.arange(len(column.codes))
    return tuple(column.of_sets(np.where(column.codes > 0, column.codes, alone)))


def encoded_table(named: dict[str, Any], **reading: Any) -> Table | None:
    """None if the sets are arrays."""
    frames = [name for name, value in named.items() if is_frame(value)]
    if not frames:
        return None
    if len(frames) < len(named):
        raise TypeError(
            f"{frames[0]} is a data frame, so {' and '.join(named)} must all be frames, with the same columns"
        )
    table = pooled_table(named, Reading(**reading))
    if table.partly_compared:
        listed = "; ".join(f"{name!r} ({why})" for name, why in table.partly_compared.items())
        warnings.warn(f"fastmmd leaves out the values of these columns: {listed}", stacklevel=3)
    return table


def as_rows(**named: Any) -> dict[str, Any]:
    """Arrays as they are, and frames encoded as tensors."""
    table = encoded_table(named)
    return named if table is None else dict(zip(named, table.rows(), strict=True))
