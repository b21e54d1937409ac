"""Data frames as one table of columns, and as rows of numbers."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._engine.task import spans
from .._frames import column_keys, columns_by_key, is_frame, matched_columns, named_keys
from .cells import Conventions
from .columns import Column
from .encoding import LEAST_WIDTH, Embed, comparable_cells, content_of, features_of
from .roles import give_roles
from .threads import Result, in_threads
from .values import read_column

SHARED_WIDTH = 512  # of the features for the kernel, between all columns
CACHED_ENTRIES = 1 << 18
WHY = {
    "clock": "its times hardly overlap, as a clock's do, so only its blanks and repeats are compared",
    "identifier": "it is an identifier, so only its blanks, repeats and common words are compared",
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
    by_reference: bool  # The first set alone decides the encoding.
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

    def map(self, work: Callable[..., Result], *arguments: Iterable[Any]) -> list[Result]:
        """`work(column, ...)` for each column."""
        costs = [len(column.vectors.weights if column.vectors else column.numbers) for column in self.columns]
        return in_threads(work, self.columns, *arguments, rows=sum(self.counts), costs=costs)

    def fitted_sizes(self, column: Column) -> np.ndarray:
        return column.set_sizes[0] if self.by_reference else column.sizes

    @functools.cached_property
    def features(self) -> list[np.ndarray]:
        """For each column, those of each value."""
        width = max(LEAST_WIDTH, SHARED_WIDTH // len(self.columns))
        return self.map(lambda column: features_of(column, self.fitted_sizes(column), width))

    def take(self, rows: Tensor, names: Sequence[str] | None = None) -> Tensor:
        """For a kernel: these of all sets' rows, by all columns or by some."""
        chosen = range(len(self.columns)) if names is None else map(self.names.index, names)
        blocks = [(self.features[index], self.columns[index].codes) for index in chosen]
        taken = np.empty((len(rows), sum(block.shape[1] for block, _ in blocks)), np.float32)

        def fill(span: slice) -> None:
            places = rows[span].numpy()
            np.concatenate([block.take(codes.take(places), 0) for block, codes in blocks], 1, out=taken[span])

        in_threads(fill, spans(len(rows), max(1024, CACHED_ENTRIES // taken.shape[1])), rows=len(rows))
        return torch.from_numpy(taken)

    def rows(self) -> tuple[Tensor, ...]:
        return self.take(torch.arange(sum(self.counts), device="cpu")).split(self.counts)

    def cells(self) -> tuple[Tensor, ...]:
        """Each set's rows with one number for each cell, to find copies by. Identifiers do not count."""
        cells = self.map(lambda column: comparable_cells(column, self.fitted_sizes(column)))
        cells = [each for each, column in zip(cells, self.columns, strict=True) if not column.role] or cells
        return torch.from_numpy(np.stack(cells, 1)).float().split(self.counts)


@np.errstate(all="ignore")
def pooled_table(named: dict[str, Any], reading: Reading) -> Table:
    frames = {owner: columns_by_key(owner, frame) for owner, frame in named.items()}
    as_written = named_keys(reading.categories, frames, "read as categories")
    matched, unshared = matched_columns(frames, reading.ignored, reading.unshared_allowed)
    conventions = reading.conventions._replace(coarsest=not reading.by_reference)
    firsts = [next(iter(series.values())) for series in matched.values()]
    columns = in_threads(
        lambda key: read_column(matched[key], conventions, key in as_written),
        matched,
        rows=len(firsts[0]),
        costs=[each.nbytes for each in firsts],
    )
    table = Table(columns, reading.by_reference, unshared)
    open_columns = [column for column, key in zip(columns, matched, strict=True) if key not in as_written]
    give_roles(open_columns, reading.by_reference)
    for column in open_columns:
        if not column.role:
            column.vectors = content_of(column, table.fitted_sizes(column), reading.embed)
    return table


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
