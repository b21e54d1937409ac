"""The primitives, and their derivatives in terms of one another, so that every order exists.

The derivative of a profile in t is the profile of the next order, and that of t along any direction is a
matrix of low rank. So each derivative of `PRODUCT` is another `PRODUCT`. These passes run in float64; the
first-order gradient of a pair sum or a matrix comes from the fused pass instead.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import plans, tiles
from .fallback import robust_centre
from .operands import OPERATIONS, Factors, Numbers, PairSumInputs, SetInputs, SolveInputs
from .primitive import Primitive, Tensors, fuses_gradient, is_plain_backward, scaled
from .task import AB, Block, Task
from .weights import (
    AnyWeights,
    BlockWeights,
    Conditions,
    Labels,
    PairWeights,
    Shared,
    Shares,
    counted_rows,
    weights_of,
)

LowRank = tuple[Tensor, Tensor] | None  # (batch, n, rank) and (batch, m, rank): the weights left_i · right_j


class ProductInputs(NamedTuple):
    """Σ_j k_ij (left_i · right_j) [left_groups_i = right_groups_j] dense_ij vectors_j, of the parts given."""

    a: Any
    b: Any
    rates: Any
    vectors: Any
    left: Any = None
    right: Any = None
    left_groups: Any = None
    right_groups: Any = None
    dense: Any = None

    @property
    def factors(self) -> LowRank:
        return None if self.left is None else (self.left, self.right)

    @property
    def mask(self) -> BlockWeights:
        return BlockWeights(None, None, self.left_groups, self.right_groups, self.dense)


def total_of(terms: Sequence[Any]) -> Any:
    present = [term for term in terms if term is not None]
    return functools.reduce(torch.add, present) if present else None


def _slope(task: Task) -> Task:
    return task._replace(profile=task.profile.slope())


def _with_resolved_rates(task: Task, inputs: Any, resolved: Tensor | None) -> tuple[Task, Any]:
    """Derivatives hold data-derived bandwidths still."""
    return (task._replace(rule=""), inputs._replace(rates=resolved)) if task.rule else (task, inputs)


# Derivatives of t.


def _centred(task: Task, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if not task.profile.radial:
        return a.double(), b.double()
    centre = robust_centre(a.detach()).double()
    return a - centre, b - centre


def _with_ones(rows: Tensor) -> Tensor:
    return torch.nn.functional.pad(rows, (0, 1), value=1.0)


def _grad_wrt_a(
    task: Task, a: Tensor, b: Tensor, rates: Tensor, factors: LowRank, mask: BlockWeights
) -> Tensor:
    """The gradient in `a` of Σ_ij k_ij (left_i · right_j) mask_ij, with `b` held still."""
    own, other = _centred(task, a, b)
    if not task.profile.radial:
        return _float64_product(_slope(task), a, b, rates, other, factors, mask)
    sums = _float64_product(_slope(task), a, b, rates, _with_ones(other), factors, mask)
    return 2 * (own * sums[:, :, -1:] - sums[:, :, :-1])


def _distance_jvp(task: Task, inputs: Any, tangents: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """The derivative of t along each set's tangent, as the factors of a matrix of low rank."""
    sets = _centred(task, inputs.a, inputs.b)
    for side, tangent in enumerate((tangents.a, tangents.b)):
        if tangent is None:
            continue
        own, other = tangent.double(), sets[1 - side]
        if task.profile.radial:
            own = 2 * torch.cat([-own, (sets[side] * own).sum(2, keepdim=True)], 2)
            other = _with_ones(other)
        yield (other, own) if side else (own, other)


def _elementwise_product(first: LowRank, second: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Of two matrices of low rank, as factors."""
    if first is None:
        return second
    left, right = (
        (x.unsqueeze(3) * y.unsqueeze(2)).reshape(*x.shape[:2], -1)
        for x, y in zip(first, second, strict=True)
    )
    return left, right


def _transposed(factors: LowRank) -> LowRank:
    return factors and (factors[1], factors[0])


# PRODUCT


def _float64_product(
    task: Task, a: Tensor, b: Tensor, rates: Tensor, vectors: Tensor, factors: LowRank, mask: BlockWeights
) -> Tensor:
    left, right = (None, None) if factors is None else (factor.double() for factor in factors)
    inputs = ProductInputs(
        a.double(),
        b.double(),
        rates,
        vectors.double(),
        left=left,
        right=right,
        left_groups=mask.left_groups,
        right_groups=mask.right_groups,
        dense=mask.matrix,
    )
    return PRODUCT(task, inputs)


def _product_of(task: Task, inputs: ProductInputs) -> Tensor:
    return _float64_product(
        task, inputs.a, inputs.b, inputs.rates, inputs.vectors, inputs.factors, inputs.mask
    )


def _product(task: Task, given: Tensors) -> Tensors:
    inputs = ProductInputs(*given)
    a, b, rates, vectors = inputs[:4]
    return (tiles.product(task, a, b, rates, vectors, inputs.factors, inputs.mask),)


def _product_shapes(task: Task, inputs: ProductInputs) -> Tensors:
    return (((*inputs.a.shape[:2], inputs.vectors.shape[2]), inputs.a.dtype),)


def _product_vjp(
    task: Task, inputs: ProductInputs, extras: Tensors, upstream: Tensor, needs: ProductInputs
) -> Tensors:
    a, b, rates, factors, mask = inputs.a, inputs.b, inputs.rates, inputs.factors, inputs.mask
    outer = upstream.double(), inputs.vectors.double()
    both: Any = _elementwise_product(factors, outer) if needs.a or needs.b or needs.dense else None
    rules = {
        "a": lambda: _grad_wrt_a(task, a, b, rates, both, mask),
        "b": lambda: _grad_wrt_a(task, b, a, rates, _transposed(both), mask.transposed()),
        "vectors": lambda: _float64_product(
            task, b, a, rates, upstream, _transposed(factors), mask.transposed()
        ),
        "left": lambda: _float64_product(task, a, b, rates, inputs.right, outer, mask),
        "right": lambda: _float64_product(
            task, b, a, rates, inputs.left, _transposed(outer), mask.transposed()
        ),
        "dense": lambda: _float64_matrix(task, a, b, rates) * (both[0] @ both[1].mT),
    }
    return [
        rules[name]().to(given.dtype) if needed and name in rules else None
        for name, given, needed in zip(inputs._fields, inputs, needs, strict=True)
    ]


def _product_jvp(task: Task, inputs: ProductInputs, tangents: ProductInputs) -> Tensor:
    terms = []
    for distance_tangent in _distance_jvp(task, inputs, tangents):
        left, right = _elementwise_product(inputs.factors, distance_tangent)
        terms.append(_product_of(_slope(task), inputs._replace(left=left, right=right)))
    for name in ("vectors", "left", "right", "dense"):  # It is linear in each of these.
        if (tangent := getattr(tangents, name)) is not None:
            terms.append(_product_of(task, inputs._replace(**{name: tangent})))
    return total_of(terms).to(inputs.a.dtype) if terms else PRODUCT.zeros(task, inputs)


# MATRIX


def _float64_matrix(task: Task, a: Tensor, b: Tensor, rates: Tensor) -> Tensor:
    plain = Task(task.profile, task.options, blocks=task.blocks)
    values = MATRIX(plain, SetInputs(a.double(), b.double(), rates))
    if task.blocks == "own" and not task.self_pairs:
        return values * (1 - torch.eye(a.shape[1], dtype=values.dtype, device=a.device))
    return values


def _matrix_vjp(
    task: Task, inputs: SetInputs, extras: Tensors, upstream: Tensor, needs: SetInputs
) -> Tensors:
    return *_matrix_gradients(task, inputs, extras, upstream, needs.a, needs.b), None, None


def _matrix_gradients(
    task: Task, inputs: Tensors, extras: Tensors, upstream: Tensor, grad_a: bool, grad_b: bool
) -> Tensors:
    """Those of a pair sum whose weights are the upstream gradient."""
    (a, b, rates), (distances, resolved) = inputs[:3], extras
    kept = distances if task.keep_distances else None
    weighted = PairSumInputs(a, b, resolved if task.rule else rates, upstream, distances=kept)
    summed = Task(task.profile, task.options, task.blocks, batch_dims=task.batch_dims, weights="Shared")
    return _sample_gradients(summed, weighted, grad_a, grad_b)


def _matrix_jvp(task: Task, inputs: SetInputs, tangents: SetInputs) -> Tensor:
    distance_tangent = total_of([left @ right.mT for left, right in _distance_jvp(task, inputs, tangents)])
    if distance_tangent is None:
        return MATRIX.zeros(task, inputs)
    return (_float64_matrix(_slope(task), inputs.a, inputs.b, inputs.rates) * distance_tangent).to(
        inputs.a.dtype
    )


# PAIR_SUM


def explicit_weights(task: Task, a: Tensor, b: Tensor, weights: AnyWeights) -> tuple[Any, Any, PairWeights]:
    """The sets and the weights that `Conditions`, `Labels` and `Shares` stand for, with derivatives."""
    if isinstance(weights, Conditions):
        y, own = weights.y.double(), Task(task.y_profile, task.options, blocks="own")
        gram, solve = MATRIX(own, (y, y, weights.rates)), own._replace(well_conditioned=task.well_conditioned)
        return a, b, Shared(SOLVE(solve, (gram, None, weights.ridge)))
    if isinstance(weights, Shares):
        return weights.explicit((a, b), task.batch_dims, task.self_pairs)
    return a, b, weights.explicit() if isinstance(weights, Labels) else weights


def _with_explicit_weights(task: Task, inputs: PairSumInputs) -> tuple[Task, PairSumInputs]:
    a, b, weights = explicit_weights(task, inputs.a, inputs.b, weights_of(task, inputs.weight_fields))
    explicit = PairSumInputs(a, b, inputs.rates, *weights)
    explicit = explicit._replace(bandwidth_weights=inputs.bandwidth_weights, distances=inputs.distances)
    return task._replace(weights=type(weights).__name__), explicit


def _with_scale_applied(task: Task, inputs: PairSumInputs) -> tuple[Task, PairSumInputs]:
    task, inputs = _with_explicit_weights(task, inputs)
    counted = counted_rows(weights_of(task, inputs.weight_fields))
    rates = rates_by_rule(task, inputs.a, inputs.b, inputs.rates, counted)
    return task._replace(rule=""), inputs._replace(rates=rates)


def rates_by_rule(task: Task, a: Tensor, b: Tensor, rates: Numbers, row_weights: Sequence[Any]) -> Tensor:
    """Without derivatives."""
    blocks = "own" if task.blocks == "own" else "all"
    counted = [weights if weights is None else weights.detach() for weights in row_weights]
    plain = Task(task.profile, task.options, blocks=blocks, rule=task.rule)
    return RATES(plain, (a.detach(), b.detach(), rates, *counted))


def _pair_sum(task: Task, inputs: Tensors) -> Tensors:
    if outputs := plans.run("pair_sum", task, inputs):
        return outputs
    task, explicit = _with_explicit_weights(task, PairSumInputs(*inputs))
    return plans.run("pair_sum", task, explicit)


def _block_task(task: Task, block: Block) -> Task:
    blocks = "own" if block.left == block.right else "cross"
    return Task(task.profile, task.options, blocks, self_pairs=task.has_self_pairs(block.kind))


def _each_end(task: Task, inputs: PairSumInputs) -> Iterator[tuple[Block, Task, BlockWeights]]:
    """Each block as its rows see it, and as its columns do."""
    weights = weights_of(task, inputs.weight_fields)
    for block in task.each_block(inputs.a.shape[1], inputs.b.shape[1]):
        given = weights.block(block.kind)
        if block.kind != AB and given.matrix is not None:
            given = BlockWeights(matrix=(given.matrix + given.matrix.mT) / 2)
        if block.left == block.right:
            yield block._replace(scale=2 * block.scale), _block_task(task, block), given
        else:
            yield block, _block_task(task, block), given
            yield (
                block._replace(left=block.right, right=block.left),
                _block_task(task, block),
                given.transposed(),
            )


def _sample_gradients(task: Task, inputs: PairSumInputs, grad_a: bool, grad_b: bool) -> Tensors:
    grad_b = grad_b and task.blocks != "own"
    if not (grad_a or grad_b):
        return None, None
    if fuses_gradient(task):
        result = PAIR_SUM.all_outputs(task._replace(grad_a=grad_a, grad_b=grad_b, gradient_only=True), inputs)
        return result[1] if grad_a else None, result[2] if grad_b else None
    task, inputs = _with_explicit_weights(task, inputs)
    parts = task.parts(inputs.a.double(), inputs.b.double())  # once, as every pass keeps them
    terms: list[list[Tensor]] = [[] for _ in parts]
    for block, block_task, weights in _each_end(task, inputs):
        if grad_b if block.left else grad_a:
            left, right = weights.left, weights.right
            factors = None if left is None or right is None else (left.unsqueeze(2), right.unsqueeze(2))
            gradient = _grad_wrt_a(
                block_task, parts[block.left], parts[block.right], inputs.rates, factors, weights
            )
            terms[block.left].append(block.scale * gradient)
    return (
        total_of(terms[0]).to(inputs.a.dtype) if grad_a else None,
        torch.cat([total_of(draw) for draw in terms[1:]], 1).to(inputs.b.dtype) if grad_b else None,
    )


def _weight_gradients(task: Task, inputs: PairSumInputs, needs: Sequence[bool]) -> Tensors:
    """In float64, as they are differences of near-equal sums."""
    terms: list[list[Tensor]] = [[] for _ in needs]
    parts = task.parts(inputs.a, inputs.b)
    if task.weights in ("Shared", "Dense"):
        for block in task.each_block(inputs.a.shape[1], inputs.b.shape[1]):
            if needs[field := block.kind if task.weights == "Dense" else 0]:
                gram = _float64_matrix(
                    _block_task(task, block), parts[block.left], parts[block.right], inputs.rates
                )
                between_draws = block.kind != AB and block.left != block.right
                terms[field].append(block.scale * ((gram + gram.mT) / 2 if between_draws else gram))
    elif any(needs):
        for block, block_task, weights in _each_end(task, inputs):
            field = min(block.left, 1) + 2 * (task.weights == "RankOne" and block.kind != AB)
            if needs[field] and weights.right is not None:
                own, other, vectors = parts[block.left], parts[block.right], weights.right.unsqueeze(2)
                sums = _float64_product(block_task, own, other, inputs.rates, vectors, None, weights)
                terms[field].append(block.scale * sums.squeeze(2))
    return [total_of(field) for field in terms]


def _pair_sum_vjp(
    task: Task, inputs: PairSumInputs, extras: Tensors, upstream: Tensor, needs: PairSumInputs
) -> Tensors:
    grad_a, grad_b, resolved, _ = extras
    plain, weights_need_grad = is_plain_backward(), True in needs.weight_fields
    if task.rule != "scale":
        task, inputs = _with_resolved_rates(task, inputs, resolved)
    elif weights_need_grad or not plain:  # A fused pass finds the scale for itself.
        task, inputs = _with_scale_applied(task, inputs)
    if task.per_bandwidth:
        whole = task._replace(per_bandwidth=False)
        # One pass serves all bandwidths, each weighted by its upstream gradient.
        if plain and not weights_need_grad:
            weighted = inputs._replace(bandwidth_weights=upstream.double())
            return *_sample_gradients(whole, weighted, needs.a, needs.b), *[None] * 7
        each = [
            _pair_sum_vjp(whole, inputs._replace(rates=rates), extras, share, needs)
            for rates, share in zip(inputs.rates.split(1, 1), upstream.unbind(1), strict=True)
        ]
        return [total_of(gradients) for gradients in zip(*each, strict=True)]
    if (task.grad_a or task.grad_b) and plain:
        samples: Tensors = grad_a if task.grad_a else None, grad_b if task.grad_b else None
    else:
        samples = _sample_gradients(task, inputs, needs.a, needs.b)
    weights = [
        None if g is None else (g * upstream.reshape(-1, *[1] * (g.ndim - 1))).to(given.dtype)
        for g, given in zip(
            _weight_gradients(task, inputs, needs.weight_fields), inputs.weight_fields, strict=True
        )
    ]
    return *(scaled(gradient, upstream) for gradient in samples), None, *weights, None, None


def _pair_sum_jvp(task: Task, inputs: PairSumInputs, tangents: PairSumInputs) -> Tensor:
    moved = PairSumInputs(*(tangent is not None for tangent in tangents))
    gradients = (
        *_sample_gradients(task, inputs, moved.a, moved.b),
        *_weight_gradients(task, inputs, moved.weight_fields),
    )
    terms = [
        (gradient.double() * tangent).reshape(gradient.shape[0], -1).sum(1)
        for gradient, tangent in zip(
            gradients, (tangents.a, tangents.b, *tangents.weight_fields), strict=True
        )
        if gradient is not None
    ]
    zeros = PAIR_SUM.zeros(task, inputs)
    return total_of(terms).to(zeros.dtype) if terms else zeros


# SOLVE


def _solved(task: Task, inputs: SolveInputs, rhs: Tensor | None) -> Tensor:
    return SOLVE(task, inputs._replace(rhs=rhs))


def _change_of_weights(task: Task, inputs: SolveInputs, change: Tensor) -> Tensor:
    """A X A − A X W − W X A: how W moves as the gram matrix moves by X, and also the adjoint of that."""
    weights, half = _solved(task, inputs, None), _solved(task, inputs, change.mT).mT
    return _solved(task, inputs, torch.baddbmm(half, change, weights, alpha=-1)) - weights @ half


def _solve_vjp(
    task: Task, inputs: SolveInputs, extras: Tensors, upstream: Tensor, needs: SolveInputs
) -> Tensors:
    if inputs.rhs is None:
        return _change_of_weights(task, inputs, upstream), None, None
    solved = _solved(task, inputs, upstream)
    return -solved @ SOLVE(task, inputs).mT if needs.gram else None, solved, None


def _solve_jvp(task: Task, inputs: SolveInputs, tangents: SolveInputs) -> Tensor:
    if inputs.rhs is None:
        return _change_of_weights(task, inputs, tangents.gram)
    from_gram = None if tangents.gram is None else -tangents.gram @ SOLVE(task, inputs)
    return _solved(task, inputs, total_of([tangents.rhs, from_gram]))


# MULTIPLY


def _multiplied(task: Task, left: Tensor | None, right: Tensor | None) -> Any:
    return None if left is None or right is None else MULTIPLY(task, (left, right))


def _multiply_vjp(task: Task, inputs: Factors, extras: Tensors, upstream: Tensor, needs: Factors) -> Tensors:
    return (
        _multiplied(task, upstream, inputs.right.mT) if needs.left else None,
        _multiplied(task, inputs.left.mT, upstream) if needs.right else None,
    )


def _multiply_jvp(task: Task, inputs: Factors, tangents: Factors) -> Tensor:
    return total_of(
        [_multiplied(task, tangents.left, inputs.right), _multiplied(task, inputs.left, tangents.right)]
    )


def planned(
    name: str,
    outputs: int,
    vjp: Callable[..., Tensors],
    jvp: Callable[..., Tensor] | None,
    compute: Callable[..., Tensors] | None = None,
) -> Primitive:
    """The primitive of one of the routes' operations."""
    inputs, shapes, _ = OPERATIONS[name]
    return Primitive(name, inputs, outputs, compute or functools.partial(plans.run, name), shapes, vjp, jvp)


PRODUCT = Primitive("product", ProductInputs, 1, _product, _product_shapes, _product_vjp, _product_jvp)
MATRIX = planned("matrix", 3, _matrix_vjp, _matrix_jvp, tiles.matrix)
MATRIX.fused_vjp = _matrix_gradients
PAIR_SUM = planned("pair_sum", 5, _pair_sum_vjp, _pair_sum_jvp, _pair_sum)
SOLVE = planned("solve", 1, _solve_vjp, _solve_jvp)
MULTIPLY = planned("multiply", 1, _multiply_vjp, _multiply_jvp)
# Its inputs are always detached.
RATES = planned("rates", 1, lambda *_: (None,) * 5, lambda task, inputs, _: torch.zeros_like(inputs.rates))
