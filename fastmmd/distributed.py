"""`mmd2`, `cmmd` and `rke` of sets that are sharded over the ranks of a `torch.distributed` group.

Every rank calls with its own rows, which may be few or none, and gets the value of the whole set. The rows
are gathered, and the pairs are divided evenly. Every rank must also call `backward`. A shard's gradient is
the one-process gradient times the number of ranks, so that DistributedDataParallel, which averages,
arrives at the one-process gradient of the parameters.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _ops
from ._bandwidths import PAPER_SIGMAS, Sigmas, score_shape, to_gammas
from ._cmmd import CMMD_SCALES, pair_weights
from ._inputs import Array, Options, as_tensor, check_options, constant_rows, sample_sets
from ._mmd import estimator_weights, mmd_result
from ._ops.derivatives import Gradients, first_order
from .backends.interface import AA, AB, BB, BLOCK_SIDES

__all__ = ["cmmd", "mmd2", "rke"]

Group = Any  # torch.distributed.ProcessGroup, which builds without distributed support lack


def mmd2(
    a_shard: Array,
    b_shard: Array,
    *,
    group: Group = None,
    sigmas: Sigmas = PAPER_SIGMAS,
    unbiased: bool = False,
    a_weights: Array | None = None,
    b_weights: Array | None = None,
    per_sigma: bool = False,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """`fastmmd.mmd2` of the shards joined in rank order. Sample weights are sharded like their sets."""
    options = check_options(backend, precision)
    whole = _gather(
        group, batch_dims, a_shard=a_shard, b_shard=b_shard, a_weights=a_weights, b_weights=b_weights
    )
    sets, layout = sample_sets(batch_dims, a=whole["a_shard"], b=whole["b_shard"])
    gammas = to_gammas("sigmas", sigmas, sets, options)
    scales, weights = estimator_weights(
        sets, layout, unbiased, whole.get("a_weights"), whole.get("b_weights")
    )
    total = _shared_pair_sum(
        group,
        sets,
        gammas,
        scales,
        options,
        row_weights=weights,
        self_pairs=not unbiased,
        per_sigma=per_sigma,
    )
    return mmd_result(total, layout, unbiased, per_sigma)


def cmmd(
    x_shard: Array,
    y_shard: Array | None,
    x_gen_shard: Array,
    y_gen_shard: Array | None = None,
    *,
    group: Group = None,
    sigmas: Sigmas = PAPER_SIGMAS,
    y_sigmas: Sigmas = 1.0,
    ridge: float = 0.01,
    weights: Array | None = None,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """`fastmmd.cmmd` of the shards joined in rank order.

    Every rank solves for W. To skip that, give each the same `weights`, those of the whole set.
    """
    options = check_options(backend, precision)
    whole = _gather(group, batch_dims, x=x_shard, y=y_shard, x_gen=x_gen_shard, y_gen=y_gen_shard)
    sets, layout = sample_sets(batch_dims, x=whole["x"], x_gen=whole["x_gen"])
    weighing = pair_weights(
        sets, layout, whole.get("y"), whole.get("y_gen"), y_sigmas, ridge, weights, options
    )
    gammas = to_gammas("sigmas", sigmas, sets, options)
    return layout.restore(
        _shared_pair_sum(group, sets, gammas, constant_rows(CMMD_SCALES, sets[0]), options, **weighing)
    )


def rke(
    a_shard: Array,
    *,
    sigma: Sigmas,
    group: Group = None,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """`fastmmd.rke` of the shards joined."""
    options = check_options(backend, precision)
    sets, layout = sample_sets(batch_dims, a=_gather(group, batch_dims, a_shard=a_shard)["a_shard"])
    gammas = to_gammas("sigma", sigma, sets, options)
    scales = constant_rows((1 / sets[0].shape[1] ** 2, 0.0, 0.0), sets[0])
    mean_square = _shared_pair_sum(group, sets, 2 * gammas, scales, options, per_sigma=True)
    return layout.restore(mean_square.reciprocal().log(), *score_shape(sigma, gammas))


def _summed(tensor: Tensor, group: Group) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return _summed(part, group)

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> Gradients:  # type: ignore[override]
        return _summed(upstream, ctx.group), None


class _Join(torch.autograd.Function):
    """All shards in one node, so that every rank meets the collectives of the backward pass in one order."""

    @staticmethod
    def forward(
        ctx: Any, group: Group, axis: int, counts: list[list[int]], *shards: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.group, ctx.axis, ctx.counts = group, axis, counts
        joined = []
        for shard, rows in zip(shards, counts, strict=True):
            padded = shard.new_zeros(*shard.shape[:axis], max(rows), *shard.shape[axis + 1 :])
            padded.narrow(axis, 0, shard.shape[axis]).copy_(shard)
            parts = [torch.empty_like(padded) for _ in rows]
            # As bytes, because the transports lack some dtypes.
            as_bytes = [part.view(-1).view(torch.uint8) for part in (padded, *parts)]
            dist.all_gather(as_bytes[1:], as_bytes[0], group=group)
            joined.append(
                torch.cat([part.narrow(axis, 0, n) for part, n in zip(parts, rows, strict=True)], axis)
            )
        ctx.mark_non_differentiable(
            *(whole for whole, need in zip(joined, ctx.needs_input_grad[3:], strict=True) if not need)
        )
        return tuple(joined)

    @staticmethod
    @first_order
    def backward(ctx: Any, *upstream: Tensor) -> Gradients:
        rank = dist.get_rank(ctx.group)
        gradients = [
            _summed(gradient, ctx.group).split(rows, ctx.axis)[rank] if need else None
            for gradient, rows, need in zip(upstream, ctx.counts, ctx.needs_input_grad[3:], strict=True)
        ]
        return None, None, None, *gradients


def _gather(group: Group, axis: int, **named: Array | None) -> dict[str, Tensor]:
    """Join the shards. All ranks see all shapes first, so a mismatch raises everywhere and hangs nowhere."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "fastmmd.distributed needs torch.distributed.init_process_group to have been called"
        )
    shards = {name: as_tensor(name, value) for name, value in named.items() if value is not None}
    facts = {
        name: (tuple(s.shape), str(s.dtype), s.requires_grad and torch.is_grad_enabled())
        for name, s in shards.items()
    }
    reports: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(reports, facts, group=group)
    counts = []
    for name in named:
        seen = [report.get(name) for report in reports]
        if not any(seen):
            continue
        kinds = {
            fact and (len(fact[0]) > axis, fact[0][:axis], fact[0][axis + 1 :], fact[1]) for fact in seen
        }
        if len(kinds) > 1 or len(seen[0][0]) <= axis:
            raise ValueError(
                f"the shards of {name} may differ only in their rows, got {[f and f[:2] for f in seen]}"
            )
        counts.append([shape[axis] for shape, _, _ in seen])
        if any(learns for _, _, learns in seen) and not shards[name].requires_grad:
            shards[name] = shards[name].detach().requires_grad_()  # The other ranks need this one's pairs.
    return dict(zip(shards, _Join.apply(group, axis, counts, *shards.values()), strict=True))


def _share_of_tiles(sizes: list[int], rank: int, ranks: int) -> list[tuple[int, slice, slice]]:
    """This rank's (block, rows, columns). Symmetric blocks hold each pair of stretches once."""

    def stretch(side: int, index: int) -> slice:
        return slice(sizes[side] * index // ranks, sizes[side] * (index + 1) // ranks)

    tiles = []
    for block in (AA, BB)[: len(sizes)]:
        own = stretch(block, rank)
        tiles.append((block, own, own))
        for step in range(1, ranks // 2 + 1):
            rows, columns = own, stretch(block, (rank + step) % ranks)
            if 2 * step == ranks:  # Two ranks face each other across the ring: each takes half the tile.
                lower = stretch(block, rank % step)
                middle = (lower.start + lower.stop) // 2
                rows = slice(lower.start, middle) if rank < step else slice(middle, lower.stop)
                columns = stretch(block, rank % step + step)
            tiles.append((block, rows, columns))
    if len(sizes) == 2:
        tiles.append((AB, stretch(0, rank), slice(0, sizes[1])))
    return [tile for tile in tiles if math.prod(span.stop - span.start for span in tile[1:])]


def _shared_pair_sum(
    group: Group,
    sets: list[Tensor],
    gammas: Tensor,
    scales: Tensor,
    options: Options,
    *,
    row_weights: tuple[Tensor, Tensor] | None = None,
    groups: tuple[Tensor, Tensor] | None = None,
    dense: Tensor | None = None,
    own_dense: tuple[Tensor, Tensor] | None = None,
    self_pairs: bool = True,
    per_sigma: bool = False,
) -> Tensor:
    # An empty sum ties every input into the graph, so a rank without tiles still joins the backward pass.
    linked = (
        *sets,
        gammas,
        scales,
        *(row_weights or ()),
        *(own_dense or ()),
        *(() if dense is None else (dense,)),
    )
    part = gammas.new_zeros(len(gammas), gammas.shape[1] if per_sigma else 1) + sum(
        t[:0].sum() for t in linked
    )
    sizes = [rows.shape[1] for rows in sets]
    for block, rows, columns in _share_of_tiles(sizes, dist.get_rank(group), dist.get_world_size(group)):
        left, right = BLOCK_SIDES[block]
        on_diagonal = block != AB and rows == columns
        mirrored = block != AB and not on_diagonal
        matrix = dense if own_dense is None or block == AB else own_dense[block]
        if matrix is not None:
            tile = matrix[:, rows, columns]
            matrix = (tile + matrix[:, columns, rows].mT) / 2 if mirrored else tile
        part = part + _ops.pair_sum(
            sets[left][:, rows],
            None if on_diagonal else sets[right][:, columns],
            gammas,
            (scales[:, block, None] * (2 if mirrored else 1)).expand(-1, 3),
            options,
            cross_only=True,
            row_weights=row_weights and (row_weights[left][:, rows], row_weights[right][:, columns]),
            groups=groups and (groups[left][:, rows], groups[right][:, columns]),
            dense=matrix,
            self_pairs=self_pairs,
            per_sigma=per_sigma,
        )
    return _SumOverRanks.apply(part, group)
