"""Runs the kernels' own source on NumPy arrays, about ten times as fast as Triton's interpreter.

That is what lets every test of the library run on the Triton backend too. It knows only the part of the
language that the kernels use. test_triton.py holds it to the real interpreter.
"""

import functools
import itertools
import operator
import types

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import interpreter as memory
from triton.runtime.interpreter import InterpretedFunction


class Block:
    """A tensor of the language. If `pointee` is set, its values are addresses of that type."""

    __slots__ = ("pointee", "values")

    def __init__(self, values, pointee=None):
        self.values, self.pointee = np.asarray(values), pointee

    shape = property(lambda self: self.values.shape)
    dtype = property(
        lambda self: types.SimpleNamespace(element_ty=self.pointee) if self.pointee else self.values.dtype
    )
    T = property(lambda self: Block(self.values.T))

    def to(self, dtype, bitcast=False):
        return Block(self.values.view(dtype) if bitcast else self.values.astype(dtype))

    def __getitem__(self, index):
        return Block(self.values[index], self.pointee)

    def __bool__(self):
        return bool(self.values)

    def __index__(self):
        return int(self.values)


def _promoted(*operands):
    """Unlike in NumPy, an integer that meets a float takes its type, and a plain number has 32 bits."""
    values = [x.values if type(x) is Block else x for x in operands]
    arrays = [x.dtype for x in values if type(x) is np.ndarray]
    floats = [dtype for dtype in arrays if dtype.kind == "f"] or [
        np.dtype(np.float32) for x in values if type(x) is float
    ]
    if floats:
        dtype = max(floats)
    else:
        dtype = max(arrays + [np.dtype(np.int32) for x in values if type(x) is int] or [np.dtype(bool)])
    return [np.asarray(x, dtype) for x in values]


def _binary(function):
    def apply(left, right):
        if type(left) is Block:
            if left.pointee:
                steps = np.asarray(getattr(right, "values", right), np.int64) * left.pointee.itemsize
                return Block(left.values + steps, left.pointee)
            dtype = left.values.dtype  # Most operands need no promotion, which costs more than the work.
            if type(right) is Block and right.values.dtype is dtype:
                return Block(function(left.values, right.values))
            if type(right) is int and dtype.kind != "b":
                return Block(function(left.values, dtype.type(right)))
        return Block(function(*_promoted(left, right)))

    return apply


def _quotient(left, right):
    return left / right if left.dtype.kind == "f" else left.astype(np.float32) / right.astype(np.float32)


_ARITHMETIC = {
    name: getattr(operator, f"__{name}__") for name in ("add", "sub", "mul", "and", "or", "rshift", "lshift")
}
_ARITHMETIC |= {"truediv": _quotient, "mod": np.fmod, "floordiv": lambda a, b: (a - np.fmod(a, b)) // b}
for _name, _function in _ARITHMETIC.items():
    setattr(Block, f"__{_name}__", _binary(_function))
    setattr(Block, f"__r{_name}__", lambda right, left, apply=_binary(_function): apply(left, right))  # noqa: B008
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Block, f"__{_name}__", _binary(getattr(operator, _name)))
Block.__neg__, Block.__invert__ = (lambda x, f=f: Block(f(x.values)) for f in (operator.neg, operator.invert))


def _values(x):
    return _promoted(x)[0]


def _where(condition, first, second):
    return Block(np.where(_values(condition), *_promoted(first, second)), getattr(first, "pointee", None))


def _spread(pointers, mask, values):
    every = pointers.values.view(np.uint64), np.asarray(getattr(mask, "values", mask))
    every += (np.asarray(getattr(values, "values", values), pointers.pointee),)
    shape = np.broadcast(*every).shape
    return shape, [np.ascontiguousarray(x) if x.shape == shape else np.full(shape, x) for x in every]


def _load(pointers, mask=True, other=0, volatile=False):
    shape, operands = _spread(pointers, mask, other)
    return Block(memory.load(*operands, pointers.pointee).reshape(shape))


def _store(pointers, values, mask=True):
    addresses, mask, values = _spread(pointers, mask, values)[1]
    memory.store(addresses, values, mask)


def _atomic_add(pointer, value):
    before = _load(pointer)
    _store(pointer, before + value)
    return before


def _dot(left, right, addend=0, input_precision=None, out_dtype=np.float32):
    return Block(left.values.astype(out_dtype) @ right.values.astype(out_dtype)) + addend


def _reduction(function):
    return lambda x, axis, keep_dims=False: Block(
        np.asarray(function(x.values, axis, keepdims=keep_dims), x.dtype)
    )


_place = types.SimpleNamespace(program=(0, 0))
LANGUAGE = types.SimpleNamespace(
    **{name: np.dtype(name) for name in ("float16", "float32", "float64", "int32", "int64")},
    **{
        name: lambda x, name=name: Block(getattr(np, name)(x.values))
        for name in ("abs", "sqrt", "exp", "exp2", "log")
    },
    **{
        name: _reduction(f)
        for name, f in (
            ("sum", np.sum),
            ("min", np.fmin.reduce),
            ("max", np.fmax.reduce),
        )
    },
    PropagateNan=types.SimpleNamespace(ALL=True),
    maximum=lambda a, b, propagate_nan=False: Block(
        (np.maximum if propagate_nan else np.fmax)(*_promoted(a, b))
    ),
    minimum=lambda a, b: Block(np.fmin(*_promoted(a, b))),
    cumsum=lambda x, axis: Block(np.cumsum(x.values, axis, x.dtype)),
    argmin=lambda x, axis: Block(np.argmin(x.values, axis).astype(np.int32)),
    arange=lambda start, stop: Block(np.arange(start, stop, dtype=np.int32)),
    full=lambda shape, value, dtype: Block(np.full(shape, value, dtype)),
    zeros=lambda shape, dtype: Block(np.zeros(shape, dtype)),
    zeros_like=lambda x: Block(np.zeros_like(x.values)),
    cdiv=lambda count, step: (count + step - 1) // step,
    histogram=lambda x, bins, mask: Block(
        np.bincount(x.values[mask.values], minlength=bins).astype(np.int32)
    ),
    program_id=lambda axis: Block(np.int32(_place.program[axis])),
    range=lambda *bounds, **hints: range(*bounds),
    static_range=range,
    debug_barrier=lambda: None,
    where=_where,
    load=_load,
    store=_store,
    dot=_dot,
    atomic_add=_atomic_add,
)


class _Names(dict):
    """A module's names, in which the language is ours and its helpers are plain functions."""

    def __init__(self, names):
        super().__init__(names, tl=LANGUAGE)
        for name, value in names.items():
            if isinstance(value, InterpretedFunction):
                self[name] = lambda *arguments, helper=value: _plain(helper)(*arguments)
            elif isinstance(value, types.ModuleType) and value.__name__.startswith("fastmmd"):
                self[name] = types.SimpleNamespace(**_Names(vars(value)))


@functools.cache
def _plain(kernel):
    return types.FunctionType(
        kernel.fn.__code__, dict(_Names(kernel.fn.__globals__)), argdefs=kernel.fn.__defaults__
    )


def _constant(value):
    return np.dtype(value.name.replace("fp", "float")) if isinstance(value, tl.dtype) else value


def _argument(value):
    if isinstance(value, torch.Tensor):
        return Block(np.int64(value.data_ptr()), np.dtype(str(value.dtype).removeprefix("torch.")))
    if isinstance(value, tuple):  # A formula is made of constants.
        items = value if type(value).__name__ == "Formula" else [_argument(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if type(value) in (int, float):
        return Block(
            np.asarray(
                value, np.float32 if type(value) is float else np.int32 if abs(value) < 1 << 31 else np.int64
            )
        )
    return value


def run(launch, arguments):
    """In place of `program.interpret`."""
    given = {
        name: _constant(value) if name.isupper() else _argument(value) for name, value in arguments.items()
    }
    with np.errstate(all="ignore"):
        for program in itertools.product(*map(range, launch.grid)):
            _place.program = program
            _plain(launch.kernel)(**given)
