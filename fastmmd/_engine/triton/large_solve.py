"""cmmd of more rows than our solve takes: one plan for the conditions, torch's solve and the sweep."""

from collections.abc import Callable
from typing import Any

import torch

from ..fallback import solve_shifted
from ..operands import Operand, Request, Run
from .kernels.solve import shift_kernel
from .program import Builder, build, ceil_div

# While rows · k(0) / λ, which bounds the condition number, is under this, a float64 factor cannot fail.
SAFE_CONDITION = 1e12


def plan(
    request: Request,
    batch: int,
    conditions_gram: Callable[[Builder, Any, Any], Any],
    add_sweep: Callable[[Builder], None],
) -> Run:
    task, inputs = request.task, request.inputs
    y, rates, ridge = inputs.weight_fields[:3]
    # The two matrices follow the call's own operands, whose number the plan does not know, so they count from
    # the end. The workspace comes last.
    shape = batch, y.shape[1], y.shape[1]
    gram, shifted = (Operand(place, shape, torch.float64) for place in (-2, -3))
    least_ridge = shape[1] * rates.shape[1] / SAFE_CONDITION if task.y_profile.traits.bounded else None

    def add_grams(builder: Builder) -> None:
        problem, matrix = conditions_gram(builder, inputs.weight_fields[:3], builder.buffer(gram))
        problem.launch_differences(None, None, matrix)
        tiles = builder.tiles["scale"]
        buffers = {"gram_ptr": builder.buffer(gram), "shifted_ptr": builder.buffer(shifted)}
        programs = ceil_div(shape[1] ** 2, tiles.columns)
        builder.launch(shift_kernel, tiles, programs, **buffers, ridges=builder.numbers(ridge), n=shape[1])

    write_grams = build(request, batch, add_grams)
    solved = inputs._replace(weights_0=gram, weights_1=None, weights_2=None)
    sweep = build(request._replace(task=task._replace(weights="Shared"), inputs=solved), batch, add_sweep)

    def run(operands: list[Any], addresses: list[Any]) -> None:
        grams = [operands[0].new_empty(shape, dtype=torch.float64) for _ in range(2)]
        write_grams(operands + grams, addresses + [each.data_ptr() for each in grams])
        safe = least_ridge is not None and ridge.on_host and operands[ridge.place][0] > least_ridge
        weights = solve_shifted(grams[0], grams[1], None, may_fail=not safe)[0].mT.contiguous()
        sweep([*operands, weights], [*addresses, weights.data_ptr()])

    return run
