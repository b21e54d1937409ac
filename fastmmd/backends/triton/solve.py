"""The ridge solve for up to 64 rows: one program factorises a system, and many share its substitutions."""

import struct

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..tasks import Task
from .launch import Launcher, ceil_div


@triton.jit
def picked(matrix: tl.tensor, chosen: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The one `chosen` entry along an axis, moved as bits: GeForce cards add float64 64 times more slowly."""
    return tl.sum(tl.where(chosen, matrix.to(tl.int64, bitcast=True), 0), AXIS).to(tl.float64, bitcast=True)


@triton.jit(do_not_specialize=["n", "ridge_high", "ridge_low"])
def factor_kernel(
    gram_ptr: tl.tensor, factor_ptr: tl.tensor, n: tl.tensor, ridge_high: tl.tensor, ridge_low: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    # Row k of the factor is column k of L, with 1 / L_kk on the diagonal. A failure leaves NaN there.
    index, start = tl.arange(0, ROWS), tl.program_id(0).to(tl.int64) * n * n
    inside = (index[:, None] < n) & (index[None, :] < n)
    rest = tl.load(gram_ptr + start + index[:, None] * n + index[None, :], inside, 0.0)
    ridge = ((ridge_high.to(tl.int64) << 32) | (ridge_low.to(tl.int64) & 0xFFFFFFFF)).to(
        tl.float64, bitcast=True
    )
    rest += tl.where(index[:, None] == index[None, :], ridge, 0.0)
    for step in range(n):
        column = picked(rest, index[None, :] == step, 1)
        pivot = picked(column, index == step, 0)
        inverse = tl.where(pivot > 0, 1 / tl.sqrt(pivot), float("nan"))
        column = tl.where(index > step, column * inverse, 0.0)
        tl.store(factor_ptr + start + step * n + index, tl.where(index == step, inverse, column), index < n)
        rest -= column[:, None] * column[None, :]


@triton.jit(do_not_specialize=["n", "width", "row_stride", "column_stride"])
def substitute_kernel(
    factor_ptr: tl.tensor, rhs_ptr: tl.tensor, result_ptr: tl.tensor,
    n: tl.tensor, width: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    # (L Lᵀ)⁻¹ for COLUMNS columns of the right side: forward, then backward.
    problem, index = (tl.program_id(0) // tl.cdiv(width, COLUMNS)).to(tl.int64), tl.arange(0, ROWS)
    columns = tl.program_id(0) % tl.cdiv(width, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (index[:, None] < n) & (columns[None, :] < width)
    factor_ptr += problem * n * n
    rhs_ptr += problem * n * width + index[:, None] * row_stride + columns[None, :] * column_stride
    x = tl.load(rhs_ptr, inside, 0.0)
    for backward in tl.static_range(2):
        for done in range(n):
            step = n - 1 - done if backward else done
            if backward:
                others = tl.load(factor_ptr + index * n + step, index < step, 0.0)
            else:
                others = tl.load(factor_ptr + step * n + index, (index > step) & (index < n), 0.0)
            row = picked(x, index[:, None] == step, 0) * tl.load(factor_ptr + step * n + step)
            x = tl.where(index[:, None] == step, row[None, :], x - others[:, None] * row[None, :])
    tl.store(result_ptr + (problem * n + index[:, None]) * width + columns[None, :], x, inside)


def solve(launcher: Launcher, task: Task, gram: Tensor, rhs: Tensor | None) -> Tensor:
    (problems, n, _), factor = gram.shape, torch.empty_like(gram)
    # As two integers, because a Python float would reach the kernel as float32.
    low, high = struct.unpack("<2i", struct.pack("<d", task.ridge))
    launcher(factor_kernel, "factor", problems, gram, factor, n, high, low)

    def substitute(given: Tensor) -> Tensor:
        result, width = given.new_empty(given.shape), given.shape[2]
        programs = problems * ceil_div(width, launcher.tiles("substitute").columns)
        launcher(
            substitute_kernel, "substitute", programs, factor, given, result, n, width, *given.stride()[1:]
        )
        return result

    return substitute(substitute(gram).mT) if rhs is None else substitute(rhs)
