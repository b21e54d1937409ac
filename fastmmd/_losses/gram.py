"""The kernel matrix, whole or times vectors."""

import math

import torch
from torch import Tensor

from .._checks import check_dense
from .._engine.ops import matrix, product
from .._inputs import (
    Array,
    as_tensor,
    check_beside,
    check_options,
    for_backend,
    sample_sets,
    unflattened_sets,
)
from ..kernels import Kernel, Sigmas
from .bandwidths import PAPER_KERNEL, bind, bind_lazily, chosen_kernel


def gram(
    a: Array,
    b: Array | None = None,
    *,
    kernel: Kernel,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """The matrix of k(a_i, b_j).

    Args:
        a, b: Samples of shapes (n, ...) and (m, ...). Without `b`, the matrix is that of `a` with itself.
        kernel: An object from `fastmmd.kernels`.
        batch_dims, backend, precision: See `mmd2`.

    Returns:
        A differentiable (*batch, n, m) tensor.

    Raises:
        ValueError: For mismatched features, or past 2³⁰ entries; `kernel_matmul` has no limit.

    Example:
        >>> fastmmd.gram(torch.tensor([0.0]), torch.tensor([1.0, 3.0]), kernel=fastmmd.kernels.Energy())
        tensor([[-1., -3.]])
    """
    options = check_options(backend, precision)
    sets, layout = unflattened_sets(batch_dims, **({"a": a} if b is None else {"a": a, "b": b}))
    n, m = sets[0].shape[batch_dims], sets[-1].shape[batch_dims]
    check_dense(
        "gram", math.prod(layout.batch_shape) * n * m, "pass fewer rows at a time, or use kernel_matmul"
    )
    bound = bind_lazily(chosen_kernel("sigmas", None, kernel, None), sets, options, "sigmas", batch_dims)
    return layout.restore(matrix(bound, sets[0], None if b is None else sets[1], options, batch_dims), n, m)


def rbf_gram(
    a: Array,
    b: Array | None = None,
    *,
    sigmas: Sigmas | None = None,
    kernel: Kernel | None = None,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """`gram` for a sum of Gaussians, k(a, b) = Σ_σ exp(−‖a − b‖² / 2σ²).

    Args:
        a, b: Samples of shapes (n, ...) and (m, ...). Without `b`, the matrix is that of `a` with itself.
        sigmas, kernel, batch_dims, backend, precision: See `mmd2`.

    Returns:
        A differentiable (*batch, n, m) tensor.

    Raises:
        ValueError: For mismatched features, a bad bandwidth, or past 2³⁰ entries.

    Example:
        >>> fastmmd.rbf_gram(torch.tensor([0.0]), torch.tensor([0.0, 1.0]), sigmas=1)
        tensor([[1.0000, 0.6065]])
    """
    kernel = chosen_kernel("sigmas", sigmas, kernel, PAPER_KERNEL)
    return gram(a, b, kernel=kernel, batch_dims=batch_dims, backend=backend, precision=precision)


def kernel_matmul(
    a: Array,
    b: Array,
    v: Array,
    *,
    kernel: Kernel,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """`gram(a, b) @ v`, in linear memory.

    Args:
        a, b: Samples of shapes (n, ...) and (m, ...).
        v: Of shape (m,) or (m, r).
        kernel: An object from `fastmmd.kernels`.
        batch_dims, backend, precision: See `mmd2`.

    Returns:
        A differentiable tensor of shape (*batch, n) or (*batch, n, r).

    Raises:
        ValueError: If the shapes do not match.

    Example:
        >>> rows = torch.randn(100, 3)
        >>> fastmmd.kernel_matmul(rows, rows, torch.ones(100, 2), kernel=fastmmd.kernels.Laplace(1.0)).shape
        torch.Size([100, 2])
    """
    options = check_options(backend, precision)
    sets, layout = sample_sets(batch_dims, a=a, b=b)
    vectors = as_tensor("v", v)
    batch, m, _ = sets[1].shape
    check_beside("v", vectors, "b", layout.device, layout.batch_shape)
    if vectors.ndim - batch_dims not in (1, 2) or vectors.shape[batch_dims] != m or vectors.numel() == 0:
        raise ValueError(f"v has shape {tuple(vectors.shape)}, but the rows of b call for ({m},) or ({m}, r)")
    if vectors.dtype == torch.float64 and not isinstance(v, list | tuple):
        sets = [rows.double() for rows in sets]
        layout = layout._replace(dtype=torch.float64)
    columns = vectors.shape[batch_dims + 1 :]
    vectors = for_backend(vectors).to(sets[0].dtype).reshape(batch, m, math.prod(columns))
    bound = bind(chosen_kernel("sigmas", None, kernel, None), sets, options)
    return layout.restore(product(bound, sets[0], sets[1], vectors, options), sets[0].shape[1], *columns)
