"""The primitives as Triton kernels. Nothing here reads a value on the host, so nothing synchronises."""

from ..interface import PairSum, PairSumResult
from . import few_rows, many_rows
from .gram import gram
from .kernel_matmul import kernel_matmul
from .launch import INTERPRETED
from .solve import ridge_solve

__all__ = ["INTERPRETED", "gram", "kernel_matmul", "pair_sum", "ridge_solve"]


def pair_sum(task: PairSum) -> PairSumResult:
    return (few_rows if few_rows.suits(task) else many_rows).pair_sum(task)
