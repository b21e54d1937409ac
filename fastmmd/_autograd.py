"""The primitives, and their derivatives in terms of one another, so that every order exists.

The derivative of a profile in t is the profile of the next order, and that of t along any direction is a
matrix of low rank. So each derivative of `product` is another `product`. These passes run in float64; the
first-order gradient of a pair sum or a matrix comes from the fused pass instead.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._inputs import Options
from ._primitive import Tensors, is_differentiated, primitive
from .backends.anchors import robust_centre
from .backends.dispatch import run
from .backends.tasks import (
    AB,
    BLOCK_SIDES,
    WEIGHT_TYPES,
    BlockWeights,
    Dense,
    PairWeights,
    Profile,
    Task,
    Uniform,
)

Factors = tuple[Tensor, Tensor] | None  # (P, n, R) and (P, m, R): the pair weights left_i · right_j
UNIFORM, NO_MASK = Uniform(), BlockWeights()


class BoundKernel(NamedTuple):
    """A kernel that has met its data."""

    profile: Profile
    rates: Tensor  # float64 (P, S)
    learned: bool = False  # the rates may have derivatives

    def single(self) -> Iterator["BoundKernel"]:
        return (self._replace(rates=rates) for rates in self.rates.split(1, 1))

    def scaled(self, *sets: Tensor) -> Iterator[tuple[Any, ...]]:
        """For each width, the kernel at rate 1 and the sets scaled to match, which carry its derivatives."""
        wide = [rows.double() for rows in sets]
        for rates in self.rates.split(1, 1):
            unit = BoundKernel(self.profile, rates.new_ones(rates.shape))
            yield unit, *(rows * rates.sqrt().unsqueeze(2) for rows in wide)


def pair_sum(
    kernel: BoundKernel,
    a: Tensor,
    b: Tensor,
    options: Options,
    blocks: str = "all",
    weights: PairWeights = UNIFORM,
    average: bool = False,
    self_pairs: bool = True,
    per_width: bool = False,
) -> Tensor:
    """The float64 total of a `Task`: (P, S) if `per_width`, and else (P, 1)."""
    recorded, transformed = torch.is_grad_enabled(), is_differentiated()
    settings = (options, blocks, weights, average, self_pairs)
    per_width = per_width and kernel.rates.shape[1] > 1
    if kernel.learned:
        if kernel.profile.squared and not per_width and kernel.rates.shape[1] > 1:
            raise ValueError("the square of a mixture has no derivatives in its widths; learn one width")
        each = torch.cat([pair_sum(unit, x, y, *settings) for unit, x, y in kernel.scaled(a, b)], 1)
        return each if per_width else each.sum(1, keepdim=True)
    if per_width and (transformed or (recorded and any(t.requires_grad for t in (a, b, *weights)))):
        return torch.cat([pair_sum(single, a, b, *settings) for single in kernel.single()], 1)
    # A scalar's gradient is formed in the forward pass, while the tiles are at hand.
    early = recorded and not transformed
    wanted = early and a.requires_grad, early and b.requires_grad and blocks != "own"
    task = Task(
        kernel.profile, *options, blocks, type(weights).__name__, average, self_pairs, per_width, *wanted
    )
    return _PAIR_SUM(task, a, b, kernel.rates, *_slots(weights))[0]


def matrix(kernel: BoundKernel, a: Tensor, b: Tensor | None, options: Options) -> Tensor:
    """The (P, n, m) gram matrix; without `b`, that of `a` with itself."""
    if kernel.learned:
        sets = (a,) if b is None else (a, b)
        each = [
            matrix(unit, x, rest[0] if rest else None, options) for unit, x, *rest in kernel.scaled(*sets)
        ]
        return _total(each).to(a.dtype)
    task = Task(kernel.profile, *options, "own" if b is None else "cross")
    return _MATRIX(task, a, a if b is None else b, kernel.rates)[0]


def product(
    kernel: BoundKernel, a: Tensor, b: Tensor, vectors: Tensor, options: Options, per_width: bool = False
) -> Tensor:
    """K(a, b) @ vectors as (P, 1, n, R); if `per_width`, as (P, S, n, R) and without derivatives."""
    if kernel.learned and not per_width:
        return _total(
            [product(unit, x, y, vectors.double(), options) for unit, x, y in kernel.scaled(a, b)]
        ).to(a.dtype)
    task = Task(kernel.profile, *options, per_width=per_width)
    return _PRODUCT(task, a, b, kernel.rates, vectors, *[None] * 5)[0]


def margins(
    kernel: BoundKernel, a: Tensor, b: Tensor | None, options: Options, self_pairs: bool = False
) -> tuple[Tensor, Tensor]:
    """The sums of the gram matrix's rows and columns, without derivatives."""
    task = Task(kernel.profile, *options, "own" if b is None else "cross", self_pairs=self_pairs)
    return run("margins", task, *_contiguous([t.detach() for t in (a, a if b is None else b, kernel.rates)]))


def solve(gram: Tensor, rhs: Tensor | None, ridge: float, options: Options) -> Tensor:
    """A @ rhs for A = (gram + ridge·I)⁻¹, or A @ gram @ A without `rhs`. All are float64."""
    return _SOLVE(Task(Profile(""), *options, ridge=ridge), gram, rhs)[0]


def _total(terms: Sequence[Any]) -> Any:
    present = [term for term in terms if term is not None]
    return functools.reduce(torch.add, present) if present else None


def _slots(weights: PairWeights) -> Tensors:
    return (*weights, None, None, None, None)[:4]


def _contiguous(tensors: Tensors) -> list[Any]:
    return [tensor if tensor is None else tensor.contiguous() for tensor in tensors]


def _slope(task: Task) -> Task:
    return task._replace(profile=task.profile.slope())


def _is_last_derivative() -> bool:
    return not (torch.is_grad_enabled() or is_differentiated())


# Derivatives of t.


def _centred(task: Task, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if not task.profile.radial:
        return a.double(), b.double()
    centre = robust_centre(a.detach()).double()
    return a - centre, b - centre


def _with_ones(rows: Tensor) -> Tensor:
    return torch.nn.functional.pad(rows, (0, 1), value=1.0)


def _pull(task: Task, a: Tensor, b: Tensor, rates: Tensor, factors: Factors, mask: BlockWeights) -> Tensor:
    """The gradient in `a` of Σ_ij F(t_ij) (left_i · right_j) mask_ij, with `b` held still."""
    own, other = _centred(task, a, b)
    if not task.profile.radial:
        return _weighted(_slope(task), a, b, rates, other, factors, mask)
    sums = _weighted(_slope(task), a, b, rates, _with_ones(other), factors, mask)
    return 2 * (own * sums[:, :, -1:] - sums[:, :, :-1])


def _motions(task: Task, a: Tensor, b: Tensor, tangents: Tensors) -> Iterator[tuple[Tensor, Tensor]]:
    """The derivative of t along each set's tangent, as factors."""
    sets = _centred(task, a, b)
    for side, tangent in enumerate(tangents):
        if tangent is not None:
            own, other = tangent.double(), sets[1 - side]
            if task.profile.radial:
                own, other = (
                    2 * torch.cat([-own, (sets[side] * own).sum(2, keepdim=True)], 2),
                    _with_ones(other),
                )
            yield (other, own) if side else (own, other)


def _times(first: Factors, second: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """The factors of the elementwise product of two matrices of low rank."""
    if first is None:
        return second
    left, right = (
        (x.unsqueeze(3) * y.unsqueeze(2)).reshape(*x.shape[:2], -1)
        for x, y in zip(first, second, strict=True)
    )
    return left, right


def _flipped(factors: Factors) -> Factors:
    return factors and (factors[1], factors[0])


# product: (a, b, rates, vectors, left, right, left_groups, right_groups, dense)


def _weighted(
    task: Task, a: Tensor, b: Tensor, rates: Tensor, vectors: Tensor, factors: Factors, mask: BlockWeights
) -> Tensor:
    left, right = (None, None) if factors is None else (factor.double() for factor in factors)
    return _PRODUCT(task, a.double(), b.double(), rates, vectors.double(), left, right, *mask[2:])[0].squeeze(
        1
    )


def _product_parts(tensors: Tensors) -> tuple[Tensor, Tensor, Tensor, Tensor, Factors, BlockWeights]:
    a, b, rates, vectors, left, right, *mask = tensors
    return a, b, rates, vectors, None if left is None else (left, right), BlockWeights(None, None, *mask)


def _product(task: Task, *tensors: Any) -> Tensors:
    return (run("product", task, *_product_parts([*_contiguous(tensors[:4]), *tensors[4:]])),)


def _product_shapes(task: Task, a: Tensor, b: Tensor, rates: Tensor, vectors: Tensor, *_: Any) -> Tensors:
    return (a.new_empty(a.shape[0], rates.shape[1] if task.per_width else 1, a.shape[1], vectors.shape[2]),)


def _product_vjp(
    task: Task, tensors: Tensors, outputs: Tensors, upstream: Tensor, needs: Sequence[bool]
) -> Tensors:
    a, b, rates, vectors, factors, mask = _product_parts(tensors)
    outer = upstream.squeeze(1).double(), vectors.double()
    found: list[Tensor | None] = [None] * len(tensors)
    every = _times(factors, outer) if needs[0] or needs[1] or needs[8] else None
    rules = {
        0: lambda: _pull(task, a, b, rates, every, mask),
        1: lambda: _pull(task, b, a, rates, _flipped(every), mask.transposed()),
        3: lambda: _weighted(task, b, a, rates, outer[0], _flipped(factors), mask.transposed()),
        4: lambda: _weighted(task, a, b, rates, tensors[5], outer, mask),
        5: lambda: _weighted(task, b, a, rates, tensors[4], _flipped(outer), mask.transposed()),
        8: lambda: _wide_matrix(task, a, b, rates) * (every[0] @ every[1].mT),  # type: ignore[index]
    }
    for index, rule in rules.items():
        if needs[index]:
            found[index] = rule().to(tensors[index].dtype)
    return found


def _product_jvp(task: Task, tensors: Tensors, result: Tensor, tangents: Tensors) -> Tensor:
    a, b, rates, vectors, factors, mask = _product_parts(tensors)
    terms = [
        _weighted(_slope(task), a, b, rates, vectors, _times(factors, motion), mask)
        for motion in _motions(task, a, b, tangents[:2])
    ]
    for index in (3, 4, 5, 8):  # It is linear in each of these.
        if tangents[index] is not None:
            terms.append(
                _weighted(task, *_product_parts([*tensors[:index], tangents[index], *tensors[index + 1 :]]))
            )
    return _total(terms).unsqueeze(1).to(result.dtype) if terms else torch.zeros_like(result)


# matrix: (a, b, rates)


def _wide_matrix(task: Task, a: Tensor, b: Tensor, rates: Tensor) -> Tensor:
    values = _MATRIX(
        Task(task.profile, task.backend, task.precision, task.blocks), a.double(), b.double(), rates
    )[0]
    if task.blocks == "own" and not task.self_pairs:
        return values * (1 - torch.eye(a.shape[1], dtype=values.dtype, device=a.device))
    return values


def _matrix(task: Task, *tensors: Any) -> Tensors:
    return (run("matrix", task, *_contiguous(tensors)),)


def _matrix_shapes(task: Task, a: Tensor, b: Tensor, rates: Tensor) -> Tensors:
    return (a.new_empty(*a.shape[:2], b.shape[1]),)


def _matrix_vjp(
    task: Task, tensors: Tensors, outputs: Tensors, upstream: Tensor, needs: Sequence[bool]
) -> Tensors:
    weighted = (*tensors, *_slots(Dense(upstream, upstream, upstream)))
    return *_sample_gradients(task._replace(weights="Dense"), weighted, needs), None


def _matrix_jvp(task: Task, tensors: Tensors, result: Tensor, tangents: Tensors) -> Tensor:
    motion = _total([left @ right.mT for left, right in _motions(task, tensors[0], tensors[1], tangents[:2])])
    if motion is None:
        return torch.zeros_like(result)
    return (_wide_matrix(_slope(task), *tensors) * motion).to(result.dtype)


# pair_sum: (a, b, rates, and four places for the weights)


def _pair_weights(task: Task, slots: Tensors) -> PairWeights:
    kind = WEIGHT_TYPES[task.weights]
    return kind(*slots[: len(kind._fields)])


def _pair_sum(task: Task, a: Tensor, b: Tensor, rates: Tensor, *slots: Any) -> Tensors:
    if task.weights == "Dense" and slots[0] is slots[1] is slots[2]:
        weights: PairWeights = Dense(*[slots[0].contiguous()] * 3)
    else:
        weights = UNIFORM if slots[0] is None else _pair_weights(task, _contiguous(slots))
    return run("pair_sum", task, a.contiguous(), b.contiguous(), rates.contiguous(), weights)


def _pair_sum_shapes(task: Task, a: Tensor, b: Tensor, rates: Tensor, *_: Any) -> Tensors:
    total = rates.new_empty(a.shape[0], rates.shape[1] if task.per_width else 1)
    return total, a.new_empty(a.shape) if task.want_a else None, b.new_empty(b.shape) if task.want_b else None


def _each_block(task: Task, a: Tensor, b: Tensor) -> Iterator[tuple[int, Task, float]]:
    for block, scale in enumerate(task.scales(a.shape[1], b.shape[1])):
        if block == AB if task.blocks == "cross" else block == 0 or task.blocks == "all":
            kind = "cross" if block == AB else "own"
            yield (
                block,
                Task(task.profile, task.backend, task.precision, kind, self_pairs=task.self_pairs),
                scale,
            )


def _each_end(task: Task, tensors: Tensors) -> Iterator[tuple[int, int, int, Task, float, BlockWeights]]:
    """Each block from the side of its rows, then of its columns: block, own set, other set, ..."""
    weights = _pair_weights(task, tensors[3:])
    for block, part, scale in _each_block(task, *tensors[:2]):
        left, right = BLOCK_SIDES[block]
        given = weights.block(block)
        if block == AB:
            yield block, left, right, part, scale, given
            yield block, right, left, part, scale, given.transposed()
        else:
            both = (
                given if given.matrix is None else BlockWeights(matrix=(given.matrix + given.matrix.mT) / 2)
            )
            yield block, left, left, part, 2 * scale, both


def _sample_gradients(task: Task, tensors: Tensors, needs: Sequence[bool]) -> Tensors:
    wanted = needs[0], needs[1] and task.blocks != "own"
    if not any(wanted):
        return None, None
    if _is_last_derivative():
        found = _PAIR_SUM(task._replace(want_a=wanted[0], want_b=wanted[1]), *tensors)
        return [gradient if want else None for gradient, want in zip(found[1:], wanted, strict=True)]
    terms: tuple[list[Tensor], ...] = ([], [])
    sets = tensors[0].double(), tensors[1].double()  # once, as every pass keeps them
    for _, own, other, part, scale, weights in _each_end(task, tensors):
        if wanted[own]:
            left, right = weights[:2]
            factors = None if left is None or right is None else (left.unsqueeze(2), right.unsqueeze(2))
            terms[own].append(scale * _pull(part, sets[own], sets[other], tensors[2], factors, weights))
    return [_total(terms[side]).to(tensors[side].dtype) if wanted[side] else None for side in (0, 1)]


def _weight_gradients(task: Task, tensors: Tensors, needs: Sequence[bool]) -> Tensors:
    """In float64, as they are differences of near-equal sums."""
    terms: list[list[Tensor]] = [[], [], [], []]
    if task.weights == "Dense":
        for block, part, scale in _each_block(task, *tensors[:2]):
            if needs[block]:
                left, right = (tensors[side] for side in BLOCK_SIDES[block])
                terms[block].append(scale * _wide_matrix(part, left, right, tensors[2]))
    elif any(needs):
        for block, own, other, part, scale, weights in _each_end(task, tensors):
            slot = own + 2 * (task.weights == "RankOne" and block != AB)
            if needs[slot] and weights.right is not None:
                sums = _weighted(
                    part, tensors[own], tensors[other], tensors[2], weights.right.unsqueeze(2), None, weights
                )
                terms[slot].append(scale * sums.squeeze(2))
    return [_total(slot) for slot in terms]


def _pair_sum_vjp(
    task: Task, tensors: Tensors, outputs: Tensors, upstream: Tensor, needs: Sequence[bool]
) -> Tensors:
    if (task.want_a or task.want_b) and _is_last_derivative():
        found: Tensors = outputs[1] if task.want_a else None, outputs[2] if task.want_b else None
    else:
        found = _sample_gradients(task, tensors, needs)
    found = [g if g is None else g * upstream.to(g.dtype).unsqueeze(2) for g in found]
    if not any(needs[3:]):
        return *found, None, None, None, None, None
    weights = [
        g if g is None else (g * (upstream.unsqueeze(2) if g.ndim == 3 else upstream)).to(given.dtype)
        for g, given in zip(_weight_gradients(task, tensors, needs[3:]), tensors[3:], strict=True)
    ]
    return *found, None, *weights


def _pair_sum_jvp(task: Task, tensors: Tensors, result: Tensor, tangents: Tensors) -> Tensor:
    needs = [tangent is not None for tangent in tangents]
    gradients = (*_sample_gradients(task, tensors, needs), None, *_weight_gradients(task, tensors, needs[3:]))
    terms = [
        (gradient.double() * tangent).reshape(gradient.shape[0], -1).sum(1, keepdim=True)
        for gradient, tangent in zip(gradients, tangents, strict=True)
        if gradient is not None
    ]
    return _total(terms) if terms else torch.zeros_like(result)


# solve: (gram, rhs)


def _solve(task: Task, *tensors: Any) -> Tensors:
    result = run("solve", task, *_contiguous(tensors))
    failed = result.is_cpu and math.isnan(
        sum(result.as_strided(result.shape[:1], result.stride()[:1]).tolist())
    )
    if failed and all(tensor is None or tensor.isfinite().all() for tensor in tensors):
        raise ValueError(
            f"ridge={task.ridge:g} is too small for these conditions: K + ridge·I is singular in float64; "
            "use a larger ridge"
        )
    return (result,)


def _solve_shapes(task: Task, gram: Tensor, rhs: Tensor | None) -> Tensors:
    return (gram.new_empty((gram if rhs is None else rhs).shape),)


def _sandwich_change(task: Task, gram: Tensor, weights: Tensor, change: Tensor) -> Tensor:
    """A X A − A X W − W X A: how W = A K A moves with K, and also the adjoint of that."""
    half = _SOLVE(task, gram, change.mT)[0].mT
    return _SOLVE(task, gram, torch.baddbmm(half, change, weights, alpha=-1))[0] - weights @ half


def _solve_vjp(
    task: Task, tensors: Tensors, outputs: Tensors, upstream: Tensor, needs: Sequence[bool]
) -> Tensors:
    gram, rhs = tensors
    if rhs is None:
        return _sandwich_change(task, gram, outputs[0], upstream), None
    solved = _SOLVE(task, gram, upstream)[0]
    return -solved @ outputs[0].mT if needs[0] else None, solved


def _solve_jvp(task: Task, tensors: Tensors, result: Tensor, tangents: Tensors) -> Tensor:
    gram, rhs = tensors
    if rhs is None:
        return _sandwich_change(task, gram, result, tangents[0])
    return _SOLVE(task, gram, _total([tangents[1], None if tangents[0] is None else -tangents[0] @ result]))[
        0
    ]


_PRODUCT = primitive(_product, _product_shapes, _product_vjp, _product_jvp, inputs=9, outputs=1)
_MATRIX = primitive(_matrix, _matrix_shapes, _matrix_vjp, _matrix_jvp, inputs=3, outputs=1)
_PAIR_SUM = primitive(_pair_sum, _pair_sum_shapes, _pair_sum_vjp, _pair_sum_jvp, inputs=7, outputs=3)
_SOLVE = primitive(_solve, _solve_shapes, _solve_vjp, _solve_jvp, inputs=2, outputs=1)
