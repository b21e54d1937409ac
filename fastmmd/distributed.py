"""`mmd2`, `cmmd` and `rke` of sets that are sharded over the ranks of a `torch.distributed` group.

Every rank calls with its own rows, which may be few or none, and gets the value of the whole set. The rows
are gathered, and the pairs are divided evenly. Every rank must also call `backward`. A shard's gradient is
the one-process gradient times the number of ranks, so that DistributedDataParallel, which averages,
arrives at the one-process gradient of the parameters.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._engine.derivatives import explicit_weights
from ._engine.operands import flat
from ._engine.ops import AnyKernel, pair_sum, resolved
from ._engine.task import AB, Block, Options, Task
from ._engine.weights import UNIFORM, AnyWeights, counted_rows
from ._inputs import Array, as_tensor, check_options, sample_sets, unflattened_sets
from ._losses.bandwidths import LOSS_KERNEL, chosen_kernel
from ._losses.cmmd import Conditioning, cmmd_by, default_kernel, default_ridge, stacked_draws
from ._losses.mmd import mmd2_by, without_negative_rounding
from ._scoring.diversity import mean_square_by
from .kernels import Kernel, Sigmas

__all__ = ["cmmd", "mmd2", "rke"]

Group = Any  # torch.distributed.ProcessGroup, which builds without distributed support lack


def mmd2(
    a_shard: Array,
    b_shard: Array,
    *,
    group: Group = None,
    sigmas: Sigmas | None = None,
    kernel: Kernel | None = None,
    unbiased: bool = False,
    a_weights: Array | None = None,
    b_weights: Array | None = None,
    per_sigma: bool = False,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """`fastmmd.mmd2` of all ranks' shards, joined in rank order.

    Args:
        a_shard, b_shard: This rank's rows, of shapes (n, ...) and (m, ...). They may be none.
        a_weights, b_weights: The weights of this rank's rows.
        sigmas, kernel, unbiased, per_sigma, batch_dims, backend, precision: See `fastmmd.mmd2`.
        group: The process group; by default, all ranks.

    Returns:
        The whole set's value, on every rank.

    Raises:
        RuntimeError: Without a process group, or for a second derivative.
        ValueError: On every rank, if the shards differ in more than their rows.

    Example:
        >>> fastmmd.distributed.mmd2(torch.tensor([0.0, 1.0]), torch.tensor([2.0, 4.0]), sigmas=1)
        tensor(0.9943)
    """
    options = check_options(backend, precision)
    kernel = chosen_kernel("sigmas", sigmas, kernel, LOSS_KERNEL)
    whole, _ = _gather(
        group, batch_dims, a_shard=a_shard, b_shard=b_shard, a_weights=a_weights, b_weights=b_weights
    )
    sets, layout = unflattened_sets(batch_dims, a=whole["a_shard"], b=whole["b_shard"])
    summed = functools.partial(_shared_pair_sum, group)
    weights = (whole.get("a_weights"), whole.get("b_weights"))
    return mmd2_by(summed, sets, layout, kernel, options, unbiased, weights, per_sigma)


def cmmd(
    x_shard: Array,
    y_shard: Array | None,
    x_gen_shard: Array,
    y_gen_shard: Array | None = None,
    *,
    group: Group = None,
    sigmas: Sigmas | None = None,
    kernel: Kernel | None = None,
    y_sigmas: Sigmas | None = None,
    y_kernel: Kernel | None = None,
    ridge: float | None = None,
    weights: Array | None = None,
    draws: int | None = None,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """`fastmmd.cmmd` of all ranks' shards, joined in rank order.

    Args:
        x_shard, y_shard, x_gen_shard, y_gen_shard: This rank's rows of what `fastmmd.cmmd` takes.
        weights: Those of the whole set, the same on every rank. Without them, every rank solves for W.
        draws: For a flat `x_gen_shard`, which stacks the draws for this rank's own conditions.
        sigmas, kernel, y_sigmas, y_kernel, ridge, batch_dims, backend, precision: See `fastmmd.cmmd`.
        group: The process group; by default, all ranks.

    Returns:
        The whole set's value, on every rank.

    Raises:
        RuntimeError: Without a process group, or for a second derivative.
        ValueError: On every rank, if the shards differ in more than their rows.

    Example:
        >>> x = torch.tensor([0.0, 1.0])
        >>> fastmmd.distributed.cmmd(x, 10 * x, x.flip(0), sigmas=1)  # on one rank
        tensor(1.5429)
    """
    options = check_options(backend, precision)
    x_gen_shard, draws = _agreed_draws(group, x_shard, x_gen_shard, y_gen_shard, draws, batch_dims)
    kernel = chosen_kernel("sigmas", sigmas, kernel, default_kernel(draws))
    whole, counts = _gather(group, batch_dims, x=x_shard, y=y_shard, x_gen=x_gen_shard, y_gen=y_gen_shard)
    (x, x_gen), layout = unflattened_sets(batch_dims, x=whole["x"], x_gen=whole["x_gen"])
    if draws > 1:
        if counts["x_gen"] != [draws * rows for rows in counts["x"]]:
            raise ValueError(
                f"the shards of x have {counts['x']} rows, so draws={draws} needs {draws} times "
                f"as many in those of x_gen, got {counts['x_gen']}"
            )
        shards = zip(x_gen.split(counts["x_gen"], batch_dims), counts["x"], strict=True)
        by_draw = [shard.unflatten(batch_dims, (draws, rows)) for shard, rows in shards]
        x_gen = torch.cat(by_draw, batch_dims + 1).flatten(batch_dims, batch_dims + 1)
    summed = functools.partial(_shared_pair_sum, group)
    conditions = (whole.get("y"), whole.get("y_gen"))
    conditioning = Conditioning.of(y_sigmas, y_kernel, default_ridge(draws) if ridge is None else ridge)
    return cmmd_by(summed, [x, x_gen], layout, conditions, kernel, conditioning, weights, draws, options)


def rke(
    a_shard: Array,
    *,
    sigma: Sigmas | None = None,
    kernel: Kernel | None = None,
    group: Group = None,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """`fastmmd.rke` of all ranks' shards, joined in rank order.

    Args:
        a_shard: This rank's rows, of shape (n, ...). They may be none.
        sigma, kernel, batch_dims, backend, precision: See `fastmmd.rke`.
        group: The process group; by default, all ranks.

    Returns:
        The whole set's value, on every rank.

    Raises:
        RuntimeError: Without a process group, or for a second derivative.
        ValueError: On every rank, if the shards differ in more than their rows.

    Example:
        >>> fastmmd.distributed.rke(torch.tensor([0.0, 0.0, 10.0, 10.0]), sigma=1)  # on one rank
        tensor(0.6931)
    """
    options = check_options(backend, precision)
    sets, layout = sample_sets(batch_dims, a=_gather(group, batch_dims, a_shard=a_shard)[0]["a_shard"])
    summed = functools.partial(_shared_pair_sum, group)
    return 0 - mean_square_by(summed, sets, layout, sigma, kernel, options).log()


def _first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """In a second pass the ranks' graphs differ, and they could wait for each other for ever."""

    def guarded(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("fastmmd.distributed has no second derivatives; leave out create_graph=True")
        return backward(*arguments)

    return guarded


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
    @_first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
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
    @_first_order
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        rank = dist.get_rank(ctx.group)
        gradients = [
            _summed(gradient, ctx.group).split(rows, ctx.axis)[rank] if need else None
            for gradient, rows, need in zip(upstream, ctx.counts, ctx.needs_input_grad[3:], strict=True)
        ]
        return None, None, None, *gradients


def _from_every_rank(group: Group, own: Any) -> list[Any]:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "fastmmd.distributed needs torch.distributed.init_process_group to have been called"
        )
    reports: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(reports, own, group=group)
    return reports


def _agreed_draws(
    group: Group, x: Array, x_gen: Array, y_gen: Array | None, draws: int | None, batch_dims: int
) -> tuple[Array, int]:
    """`stacked_draws` of this rank's shard. Its own shapes decide, so the ranks compare what they found."""
    found: int | str
    try:
        x_gen, found = stacked_draws(x, x_gen, y_gen, draws, batch_dims)
    except ValueError as error:
        found = str(error)
    reports = _from_every_rank(group, found)
    if isinstance(found, str) or len(set(reports)) > 1:
        mistakes = [report for report in reports if isinstance(report, str)]
        raise ValueError(
            mistakes[0] if mistakes else f"the shards of x_gen hold {reports} draws; they must match"
        )
    return x_gen, found


def _gather(group: Group, axis: int, **named: Array | None) -> tuple[dict[str, Tensor], dict[str, list[int]]]:
    """The joined shards, and their rows on each rank.

    All ranks see all shapes first, so a mismatch raises everywhere and hangs nowhere.
    """
    shards = {name: as_tensor(name, value) for name, value in named.items() if value is not None}
    signatures = {
        name: (tuple(s.shape), str(s.dtype), s.requires_grad and torch.is_grad_enabled())
        for name, s in shards.items()
    }
    reports, counts = _from_every_rank(group, signatures), []
    for name in named:
        seen = [report.get(name) for report in reports]
        if not any(seen):
            continue
        kinds = {
            signature
            and (len(signature[0]) > axis, signature[0][:axis], signature[0][axis + 1 :], signature[1])
            for signature in seen
        }
        if len(kinds) > 1 or len(seen[0][0]) <= axis:
            raise ValueError(
                f"the shards of {name} may differ only in their rows, got {[f and f[:2] for f in seen]}"
            )
        counts.append([shape[axis] for shape, _, _ in seen])
        if any(needs_grad for _, _, needs_grad in seen) and not shards[name].requires_grad:
            shards[name] = shards[name].detach().requires_grad_()  # The other ranks need this one's pairs.
    joined = _Join.apply(group, axis, counts, *shards.values())
    return dict(zip(shards, joined, strict=True)), dict(zip(shards, counts, strict=True))


def _share_of_tiles(block: Block, sizes: list[int], rank: int, ranks: int) -> list[tuple[slice, slice]]:
    """This rank's rows and columns of a block. A set against itself holds each pair of stretches once."""

    def stretch(index: int) -> slice:
        return slice(sizes[block.left] * index // ranks, sizes[block.left] * (index + 1) // ranks)

    own = stretch(rank)
    tiles = [(own, own if block.left == block.right else slice(0, sizes[block.right]))]
    for step in range(1, ranks // 2 + 1) if block.left == block.right else ():
        rows, columns = own, stretch((rank + step) % ranks)
        if 2 * step == ranks:  # Two ranks face each other across the ring: each takes half the tile.
            lower = stretch(rank % step)
            middle = (lower.start + lower.stop) // 2
            rows = slice(lower.start, middle) if rank < step else slice(middle, lower.stop)
            columns = stretch(rank % step + step)
        tiles.append((rows, columns))
    return [tile for tile in tiles if math.prod(span.stop - span.start for span in tile)]


def _shared_pair_sum(
    group: Group,
    kernel: AnyKernel,
    a: Tensor,
    b: Tensor,
    options: Options,
    blocks: str = "all",
    given: AnyWeights = UNIFORM,
    batch_dims: int = 1,
    **settings: Any,
) -> Tensor:
    """`pair_sum`, with its tiles divided among the ranks."""
    task = Task(kernel.profile, options, blocks=blocks, **settings)
    a, b, weights = explicit_weights(task, flat(a, batch_dims), flat(b, batch_dims), given)
    kernel = resolved(kernel, [a] if blocks == "own" else [a, b], options, counted_rows(weights))
    parts = task.parts(a, b)
    # An empty sum ties every input into the graph, so a rank without tiles still joins the backward pass.
    share = kernel.rates.new_zeros(kernel.rates.shape if task.per_bandwidth else len(a))
    share = share + sum(tensor[:0].sum() for tensor in (*parts, kernel.rates, *weights))
    sizes = [rows.shape[1] for rows in parts]
    rank = dist.get_rank(group)
    ranks = dist.get_world_size(group)
    for block in task.each_block(a.shape[1], b.shape[1]):
        for rows, columns in _share_of_tiles(block, sizes, rank, ranks):
            own = block.left == block.right
            tile = pair_sum(
                kernel,
                parts[block.left][:, rows],
                parts[block.right][:, columns],
                options,
                "own" if own and rows == columns else "cross",
                weights.block(block.kind).tile(rows, columns, symmetric=block.kind != AB).for_every_block(),
                self_pairs=task.self_pairs,
                per_bandwidth=task.per_bandwidth,
            )
            share = share + tile * block.scale * (2 if own and rows != columns else 1)
    total = _SumOverRanks.apply(share, group)
    return without_negative_rounding(total) if task.nonnegative else total
