"""How near generated rows lie to real ones: neighbours, precision and recall, and the Fréchet distance."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._checks import check_count, check_dense
from .._engine.neighbours import ball_counts, nearest_rows
from .._engine.ops import multiply
from .._engine.task import Options
from .._inputs import Array, check_finite, check_options, one_or_two_sets, sample_sets
from .._losses.bandwidths import median_sigma
from .._losses.mmd import check_two_rows

COVARIANCE_ENTRIES, ROWS_AT_ONCE = 1 << 28, 4096
TIE_BREAK = 1e-4  # of the median distance; much less, and float64 would lose it beside a distance


class Neighbours(NamedTuple):
    """What `nearest` returns: two (n, k) tensors, nearest first."""

    distances: Tensor
    indices: Tensor


class PrecisionRecall(NamedTuple):
    """What `precision_recall` returns: four floats."""

    precision: float
    recall: float
    density: float
    coverage: float


@torch.no_grad()
def nearest(
    a: Array, b: Array | None = None, *, k: int = 1, backend: str = "auto", precision: str = "float32"
) -> Neighbours:
    """Each row's `k` nearest rows by Euclidean distance, in memory linear in the rows.

    Distances come from float64 differences, so they are exact for offsets, near copies and duplicates.

    Args:
        a: The queries, of shape (n, ...).
        b: The rows to search, of shape (m, ...). Without it, the other rows of `a`.
        k: How many neighbours.
        backend, precision: See `mmd2`.

    Returns:
        `distances` and `indices`, each (n, k), nearest first. They carry no gradient.

    Raises:
        ValueError: If there are fewer than `k` rows to search, or the data hold NaN or infinity.

    Example:
        >>> fastmmd.nearest(torch.tensor([0.0, 9.0]), torch.tensor([8.0, 2.0, 5.0])).indices
        tensor([[1],
                [0]])
    """
    check_count("k", k, least=1)
    sets, layout = one_or_two_sets(0, a, b)
    check_finite(**dict(zip("ab", sets, strict=False)))
    if k > (available := sets[-1].shape[1] - (b is None)):
        raise ValueError(
            f"k={k}, but there are only {available} {'other rows in a' if b is None else 'rows in b'}"
        )
    squares, indices = nearest_rows(
        sets[0][0], None if b is None else sets[1][0], int(k), check_options(backend, precision)
    )
    return Neighbours(layout.restore(squares.sqrt(), *squares.shape), indices.to(layout.device))


@torch.no_grad()
def precision_recall(
    real: Array, generated: Array, *, neighbours: int = 5, backend: str = "auto", precision: str = "float32"
) -> PrecisionRecall:
    """Precision and recall (Kynkäänniemi et al., 2019), and density and coverage (Naeem et al., 2020).

    Each row has a ball that reaches to its `neighbours`-th nearest row of its own set; the edge is outside.
    Where a set repeats rows, ties are broken as if each row had one more coordinate, tiny and seeded.
    All four scores depend on the numbers of rows, so compare models at equal numbers. Memory is linear.

    Args:
        real, generated: Features of shape (n, ...) and (m, ...).
        neighbours: Sets the size of the balls.
        backend, precision: See `mmd2`.

    Returns:
        `precision`, the share of generated rows inside a real ball; `recall`, the share of real rows inside a
        generated ball; `density`, the mean number of real balls around a generated row, over `neighbours`;
        and `coverage`, the share of real balls that hold a generated row.

    Raises:
        ValueError: If a set has no more rows than `neighbours`, or holds NaN or infinity.

    Example:
        >>> real = torch.randn(200, 4)
        >>> fastmmd.precision_recall(real, real + 100)
        PrecisionRecall(precision=0.0, recall=0.0, density=0.0, coverage=0.0)
    """
    check_count("neighbours", neighbours, least=1)
    options = check_options(backend, precision)
    sets, _ = sample_sets(0, real=real, generated=generated)
    check_finite(real=sets[0], generated=sets[1])
    for name, rows in zip(("real", "generated"), sets, strict=True):
        if rows.shape[1] <= neighbours:
            raise ValueError(
                f"neighbours={neighbours} needs more rows than that in {name}, got {rows.shape[1]}"
            )
    return Balls(sets[0][0], int(neighbours), options).scores(sets[1][0])


class Balls:
    """The real rows' balls, for a caller that may score several sets against them."""

    def __init__(self, real: Tensor, neighbours: int, options: Options) -> None:
        self.real, self.neighbours, self.options = real, neighbours, options
        self.squares = self._nearest_squares(real)

    def _nearest_squares(self, rows: Tensor) -> Tensor:
        return nearest_rows(rows, None, self.neighbours, self.options)[0]

    def scores(self, generated: Tensor) -> PrecisionRecall:
        sets, squares = [self.real, generated], [self.squares, self._nearest_squares(generated)]
        if not all(each[:, 0].all() for each in squares):
            sets = _with_ties_broken(sets)
            squares = list(map(self._nearest_squares, sets))
        counts = ball_counts(sets[0], sets[1], squares[0][:, -1], squares[1][:, -1], self.options)
        return _shares(*counts, self.neighbours)


def _with_ties_broken(sets: list[Tensor]) -> list[Tensor]:
    """Each row gets one more coordinate, tiny and random. A repeated row's ball would else hold nothing."""
    source, size = torch.Generator().manual_seed(0), TIE_BREAK * median_sigma(sets[0], sets[1]).item()
    draws = (torch.rand(len(rows), 1, generator=source, dtype=torch.float64, device="cpu") for rows in sets)
    return [torch.cat([rows, (size * more).to(rows)], 1) for rows, more in zip(sets, draws, strict=True)]


def _shares(held: Tensor, generated_inside: Tensor, real_inside: Tensor, neighbours: int) -> PrecisionRecall:
    shares = [counts.count_nonzero().item() / len(counts) for counts in (generated_inside, real_inside, held)]
    density = generated_inside.sum().item() / (neighbours * len(generated_inside))
    return PrecisionRecall(precision=shares[0], recall=shares[1], density=density, coverage=shares[2])


@torch.no_grad()
def frechet_distance(a: Array, b: Array, *, backend: str = "auto", precision: str = "float32") -> Tensor:
    """‖μ_a − μ_b‖² + tr(Σ_a + Σ_b − 2 (Σ_a Σ_b)^½), with covariances over n − 1: the formula of FID.

    It is worked out in float64, with no matrix square root, so singular covariances need no jitter. It is
    biased upward for few rows, so compare models at equal numbers.

    Args:
        a, b: Features of shape (n, ...) and (m, ...).
        backend, precision: See `mmd2`.

    Returns:
        A scalar tensor, with no gradient.

    Raises:
        ValueError: For a set of one row, NaN or infinity, or more than 16,384 of both rows and features.

    Example:
        >>> fastmmd.frechet_distance(torch.tensor([0.0, 2.0]), torch.tensor([3.0, 5.0]))
        tensor(9.)
    """
    options = check_options(backend, precision)
    sets, layout = sample_sets(0, a=a, b=b)
    check_finite(a=sets[0], b=sets[1])
    check_two_rows("frechet_distance", a=sets[0], b=sets[1])
    return layout.restore(
        frechet_between(moments(sets[0][0], options), moments(sets[1][0], options), options)
    )


def moments(rows: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """The float64 mean, and a factor F whose FᵀF is the covariance."""
    check_dense("frechet_distance", min(rows.shape) * rows.shape[1], "use fewer features", COVARIANCE_ENTRIES)
    parts = rows.split(ROWS_AT_ONCE)
    mean = torch.stack([part.sum(0, dtype=torch.float64) for part in parts]).sum(0) / len(rows)
    if len(rows) <= rows.shape[1]:
        return mean, (rows - mean) / math.sqrt(len(rows) - 1)
    covariance = mean.new_zeros(len(mean), len(mean))
    for part in parts:
        moved = (part - mean)[None]
        covariance += multiply(moved.mT, moved, options)[0]
    return mean, factor_of(covariance / (len(rows) - 1))


def factor_of(covariance: Tensor) -> Tensor:
    variances, directions = torch.linalg.eigh(covariance)
    # Rounding turns zero variances into noise, whose roots would show.
    variances = torch.where(variances > 8 * torch.finfo(torch.float64).eps * variances[-1], variances, 0)
    return (directions * variances.sqrt()).T


def frechet_between(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor], options: Options) -> Tensor:
    """tr (Σ_a Σ_b)^½ is the nuclear norm of F_a F_bᵀ."""
    overlap = torch.linalg.svdvals(multiply(first[1][None], second[1].T[None], options)[0]).sum()
    spread = first[1].square().sum() + second[1].square().sum() - 2 * overlap
    return (first[0] - second[0]).square().sum() + spread.clamp(min=0)
