"""Tile shapes for each kernel. `python -m fastmmd check --tune` tries others on a card."""

from typing import NamedTuple


class Tiles(NamedTuple):
    rows: int
    columns: int
    features: int
    warps: int = 4


CARDS = {
    "distances": Tiles(16, 16, 16, 8),
    "distances float64": Tiles(16, 16, 4),
    "terms": Tiles(1, 128, 1),
    "finish": Tiles(8, 8, 64),
    "finish float64": Tiles(8, 8, 16),
    "step": Tiles(32, 64, 32, 8),
    "step float64": Tiles(16, 32, 16),
    "direct": Tiles(32, 64, 1, 8),
    "direct float64": Tiles(16, 16, 4),
    "redo": Tiles(16, 16, 4, 8),
    "factor": Tiles(64, 64, 1, 8),
    "substitute": Tiles(64, 4, 1, 1),
}

# The interpreter pays for each step and not for its size.
INTERPRETER = CARDS | {
    **dict.fromkeys(("distances", "distances float64", "finish", "finish float64"), Tiles(64, 64, 128)),
    **dict.fromkeys(("step", "step float64"), Tiles(256, 256, 128)),
    **dict.fromkeys(("direct", "direct float64"), Tiles(128, 128, 8)),
    "terms": Tiles(1, 4096, 1),
    "redo": Tiles(128, 128, 32),
    "substitute": Tiles(64, 64, 1),
}
