"""How columns go together, and how rows do."""

import math

import numpy as np
import torch
from torch import Tensor

from .table import Table

MOST_ROWS, MOST_FEATURES, MOST_CANDIDATES = 20_000, 2048, 30
STRONG = 0.3  # a correlation between rows that makes false alarms likely


def most_changed_pair(table: Table) -> tuple[str, str] | None:
    """The two columns whose products of features differ most between the sets, relative to chance."""
    features, widths = table.features
    if len(widths) < 2:
        return None
    kept = max(1, MOST_FEATURES // len(widths))
    # A number's square shows relations that are not monotone.
    blocks = [
        (torch.cat([block, block.square()], 1) if block.shape[1] == 1 else block)[:, :kept]
        for block in features.split(widths, 1)
    ]
    owners = torch.repeat_interleave(torch.tensor([block.shape[1] for block in blocks], device="cpu"))
    moments, variance = [], torch.zeros((), device="cpu")
    for rows in torch.cat(blocks, 1).split(table.counts):
        rows = rows[:: math.ceil(len(rows) / MOST_ROWS)]
        rows = rows - rows.mean(0)
        moments.append(rows.T @ rows / len(rows))
        variance = variance + rows.square().T @ rows.square() / len(rows) ** 2
    squares = torch.where(variance > 0, (moments[0] - moments[1]).square() / variance - 1, 0)
    sums = squares.new_zeros(len(widths), len(squares)).index_add_(0, owners, squares)
    sizes = torch.bincount(owners).float()
    scores = (
        squares.new_zeros(len(widths), len(widths)).index_add_(1, owners, sums) / sizes.outer(sizes).sqrt()
    )
    first, second = sorted(divmod(int(scores.fill_diagonal_(-math.inf).argmax()), len(widths)))
    return table.names[first], table.names[second]


def lagged_correlations(sets: tuple[Tensor, ...]) -> Tensor:
    """Each feature's correlation between neighbouring rows; 0 where that could be chance, or sorting."""
    correlations = []
    for rows in sets:
        rows = rows[:MOST_ROWS].double()
        moved, steps = rows - rows.mean(0), rows.diff(dim=0)
        correlation = ((moved[1:] * moved[:-1]).sum(0) / moved.square().sum(0)).nan_to_num(0)
        # A rare value's two rows may be neighbours by chance, so the error comes from the products
        # themselves.
        error = (moved[1:] * moved[:-1]).square().sum(0).sqrt() / moved.square().sum(0)
        is_sorted = steps.sign().sum(0).abs() >= 0.9 * steps.sign().abs().sum(0)
        correlations.append(torch.where(is_sorted | ~(correlation > 4.5 * error), 0, correlation))
    return torch.stack(correlations).amax(0)


def sign_of_dependence(table: Table) -> str | None:
    """Why the rows do not look independent, if they do not."""
    features, widths = table.features
    measured = [
        index
        for index, column in enumerate(table.columns)
        if column.kind in ("numbers", "categories", "lists")
    ]
    leading = features[:, np.cumsum([0, *widths[:-1]])[measured]]
    names = [table.names[index] for index in measured]
    numbers = [table.columns[index].kind == "numbers" for index in measured]
    candidates = [
        column
        for column in table.columns
        if column.kind == "categories" and 10 <= len(column.labels) <= len(features) / 1.5
    ]
    for column in candidates[:MOST_CANDIDATES] if any(numbers) else ():
        codes = torch.from_numpy(column.codes).long()
        sizes = torch.bincount(codes).double()[:, None]
        values = leading[:, numbers].double()
        sums = values.new_zeros(len(sizes), values.shape[1]).index_add_(0, codes, values)
        explained = (sums.square() / sizes.clamp(min=1)).sum(0) / values.square().sum(0).clamp(min=1e-9)
        chance = (len(sizes) - 1) / (len(codes) - 1)
        excess = (explained - chance) / (1 - chance)
        # Categories that explain other columns are ordinary. They are groups if they also keep to one set.
        sides = [
            np.bincount(part, minlength=len(sizes)) > 0 for part in np.split(column.codes, [table.counts[0]])
        ]
        one_sided = sizes[torch.from_numpy(sides[0] != sides[1])].sum() / len(codes)
        if one_sided > 0.5 and excess.max() > max(
            STRONG, 5 * math.sqrt(2 * len(sizes)) / len(codes) / (1 - chance)
        ):
            return f"rows with the same {column.name!r} are alike"
    if measured and (correlations := lagged_correlations(leading.split(table.counts))).max() > STRONG:
        name = names[int(correlations.argmax())]
        return f"neighbouring rows are alike in {name!r} (correlation {correlations.max():.2f})"
    return None
