"""The conditional MMD."""

import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._checks import check_count, check_dense, check_positive
from .._engine import tolerances
from .._engine.ops import AnyKernel, LazyKernel, matrix, pair_sum, resolved, solve
from .._engine.task import Options
from .._engine.torch_compat import is_transformed, run_while_tracing
from .._engine.value_checks import can_sync
from .._engine.weights import AnyWeights, Conditions, Dense, Labels, Shared
from .._inputs import (
    Array,
    Layout,
    as_tensor,
    check_beside,
    check_options,
    for_backend,
    sample_sets,
    unflattened_sets,
    weights_for,
)
from ..kernels import Energy, Gaussian, Kernel, Sigmas
from .bandwidths import LOSS_KERNEL, bind, bind_lazily, chosen_kernel
from .mmd import PairSum

SOLVE_ROWS = 8192
SOLVE_ENTRIES = 1 << 28
CPU_CHUNK_ENTRIES = 1 << 18
PAPER_RIDGE, PAPER_Y_KERNEL = 0.01, Gaussian(1.0)
# With several draws, these make the loss learn p(x | y); see docs/conditional.md.
DRAWS_RIDGE, DRAWS_KERNEL = 1.0, Energy()
ROWS_PER_COLUMN = 4  # Conditions with at least this many rows to a column count as having few columns.
COLLAPSE = (
    "with one draw for each condition and the default ridge, cmmd rewards a generator for having no spread. "
    "To learn p(x | y), give x_gen the shape (draws, *x.shape) for two draws or more; see docs/conditional.md"
)
LABELS = (
    "y is a vector of integers, so it is read as class labels and y_sigmas or y_kernel has no effect; "
    "pass floats to compare the conditions by their values"
)
warned: set[str] = set()


class Conditioning(NamedTuple):
    """How conditions become pair weights."""

    kernel: Kernel
    ridge: float

    @staticmethod
    def of(y_sigmas: Sigmas | None, y_kernel: Kernel | None, ridge: float) -> "Conditioning":
        kernel = chosen_kernel("y_sigmas", y_sigmas, y_kernel, PAPER_Y_KERNEL)
        if isinstance(kernel, Energy):
            raise ValueError("y_kernel must be positive definite, which Energy is not; try Laplace")
        return Conditioning(kernel, check_positive("ridge", ridge))


def cmmd(
    x: Array,
    y: Array | None,
    x_gen: Array,
    y_gen: Array | None = None,
    *,
    sigmas: Sigmas | None = None,
    kernel: Kernel | None = None,
    y_sigmas: Sigmas | None = None,
    y_kernel: Kernel | None = None,
    ridge: float | None = None,
    weights: Array | None = None,
    draws: int | None = None,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """The squared conditional MMD between the pairs (x, y) and (x_gen, y_gen).

    With shared conditions it is Σ W ∘ (L_xx + L_x′x′ − 2 L_xx′), where L is the samples' gram matrix and W is
    `cmmd_weights(y)`. With one draw for each condition, it is the paper's loss, which rewards a generator for
    having no spread. With two draws or more, it learns p(x | y).

    Args:
        x: Real samples, of shape (n, ...).
        y: Their conditions, of shape (n, ...), with up to 8,192 rows. A vector of integers or booleans holds
            class labels, which need no solve and have no limit. It may be None if `weights` is given.
        x_gen: Generated samples: (draws, *x.shape), as `rsample((draws,))` gives, with the draws ahead of any
            batch axes; or (n, ...) for one draw; or (m, ...) with `y_gen`.
        y_gen: The conditions of `x_gen`, of shape (m, ...), if they are not `y`.
        sigmas, kernel: The kernel on the samples; by default `mmd2`'s for one draw, and `Energy()` for more.
        y_sigmas, y_kernel: The kernel on the conditions; by default a Gaussian of bandwidth 1.
        ridge: The λ of (K + λI)⁻¹, not multiplied by n; by default 0.01 for one draw, and 1 for more.
        weights: A cached (n, n) result of `cmmd_weights`, which skips the solve.
        draws: For a flat `x_gen` of (draws · n, ...): how many sets it stacks, each drawn for all of `y`, as
            `generator(y.repeat(draws, 1))` gives.
        batch_dims, backend, precision: See `mmd2`.

    Returns:
        A tensor of the batch's shape, with derivatives in samples, conditions, weights and tensor bandwidths.

    Raises:
        ValueError, TypeError: For rows that do not match, too many rows, `y_gen` with draws or `weights`, or
            a `ridge` that is not positive. One too small for the solve raises on CPU, and gives NaN on CUDA.

    Example:
        >>> x, y, x_gen = torch.randn(64, 3), torch.randn(64, 2), torch.randn(2, 64, 3, requires_grad=True)
        >>> fastmmd.cmmd(x, y, x_gen).backward()
        >>> x_gen.grad.shape
        torch.Size([2, 64, 3])
    """
    options = check_options(backend, precision)
    x_gen, draws = stacked_draws(x, x_gen, y_gen, draws, batch_dims)
    kernel = chosen_kernel("sigmas", sigmas, kernel, default_kernel(draws))
    conditioning = Conditioning.of(y_sigmas, y_kernel, default_ridge(draws) if ridge is None else ridge)
    sets, layout = unflattened_sets(batch_dims, x=x, x_gen=x_gen)
    return cmmd_by(pair_sum, sets, layout, (y, y_gen), kernel, conditioning, weights, draws, options)


def default_kernel(draws: int) -> Kernel:
    return LOSS_KERNEL if draws == 1 else DRAWS_KERNEL


def default_ridge(draws: int) -> float:
    return PAPER_RIDGE if draws == 1 else DRAWS_RIDGE


def stacked_draws(
    x: Array, x_gen: Array, y_gen: Array | None, draws: int | None, batch_dims: int
) -> tuple[Array, int]:
    """`x_gen` with its draws one after another along the rows, and their number."""
    if draws is not None:
        check_count("draws", draws, least=1)
    shape, stacked = _shape_of("x", x), _shape_of("x_gen", x_gen)
    if stacked[1:] != shape or not isinstance(batch_dims, int) or not 0 <= batch_dims < len(shape):
        return x_gen, int(draws or 1)
    # (k, n, 1) for x of (n, 1) is no flat form, but (k, 1) for x of (1,) is: one row, with k draws or y_gen.
    rows_fit = y_gen is not None or stacked[batch_dims] == (draws or 1) * shape[batch_dims]
    features = [math.prod(each[batch_dims + 1 :]) for each in (shape, stacked)]
    if rows_fit and stacked[:batch_dims] == shape[:batch_dims] and features[0] == features[1]:
        return x_gen, int(draws or 1)
    axis = f"x_gen has shape {tuple(stacked)}, so its first axis holds {stacked[0]} draws of x {tuple(shape)}"
    if y_gen is not None:
        raise ValueError(f"{axis}; they share the conditions y, so y_gen must be None")
    if draws not in (None, stacked[0]):
        raise ValueError(f"{axis}, but draws={draws}; leave draws out")
    by_problem = as_tensor("x_gen", x_gen).movedim(0, batch_dims) if batch_dims else as_tensor("x_gen", x_gen)
    return by_problem.flatten(batch_dims, batch_dims + 1), stacked[0]


def _shape_of(name: str, value: Any) -> tuple[int, ...]:
    return value.shape if hasattr(value, "shape") else as_tensor(name, value).shape


def cmmd_by(
    summed: PairSum,
    sets: list[Tensor],
    layout: Layout,
    conditions: tuple[Array | None, Array | None],
    kernel: Kernel,
    conditioning: Conditioning,
    cached: Array | None,
    draws: int,
    options: Options,
) -> Tensor:
    (x, x_gen), (y, y_gen) = sets, conditions
    batch_dims = len(layout.batch_shape)
    settings: dict[str, Any] = {}
    n, m = x.shape[batch_dims], x_gen.shape[batch_dims]
    if y_gen is not None and (cached is not None or draws > 1):
        raise ValueError(
            f"{'draws' if cached is None else 'weights'} is for shared conditions, so y_gen must be None"
        )
    if y_gen is None and m != draws * n:
        need = "with shared conditions they must match, or give x_gen a first axis of draws, or y_gen"
        need = need if draws == 1 else f"draws={draws} needs {draws * n}"
        raise ValueError(f"x has {n} rows but x_gen has {m}; {need}")
    if cached is None or y is not None:
        y = conditions_for("y", y, "x", n, layout)
    if cached is None:
        y_gen = None if y_gen is None else conditions_for("y_gen", y_gen, "x_gen", m, layout)
        weights, settings = pair_weights(y, y_gen, layout, conditioning, options)  # type: ignore[arg-type]
        if draws == 1 and conditioning.ridge == PAPER_RIDGE and _may_collapse(y, x_gen, batch_dims):  # type: ignore[arg-type]
            warn_of_collapse()
    else:
        check_dense("weights", math.prod(layout.batch_shape) * n * n, "use mini-batches")
        weights = Shared(weights_for("weights", cached, "x", layout, n, n))
    total = summed(
        bind_lazily(kernel, sets, options, "sigmas", batch_dims),
        x,
        x_gen,
        options,
        "all",
        weights,
        batch_dims,
        draws=draws,
        balanced=y_gen is None,
        symmetric_weights=cached is None,
        float32_total=layout.dtype is torch.float32,
        **settings,
    )
    return layout.restore(total)


def cmmd_weights(
    y: Array,
    *,
    y_sigmas: Sigmas | None = None,
    y_kernel: Kernel | None = None,
    ridge: float = PAPER_RIDGE,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """The pair weights of `cmmd`, W = (K + λI)⁻¹ K (K + λI)⁻¹, where K is the gram matrix of `y`.

    W depends on the conditions alone, so with fixed mini-batches it can be computed once.

    Args:
        y: Conditions of shape (n, ...), or a vector of class labels.
        y_sigmas, y_kernel: See `cmmd`.
        ridge: The default is that of `cmmd` for one draw. For two draws or more, pass `ridge=1`.
        batch_dims, backend, precision: See `mmd2`. With `batch_dims=1`, one call solves every mini-batch.

    Returns:
        A (*batch, n, n) tensor.

    Raises:
        ValueError: Past 8,192 rows or 2²⁸ entries, or for a `ridge` that is too small.

    Example:
        >>> weights = fastmmd.cmmd_weights(torch.randn(10, 64, 8), batch_dims=1)
        >>> fastmmd.cmmd(torch.randn(64, 3), None, torch.randn(64, 3), weights=weights[0]).shape
        torch.Size([])
    """
    options = check_options(backend, precision)
    conditioning = Conditioning.of(y_sigmas, y_kernel, ridge)
    (rows,), layout = sample_sets(batch_dims, y=y)
    batch, n = rows.shape[:2]
    y = as_tensor("y", y)
    _check_solve("y", rows)
    if holds_labels(y, batch_dims):
        labels: Any = pair_weights(y, None, layout, conditioning, options)[0]
        return layout.restore(labels.explicit().block(0).dense(), n, n)
    bound = bind(conditioning.kernel, [rows], options, "y_sigmas")
    dtype, well_conditioned = layout.dtype, _is_well_conditioned(bound, n, conditioning.ridge, layout)

    def weights(rows: Tensor, rates: Tensor) -> Tensor:
        gram = matrix(bound._replace(rates=rates), rows.double(), None, options)
        return solve(gram, None, (conditioning.ridge,), options, well_conditioned).to(dtype)

    # On CPU, a few systems at a time stay in cache from their conditions to their weights.
    if not can_sync(rows) or batch <= (step := max(8, CPU_CHUNK_ENTRIES // (n * n))):
        return layout.restore(weights(rows, bound.rates), n, n)
    return layout.restore(torch.cat(list(map(weights, rows.split(step), bound.rates.split(step)))), n, n)


def pair_weights(
    y: Tensor, y_gen: Tensor | None, layout: Layout, conditioning: Conditioning, options: Options
) -> tuple[AnyWeights, dict[str, Any]]:
    """The weights, and the settings that a pair sum needs for them."""
    (kernel, ridge), batch_dims = conditioning, len(layout.batch_shape)
    if y_gen is not None and holds_labels(y, batch_dims) != holds_labels(y_gen, batch_dims):
        raise TypeError(
            f"y is {y.dtype} {tuple(y.shape)} but y_gen is {y_gen.dtype} {tuple(y_gen.shape)}; "
            "both must be class labels, or neither"
        )
    if holds_labels(y, batch_dims):
        if kernel is not PAPER_Y_KERNEL:
            warn_of_labels()
        labels = label_rows(y)
        return Labels(labels, labels if y_gen is None else label_rows(y_gen), (ridge,)), {}

    conditions, _ = (
        sample_sets(batch_dims, y=y) if y_gen is None else sample_sets(batch_dims, y=y, y_gen=y_gen)
    )
    for name, rows in zip(("y", "y_gen"), conditions, strict=False):
        _check_solve(name, rows)
    lazy = bind_lazily(kernel, conditions, options, "y_sigmas")
    if y_gen is None and type(lazy) is LazyKernel and not lazy.rule:
        well_conditioned = _is_well_conditioned(lazy, conditions[0].shape[1], ridge, layout)
        settings = {"y_profile": lazy.profile, "well_conditioned": well_conditioned}
        return Conditions(conditions[0], lazy.rates, (ridge,)), settings

    def solved(gram: Tensor, rhs: Tensor | None = None) -> Tensor:
        return solve(gram, rhs, (ridge,), options)

    conditions = [rows.double() for rows in conditions]
    bound = lazy if y_gen is None else resolved(lazy, conditions, options)
    grams = [matrix(bound, rows, None, options) for rows in conditions]
    if y_gen is None:
        return Shared(solved(grams[0])), {}
    half = solved(grams[1], matrix(bound, conditions[1], conditions[0], options))
    return Dense(solved(grams[0]), solved(grams[1]), solved(grams[0], half.mT)), {}


def _is_well_conditioned(kernel: AnyKernel, rows: int, ridge: float, layout: Layout) -> bool:
    """Whether a float32 factor of K + λI, refined, is sure to serve for a result of this layout."""
    if layout.dtype is not torch.float32 or not kernel.profile.traits.bounded:
        return False
    return bool(rows * kernel.bandwidths < tolerances.MOST_CONDITION * ridge < tolerances.MOST_SIZE)


def holds_labels(y: Tensor, batch_dims: int) -> bool:
    return y.ndim == batch_dims + 1 and not y.is_floating_point()


def _may_collapse(y: Tensor, x_gen: Tensor, batch_dims: int) -> bool:
    """From shapes alone, so that it never synchronises."""
    few = ROWS_PER_COLUMN * math.prod(y.shape[batch_dims + 1 :]) <= y.shape[batch_dims]
    needs_grad = x_gen.requires_grad or is_transformed()  # `vmap` hides the need for a gradient.
    return needs_grad and torch.is_grad_enabled() and y.is_floating_point() and few


@run_while_tracing
def warn_of_collapse() -> None:
    if COLLAPSE not in warned:
        warned.add(COLLAPSE)
        warnings.warn(COLLAPSE, stacklevel=4)


@run_while_tracing
def warn_of_labels() -> None:
    warnings.warn(LABELS, stacklevel=4)


def conditions_for(name: str, value: Any, owner: str, rows: int, layout: Layout) -> Tensor:
    tensor = as_tensor(name, value)
    axis = len(layout.batch_shape)
    check_beside(name, tensor, owner, layout.device, layout.batch_shape)
    if tensor.ndim <= axis or tensor.shape[axis] != rows:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, "
            f"but needs one row for each of the {rows} rows of {owner}"
        )
    return tensor


def label_rows(y: Tensor) -> Tensor:
    return for_backend(y).long().reshape(-1, y.shape[-1]).contiguous()


def _check_solve(name: str, conditions: Tensor) -> None:
    batch, rows = conditions.shape[:2]
    if rows > SOLVE_ROWS:
        raise ValueError(
            f"{name} has {rows:,} rows, past the limit of {SOLVE_ROWS:,} for a dense W; use mini-batches"
        )
    check_dense(f"W for {name}", batch * rows * rows, "pass fewer batches at a time", SOLVE_ENTRIES)
