"""HSIC and CKA: one fused call where a route has it, and otherwise a formula over tiles of the gram
matrices."""

from typing import Any

import torch
from torch import Tensor

from .._inputs import Options
from . import torch_compat
from .custom import recomputed
from .dispatch import choose, run
from .ops import AnyKernel, BoundKernel, LazyKernel, matrix, multiply, resolved, scattered_rows
from .primitive import is_eager, scaled
from .task import EXACT_MEDIAN_ROWS, Profile, Task, spans, tile_pairs

TILE_SIDE, FLOAT64_ROWS = 1024, 256
_LINEAR = Profile("polynomial", 1.0)

Kernels = tuple[AnyKernel, AnyKernel]


def dependence(
    kernels: Kernels,
    sets: tuple[Tensor, Tensor],
    unbiased: bool,
    normalised: bool,
    options: Options,
    shape: tuple[int, ...],
) -> Tensor:
    """The HSIC of paired sets of one type, or with `normalised` their CKA, in the batch's `shape`."""
    x, y = sets
    if not (is_eager(sets) and _can_fuse(kernels, x, options)):
        return _by_formula(kernels, sets, unbiased, normalised, options).reshape(shape)
    if torch.is_grad_enabled() and (x.requires_grad or y.requires_grad):
        return _apply_fused(x, y, shape, kernels, unbiased, normalised, options)
    return _run_fused((False, False), x, y, kernels, unbiased, normalised, options).total.view(shape)


def _can_fuse(kernels: Kernels, x: Tensor, options: Options) -> bool:
    step = choose("dependence", options.backend, x)
    if step is None or any(isinstance(kernel, BoundKernel) and kernel.learned for kernel in kernels):
        return False
    # A GPU keeps both gram matrices whole, and has no float64 guard, which dot products need.
    radial = kernels[0].profile.radial and kernels[1].profile.radial
    return step.route == "cpu" or (radial and x.shape[0] * x.shape[1] ** 2 <= EXACT_MEDIAN_ROWS**2 // 2)


def _run_fused(
    needs: Any, x: Tensor, y: Tensor, kernels: Kernels, unbiased: bool, normalised: bool, options: Options
) -> Any:
    operands: list[Any] = []
    for kernel, rows, needed in zip(kernels, (x, y), needs, strict=False):
        if isinstance(kernel, LazyKernel):
            rule, constants, rates = kernel.rule, kernel.constants, None
        else:
            rule, constants, rates = "", (), kernel.rates.contiguous()
        task = Task(kernel.profile, *options, "own", rule, constants, self_pairs=not unbiased, grad_a=needed)
        operands += [task, rows.contiguous(), rates]
    return run("dependence", *operands, normalised)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, shape: tuple[int, ...], *settings: Any) -> Tensor:
        total, *gradients = _run_fused(ctx.needs_input_grad, x, y, *settings)
        ctx.settings = settings
        ctx.save_for_backward(x, y, *gradients)
        return total.resize_(shape)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, y, grad_x, grad_y = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return scaled(grad_x, upstream), scaled(grad_y, upstream), *[None] * 5
        kernels, *settings = ctx.settings
        sets = x.view_as(x), y.view_as(y)  # so that one tensor given twice still has two gradients
        value = _by_formula(kernels, sets, *settings).to(upstream.dtype).reshape(upstream.shape)
        learning = [rows for rows in sets if rows.requires_grad]
        gradients = iter(torch.autograd.grad(value, learning, upstream, create_graph=True))
        return *(next(gradients) if rows.requires_grad else None for rows in sets), *[None] * 5


_apply_fused = torch_compat.quick_apply(_Fused)


def _by_formula(
    kernels: Kernels, sets: tuple[Tensor, Tensor], unbiased: bool, normalised: bool, options: Options
) -> Tensor:
    """With derivatives of every order."""
    bound = [resolved(kernel, [rows], options) for kernel, rows in zip(kernels, sets, strict=True)]
    if not normalised:
        return _criteria(list(sets), bound, [(0, 1)], unbiased, options)[0]
    across, first, second = _criteria(list(sets), bound, [(0, 1), (0, 0), (1, 1)], unbiased, options)
    return across / (first.sqrt() * second.sqrt())


def _criteria(
    sets: list[Tensor],
    kernels: list[BoundKernel],
    wanted: list[tuple[int, int]],
    unbiased: bool,
    options: Options,
) -> list[Tensor]:
    """HSIC between the `wanted` sides."""
    n, linear = sets[0].shape[1], [kernel.profile == _LINEAR for kernel in kernels]
    # An outlier moves the mean far, and the unbiased form then takes most of that away again.
    sets = [
        _centred(rows.double() if unbiased else rows) if plain else rows
        for rows, plain in zip(sets, linear, strict=True)
    ]
    # A linear side is scaled to about 1, so that float32 can hold its gram matrix, and its rate joins that
    # scale.
    scales = [_magnitude(rows) if plain else None for rows, plain in zip(sets, linear, strict=True)]
    sets = [rows if scale is None else rows / scale for rows, scale in zip(sets, scales, strict=True)]
    factors = [
        1.0 if scale is None else scale[:, 0, 0].double().square() * kernel.rates[:, 0]
        for kernel, scale in zip(kernels, scales, strict=True)
    ]
    kernels = [
        kernel._replace(rates=torch.ones_like(kernel.rates)) if plain else kernel
        for kernel, plain in zip(kernels, linear, strict=True)
    ]
    if all(linear) and n > max(rows.shape[2] for rows in sets):
        inner, sums, diagonals = _by_covariances(sets, wanted, options)
    else:
        # Without centring, a kernel of the dot product is mostly the terms that HSIC takes away.
        exact = [
            n <= FLOAT64_ROWS or not (plain or kernel.profile.radial)
            for kernel, plain in zip(kernels, linear, strict=True)
        ]
        inner, sums, diagonals = _by_tiles(
            [s.double() if e else s for s, e in zip(sets, exact, strict=True)],
            kernels,
            wanted,
            unbiased,
            options,
        )
    criteria = []
    for total, (i, j) in zip(inner, wanted, strict=True):
        first, second, near, far, scale = sums[i], sums[j], n, n * n, n * n
        if unbiased:
            total = total - (diagonals[i] * diagonals[j]).sum(1)
            first = first - diagonals[i]
            second = second - diagonals[j]
            near, far, scale = n - 2, (n - 1) * (n - 2), n * (n - 3)
        criteria.append(
            (total - 2 * (first * second).sum(1) / near + first.sum(1) * second.sum(1) / far)
            / scale
            * factors[i]
            * factors[j]
        )
    return criteria


def _magnitude(rows: Tensor) -> Tensor:
    """A power of two, which rounds nothing, near the largest entry."""
    largest = rows.detach().abs().amax((1, 2), keepdim=True)
    return torch.where(largest > 0, largest, 1).log2().floor().exp2()


def _centred(rows: Tensor) -> Tensor:
    moved = rows - rows.detach().mean(1, keepdim=True)
    return moved - moved.mean(1, keepdim=True)  # again, for what rounding left of a large offset


def _by_covariances(
    sets: list[Tensor], wanted: list[tuple[int, int]], options: Options
) -> tuple[Any, Any, Any]:
    """For centred rows and linear kernels: each Σ K∘L, and each side's row sums and diagonal."""
    dtype = torch.result_type(*sets) if sets[0].shape[1] > FLOAT64_ROWS else torch.float64
    covariances = (multiply(sets[i].mT.to(dtype), sets[j].to(dtype), options) for i, j in wanted)
    inner = [covariance.double().square().sum((1, 2)) for covariance in covariances]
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

    learns = any(rows.requires_grad for rows in sets) or any(kernel.learned for kernel in kernels)
    summed = recomputed(tile, len(pieces)) if learns else tile
    zero, diagonals = kernels[0].rates.new_zeros(()), []
    inner, sums = zero, {piece.start: zero for piece in pieces}
    for rows, columns in tile_pairs(pieces, pieces, True):
        total, down, across, diagonal = summed(rows, columns)
        inner, sums[rows.start] = inner + total * (1 if rows == columns else 2), sums[rows.start] + down
        if rows == columns:
            diagonals.append(diagonal)
        else:
            sums[columns.start] = sums[columns.start] + across
    return inner, torch.cat(list(sums.values()), 2), torch.cat(diagonals, 2)
