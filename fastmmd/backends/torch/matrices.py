"""The gram matrix and the kernel–matrix product, tile by tile."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..interface import spans, tile_pairs
from . import native
from .distances import Float32Rows, Tile, exact_distances, suits_float32
from .mixture import kernel_values, mixture_values
from .pair_sum_float64 import exponentials, problem_spans, tile_side
from .products import add_product

FLOAT32_TILE_SIDE = 768

Place = tuple[slice | int, slice, slice]


def _places(a: Tensor, b: Tensor | None, side: int) -> Iterator[tuple[slice, slice]]:
    rows = spans(0, a.shape[1], side, 16)
    return tile_pairs(rows, rows if b is None else spans(0, b.shape[1], side, 16), b is None)


def _tiles(a: Tensor, b: Tensor | None, gammas: Tensor | None) -> Iterator[tuple[Place, Tile | Tensor]]:
    """Distances as float32 `Tile`s or float64 tensors; without `b`, only on and above the diagonal."""
    other = a if b is None else b
    offset = 0 if b is None else a.shape[1]
    exact = problem_spans(a, other)
    if gammas is not None and suits_float32(a, other, gammas):
        exact = []
        for problem in range(len(a)):
            source = Float32Rows(a[problem]) if b is None else Float32Rows(a[problem], b[problem])
            if not source.finite:
                exact.append(slice(problem, problem + 1))
                continue
            for rows, columns in _places(a, b, FLOAT32_TILE_SIDE):
                stacked = slice(columns.start + offset, columns.stop + offset)
                yield (problem, rows, columns), source.tile(rows, stacked)
    for problems in exact:
        for rows, columns in _places(a, b, tile_side(a.device)):
            yield (problems, rows, columns), exact_distances(a[problems, rows], other[problems, columns])


def gram(a: Tensor, b: Tensor | None, gammas: Tensor | None, precision: str) -> Tensor:
    other = a if b is None else b
    if gammas is not None and native.suits(a, other):
        return native.gram(a, b, gammas, suits_float32(a, other, gammas))
    result = a.new_empty(*a.shape[:2], other.shape[1])
    for (problems, rows, columns), tile in _tiles(a, b, gammas):
        on_diagonal = b is None and rows == columns
        if isinstance(tile, Tile):
            assert gammas is not None
            total = mixture_values(tile, gammas[problems].tolist())
            if on_diagonal:
                total.fill_diagonal_(gammas.shape[1])
        else:
            total = tile if gammas is None else exponentials(tile, gammas[problems]).sum(1)
        result[problems, rows, columns] = torch.lerp(total, total.mT, 0.5) if on_diagonal else total
        if b is None and not on_diagonal:
            result[problems, columns, rows] = total.mT
    return result


def kernel_matmul(a: Tensor, b: Tensor, vectors: Tensor, gammas: Tensor, precision: str) -> Tensor:
    result = a.new_zeros(*gammas.shape, a.shape[1], vectors.shape[2])
    for (problems, rows, columns), tile in _tiles(a, b, gammas):
        right = vectors[problems, columns]
        if isinstance(tile, Tile):
            for index, values in kernel_values(tile, gammas[problems].tolist(), summed=False):
                add_product(result[problems, index, rows], values, right, 1.0)
        else:
            result[problems, :, rows] += exponentials(tile, gammas[problems]) @ right.double().unsqueeze(1)
    return result
