"""The shape of each kernel's tiles, and the tuning that may replace some."""

import functools
from typing import NamedTuple

import torch

from ..._machine import saved_tuning
from .kernels.layout import INTERPRETED


class Tiles(NamedTuple):
    rows: int
    columns: int
    features: int
    warps: int = 4
    stages: int = 1


TILES = {
    # Direct differences, into a matrix. A tile of them is square.
    "short differences": Tiles(32, 32, 1),
    "long differences": Tiles(16, 16, 16),
    "tiny differences": Tiles(8, 8, 16, 1),
    "conditions": Tiles(8, 8, 16),
    # Products.
    "anchors": Tiles(0, 0, 128, 8),
    "rows": Tiles(16, 0, 128),  # `pack` and `gather`
    "long rows": Tiles(2, 0, 1024),
    "products": Tiles(64, 64, 64, 4, 2),
    "small products": Tiles(32, 32, 64, 4, 2),
    "multiply": Tiles(64, 64, 32, 4, 2),
    "gram product": Tiles(64, 64, 32, 8, 2),  # Its columns are the vectors.
    # Float32 sweeps.
    "sweep few rows": Tiles(8, 64, 128),
    "sweep tiny": Tiles(4, 8, 128, 1),
    "sweep short": Tiles(64, 4, 8, 1),
    "sweep 32": Tiles(64, 16, 32, 4, 2),
    "sweep 64": Tiles(64, 16, 64, 4, 2),
    "sweep 128": Tiles(128, 16, 128, 8),
    "sweep stored": Tiles(128, 16, 128, 8, 2),
    "sweep without tensor cores": Tiles(64, 16, 64, 8),
    # Float64 sweeps. Their features are those of one step of the distances.
    "float64 short": Tiles(32, 16, 1),
    "float64 long": Tiles(16, 16, 16),
    "float64 few rows": Tiles(2, 32, 32),
    "centre": Tiles(8, 128, 1),
    "moments": Tiles(16, 0, 32),
    "variance": Tiles(0, 0, 512),
    "median": Tiles(4, 512, 0),
    "labels": Tiles(32, 0, 0),
    "shares": Tiles(0, 512, 0),
    "scale": Tiles(0, 1024, 0),
}
# The interpreter pays for each step, and little for its size while that fits in the cache.
INTERPRETER_TILES = TILES | {
    **dict.fromkeys(("long differences", "conditions"), Tiles(64, 64, 32)),
    **dict.fromkeys(("float64 long", "float64 few rows"), Tiles(128, 32, 32)),
    **dict.fromkeys(("short differences", "float64 short"), Tiles(128, 128, 2)),
    **dict.fromkeys(("products", "small products", "multiply", "moments", "centre"), Tiles(128, 128, 128)),
    **{f"sweep {features}": Tiles(128, 128, features) for features in (32, 64, 128)},
    **dict.fromkeys(
        ("sweep short", "sweep stored", "sweep without tensor cores", "rows"), Tiles(128, 128, 128)
    ),
    "gram product": Tiles(128, 64, 128),
    "sweep few rows": Tiles(128, 64, 512),
    "sweep tiny": Tiles(8, 8, 512),
    "long rows": Tiles(128, 0, 256),
    "median": Tiles(4096, 512, 0),
    "labels": Tiles(256, 0, 0),
    "scale": Tiles(0, 4096, 0),
}


def fitted(tiles: Tiles, rows: int, features: int) -> Tiles:
    """The interpreter's tiles shrink to a small problem. A compiled one would have to be compiled anew."""
    if not INTERPRETED:
        return tiles
    height, width = (max(8, power_of_two(count)) for count in (rows, features))
    return Tiles(min(tiles.rows, height), min(tiles.columns, height), min(tiles.features, width))


def power_of_two(count: int) -> int:
    """The least that holds `count`."""
    return 1 << (count - 1).bit_length()


@functools.cache
def tile_table(device: torch.device) -> dict[str, Tiles]:
    """With the tuned shapes, if all of them are sound."""
    if INTERPRETED:
        return dict(INTERPRETER_TILES)
    try:
        tuned = {name: Tiles(*shape) for name, shape in saved_tuning(device).items()}
        sound = all(
            shape.features == TILES[name].features
            and shape.rows in (32, 64, 128)
            and shape.columns in ((16, 32, 64) if shape.features > 16 else (4, 8, 16))
            and shape.warps in (1, 2, 4, 8)
            and shape.stages in (1, 2, 3)
            for name, shape in tuned.items()
        )
    except (LookupError, TypeError, AttributeError):
        sound = False
    return TILES | (tuned if sound else {})
