"""How columns go together."""

import math

import torch

from .table import Table

MOST_ROWS, MOST_FEATURES = 20_000, 2048


def most_changed_pair(table: Table) -> tuple[str, str] | None:
    """The two columns whose products of features differ most between the sets, relative to chance."""
    widths = [block.shape[1] for block in table.features]
    if len(widths) < 2:
        return None
    n, m = table.counts
    sampled = [
        torch.arange(start, start + count, math.ceil(count / MOST_ROWS), device="cpu")
        for start, count in ((0, n), (n, m))
    ]
    kept = max(1, MOST_FEATURES // len(widths))
    # A number's square shows relations that are not monotone.
    blocks = [
        (torch.cat([block, block.square()], 1) if block.shape[1] == 1 else block)[:, :kept]
        for block in table.take(torch.cat(sampled)).split(widths, 1)
    ]
    owners = torch.repeat_interleave(torch.tensor([block.shape[1] for block in blocks], device="cpu"))
    moments, variance = [], torch.zeros((), device="cpu")
    for rows in torch.cat(blocks, 1).split(list(map(len, sampled))):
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
