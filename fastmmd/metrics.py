"""torchmetrics metrics (the `metrics` extra) that give the whole set's value, however it was batched.

MMD is no mean over batches, so the metrics keep every row until `compute`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._engine.ops import BoundKernel, pair_sum
from ._inputs import Array, as_tensor, check_options, sample_sets
from ._losses.bandwidths import LOSS_KERNEL, bind, chosen_kernel
from ._losses.mmd import check_two_rows, mmd2, without_negative_rounding
from ._scoring.diversity import mode_count
from ._scoring.estimates import Estimate, kid
from .kernels import Kernel, Sigmas

try:
    from torchmetrics import Metric
    from torchmetrics.utilities import dim_zero_cat
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'fastmmd.metrics needs torchmetrics: pip install ".[metrics]" in the checkout'
    ) from error

__all__ = ["KID", "MMD", "ModeCount"]


def _kept(name: str, batch: Array) -> Tensor:
    """A flat copy, since the caller may reuse its buffer."""
    rows = as_tensor(name, batch).detach()
    if rows.ndim == 0:
        raise ValueError(f"{name} is a single number, but needs a sample axis")
    return rows.reshape(len(rows), math.prod(rows.shape[1:])).clone()


class _RowMetric(Metric):
    """Keeps rows exactly as they were given, whatever becomes of the model around it."""

    is_differentiable = False
    full_state_update = False
    reference: Tensor | None
    _forward_cache: Any

    def __init__(
        self, names: str, reference: Array | None, backend: str, precision: str, **metric_options: Any
    ) -> None:
        super().__init__(**metric_options)
        self._options = check_options(backend, precision)
        self._names = names.split()
        self.register_buffer(
            "reference", None if reference is None else _kept("reference", reference), persistent=False
        )
        for name in self._names:
            self.add_state(name, default=[], dist_reduce_fx="cat")

    def _add(self, **batches: Array | None) -> None:
        """A batch that is refused leaves the state as it was."""
        kept = {name: _kept(name, batch) for name, batch in batches.items() if batch is not None}
        for name, rows in kept.items():
            self._features = (
                getattr(self, "_features", None)
                or (rows if self.reference is None else self.reference).shape[1]
            )
            if rows.shape[1] != self._features:
                raise ValueError(
                    f"{name} has {rows.shape[1]} features but this metric's rows have {self._features}"
                )
        for name, rows in kept.items():
            getattr(self, name).append(rows)

    def _rows(self, name: str) -> Tensor:
        state = getattr(self, name)
        if len(state) == 0 or len(rows := dim_zero_cat(state)) == 0:
            raise ValueError(f"{name} has no rows yet; call update before compute")
        return rows

    def _score(self) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def compute(self) -> Tensor:
        return self._score()

    def _undefined(self) -> Any:
        return torch.full((), math.nan, device=self.device)

    @torch.no_grad()
    def forward(self, *batches: Any, **named: Any) -> Any:
        """Adds the batch, and returns its own value: NaN if it is too small to have one.

        The base class would copy every earlier batch on each call.
        """
        held = {name: getattr(self, name) for name in self._names}
        counts = {name: len(state) for name, state in held.items()}
        self.update(*batches, **named)
        vars(self).update({name: state[counts[name] :] for name, state in held.items()})
        try:
            with self.sync_context(self.dist_sync_fn, should_sync=self.dist_sync_on_step):
                self._forward_cache = self._score()
        except ValueError:  # such as one row for an unbiased estimate
            self._forward_cache = self._undefined()
        finally:
            vars(self).update(held)
        return self._forward_cache

    def reset(self) -> None:
        super().reset()
        self._features = None

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Any = "") -> torch.nn.Module:
        def moved(tensor: Tensor) -> Tensor:
            return tensor.to(fn(tensor.new_empty(0)).device)

        return super()._apply(moved, exclude_state)

    def _sync_dist(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        """Every rank must send rows of one length and type, also a rank that has none."""
        if dist.is_available() and dist.is_initialized():
            group = process_group or self.process_group
            held = {name: dim_zero_cat(state) for name in self._names if len(state := getattr(self, name))}
            reports: list[Any] = [None] * dist.get_world_size(group)
            dist.all_gather_object(
                reports, {name: (r.shape[1], r.dtype) for name, r in held.items()}, group=group
            )
            for name in self._names:
                kinds = {report[name] for report in reports if name in report} or {(1, torch.float32)}
                if len({width for width, _ in kinds}) > 1:
                    raise ValueError(
                        f"the ranks' rows of {name} differ in their features: {sorted(w for w, _ in kinds)}"
                    )
                width, dtype = next(iter(kinds))
                rows = held.get(name, torch.empty(0, width, device=self.device))
                setattr(self, name, [rows.to(self.device, dtype if len(kinds) == 1 else torch.float64)])
        super()._sync_dist(dist_sync_fn, process_group)


class MMD(_RowMetric):
    """`fastmmd.mmd2` between all rows given to `update` as `a` and as `b`, in batches of (rows, ...).

    Calling the metric adds a batch and returns that batch's own value, or NaN if it is too small to have one.

    Args:
        reference: A fixed set in place of `b`. Its own term is computed once and survives `reset`, and
            "median" or "ladder" comes from it alone, so that values stay comparable.
        sigmas, kernel, unbiased: See `fastmmd.mmd2`.
        backend, precision: See `fastmmd.mmd2`.
        **metric_options: For `torchmetrics.Metric`.

    Raises:
        ValueError: From `update`, if the number of features changes; from `compute`, without rows.

    Example:
        >>> metric = fastmmd.metrics.MMD(reference=torch.tensor([2.0, 4.0]), sigmas=1)
        >>> for batch in torch.tensor([[0.0], [1.0]]):
        ...     metric.update(batch)
        >>> metric.compute()
        tensor(0.9943)
    """

    higher_is_better = False

    def __init__(
        self,
        reference: Array | None = None,
        *,
        sigmas: Sigmas | None = None,
        kernel: Kernel | None = None,
        unbiased: bool = False,
        backend: str = "auto",
        precision: str = "float32",
        **metric_options: Any,
    ) -> None:
        super().__init__("a b" if reference is None else "a", reference, backend, precision, **metric_options)
        chosen_kernel("sigmas", sigmas, kernel, LOSS_KERNEL)
        self.sigmas, self.kernel, self.unbiased = sigmas, kernel, unbiased
        self._reference_term: tuple[BoundKernel, Tensor] | None = None

    def update(self, a: Array | None = None, b: Array | None = None) -> None:
        if b is not None and self.reference is not None:
            raise ValueError("b was given, but this metric compares a with its fixed reference")
        self._add(a=a, b=b)

    def _score(self) -> Tensor:
        a = self._rows("a")
        options = self._options
        unbiased = self.unbiased
        kernel = chosen_kernel("sigmas", self.sigmas, self.kernel, LOSS_KERNEL)
        if self.reference is None:
            return mmd2(a, self._rows("b"), kernel=kernel, unbiased=unbiased, **options._asdict())
        (a, reference), layout = sample_sets(0, a=a, reference=self.reference.to(a.device))
        if unbiased:
            check_two_rows("unbiased=True", a=a, reference=reference)

        def mean(bound: BoundKernel, left: Tensor, right: Tensor) -> Tensor:
            blocks = "own" if left is right else "cross"
            return pair_sum(bound, left, right, options, blocks, average=True, self_pairs=not unbiased)

        cached = self._reference_term
        if cached is None or kernel is LOSS_KERNEL:  # The default looks at both sets, as it does in `mmd2`.
            bound = bind(kernel, [a, reference] if kernel is LOSS_KERNEL else [reference], options)
            if cached is None or not torch.equal(bound.rates.cpu(), cached[0].rates.cpu()):
                self._reference_term = cached = bound, mean(bound, reference, reference)
        bound, fixed = cached
        bound = bound._replace(rates=bound.rates.to(a.device))
        total = mean(bound, a, a) + fixed.to(a.device) - 2 * mean(bound, a, reference)
        return layout.restore(total if unbiased else without_negative_rounding(total))


class _TrackedEstimate(Estimate):
    """Stands for its value in torch functions, so that `MetricTracker` can find the best one."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.stack:
            return torch.stack([estimate.value for estimate in args[0]], *args[1:], **(kwargs or {}))
        return function(
            *(tuple(given) if isinstance(given, cls) else given for given in args), **(kwargs or {})
        )


class KID(_RowMetric):
    """`fastmmd.kid` of all features given to `update` as `a` and as `b`, as an `Estimate` of two tensors.

    Args:
        reference: A fixed set of features in place of `b`, of shape (m, ...).
        backend, precision: See `fastmmd.mmd2`.
        **metric_options: For `torchmetrics.Metric`.

    Raises:
        ValueError: From `update`, if the number of features changes; from `compute`, without rows.

    Example:
        >>> metric = fastmmd.metrics.KID()
        >>> metric.update(torch.tensor([0.0, 1.0]), torch.tensor([2.0, 4.0]))
        >>> metric.compute().value
        tensor(653.)
    """

    higher_is_better = False

    def __init__(
        self,
        reference: Array | None = None,
        *,
        backend: str = "auto",
        precision: str = "float32",
        **metric_options: Any,
    ) -> None:
        super().__init__("a b" if reference is None else "a", reference, backend, precision, **metric_options)

    update = MMD.update

    def _score(self) -> Any:
        a = self._rows("a")
        estimate = kid(
            a,
            self._rows("b") if self.reference is None else self.reference.to(a.device),
            **self._options._asdict(),
        )
        return _TrackedEstimate(*(torch.tensor(number, device=self.device) for number in estimate))  # type: ignore[arg-type]

    def _undefined(self) -> Any:
        return _TrackedEstimate(*[super()._undefined()] * 2)


class ModeCount(_RowMetric):
    """`fastmmd.mode_count` of all rows given to `update`, each batch of shape (rows, ...).

    Args:
        sigma, kernel: See `fastmmd.rke`.
        backend, precision: See `fastmmd.mmd2`.
        **metric_options: For `torchmetrics.Metric`.

    Raises:
        ValueError: From `update`, if the number of features changes; from `compute`, without rows.

    Example:
        >>> metric = fastmmd.metrics.ModeCount(sigma=1)
        >>> metric.update(torch.tensor([0.0, 0.0, 10.0, 10.0]))
        >>> metric.compute()
        tensor(2.)
    """

    higher_is_better = True

    def __init__(
        self,
        *,
        sigma: Sigmas | None = None,
        kernel: Kernel | None = None,
        backend: str = "auto",
        precision: str = "float32",
        **metric_options: Any,
    ) -> None:
        super().__init__("rows", None, backend, precision, **metric_options)
        chosen_kernel("sigma", sigma, kernel, None)
        self.sigma, self.kernel = sigma, kernel

    def update(self, a: Array) -> None:
        self._add(rows=a)

    def _score(self) -> Tensor:
        return mode_count(self._rows("rows"), sigma=self.sigma, kernel=self.kernel, **self._options._asdict())
