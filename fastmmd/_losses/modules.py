"""The losses as modules."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._checks import check_count, check_positive
from .._inputs import check_options
from .bandwidths import PAPER_KERNEL, chosen_kernel
from .cmmd import cmmd
from .mmd import mmd2

_ALTERNATIVES = {"sigmas": "kernel", "kernel": "sigmas", "y_sigmas": "y_kernel", "y_kernel": "y_sigmas"}
_CHECKS: dict[str, Callable[[Any], Any]] = {
    "ridge": lambda value: check_positive("ridge", value),
    "draws": lambda value: check_count("draws", value, least=1),
    "batch_dims": lambda value: check_count("batch_dims", value, least=0),
    "backend": lambda value: check_options(value, "float32"),
    "precision": lambda value: check_options("auto", value),
}


def _keyword_options(function: Callable[..., Tensor]) -> tuple[str, ...]:
    parameters = inspect.signature(function).parameters.values()
    return tuple(p.name for p in parameters if p.kind is inspect.Parameter.KEYWORD_ONLY)


def _inner_tensors(name: str, value: Any) -> dict[str, Tensor]:
    """The tensors inside a kernel or a list of bandwidths, by the names under which a module holds them."""
    if name.endswith("kernel"):
        name = f"{name}_sigmas"
        value = getattr(value, "sigmas", None)
        if isinstance(value, Tensor):
            return {name: value}
    listed = enumerate(value) if isinstance(value, list | tuple) and name.endswith("sigmas") else ()
    return {f"{name}_{index}": entry for index, entry in listed if isinstance(entry, Tensor)}


class _Loss(nn.Module):
    """Each option is an attribute, which may be set at any time."""

    _option_names: tuple[str, ...]

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__()
        self._names: tuple[str, ...] = ()
        for prefix in ("", "y_"):
            chosen_kernel(
                f"{prefix}sigmas",
                options.get(f"{prefix}sigmas"),
                options.get(f"{prefix}kernel"),
                PAPER_KERNEL,
            )
        for name, value in options.items():
            if name not in self._option_names:
                raise TypeError(
                    f"{type(self).__name__} has no option {name!r}; it takes {', '.join(self._option_names)}"
                )
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._option_names:
            super().__setattr__(name, value)
            return
        if name in _CHECKS and not (value is None and name in ("ridge", "draws")):
            _CHECKS[name](value)
        elif name in _ALTERNATIVES and value is not None:
            sigmas, kernel = (None, value) if name.endswith("kernel") else (value, None)
            chosen_kernel(name.replace("kernel", "sigmas"), sigmas, kernel, None)
            self._drop(_ALTERNATIVES[name])
        self._drop(name)
        self._names += (name,)
        self._hold(name, value)
        for inner, tensor in _inner_tensors(name, value).items():
            self._hold(inner, tensor, saved=inner.endswith("sigmas"))
        if isinstance(profile := getattr(value, "profile", None), nn.Module):
            self._hold(f"{name}_profile", profile)

    def _hold(self, name: str, value: Any, saved: bool = True) -> None:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            self.register_buffer(name, value, persistent=saved)
        else:
            super().__setattr__(name, value)

    def _drop(self, name: str) -> None:
        if name in self._names:
            for held in (*_inner_tensors(name, getattr(self, name)), f"{name}_profile", name):
                if hasattr(self, held):
                    delattr(self, held)
            self._names = tuple(other for other in self._names if other != name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "_Loss":
        """Buffers follow the model to its device, but a model cast to half must not round them."""
        exact = {name: held for name, held in self._buffers.items() if held is not None}
        super()._apply(fn, recurse)
        for name, held in exact.items():
            if (cast := getattr(self, name)).element_size() < min(4, held.element_size()):
                self._buffers[name] = held.to(cast.device)
        return self

    def _current(self, name: str) -> Any:
        """An option with the tensors now held for it, which may have moved or been swapped."""
        value = getattr(self, name)
        if not _inner_tensors(name, value):
            return value
        if name.endswith("sigmas"):
            return [getattr(self, f"{name}_{index}", entry) for index, entry in enumerate(value)]
        if isinstance(value.sigmas, Tensor):
            return dataclasses.replace(value, sigmas=getattr(self, f"{name}_sigmas"))
        sigmas = [getattr(self, f"{name}_sigmas_{index}", entry) for index, entry in enumerate(value.sigmas)]
        return dataclasses.replace(value, sigmas=sigmas)

    def _options(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """A call's choice of kernel replaces the module's."""
        kept = [name for name in self._names if _ALTERNATIVES.get(name) not in overrides]
        return {**{name: self._current(name) for name in kept}, **overrides}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options({}).items())


class MMDLoss(_Loss):
    """`mmd2` as a module: `loss(a, b)`.

    Args:
        **options: Any keyword of `mmd2`. Each becomes an attribute that may be set later, and a call's own
            options override them. Tensors become buffers, which a cast to half does not round; an
            `nn.Parameter` is learned.

    Raises:
        TypeError, ValueError: For an unknown option or a bad value, as soon as it is given.

    Example:
        >>> loss = fastmmd.MMDLoss(sigmas=torch.nn.Parameter(torch.tensor(1.0)))
        >>> loss(torch.randn(32, 4), torch.randn(32, 4)).backward()
        >>> loss.sigmas.grad.shape
        torch.Size([])
    """

    _option_names = _keyword_options(mmd2)

    def __init__(self, **options: Any) -> None:
        super().__init__(options)

    def forward(self, a: Tensor, b: Tensor, **options: Any) -> Tensor:
        return mmd2(a, b, **self._options(options))


class CMMDLoss(_Loss):
    """`cmmd` as a module: `loss(x, y, x_gen, y_gen=None)`.

    Args:
        **options: Any keyword of `cmmd`, held as in `MMDLoss`.

    Raises:
        TypeError, ValueError: For an unknown option or a bad value, as soon as it is given.

    Example:
        >>> loss = fastmmd.CMMDLoss(y_sigmas=2)
        >>> loss(torch.randn(32, 4), torch.randn(32, 2), torch.randn(2, 32, 4)).shape
        torch.Size([])
    """

    _option_names = _keyword_options(cmmd)

    def __init__(self, **options: Any) -> None:
        super().__init__(options)

    def forward(
        self, x: Tensor, y: Tensor | None, x_gen: Tensor, y_gen: Tensor | None = None, **options: Any
    ) -> Tensor:
        return cmmd(x, y, x_gen, y_gen, **self._options(options))
