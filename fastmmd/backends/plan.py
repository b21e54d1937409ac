"""The only place that chooses a route. It is pure, so it can be asked about any card without having one."""

import functools
from typing import NamedTuple

from . import tolerances

ROUTES = (
    *("cpu-paired", "cpu-few-rows", "cpu-direct", "cpu-tiled", "cpu-solve"),
    *("triton-few-rows", "triton-direct", "triton-halves", "triton-tiled", "triton-solve"),
    *("torch-paired", "torch-tiled", "torch-solve"),
)
LAST_RESORTS = ("torch-tiled", "torch-solve")
MOST_SOLVE_ROWS = {"cpu": 128, "triton": 64}
MOST_FEW_PAIRS = 1 << 22  # over all problems; the Triton route holds several copies of each distance
LEAST_HALVES_FEATURES = 256  # Shorter products are bound by memory, and gain nothing.


class Tuning(NamedTuple):
    """The choices that `python -m fastmmd check --tune` measures."""

    few_rows: int  # the most rows of both sets together that take the few-rows route
    direct_features: int  # the most features that take direct differences in large problems
    side: int  # of a tile
    halves: bool = False  # float16 products
    tiles: tuple[
        tuple[str, tuple[int, ...]], ...
    ] = ()  # Triton kernels' shapes, where they differ from the table


class Device(NamedTuple):
    kind: str  # "cpu", "cuda", ...
    capability: int = 0  # 86 for sm_86
    loops: bool = False  # the C++ loops were built
    tuned: Tuning | None = None


class Work(NamedTuple):
    """As much of a task as its route depends on."""

    primitive: str  # "pair_sum", "matrix", "margins", "product" or "solve"
    problems: int
    n: int
    m: int
    features: int
    float64: bool = False
    radial: bool = True
    compiled: bool = True  # the fused code has its profile
    maybe_paired: bool = False  # CMMD with one W and a bounded kernel, where W may prove diagonal
    per_width: bool = False
    backend: str = "auto"
    precision: str = "float32"


def tuning(device: Device, triton: bool) -> Tuning:
    if device.tuned is not None:
        return device.tuned
    if triton:  # Only data-centre cards and Turing do three float16 products faster than one in float32.
        return Tuning(512, 8, 4096, halves=device.capability in (75, 80, 90, 100, 103))
    return Tuning(384, 4, 1024 if device.kind == "cpu" else 1536)


@functools.lru_cache(4096)
def plan(work: Work, device: Device, without: frozenset[str] = frozenset()) -> str | None:
    """The best route that is not in `without`. None if the backend that was named has no other."""
    candidates = []
    if work.backend == "triton" or (work.backend == "auto" and device.kind == "cuda"):
        candidates += _triton_routes(work, tuning(device, True))
    if work.backend != "triton" or (work.primitive == "solve" and not candidates):
        if device.kind == "cpu" and work.maybe_paired and not work.float64:
            candidates.append("cpu-paired" if device.loops and work.compiled else "torch-paired")
        if device.kind == "cpu" and device.loops:
            candidates += _cpu_routes(work, tuning(device, False))
        candidates.append("torch-solve" if work.primitive == "solve" else "torch-tiled")
    return next((route for route in candidates if route not in without), None)


def _cpu_routes(work: Work, tuned: Tuning) -> list[str]:
    if work.primitive == "solve":
        return ["cpu-solve"] * (work.n <= MOST_SOLVE_ROWS["cpu"])
    # Short rows gain less from a matrix product, so more of them count as few.
    rows = (work.n + work.m) * min(1.0, ((work.features + 64) / 640) ** 0.5)
    few = rows <= tuned.few_rows and work.primitive in ("pair_sum", "matrix") and not work.per_width
    direct = work.radial and work.features <= tuned.direct_features
    return (
        ["cpu-few-rows"] * (few and work.compiled)
        + ["cpu-direct"] * (direct and work.compiled)
        + ["cpu-tiled"]
    )


def _triton_routes(work: Work, tuned: Tuning) -> list[str]:
    if work.primitive == "solve":
        return ["triton-solve"] * (work.n <= MOST_SOLVE_ROWS["triton"])
    small = work.n + work.m <= tuned.few_rows
    few = (
        small and work.primitive == "pair_sum" and work.problems * max(work.n, work.m) ** 2 <= MOST_FEW_PAIRS
    )
    # For a small matrix, one launch beats the dozens that anchors and products take.
    longest = 256 if small and work.primitive != "pair_sum" else tuned.direct_features
    halves = tuned.halves and not work.float64 and work.precision == "float32"
    suits = {
        "triton-few-rows": few and work.compiled and not work.per_width,
        "triton-direct": work.radial and work.compiled and work.features <= longest,
        "triton-halves": halves and LEAST_HALVES_FEATURES <= work.features <= tolerances.MOST_HALVES_FEATURES,
        "triton-tiled": True,
    }
    return [route for route, fits in suits.items() if fits]
