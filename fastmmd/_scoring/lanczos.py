"""Sums over the spectrum of a matrix that is known only by its products with vectors.

The leading directions carry most of a random probe's variance, and slow its recurrence, so they are found
first and counted apart. Lanczos's recurrence on the rest gives each probe two quadratures, Gauss's and
Radau's, between which its true value lies.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

Product = Callable[[Tensor], Tensor]  # of the matrix and some columns, in float64
Function = Callable[[Tensor], Tensor]
Allowance = Callable[[float], float]  # the error that a value may have

LEADING, PROBES = 384, 32
MOST_STEPS, MOST_ROUNDS, MOST_POWERS = 150, 16, 30  # of a recurrence, of fresh probes, of the leading search
LEAST_EXTRAPOLATED_STEPS, STANDARD_ERRORS = 8, 3
# By Kuczyński and Woźniakowski's bound, these miss the largest of 10⁷ eigenvalues by 2% once in 10⁹ tries.
LARGEST_STEPS, LARGEST_PROBES = 40, 8


class Sum(NamedTuple):
    value: float
    error: float


class _Bounds(NamedTuple):
    """For each probe z: zᵀ f(B) z by both rules, and zᵀBz less its expectation, if that is known."""

    gauss: Tensor
    radau: Tensor
    control: Tensor


class _Probes(NamedTuple):
    values: Tensor
    control: Tensor
    error: float  # of the quadrature, in the values' mean


def largest_eigenvalue(times: Product, size: int, device: torch.device) -> float:
    probes = torch.randn(size, LARGEST_PROBES, generator=_source(0), dtype=torch.float64, device="cpu")
    *_, matrix = itertools.islice(_tridiagonals(times, probes.to(device)), LARGEST_STEPS)
    return torch.linalg.eigvalsh(matrix[:, :-1, :-1]).max().item()


def sum_of_eigenvalues(
    function: Function, times: Product, size: int, device: torch.device, allowed: Allowance, degree: float = 1
) -> Sum:
    """Σ f(λ) for a positive semi-definite matrix of trace 1. For f like λ^degree, the two rules hold the
    value between them only after half as many steps."""
    basis = _orthonormal(times(_signs(size, min(LEADING, size // 2), _source(0), device)))
    images = times(basis)
    for _ in range(MOST_POWERS):
        images = times(basis := _orthonormal(images))
        values, rotation = torch.linalg.eigh(basis.T @ images)
        values, residuals = values.clamp(min=0), (_without(basis, images.clone()) @ rotation).square().sum(0)
        rest = _typical_rest(values)
        slopes = [(function(1.01 * at) - function(at)) / (0.01 * at) for at in (values + rest[1] / 100, rest)]
        bends = ((slopes[0] - slopes[1]) / (values - rest)).nan_to_num(0, 0, 0)
        leading = _with_coupling(function(values), residuals * bends)
        guess = function(rest[0]) / rest[0] * (1 - values.sum()).clamp(min=0)  # of the rest's sum
        if leading.error <= allowed(leading.value + guess.item()) / 3:
            break
    del images

    def bounds(probes: Tensor) -> Iterator[_Bounds]:
        probes = _without(basis, probes)
        squares = probes.square().sum(0)
        matrices = _tridiagonals(lambda columns: _without(basis, times(columns)), probes)
        for matrix in itertools.islice(matrices, min(math.ceil(degree / 2), LARGEST_STEPS) - 1, None):
            gauss, radau = _tridiagonal_rules(function, matrix)
            yield _Bounds(squares * gauss, squares * radau, squares * matrix[:, 0, 0] - (1 - values.sum()))

    return _estimate(leading, bounds, basis, allowed)


def sum_of_singular_values(
    times: Product, transposed_times: Product, columns: int, device: torch.device, allowed: Allowance
) -> Sum:
    """Of a matrix with no more `columns` than rows, by Golub and Kahan's form of the recurrence."""
    images = transposed_times(
        _orthonormal(times(_signs(columns, min(LEADING, columns // 2), _source(0), device)))
    )
    for _ in range(MOST_POWERS):
        left = _orthonormal(times(right := _orthonormal(images)))
        images = transposed_times(left)
        _, values, rotation = torch.linalg.svd(right.T @ images)
        residuals = (_without(right, images.clone()) @ rotation.T).square().sum(0)
        leading = _with_coupling(values, residuals / (2 * (values + _typical_rest(values))))
        if leading.error <= allowed(leading.value) / 2:
            break
    del images

    def bounds(probes: Tensor) -> Iterator[_Bounds]:
        v, lengths = _unit(_without(right, probes))
        u, diagonal, beside = torch.zeros_like(lengths), [], [torch.zeros_like(lengths)]
        while True:
            u, length = _unit(_without(left, times(v)) - beside[-1] * u)
            diagonal.append(length)
            v, length = _unit(_without(right, transposed_times(u)) - diagonal[-1] * v)
            beside.append(length)
            matrix = pad(torch.stack(diagonal, 1).diag_embed(), (0, 1))
            matrix += pad(torch.stack(beside[1:], 1).diag_embed(), (1, 0))
            rules = [torch.linalg.svd(part, full_matrices=False) for part in (matrix[..., :-1], matrix)]
            gauss, radau = (lengths.square() * (rule.S * rule.Vh[..., 0].square()).sum(1) for rule in rules)
            yield _Bounds(gauss, radau, torch.zeros_like(gauss))

    return _estimate(leading, bounds, right, allowed)


def _typical_rest(values: Tensor) -> Tensor:
    """A column of where in the rest's spectrum the leading directions' residuals may lie, likeliest first."""
    return (values.min() + 1e-7 * values.max() + 1e-200) * values.new_tensor([[0.7], [0.25], [2.0]])


def _with_coupling(terms: Tensor, couplings: Tensor) -> Sum:
    """The split drops the residuals. `couplings` has what they would add to second order, for each place."""
    sums = couplings.sum(1)
    return Sum((terms.sum() + sums[0]).item(), (sums - sums[0]).abs().max().item())


def _estimate(
    leading: Sum, bounds: Callable[[Tensor], Iterator[_Bounds]], basis: Tensor, allowed: Allowance
) -> Sum:
    """Takes steps while the quadrature is the larger part of the error, and else more probes."""
    source, found = _source(1), leading
    finished: list[_Probes] = []
    for _ in range(MOST_ROUNDS):
        steps = _extrapolated(bounds(_signs(len(basis), PROBES, source, basis.device)))
        for latest in itertools.islice(steps, MOST_STEPS):
            value, quadrature, chance = _summary([*finished, latest])
            found = Sum(leading.value + value, leading.error + quadrature + chance)
            if found.error <= allowed(found.value):
                return found
            if latest.error < min(chance, allowed(found.value)) / 3:
                break
        else:
            break
        finished.append(latest)
    return found


def _extrapolated(steps: Iterator[_Bounds]) -> Iterator[_Probes]:
    """The two rules close in slowly on a square root, but at one rate, so their latest moves show where they
    will meet. That point has at most as far to go as it went in the last half of the steps."""
    means, estimates = [], []
    for count, (gauss, radau, control) in enumerate(steps, 1):
        means.append(torch.stack([gauss.mean(), radau.mean()]))
        moves = (means[-1] - means[max(0, 2 * count // 3 - 1)]).abs() + 1e-300
        weight = (moves[1] / moves.sum()).item()
        values = torch.lerp(radau, gauss, weight)
        estimates.append(values.mean().item())
        error = max(weight, 1 - weight) * means[-1].diff().abs().item()
        if count >= LEAST_EXTRAPOLATED_STEPS:
            error = min(error, max(abs(estimates[-1] - each) for each in estimates[(count - 1) // 2 :]))
        yield _Probes(values, control, error)


def _summary(rounds: list[_Probes]) -> tuple[float, float, float]:
    """The probes' mean, and how far the quadrature and chance may have moved it."""
    values, control = (
        torch.cat([each.values for each in rounds]),
        torch.cat([each.control for each in rounds]),
    )
    # Where the control varies by rounding alone, its mean is off by as much, and says nothing.
    covariances = torch.stack([control, values]).cov()
    values = values - control * covariances[0, 1] / (covariances[0, 0] + 1e-12)
    chance = STANDARD_ERRORS * values.std().item() / len(values) ** 0.5
    return values.mean().item(), sum(each.error for each in rounds) / len(rounds), chance


def _tridiagonals(times: Product, probes: Tensor) -> Iterator[Tensor]:
    """After each step, the lower triangle of each probe's matrix, whose last entry is not known yet."""
    current, lengths = _unit(probes)
    previous, diagonal, beside = current, [], [torch.zeros_like(lengths)]
    while True:
        image = times(current) - beside[-1] * previous
        diagonal.append((image * current).sum(0))
        previous, (current, length) = current, _unit(image - diagonal[-1] * current)
        beside.append(length)
        yield pad(torch.stack(diagonal, 1), (0, 1)).diag_embed() + torch.stack(beside[1:], 1).diag_embed(-1)


def _tridiagonal_rules(function: Function, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Radau's rule takes the last entry that gives the matrix an eigenvalue of 0."""

    def rule(part: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        nodes, vectors = torch.linalg.eigh(part)
        return (function(nodes.clamp(min=0)) * vectors[:, 0].square()).sum(1), nodes, vectors

    gauss, nodes, vectors = rule(matrix[:, :-1, :-1])
    least = 1e-12 * nodes[:, -1:].abs() + 1e-30
    matrix[:, -1, -1] = matrix[:, -1, -2].square() * (vectors[:, -1].square() / nodes.maximum(least)).sum(1)
    return gauss, rule(matrix)[0]


def _source(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _signs(size: int, count: int, source: torch.Generator, device: torch.device) -> Tensor:
    bits = torch.randint(2, (size, count), generator=source, dtype=torch.int8, device="cpu")
    return (2 * bits - 1).to(device, torch.float64)


def _orthonormal(columns: Tensor) -> Tensor:
    return torch.linalg.qr(columns).Q


def _without(basis: Tensor, columns: Tensor) -> Tensor:
    return columns.addmm_(basis, basis.T @ columns, alpha=-1)


def _unit(columns: Tensor) -> tuple[Tensor, Tensor]:
    lengths = torch.linalg.vector_norm(columns, dim=0)
    return columns / lengths.clamp(min=1e-300), lengths
