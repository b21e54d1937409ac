"""The primitives in plain torch: float32 tiles on CPU where they are safe, float64 tiles otherwise."""

from .matrices import gram, kernel_matmul
from .pair_sum import pair_sum
from .solve import ridge_solve

__all__ = ["gram", "kernel_matmul", "pair_sum", "ridge_solve"]
