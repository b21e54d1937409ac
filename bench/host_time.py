"""The host's time for a loss and one gradient on a GPU, measured without one: `python -m bench.host_time`.

- Ours is the call at its real shape under `null_gpu`.
- The rival is the textbook loss under torch.compile, on CPU tensors of a few numbers: guards, autograd and
  the wrapper. That flatters it, as one C++ call stands for what would be many launches.
- The floor is an autograd.Function that does nothing.

Each is the least of many repeats, taken in turns. Left out of all three are the driver's own time for a
launch, and autograd's handing of a CUDA backward pass to another thread.
"""

import argparse
import functools
import gc
import math
import random
import re
import secrets
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fastmmd
from fastmmd._machine import device_name
from fastmmd.kernels import Energy

from . import rivals
from .formulas import Textbook
from .null_gpu import Launch, null_gpu, recorded
from .report import table

ROUNDS, REPEATS = 12, 40
LADDER = 0.35, 0.5, 0.7, 1.0, 1.4
Step = Callable[[], object]


class Loss(NamedTuple):
    """Both take the tensors that `inputs(rows, features)` makes, and the gradient is in the last one."""

    ours: Callable[..., Tensor]
    rival: Callable[..., Tensor]
    inputs: Callable[[int, int], list[Tensor]]
    most_rows: int = 8192


def _sets(rows: int, features: int) -> list[Tensor]:
    return [torch.randn(rows, features), torch.randn(rows, features)]


def _conditioned(conditions: Callable[[int], Tensor]) -> Callable[[int, int], list[Tensor]]:
    return lambda rows, features: [
        torch.randn(rows, features),
        conditions(rows),
        torch.randn(rows, features),
    ]


def _with_data_bandwidths(
    spread: Callable[[Tensor], Tensor], shares: tuple[float, ...]
) -> Callable[..., Tensor]:
    def loss(a: Tensor, b: Tensor) -> Tensor:
        pooled, n = torch.cat([a, b]), len(a)
        t = rivals.squared_distances(pooled, pooled)
        gram = rivals.gaussians(t / spread(t.detach()), shares)
        return gram[:n, :n].mean() + gram[n:, n:].mean() - 2 * gram[:n, n:].mean()

    return loss


def _two_draws(x: Tensor, y: Tensor, x_gen: Tensor) -> Tensor:
    (first, second), gram = x_gen.unbind(), rivals.energy_gram
    pairs = gram(x, x) + gram(first, second) - gram(x, first) - gram(x, second)
    return (rivals.cmmd_weights(y, 1.0) * pairs).sum()


def _labelled(x: Tensor, labels: Tensor, x_gen: Tensor) -> Tensor:
    same = labels[:, None] == labels
    return rivals.cached_cmmd(x, same / (same.sum(1) + 0.01).square(), x_gen)


def _weighted(a: Tensor, weights: Tensor, b: Tensor) -> Tensor:
    shares = weights / weights.sum()
    return (
        shares @ rivals.gram(a, a) @ shares
        + rivals.gram(b, b).mean()
        - 2 * (shares @ rivals.gram(a, b)).mean()
    )


def _weighted_ladder(a: Tensor, weights: Tensor, b: Tensor) -> Tensor:
    pooled, kept = torch.cat([a, b]), torch.cat([weights > 0, weights.new_ones(len(b), dtype=torch.bool)])
    t = rivals.squared_distances(pooled, pooled)
    gram = rivals.gaussians(t / ((t.detach() * kept * kept[:, None]).sum() / kept.sum() ** 2), LADDER)
    signed = torch.cat([weights / weights.sum(), weights.new_full((len(b),), -1 / len(b))])
    return signed @ gram @ signed


def _energy_score(x: Tensor, x_gen: Tensor) -> Tensor:
    return Textbook(Energy(), math.inf).kernel_score(x, x_gen)


def _batched(a: Tensor, b: Tensor) -> Tensor:
    return (rivals.gram(a, a) + rivals.gram(b, b) - 2 * rivals.gram(a, b)).mean((1, 2))


def _hsic(x: Tensor, y: Tensor) -> Tensor:
    distances = [rivals.squared_distances(rows, rows) for rows in (x, y)]
    first, second = ((t / (-2 * t.detach().median())).exp() for t in distances)
    return ((first - first.mean(0) - first.mean(1, keepdim=True) + first.mean()) * second).mean()


def _cka(x: Tensor, y: Tensor) -> Tensor:
    x, y = x - x.mean(0), y - y.mean(0)
    return (x.T @ y).square().sum() / ((x.T @ x).norm() * (y.T @ y).norm())


LOSSES = {
    "cmmd": Loss(fastmmd.cmmd, rivals.cmmd, _conditioned(lambda rows: torch.randn(rows, 64)), 1024),
    "cached cmmd": Loss(
        lambda x, weights, x_gen: fastmmd.cmmd(x, None, x_gen, weights=weights),
        rivals.cached_cmmd,
        _conditioned(lambda rows: torch.rand(rows, rows)),
        2048,
    ),
    "cmmd, two draws": Loss(
        fastmmd.cmmd,
        _two_draws,
        lambda rows, features: [
            torch.randn(rows, features),
            torch.randn(rows, 3),
            torch.randn(2, rows, features),
        ],
        1024,
    ),
    "cmmd, labels": Loss(fastmmd.cmmd, _labelled, _conditioned(lambda rows: torch.randint(10, (rows,)))),
    "mmd2": Loss(fastmmd.mmd2, rivals.mmd2, _sets),
    "mmd2, ladder": Loss(
        functools.partial(fastmmd.mmd2, sigmas="ladder"),
        _with_data_bandwidths(torch.mean, LADDER),
        _sets,
    ),
    "mmd2, median": Loss(
        functools.partial(fastmmd.mmd2, sigmas="median"),
        _with_data_bandwidths(torch.median, (1.0,)),
        _sets,
        2048,
    ),
    "mmd2, weighted": Loss(
        lambda a, weights, b: fastmmd.mmd2(a, b, a_weights=weights), _weighted, _conditioned(torch.rand)
    ),
    "mmd2, weighted ladder": Loss(
        lambda a, weights, b: fastmmd.mmd2(a, b, a_weights=weights, sigmas="ladder"),
        _weighted_ladder,
        _conditioned(torch.rand),
    ),
    "kernel_score, eight draws": Loss(
        fastmmd.kernel_score,
        _energy_score,
        lambda rows, features: [torch.randn(rows, features), torch.randn(8, rows, features)],
        2048,
    ),
    "mmd2, batch of fours": Loss(
        functools.partial(fastmmd.mmd2, batch_dims=1),
        _batched,
        lambda rows, features: list(torch.randn(2, rows, 4, features)),
    ),
    "hsic": Loss(fastmmd.hsic, _hsic, _sets, 4096),
    "cka": Loss(fastmmd.cka, _cka, _sets, 4096),
}
NAMED = [
    *(("cmmd", 64, 3072), ("cached cmmd", 64, 3072), ("cmmd, two draws", 128, 4), ("mmd2", 256, 64)),
    *(("mmd2", 1024, 128), ("mmd2", 4096, 768), ("hsic", 512, 64), ("mmd2, batch of fours", 4096, 3072)),
    *(("cmmd", 300, 500), ("mmd2, weighted ladder", 200, 30), ("kernel_score, eight draws", 4096, 64)),
]


def drawn(seed: int, count: int) -> list[tuple[str, int, int]]:
    """Each loss in turn, with log-uniform rows and features."""
    pick, names = random.Random(seed), list(LOSSES)

    def between(least: int, most: int) -> int:
        return round(math.exp(pick.uniform(math.log(least), math.log(most))))

    return [
        (name := names[index % len(names)], between(16, LOSSES[name].most_rows), between(1, 4096))
        for index in range(count)
    ]


class _Nothing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.rows = rows.detach()
        return rows.new_empty(())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:  # type: ignore[override]
        return ctx.rows


def _step(loss: Callable[..., Tensor], tensors: list[Tensor]) -> Step:
    """The upstream gradient is made once, so that its fill is nobody's launch."""
    leaf = tensors[-1] = tensors[-1].detach().requires_grad_()
    upstream = torch.ones_like(loss(*tensors))
    return lambda: torch.autograd.grad(loss(*tensors), leaf, upstream)


def _least_microseconds(step: Step) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return 1e6 * min(times)


def _launches(launches: list[Launch]) -> str:
    ours = sum(bool(launch.grid) for launch in launches)
    return f"{ours} + {len(launches) - ours}"


def report(calls: list[tuple[str, int, int]]) -> str:
    floor, tiny = _step(_Nothing.apply, [torch.randn(4, 2)]), _step(fastmmd.mmd2, _sets(4, 2))
    compiled = {
        name: _step(
            torch.compile(LOSSES[name].rival, fullgraph=True, dynamic=False), LOSSES[name].inputs(4, 2)
        )
        for name in dict.fromkeys(name for name, *_ in calls)
    }
    inputs, steps, launches = [LOSSES[name].inputs(*shape) for name, *shape in calls], [], []
    with null_gpu():
        for (name, *_), tensors in zip(calls, inputs, strict=True):
            steps.append(_step(LOSSES[name].ours, tensors))
            steps[-1]()
            with recorded() as made:
                steps[-1]()
            launches.append(made)
    least: dict[Step, float] = {}
    for _ in range(ROUNDS):
        gc.collect()
        with null_gpu():
            times = {step: _least_microseconds(step) for step in steps}
        times |= {step: _least_microseconds(step) for step in (*compiled.values(), floor, tiny)}
        least = {step: min(microseconds, least.get(step, math.inf)) for step, microseconds in times.items()}
    ratios = [least[step] / least[compiled[name]] for step, (name, *_) in zip(steps, calls, strict=True)]
    rows = [
        [
            *(name, f"{n:,} × {features:,}", _launches(made)),
            f"{max((launch.blocks for launch in made if 'sweep' in launch.name), default=0):,}",
            *(f"{least[step]:.0f}", f"{least[compiled[name]]:.0f}", f"{ratio:.2f}"),
        ]
        for (name, n, features), step, made, ratio in zip(calls, steps, launches, ratios, strict=True)
    ]
    header = [
        "loss",
        "shape",
        "launches, ours + torch's",
        "blocks in the sweep",
        "µs",
        "`torch.compile`, µs",
        "ratio",
    ]
    return (
        f"{table(header, rows)}\n\n"
        f"The geometric mean is {statistics.geometric_mean(ratios):.2f}, and the worst {max(ratios):.2f}. "
        f"On the CPU, `mmd2` of 4 × 2 takes {least[tiny]:.0f} µs, which is "
        f"{least[tiny] / least[floor]:.2f} times an empty `autograd.Function`'s {least[floor]:.0f}."
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.host_time", description=__doc__.splitlines()[0])
    parser.add_argument("--problems", type=int, default=26, help="how many to draw, beside the named ones")
    parser.add_argument(
        "--seed", type=int, default=secrets.randbelow(10**6), help="of the draw (default: a new one)"
    )
    parser.add_argument("--only", default="", metavar="PATTERN", help="run the losses whose names match")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)  # that one draw collapses
    print(f"{device_name(torch.device('cpu'))}, as sm_89, seed {args.seed}\n")
    print(report([call for call in NAMED + drawn(args.seed, args.problems) if re.search(args.only, call[0])]))


if __name__ == "__main__":
    main()
