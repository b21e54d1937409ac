"""The primitives as custom ops with gradients: opaque to `torch.compile`, the same on every backend."""

from .matrices import gram, kernel_matmul, squared_distances
from .pair_sum import pair_sum
from .solve import ridge_solve, ridge_weights

__all__ = ["gram", "kernel_matmul", "pair_sum", "ridge_solve", "ridge_weights", "squared_distances"]
