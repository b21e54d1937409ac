"""The headline's problems. They are drawn at random, so that no one can tune for them."""

import itertools
import math
import random
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fastmmd
from fastmmd import kernels

from . import formulas, inputs, regimes, rivals
from .case import Case
from .formulas import Textbook

SINGLE_OPS = ("mmd2", "cmmd", "cached cmmd", "hsic", "cka", "gram")
BATCH_OPS = ("batched mmd2", "kernel_score")
OPS = SINGLE_OPS + BATCH_OPS
WITH_BANDWIDTHS = (kernels.Gaussian, kernels.Laplace, kernels.Matern, kernels.RationalQuadratic)
KERNELS: tuple[Any, ...] = (*WITH_BANDWIDTHS, kernels.Energy, kernels.Polynomial, kernels.Linear)
BANDWIDTHS = ("one", "several", "median", "ladder")
ROWS, FEATURES = (16, 8192), (1, 4096)
BATCH, BATCH_ROWS, BATCH_FEATURES = (10, 200_000), (1, 400), (1, 50_000)
MOST_NUMBERS = 1 << 25  # in a batch's sets, and in its gram matrices
TARGET, MEAN_TARGET = 1.2, 2.5
EAGER_ENTRIES = 7e8  # of gram matrices, each of which eager autograd keeps several copies of


def _log_uniform(source: random.Random, low: int, high: int) -> int:
    return round(math.exp(source.uniform(math.log(low), math.log(high))))


def _kernel_for(kind: Any, bandwidths: str, rows: Tensor) -> Textbook:
    """Given bandwidths suit the data: one at their spread, or the paper's seven around it."""
    squares = (rows - rows.mean(0)).square().sum(1)
    spread = float(f"{math.sqrt(squares.mean()):.2g}")
    given = {"one": spread, "several": tuple(spread * sigma / 16 for sigma in fastmmd.PAPER_SIGMAS)}
    kernel = kind(given.get(bandwidths, bandwidths)) if kind in WITH_BANDWIDTHS else kind()
    return Textbook(kernel, 4 * squares.max().item())


def draw_case(
    op: str, source: random.Random, device: torch.device, images: Path | None, most_rows: int = ROWS[1]
) -> Case:
    rows, features = _log_uniform(source, ROWS[0], most_rows), _log_uniform(source, *FEATURES)
    kind, bandwidths, data = source.choice(KERNELS), source.choice(BANDWIDTHS), source.choice(inputs.KINDS)
    x_features = _log_uniform(source, *FEATURES)
    first_seed = source.randrange(1 << 30)
    kind = kernels.Energy if op == "cmmd" else kind  # the default for two draws, as in the README

    def make(seed: int) -> tuple[Tensor, ...]:
        a, b = inputs.two_sets(data, rows * (2 if op == "cmmd" else 1), features, first_seed + seed, images)
        made: tuple[Tensor, ...] = (a, b)
        if op in ("hsic", "cka"):
            made = inputs.two_sets(data, rows, x_features, first_seed + seed, images)[0], b
        elif "cmmd" in op:
            y = regimes.conditions("dense", rows, seed)
            made = a[:rows], y if op == "cmmd" else rivals.without_subnormals(fastmmd.cmmd_weights(y)), b
        return tuple(tensor.to(device) for tensor in made)

    sample = inputs.two_sets(data, min(rows, 512), features, first_seed, images)[1]
    textbook = _kernel_for(kind, bandwidths, sample)
    kernel, pairs = textbook.kernel, rows * rows
    ours: Any
    rival: Any
    # The products that the problem needs: symmetric blocks once, and the gradient of the last input.
    if op == "mmd2":
        ours = partial(fastmmd.mmd2, kernel=kernel)
        rival = textbook.mmd2
        flops = 8 * pairs * features * (not textbook.linear)
    elif op == "cmmd":
        ours = partial(fastmmd.cmmd, draws=2)
        rival = textbook.cmmd_with_two_draws
        flops = 15 * pairs * features + 4 * rows**3  # Float64 counts twice.
    elif op == "cached cmmd":
        ours = partial(_cached_cmmd, kernel=kernel)
        rival = textbook.cached_cmmd
        flops = (2 if textbook.linear else 8) * pairs * features
    elif op == "gram":
        ours = partial(fastmmd.gram, kernel=kernel)
        rival = textbook.gram
        flops = 4 * pairs * features
    else:
        of_x = _kernel_for(
            kind, bandwidths, inputs.two_sets(data, min(rows, 512), x_features, first_seed, images)[0]
        )
        ours = partial(getattr(fastmmd, op), kernel=of_x.kernel, y_kernel=kernel)
        rival = partial(formulas.dependence, (of_x, textbook), op == "cka")
        flops = pairs * (x_features + 3 * features)
        flops = min(flops, 4 * rows * x_features * features) if textbook.linear else flops
    label = f"{op}, {kind.__name__}" + (f", {bandwidths}" if kind in WITH_BANDWIDTHS else "")
    label += f", against {x_features} features" if op in ("hsic", "cka") else ""
    terms = {"several": 7, "ladder": 5}.get(bandwidths, 1) if kind in WITH_BANDWIDTHS else 1
    eager_fits = 3 * pairs * terms < EAGER_ENTRIES
    target = 1 if op == "gram" and textbook.linear else TARGET  # That rival is one matrix product.
    return Case(
        label, rows, features, data, make, ours, rival, flops, True, target=target, eager_fits=eager_fits
    )


def draw_batch(
    op: str,
    source: random.Random,
    device: torch.device,
    images: Path | None,
    most_numbers: int = MOST_NUMBERS,
) -> Case:
    """Sizes are drawn until they fit. Half the scores take their default kernel, and a quarter the CRPS."""
    scored = op == "kernel_score"
    kind, data = source.choice(KERNELS), source.choice(inputs.KINDS)
    bandwidths = source.choice(BANDWIDTHS[:2] if scored else BANDWIDTHS)
    default, crps = (scored and source.random() < 0.5 for _ in range(2))
    kind = kernels.Energy if default else kind
    while True:
        batch, features = _log_uniform(source, *BATCH), _log_uniform(source, *BATCH_FEATURES)
        n, m = (_log_uniform(source, *BATCH_ROWS) for _ in range(2))
        n, m, features = (1, max(2, m), 1 if default and crps else features) if scored else (n, m, features)
        if batch * (n + m) * max(features, n + m) <= most_numbers:
            break
    first_seed = source.randrange(1 << 30)

    def make(seed: int) -> tuple[Tensor, ...]:
        a, b = inputs.two_sets(data, batch * max(n, m), features, first_seed + seed, images)
        a, b = a[: batch * n].clone().to(device), b[: batch * m].clone().to(device)
        return (a, b.view(m, batch, -1)) if scored else (a.view(batch, n, -1), b.view(batch, m, -1))

    textbook = _kernel_for(kind, bandwidths, inputs.two_sets(data, 128, features, first_seed, images)[1])
    name = "kernel_score" if scored else "mmd2"
    others: dict[str, Any] = {}
    if kind not in (kernels.Linear, kernels.Polynomial) and (features <= 32 or n + m <= 32):
        others["differences"] = getattr(textbook._replace(direct=True), name)
    if scored and kind is kernels.Energy and features == 1:
        others["sorted"] = formulas.sorted_crps
    too_large = "differences" in others and batch * (n + m) ** 2 * features > 8 * MOST_NUMBERS
    label = f"{op}, {kind.__name__}" + (f", {bandwidths}" if kind in WITH_BANDWIDTHS else "")
    return Case(
        op=label,
        rows=m,
        features=features,
        data=data,
        inputs=make,
        ours=partial(getattr(fastmmd, name), kernel=textbook.kernel, batch_dims=1),
        textbook=getattr(textbook, name),
        flops=batch * features * ((n + m) ** 2 + 2 * m * (n + m)) * (not textbook.linear),
        gradient=True,
        target=TARGET,
        batch=(batch, n),
        formulas=others,
        left_out={"differences, eager": "its differences would not fit in memory"} if too_large else {},
    )


def _cached_cmmd(x: Tensor, weights: Tensor, x_gen: Tensor, **options: Any) -> Tensor:
    return fastmmd.cmmd(x, None, x_gen, weights=weights, **options)


def draw(
    seed: int, count: int, device: torch.device, images: Path | None = None, most_rows: int = ROWS[1]
) -> list[Case]:
    """The ops take turns. All else is drawn, sizes log-uniformly."""
    source = random.Random(seed)
    return [
        draw_batch(op, source, device, images, min(MOST_NUMBERS, most_rows**2))
        if op in BATCH_OPS
        else draw_case(op, source, device, images, most_rows)
        for op in itertools.islice(itertools.cycle(OPS), count)
    ]
