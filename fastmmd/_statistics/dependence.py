"""How strongly two variables depend on each other: HSIC, and its normalised form CKA."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._autograd import BoundKernel, matrix
from .._inputs import Array, Layout, Options, check_beside, check_options, sample_sets
from .._primitive import is_differentiated
from ..backends.anchors import scattered_rows
from ..backends.tasks import spans, tile_pairs
from ..kernels import Kernel, Linear, Sigmas
from .bandwidths import MEDIAN_KERNEL, bind, chosen_kernel

TILE_SIDE, FLOAT64_ROWS = 1024, 256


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
    return layout.restore(_criteria(sets, kernels, [(0, 1)], unbiased, check_options(backend, precision))[0])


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
    kernel = chosen_kernel("sigmas", sigmas, kernel, Linear())
    kernels = kernel, chosen_kernel("y_sigmas", y_sigmas, y_kernel, kernel)
    across, first, second = _criteria(
        sets, kernels, [(0, 1), (0, 0), (1, 1)], unbiased, check_options(backend, precision)
    )
    return layout.restore(across / (first.sqrt() * second.sqrt()))


def paired_sets(batch_dims: int, x: Array, y: Array) -> tuple[list[Tensor], Layout]:
    ((first,), layout), ((second,), other) = sample_sets(batch_dims, x=x), sample_sets(batch_dims, y=y)
    if other.device != layout.device or other.batch_shape != layout.batch_shape:
        check_beside("y", torch.as_tensor(y), "x", layout.device, layout.batch_shape)
    if first.shape[1] != second.shape[1]:
        raise ValueError(f"x has {first.shape[1]} rows but y has {second.shape[1]}; they must be paired")
    return [first, second], layout._replace(dtype=torch.promote_types(layout.dtype, other.dtype))


def _criteria(
    sets: list[Tensor],
    kernels: tuple[Kernel, Kernel],
    wanted: list[tuple[int, int]],
    unbiased: bool,
    options: Options,
) -> list[Tensor]:
    """HSIC between the `wanted` sides."""
    n = sets[0].shape[1]
    if unbiased and n < 4:
        raise ValueError(f"unbiased=True needs at least four rows, got {n}")
    linear = [isinstance(kernel, Linear) for kernel in kernels]
    # An outlier moves the mean far, and the unbiased form then takes most of that away again.
    sets = [
        _centred(rows.double() if unbiased else rows) if plain else rows
        for rows, plain in zip(sets, linear, strict=True)
    ]
    if all(linear) and n > max(rows.shape[2] for rows in sets):
        inner, sums, diagonals = _by_covariances(sets, wanted)
    else:
        bound = [bind(kernels[0], sets[:1], options), bind(kernels[1], sets[1:], options, "y_sigmas")]
        # Without centring, a kernel of the dot product is mostly the terms that HSIC takes away.
        exact = [
            n <= FLOAT64_ROWS or not (plain or kernel.profile.radial)
            for kernel, plain in zip(bound, linear, strict=True)
        ]
        inner, sums, diagonals = _by_tiles(
            [s.double() if e else s for s, e in zip(sets, exact, strict=True)],
            bound,
            wanted,
            unbiased,
            options,
        )
    found = []
    for total, (i, j) in zip(inner, wanted, strict=True):
        first, second, near, far, scale = sums[i], sums[j], n, n * n, n * n
        if unbiased:
            total, first, second = (
                total - (diagonals[i] * diagonals[j]).sum(1),
                first - diagonals[i],
                second - diagonals[j],
            )
            near, far, scale = n - 2, (n - 1) * (n - 2), n * (n - 3)
        found.append(
            (total - 2 * (first * second).sum(1) / near + first.sum(1) * second.sum(1) / far) / scale
        )
    return found


def _centred(rows: Tensor) -> Tensor:
    moved = rows - rows.detach().mean(1, keepdim=True)
    return moved - moved.mean(1, keepdim=True)  # again, for what rounding left of a large offset


def _by_covariances(sets: list[Tensor], wanted: list[tuple[int, int]]) -> tuple[Any, Any, Any]:
    """For centred rows and linear kernels: each Σ K∘L, and each side's row sums and diagonal."""
    with torch.autocast("cuda" if sets[0].is_cuda else "cpu", enabled=False):
        dtype = torch.result_type(*sets) if sets[0].shape[1] > FLOAT64_ROWS else torch.float64
        inner = [(sets[i].mT.to(dtype) @ sets[j].to(dtype)).double().square().sum((1, 2)) for i, j in wanted]
    diagonals = [torch.linalg.vector_norm(rows.to(dtype), dim=2).double().square() for rows in sets]
    return inner, [torch.zeros_like(diagonal) for diagonal in diagonals], diagonals


def _by_tiles(
    sets: list[Tensor],
    kernels: list[BoundKernel],
    wanted: list[tuple[int, int]],
    unbiased: bool,
    options: Options,
) -> tuple[Any, Any, Any]:
    """The same for any kernels, less a constant each, which HSIC ignores and which keeps the sums small."""
    pieces = spans(sets[0].shape[1], TILE_SIDE)
    samples = [scattered_rows(rows.detach(), min(32, rows.shape[1])) for rows in sets]
    levels = [
        matrix(k, rows, None, options).detach().flatten(1).quantile(0.5, 1)[:, None, None]
        for k, rows in zip(kernels, samples, strict=True)
    ]

    def tile(rows: slice, columns: slice) -> tuple[Tensor, ...]:
        grams = [
            matrix(kernel, side[:, rows], None if rows == columns else side[:, columns], options) - level
            for kernel, side, level in zip(kernels, sets, levels, strict=True)
        ]
        if unbiased and rows == columns:  # Taken away later, one huge entry would leave its rounding behind.
            grams = [gram.triu(1) + gram.tril(-1) for gram in grams]
        inner = torch.stack([(grams[i] * grams[j]).sum(2).double().sum(1) for i, j in wanted])
        each = ([gram.sum(2), gram.sum(1), gram.diagonal(dim1=1, dim2=2)] for gram in grams)
        return inner, *(
            torch.stack([first.double(), second.double()]) for first, second in zip(*each, strict=True)
        )

    # A tile is formed again for its gradient, and not kept. `torch.func` does not allow that.
    learns = torch.is_grad_enabled() and any(
        t.requires_grad for t in (*sets, *(kernel.rates for kernel in kernels))
    )
    again = learns and len(pieces) > 1 and (torch.compiler.is_compiling() or not is_differentiated())
    zero, diagonals = kernels[0].rates.new_zeros(()), []
    inner, sums = zero, {piece.start: zero for piece in pieces}
    for rows, columns in tile_pairs(pieces, pieces, True):
        total, down, across, diagonal = (
            checkpoint(tile, rows, columns, use_reentrant=False, preserve_rng_state=False)
            if again
            else tile(rows, columns)
        )
        inner, sums[rows.start] = inner + total * (1 if rows == columns else 2), sums[rows.start] + down
        if rows == columns:
            diagonals.append(diagonal)
        else:
            sums[columns.start] = sums[columns.start] + across
    return inner, torch.cat(list(sums.values()), 2), torch.cat(diagonals, 2)
