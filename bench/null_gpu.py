"""A GPU that does nothing, for measuring and testing the host's side of a call on a machine without one.

Inside `with null_gpu(89):`, CPU tensors say that they are on cuda:0, and Triton compiles for sm_89 and
launches by its real path, into the driver of null_gpu.c. It patches torch for all threads, and Triton keeps
that driver afterwards, so it wants a process of its own. It needs Linux and gcc.
"""

import contextlib
import ctypes
import functools
import math
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch import Tensor
from torch.utils._pytree import tree_map_only
from triton.backends.nvidia import driver as nvidia

SHARED_MEMORY = {75: 65_536, 86: 101_376, 89: 101_376, 90: 232_448, 120: 101_376}
# Functions of the driver that only have to succeed.
IDLE_FUNCTIONS = (
    "cuCtxGetDevice", "cuCtxGetLimit", "cuCtxSetCurrent", "cuCtxSetLimit", "cuDeviceGet",
    "cuDevicePrimaryCtxRetain", "cuDriverGetVersion", "cuFuncSetAttribute", "cuFuncSetCacheConfig",
    "cuGetErrorString", "cuModuleUnload",
)  # fmt: skip
FACTORIES = (
    "arange", "as_tensor", "empty", "empty_strided", "eye", "full", "ones", "rand", "randint", "randn",
    "tensor", "triu_indices", "zeros",
)  # fmt: skip
# Ops with a CPU kernel that only allocate or change metadata.
NO_LAUNCH = ("empty", "resize", "set_", "is_", "as_strided", "record_stream", "_reshape_alias", "_has_same")
POINTERS = ctypes.POINTER(ctypes.c_void_p)
ON_LAUNCH = ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint), ctypes.c_uint, ctypes.c_void_p, POINTERS
)


class Launch(NamedTuple):
    """A torch op, such as "aten::bmm.out", counts as one launch with no grid."""

    name: str
    grid: tuple[int, ...] = ()
    threads: int = 0
    stream: int = 0

    @property
    def blocks(self) -> int:
        return math.prod(self.grid) if self.grid else 0


_records: list[list[Launch]] = []
_result_layouts: dict[tuple[Any, ...], Any] = {}
_capabilities: set[int] = set()


@contextlib.contextmanager
def null_gpu(capability: int = 89, arithmetic: bool = False) -> Iterator[None]:
    """Without `arithmetic`, torch's ops return uninitialised results of the right shape, and `item` raises.
    An op then costs the host a few microseconds, about what launching it would."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("null_gpu runs compiled kernels, so TRITON_INTERPRET must be off")
    _capabilities.add(capability)
    if len(_capabilities) > 1:
        raise RuntimeError("a process keeps to one capability, as Triton and fastmmd cache by device")
    ctypes.c_int.in_dll(_libcuda(), "shared_memory").value = SHARED_MEMORY[capability]
    with contextlib.ExitStack() as stack:
        for owner, name, value in _disguise(capability):
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        triton.runtime.driver.set_active(_driver())
        if not arithmetic:
            library = torch.library.Library("aten", "IMPL")
            stack.callback(library._destroy)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about overriding kernels
                for op in _computing_ops():
                    library.impl(op, _without_arithmetic(op), "CPU")
        yield


@contextlib.contextmanager
def recorded(on_parameters: Callable[[Any], None] | None = None) -> Iterator[list[Launch]]:
    """The launches that reach the driver, however they were made. `on_parameters` is given the addresses of
    each one's parameters, which last until it returns. Recording takes time, so do not time it."""
    launches: list[Launch] = []

    def note(name: bytes, grid: Any, threads: int, stream: int | None, parameters: Any) -> None:
        launches.append(Launch(name.decode().removesuffix("_kernel"), tuple(grid[:3]), threads, stream or 0))
        if on_parameters is not None:
            on_parameters(parameters)

    callback, slot = ON_LAUNCH(note), ctypes.c_void_p.in_dll(_libcuda(), "on_launch")
    slot.value = ctypes.cast(callback, ctypes.c_void_p).value
    _records.append(launches)
    try:
        yield launches
    finally:
        slot.value = None
        _records.pop()


def _disguise(capability: int) -> list[tuple[object, str, object]]:
    """All that makes CPU tensors pass for CUDA's. The built-ins return 0 or their argument, at C's speed."""
    real_to: Callable[..., Tensor] = Tensor.to

    def on_cpu(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *arguments, device=None, **named: make(*arguments, **named)

    def to(tensor: Tensor, *arguments: Any, device: Any = None, **named: Any) -> Tensor:
        return real_to(
            tensor, *["cpu" if type(each) is torch.device else each for each in arguments], **named
        )

    return [
        (Tensor, "device", torch.device("cuda", 0)),
        (Tensor, "is_cuda", True),
        (Tensor, "is_cpu", False),
        (Tensor, "get_device", int),
        (Tensor, "to", to),
        *[(torch, name, on_cpu(getattr(torch, name))) for name in FACTORIES],
        (torch.cuda, "_initialized", True),
        (torch.cuda, "_exchange_device", abs),
        (torch.cuda, "_maybe_exchange_device", abs),
        (torch.cuda, "get_device_capability", lambda device=None: divmod(capability, 10)),
        (torch.cuda, "get_device_name", lambda device=None: "null GPU"),
        (torch._C, "_cuda_getDevice", int),
        (torch._C, "_cuda_getCurrentRawStream", abs),
        (torch._C, "_cuda_isCurrentStreamCapturing", bool),
    ]


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="null_gpu")


@functools.cache
def _libcuda() -> ctypes.CDLL:
    torch.cuda.is_available()  # Torch looks for a driver once, and must not find this one.
    idle, path = Path(_folder().name, "idle.c"), Path(_folder().name, "libcuda.so.1")
    idle.write_text("".join(f"int {name}() {{ return 0; }}\n" for name in IDLE_FUNCTIONS))
    options = ["-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{nvidia.include_dirs[0]}"]
    subprocess.run(["gcc", *options, Path(__file__).with_suffix(".c"), idle, "-o", path], check=True)
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    if not hasattr(ctypes.CDLL("libcuda.so.1"), "on_launch"):
        raise RuntimeError("a real CUDA driver is loaded, and null_gpu is for machines without one")
    triton.knobs.nvidia.libcuda_path = _folder().name
    # As with CUDA's caching allocator, freed memory is used again with no system call.
    for option, value in (-4, 0), (-1, 2**31 - 1):  # M_MMAP_MAX, M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(option, value)
    return library


@functools.cache
def _driver() -> Any:
    return nvidia.CudaDriver()


@functools.cache
def _computing_ops() -> list[Any]:
    ops = [torch.ops.aten.copy_.default]
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::") and not packet.startswith(NO_LAUNCH):
            ops.append(getattr(getattr(torch.ops.aten, packet), overload or "default"))
    return [op for op in ops if not op.is_view and torch.Tag.inplace_view not in op.tags]


def _without_arithmetic(op: Any) -> Callable[..., Any]:
    """A kernel that returns what the op writes to, or else fresh tensors like its results."""
    launch, schema, empty = Launch(op.name()), op._schema, torch.empty_strided
    in_place = schema.is_mutable and schema.name.endswith("_")
    outs = [argument.name for argument in schema.arguments if argument.is_out]

    def kernel(*arguments: Any, **named: Any) -> Any:
        if _records:
            _records[-1].append(launch)
        if in_place:
            return arguments[0]
        if len(outs) == 1 and named[outs[0]].numel():
            return named[outs[0]]
        key = launch.name, _layouts(arguments), _layouts(named.values()) if named else ()
        if (layouts := _result_layouts.get(key)) is None:
            layouts = _result_layouts[key] = _on_meta(op, arguments, named)
        if outs:
            made = [named[name].resize_(layout[0]) for name, layout in zip(outs, layouts, strict=True)]
        else:
            made = [empty(shape, strides, dtype=dtype) for shape, strides, dtype in layouts]
        return made[0] if len(made) == 1 else tuple(made)

    return kernel


def _layouts(values: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(
        [
            (v.shape, v.dtype) if isinstance(v, Tensor) else _layouts(v) if type(v) is list else v
            for v in values
        ]
    )


def _on_meta(op: Any, arguments: Any, named: Any) -> list[tuple[Any, ...]]:
    """The shape, strides and type of each result. An op that needs values, as `item` does, raises."""
    base: Any = torch._C.TensorBase
    arguments, named = tree_map_only(Tensor, lambda tensor: base.to(tensor, "meta"), (arguments, named))
    with contextlib.ExitStack() as stack:  # Torch's shape rules need the undisguised names.
        for name in "device", "is_cuda", "is_cpu", "to":
            stack.enter_context(mock.patch.object(Tensor, name, getattr(base, name)))
        for name in FACTORIES:
            stack.enter_context(mock.patch.object(torch, name, getattr(torch._C._VariableFunctions, name)))
        made = op(*arguments, **named)
    return [
        (each.shape, each.stride(), each.dtype) for each in ([made] if isinstance(made, Tensor) else made)
    ]
