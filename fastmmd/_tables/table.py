"""Data frames as one table, and as rows of numbers in which every column counts alike.

No scaling depends on which set a row is from, so a permutation test stays exact.
"""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._frames import check_named, column_key, columns_by_key, is_frame, matched_columns
from .columns import BLANK, Column, Typing, type_column

LEAST_CATEGORY_ROWS = 5
LEAST_WIDTH, SHARED_WIDTH = 16, 512  # Each column's features for the kernel: at least, and between them all.


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    counts: list[int]  # of each set's rows

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def partly_compared(self) -> dict[str, str]:
        return {column.name: column.note for column in self.columns if column.partial}

    def notes(self, with_partial: bool = True) -> list[str]:
        noted = [column for column in self.columns if column.note and (with_partial or not column.partial)]
        return [f"{column.name!r}: {column.note}." for column in noted]

    @functools.cached_property
    def features(self) -> tuple[Tensor, list[int]]:
        """The rows of all sets for a kernel, and how many of the features each column has."""
        width = max(LEAST_WIDTH, SHARED_WIDTH // len(self.columns))
        blocks = [_features(column, width) for column in self.columns]
        return torch.cat(blocks, 1), [block.shape[1] for block in blocks]

    def rows(self, names: Sequence[str] | None = None) -> tuple[Tensor, ...]:
        """Each set's rows, of all columns or of some."""
        features, widths = self.features
        if names is not None:
            features = torch.cat(
                [
                    block
                    for block, name in zip(features.split(widths, 1), self.names, strict=True)
                    if name in names
                ],
                1,
            )
        return features.split(self.counts)


def pooled_table(
    named: dict[str, Any],
    ignored: Sequence[str] = (),
    forced: dict[str, str] | None = None,
    typing: Typing | None = None,
) -> Table:
    """`forced` names the columns that are "categories" or "text", whatever they hold."""
    matched = matched_columns(named, ignored)
    kinds = {column_key(name): kind for name, kind in (forced or {}).items()}
    for name, kind in (forced or {}).items():
        check_named(
            [name], {"matched": matched | {column_key(other): {} for other in ignored}}, f"read as {kind}"
        )
    columns = [
        type_column(str(next(iter(series.values())).name), series, typing or Typing(), kinds.get(key))
        for key, series in matched.items()
    ]
    return Table(columns, [len(series) for series in next(iter(matched.values())).values()])


def group_labels(named: dict[str, Any], name: str) -> tuple[np.ndarray, ...]:
    """A number for each row of each set, by its cell in a column. Each blank cell is a group of its own."""
    frames = {owner: columns_by_key(owner, frame) for owner, frame in named.items()}
    for owner, frame in frames.items():
        if column_key(name) not in frame:
            raise ValueError(f"{owner} has no column {name!r} to group by")
    series = {owner: frame[column_key(name)] for owner, frame in frames.items()}
    column = type_column(name, series, Typing(), "categories")
    blank = np.array([label == BLANK for label in column.labels])[column.codes]
    labels = np.where(blank, len(column.labels) + np.arange(len(blank)), column.codes)
    return tuple(np.split(labels, np.cumsum([len(each) for each in series.values()])[:-1]))


def mid_ranks(numbers: np.ndarray) -> tuple[Tensor, Tensor]:
    """In (0, 1) among the values that are present, and which are missing."""
    missing = np.isnan(numbers)
    _, index, counts = np.unique(numbers[~missing], return_inverse=True, return_counts=True)
    ranks = np.full(len(numbers), 0.5)
    ranks[~missing] = ((np.cumsum(counts) - counts / 2) / max(1, len(index)))[index]
    return torch.from_numpy(ranks), torch.from_numpy(missing)


def unit_variance(features: Tensor) -> Tensor:
    """Centred, with a summed variance of 1, or of 0 if they are constant."""
    centred = features - features.mean(0)
    return centred.div_((torch.linalg.vector_norm(centred) / len(features) ** 0.5).clamp(min=1e-6)).float()


def row_vectors(column: Column) -> tuple[Tensor, Tensor | None]:
    """A column's vectors, and for text the index of each row's vector. Each entry of a list counts alike."""
    vectors = torch.from_numpy(column.vectors)
    if column.kind == "text":
        return vectors, torch.from_numpy(column.codes).long()
    return ((vectors - vectors.mean(0)) / vectors.std(0, correction=0).clamp(min=1e-300)).float(), None


def _random_directions(count: int, width: int) -> Tensor:
    signs = torch.randint(2, (count, width), generator=torch.Generator().manual_seed(0), device="cpu")
    return (2.0 * signs - 1) / width**0.5


def _features(column: Column, width: int) -> Tensor:
    """Numbers by their normal scores, vectors projected, and labels by one-hot or random directions."""
    blocks = []
    if column.numbers is not None:
        blocks.append(torch.special.ndtri(mid_ranks(column.numbers)[0])[:, None].float())
    if column.vectors is not None:
        vectors, index = row_vectors(column)
        vectors = (
            vectors.float()
            if vectors.shape[1] <= width
            else vectors.float() @ _random_directions(vectors.shape[1], width)
        )
        blocks.append(unit_variance(vectors if index is None else vectors[index]))
    sizes = np.bincount(column.codes, minlength=len(column.labels))
    if np.count_nonzero(sizes) > 1 and column.kind != "text":
        places = np.argsort(np.argsort(-sizes, kind="stable"))
        if (
            common := np.count_nonzero(sizes >= LEAST_CATEGORY_ROWS)
        ) < LEAST_WIDTH:  # The rare ones count as one.
            count = min(int(np.count_nonzero(sizes)), max(1, int(common)) + 1)
            directions = torch.eye(count, device="cpu")
            places = places.clip(max=count - 1)
        else:
            directions = _random_directions(len(sizes), LEAST_WIDTH)
        blocks.append(directions[torch.from_numpy(places[column.codes])] * (2**0.5 if blocks else 1))
    return unit_variance(torch.cat(blocks, 1)) if blocks else torch.zeros(len(column.codes), 1, device="cpu")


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
