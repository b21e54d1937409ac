"""Each primitive as one call to the C++ loops. The packed fields follow the structs in native/arguments.h."""

import functools
import math
from struct import Struct

import numpy as np
import torch
from torch import Tensor

from .. import recorder
from ..task import DependenceResult, MatrixResult, PairSumResult, Profile, Task, no_spread
from ..weights import BlockWeights, PairWeights
from . import library

_PROFILE, _SETS, _WEIGHTS = Struct("24s3d5q"), Struct("11q"), Struct("9q")
_PAIR_SUM, _MATRIX, _MARGINS = Struct("4d12q"), Struct("3q"), Struct("3q")
_DEPENDENCE, _SOLVE, _MULTIPLY = Struct("5q"), Struct("6qd"), Struct("14q")
_RULES = {"": 0, "mean": 1, "median": 2}
_NO_WEIGHTS = bytes(_WEIGHTS.size)
_EVENTS = {1: "cpu:float64", 2: "cpu:anchors", 4: "cpu:shortcut"}
_NO_SPREAD, _NO_MEMORY = 8, 32


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _call(name: str, arguments: bytes, rule: str = "") -> None:
    status = library.loops[name](arguments, torch.get_num_threads())  # type: ignore[index]
    if status & _NO_MEMORY:
        raise MemoryError(f"fastmmd could not allocate memory for {name}")
    if status & _NO_SPREAD and rule:
        raise ValueError(no_spread(rule))
    if recorder.listeners:
        for bit, event in _EVENTS.items():
            if status & bit:
                recorder.record(event)


@functools.lru_cache(64)
def _packed(profile: Profile) -> bytes:
    traits = profile.traits
    return _PROFILE.pack(
        *(profile.formula.encode(), profile.exponent, profile.offset, profile.flat_below),
        *(profile.order, profile.squared, traits.radial, traits.bounded, traits.smooth),
    )


def _sets(task: Task, a: Tensor, b: Tensor, given: Tensor | None) -> tuple[bytes, Tensor]:
    """The packed `Sets`, and the rates, which a rule will overwrite."""
    batch, n, features = a.shape
    if given is None:
        resolved = torch.from_numpy(np.array([task.constants] * batch))
    else:
        resolved = given.clone() if task.rule else given
    second = 0 if task.blocks == "own" else address(b)
    sizes = batch, n, b.shape[1], features, resolved.shape[1]
    packed = _SETS.pack(
        address(a), second, address(resolved), *sizes, a.dtype is torch.float64, task.draws, _RULES[task.rule]
    )
    return _packed(task.profile) + packed, resolved


def _weights(weights: BlockWeights) -> bytes:
    if (dense := weights.matrix) is not None:
        return _WEIGHTS.pack(0, 0, 0, 0, address(dense), *dense.stride(), dense.dtype is torch.float64)
    return _NO_WEIGHTS if weights.left is None else _WEIGHTS.pack(*map(address, weights), 0, 0, 0, 0)


def pair_sum(
    task: Task,
    a: Tensor,
    b: Tensor,
    given_rates: Tensor | None,
    weights: PairWeights,
    mix: Tensor | None,
    distances: Tensor | None,
) -> PairSumResult:
    sets, resolved = _sets(task, a, b, given_rates)
    batch, n, m = a.shape[0], a.shape[1], b.shape[1]
    outputs = resolved.shape[1] if task.per_bandwidth else 1
    total = a.new_empty((batch, outputs), dtype=torch.float32 if task.float32_total else torch.float64)
    grad_a = torch.empty_like(a) if task.grad_a else None
    grad_b = torch.empty_like(b) if task.grad_b else None
    blocks = b"".join([_weights(weights.block(kind)) for kind in range(3)]) if weights else _NO_WEIGHTS * 3
    weight_sum = task.weight_sum(n, m)
    settings = _PAIR_SUM.pack(
        *task.scales(n, m),
        math.nan if weight_sum is None else weight_sum,
        *(task.self_pairs, task.per_bandwidth, task.nonnegative, task.precision == "float32"),
        *(task.symmetric_weights, not task.float32_total, task.gradient_only),
        *(address(mix), address(distances), address(total), address(grad_a), address(grad_b)),
    )
    _call("pair_sum", sets + blocks + settings, task.rule)
    return PairSumResult(total, grad_a, grad_b, None if resolved is given_rates else resolved)


def matrix(
    task: Task, a: Tensor, b: Tensor, given_rates: Tensor | None, known: Tensor | None
) -> MatrixResult:
    sets, resolved = _sets(task, a, b, given_rates)
    values = a.new_empty((a.shape[0], a.shape[1], b.shape[1]))
    distances = torch.empty_like(values) if task.keep_distances else None
    _call("matrix", sets + _MATRIX.pack(address(values), address(distances), address(known)), task.rule)
    return MatrixResult(values, distances, None if resolved is given_rates else resolved)


def rates(task: Task, a: Tensor, b: Tensor, given_rates: Tensor | None) -> Tensor:
    sets, resolved = _sets(task, a, b, given_rates)
    _call("rates", sets)
    return resolved


def margins(task: Task, a: Tensor, b: Tensor, given_rates: Tensor) -> tuple[Tensor, Tensor]:
    rows = given_rates.new_empty(a.shape[:2])
    columns = rows if task.blocks == "own" else given_rates.new_empty(b.shape[:2])
    settings = _MARGINS.pack(task.self_pairs, address(rows), address(columns))
    _call("margins", _sets(task, a, b, given_rates)[0] + settings)
    return rows, columns


def dependence(
    task: Task,
    x: Tensor,
    x_rates: Tensor | None,
    y_task: Task,
    y: Tensor,
    y_rates: Tensor | None,
    normalised: bool,
) -> DependenceResult:
    (x_sets, x_rates), (y_sets, y_rates) = _sets(task, x, x, x_rates), _sets(y_task, y, y, y_rates)
    total = x.new_empty(x.shape[0])
    grad_x = torch.empty_like(x) if task.grad_a else None
    grad_y = torch.empty_like(y) if y_task.grad_a else None
    settings = _DEPENDENCE.pack(
        not task.self_pairs, normalised, address(total), address(grad_x), address(grad_y)
    )
    _call("dependence", x_sets + y_sets + settings, task.rule or y_task.rule)
    return DependenceResult(total, grad_x, grad_y)


def solve(task: Task, gram: Tensor, rhs: Tensor | None) -> Tensor:
    result = torch.empty_like(gram if rhs is None else rhs)
    _call("solve", _SOLVE.pack(address(gram), address(rhs), address(result), *result.shape, task.ridge))
    return result


def multiply(task: Task, left: Tensor, right: Tensor) -> Tensor:
    left, right = (factor if 1 in factor.stride()[1:] else factor.contiguous() for factor in (left, right))
    result = left.new_empty(*left.shape[:2], right.shape[2])
    addresses = address(left), address(right), address(result)
    sizes = *result.shape, left.shape[2], left.dtype is torch.float64
    _call("multiply", _MULTIPLY.pack(*addresses, *left.stride(), *right.stride(), *sizes))
    return result
