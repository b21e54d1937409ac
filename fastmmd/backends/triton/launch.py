"""The one place where kernels are configured and launched."""

import functools
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from .table import Tiles, table_for

INTERPRETED = bool(triton.knobs.runtime.interpret)
DIRECT_FEATURES = 8  # up to here, differences cost less than a product and its repairs


class Config(NamedTuple):
    kernel: str
    variant: str
    tiles: Tiles


@functools.cache
def capability(device: torch.device) -> int:
    if INTERPRETED:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def configure(kernel: str, variant: str, device: torch.device) -> Config:
    return Config(kernel, variant, table_for(capability(device))[kernel, variant])


def variant_for(samples: Tensor) -> str:
    if samples.dtype == torch.float64:
        return "float64"
    return "direct" if samples.shape[2] <= DIRECT_FEATURES else "dot"


def dot_precision(precision: str, device: torch.device) -> str:
    """`tl.dot` defaults to tf32. Three tf32 products match float32, on tensor cores from sm_80."""
    if capability(device) < 80:
        return "ieee"
    return "tf32" if precision == "tf32" else "tf32x3"


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def launch(kernel: Any, config: Config, programs: int, *arguments: Any, **constants: Any) -> None:
    """Grids are flat, because CUDA limits the other two axes to 65,535."""
    tiles = config.tiles
    constants.update(ROWS=tiles.rows, COLUMNS=tiles.columns, FEATURES=tiles.features)
    run(kernel, config, programs, arguments, constants)


def run(
    kernel: Any, config: Config, programs: int, arguments: tuple[Any, ...], constants: dict[str, Any]
) -> None:
    kernel[(programs,)](*arguments, **constants, **compiler_options(config.tiles))


def compiler_options(tiles: Tiles) -> dict[str, Any]:
    # Triton 3.10 stops fusing multiplies with adds unless it is asked to.
    return {"num_warps": tiles.warps, "num_stages": tiles.stages, "enable_fp_fusion": True}
