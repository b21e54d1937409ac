"""The primitives, and their derivatives in terms of one another, so that every order exists.

The derivative of a profile in t is the profile of the next order, and that of t along any direction is a
matrix of low rank. So each derivative of `PRODUCT` is another `PRODUCT`. These passes run in float64; the
first-order gradient of a pair sum or a matrix comes from the fused pass instead.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import tiles
from .dispatch import run
from .fallback import robust_centre
from .primitive import Primitive, Tensors, is_last_derivative, scaled
from .task import AB, Block, Task
from .weights import UNIFORM, WEIGHT_TYPES, BlockWeights, Dense, PairWeights

Factors = tuple[Tensor, Tensor] | None  # (batch, n, rank) and (batch, m, rank): the weights left_i · right_j


class SetInputs(NamedTuple):
    a: Any
    b: Any
    rates: Any = None  # unless the task has constants


class PairSumInputs(NamedTuple):
    a: Any
    b: Any
    rates: Any = None
    weights_0: Any = None  # the fields of the task's kind of `PairWeights`
    weights_1: Any = None
    weights_2: Any = None
    weights_3: Any = None
    mix: Any = None  # (batch, bandwidths) factors of the kernel's terms, for a gradient alone
    distances: Any = None  # that `MATRIX` kept

    @property
    def weight_fields(self) -> Tensors:
        return self[3:7]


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
    def factors(self) -> Factors:
        return None if self.left is None else (self.left, self.right)

    @property
    def mask(self) -> BlockWeights:
        return BlockWeights(None, None, self.left_groups, self.right_groups, self.dense)


class SolveInputs(NamedTuple):
    gram: Any
    rhs: Any


class MultiplyInputs(NamedTuple):
    left: Any
    right: Any


def total_of(terms: Sequence[Any]) -> Any:
    present = [term for term in terms if term is not None]
    return functools.reduce(torch.add, present) if present else None


def _contiguous(tensor: Tensor | None) -> Any:
    return tensor if tensor is None else tensor.contiguous()


def _slope(task: Task) -> Task:
    return task._replace(profile=task.profile.slope())


def _with_resolved_rates(task: Task, inputs: Any, resolved: Tensor | None) -> tuple[Task, Any]:
    """Derivatives hold data-derived bandwidths still."""
    if not (task.rule or task.constants):
        return task, inputs
    return task._replace(rule="", constants=()), inputs._replace(rates=resolved)


# Derivatives of t.


def _centred(task: Task, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if not task.profile.radial:
        return a.double(), b.double()
    centre = robust_centre(a.detach()).double()
    return a - centre, b - centre


def _with_ones(rows: Tensor) -> Tensor:
    return torch.nn.functional.pad(rows, (0, 1), value=1.0)


def _grad_wrt_a(
    task: Task, a: Tensor, b: Tensor, rates: Tensor, factors: Factors, mask: BlockWeights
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


def _elementwise_product(first: Factors, second: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Of two matrices of low rank, as factors."""
    if first is None:
        return second
    left, right = (
        (x.unsqueeze(3) * y.unsqueeze(2)).reshape(*x.shape[:2], -1)
        for x, y in zip(first, second, strict=True)
    )
    return left, right


def _transposed(factors: Factors) -> Factors:
    return factors and (factors[1], factors[0])


# PRODUCT


def _float64_product(
    task: Task, a: Tensor, b: Tensor, rates: Tensor, vectors: Tensor, factors: Factors, mask: BlockWeights
) -> Tensor:
    left, right = (None, None) if factors is None else (factor.double() for factor in factors)
    inputs = ProductInputs(
        a.double(),
        b.double(),
        rates,
        vectors.double(),
        left,
        right,
        mask.left_groups,
        mask.right_groups,
        mask.matrix,
    )
    return PRODUCT(task, inputs)


def _product_of(task: Task, inputs: ProductInputs) -> Tensor:
    return _float64_product(
        task, inputs.a, inputs.b, inputs.rates, inputs.vectors, inputs.factors, inputs.mask
    )


def _product(task: Task, inputs: ProductInputs) -> Tensors:
    return (
        tiles.product(task, inputs.a, inputs.b, inputs.rates, inputs.vectors, inputs.factors, inputs.mask),
    )


def _product_shapes(task: Task, inputs: ProductInputs) -> Tensors:
    return (inputs.a.new_empty(*inputs.a.shape[:2], inputs.vectors.shape[2]),)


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
    return total_of(terms).to(inputs.a.dtype) if terms else _product_shapes(task, inputs)[0].zero_()


# MATRIX


def _float64_matrix(task: Task, a: Tensor, b: Tensor, rates: Tensor) -> Tensor:
    plain = Task(task.profile, task.backend, task.precision, task.blocks)
    values = MATRIX(plain, SetInputs(a.double(), b.double(), rates))
    if task.blocks == "own" and not task.self_pairs:
        return values * (1 - torch.eye(a.shape[1], dtype=values.dtype, device=a.device))
    return values


def _matrix(task: Task, inputs: SetInputs) -> Tensors:
    return tiles.matrix(task, inputs.a, inputs.b, inputs.rates)


def _matrix_shapes(task: Task, inputs: SetInputs) -> Tensors:
    return inputs.a.new_empty(*inputs.a.shape[:2], inputs.b.shape[1]), None, None


def _matrix_vjp(
    task: Task, inputs: SetInputs, extras: Tensors, upstream: Tensor, needs: SetInputs
) -> Tensors:
    distances, resolved = extras
    task, inputs = _with_resolved_rates(task, inputs, resolved)
    kept = distances if task.keep_distances else None
    weighted = PairSumInputs(inputs.a, inputs.b, inputs.rates, upstream, upstream, upstream, distances=kept)
    return *_sample_gradients(task._replace(weights="Dense"), weighted, needs.a, needs.b), None


def _matrix_jvp(task: Task, inputs: SetInputs, tangents: SetInputs) -> Tensor:
    distance_tangent = total_of([left @ right.mT for left, right in _distance_jvp(task, inputs, tangents)])
    if distance_tangent is None:
        return _matrix_shapes(task, inputs)[0].zero_()
    return (_float64_matrix(_slope(task), *inputs) * distance_tangent).to(inputs.a.dtype)


# PAIR_SUM


def _pair_weights(task: Task, fields: Tensors) -> PairWeights:
    kind = WEIGHT_TYPES[task.weights]
    return kind(*fields[: len(kind._fields)])


def _pair_sum(task: Task, inputs: PairSumInputs) -> Tensors:
    a, b, rates, first, second, third, _, mix, distances = inputs
    weights: PairWeights = UNIFORM
    if first is not None and first is second is third and task.weights == "Dense":
        weights = Dense(*[first.contiguous()] * 3)
    elif first is not None:
        weights = _pair_weights(task, [_contiguous(field) for field in inputs.weight_fields])
    return run("pair_sum", task, a.contiguous(), b.contiguous(), _contiguous(rates), weights, mix, distances)


def _pair_sum_shapes(task: Task, inputs: PairSumInputs) -> Tensors:
    a, b, outputs = inputs.a, inputs.b, inputs.rates.shape[1] if task.per_bandwidth else 1
    total = a.new_empty(a.shape[0], outputs, dtype=torch.float32 if task.float32_total else torch.float64)
    return (
        total,
        a.new_empty(a.shape) if task.grad_a else None,
        b.new_empty(b.shape) if task.grad_b else None,
        None,
    )


def _block_task(task: Task, block: Block) -> Task:
    blocks = "own" if block.left == block.right else "cross"
    return Task(task.profile, task.backend, task.precision, blocks, self_pairs=task.self_pairs)


def _each_end(task: Task, inputs: PairSumInputs) -> Iterator[tuple[Block, Task, BlockWeights]]:
    """Each block as its rows see it, and as its columns do."""
    weights = _pair_weights(task, inputs.weight_fields)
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
    if is_last_derivative():
        result = PAIR_SUM.all_outputs(task._replace(grad_a=grad_a, grad_b=grad_b, gradient_only=True), inputs)
        return result[1] if grad_a else None, result[2] if grad_b else None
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
    if task.weights == "Dense":
        for block in task.each_block(inputs.a.shape[1], inputs.b.shape[1]):
            if needs[block.kind]:
                gram = _float64_matrix(
                    _block_task(task, block), parts[block.left], parts[block.right], inputs.rates
                )
                between_draws = block.kind != AB and block.left != block.right
                terms[block.kind].append(block.scale * ((gram + gram.mT) / 2 if between_draws else gram))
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
    grad_a, grad_b, resolved = extras
    last, weights_learn = is_last_derivative(), True in needs.weight_fields
    task, inputs = _with_resolved_rates(task, inputs, resolved)
    if task.per_bandwidth:
        whole = task._replace(per_bandwidth=False)
        if (
            last and not weights_learn
        ):  # One pass serves all bandwidths, each weighted by its upstream gradient.
            mixed = inputs._replace(mix=upstream.double().contiguous())
            return *_sample_gradients(whole, mixed, needs.a, needs.b), *[None] * 7
        each = [
            _pair_sum_vjp(whole, inputs._replace(rates=rates), extras, share, needs)
            for rates, share in zip(inputs.rates.split(1, 1), upstream.split(1, 1), strict=True)
        ]
        return [total_of(gradients) for gradients in zip(*each, strict=True)]
    if (task.grad_a or task.grad_b) and last:
        samples: Tensors = grad_a if task.grad_a else None, grad_b if task.grad_b else None
    else:
        samples = _sample_gradients(task, inputs, needs.a, needs.b)
    weights = [
        None if g is None else (g * (upstream.unsqueeze(2) if g.ndim == 3 else upstream)).to(given.dtype)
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
        (gradient.double() * tangent).reshape(gradient.shape[0], -1).sum(1, keepdim=True)
        for gradient, tangent in zip(
            gradients, (tangents.a, tangents.b, *tangents.weight_fields), strict=True
        )
        if gradient is not None
    ]
    like = _pair_sum_shapes(task, inputs)[0]
    return total_of(terms).to(like.dtype) if terms else like.zero_()


# SOLVE: A @ rhs for A = (gram + ridge·I)⁻¹, or W = A @ gram @ A without `rhs`.


def _solve(task: Task, inputs: SolveInputs) -> Tensors:
    result = run("solve", task, inputs.gram.contiguous(), _contiguous(inputs.rhs))
    failed = result.is_cpu and math.isnan(
        sum(result.as_strided(result.shape[:1], result.stride()[:1]).tolist())
    )
    if failed and all(tensor is None or tensor.isfinite().all() for tensor in inputs):
        raise ValueError(
            f"ridge={task.ridge:g} is too small for these conditions: K + ridge·I is singular in float64; "
            "use a larger ridge"
        )
    return (result,)


def _solve_shapes(task: Task, inputs: SolveInputs) -> Tensors:
    return (inputs.gram.new_empty((inputs.gram if inputs.rhs is None else inputs.rhs).shape),)


def _solved(task: Task, gram: Tensor, rhs: Tensor | None) -> Tensor:
    return SOLVE(task, SolveInputs(gram, rhs))


def _change_of_weights(task: Task, gram: Tensor, change: Tensor) -> Tensor:
    """A X A − A X W − W X A: how W moves as the gram matrix moves by X, and also the adjoint of that."""
    weights, half = _solved(task, gram, None), _solved(task, gram, change.mT).mT
    return _solved(task, gram, torch.baddbmm(half, change, weights, alpha=-1)) - weights @ half


def _solve_vjp(
    task: Task, inputs: SolveInputs, extras: Tensors, upstream: Tensor, needs: SolveInputs
) -> Tensors:
    if inputs.rhs is None:
        return _change_of_weights(task, inputs.gram, upstream), None
    solved = _solved(task, inputs.gram, upstream)
    return -solved @ _solved(task, *inputs).mT if needs.gram else None, solved


def _solve_jvp(task: Task, inputs: SolveInputs, tangents: SolveInputs) -> Tensor:
    if inputs.rhs is None:
        return _change_of_weights(task, inputs.gram, tangents.gram)
    from_gram = None if tangents.gram is None else -tangents.gram @ _solved(task, *inputs)
    return _solved(task, inputs.gram, total_of([tangents.rhs, from_gram]))


# MULTIPLY


def _multiplied(task: Task, left: Tensor | None, right: Tensor | None) -> Any:
    return None if left is None or right is None else MULTIPLY(task, MultiplyInputs(left, right))


def _multiply_vjp(
    task: Task, inputs: MultiplyInputs, extras: Tensors, upstream: Tensor, needs: MultiplyInputs
) -> Tensors:
    return (
        _multiplied(task, upstream, inputs.right.mT) if needs.left else None,
        _multiplied(task, inputs.left.mT, upstream) if needs.right else None,
    )


def _multiply_jvp(task: Task, inputs: MultiplyInputs, tangents: MultiplyInputs) -> Tensor:
    return total_of(
        [_multiplied(task, tangents.left, inputs.right), _multiplied(task, inputs.left, tangents.right)]
    )


PRODUCT = Primitive("product", ProductInputs, 1, _product, _product_shapes, _product_vjp, _product_jvp)
MATRIX = Primitive("matrix", SetInputs, 3, _matrix, _matrix_shapes, _matrix_vjp, _matrix_jvp)
PAIR_SUM = Primitive("pair_sum", PairSumInputs, 4, _pair_sum, _pair_sum_shapes, _pair_sum_vjp, _pair_sum_jvp)
SOLVE = Primitive("solve", SolveInputs, 1, _solve, _solve_shapes, _solve_vjp, _solve_jvp)
MULTIPLY = Primitive(
    "multiply",
    MultiplyInputs,
    1,
    compute=lambda task, inputs: (run("multiply", task, *inputs),),
    shapes=lambda task, inputs: (inputs.left.new_empty(*inputs.left.shape[:2], inputs.right.shape[2]),),
    vjp=_multiply_vjp,
    jvp=_multiply_jvp,
)
RATES = Primitive(  # Its inputs are always detached.
    "rates",
    SetInputs,
    1,
    compute=lambda task, inputs: (run("rates", task, *map(_contiguous, inputs)),),
    shapes=lambda task, inputs: (inputs.rates.new_empty(inputs.rates.shape),),
    vjp=lambda *_: (None, None, None),
    jvp=lambda task, inputs, tangents: torch.zeros_like(inputs.rates),
)
