"""How strongly two variables depend on each other: HSIC, and its normalised form CKA."""

import torch
from torch import Tensor

from .._engine.dependence import dependence
from .._engine.task import Options
from .._inputs import Array, Layout, check_beside, check_options, unflattened_sets
from ..kernels import Kernel, Linear, Sigmas
from .bandwidths import MEDIAN_KERNEL, bind_lazily, chosen_kernel

LINEAR_KERNEL = Linear()


def hsic(
    x: Array,
    y: Array,
    *,
    sigmas: Sigmas | None = None,
    kernel: Kernel | None = None,
    y_sigmas: Sigmas | None = None,
    y_kernel: Kernel | None = None,
    unbiased: bool = False,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """The Hilbert–Schmidt independence criterion of paired rows, tr(K H L H) / n², in linear memory.

    Args:
        x, y: Paired samples, each of shape (n, ...). Their features may differ.
        sigmas, kernel: The kernel on `x`, as in `mmd2`; by default a Gaussian at the median distance.
        y_sigmas, y_kernel: The same for `y`.
        unbiased: Use the estimator of Song and others (2012), which may be negative.
        batch_dims, backend, precision: See `mmd2`.

    Returns:
        A differentiable tensor of the batch's shape. It is near 0 if the two are independent, and 0, with
        zero gradients, if a side is constant.

    Raises:
        ValueError: If the rows are not paired, or are under four with `unbiased`.

    Example:
        >>> x = torch.randn(200, 1)
        >>> fastmmd.hsic(x, x.square()) > fastmmd.hsic(x, torch.randn(200, 1))
        tensor(True)
    """
    sets, layout = paired_sets(batch_dims, x, y)
    kernels = (
        chosen_kernel("sigmas", sigmas, kernel, MEDIAN_KERNEL),
        chosen_kernel("y_sigmas", y_sigmas, y_kernel, MEDIAN_KERNEL),
    )
    return _dependence(
        sets, layout, kernels, unbiased, normalised=False, options=check_options(backend, precision)
    )


def cka(
    x: Array,
    y: Array,
    *,
    sigmas: Sigmas | None = None,
    kernel: Kernel | None = None,
    y_sigmas: Sigmas | None = None,
    y_kernel: Kernel | None = None,
    unbiased: bool = False,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """Centred kernel alignment, HSIC(x, y) / √(HSIC(x, x) HSIC(y, y)): how alike two representations are.

    Args:
        x, y: Two representations of the same inputs, each of shape (n, ...).
        sigmas, kernel: In the forms of `mmd2`; by default `Linear()`. It serves both sides.
        y_sigmas, y_kernel: Another kernel for `y`.
        unbiased: See `hsic`.
        batch_dims, backend, precision: See `mmd2`.

    Returns:
        A differentiable tensor of the batch's shape, at most 1. It is NaN if a side is constant.

    Raises:
        ValueError: If the rows are not paired, or are under four with `unbiased`.

    Example:
        >>> x = torch.randn(100, 8)
        >>> round(fastmmd.cka(x, 3 * x + 1).item(), 4)
        1.0
    """
    sets, layout = paired_sets(batch_dims, x, y)
    kernel = chosen_kernel("sigmas", sigmas, kernel, LINEAR_KERNEL)
    kernels = kernel, chosen_kernel("y_sigmas", y_sigmas, y_kernel, kernel)
    return _dependence(
        sets, layout, kernels, unbiased, normalised=True, options=check_options(backend, precision)
    )


def paired_sets(batch_dims: int, x: Array, y: Array) -> tuple[list[Tensor], Layout]:
    (first,), layout = unflattened_sets(batch_dims, x=x)
    (second,), other = unflattened_sets(batch_dims, y=y)
    if other.device != layout.device or other.batch_shape != layout.batch_shape:
        check_beside("y", torch.as_tensor(y), "x", layout.device, layout.batch_shape)
    if (n := first.shape[batch_dims]) != (m := second.shape[batch_dims]):
        raise ValueError(f"x has {n} rows but y has {m}; they must be paired")
    return [first, second], layout if layout.dtype is torch.float64 else other


def _dependence(
    sets: list[Tensor],
    layout: Layout,
    kernels: tuple[Kernel, Kernel],
    unbiased: bool,
    normalised: bool,
    options: Options,
) -> Tensor:
    batch_dims = len(layout.batch_shape)
    if unbiased and sets[0].shape[batch_dims] < 4:
        raise ValueError(f"unbiased=True needs at least four rows, got {sets[0].shape[batch_dims]}")
    x, y = sets if sets[0].dtype is sets[1].dtype else (rows.double() for rows in sets)
    bound = (
        bind_lazily(kernels[0], [x], options, "sigmas", batch_dims),
        bind_lazily(kernels[1], [y], options, "y_sigmas", batch_dims),
    )
    return layout.restore(dependence(bound, (x, y), bool(unbiased), normalised, options, batch_dims))
