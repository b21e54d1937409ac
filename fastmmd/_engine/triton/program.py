"""A plan on a GPU: a list of launches over one workspace, compiled once and then replayed.

While a plan is made, kernels are given `Buffer`s in place of pointers. A call works out their addresses, and
hands them to the compiled kernels' own launchers, which check nothing. That is safe because a kernel is
compiled for no more than its plan knows: every integer is compiled as a variable, and a pointer as aligned
only if its `Buffer` says so.
"""

import contextlib
import dataclasses
import math
import struct
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import triton

from .. import recorder
from ..operands import Operand, Request
from ..task import BuildError
from .kernels.layout import INTERPRETED, Numbers
from .tile_shapes import Tiles, tile_table

WORKSPACE_BYTES = 256_000_000
WORKSPACE = -1  # its place, after all operands


@dataclasses.dataclass(frozen=True)
class Buffer:
    place: int
    offset: int  # in bytes
    size: int  # in elements
    dtype: torch.dtype
    aligned: bool

    def data_ptr(self) -> int:
        """What Triton reads the alignment from."""
        return 0 if self.aligned else self.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class HostNumbers:
    """A tuple of floats that comes with each call."""

    place: int
    count: int


class Float64(int):
    """A number's bits."""

    def __new__(cls, number: float) -> "Float64":
        return super().__new__(cls, *struct.unpack("q", struct.pack("d", number + 0.0)))


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int]  # CUDA limits the second axis to 65,535
    tiles: Tiles
    arguments: dict[str, Any]

    @property
    def name(self) -> str:
        return self.kernel.__name__.removesuffix("_kernel")


class Builder:
    """Collects the launches for `batch` problems from `first` on."""

    def __init__(self, request: Request, whole_batch: int, first: int, batch: int) -> None:
        self.request, self.whole_batch, self.first, self.batch = request, whole_batch, first, batch
        self.tiles = tile_table(request.device)
        self.launches: list[Launch] = []
        self.used_bytes = self.workspace_bytes = 0

    def buffer(self, operand: Operand | None, aligned: bool = False, draws_first: bool = False) -> Any:
        if operand is None:
            return None
        reach = 1 + sum(
            (count - 1) * step for count, step in zip(operand.shape, operand.steps(), strict=True)
        )
        skipped = math.prod(operand.shape[int(draws_first) :]) // self.whole_batch * self.first
        return Buffer(
            operand.place, skipped * operand.dtype.itemsize, reach - skipped, operand.dtype, aligned
        )

    def numbers(self, operand: Operand) -> Numbers:
        if operand.on_host:
            return Numbers(HostNumbers(operand.place, operand.shape[1]), None)
        return Numbers(None, self.buffer(operand))

    def allocate(self, *shape: int, dtype: torch.dtype = torch.float32) -> Buffer:
        """Room in the workspace for this shape, for each problem."""
        buffer = Buffer(WORKSPACE, self.used_bytes, self.batch * math.prod(shape), dtype, True)
        self.used_bytes += ceil_div(buffer.size * dtype.itemsize, 256) * 256
        self.workspace_bytes = max(self.workspace_bytes, self.used_bytes)
        return buffer

    @contextlib.contextmanager
    def temporary(self) -> Iterator[None]:
        """What is allocated in here may be overwritten by later launches."""
        before = self.used_bytes
        yield
        self.used_bytes = before

    def launch(self, kernel: Any, tiles: Tiles, programs: int, outputs: int = 1, /, **arguments: Any) -> None:
        """With `programs` for each problem and output. The kernel is also given those, and the sizes of its
        `tiles`, if it names them."""
        sizes = {
            "ROWS": tiles.rows,
            "COLUMNS": tiles.columns,
            "FEATURES": tiles.features,
            "STEP": tiles.features,
        }
        offered = sizes | {"programs": programs} | arguments
        in_order = {name: offered[name] for name in kernel.arg_names}
        self.launches.append(Launch(kernel, (self.batch * programs, outputs), tiles, in_order))


def build(request: Request, batch: int, add_launches: Callable[[Builder], None]) -> "Program":
    """A batch that would need too much workspace goes in rounds."""
    step = batch
    while True:
        rounds = [Builder(request, batch, 0, step)]
        add_launches(rounds[0])
        if step == 1 or rounds[0].workspace_bytes <= WORKSPACE_BYTES:
            break
        step = ceil_div(batch, ceil_div(batch, max(1, step * WORKSPACE_BYTES // rounds[0].workspace_bytes)))
    for first in range(step, batch, step):
        rounds.append(Builder(request, batch, first, min(step, batch - first)))
        add_launches(rounds[-1])
    launches = [launch for each in rounds for launch in each.launches]
    return Program(launches, max(each.workspace_bytes for each in rounds), request.device)


class Program:
    def __init__(self, launches: list[Launch], workspace_bytes: int, device: torch.device) -> None:
        self.launches, self.workspace_floats, self.device = launches, workspace_bytes // 4, device
        if not INTERPRETED:
            with torch.cuda.device(device):
                self.compiled = [_compiled(launch) for launch in launches]
            self._pack()

    def __call__(self, operands: list[Any], addresses: list[Any]) -> None:
        floats = self.workspace_floats
        operands.append(operands[0].new_empty(floats, dtype=torch.float32) if floats else None)
        addresses.append(floats and operands[-1].data_ptr())
        if INTERPRETED:
            for launch in self.launches:
                interpret(
                    launch, {name: _as_tensors(value, operands) for name, value in launch.arguments.items()}
                )
        elif torch.cuda.current_device() == self.device.index:
            self.replay(operands, addresses)
        else:
            with torch.cuda.device(self.device):
                self.replay(operands, addresses)
        if recorder.listeners:
            for launch in self.launches:
                recorder.record(f"triton:{launch.name}")

    def replay(self, operands: list[Any], addresses: list[Any]) -> None:
        values = self.values.copy()
        values[0] = self.driver.get_current_stream(self.device.index)
        for place, slots in self.pointers:
            start = addresses[place]
            for slot, offset in slots:
                values[slot] = start + offset
        for slot, place, pack, unpack in self.numbers:
            values[slot] = unpack(pack(*operands[place]))
        for slot, gather in self.tuples:
            values[slot] = gather(values)
        for run, gather in self.runs:
            run(*gather(values))

    def _pack(self) -> None:
        """Gives every argument a slot in `values`. `replay` fills in those that change with the call."""
        self.values: list[Any] = [None]  # The first is the stream.
        self.numbers: list[Any] = []
        self.tuples: list[Any] = []
        pointers: dict[int, list[tuple[int, int]]] = {}
        changing: dict[Any, int] = {}

        def slot_of(value: Any) -> int:
            key = value if isinstance(value, Buffer | HostNumbers) else id(value)
            if key in changing:
                return changing[key]
            items = [slot_of(item) for item in value] if isinstance(value, tuple) and _changes(value) else []
            slot = len(self.values)
            self.values.append(value)
            if isinstance(value, Buffer):
                pointers.setdefault(value.place, []).append((slot, value.offset))
            elif isinstance(value, HostNumbers):
                doubles, bits = (struct.Struct(f"{value.count}{kind}") for kind in "dq")
                self.numbers.append((slot, value.place, doubles.pack, bits.unpack))
            elif items:
                self.tuples.append((slot, itemgetter(*items)))
            else:
                return slot
            changing[key] = slot
            return slot

        self.runs = []
        for launch, compiled in zip(self.launches, self.compiled, strict=True):
            # The three Nones are the launch's metadata and the profiler's hooks.
            handles = compiled.function, compiled.packed_metadata, None, None, None
            slots = [
                *map(slot_of, (*launch.grid, 1)),
                0,
                *map(slot_of, (*handles, *launch.arguments.values())),
            ]
            self.runs.append((compiled.run, itemgetter(*slots)))
        self.pointers = list(pointers.items())
        self.driver = triton.runtime.driver.active


def _changes(value: Any) -> bool:
    return any(map(_changes, value)) if isinstance(value, tuple) else isinstance(value, Buffer | HostNumbers)


def _each(convert: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, tuple):
        return convert(value)
    items = [_each(convert, item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


def _stand_in(value: Any) -> Any:
    """An argument of the same type, from which Triton learns nothing: it would compile anew for an integer
    that is 1 or a multiple of 16."""
    if isinstance(value, HostNumbers):
        return (2**40 + 1,) * value.count
    if isinstance(value, int):
        return 2**40 + 1 if isinstance(value, Float64) or value >= 2**31 else 3
    return value


def _compiled(launch: Launch) -> Any:
    arguments = [
        value if name.isupper() else _each(_stand_in, value) for name, value in launch.arguments.items()
    ]
    # Left to itself, the assembler spills a few registers to stay under a round number.
    most_registers = min(255, 65_536 // (32 * launch.tiles.warps))
    options = {"num_warps": launch.tiles.warps, "num_stages": launch.tiles.stages, "maxnreg": most_registers}
    try:
        compiled = launch.kernel.warmup(*arguments, grid=launch.grid, **options, enable_fp_fusion=True)
        compiled.run  # noqa: B018  This loads it, which is when too little shared memory shows.
    except Exception as error:  # The compiler, the assembler and the driver's C build share no error type.
        raise BuildError(f"{type(error).__name__}: {error}") from error
    return compiled


def _as_tensors(argument: Any, operands: list[Any]) -> Any:
    def convert(value: Any) -> Any:
        if isinstance(value, HostNumbers):
            return tuple(int(Float64(number)) for number in operands[value.place])
        if not isinstance(value, Buffer):
            return int(value) if isinstance(value, Float64) else value
        whole = operands[value.place]
        start = (whole.storage_offset() * whole.element_size() + value.offset) // value.dtype.itemsize
        return whole.new_empty(0, dtype=value.dtype).set_(whole.untyped_storage(), start, (value.size,))

    return _each(convert, argument)


def interpret(launch: Launch, arguments: dict[str, Any]) -> None:
    launch.kernel[launch.grid](*arguments.values())


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)
