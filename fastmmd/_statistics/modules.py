"""The losses as modules."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .cmmd import cmmd
from .mmd import mmd2


class _Loss(nn.Module):
    def __init__(self, function: Callable[..., Tensor], options: dict[str, Any]) -> None:
        super().__init__()
        parameters = inspect.signature(function).parameters.values()
        known = [p.name for p in parameters if p.kind is inspect.Parameter.KEYWORD_ONLY]
        self._names = tuple(options)
        for name, value in options.items():
            if name not in known:
                raise TypeError(f"{type(self).__name__} has no option {name!r}; it takes {', '.join(known)}")
            self._hold(name, value)
            if isinstance(widths := getattr(value, "sigmas", None), Tensor):
                self._hold(f"{name}_sigmas", widths)

    def _hold(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            self.register_buffer(name, value)
        else:
            setattr(self, name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "_Loss":
        """Buffers follow the model to its device, but a model cast to half must not round them."""
        exact = {name: held for name, held in self._buffers.items() if held is not None}
        super()._apply(fn, recurse)
        for name, held in exact.items():
            if (cast := getattr(self, name)).element_size() < min(4, held.element_size()):
                setattr(self, name, held.to(cast.device))
        return self

    def _options(self, overrides: dict[str, Any]) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in self._names}
        for name in ("kernel", "y_kernel"):
            if name in options and isinstance(getattr(options[name], "sigmas", None), Tensor):
                options[name] = dataclasses.replace(options[name], sigmas=getattr(self, f"{name}_sigmas"))
        for pair in (
            ("sigmas", "kernel"),
            ("y_sigmas", "y_kernel"),
        ):  # A call's choice replaces the module's.
            if any(name in overrides for name in pair):
                options = {name: value for name, value in options.items() if name not in pair}
        return {**options, **overrides}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options({}).items())


class MMDLoss(_Loss):
    """`mmd2` with fixed options. Tensors become buffers, and an `nn.Parameter` is learned."""

    def __init__(self, **options: Any) -> None:
        super().__init__(mmd2, options)

    def forward(self, a: Tensor, b: Tensor, **options: Any) -> Tensor:
        return mmd2(a, b, **self._options(options))


class CMMDLoss(_Loss):
    """`cmmd` with fixed options. Tensors become buffers, and an `nn.Parameter` is learned."""

    def __init__(self, **options: Any) -> None:
        super().__init__(cmmd, options)

    def forward(
        self, x: Tensor, y: Tensor | None, x_gen: Tensor, y_gen: Tensor | None = None, **options: Any
    ) -> Tensor:
        return cmmd(x, y, x_gen, y_gen, **self._options(options))
