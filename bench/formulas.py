"""The drawn problems' rivals: each statistic as a careful expert would write it in plain PyTorch.

Distances come from one product and serve the bandwidth too. Work that needs no gradient is detached, linear
kernels skip the gram matrix, and exponents are clamped only where they could give slow subnormal numbers.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastmmd import kernels

from .rivals import LEAST_EXPONENT, gram, squared_distances

MEDIAN_ROWS = 4096  # fastmmd samples this many too


class Textbook(NamedTuple):
    """A kernel of fastmmd's, by its dense formula."""

    kernel: kernels.Kernel
    farthest: float  # about the largest squared distance in the data
    direct: bool = False  # distances by differences, which is quicker for short rows or few of them

    @property
    def linear(self) -> bool:
        return isinstance(self.kernel, kernels.Linear)

    def grams(self, sets: list[Tensor], pairs: list[tuple[int, int]]) -> list[Tensor]:
        """The gram matrix of each pair of `sets`, with bandwidths from all of them."""
        kernel = self.kernel
        if isinstance(kernel, kernels.Linear | kernels.Polynomial):
            products = [sets[i] @ sets[j].mT for i, j in pairs]
            return products if self.linear else [(p / sets[0].shape[-1] + 1) ** 3 for p in products]
        cusp = isinstance(kernel, kernels.Energy | kernels.Laplace | kernels.Matern)
        distances = {(i, j): self._squares(sets[i], sets[j], 1e-12 if cusp else 0) for i, j in pairs}
        if isinstance(kernel, kernels.Energy):
            return [-t.sqrt() for t in distances.values()]
        sigmas = self._sigmas(sets, distances)
        return [self._mixture(t.sqrt() if cusp else t, sigmas) for t in distances.values()]

    def _squares(self, a: Tensor, b: Tensor, least: float) -> Tensor:
        if not self.direct:
            return squared_distances(a, b, least)
        return (a.unsqueeze(-2) - b.unsqueeze(-3)).square().sum(-1).clamp(min=least)

    def _sigmas(
        self, sets: list[Tensor], distances: dict[tuple[int, int], Tensor]
    ) -> list[float] | list[Tensor]:
        given = self.kernel.sigmas  # type: ignore[attr-defined]
        if not isinstance(given, str):
            return list(given) if isinstance(given, tuple) else [given]
        pooled = torch.cat(sets, -2).detach()
        if given == "ladder":
            middle = pooled.var(-2, keepdim=True).sum(-1, keepdim=True).sqrt()
            return [middle * 2 ** (step / 2) for step in range(-2, 3)]
        if pooled.shape[-2] > MEDIAN_ROWS:
            sample = pooled[:: math.ceil(len(pooled) / MEDIAN_ROWS)]
            return [_above_diagonal(squared_distances(sample, sample)).median().sqrt()]
        squares = []
        for i in range(len(sets)):
            for j in range(i, len(sets)):
                t = (
                    distances[i, j]
                    if (i, j) in distances
                    else squared_distances(sets[i].detach(), sets[j].detach())
                )
                squares.append(_above_diagonal(t.detach()) if i == j else t.detach().flatten(-2))
        every = torch.cat(squares, -1)
        return [(every.median() if every.ndim == 1 else every.median(1).values[:, None, None]).sqrt()]

    def _mixture(self, x: Tensor, sigmas: list[float] | list[Tensor]) -> Tensor:
        """`x` is the distance for a kernel with a cusp, and else its square."""
        terms = []
        for sigma in sigmas:
            if isinstance(self.kernel, kernels.RationalQuadratic):
                terms.append(1 / (1 + x * (0.5 / sigma**2)))
                continue
            gaussian = isinstance(self.kernel, kernels.Gaussian)
            rate = (
                0.5 / sigma**2
                if gaussian
                else (math.sqrt(3) if isinstance(self.kernel, kernels.Matern) else 1) / sigma
            )
            exponent = x * -rate
            if isinstance(rate, float) and rate * self.farthest ** (1 if gaussian else 0.5) > -LEAST_EXPONENT:
                exponent = exponent.clamp(min=LEAST_EXPONENT)
            terms.append(
                (1 - exponent) * exponent.exp() if isinstance(self.kernel, kernels.Matern) else exponent.exp()
            )
        return sum(terms[1:], terms[0])

    def gram(self, a: Tensor, b: Tensor) -> Tensor:
        return self.grams([a, b], [(0, 1)])[0]

    def mmd2(self, a: Tensor, b: Tensor) -> Tensor:
        if self.linear:
            return (a.mean(-2) - b.mean(-2)).square().sum(-1)
        aa, bb, ab = self.grams([a, b], [(0, 0), (1, 1), (0, 1)])
        return aa.mean((-2, -1)) + bb.mean((-2, -1)) - 2 * ab.mean((-2, -1))

    def kernel_score(self, x: Tensor, x_gen: Tensor) -> Tensor:
        """The fair score of (batch, features) and (draws, batch, features)."""
        pairs = len(x_gen) * (len(x_gen) - 1)
        if self.linear:
            errors = x_gen - x
            return (errors.sum(0).square().sum(1) - errors.square().sum((0, 2))) / (2 * pairs)
        own, across, within = self.grams([x[:, None], x_gen.transpose(0, 1)], [(0, 0), (0, 1), (1, 1)])
        within = within * (1 - torch.eye(len(x_gen), device=x.device))
        return own[:, 0, 0] / 2 - across.mean((1, 2)) + within.sum((1, 2)) / (2 * pairs)

    def cached_cmmd(self, x: Tensor, weights: Tensor, x_gen: Tensor) -> Tensor:
        if self.linear:
            return ((weights @ (x - x_gen)) * (x - x_gen)).sum()
        aa, bb, ab = self.grams([x, x_gen], [(0, 0), (1, 1), (0, 1)])
        return (weights * (aa + bb - 2 * ab)).sum()

    def cmmd_with_two_draws(self, x: Tensor, y: Tensor, x_gen: Tensor) -> Tensor:
        real, between, first, second = self.grams([x, *x_gen.chunk(2)], [(0, 0), (1, 2), (0, 1), (0, 2)])
        # With a ridge of 1, W = A − A² is accurate in float64, and less work than two solves.
        shifted = gram(y.double(), y.double(), (1.0,)) + torch.eye(len(y), device=y.device)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky_ex(shifted)[0])
        return ((inverse - inverse @ inverse).to(x.dtype) * (real + between - first - second)).sum()


def sorted_crps(x: Tensor, x_gen: Tensor) -> Tensor:
    """The fair energy score of one feature, in k log k steps."""
    draws = len(x_gen)
    ordered = (x_gen - x)[:, :, 0].T.contiguous().sort(1).values
    signs = torch.arange(1 - draws, draws, 2, device=x.device, dtype=x.dtype)
    return ordered.abs().mean(1) - ordered @ signs / (draws * (draws - 1))


def dependence(sides: tuple[Textbook, Textbook], normalised: bool, x: Tensor, y: Tensor) -> Tensor:
    """HSIC, or with `normalised` CKA."""
    n, (dx, dy) = len(x), (x.shape[1], y.shape[1])
    if sides[0].linear:
        x, y = x - x.mean(0), y - y.mean(0)
        if dx * dy + normalised * (dx * dx + dy * dy) < n * (dx + dy):
            across = (x.T @ y).square().sum()
            return across / ((x.T @ x).norm() * (y.T @ y).norm()) if normalised else across / n**2
        first, second = x @ x.T, y @ y.T
    else:
        first, second = (side.grams([rows], [(0, 0)])[0] for side, rows in zip(sides, (x, y), strict=True))
        first = _centred(first)
        second = _centred(second) if normalised else second
    across = (first * second).sum()
    return across / (first.norm() * second.norm()) if normalised else across / n**2


def _centred(gram: Tensor) -> Tensor:
    means = gram.mean(0)
    return gram - means - (means - means.mean())[:, None]


def _above_diagonal(square: Tensor) -> Tensor:
    first, second = torch.triu_indices(square.shape[-1], square.shape[-1], 1, device=square.device)
    return square[..., first, second]
