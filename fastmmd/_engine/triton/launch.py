"""The one place where kernels are configured and launched."""

import functools
import json
import struct
from pathlib import Path
from typing import Any, NamedTuple

import torch
from triton.compiler.errors import CompilationError
from triton.errors import TritonError

from ... import _machine
from ..recorder import record
from ..task import BuildError, Profile
from .layout import INTERPRETED, Formula, constant

# Triton 3.10 stops fusing multiplies with adds unless it is asked to, and left to itself the assembler
# spills a few registers to stay under a round number.
OPTIONS = {"num_stages": 1, "enable_fp_fusion": True, "maxnreg": 255}


class Tiles(NamedTuple):
    rows: int
    columns: int
    features: int
    warps: int = 4


TILES = {
    "anchors": Tiles(0, 0, 128, 8),
    "rows": Tiles(16, 0, 128),  # `pack` and `finish`, for rows that fit the fused sweep
    "long rows": Tiles(2, 0, 1024),
    "sweep direct": Tiles(32, 32, 4),
    "sweep 16": Tiles(64, 16, 16),
    "sweep 32": Tiles(64, 16, 32),
    "sweep 64": Tiles(64, 16, 64),
    "sweep 128": Tiles(128, 16, 128, 8),
    "sweep products": Tiles(16, 64, 64, 8),
    "sweep float64": Tiles(32, 32, 16, 8),
    "total": Tiles(64, 0, 0),
    "matrix": Tiles(32, 32, 16),
    "centre": Tiles(8, 128, 0),
    "multiply": Tiles(64, 64, 16),
    "moments": Tiles(16, 0, 32),
    "variance": Tiles(0, 0, 512),
    "median": Tiles(128, 512, 0),
}
# The interpreter pays for each step and not for its size.
INTERPRETER_TILES = TILES | {
    **{name: Tiles(128, 128, tiles.features) for name, tiles in TILES.items() if name.startswith("sweep")},
    **dict.fromkeys(("sweep float64", "matrix", "centre", "multiply", "moments"), Tiles(64, 64, 64)),
    **{"rows": Tiles(128, 0, 128), "long rows": Tiles(64, 0, 256), "median": Tiles(1, 512, 0)},
}

_built: set[tuple[Any, ...]] = set()


def check_device(rows: torch.Tensor) -> None:
    if rows.is_cpu and not INTERPRETED:
        raise ValueError(
            "backend='triton' needs CUDA tensors, or TRITON_INTERPRET=1 before Triton is imported"
        )


def tuning_file(device: torch.device) -> Path:
    """Its name holds the device and the versions, so that a tuning is never used for others."""
    words = [_machine.device_name(device), *_machine.versions().values()]
    return _machine.cache_folder() / f"tiles {' '.join(words)}.json".replace(" ", "-").replace("/", "-")


@functools.cache
def tile_table(device: torch.device) -> dict[str, Tiles]:
    """With the winners of `python -m fastmmd check --tune`. A missing or damaged file means the defaults."""
    if INTERPRETED:
        return dict(INTERPRETER_TILES)
    try:
        tuned = {name: Tiles(*shape) for name, shape in json.loads(tuning_file(device).read_bytes()).items()}
        sound = all(
            shape.features == TILES[name].features
            and {shape.rows, shape.columns} <= {16, 32, 64, 128}
            and shape.warps in (4, 8)
            for name, shape in tuned.items()
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        sound = False
    return TILES | (tuned if sound else {})


def encoded(*numbers: float) -> tuple[int, ...]:
    """Float64 arguments as odd 64-bit integers. Triton would round a float, and compile anew for an integer
    that is small or a multiple of 16."""
    return tuple([struct.unpack("q", struct.pack("d", number or 1e-300))[0] | 1 for number in numbers])


@functools.lru_cache(64)
def formula_of(profile: Profile) -> Formula:
    exponent = int(profile.exponent) if profile.exponent.is_integer() else profile.exponent
    traits = profile.traits
    fields = (
        profile.formula,
        exponent,
        profile.offset,
        profile.order,
        profile.squared,
        traits.radial,
        traits.bounded,
    )
    return Formula(*map(constant, fields))


def launch(kernel: Any, grid: tuple[int, ...], warps: int, *arguments: Any, **named: Any) -> None:
    """The long axis of a grid comes first, because CUDA limits the other two to 65,535."""
    record(f"triton:{kernel.__name__.removesuffix('_kernel')}")
    run(kernel, grid, arguments, {**named, "num_warps": warps, **OPTIONS})


def run(kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    if not INTERPRETED and kernel not in _built:
        try:
            kernel.warmup(*arguments, grid=grid, **options)
        except (
            Exception
        ) as error:  # The compiler, the assembler and the driver's C build share no error type.
            raise BuildError(f"{type(error).__name__}: {error}") from error
        _built.add(kernel)
    try:
        kernel[grid](*arguments, **options)
    except (
        TritonError,
        CompilationError,
    ) as error:  # such as too little shared memory, which shows on loading
        if INTERPRETED:
            raise
        raise BuildError(f"{type(error).__name__}: {error}") from error


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)
