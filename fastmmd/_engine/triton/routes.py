"""Which work each Triton route takes, and each operation's launches."""

import math
from functools import partial
from typing import Any

import torch
import triton.language as tl

from ..operands import Operand, Request, Run, sizes_of
from ..task import Task
from ..weights import Conditions, Dense, Groups, Labels, RankOne, Shared, Shares, weights_of
from . import dependence, large_solve
from .kernels.finish import Total
from .kernels.layout import INTERPRETED, constant
from .kernels.matrices import DirectMatrix, multiply_kernel, scale_kernel
from .kernels.pairs import Weights
from .kernels.row_weights import labels_kernel, shares_kernel
from .kernels.solve import solve_kernel
from .problem import (
    MOST_SHORT_FEATURES,
    MOST_TINY_ROWS,
    MULTIPROCESSORS,
    NO_TOTAL,
    NO_WEIGHTS,
    Operands,
    Problem,
    symmetric_weights,
    window_of,
)
from .program import Buffer, Builder, Float64, build, ceil_div
from .sweeps import (
    HALVES_BYTES,
    MOST_FUSED_FEATURES,
    FewRows,
    Float32Problem,
    Fused,
    ShortRows,
    Tiled,
    products_for,
)
from .tile_shapes import TILES, Tiles, power_of_two

MOST_FEW_ROWS = 128  # in each part, and in a solve
MOST_STORED_ROWS = 4096  # of all parts, each padded to its tiles, where every pair's t is kept at once
SOLVE_WARPS = {16: 1, 32: 2, 64: 4, 128: 16}  # by padded rows, which lie in registers


def plan(route: str, request: Request) -> Run | None:
    """None for work that does not suit the route."""
    operation, task, inputs = request[:3]
    if request.device.type == "cpu" and not INTERPRETED:
        raise ValueError(
            "backend='triton' needs CUDA tensors, or TRITON_INTERPRET=1 before Triton is imported"
        )
    if operation == "solve":
        fits = route == "triton-few-rows" and inputs.gram.shape[1] <= MOST_FEW_ROWS
        return build(request, inputs.gram.shape[0], _solve) if fits else None
    if operation == "multiply":
        fits = route == "triton-tiled" and inputs.left.dtype == torch.float32
        return build(request, inputs.left.shape[0], _multiply) if fits else None
    if operation == "scale":
        return build(request, 1, _scale)
    kind, sizes = _problem_type(route, request, inputs.a), sizes_of(task, inputs.a, inputs.b)
    if (
        kind is None
        or operation == "margins"
        or (operation == "product" and not _fuses_product(request, kind))
    ):
        return None
    if task.weights == "Conditions" and sizes.n > MOST_FEW_ROWS:
        return large_solve.plan(request, sizes.batch, _conditions_gram, partial(_pair_sum, kind=kind))
    if operation == "dependence":
        for_y = filter(None, (_problem_type(each, request, inputs.b) for each in request.routes))
        return build(
            request, sizes.batch, partial(dependence.add_launches, kinds=(kind, next(for_y, Problem)))
        )
    add_launches: Any = {"pair_sum": _pair_sum, "matrix": _matrix, "product": _product, "rates": _rates}[
        operation
    ]
    return build(request, sizes.batch, partial(add_launches, kind=kind))


def _problem_type(route: str, request: Request, rows: Operand) -> type[Problem] | None:
    if route == "triton-float64":
        return Problem
    if rows.dtype != torch.float32:
        return None
    task = request.task
    _, n, m, features = sizes_of(task, rows, request.inputs.b)
    short = features <= MOST_SHORT_FEATURES
    if route == "triton-few-rows":
        longest = max(n, m // task.draws)
        padded = MOST_TINY_ROWS if longest <= MOST_TINY_ROWS else max(64, power_of_two(longest))
        fits = longest <= MOST_FEW_ROWS and (short or (1 + task.draws) * padded <= MOST_STORED_ROWS)
        return (ShortRows if short else FewRows) if fits else None
    if route == "triton-direct":
        return ShortRows if short else None
    if route == "triton-fused":
        return Fused if features <= MOST_FUSED_FEATURES and request.hardware.has_tensor_cores else None
    return Tiled if route == "triton-tiled" else None


def _fuses_product(request: Request, kind: type[Problem]) -> bool:
    """It takes rows that are packed at once, and as many vectors as fit in registers. Each program walks
    all columns, so a few rows would leave the device empty for long."""
    (batch, n, m, features), tiles = sizes_of(request.task, *request.inputs[:2]), TILES["gram product"]
    halves = (4 if request.hardware.has_tensor_cores else 8) * (n + m) * (features + MOST_FUSED_FEATURES)
    fills = batch * n >= tiles.rows * MULTIPROCESSORS // 2 or m <= MOST_STORED_ROWS
    fits = halves <= HALVES_BYTES and request.inputs.vectors.shape[2] <= tiles.columns
    return issubclass(kind, Fused) and features > MOST_SHORT_FEATURES and fits and fills


def _pair_sum(builder: Builder, kind: type[Problem]) -> None:
    _, task, inputs, outputs = builder.request[:4]
    operands = Operands(
        inputs.a,
        inputs.b,
        inputs.rates,
        outputs.rates,
        outputs.grad_a,
        outputs.grad_b,
        inputs.bandwidth_weights,
    )
    problem, given = kind(builder, task, operands), weights_of(task, inputs.weight_fields)
    weight_sum, n = task.weight_sum(problem.n, problem.m), problem.n
    gram = None
    if isinstance(given, Conditions):
        _, gram = _conditions_gram(builder, given, builder.allocate(n, n, dtype=torch.float64))
    # First, as all that follows reads the cleaned rows.
    shares = _shares(builder, given, problem) if isinstance(given, Shares) else None
    if shares or isinstance(given, RankOne):
        problem.row_weights = shares.across if shares else tuple(map(builder.buffer, given[:2]))
    problem.prepare(weight_sum is not None and not task.gradient_only, gram, whole=kind is FewRows)
    if gram:
        solved = builder.allocate(n, n, dtype=torch.float64)
        _launch_solve(builder, gram.window.pointer, None, solved, given.ridge, (n, n))
        weights = symmetric_weights(solved, range(n))
    else:
        weights = shares or _weights(builder, given, problem)
    sums = None
    if isinstance(problem, Float32Problem):
        sums = problem.begin_sweep(panels := problem.panels())
        for panel in panels:
            problem.sweep(panel, weights)
    whole, nonnegative = int(task.blocks in ("all", "score")), int(task.nonnegative)
    total = Total(builder.buffer(outputs.total), Float64(weight_sum or 0), whole, nonnegative)
    problem.finish(weights, sums, NO_TOTAL if task.gradient_only else total)


def _conditions_gram(builder: Builder, conditions: Any, target: Buffer) -> tuple[Problem, DirectMatrix]:
    task, (y, rates, _) = builder.request.task, conditions
    problem = Problem(builder, Task(task.y_profile, task.options, blocks="own"), Operands(y, y, rates))
    window = window_of(target, problem.all_rows, problem.all_rows)
    matrix = problem.direct_matrix(window, builder.tiles["conditions"])
    return problem, matrix._replace(rates=builder.numbers(rates))


def _shares(builder: Builder, given: Any, problem: Problem) -> Weights:
    counts, sets, tiles = (problem.n, problem.m), problem.batch[:2], builder.tiles["shares"]
    features = problem.features

    def for_each_row() -> tuple[Buffer, ...]:
        return tuple(builder.allocate(count, dtype=torch.float64) for count in counts)

    shares, own_shares = for_each_row(), None if problem.task.self_pairs else for_each_row()
    cleaned = tuple(
        builder.allocate(count, features, dtype=rows.dtype) if weights else rows
        for count, rows, weights in zip(counts, sets, given, strict=True)
    )
    builder.launch(
        shares_kernel,
        tiles,
        min(ceil_div(max(counts) * features, tiles.columns), ceil_div(4 * MULTIPROCESSORS, builder.batch)),
        given=tuple(map(builder.buffer, given)),
        sets=sets,
        cleaned=cleaned,
        shares=shares,
        own_shares=own_shares,
        counts=counts,
        features=features,
    )
    problem.batch = problem.batch._replace(a=cleaned[0], b=cleaned[1])
    return NO_WEIGHTS._replace(across=shares, within=own_shares or shares)


def _weights(builder: Builder, given: Any, problem: Problem) -> Weights:
    task, counts = problem.task, (problem.n, problem.part_rows)
    if isinstance(given, Labels):
        sides: Any = given[:2]
        labels, tiles = tuple(map(builder.buffer, sides)), builder.tiles["labels"]
        factors = tuple(builder.allocate(count, dtype=torch.float64) for count in counts)
        ridges, programs = builder.numbers(given[2]), ceil_div(max(counts), tiles.rows)
        builder.launch(
            labels_kernel, tiles, programs, labels=labels, weights=factors, counts=counts, ridges=ridges
        )
        return NO_WEIGHTS._replace(across=factors, within=factors, groups=labels)
    pointers = tuple(map(builder.buffer, given))
    if isinstance(given, RankOne):
        return NO_WEIGHTS._replace(across=pointers[:2], within=pointers[2:])
    if isinstance(given, Groups):
        return NO_WEIGHTS._replace(across=pointers[:2], within=pointers[:2], groups=pointers[2:])
    if isinstance(given, Shared) and task.symmetric_weights and task.blocks != "cross":
        return symmetric_weights(pointers[0], range(problem.n))
    return NO_WEIGHTS._replace(dense=(pointers * 3)[:3]) if isinstance(given, Shared | Dense) else NO_WEIGHTS


def _matrix(builder: Builder, kind: type[Problem]) -> None:
    _, task, inputs, outputs = builder.request[:4]
    problem = kind(builder, task, Operands(inputs.a, inputs.b, inputs.rates, outputs.rates))
    problem.prepare(may_shift=False)
    rows, columns = range(problem.n), problem.all_rows[-problem.m :]
    distances = inputs.distances and window_of(builder.buffer(inputs.distances), rows, columns)
    problem.fill(window_of(builder.buffer(outputs.values), rows, columns), kernel=True, distances=distances)


def _product(builder: Builder, kind: type[Fused]) -> None:
    _, task, inputs, (result,) = builder.request[:4]
    problem = kind(builder, task, Operands(inputs.a, inputs.b, inputs.rates))
    problem.prepare(may_shift=False)
    problem.multiply_gram(builder.buffer(inputs.vectors), builder.buffer(result), result.shape[2])


def _rates(builder: Builder, kind: type[Problem]) -> None:
    _, task, inputs, outputs = builder.request[:4]
    problem = kind(builder, task, Operands(inputs.a, inputs.b, inputs.rates, outputs.result))
    problem.row_weights = inputs.a_weights and tuple(map(builder.buffer, inputs[3:]))
    problem.prepare(may_shift=False)


def _solve(builder: Builder) -> None:
    _, _, inputs, (result,) = builder.request[:4]
    gram, rhs, target = map(builder.buffer, (inputs.gram, inputs.rhs, result))
    _launch_solve(builder, gram, rhs, target, inputs.ridge, result.shape[1:])


def _launch_solve(
    builder: Builder, gram: Buffer, rhs: Buffer | None, result: Buffer, ridge: Any, shape: tuple[int, ...]
) -> None:
    (n, width), padded = shape, max(16, power_of_two(shape[0]))
    builder.launch(
        solve_kernel,
        Tiles(padded, padded, 0, SOLVE_WARPS[padded]),
        1 if INTERPRETED else min(width, ceil_div(MULTIPROCESSORS, builder.batch)),
        gram_ptr=gram,
        rhs_ptr=rhs,
        result_ptr=result,
        ridges=builder.numbers(ridge),
        n=n,
        width=width,
        N=padded,
        FACTOR=tl.float32 if builder.request.task.well_conditioned else tl.float64,
    )


def _multiply(builder: Builder) -> None:
    _, task, (left, right), (result,) = builder.request[:4]
    (_, rows, columns), tiles = result.shape, builder.tiles["multiply"]
    builder.launch(
        multiply_kernel,
        tiles,
        ceil_div(rows, tiles.rows) * ceil_div(columns, tiles.rows),
        left_ptr=builder.buffer(left),
        right_ptr=builder.buffer(right),
        result_ptr=builder.buffer(result),
        left_strides=_with_constant_ones(left.steps()),
        right_strides=_with_constant_ones(right.steps()),
        rows=rows,
        columns=columns,
        depth=left.shape[2],
        PRODUCTS=products_for(builder, task),
    )


def _with_constant_ones(strides: tuple[int, ...]) -> tuple[Any, ...]:
    """So that the compiler knows along which axis the loads are contiguous."""
    return strides[0], *(constant(1) if step == 1 else step for step in strides[1:])


def _scale(builder: Builder) -> None:
    _, task, (gradient, factors), (result,) = builder.request[:4]
    source, tiles, problems = builder.buffer(gradient), builder.tiles["scale"], math.prod(factors.shape)
    builder.launch(
        scale_kernel,
        tiles,
        ceil_div(source.size, tiles.columns),
        gradient_ptr=source,
        factors_ptr=builder.buffer(factors),
        result_ptr=builder.buffer(result),
        factor_stride=sum(factors.steps()),
        problems=problems,
        run=math.prod(gradient.shape[int(task.draws_first) :]) // problems,
        size=source.size,
    )
