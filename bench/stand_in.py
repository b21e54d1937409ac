"""A stand-in for a GPU: the engine plans and Triton compiles as on that GPU, and launches are only noted."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from fastmmd._engine import dispatch, primitive, torch_compat
from fastmmd._engine.triton import launch, problem

SHARED_MEMORY = {75: 65_536, 86: 101_376, 89: 101_376, 90: 232_448, 120: 101_376}


class Launch(NamedTuple):
    name: str
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    compiled: Any  # None unless it was built


@contextlib.contextmanager
def pretend_gpu(
    capability: int, build: bool = False, run: Callable[[Launch], None] | None = None
) -> Iterator[list[Launch]]:
    """Yields the launches. Each is compiled if `build`, which cannot be done under the interpreter, and
    handed to `run`."""
    launches: list[Launch] = []

    def record(
        kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        compiled = kernel.warmup(*arguments, grid=grid, **options) if build else None
        named = dict(zip(kernel.arg_names, arguments, strict=False)) | options
        noted = Launch(kernel.__name__.removesuffix("_kernel"), grid, named, compiled)
        if run is not None:
            run(noted)
        # Kept tensors would count as workspace.
        launches.append(
            noted._replace(arguments={k: v for k, v in named.items() if k.isupper() or k == "formula"})
        )

    with contextlib.ExitStack() as stack:
        stack.enter_context(dispatch.steered(device=dispatch.Device("cuda", capability)))
        stack.enter_context(mock.patch.object(launch, "run", record))
        stack.enter_context(mock.patch.object(launch, "check_device", lambda rows: None))
        stack.enter_context(mock.patch.object(problem, "tile_table", lambda device: launch.TILES))
        stack.enter_context(mock.patch.object(primitive, "has_no_values", lambda tensor: False))
        if build:
            triton.runtime.driver.set_active(_driver(capability))
        yield launches


def _driver(capability: int) -> Any:
    return SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # Triton keeps its compiled kernels by device.
        get_current_stream=lambda device: 0,
    )


class TorchOps(TorchDispatchMode):
    """The torch ops that would launch on a GPU, and the peak bytes of the tensors made.

    The tensors may be on the meta device, where reading a value raises.
    """

    def __init__(self) -> None:
        super().__init__()
        self.launched: list[str] = []
        self.live: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self.peak_bytes = 0
        # A mode would make the engine show each primitive as one op, and hide what is inside.
        self.unseen = mock.patch.object(torch_compat, "has_dispatch_mode", lambda: False)

    def __enter__(self) -> "TorchOps":
        self.unseen.start()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.unseen.stop()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for given in tree_leaves((args, kwargs)):
            if isinstance(given, torch.Tensor):
                self.live.setdefault(given.untyped_storage(), 0)
        result = op(*args, **(kwargs or {}))
        for made in tree_leaves(result):
            if isinstance(made, torch.Tensor):
                self.live.setdefault(made.untyped_storage(), made.untyped_storage().nbytes())
        self.peak_bytes = max(self.peak_bytes, sum(self.live.values()))
        name = op.overloadpacket.__name__
        if not (op.is_view or "empty" in name or name == "_unsafe_view" or torch.Tag.inplace_view in op.tags):
            self.launched.append(name)
        return result
