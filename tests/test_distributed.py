"""Run by pytest, this file starts itself on several gloo ranks."""

import copy
import gc
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fastmmd
from fastmmd._engine.task import Task
from fastmmd.kernels import Energy, Polynomial, Radial


def test_ranks_agree_with_one_process():
    import processes

    assert processes.on_ranks(2, __file__).count("agreed") == 2


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5])
def test_pairs_are_divided_evenly_and_taken_once(ranks):
    taken, work = torch.zeros(3, 60, 60), []
    for rank in range(ranks):
        work.append(0)
        blocks = Task(None, None, blocks="all").each_block(60, 60)
        share = [
            (b.kind, *tile)
            for b in blocks
            for tile in fastmmd.distributed._share_of_tiles(b, [60, 60], rank, ranks)
        ]
        for block, rows, columns in share:
            taken[block, rows, columns] += 1
            if block < 2 and rows != columns:
                taken[block, columns, rows] += 1
            work[-1] += taken[block, rows, columns].numel()
    assert (taken == 1).all()
    assert max(work) <= 1.05 * min(work)


def check_on_this_rank():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    real, noise, y, weights = torch.randn(23, 4), torch.randn(23, 3), torch.randn(23, 2), torch.rand(23)
    labels, model = torch.arange(23) % 3, torch.nn.Linear(3, 4)
    losses = [
        lambda on, part, out: on.mmd2(part(real), out),
        lambda on, part, out: on.mmd2(
            part(real), out, unbiased=True, sigmas="median", a_weights=part(weights)
        ),
        lambda on, part, out: on.mmd2(part(real), out, per_sigma=True)[1],
        lambda on, part, out: on.cmmd(part(real), part(y), out),
        lambda on, part, out: on.cmmd(part(real), part(y), out, out[:, :2]),
        lambda on, part, out: on.cmmd(part(real), part(labels), out),
        lambda on, part, out: on.cmmd(
            part(real), part(y), torch.cat([out, out.sin()]), draws=2, kernel=Energy()
        ),
        lambda on, part, out: on.cmmd(part(real), part(y), torch.stack([out, out.sin(), out.cos()])),
        lambda on, part, out: on.mmd2(1e3 * part(real), 1e3 * out),
        lambda on, part, out: on.mmd2(part(real), out, a_weights=0 * part(weights)),
        lambda on, part, out: on.mmd2(part(real), out, kernel=Polynomial(), unbiased=True),
        lambda on, part, out: on.mmd2(part(real), out, kernel=Radial(lambda t: 1 / (1 + t))),
        lambda on, part, out: on.rke(out, sigma=[0.5, 1])[0],
    ]
    for cuts, loss in itertools.product(([5, 21], [0, 9]), losses):

        def part(rows, cuts=cuts):
            return rows.tensor_split(cuts[: ranks - 1])[rank]

        alone, shared = copy.deepcopy(model), DistributedDataParallel(copy.deepcopy(model))
        expected = loss(fastmmd, lambda rows: rows, alone(noise))
        value = loss(fastmmd.distributed, part, shared(part(noise)))
        expected.backward()
        value.backward()
        torch.testing.assert_close(value, expected)
        torch.testing.assert_close(shared.module.weight.grad, alone.weight.grad, rtol=1e-4, atol=1e-5)

    def shard(rows):
        return rows.tensor_split(ranks)[rank]

    rows = torch.arange(4.0)
    assert fastmmd.distributed.mmd2(shard(rows), shard(rows.flip(0)), sigmas=1).item() == pytest.approx(
        0, abs=3e-7
    )
    lone = shard(rows[:1]).clone().requires_grad_()  # fewer rows than ranks
    fastmmd.distributed.rke(lone, sigma=1).backward()
    with pytest.raises(ValueError, match="may differ only in their rows"):
        fastmmd.distributed.rke(torch.zeros(2, 1 + rank), sigma=1)
    with pytest.raises(ValueError, match="draws; they must match"):
        fastmmd.distributed.cmmd(real, y, real.expand(2 + rank, -1, -1))
    if ranks == 2:
        from fastmmd.metrics import MMD

        metric = MMD(sigmas=1)
        if rank == 0:
            metric.update(torch.tensor([0.0, 1.0]).double(), torch.tensor([2.0, 4.0]))
        assert metric.compute().item() == pytest.approx(0.994278, abs=2e-6)
    print("agreed", flush=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    check_on_this_rank()
    gc.collect()  # A parallel model that is freed after its group can deadlock.
    dist.barrier()  # Gloo's threads abort the process if they still hold a tensor at exit.
    dist.destroy_process_group()
