"""The losses as modules."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ._cmmd import cmmd
from ._mmd import mmd2


class _Loss(nn.Module):
    def __init__(self, function: Callable[..., Tensor], options: dict[str, Any]) -> None:
        super().__init__()
        parameters = inspect.signature(function).parameters.values()
        known = [p.name for p in parameters if p.kind is inspect.Parameter.KEYWORD_ONLY]
        self._names = tuple(options)
        for name, value in options.items():
            if name not in known:
                raise TypeError(f"{type(self).__name__} has no option {name!r}; it takes {', '.join(known)}")
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def _options(self, overrides: dict[str, Any]) -> dict[str, Any]:
        return {**{name: getattr(self, name) for name in self._names}, **overrides}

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
