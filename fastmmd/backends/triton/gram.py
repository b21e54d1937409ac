"""The gram matrix of all bandwidths in one pass. Its gradient is a pair sum with dense weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .distances import distance_tile, gaussian, prepare
from .launch import ceil_div, configure, dot_precision, launch, variant_for


@triton.jit(do_not_specialize=["n", "sigmas", "symmetric"])
def gram_kernel(
    a_ptr: tl.tensor, a_centred_ptr: tl.tensor, a_norms_ptr: tl.tensor,
    b_ptr: tl.tensor, b_centred_ptr: tl.tensor, b_norms_ptr: tl.tensor,
    gammas_ptr: tl.tensor, gram_ptr: tl.tensor,
    n: tl.tensor, m: tl.tensor, features: tl.tensor, sigmas: tl.tensor, symmetric: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, FEATURES: tl.constexpr,
    DOT: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    # With no bandwidths it stores the squared distances.
    down, across = tl.cdiv(n, ROWS), tl.cdiv(m, COLUMNS)
    problem = tl.program_id(0) // (down * across)
    top, left = tl.program_id(0) // across % down * ROWS, tl.program_id(0) % across * COLUMNS
    if (symmetric == 0) | (left + COLUMNS > top):
        rows, columns = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
        distances = distance_tile(
            a_ptr, a_centred_ptr, a_norms_ptr, b_ptr, b_centred_ptr, b_norms_ptr,
            problem, rows, columns, n, m, features, symmetric, FEATURES, DOT, PRECISION,
        )  # fmt: skip
        inside = (rows[:, None] < n) & (columns[None, :] < m)
        distances = tl.where(inside, distances, 0.0)
        mixture = tl.where(sigmas == 0, distances, 0.0)
        for sigma in range(sigmas):
            mixture += gaussian(distances, tl.load(gammas_ptr + problem * sigmas + sigma))
        gram_ptr += problem.to(tl.int64) * n * m
        upper = inside & (columns[None, :] >= rows[:, None] * symmetric)
        tl.store(gram_ptr + rows[:, None].to(tl.int64) * m + columns[None, :], mixture, upper)
        if symmetric != 0:
            lower = inside & (columns[None, :] > rows[:, None])
            tl.store(gram_ptr + columns[None, :].to(tl.int64) * m + rows[:, None], mixture, lower)


def gram(a: Tensor, b: Tensor | None, gammas: Tensor | None, precision: str) -> Tensor:
    variant = variant_for(a)
    config = configure("gram", variant, a.device)
    left, right = prepare(a, a if b is None else b, variant)
    (problems, n, features), m = a.shape, right.original.shape[1]
    sigmas = 0 if gammas is None else gammas.shape[1]
    result = a.new_empty(problems, n, m)
    launch(
        gram_kernel, config, problems * ceil_div(n, config.tiles.rows) * ceil_div(m, config.tiles.columns),
        *left, *right, a.new_empty(1, dtype=torch.float64) if gammas is None else gammas, result,
        n, m, features, sigmas, int(b is None),
        DOT=variant == "dot", PRECISION=dot_precision(precision, a.device),
    )  # fmt: skip
    return result
