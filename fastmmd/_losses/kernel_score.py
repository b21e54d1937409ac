"""Proper scoring rules for ensembles: the energy score, the CRPS, and their like for any kernel."""

import torch
from torch import Tensor

from .._checks import check_count
from .._engine.ops import pair_sum
from .._engine.weights import UNIFORM
from .._inputs import Array, as_tensor, check_options, working_sets
from ..kernels import Energy, Kernel, Sigmas
from .bandwidths import bind_lazily, chosen_kernel

ENERGY = Energy()


def kernel_score(
    x: Array,
    x_gen: Array,
    *,
    dim: int = 0,
    batch_dims: int = 1,
    fair: bool = True,
    sigmas: Sigmas | None = None,
    kernel: Kernel | None = None,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """The kernel score of an ensemble g₁ … gₖ against one observation x. Lower is better.

    It is ½ k(x, x) − mean k(g_r, x) + ½ mean k(g_r, g_s). With the default kernel that is the energy score,
    and with `batch_dims=x.ndim` the CRPS of each element. Its memory is that of the draws.

    Args:
        x: The observations, of shape (*batch, ...). The axes after the batch's are one vector.
        x_gen: The draws: the shape of `x`, with one more axis at `dim`.
        dim: The draws' axis of `x_gen`.
        batch_dims: How many of the leading axes of `x` index observations.
        fair: Leave out each draw's pair with itself, so that the expected score is least at the true
            distribution for any number of draws. Without it, a small ensemble gains by being too narrow.
        sigmas, kernel: Fixed bandwidths of a sum of Gaussians, or any kernel; by default `Energy()`.
        backend, precision: See `mmd2`.

    Returns:
        A tensor of shape `x.shape[:batch_dims]`, with derivatives in both inputs and in tensor bandwidths.
        NaN or infinity gives NaN for its own observation alone.

    Raises:
        ValueError, TypeError: For shapes that do not match, a fair score of one draw, or "median" or
            "ladder", which would make the score improper.

    Example:
        >>> fastmmd.kernel_score(torch.tensor([0.0]), torch.tensor([[1.0], [2.0], [4.0]]))
        tensor([1.3333])
    """
    options = check_options(backend, precision)
    kernel = chosen_kernel("sigmas", sigmas, kernel, ENERGY)
    if isinstance(rule := getattr(kernel, "sigmas", None), str):
        raise ValueError(
            f"sigmas={rule!r} would move the kernel with the forecast, which makes the score improper; "
            "give numbers, such as median_sigma of the training observations"
        )
    observed, draws = as_tensor("x", x), as_tensor("x_gen", x_gen)
    dim = _draws_axis(observed, draws, dim, batch_dims)
    if fair and draws.shape[dim] < 2:
        raise ValueError(f"fair=True needs at least two draws, but x_gen has one along dim={dim}")
    (observed, draws), layout = working_sets(batch_dims, (x, x_gen), (observed, draws))
    observed = observed.unsqueeze(batch_dims)
    total = pair_sum(
        bind_lazily(kernel, [observed], options, "sigmas", batch_dims),
        observed,
        draws if dim in (0, batch_dims) else draws.movedim(dim, batch_dims),
        options,
        "score",
        UNIFORM,
        batch_dims,
        draws_first=dim == 0 and batch_dims > 0,
        average=True,
        self_pairs=not fair,
        balanced=True,
        float32_total=layout.dtype is torch.float32,
    )
    return layout.restore(total)


def _draws_axis(x: Tensor, x_gen: Tensor, dim: int, batch_dims: int) -> int:
    """`dim`, counted from the front, once the shapes are checked."""
    shape, stacked = x.shape, x_gen.shape
    check_count("batch_dims", batch_dims, least=0)
    check_count("dim", dim, least=-len(shape) - 1)
    if batch_dims > len(shape):
        raise ValueError(
            f"batch_dims={batch_dims}, but x has shape {tuple(shape)}; it may be {len(shape)} at most"
        )
    axis = dim % (len(shape) + 1)
    if dim > len(shape) or len(stacked) != len(shape) + 1 or stacked[:axis] + stacked[axis + 1 :] != shape:
        raise ValueError(
            f"x_gen has shape {tuple(stacked)}, but needs that of x, {tuple(shape)}, "
            f"with the draws at dim={dim}"
        )
    if not x_gen.numel():
        raise ValueError(
            f"x_gen is empty, with shape {tuple(stacked)}; it needs at least one draw and one feature"
        )
    if x_gen.device != x.device:
        raise ValueError(f"x_gen is on device {x_gen.device} but x is on {x.device}; move them to one device")
    return axis
