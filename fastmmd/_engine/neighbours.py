"""Nearest rows, and the rows inside balls. Float32 tiles find the candidates, and float64 decides."""

import math

import torch
from torch import Tensor

from . import tiles
from .task import DISTANCE, Options, Task

SPARE_CANDIDATES, GROUP = 4, 16
DOUBT = 3e-5  # The relative error of a tile's squared distance is far under this.
GATHERED_ELEMENTS = 1 << 17


def squared_distances(a: Tensor, b: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Of the listed pairs, in float64."""
    step = math.ceil(GATHERED_ELEMENTS / a.shape[1])
    # Small results between large temporaries would fragment the heap.
    squares = a.new_empty(len(rows), dtype=torch.float64)
    for i, j, part in zip(rows.split(step), columns.split(step), squares.split(step), strict=True):
        part.copy_(a[i].double().sub_(b[j]).square_().sum(1))
    return squares


def _within_float32(*sets: Tensor) -> list[Tensor]:
    """As a batch of one; in float64 if their squares would leave the range of float32."""
    largest = max(float(extreme.abs()) for rows in sets for extreme in rows.aminmax())
    return [(rows if 1e-9 < largest < 1e15 or not largest else rows.double())[None] for rows in sets]


def _smallest(t: Tensor, count: int, axis: int) -> tuple[Tensor, Tensor]:
    """`topk` along an axis, as (others, count). The smallest lie in the groups whose minima are smallest."""
    length = t.shape[axis]
    if length % GROUP or length < 2 * GROUP * count:
        return (t if axis else t.T).topk(min(count, length), 1, largest=False, sorted=False)
    minima = t.unflatten(axis, (GROUP, -1)).amin(axis)
    groups = (minima if axis else minima.T).topk(count, 1, largest=False, sorted=False).indices
    places = (groups[:, :, None] + torch.arange(0, length, length // GROUP, device=t.device)).flatten(1)
    values, chosen = (t if axis else t.T).gather(1, places).topk(count, 1, largest=False, sorted=False)
    return values, places.gather(1, chosen)


def _candidates(
    left: Tensor, right: Tensor, own: bool, count: int, options: Options
) -> tuple[Tensor, Tensor]:
    """Each row's `count` least squared distances, as the type of `left` has them, and their places."""
    task = Task(DISTANCE, options, blocks="own" if own else "cross")
    best = left.new_full((left.shape[1], count), math.inf)
    indices = torch.zeros(best.shape, dtype=torch.int64, device=left.device)

    def offer(rows: slice, first: int, values: Tensor, places: Tensor) -> None:
        best[rows], chosen = torch.cat([best[rows], values], 1).topk(count, 1, largest=False, sorted=False)
        indices[rows] = torch.cat([indices[rows], places + first], 1).gather(1, chosen)

    for rows, columns, tile_task in tiles.each_tile(task, left, right, upper=own):
        t = tiles.arguments(tile_task, left[:, rows], right[:, columns].to(left.dtype))[0]
        if tile_task.blocks == "own":
            t.fill_diagonal_(math.inf)
        offer(rows, columns.start, *_smallest(t, count, 1))
        if own and rows != columns:
            offer(columns, rows.start, *_smallest(t, count, 0))
    return best, indices


def nearest_rows(a: Tensor, b: Tensor | None, k: int, options: Options) -> tuple[Tensor, Tensor]:
    """Float64 (n, k) squared distances and their indices, nearest first; without `b`, within `a`."""
    own, others = b is None, a if b is None else b

    def ranked(queries: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        indices = indices.sort(1).values  # so that ties go to the earlier row
        exact = squared_distances(a, others, queries.repeat_interleave(indices.shape[1]), indices.flatten())
        exact = exact.view(indices.shape).masked_fill_((indices == queries[:, None]) & own, math.inf)
        exact, order = exact.sort(dim=1, stable=True)
        return exact[:, :k], indices.gather(1, order[:, :k])

    count, (left, right) = min(k + SPARE_CANDIDATES, len(others) - own), _within_float32(a, others)
    rounded, candidates = _candidates(left, right, own, count, options)
    squares, indices = ranked(torch.arange(len(a), device=a.device), candidates)
    # From a far row, float32 sees all others at one distance, so a row that it passed over may be nearer.
    unsure = (rounded.amax(1) * (1 - DOUBT) < squares[:, -1]).nonzero()[:, 0]
    if len(unsure) and left.dtype == torch.float32 and count < len(others) - own:
        _, candidates = _candidates(left[:, unsure].double(), right, False, count + own, options)
        squares[unsure], indices[unsure] = ranked(unsure, candidates)
    return squares, indices


def ball_counts(
    a: Tensor, b: Tensor, a_radii: Tensor, b_radii: Tensor, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    """For balls of these squared radii around the rows: how many of b's rows each of a's balls holds, how
    many of a's balls hold each row of b, and how many of b's balls hold each row of a. A ball's edge is
    outside it."""
    task, (left, right) = Task(DISTANCE, options), _within_float32(a, b)
    held, b_inside, a_inside = (
        torch.zeros(len(rows), dtype=torch.int64, device=a.device) for rows in (a, b, a)
    )
    for rows, columns, tile_task in tiles.each_tile(task, left, right):
        t = tiles.arguments(tile_task, left[:, rows], right[:, columns])[0]
        for around_a, radii in ((True, a_radii[rows, None]), (False, b_radii[None, columns])):
            i, j = (t < (radii * (1 + DOUBT)).to(t.dtype)).nonzero().unbind(1)
            limits = radii.flatten()[i if around_a else j]
            inside, (i, j) = t[i, j] < limits * (1 - DOUBT), (i + rows.start, j + columns.start)
            doubtful = (~inside).nonzero()[:, 0]
            inside[doubtful] = squared_distances(a, b, i[doubtful], j[doubtful]) < limits[doubtful]
            (held if around_a else a_inside).index_add_(0, i, inside.long())
            if around_a:
                b_inside.index_add_(0, j, inside.long())
    return held, b_inside, a_inside
