"""How strongly two variables depend on each other: HSIC, and its normalised form CKA."""

import torch
from torch import Tensor

from .._engine.dependence import dependence
from .._inputs import Array, Layout, Options, check_beside, check_options, sample_sets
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

    By default each kernel is a Gaussian at its median distance. `unbiased` is the estimator of Song and
    others (2012), which needs four rows and may be negative.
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
    """Centred kernel alignment, HSIC(x, y) / √(HSIC(x, x) HSIC(y, y)). It is NaN if a side is constant.

    The kernel is `Linear()` by default, and serves `y` too unless that is given its own.
    """
    sets, layout = paired_sets(batch_dims, x, y)
    kernel = chosen_kernel("sigmas", sigmas, kernel, LINEAR_KERNEL)
    kernels = kernel, chosen_kernel("y_sigmas", y_sigmas, y_kernel, kernel)
    return _dependence(
        sets, layout, kernels, unbiased, normalised=True, options=check_options(backend, precision)
    )


def paired_sets(batch_dims: int, x: Array, y: Array) -> tuple[list[Tensor], Layout]:
    ((first,), layout), ((second,), other) = sample_sets(batch_dims, x=x), sample_sets(batch_dims, y=y)
    if other.device != layout.device or other.batch_shape != layout.batch_shape:
        check_beside("y", torch.as_tensor(y), "x", layout.device, layout.batch_shape)
    if first.shape[1] != second.shape[1]:
        raise ValueError(f"x has {first.shape[1]} rows but y has {second.shape[1]}; they must be paired")
    return [first, second], layout if layout.dtype is torch.float64 else other


def _dependence(
    sets: list[Tensor],
    layout: Layout,
    kernels: tuple[Kernel, Kernel],
    unbiased: bool,
    normalised: bool,
    options: Options,
) -> Tensor:
    if unbiased and sets[0].shape[1] < 4:
        raise ValueError(f"unbiased=True needs at least four rows, got {sets[0].shape[1]}")
    x, y = sets if sets[0].dtype is sets[1].dtype else (rows.double() for rows in sets)
    bound = bind_lazily(kernels[0], [x], options), bind_lazily(kernels[1], [y], options, "y_sigmas")
    return layout.restore(dependence(bound, (x, y), bool(unbiased), normalised, options, layout.batch_shape))
