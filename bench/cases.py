"""The op benchmarks: what is computed, on which inputs, and by whom."""

import functools
import importlib.util
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

import fastmmd
from fastmmd.data import as_images, load_array

from . import regimes, rivals

Function = Callable[..., Any]


@dataclass(frozen=True)
class Case:
    op: str
    rows: int
    features: int
    data: str
    inputs: Callable[[int], tuple[Tensor, ...]]  # by seed; a gradient is taken in the last one
    ours: Function
    textbook: Function | None
    flops: float  # of the products that the problem needs
    gradient: bool = False
    graphed: bool = False
    target: float | None = None  # over the fastest rival, or over `versus`
    versus: str | None = None
    most_ms: float | None = None
    packages: dict[str, tuple[str, Function]] = field(default_factory=dict)  # name: (module, function)
    note: str = ""

    @property
    def name(self) -> str:
        work = "value and gradient" if self.gradient else "value"
        return (
            f"{self.op}, {self.rows} × {self.features}, {self.data}, {work}" + ", CUDA graph" * self.graphed
        )

    def contenders(self, compiled: bool = True) -> tuple[dict[str, Function], list[str]]:
        """Who runs, and the rivals that are not installed."""
        running, absent = {"fastmmd": self.ours}, []
        if self.textbook is not None:
            running["eager"] = self.textbook
            if compiled:
                torch.compiler.reset()
                running["torch.compile"] = torch.compile(self.textbook, dynamic=False)
        for name, (module, function) in self.packages.items():
            if importlib.util.find_spec(module):
                running[name] = function
            else:
                absent.append(name)
        return running, absent

    def call(self, function: Function, inputs: tuple[Tensor, ...]) -> tuple[Any, ...]:
        if not self.gradient:
            return (function(*inputs),)
        leaf = inputs[-1].detach().requires_grad_()
        value = function(*inputs[:-1], leaf)
        return value.detach(), *torch.autograd.grad(value, leaf, torch.ones_like(value))


@functools.cache
def _photographs(path: Path | None) -> Tensor:
    """32×32 colour images in [−1, 1]: those in `path`, or crops of the two photographs in scikit-learn."""
    if path is not None:
        images = as_images(load_array(path / "train.npz" if path.is_dir() else path, prefer="images"))
        return adaptive_avg_pool2d(images.permute(0, 3, 1, 2).expand(-1, 3, -1, -1) / 127.5 - 1, 32)
    from sklearn.datasets import load_sample_images

    photos = torch.from_numpy(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 127.5 - 1
    return photos.unfold(2, 32, 5).unfold(3, 32, 5).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)


class Catalogue:
    def __init__(self, device: torch.device, images: Path | None = None) -> None:
        self.device, self.images = device, images

    def sets(self, data: str, rows: int, features: int, seed: int) -> tuple[Tensor, Tensor]:
        if data == "random":
            source = torch.Generator(self.device).manual_seed(seed)
            a, b = (torch.randn(rows, features, generator=source, device=self.device) for _ in range(2))
            return a, b + 0.1
        photos = _photographs(self.images)
        order = torch.randperm(len(photos), generator=torch.Generator().manual_seed(seed))
        chosen = photos[order[torch.arange(2 * rows) % len(photos)]]
        chosen = chosen if features % 3 == 0 else chosen.mean(1, keepdim=True)
        flat = adaptive_avg_pool2d(chosen, math.isqrt(features // chosen.shape[1])).flatten(1).to(self.device)
        return flat[:rows], flat[rows:]

    def mmd2(
        self, rows: int, features: int, data: str = "random", gradient: bool = True, **options: Any
    ) -> Case:
        packages: dict[str, tuple[str, Function]] = {}
        # Neither uses matrix products for all bandwidths at once, so they are far behind at large n²D.
        if data == "random" and rows * rows * features <= (
            1 << 34 if self.device.type == "cuda" else 1 << 30
        ):
            packages = {
                "KeOps": ("pykeops", rivals.keops_mmd2),
                "GeomLoss": ("geomloss", rivals.geomloss_mmd2),
            }
        inputs = functools.partial(self.sets, data, rows, features)
        flops = 4 * rows * rows * features * (1 + gradient)
        return Case(
            "mmd2",
            rows,
            features,
            data,
            inputs,
            fastmmd.mmd2,
            rivals.mmd2,
            flops,
            gradient,
            packages=packages,
            **options,
        )

    def cmmd(
        self,
        kind: str,
        cached: bool,
        data: str = "random",
        gradient: bool = True,
        shape: tuple[int, int] = (64, 3072),
        **options: Any,
    ) -> Case:
        rows, features = shape

        def inputs(seed: int) -> tuple[Tensor, ...]:
            x, x_gen = self.sets(data, rows, features, seed)
            y = regimes.conditions(kind, rows, seed).to(self.device)
            return x, fastmmd.cmmd_weights(y) if cached else y, x_gen

        def with_weights(x: Tensor, weights: Tensor, x_gen: Tensor, **how: Any) -> Tensor:
            return fastmmd.cmmd(x, None, x_gen, weights=weights, **how)

        ours, textbook = (with_weights, rivals.cached_cmmd) if cached else (fastmmd.cmmd, rivals.cmmd)
        flops = 4 * rows * (rows if kind == "dense" else 1) * features * (1 + gradient)
        op = f"cmmd, {'cached ' * cached}{kind} W"
        return Case(op, rows, features, data, inputs, ours, textbook, flops, gradient, **options)  # type: ignore[arg-type]

    def weights(self, systems: int, gradient: bool = False, **options: Any) -> Case:
        def inputs(seed: int) -> tuple[Tensor, ...]:
            return (0.15 * self.sets("random", systems * 64, 64, seed)[0].view(systems, 64, 64),)

        ours = functools.partial(fastmmd.cmmd_weights, batch_dims=1)
        flops = systems * 64**3 * (1 + 1 / 3 + 4) * (1 + gradient)
        return Case(
            f"cmmd_weights, {systems} systems",
            64,
            64,
            "random",
            inputs,
            ours,
            rivals.cmmd_weights,
            flops,
            gradient,
            **options,
        )

    def gram(self, rows: int, features: int, gradient: bool) -> Case:
        inputs = functools.partial(self.sets, "random", rows, features)
        flops = 2 * rows * rows * features * (1 + gradient)
        return Case(
            "rbf_gram", rows, features, "random", inputs, fastmmd.rbf_gram, rivals.gram, flops, gradient
        )

    def rke(self, rows: int, **options: Any) -> Case:
        def inputs(seed: int) -> tuple[Tensor, ...]:
            return self.sets("random", rows, 384, seed)[:1]

        ours, textbook = (functools.partial(function, sigma=20.0) for function in (fastmmd.rke, rivals.rke))
        packages = {"rke-score": ("rke_score", lambda a: rivals.rke_score(a[: rows // 10], 20.0))}
        note = f"rke-score is timed on {rows // 10:,} rows, a hundredth of the pairs."
        return Case(
            "rke",
            rows,
            384,
            "random",
            inputs,
            ours,
            textbook,
            rows * rows * 384,
            packages=packages,
            note=note,
            **options,
        )

    def test(self, rows: int, **options: Any) -> Case:
        def ours(a: Tensor, b: Tensor, **how: Any) -> Tensor:
            return torch.tensor(fastmmd.mmd_test(a, b, sigmas=40.0, seed=0, **how).statistic)

        packages: dict[str, tuple[str, Function]] = {
            "alibi-detect": (
                "alibi_detect",
                functools.partial(rivals.alibi_test, sigma=40.0, permutations=99),
            ),
            "hyppo": ("hyppo", functools.partial(rivals.hyppo_test, sigma=40.0, permutations=9)),
        }
        note = "In `mmd_test`, fastmmd takes 999 permutations, alibi-detect only 99 and hyppo only 9."
        inputs, flops = functools.partial(self.sets, "random", rows, 784), 4 * rows * rows * (784 + 1000)
        return Case(
            "mmd_test",
            rows,
            784,
            "random",
            inputs,
            ours,
            None,
            flops,
            packages=packages,
            note=note,
            **options,
        )

    def quick(self) -> list[Case]:
        first = [self.cmmd(kind, True) for kind in ("dense", "diagonal")]
        return [*first, self.mmd2(1024, 768), self.weights(100), self.gram(512, 64, False)]

    def full(self) -> list[Case]:
        """Cases with a target come first, in case time runs out."""
        if self.device.type == "cuda":
            cases = [
                self.cmmd("dense", True, target=10, versus="eager"),
                self.cmmd("dense", True, graphed=True, target=2, versus="torch.compile", most_ms=0.025),
                self.weights(781, target=2),
                *(self.mmd2(16_384, features, target=2) for features in (64, 768, 3072)),
                *(self.mmd2(4096, 768, "images"), self.mmd2(16_384, 3), self.cmmd("diagonal", True)),
            ]
        else:
            shapes = ((64, 3072), (1024, 3072), (4096, 64), (4096, 768))
            cases = [self.mmd2(*shape, data, target=1.5) for shape in shapes for data in ("random", "images")]
            cases += [
                self.cmmd(kind, True, data, target=1.5)
                for kind in ("dense", "diagonal")
                for data in ("random", "images")
            ]
            cases += [self.weights(781), self.mmd2(2048, 3)]
        return [
            *cases,
            self.rke(10_000, target=1.5, versus="torch.compile"),
            self.test(2000, target=5),
            *(self.cmmd(kind, False) for kind in ("dense", "diagonal")),
            *(self.cmmd("dense", True, gradient=False), self.cmmd("dense", True, shape=(512, 768))),
            *(self.mmd2(64, 16), self.mmd2(1024, 3072, gradient=False), self.mmd2(2048, 64, gradient=False)),
            *(self.gram(64, 3072, False), self.gram(2048, 256, False), self.gram(2048, 256, True)),
            self.weights(100, gradient=True),
        ]
