"""Each operation as one call to the C++ loops. The fields follow the structs in native/arguments.h."""

import functools
import itertools
import math
import struct
from array import array
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch

from .. import recorder
from ..operands import Operand, Request, Run, sizes_of
from ..task import AA, Profile, Task, singular
from ..weights import BlockWeights, counted_rows, weights_of
from . import library

# of numbers and bytes, which are packed once, and of operands, which stand for their address
Fields = list[Any]

_RULES = {"": 0, "mean": 1, "median": 2, "scale": 3}
_EVENTS = {1: "cpu:float64", 2: "cpu:anchors", 4: "cpu:shortcut", 8: "cpu:lanes"}
_SINGULAR, _NO_MEMORY = 16, 32


def plan(request: Request) -> Run | None:
    name = request.operation
    if request.has_implicit_weights:
        # A batch's solves are better done together, before its sums.
        alone = request.task.weights == "Conditions" and request.inputs.weights_0.shape[0] == 1
        name = "conditioned" if alone else ""
    if library.loops is None or name not in _FIELDS:
        return None
    function, fields_of = library.loops[name], _FIELDS[name]
    fixed, layout, places = _packed(fields_of(request.task, request.inputs, request.outputs))
    pack, in_order = struct.Struct(layout).pack, itemgetter(*places)
    on_host = [operand.place for operand in request.inputs if operand and operand.on_host]

    def run(operands: list[Any], addresses: list[Any]) -> None:
        for place in on_host:
            operands[place], addresses[place] = _in_memory(operands[place])
        status = function(pack(*in_order(fixed + addresses)), torch.get_num_threads())
        if status >= _SINGULAR or recorder.listeners:
            _report(status, request, operands)

    return run


@functools.lru_cache(256)
def _in_memory(numbers: tuple[float, ...]) -> tuple[Any, int]:
    doubles = array("d", numbers)
    return doubles, doubles.buffer_info()[0]


def _packed(fields: Fields) -> tuple[list[bytes], str, list[int]]:
    """The runs of fixed bytes, the whole's format, and its items' places among the runs and addresses."""
    runs = [
        (is_operand, list(run)) for is_operand, run in itertools.groupby(fields, lambda x: type(x) is Operand)
    ]
    fixed = [b"".join(map(_as_bytes, run)) for is_operand, run in runs if not is_operand]
    layout, places, taken = "", [], itertools.count()
    for is_operand, run in runs:
        places += [len(fixed) + operand.place for operand in run] if is_operand else [next(taken)]
        layout += f"{len(run)}Q" if is_operand else f"{len(fixed[places[-1]])}s"
    return fixed, layout, places


def _as_bytes(field: Any) -> bytes:
    if type(field) is bytes:
        return field
    return struct.pack("d", field) if type(field) is float else struct.pack("q", field or 0)


def _report(status: int, request: Request, operands: Sequence[Any]) -> None:
    if status & _NO_MEMORY:
        raise MemoryError(f"fastmmd could not allocate memory for {request.operation}")
    if status & _SINGULAR:
        ridge = request.inputs.ridge if request.operation == "solve" else request.inputs.weights_2
        raise ValueError(singular(float(operands[ridge.place][0])))
    for bit, event in _EVENTS.items():
        if status & bit:
            recorder.record(event)


def _numbers(numbers: Operand) -> Fields:
    return [numbers, 0 if numbers.on_host else numbers.shape[1]]


def _profile(profile: Profile) -> Fields:
    traits = profile.traits
    return [
        profile.formula.encode().ljust(24, b"\0"),
        *map(float, (profile.exponent, profile.offset, profile.flat_below)),
        *(profile.order, profile.squared, traits.radial, traits.bounded, traits.smooth),
    ]


def _sets(
    task: Task,
    a: Operand,
    b: Operand,
    rates: Operand,
    resolved: Operand | None,
    counted: Sequence[Any] = (None, None),
) -> Fields:
    return [
        *_profile(task.profile),
        *(a, None if task.blocks == "own" else b, *_numbers(rates), resolved),
        *sizes_of(task, a, b),
        *(rates.shape[1], a.dtype is torch.float64, task.draws, task.draws_first, _RULES[task.rule]),
        *counted,
    ]


def _weights(weights: BlockWeights) -> Fields:
    dense: Any = weights.matrix
    return [
        *weights,
        *(
            (0, 0, 0, 0)
            if dense is None
            else (math.prod(dense.shape[-2:]), dense.shape[-1], 1, dense.dtype is torch.float64)
        ),
    ]


def _pair_sum(task: Task, inputs: Any, outputs: Any) -> Fields:
    _, n, m, _ = sizes_of(task, inputs.a, inputs.b)
    weights, weight_sum = weights_of(task, inputs.weight_fields), task.weight_sum(n, m)
    return [
        *_sets(task, inputs.a, inputs.b, inputs.rates, outputs.rates, counted_rows(weights)),
        *[field for kind in range(3) for field in _weights(weights.block(kind))],
        *map(float, (*task.scales(n, m), math.nan if weight_sum is None else weight_sum)),
        *(task.has_self_pairs(AA), task.self_pairs),
        *(task.per_bandwidth, task.nonnegative, task.options.precision == "float32"),
        *(task.symmetric_weights, not task.float32_total, task.gradient_only),
        *(inputs.bandwidth_weights, inputs.distances, outputs.total, outputs.grad_a, outputs.grad_b),
    ]


def _conditioned(task: Task, inputs: Any, outputs: Any) -> Fields:
    y, rates, ridge = inputs.weight_fields[:3]
    own = Task(task.y_profile, task.options, blocks="own")
    unweighted = task._replace(weights="Uniform")
    return [*_pair_sum(unweighted, inputs, outputs), *_sets(own, y, y, rates, None), *_numbers(ridge)]


def _dependence(task: Task, inputs: Any, outputs: Any) -> Fields:
    x_task, y_task = task.sides()
    return [
        *_sets(x_task, inputs.a, inputs.a, inputs.rates, outputs.rates),
        *_sets(y_task, inputs.b, inputs.b, inputs.y_rates, outputs.y_rates),
        *(not task.self_pairs, task.normalised, outputs.total, outputs.grad_a, outputs.grad_b),
    ]


def _matrix(task: Task, inputs: Any, outputs: Any) -> Fields:
    sets = _sets(task, inputs.a, inputs.b, inputs.rates, outputs.rates)
    return [*sets, outputs.values, outputs.distances, inputs.distances]


def _product(task: Task, inputs: Any, outputs: Any) -> Fields:
    sets = _sets(task, inputs.a, inputs.b, inputs.rates, None)
    return [*sets, inputs.vectors, outputs.result, inputs.vectors.shape[2]]


def _margins(task: Task, inputs: Any, outputs: Any) -> Fields:
    sums = outputs.row_sums, outputs.column_sums or outputs.row_sums
    return [*_sets(task, inputs.a, inputs.b, inputs.rates, None), task.self_pairs, *sums]


def _rates(task: Task, inputs: Any, outputs: Any) -> Fields:
    return _sets(task, inputs.a, inputs.b, inputs.rates, outputs.result, inputs[3:])


def _solve(task: Task, inputs: Any, outputs: Any) -> Fields:
    return [inputs.gram, inputs.rhs, outputs.result, *outputs.result.shape, *_numbers(inputs.ridge)]


def _multiply(task: Task, inputs: Any, outputs: Any) -> Fields:
    (left, right), (result,) = inputs, outputs
    sizes = *result.shape, left.shape[2], left.dtype is torch.float64
    return [left, right, result, *left.steps(), *right.steps(), *sizes]


_FIELDS = {
    function.__name__[1:]: function
    for function in (
        _pair_sum,
        _conditioned,
        _dependence,
        _matrix,
        _product,
        _margins,
        _rates,
        _solve,
        _multiply,
    )
}
