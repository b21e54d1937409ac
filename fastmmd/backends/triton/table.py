"""Tile shapes for each kernel and architecture. `make gpu-check` prints the best ones for a card."""

from typing import NamedTuple


class Tiles(NamedTuple):
    rows: int
    columns: int
    features: int
    warps: int = 4
    stages: int = 1


# Keys are (kernel, variant). "dot" takes distances from a matrix product and "direct" from float32
# differences; "float64" is direct too. Kernels that mirror a tile need as many rows as columns.
COMMON = {
    ("partial_distances", "direct"): Tiles(16, 16, 16),
    ("partial_distances", "float64"): Tiles(16, 16, 4),
    ("pair_terms", "direct"): Tiles(1, 128, 1),
    ("pair_terms", "float64"): Tiles(1, 128, 1),
    ("pooled_gradient", "direct"): Tiles(8, 8, 64),
    ("pooled_gradient", "float64"): Tiles(8, 8, 16),
    ("tile_sums", "dot"): Tiles(64, 64, 32, 8, 3),
    ("tile_sums", "direct"): Tiles(64, 64, 1, 8),
    ("tile_sums", "float64"): Tiles(16, 16, 4),
    ("find_repeats", "direct"): Tiles(32, 32, 2, 8),
    ("strip_sums", "float64"): Tiles(16, 16, 4, 8),
    ("panel_gradient", "dot"): Tiles(64, 16, 64, 8, 3),
    ("direct_gradient", "direct"): Tiles(16, 16, 4),
    ("direct_gradient", "float64"): Tiles(16, 16, 4),
    ("gram", "dot"): Tiles(64, 64, 32, 8, 2),
    ("gram", "direct"): Tiles(64, 64, 1, 8),
    ("gram", "float64"): Tiles(16, 16, 4),
    ("kernel_matmul", "dot"): Tiles(32, 32, 32),
    ("kernel_matmul", "direct"): Tiles(32, 32, 1),
    ("kernel_matmul", "float64"): Tiles(16, 16, 4),
    ("ridge_solve", "float64"): Tiles(64, 64, 1, 8),
}

# Triton emits no tensor-core instruction for Turing, where a product's operands all sit in registers.
TURING = {
    ("tile_sums", "dot"): Tiles(32, 32, 16),
    ("panel_gradient", "dot"): Tiles(32, 16, 32),
    ("gram", "dot"): Tiles(32, 32, 16, 8),
    ("kernel_matmul", "dot"): Tiles(16, 16, 16),
    ("kernel_matmul", "direct"): Tiles(32, 16, 1),
}

# With the common tiles, some supported Triton makes these kernels spill.
HOPPER = {
    ("partial_distances", "direct"): Tiles(16, 16, 32, 8),
    ("tile_sums", "float64"): Tiles(16, 16, 8, 8),
}
BLACKWELL = {("tile_sums", "dot"): Tiles(64, 64, 16, 8, 2)}

# The interpreter pays for each step and not for its size.
INTERPRETER = {
    ("partial_distances", "direct"): Tiles(32, 32, 128),
    ("partial_distances", "float64"): Tiles(32, 32, 64),
    ("pair_terms", "direct"): Tiles(1, 2048, 1),
    ("pair_terms", "float64"): Tiles(1, 2048, 1),
    ("pooled_gradient", "direct"): Tiles(32, 32, 256),
    ("pooled_gradient", "float64"): Tiles(32, 32, 64),
    ("tile_sums", "dot"): Tiles(128, 128, 256),
    ("tile_sums", "direct"): Tiles(128, 128, 4),
    ("tile_sums", "float64"): Tiles(64, 64, 32),
    ("find_repeats", "direct"): Tiles(32, 32, 32),
    ("strip_sums", "float64"): Tiles(128, 128, 32),
    ("panel_gradient", "dot"): Tiles(128, 128, 128),
    ("direct_gradient", "direct"): Tiles(128, 128, 4),
    ("direct_gradient", "float64"): Tiles(64, 128, 32),
    ("gram", "dot"): Tiles(128, 128, 256),
    ("gram", "direct"): Tiles(128, 128, 4),
    ("gram", "float64"): Tiles(64, 64, 32),
    ("kernel_matmul", "dot"): Tiles(128, 128, 256),
    ("kernel_matmul", "direct"): Tiles(128, 128, 4),
    ("kernel_matmul", "float64"): Tiles(64, 64, 32),
    ("ridge_solve", "float64"): Tiles(64, 64, 32),
}

# By compute capability; 0 is the interpreter. A card takes the newest table that is not newer than it.
TABLES = {
    0: COMMON | INTERPRETER,
    1: COMMON | TURING,
    80: dict(COMMON),
    90: COMMON | HOPPER,
    120: COMMON | BLACKWELL,
}


def table_for(capability: int) -> dict[tuple[str, str], Tiles]:
    return TABLES[max(first for first in TABLES if first <= capability)]
