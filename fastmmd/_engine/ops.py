"""What the statistics are written in: pair sums, gram matrices, their products with vectors, and solves."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._inputs import Options, checked
from . import custom, tiles
from .derivatives import (
    MATRIX,
    MULTIPLY,
    PAIR_SUM,
    PRODUCT,
    RATES,
    SOLVE,
    MultiplyInputs,
    PairSumInputs,
    ProductInputs,
    SetInputs,
    SolveInputs,
    total_of,
)
from .fallback import constant_rates
from .primitive import is_eager
from .task import Profile, Task, is_custom, no_spread
from .torch_compat import is_differentiated
from .weights import UNIFORM, PairWeights

LEAST_KEPT_FEATURES = 96  # Shorter rows' distances are formed again in the backward pass faster than read.
_NO_PROFILE = Profile("squared_distance")


class BoundKernel(NamedTuple):
    """A kernel with its bandwidths resolved."""

    profile: Profile
    rates: Tensor  # float64 (batch, bandwidths)
    learned: bool = False  # the rates, or what a custom profile closes over, may have derivatives

    @property
    def bandwidths(self) -> int:
        return self.rates.shape[1]

    def each_bandwidth(self) -> Iterator["BoundKernel"]:
        return (self._replace(rates=rates) for rates in self.rates.split(1, 1))

    def as_scaled_sets(self, *sets: Tensor) -> Iterator[tuple[Any, ...]]:
        """For each bandwidth, the kernel at rate 1 and the sets scaled to match, which carry its
        derivatives."""
        sets = tuple(rows.double() for rows in sets)
        for rates in self.rates.split(1, 1):
            unit = BoundKernel(self.profile, rates.new_ones(rates.shape))
            yield unit, *(rows * rates.sqrt().unsqueeze(2) for rows in sets)


class LazyKernel(NamedTuple):
    """A kernel whose rates the route will work out in the same call: `constants` over the `rule`'s
    spread²."""

    profile: Profile
    constants: tuple[float, ...]
    rule: str = ""

    @property
    def bandwidths(self) -> int:
        return len(self.constants)

    def resolve(self, sets: list[Tensor], options: Options) -> BoundKernel:
        a, b = sets[0].detach(), sets[-1].detach()
        task = Task(self.profile, *options, "own" if len(sets) == 1 else "all", self.rule)
        if is_eager(sets):
            return BoundKernel(
                self.profile, RATES.eagerly(task._replace(constants=self.constants), None, a, b)
            )
        rates = constant_rates(self.constants, a)
        return BoundKernel(self.profile, RATES(task, SetInputs(a, b, rates)) if self.rule else rates)


AnyKernel = BoundKernel | LazyKernel


def resolved(kernel: AnyKernel, sets: list[Tensor], options: Options) -> BoundKernel:
    if isinstance(kernel, BoundKernel):
        return kernel
    bound = kernel.resolve(sets, options)
    if not kernel.rule:
        return bound
    return bound._replace(rates=checked(bound.rates, bound.rates != math.inf, no_spread(kernel.rule)))


def pair_sum(
    kernel: AnyKernel,
    a: Tensor,
    b: Tensor,
    options: Options,
    blocks: str = "all",
    weights: PairWeights = UNIFORM,
    shape: tuple[int, ...] | None = None,
    **settings: Any,
) -> Tensor:
    """The total of a `Task` with these `settings`: (batch, bandwidths) if `per_bandwidth`, else (batch, 1).

    A caller that would reshape it can give that `shape`, which the usual call then has at no cost.
    """
    if isinstance(kernel, BoundKernel) and is_custom(kernel.profile):
        return custom.pair_sum(
            Task(kernel.profile, *options, blocks, **settings), a, b, kernel.rates, weights
        )
    eager, recorded = is_eager((a, b, *weights)), torch.is_grad_enabled()
    if isinstance(kernel, LazyKernel) and eager:
        rule, constants, rates = kernel.rule, kernel.constants, None
    else:
        kernel = resolved(kernel, [a] if blocks == "own" else [a, b], options)
        rule, constants, rates = "", (), kernel.rates
    per_bandwidth = settings.pop("per_bandwidth", False) and kernel.bandwidths > 1
    transformed = not eager and is_differentiated()
    if isinstance(kernel, BoundKernel) and (kernel.learned or (per_bandwidth and transformed)):
        if kernel.profile.squared and not per_bandwidth and kernel.bandwidths > 1:
            raise ValueError(
                "the square of a mixture has no derivatives in its bandwidths; learn one bandwidth"
            )
        singles = (
            kernel.as_scaled_sets(a, b)
            if kernel.learned
            else [(one, a, b) for one in kernel.each_bandwidth()]
        )
        each = torch.cat(
            [pair_sum(one, x, y, options, blocks, weights, **settings) for one, x, y in singles], 1
        )
        return each if per_bandwidth else each.sum(1, keepdim=True)
    # A scalar's gradient is formed in the forward pass, while the tiles are at hand.
    early = recorded and not transformed and not per_bandwidth
    task = Task(
        profile=kernel.profile,
        backend=options.backend,
        precision=options.precision,
        blocks=blocks,
        rule=rule,
        constants=constants,
        weights=type(weights).__name__,
        per_bandwidth=per_bandwidth,
        grad_a=early and a.requires_grad,
        grad_b=early and b.requires_grad and blocks != "own",
        **settings,
    )
    if rates is None:
        return PAIR_SUM.eagerly(task, shape, a, b, *((None, *weights) if weights else ()))
    return PAIR_SUM(task, PairSumInputs(a, b, rates, *weights))


def matrix(
    kernel: AnyKernel, a: Tensor, b: Tensor | None, options: Options, shape: tuple[int, ...] | None = None
) -> Tensor:
    """The (batch, n, m) gram matrix; without `b`, that of `a` with itself. `shape` is a hint, as in
    `pair_sum`."""
    sets = [a] if b is None else [a, b]
    eager, blocks = is_eager(sets), "own" if b is None else "cross"
    keep = (
        eager
        and a.shape[2] >= LEAST_KEPT_FEATURES
        and torch.is_grad_enabled()
        and (a.requires_grad or sets[-1].requires_grad)
    )
    if isinstance(kernel, LazyKernel) and eager:
        task = Task(kernel.profile, *options, blocks, kernel.rule, kernel.constants, keep_distances=keep)
        return MATRIX.eagerly(task, shape, a, sets[-1])
    kernel = resolved(kernel, sets, options)
    if is_custom(kernel.profile):
        return custom.matrix(Task(kernel.profile, *options, blocks), a, sets[-1], kernel.rates).to(a.dtype)
    if kernel.learned:
        each = [
            matrix(unit, x, rest[0] if rest else None, options)
            for unit, x, *rest in kernel.as_scaled_sets(*sets)
        ]
        return total_of(each).to(a.dtype)
    return MATRIX(
        Task(kernel.profile, *options, blocks, keep_distances=keep), SetInputs(a, sets[-1], kernel.rates)
    )


def product(kernel: BoundKernel, a: Tensor, b: Tensor, vectors: Tensor, options: Options) -> Tensor:
    """K(a, b) @ vectors."""
    if is_custom(kernel.profile):
        return custom.product(Task(kernel.profile, *options), a, b, kernel.rates, vectors).to(a.dtype)
    if kernel.learned:
        each = [product(unit, x, y, vectors.double(), options) for unit, x, y in kernel.as_scaled_sets(a, b)]
        return total_of(each).to(a.dtype)
    return PRODUCT(Task(kernel.profile, *options), ProductInputs(a, b, kernel.rates, vectors))


def margins(
    kernel: BoundKernel, a: Tensor, b: Tensor | None, options: Options, self_pairs: bool = False
) -> tuple[Tensor, Tensor]:
    """The float64 sums of the gram matrix's rows and columns, without derivatives."""
    task = Task(kernel.profile, *options, "own" if b is None else "cross", self_pairs=self_pairs)
    return tiles.margins(task, a.detach(), (a if b is None else b).detach(), kernel.rates.detach())


def solve(gram: Tensor, rhs: Tensor | None, ridge: float, options: Options) -> Tensor:
    """A @ rhs for A = (gram + ridge·I)⁻¹, or A @ gram @ A without `rhs`. All are float64."""
    return SOLVE(Task(_NO_PROFILE, *options, ridge=ridge), SolveInputs(gram, rhs))


def multiply(left: Tensor, right: Tensor, options: Options) -> Tensor:
    """`torch.bmm`, at the precision of `options` whatever the global settings are."""
    return MULTIPLY(Task(_NO_PROFILE, *options), MultiplyInputs(left, right))


def scattered_rows(rows: Tensor, count: int) -> Tensor:
    """`count` distinct rows at golden-ratio steps, which no period in the data can match."""
    total = rows.shape[1]
    step = round(total * 0.618)
    while math.gcd(step, total) != 1:
        step += 1
    return rows.index_select(1, torch.arange(0, count * step, step, device=rows.device).remainder_(total))
