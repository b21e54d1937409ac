"""The Inception Score."""

from typing import NamedTuple

import torch

from .._checks import check_count
from .._inputs import Array, Seed, check_finite, random_source, sample_sets, shuffled


class InceptionScore(NamedTuple):
    """What `inception_score` returns: the mean over the splits, and their standard deviation."""

    value: float
    std: float


@torch.no_grad()
def inception_score(logits: Array, *, splits: int = 10, seed: Seed = None) -> InceptionScore:
    """exp E[KL(p(y | x) ‖ p(y))] within each of some equal splits, as in Salimans et al. (2016).

    Args:
        logits: A classifier's outputs before the softmax, of shape (n, classes).
        splits: How many. Each takes consecutive rows.
        seed: An integer or a `torch.Generator` to shuffle the rows with first. Give one if they are sorted
            by class, as a split would then hold few classes.

    Returns:
        `value`, from 1 to the number of classes, and `std`.

    Raises:
        ValueError: For fewer rows than splits, a single class, NaN or infinity.

    Example:
        >>> round(fastmmd.inception_score(50 * torch.eye(4).repeat(10, 1)).value, 4)
        4.0
    """
    check_count("splits", splits, least=1)
    rows = sample_sets(0, logits=logits)[0][0][0]
    check_finite(logits=rows)
    if len(rows) < splits or rows.shape[1] < 2:
        raise ValueError(
            f"logits has {len(rows)} rows of {rows.shape[1]} classes, but needs two classes or more, "
            f"and a row for each of splits={splits}"
        )
    if seed is not None:
        rows = rows[shuffled(len(rows), random_source(seed)).to(rows.device)]
    scores = []
    for index in range(splits):
        shares = rows[index * len(rows) // splits : (index + 1) * len(rows) // splits].double().softmax(1)
        marginal = torch.special.entr(shares.mean(0)).sum()
        conditional = torch.special.entr(shares).sum(1).mean()
        scores.append((marginal - conditional).exp())
    std, mean = torch.std_mean(torch.stack(scores), correction=0)
    return InceptionScore(mean.item(), std.item())
