"""Each operation's launches, and which work each Triton route takes."""

from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl

from ..operands import Operand, Request, Run, sizes_of
from ..task import EXACT_MEDIAN_ROWS, LINEAR, Task, spans
from ..weights import Conditions, Dense, Groups, Labels, RankOne, Shared, weights_of
from .centring import CRITERIA, Centring, Gram, centre_kernel, centred_weights_kernel
from .finish import Total
from .layout import INTERPRETED, constant
from .matrices import multiply_kernel, scale_kernel
from .pairs import Sums, Weights
from .problems import (
    MOST_FUSED_FEATURES,
    MOST_SHORT_FEATURES,
    MOST_TINY_ROWS,
    MULTIPROCESSORS,
    PANEL_BYTES,
    FewRows,
    Float32Problem,
    Fused,
    Panel,
    Problem,
    ShortRows,
    Tiled,
    products_for,
    window_of,
)
from .program import Buffer, Builder, Float64, build, ceil_div
from .solve import labels_kernel, solve_kernel
from .tile_shapes import Tiles, power_of_two

MOST_FEW_ROWS = 128  # in each part, and in a solve
MOST_STORED_ROWS = EXACT_MEDIAN_ROWS  # of all parts, where every pair's t is kept at once
NO_WEIGHTS = Weights(None, None, None, None, constant(False), 0, 0)
NO_TOTAL = Total(None, Float64(0), 0, 0)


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
    kind, sizes = problem_type(route, request, task, inputs.a), sizes_of(task, inputs.a, inputs.b)
    if (
        kind is None
        or operation not in _OF_SETS
        or (task.weights == "Conditions" and sizes.n > MOST_FEW_ROWS)
    ):
        return None
    return build(request, sizes.batch, lambda builder: _OF_SETS[operation](builder, kind))


def problem_type(route: str, request: Request, task: Task, rows: Operand) -> type[Problem] | None:
    _, n, m, features = sizes_of(task, rows, request.inputs.b)
    if route == "triton-float64":
        return Problem
    longest, parts = max(n, m // task.draws), 1 if task.blocks == "own" else 1 + task.draws
    room = MOST_TINY_ROWS if longest <= MOST_TINY_ROWS else power_of_two(max(longest, 64))
    suits = {
        "triton-few-rows": longest <= MOST_FEW_ROWS
        and (features <= MOST_SHORT_FEATURES or parts * room <= MOST_STORED_ROWS),
        "triton-direct": features <= MOST_SHORT_FEATURES,
        "triton-fused": features <= MOST_FUSED_FEATURES and not 0 < request.facts.capability < 80,
        "triton-tiled": True,
    }
    if rows.dtype != torch.float32 or not suits.get(route):
        return None
    if route in ("triton-fused", "triton-tiled"):
        return Fused if route == "triton-fused" else Tiled
    return ShortRows if features <= MOST_SHORT_FEATURES else FewRows


def _pair_sum(builder: Builder, kind: type[Problem]) -> None:
    _, task, inputs, outputs = builder.request[:4]
    problem = kind(
        builder, task, inputs.a, inputs.b, inputs.rates, (outputs.grad_a, outputs.grad_b), inputs.mix
    )
    given, weight_sum, gram = (
        weights_of(task, inputs.weight_fields),
        task.weight_sum(problem.n, problem.m),
        None,
    )
    if isinstance(given, Conditions):
        gram = _conditions_gram(builder, given)
    may_shift = weight_sum is not None and not task.gradient_only
    problem.prepare(outputs.rates, may_shift, gram, whole=kind is FewRows)
    if gram:
        solved = builder.allocate(problem.n, problem.n, dtype=torch.float64)
        _launch_solve(builder, gram.window.pointer, None, solved, given.ridge, problem.n, problem.n)
        weights = _symmetric(solved, range(problem.n))
    else:
        weights = _weights(builder, given, problem)
    sums = None
    if isinstance(problem, Float32Problem):
        sums = problem.begin_sweep(panels := problem.panels())
        for panel in panels:
            problem.sweep(panel, weights)
    total = Total(
        builder.buffer(outputs.total),
        Float64(weight_sum or 0),
        int(task.blocks == "all"),
        int(task.nonnegative),
    )
    problem.finish(weights, sums, NO_TOTAL if task.gradient_only else total)


def _conditions_gram(builder: Builder, conditions: Any) -> Any:
    task, y = builder.request.task, conditions.y
    problem = Problem(
        builder, Task(task.y_profile, task.backend, task.precision, "own"), y, y, conditions.rates
    )
    window = window_of(
        builder.allocate(problem.n, problem.n, dtype=torch.float64), problem.all_rows, problem.all_rows
    )
    return problem.direct_matrix(window, builder.numbers(conditions.rates), builder.tiles["conditions"])


def _symmetric(matrix: Buffer, rows: range) -> Weights:
    return Weights(None, None, None, (matrix,) * 3, constant(True), rows.start, len(rows))


def _weights(builder: Builder, given: Any, problem: Problem) -> Weights:
    task, counts = problem.task, (problem.n, problem.part_rows)
    if isinstance(given, Labels):
        labels, tiles = tuple(map(builder.buffer, given[:2])), builder.tiles["labels"]
        factors = tuple(builder.allocate(count, dtype=torch.float64) for count in counts)
        programs = ceil_div(max(counts), tiles.rows)
        builder.launch(
            labels_kernel, tiles, programs, labels=labels, weights=factors, counts=counts,
            ridges=builder.numbers(given.ridge), programs=programs, ROWS=tiles.rows,
        )  # fmt: skip
        return NO_WEIGHTS._replace(across=factors, within=factors, groups=labels)
    pointers = tuple(map(builder.buffer, given))
    if isinstance(given, RankOne):
        return NO_WEIGHTS._replace(across=pointers[:2], within=pointers[2:])
    if isinstance(given, Groups):
        return NO_WEIGHTS._replace(across=pointers[:2], within=pointers[:2], groups=pointers[2:])
    if isinstance(given, Shared) and task.symmetric_weights and task.blocks != "cross":
        return _symmetric(pointers[0], range(problem.n))
    return NO_WEIGHTS._replace(dense=(pointers * 3)[:3]) if isinstance(given, Shared | Dense) else NO_WEIGHTS


def _matrix(builder: Builder, kind: type[Problem]) -> None:
    _, task, inputs, outputs = builder.request[:4]
    problem = kind(builder, task, inputs.a, inputs.b, inputs.rates)
    problem.prepare(outputs.rates, may_shift=False)
    rows, columns = range(problem.n), problem.all_rows[-problem.m :]
    known = inputs.distances and window_of(builder.buffer(inputs.distances), rows, columns)
    problem.fill(window_of(builder.buffer(outputs.values), rows, columns), kernel=True, known=known)


def _rates(builder: Builder, kind: type[Problem]) -> None:
    _, task, inputs, outputs = builder.request[:4]
    kind(builder, task, inputs.a, inputs.b, inputs.rates).prepare(outputs.result, may_shift=False)


def _dependence(builder: Builder, kind: type[Problem]) -> None:
    """Each side's gradient is its own route's pair sum, under the weights that `centring` gives it."""
    request = _, task, inputs, outputs, *_ = builder.request
    tasks = task.sides()
    y_kind = next(
        filter(None, (problem_type(route, request, tasks[1], inputs.b) for route in request.routes)), Problem
    )
    kinds = (Problem, Problem) if Problem in (kind, y_kind) else (kind, y_kind)
    sides: list[Any] = []
    for index, (rows, side_task) in enumerate(zip(inputs[:2], tasks, strict=True)):
        gradients, centred = (outputs[1 + index], None), side_task.profile == LINEAR
        side = kinds[index](builder, side_task, rows, rows, inputs[2 + index], gradients, centred=centred)
        side.prepare(outputs[3 + index], True, whole=kinds[0] is not Problem and side.n <= MOST_STORED_ROWS)
        sides.append(side)
    criteria = builder.allocate(int(CRITERIA), dtype=torch.float64)
    sums = None if kinds[0] is Problem else _dependence_in_float32(builder, sides, criteria)
    if sums is None or task.precision == "float32":
        effects = [builder.allocate(2, side.n, dtype=torch.float64) for side in sides]
        tiles = max((side.float64_tiles() for side in sides), key=lambda tiles: tiles.features)
        centring = _centring(task, sides, (None, None), effects, criteria)
        shares = _room_for_shares(builder, sides[0].n, tiles.rows)
        for level in range(2):
            _launch_centre(builder, centring, level, sides[0].all_rows, tiles, shares, sums)
        for index, side in enumerate(sides):
            if side.gradients:
                side.finish(NO_WEIGHTS, None, NO_TOTAL, centring, index)


def _dependence_in_float32(
    builder: Builder, sides: list[Float32Problem], criteria: Buffer
) -> tuple[Sums | None, ...]:
    """Returns the sums of each side's sweep."""
    task, n, tiles, all_rows = builder.request.task, sides[0].n, builder.tiles["centre"], sides[0].all_rows
    height = min(
        max(128, PANEL_BYTES // 6 // (4 * n) // 128 * 128), *(side.most_panel_rows() for side in sides)
    )
    panels = [Panel(all_rows[span], all_rows) for span in spans(n, height, 128)]
    sums = tuple(side.begin_sweep(panels) if side.gradients else None for side in sides)
    effects, shares = [builder.allocate(2, n) for _ in sides], _room_for_shares(builder, n, tiles.rows)

    def centring_of(panel: Panel) -> Centring:
        return _centring(task, sides, [side.arguments(panel) for side in sides], effects, criteria)

    for level in range(2):
        for panel in [Panel(all_rows, all_rows)] if sides[0].whole else panels:
            with builder.temporary():
                _launch_centre(builder, centring_of(panel), level, panel.rows, tiles, shares, None)
    for panel in panels if any(sums) else ():
        with builder.temporary():
            centring, programs = centring_of(panel), ceil_div(len(panel.rows), tiles.rows)
            windows = tuple(each and window_of(builder.allocate(len(panel.rows), n), *panel) for each in sums)
            builder.launch(
                centred_weights_kernel, tiles, programs, centring=centring, windows=windows, programs=programs,
                ROWS=tiles.rows, COLUMNS=tiles.columns,
            )  # fmt: skip
            for side, gram, window in zip(sides, centring.sides, windows, strict=True):
                if window:
                    side.sweep(panel, _symmetric(window.pointer, panel.rows), gram.stored)
    return sums


def _centring(task: Task, sides: Any, stored: Any, effects: list[Buffer], criteria: Buffer) -> Centring:
    grams = [
        Gram(side.batch, side.formula, side.facts, side.rates, window, own)
        for side, window, own in zip(sides, stored, effects, strict=True)
    ]
    return Centring(tuple(grams), criteria, int(not task.self_pairs), constant(task.normalised))


def _room_for_shares(builder: Builder, n: int, height: int) -> Buffer:
    return builder.allocate(ceil_div(n, height), 4, dtype=torch.float64)


def _launch_centre(
    builder: Builder,
    centring: Centring,
    level: int,
    rows: range,
    tiles: Tiles,
    shares: Buffer,
    guarded_sums: Any,
) -> None:
    task, programs = builder.request.task, ceil_div(len(rows), tiles.rows)
    in_float64 = centring.sides[0].stored is None
    room = builder.allocate(programs, tiles.rows, tiles.columns, dtype=torch.float64) if in_float64 else None
    builder.launch(
        centre_kernel, tiles, programs, centring=centring, guarded_sums=guarded_sums, shares_ptr=shares, tiles_ptr=room,
        total_ptr=builder.buffer(builder.request.outputs.total), first_block=rows.start // tiles.rows, programs=programs,
        learns=int(task.grad_a or task.grad_b), LEVEL=level, ROWS=tiles.rows, COLUMNS=tiles.columns, STEP=tiles.features,
    )  # fmt: skip


def _solve(builder: Builder) -> None:
    (gram, rhs, ridge), (result,) = builder.request.inputs, builder.request.outputs
    _launch_solve(
        builder, builder.buffer(gram), builder.buffer(rhs), builder.buffer(result), ridge, *result.shape[1:]
    )


def _launch_solve(
    builder: Builder, gram: Buffer, rhs: Buffer | None, result: Buffer, ridge: Operand, n: int, width: int
) -> None:
    padded, programs = max(16, power_of_two(n)), min(width, ceil_div(MULTIPROCESSORS, builder.batch))
    tiles = Tiles(padded, padded, 0, {16: 1, 32: 2, 64: 4, 128: 16}[padded])
    programs = 1 if INTERPRETED else programs  # Its programs run one after another.
    builder.launch(
        solve_kernel, tiles, programs, gram_ptr=gram, rhs_ptr=rhs, result_ptr=result, ridges=builder.numbers(ridge),
        n=n, width=width, programs=programs, N=padded,
        FACTOR=tl.float32 if builder.request.task.well_conditioned else tl.float64,
    )  # fmt: skip


def _multiply(builder: Builder) -> None:
    (left, right), (result,), tiles = (
        builder.request.inputs,
        builder.request.outputs,
        builder.tiles["multiply"],
    )
    _, rows, columns = result.shape
    builder.launch(
        multiply_kernel, tiles, ceil_div(rows, tiles.rows) * ceil_div(columns, tiles.rows),
        left_ptr=builder.buffer(left), right_ptr=builder.buffer(right), result_ptr=builder.buffer(result),
        left_strides=_with_constant_ones(left.steps()), right_strides=_with_constant_ones(right.steps()),
        rows=rows, columns=columns, depth=left.shape[2], SIDE=tiles.rows, STEP=tiles.features,
        PRODUCTS=products_for(builder, builder.request.task),
    )  # fmt: skip


def _with_constant_ones(strides: tuple[int, ...]) -> tuple[Any, ...]:
    """So that the compiler knows along which axis the loads are contiguous."""
    return strides[0], *(constant(1) if step == 1 else step for step in strides[1:])


def _scale(builder: Builder) -> None:
    (gradient, factors), (result,), tiles = (
        builder.request.inputs,
        builder.request.outputs,
        builder.tiles["scale"],
    )
    source, problems = builder.buffer(gradient), factors.shape[0] if factors.shape else 1
    builder.launch(
        scale_kernel, tiles, ceil_div(source.size, tiles.columns), gradient_ptr=source,
        factors_ptr=builder.buffer(factors), result_ptr=builder.buffer(result), factor_stride=sum(factors.steps()),
        problem_size=source.size // problems, size=source.size, BLOCK=tiles.columns,
    )  # fmt: skip


_OF_SETS: dict[str, Callable[[Builder, type[Problem]], None]] = {
    "pair_sum": _pair_sum,
    "matrix": _matrix,
    "rates": _rates,
    "dependence": _dependence,
}
