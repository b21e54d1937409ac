"""The one place where kernels are configured and launched."""

from typing import Any

import triton
from triton.errors import TritonError

from ..plan import Device, tuning
from ..tasks import BuildError
from .table import CARDS, INTERPRETER, Tiles

INTERPRETED = bool(triton.knobs.runtime.interpret)
# Triton 3.10 stops fusing multiplies with adds unless it is asked to, and left to itself the assembler
# spills a few registers to stay under a round number.
OPTIONS = {"num_stages": 1, "enable_fp_fusion": True, "maxnreg": 255}

_built: set[tuple[Any, ...]] = set()


class Launcher:
    """Launches kernels with one device's tile shapes."""

    def __init__(self, device: Device) -> None:
        tuned = {entry: Tiles(*shape) for entry, shape in tuning(device, True).tiles}
        self.table = (INTERPRETER if INTERPRETED and device.kind != "cuda" else CARDS) | tuned

    def tiles(self, entry: str) -> Tiles:
        return self.table[entry]

    def __call__(self, kernel: Any, entry: str, programs: int, *arguments: Any, **constants: Any) -> None:
        """Grids are flat, because CUDA limits the other two axes to 65,535."""
        tiles = self.table[entry]
        constants.update(ROWS=tiles.rows, COLUMNS=tiles.columns, FEATURES=tiles.features)
        run(kernel, entry, programs, arguments, constants | {"num_warps": tiles.warps, **OPTIONS})


def run(kernel: Any, entry: str, programs: int, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    if INTERPRETED:
        kernel[(programs,)](*arguments, **options)
        return
    if (key := (entry, *options.values())) not in _built:
        try:
            kernel.warmup(*arguments, grid=(programs,), **options)
        except (
            Exception
        ) as error:  # The compiler, the assembler and the driver's C build share no error type.
            raise BuildError(f"{type(error).__name__}: {error}") from error
        _built.add(key)
    try:
        kernel[(programs,)](*arguments, **options)
    except TritonError as error:  # such as too little shared memory, which shows only on loading
        raise BuildError(f"{type(error).__name__}: {error}") from error


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)
