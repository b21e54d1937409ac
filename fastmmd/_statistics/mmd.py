"""The maximum mean discrepancy."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._engine.ops import pair_sum
from .._engine.weights import UNIFORM, PairWeights, RankOne
from .._inputs import Array, Layout, Options, check_options, checked, flat, unflattened_sets, weights_for
from ..kernels import Kernel, Radial, Sigmas
from .advice import check_default_scale
from .bandwidths import PAPER_KERNEL, bind_lazily, bind_to_rows, chosen_kernel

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
            The default, `PAPER_SIGMAS`, suits images in [−1, 1], and warns on CPU if it does not suit the
            data.
        kernel: In place of `sigmas`, an object from `fastmmd.kernels`.
        unbiased: Leave out each row's pair with itself. The result may then be negative.
        a_weights, b_weights: Non-negative weights of shapes (n,) and (m,), which are normalised to sum to
            one. A row of weight zero has no effect, so it can be padding.
        per_sigma: Add a last axis with each bandwidth's share.
        batch_dims: How many leading axes index independent problems.
        backend: "auto" is Triton on CUDA and "torch" elsewhere. "triton" and "torch" run or raise.
        precision: "float32" meets the bounds in docs/accuracy.md; "tf32" gives them up for speed.

    Returns:
        A tensor of the batch's shape: float32, or float64 for float64 input. It has derivatives in the sets,
        the weights and tensor bandwidths. NaN or infinity in the data gives NaN.

    Raises:
        ValueError, TypeError: For an empty set, mismatched features or devices, a bad bandwidth or weight, or
            one row with `unbiased`.

    Example:
        >>> fastmmd.mmd2(torch.tensor([0.0, 1.0]), torch.tensor([2.0, 4.0]), sigmas=1)
        tensor(0.9943)
    """
    options = check_options(backend, precision)
    kernel = chosen_kernel("sigmas", sigmas, kernel, PAPER_KERNEL)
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
        check_two_rows("unbiased=True", batch_dims, a=sets[0], b=sets[1])
    uniform = given[0] is None and given[1] is None
    weights: PairWeights = UNIFORM
    if uniform:
        bound = bind_lazily(kernel, sets, options, "sigmas", batch_dims)
    else:
        sets, batch_dims = [flat(rows, batch_dims) for rows in sets], 1
        weights = shares = _sample_weights(sets, layout, unbiased, given)
        kept = [shares.a > 0, shares.b > 0]
        # Padding may hold anything. Finite rows stay, as the gradient in their weights needs them.
        sets = [
            rows.where(mask[:, :, None] | rows.isfinite(), 0) for rows, mask in zip(sets, kept, strict=True)
        ]
        bound = bind_to_rows(kernel, sets, kept, options)
    if kernel is PAPER_KERNEL:
        check_default_scale(sets[0], sets[1], batch_dims)
    total = summed(
        bound,
        *sets,
        options,
        "all",
        weights,
        batch_dims,
        average=uniform,
        self_pairs=not unbiased,
        per_bandwidth=bool(per_sigma),
        balanced=True,
        nonnegative=not (unbiased or isinstance(kernel, Radial)),
        float32_total=layout.dtype is torch.float32,
    )
    return layout.restore(total, *(total.shape[-1:] if per_sigma else ()))


def without_negative_rounding(squared_norm: Tensor) -> Tensor:
    """Rounding must not hand a negative number to the caller's square root. The gradient is unchanged."""
    return squared_norm - squared_norm.detach().clamp(max=0)


def check_two_rows(what: str, batch_dims: int = 1, /, **named: Tensor) -> None:
    for name, rows in named.items():
        if rows.shape[batch_dims] < 2:
            raise ValueError(f"{what} needs at least two rows in {name}, got {rows.shape[batch_dims]}")


def _sample_weights(
    sets: list[Tensor], layout: Layout, unbiased: bool, given: tuple[Array | None, Array | None]
) -> RankOne:
    shares = [_shares(*side, layout) for side in zip("ab", given, sets, strict=True)]
    own = shares
    if unbiased:
        own = []
        for name, side in zip("ab", shares, strict=True):
            pairs = (side * (side.sum(1, keepdim=True) - side)).sum(1, keepdim=True)
            message = f"unbiased=True needs two positive {name}_weights to give a pair weight"
            own.append(side / checked(pairs, pairs > 0, message).sqrt())
    return RankOne(*shares, *own)


def _shares(owner: str, given: Array | None, rows: Tensor, layout: Layout) -> Tensor:
    if given is None:
        return rows.new_full(rows.shape[:2], 1 / rows.shape[1], dtype=torch.float64)
    name = f"{owner}_weights"
    weights = weights_for(name, given, owner, layout, rows.shape[1]).double()
    weights = checked(
        weights, (weights >= 0) & (weights < math.inf), f"{name} must be non-negative and finite"
    )
    largest = weights.detach().amax(1, keepdim=True)
    weights = weights / checked(largest, largest > 0, f"{name} must have a positive sum")
    return weights / weights.sum(1, keepdim=True)
