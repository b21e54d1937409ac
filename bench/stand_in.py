"""A stand-in for a card's driver: Triton compiles as on that card, and launches are only noted."""

import contextlib
import weakref
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from fastmmd import _express
from fastmmd.backends import dispatch
from fastmmd.backends.plan import Device
from fastmmd.backends.triton import launch

SHARED_MEMORY = {75: 65_536, 86: 101_376, 89: 101_376, 90: 232_448, 120: 101_376}


class Launch(NamedTuple):
    entry: str
    options: dict[str, Any]
    compiled: Any  # None unless a stand-in card compiled it


@contextlib.contextmanager
def recorded_launches(card: int | None = None, build: bool = True) -> Iterator[list[Launch]]:
    """Without a `card` the kernels run. With one, they are planned for it and, if `build`, compiled."""
    launches: list[Launch] = []
    real = launch.run

    def record(
        kernel: Any, entry: str, programs: int, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        if build:
            real(kernel, entry, programs, arguments, options)
        compiled = kernel.warmup(*arguments, grid=(programs,), **options) if card and build else None
        launches.append(Launch(entry, options, compiled))

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(launch, "run", record))
        stack.enter_context(mock.patch.dict(_express.calls, clear=True))
        if card:
            stack.enter_context(mock.patch.object(dispatch, "describe", lambda place: Device("cuda", card)))
        if card and build:
            triton.runtime.driver.set_active(_driver(card))
        yield launches


def _driver(card: int) -> Any:
    return SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", card, 32),
        get_current_device=lambda: card,  # Triton keeps its compiled kernels by device.
        get_current_stream=lambda device: 0,
        launcher_cls=lambda source, metadata: lambda *arguments: None,
        utils=SimpleNamespace(
            load_binary=lambda *arguments: (object(), object(), 0, 0, 1024),
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": SHARED_MEMORY[card]},
        ),
    )


class Workspace(TorchDispatchMode):
    """The peak bytes of the tensors made inside it. They may be meta tensors, whose values cannot be read."""

    def __init__(self) -> None:
        super().__init__()
        self.live: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self.peak = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for given in tree_leaves((args, kwargs)):
            if isinstance(given, torch.Tensor):
                self.live.setdefault(given.untyped_storage(), 0)
        result = op(*args, **(kwargs or {}))
        for made in tree_leaves(result):
            if isinstance(made, torch.Tensor):
                self.live.setdefault(made.untyped_storage(), made.untyped_storage().nbytes())
        self.peak = max(self.peak, sum(self.live.values()))
        return result
