"""What the statistics are written in: pair sums, gram matrices, their products with vectors, and solves."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import custom, tiles
from .cpu import library
from .derivatives import MATRIX, MULTIPLY, PAIR_SUM, PRODUCT, SOLVE, explicit_weights, rates_by_rule, total_of
from .operands import Numbers, flat, flat_inputs, numbers_as_tensor
from .primitive import is_eager
from .task import DISTANCE, Options, Profile, Task, is_custom
from .torch_compat import is_differentiated
from .weights import UNIFORM, AnyWeights, Conditions, Shares, counted_rows

LEAST_KEPT_FEATURES = 96  # Shorter rows' distances are formed again in the backward pass faster than read.


class BoundKernel(NamedTuple):
    """A kernel with its bandwidths resolved."""

    profile: Profile
    rates: Tensor  # float64 (batch, bandwidths)
    learned: bool = False  # the rates, or what a custom profile closes over, may have derivatives
    rule: str = ""  # none is left to apply

    @property
    def bandwidths(self) -> int:
        return self.rates.shape[1]

    def each_bandwidth(self) -> Iterator["BoundKernel"]:
        return (self._replace(rates=rates) for rates in self.rates.split(1, 1))

    def as_scaled_sets(self, *sets: Tensor) -> Iterator[tuple[Any, ...]]:
        """For each bandwidth, the kernel at rate 1, and scaled sets that carry its derivatives."""
        sets = tuple(rows.double() for rows in sets)
        for rates in self.rates.split(1, 1):
            unit = BoundKernel(self.profile, rates.new_ones(rates.shape))
            yield unit, *(rows * rates.sqrt().unsqueeze(2) for rows in sets)


class LazyKernel(NamedTuple):
    """A kernel whose rates the route will work out in the same call: these over the `rule`'s spread²."""

    profile: Profile
    rates: tuple[float, ...]
    rule: str = ""

    @property
    def bandwidths(self) -> int:
        return len(self.rates)


AnyKernel = BoundKernel | LazyKernel


def resolved(
    kernel: AnyKernel, sets: list[Tensor], options: Options, row_weights: Sequence[Any] = (None, None)
) -> BoundKernel:
    """With its rule applied to the rows of one or two sets, but for those whose `row_weights` are zero."""
    if isinstance(kernel, BoundKernel):
        return kernel
    a, b = sets[0], sets[-1]
    if not kernel.rule:
        return BoundKernel(kernel.profile, numbers_as_tensor(kernel.rates, a.shape[0], a.device))
    task = Task(kernel.profile, options, blocks="own" if len(sets) == 1 else "all", rule=kernel.rule)
    return BoundKernel(kernel.profile, rates_by_rule(task, a, b, kernel.rates, row_weights))


def is_plain(kernel: AnyKernel) -> bool:
    """Whether a route can take it as it is, with no derivative in anything but the rows."""
    return type(kernel) is LazyKernel or not (kernel.learned or is_custom(kernel.profile))  # type: ignore[union-attr]


def pair_sum(
    kernel: AnyKernel,
    a: Tensor,
    b: Tensor,
    options: Options,
    blocks: str = "all",
    weights: AnyWeights = UNIFORM,
    batch_dims: int = 1,
    per_bandwidth: bool = False,
    **settings: Any,
) -> Tensor:
    """The total of a `Task` with these `settings`, of the batch's shape; `per_bandwidth` adds an axis."""
    if per_bandwidth and kernel.bandwidths == 1:
        return pair_sum(kernel, a, b, options, blocks, weights, batch_dims, **settings).unsqueeze(-1)
    inputs = a, b, kernel.rates, *weights
    # A scalar's gradient is formed in the forward pass, while the tiles are at hand.
    if per_bandwidth:
        settings["per_bandwidth"] = True
    elif torch.is_grad_enabled():
        settings["grad_a"], settings["grad_b"] = a.requires_grad, b.requires_grad and blocks != "own"
    rule, kind = kernel.rule, type(weights).__name__
    task = Task(kernel.profile, options, blocks, rule, batch_dims, weights=kind, **settings)
    plain = type(kernel) is LazyKernel or is_plain(kernel)
    if plain and is_eager(inputs) and (weights is UNIFORM or not _hide_derivatives(weights)):
        return PAIR_SUM.eagerly(task, inputs)
    task, sets = flat_inputs(task, (a, b))
    total = _watched_pair_sum(task, kernel, sets[0], sets[1], weights)
    return total.reshape((*a.shape[:batch_dims], *total.shape[1:]))


def _hide_derivatives(weights: AnyWeights) -> bool:
    """Whether they stand for other weights, and are to be learned."""
    if type(weights) is Shares:
        return any(side is not None and side.requires_grad for side in weights)
    return type(weights) is Conditions and weights.y.requires_grad


def _watched_pair_sum(task: Task, kernel: AnyKernel, a: Tensor, b: Tensor, weights: AnyWeights) -> Tensor:
    """Under a compiler or a transform, or with derivatives in the kernel or in what the weights come from."""
    transformed = is_differentiated()
    if transformed or not is_plain(kernel) or _hide_derivatives(weights) or type(weights) is Shares:
        a, b, weights = explicit_weights(task, a, b, weights)
        task = task._replace(weights=type(weights).__name__)
    if is_plain(kernel) and not transformed:
        return PAIR_SUM(task, (a, b, kernel.rates, *weights))
    sets, task = [a] if task.blocks == "own" else [a, b], task._replace(rule="")
    bound = resolved(kernel, sets, task.options, counted_rows(weights))
    if is_custom(bound.profile):
        return custom.pair_sum(task, a, b, bound.rates, weights)  # type: ignore[arg-type]
    if bound.profile.squared and bound.learned and not task.per_bandwidth and bound.bandwidths > 1:
        raise ValueError("the square of a mixture has no derivatives in its bandwidths; learn one bandwidth")

    def single(task: Task, one: BoundKernel, a: Tensor, b: Tensor) -> Tensor:
        early = torch.is_grad_enabled() and not (transformed or task.per_bandwidth)
        wanted = task._replace(
            grad_a=early and a.requires_grad, grad_b=early and b.requires_grad and task.blocks != "own"
        )
        return PAIR_SUM(wanted, (a, b, one.rates, *weights))

    if not (bound.learned or (task.per_bandwidth and transformed)):
        return single(task, bound, a, b)
    singles = bound.as_scaled_sets(a, b) if bound.learned else [(one, a, b) for one in bound.each_bandwidth()]
    each = torch.stack([single(task._replace(per_bandwidth=False), *one) for one in singles], 1)
    return each if task.per_bandwidth else each.sum(1)


def matrix(kernel: AnyKernel, a: Tensor, b: Tensor | None, options: Options, batch_dims: int = 1) -> Tensor:
    """The (*batch, n, m) gram matrix; without `b`, that of `a` with itself."""
    sets, blocks = ([a], "own") if b is None else ([a, b], "cross")
    inputs = a, sets[-1], kernel.rates
    if is_eager(inputs) and is_plain(kernel):
        needs_grad = torch.is_grad_enabled() and (a.requires_grad or sets[-1].requires_grad)
        keep = needs_grad and a.is_cpu and math.prod(a.shape[batch_dims + 1 :]) >= LEAST_KEPT_FEATURES
        task = Task(kernel.profile, options, blocks, kernel.rule, batch_dims, keep_distances=keep)
        return MATRIX.eagerly(task, inputs)
    sets = [flat(rows, batch_dims) for rows in sets]
    bound, task = resolved(kernel, sets, options), Task(kernel.profile, options, blocks=blocks)
    if is_custom(bound.profile):
        values = custom.matrix(task, sets[0], sets[-1], bound.rates)
    elif bound.learned:
        values = total_of(
            [MATRIX(task, (z[0], z[-1], unit.rates)) for unit, *z in bound.as_scaled_sets(*sets)]
        )
    else:
        values = MATRIX(task, (sets[0], sets[-1], bound.rates))
    return values.to(a.dtype).reshape((*a.shape[:batch_dims], *values.shape[1:]))


def product(kernel: BoundKernel, a: Tensor, b: Tensor, vectors: Tensor, options: Options) -> Tensor:
    """K(a, b) @ vectors. A set's matrix with itself is symmetric, which halves its pairs."""
    if is_custom(kernel.profile):
        return custom.product(Task(kernel.profile, options), a, b, kernel.rates, vectors).to(a.dtype)
    if kernel.learned:
        each = [product(unit, x, y, vectors.double(), options) for unit, x, y in kernel.as_scaled_sets(a, b)]
        return total_of(each).to(a.dtype)
    symmetric = a is b and not (a.requires_grad or is_differentiated())
    return PRODUCT(
        Task(kernel.profile, options, "own" if symmetric else "cross"), (a, b, kernel.rates, vectors)
    )


def margins(
    kernel: BoundKernel, a: Tensor, b: Tensor | None, options: Options, self_pairs: bool = False
) -> tuple[Tensor, Tensor]:
    """The float64 sums of the gram matrix's rows and columns, without derivatives."""
    task = Task(kernel.profile, options, blocks="own" if b is None else "cross", self_pairs=self_pairs)
    return tiles.margins(task, a.detach(), (a if b is None else b).detach(), kernel.rates.detach())


def solve(
    gram: Tensor, rhs: Tensor | None, ridge: Numbers, options: Options, well_conditioned: bool = False
) -> Tensor:
    """A @ rhs for A = (gram + ridge·I)⁻¹, or A @ gram @ A without `rhs`. All are float64."""
    return SOLVE(Task(DISTANCE, options, well_conditioned=well_conditioned), (gram, rhs, ridge))


def multiply(left: Tensor, right: Tensor, options: Options) -> Tensor:
    """`torch.bmm`, at the precision of `options` whatever the global settings are."""
    return MULTIPLY(Task(DISTANCE, options), (left, right))


def multiplies_natively(rows: Tensor) -> bool:
    """Whether `multiply` of such rows takes the C++ loops' product."""
    return rows.is_cpu and library.loops is not None


def scattered_rows(rows: Tensor, count: int) -> Tensor:
    """`count` distinct rows at golden-ratio steps, which no period in the data can match."""
    total = rows.shape[1]
    step = round(total * 0.618)
    while math.gcd(step, total) != 1:
        step += 1
    return rows.index_select(1, torch.arange(0, count * step, step, device=rows.device).remainder_(total))
