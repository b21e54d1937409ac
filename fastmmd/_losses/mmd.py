"""The maximum mean discrepancy."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._engine.ops import pair_sum
from .._engine.task import Options
from .._engine.weights import UNIFORM, Shares
from .._inputs import Array, Layout, check_options, unflattened_sets, weights_for
from ..kernels import Kernel, Radial, Sigmas
from .bandwidths import LOSS_KERNEL, bind_lazily, chosen_kernel

PairSum = Callable[..., Tensor]  # `pair_sum`, or the form of it that several ranks share


def mmd2(
    a: Array,
    b: Array,
    *,
    sigmas: Sigmas | None = None,
    kernel: Kernel | None = None,
    unbiased: bool = False,
    a_weights: Array | None = None,
    b_weights: Array | None = None,
    per_sigma: bool = False,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """The squared maximum mean discrepancy, mean k(a, a) + mean k(b, b) − 2 mean k(a, b), in linear memory.

    Args:
        a, b: Two sets of samples, of shapes (n, ...) and (m, ...): tensors, arrays or frames of numbers. The
            axes after the first are flattened.
        sigmas: The bandwidths of a sum of Gaussians: a number, a sequence, a tensor, "median" or "ladder".
            The default is `PAPER_SIGMAS`, which suits images in [−1, 1], times a power of two if the rows are
            too far apart or too close for it.
        kernel: In place of `sigmas`, an object from `fastmmd.kernels`.
        unbiased: Leave out each row's pair with itself. The result may then be negative.
        a_weights, b_weights: Non-negative weights of shapes (n,) and (m,), which are normalised to sum to
            one. A row of weight zero has no effect, so it can be padding. If fixed weights leave a set no
            row, or one with `unbiased`, the loss and its gradients are 0.
        per_sigma: Add a last axis with each bandwidth's share.
        batch_dims: How many leading axes index independent problems.
        backend: "auto" is Triton on CUDA and "torch" elsewhere. "triton" and "torch" run or raise.
        precision: "float32" meets the bounds in docs/accuracy.md; "tf32" gives them up for speed.

    Returns:
        A tensor of the batch's shape: float32, or float64 for float64 input. It has derivatives in the sets,
        the weights and tensor bandwidths. NaN or infinity in the data gives NaN.

    Raises:
        ValueError, TypeError: For an empty set, mismatched features or devices, a bad bandwidth or weight,
            one unweighted row with `unbiased`, or weights that require a gradient and leave too few rows.

    Example:
        >>> fastmmd.mmd2(torch.tensor([0.0, 1.0]), torch.tensor([2.0, 4.0]), sigmas=1)
        tensor(0.9943)
    """
    options = check_options(backend, precision)
    kernel = chosen_kernel("sigmas", sigmas, kernel, LOSS_KERNEL)
    sets, layout = unflattened_sets(batch_dims, a=a, b=b)
    return mmd2_by(pair_sum, sets, layout, kernel, options, unbiased, (a_weights, b_weights), per_sigma)


def mmd2_by(
    summed: PairSum,
    sets: list[Tensor],
    layout: Layout,
    kernel: Kernel,
    options: Options,
    unbiased: bool,
    given: tuple[Array | None, Array | None],
    per_sigma: bool,
) -> Tensor:
    batch_dims = len(layout.batch_shape)
    if unbiased:
        unweighted = zip("ab", sets, given, strict=True)
        check_two_rows("unbiased=True", batch_dims, **{name: z for name, z, w in unweighted if w is None})
    uniform = given[0] is None and given[1] is None
    shares = given if uniform else _given_shares(given, sets, layout)
    total = summed(
        bind_lazily(kernel, sets, options, "sigmas", batch_dims, shares),  # type: ignore[arg-type]
        sets[0],
        sets[1],
        options,
        "all",
        UNIFORM if uniform else shares,
        batch_dims,
        average=uniform,
        self_pairs=not unbiased,
        per_bandwidth=bool(per_sigma),
        balanced=True,
        nonnegative=not (unbiased or isinstance(kernel, Radial)),
        float32_total=layout.dtype is torch.float32,
    )
    return layout.restore(total, total.shape[-1]) if per_sigma else layout.restore(total)


def without_negative_rounding(squared_norm: Tensor) -> Tensor:
    """Rounding must not hand a negative number to the caller's square root. The gradient is unchanged."""
    return squared_norm - squared_norm.detach().clamp(max=0)


def check_two_rows(what: str, batch_dims: int = 1, /, **named: Tensor) -> None:
    for name, rows in named.items():
        if rows.shape[batch_dims] < 2:
            raise ValueError(f"{what} needs at least two rows in {name}, got {rows.shape[batch_dims]}")


def _given_shares(given: tuple[Array | None, Array | None], sets: list[Tensor], layout: Layout) -> Shares:
    def of_side(name: str, weights: Array | None, rows: Tensor) -> Tensor | None:
        count = rows.shape[len(layout.batch_shape)]
        return None if weights is None else weights_for(f"{name}_weights", weights, name, layout, count)

    return Shares(of_side("a", given[0], sets[0]), of_side("b", given[1], sets[1]))
