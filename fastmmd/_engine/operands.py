"""What each operation of the routes reads and writes.

Sets are float32 or float64. `Numbers`, such as rates, are a float64 (batch, count) tensor, or a tuple that
serves every problem and needs no copy to the device.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .task import Task

Numbers = Tensor | tuple[float, ...]
Like = tuple[tuple[int, ...], torch.dtype] | None  # the shape and type of an output, if it is wanted


class PairSumInputs(NamedTuple):
    """Σ over blocks of scale · Σ_ij w_ij k_ij."""

    a: Any
    b: Any
    rates: Any
    weights_0: Any = None  # the fields of the task's kind of `PairWeights`
    weights_1: Any = None
    weights_2: Any = None
    weights_3: Any = None
    bandwidth_weights: Any = None  # (batch, bandwidths) factors of the kernel's terms, for a gradient alone
    distances: Any = None  # that `matrix` kept

    @property
    def weight_fields(self) -> Sequence[Any]:
        return self[3:7]


class DependenceInputs(NamedTuple):
    """HSIC or CKA of the paired sets `a` and `b`, each under its own kernel."""

    a: Any
    b: Any
    rates: Any
    y_rates: Any


class LossOutputs(NamedTuple):
    total: Any  # (*batch), with a last axis of bandwidths if `per_bandwidth`
    grad_a: Any
    grad_b: Any
    rates: Any  # that the task's rule gave
    y_rates: Any


class SetInputs(NamedTuple):
    """Of `matrix`, and of its `margins`."""

    a: Any
    b: Any
    rates: Any
    distances: Any = None  # t, if it is known already


class VectorInputs(NamedTuple):
    """Of `product`: the gram matrix times (batch, m, width) vectors."""

    a: Any
    b: Any
    rates: Any
    vectors: Any


class RatesInputs(NamedTuple):
    """The `rates` that the task's rule gives."""

    a: Any
    b: Any
    rates: Any
    a_weights: Any = None  # float64 (batch, rows), for both sets or neither
    b_weights: Any = None


class MatrixOutputs(NamedTuple):
    values: Any
    distances: Any  # if the task asked to keep them
    rates: Any


class MarginsOutputs(NamedTuple):
    row_sums: Any
    column_sums: Any  # unless the set meets itself


class SolveInputs(NamedTuple):
    """A @ rhs for A = (gram + ridge·I)⁻¹, or W = A @ gram @ A without `rhs`. All are float64."""

    gram: Any
    rhs: Any
    ridge: Any


class Factors(NamedTuple):
    """Of `multiply`, a batched matrix product; or of `scale`, a gradient and each problem's factor."""

    left: Any
    right: Any


class Result(NamedTuple):
    result: Any


class Sizes(NamedTuple):
    batch: int
    n: int
    m: int
    features: int


def sizes_of(task: Task, a: Any, b: Any) -> Sizes:
    axis = task.batch_dims
    m = b.shape[0 if task.draws_first else axis]
    return Sizes(math.prod(a.shape[:axis]), a.shape[axis], m, math.prod(a.shape[axis + 1 :]))


def numbers_as_tensor(numbers: Any, batch: int, device: torch.device) -> Any:
    """`Numbers` as a tensor, made with no synchronising copy from the host. Other operands pass through."""
    if type(numbers) is not tuple:
        return numbers
    ones = torch.ones((batch, 1), dtype=torch.float64, device=device)
    return torch.cat([ones * value for value in numbers], 1)  # As a factor, a number can stay symbolic.


def flat(rows: Tensor, batch_dims: int) -> Tensor:
    """A set as (batch, rows, features)."""
    if batch_dims == 1 and rows.ndim == 3:
        return rows
    return rows.reshape(math.prod(rows.shape[:batch_dims]), rows.shape[batch_dims], -1)


def flat_inputs(task: Task, inputs: Sequence[Any], keep_numbers: bool = False) -> tuple[Task, list[Any]]:
    """With one batch axis, one axis of features, and tensors in place of tuples of numbers."""
    first, second, *others = inputs
    if task.draws_first:
        second = second.movedim(0, task.batch_dims)
    sets: list[Any] = [rows if rows is None else flat(rows, task.batch_dims) for rows in (first, second)]
    if not keep_numbers:
        others = [numbers_as_tensor(other, sets[0].shape[0], first.device) for other in others]
    return task._replace(batch_dims=1, draws_first=False), sets + others


def _rates(task: Task, a: Any, given: Any, rule: str) -> Like:
    return ((math.prod(a.shape[: task.batch_dims]), given.shape[1]), torch.float64) if rule else None


def _loss_outputs(task: Task, inputs: Any) -> LossOutputs:
    a, b, bandwidths = inputs.a, inputs.b, inputs.rates.shape[1:] if task.per_bandwidth else ()
    return LossOutputs(
        ((*a.shape[: task.batch_dims], *bandwidths), torch.float32 if task.float32_total else torch.float64),
        (a.shape, a.dtype) if task.grad_a else None,
        (b.shape, b.dtype) if task.grad_b else None,
        # The scale is seldom needed again, and costs less to find again than its output costs every call.
        None if task.rule == "scale" else _rates(task, a, inputs.rates, task.rule),
        _rates(task, a, inputs.y_rates, task.y_rule) if task.y_rule else None,
    )


def _matrix_outputs(task: Task, inputs: Any) -> MatrixOutputs:
    a, axis = inputs.a, task.batch_dims
    values = (*a.shape[: axis + 1], inputs.b.shape[axis]), a.dtype
    return MatrixOutputs(
        values, values if task.keep_distances else None, _rates(task, a, inputs.rates, task.rule)
    )


def _margins_outputs(task: Task, inputs: Any) -> MarginsOutputs:
    down, across = ((rows.shape[:2], torch.float64) for rows in inputs[:2])
    return MarginsOutputs(down, None if task.blocks == "own" else across)


class Operation(NamedTuple):
    inputs: Any  # the type of their tuple
    outputs: Callable[[Task, Any], Any]  # a tuple of `Like`
    strided: bool = False  # whether the routes read inputs that are not contiguous


OPERATIONS = {
    "pair_sum": Operation(PairSumInputs, _loss_outputs),
    "dependence": Operation(DependenceInputs, _loss_outputs),
    "matrix": Operation(SetInputs, _matrix_outputs),
    "product": Operation(
        VectorInputs,
        lambda task, inputs: Result(((*inputs.a.shape[:2], inputs.vectors.shape[2]), inputs.a.dtype)),
    ),
    "margins": Operation(SetInputs, _margins_outputs),
    "rates": Operation(
        RatesInputs, lambda task, inputs: Result(_rates(task, inputs.a, inputs.rates, task.rule))
    ),
    "solve": Operation(
        SolveInputs,
        lambda task, inputs: Result(
            ((inputs.gram if inputs.rhs is None else inputs.rhs).shape, torch.float64)
        ),
    ),
    "multiply": Operation(
        Factors,
        lambda task, inputs: Result(((*inputs.left.shape[:2], inputs.right.shape[2]), inputs.left.dtype)),
        strided=True,
    ),
    "scale": Operation(
        Factors, lambda task, inputs: Result((inputs.left.shape, inputs.left.dtype)), strided=True
    ),
}


class Operand(NamedTuple):
    """All that a plan knows of an input or an output."""

    place: int  # in the list that the plan is run on
    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] = ()  # unless it is contiguous
    aligned: bool = True  # to 16 bytes
    on_host: bool = False  # a tuple of numbers

    def steps(self) -> tuple[int, ...]:
        """Its strides, contiguous or not."""
        return self.strides or tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))


class Device(NamedTuple):
    kind: str  # "cpu", "cuda", ...
    capability: int = 0  # 86 for sm_86, and 0 for Triton's interpreter

    @property
    def has_tensor_cores(self) -> bool:
        """That Triton uses."""
        return not 0 < self.capability < 80


class Request(NamedTuple):
    """What a route makes its plan from. The plan is a function of the outputs and then the inputs, in one
    list, and of their addresses."""

    operation: str
    task: Task
    inputs: Any  # of `Operand`s
    outputs: Any
    device: torch.device
    hardware: Device
    routes: tuple[str, ...]  # that are allowed, best first

    @property
    def has_implicit_weights(self) -> bool:
        """Which a route may decline, as the caller can work them out."""
        return self.operation == "pair_sum" and self.task.weights in ("Conditions", "Labels", "Shares")


Run = Callable[[list[Any], list[Any]], None]
