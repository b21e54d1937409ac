"""K @ V for every bandwidth, with each tile of distances computed once for all columns of V."""

import triton
import triton.language as tl
from torch import Tensor

from .distances import clamped_rows, distance_tile, gaussian, prepare
from .launch import ceil_div, configure, dot_precision, launch, variant_for


@triton.jit(do_not_specialize=["n", "m", "sigmas"])
def kernel_matmul_kernel(
    a_ptr: tl.tensor, a_centred_ptr: tl.tensor, a_norms_ptr: tl.tensor,
    b_ptr: tl.tensor, b_centred_ptr: tl.tensor, b_norms_ptr: tl.tensor,
    gammas_ptr: tl.tensor, vectors_ptr: tl.tensor, result_ptr: tl.tensor,
    n: tl.tensor, m: tl.tensor, features: tl.tensor, sigmas: tl.tensor, vectors: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, FEATURES: tl.constexpr,
    DOT: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    # A program owns ROWS rows of the result, (problems, sigmas, n, vectors), and adds to them in place.
    problem = tl.program_id(0) // tl.cdiv(n, ROWS)
    rows = tl.program_id(0) % tl.cdiv(n, ROWS) * ROWS + tl.arange(0, ROWS)
    for left in range(0, m, COLUMNS):
        columns = left + tl.arange(0, COLUMNS)
        distances = distance_tile(
            a_ptr, a_centred_ptr, a_norms_ptr, b_ptr, b_centred_ptr, b_norms_ptr,
            problem, rows, columns, n, m, features, 0, FEATURES, DOT, PRECISION,
        )  # fmt: skip
        distances = tl.where((rows[:, None] < n) & (columns[None, :] < m), distances, 0.0)
        sources = clamped_rows(problem, columns, m)[:, None] * vectors
        for sigma in range(sigmas):
            values = gaussian(distances, tl.load(gammas_ptr + problem * sigmas + sigma))
            targets = clamped_rows(problem * sigmas + sigma, rows, n)[:, None] * vectors
            for first in range(0, vectors, ROWS):
                vector = first + tl.arange(0, ROWS)[None, :]
                right = tl.load(
                    vectors_ptr + sources + vector, (columns[:, None] < m) & (vector < vectors), 0.0
                )
                if values.dtype == tl.float64:
                    product = tl.sum(values[:, :, None] * right[None, :, :], 1)
                else:
                    product = tl.dot(values, right, input_precision=PRECISION)
                inside = (rows[:, None] < n) & (vector < vectors)
                product += tl.load(result_ptr + targets + vector, inside)
                tl.debug_barrier()  # Several threads may hold one element: all read it before one writes it.
                tl.store(result_ptr + targets + vector, product, inside)
        tl.debug_barrier()


def kernel_matmul(a: Tensor, b: Tensor, vectors: Tensor, gammas: Tensor, precision: str) -> Tensor:
    variant = variant_for(a)
    config = configure("kernel_matmul", variant, a.device)
    left, right = prepare(a, b, variant)
    problems, n, features = a.shape
    result = a.new_zeros(*gammas.shape, n, vectors.shape[2])
    launch(
        kernel_matmul_kernel, config, problems * ceil_div(n, config.tiles.rows),
        *left, *right, gammas, vectors, result, n, b.shape[1], features, gammas.shape[1], vectors.shape[2],
        DOT=variant == "dot", PRECISION=dot_precision(precision, a.device),
    )  # fmt: skip
    return result
