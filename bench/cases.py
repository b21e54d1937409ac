"""The named rows of the benchmark: those that the generator needs, and those with a public peer."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fastmmd
from fastmmd import kernels

from . import regimes, rivals
from .case import Case, Function
from .draw import TARGET
from .inputs import two_sets


class Catalogue:
    def __init__(self, device: torch.device, images: Path | None = None) -> None:
        self.device, self.images = device, images

    def sets(self, data: str, rows: int, features: int, seed: int) -> tuple[Tensor, Tensor]:
        a, b = two_sets(data, rows, features, seed, self.images)
        return a.to(self.device), b.to(self.device)

    def mmd2(
        self,
        rows: int,
        features: int,
        data: str = "random",
        gradient: bool = True,
        kernel: str = "gaussians",
        **options: Any,
    ) -> Case:
        ours: Function = fastmmd.mmd2
        textbook: Function = rivals.mmd2
        packages: dict[str, tuple[str, Function]] = {
            "KeOps": ("pykeops", partial(rivals.keops_mmd2, kernel=kernel)),
            "GeomLoss": ("geomloss", partial(rivals.geomloss_mmd2, kernel=kernel)),
        }
        if kernel == "energy":
            ours = partial(ours, kernel=kernels.Energy())
            textbook = partial(textbook, kernel=rivals.energy_gram)
        left_out = {}
        if rows * rows * features > (1 << 34 if self.device.type == "cuda" else 1 << 28):
            reasons = {"KeOps": "it uses no matrix product, and is far behind at this size"}
            reasons |= (
                {"GeomLoss": "it takes one pass for each of seven bandwidths"}
                if kernel == "gaussians"
                else {}
            )
            left_out = {name: why for name, why in reasons.items() if packages.pop(name, None)}
        op = "mmd2" + (f", {kernel}" if kernel != "gaussians" else "")
        flops = 4 * rows * rows * features * (1 + gradient)
        inputs = partial(self.sets, data, rows, features)
        return Case(
            op,
            rows,
            features,
            data,
            inputs,
            ours,
            textbook,
            flops,
            gradient,
            packages=packages,
            left_out=left_out,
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
            return x, rivals.without_subnormals(fastmmd.cmmd_weights(y)) if cached else y, x_gen

        def with_weights(x: Tensor, weights: Tensor, x_gen: Tensor, **how: Any) -> Tensor:
            return fastmmd.cmmd(x, None, x_gen, weights=weights, **how)

        ours, textbook = (with_weights, rivals.cached_cmmd) if cached else (fastmmd.cmmd, rivals.cmmd)
        if cached and kind == "diagonal":
            options["formulas"] = {"paired": rivals.paired_cmmd}
        flops = 4 * rows * (rows if kind == "dense" else 1) * features * (1 + gradient)
        op = f"cmmd, {'cached ' * cached}{kind} W"
        return Case(op, rows, features, data, inputs, ours, textbook, flops, gradient, **options)  # type: ignore[arg-type]

    def weights(self, systems: int, gradient: bool = False, **options: Any) -> Case:
        def inputs(seed: int) -> tuple[Tensor, ...]:
            return (0.15 * self.sets("random", systems * 64, 64, seed)[0].view(systems, 64, 64),)

        ours = partial(fastmmd.cmmd_weights, batch_dims=1)
        flops = systems * 64**3 * (1 + 1 / 3 + 4) * (1 + gradient)
        op = f"cmmd_weights, {systems} system{'s' * (systems > 1)}"
        return Case(op, 64, 64, "random", inputs, ours, rivals.cmmd_weights, flops, gradient, **options)

    def precision_recall(self, rows: int, **options: Any) -> Case:
        def ours(real: Tensor, generated: Tensor, **how: Any) -> Tensor:
            return torch.tensor(fastmmd.precision_recall(real, generated, **how)[:2])

        options["packages"] = {
            "prdc": ("prdc", rivals.prdc_scores),
            "torch-fidelity": ("torch_fidelity", rivals.torch_fidelity_scores),
        }
        inputs = partial(self.sets, "embedded", rows, 768)
        flops = 4 * rows * rows * 768
        return Case("precision_recall", rows, 768, "embedded", inputs, ours, None, flops, **options)

    def rke(self, rows: int, **options: Any) -> Case:
        def inputs(seed: int) -> tuple[Tensor, ...]:
            return self.sets("random", rows, 384, seed)[:1]

        ours, textbook = (partial(function, sigma=20.0) for function in (fastmmd.rke, rivals.rke))
        options["packages"] = {"rke-score": ("rke_score", lambda a: rivals.rke_score(a[: rows // 10], 20.0))}
        options["note"] = f"rke-score is timed on {rows // 10:,} rows, a hundredth of the pairs."
        return Case("rke", rows, 384, "random", inputs, ours, textbook, rows * rows * 384, **options)

    def test(self, rows: int, **options: Any) -> Case:
        def ours(a: Tensor, b: Tensor, **how: Any) -> Tensor:
            return torch.tensor(fastmmd.mmd_test(a, b, sigmas=40.0, seed=0, **how).statistic)

        options["packages"] = {
            "alibi-detect": ("alibi_detect", partial(rivals.alibi_test, sigma=40.0, permutations=99)),
            "hyppo": ("hyppo", partial(rivals.hyppo_test, sigma=40.0, permutations=9)),
        }
        options["note"] = (
            "In `mmd_test`, fastmmd takes 999 permutations, alibi-detect only 99 and hyppo only 9."
        )
        inputs = partial(self.sets, "random", rows, 784)
        flops = 4 * rows * rows * (784 + 1000)
        return Case("mmd_test", rows, 784, "random", inputs, ours, None, flops, **options)

    def statistics(self, rows: int, target: float | None = None) -> list[Case]:
        """Each beside its public implementations, or its dense formula where there is none."""

        def case(
            op: str,
            features: int,
            ours: Function,
            textbook: Function | None,
            note: str = "",
            /,
            **packages: Any,
        ) -> Case:
            inputs = partial(self.sets, "random", rows, features)
            named = {k.replace("_", "-"): v for k, v in packages.items()}
            return Case(
                op,
                rows,
                features,
                "random",
                inputs,
                ours,
                textbook,
                4 * rows * rows * features,
                target=target,
                packages=named,
                note=note,
            )

        def number(function: Function, field: str, **options: Any) -> Function:
            return lambda *sets, **how: torch.tensor(getattr(function(*sets, **options, **how), field))

        def conditional(test: Function, **options: Any) -> Function:
            return lambda a, b, **how: test(a[:, 2:], a[:, :2], b[:, 2:], **options, **how)

        kids = {
            "torchmetrics": ("torchmetrics", rivals.torchmetrics_kid),
            "torch_fidelity": ("torch_fidelity", rivals.torch_fidelity_kid),
        }
        unbiased = partial(rivals.unbiased_mmd2, kernel=partial(rivals.gram, sigmas=(8.0,)))
        hyppo = [("hyppo", partial(rivals.hyppo_hsic, sigma=8.0, permutations=count)) for count in (0, 4)]
        few = "In `hsic_test`, fastmmd takes 999 permutations and hyppo only 4."
        return [
            *(case("kid", features, number(fastmmd.kid, "value"), None, **kids) for features in (384, 2048)),
            case(
                "mmd_estimate",
                64,
                number(fastmmd.mmd_estimate, "value", sigmas=8.0),
                unbiased,
                "The rivals of `kid` and `mmd_estimate` give no error.",
            ),
            case(
                "witness",
                64,
                lambda a, b, **how: fastmmd.witness(a, b, a, sigmas=8.0, **how),
                partial(rivals.witness, sigma=8.0),
            ),
            case("hsic", 64, partial(fastmmd.hsic, sigmas=8.0, y_sigmas=8.0), None, hyppo=hyppo[0]),
            case(
                "kernel_matmul",
                384,
                lambda a, b, **how: fastmmd.kernel_matmul(
                    a, b, b[:, :32], kernel=kernels.Gaussian(20.0), **how
                ),
                lambda a, b: rivals.gram(a, b, sigmas=(20.0,)) @ b[:, :32],
                "32 vectors",
            ),
            case("cka", 512, fastmmd.cka, None, ckatorch=("ckatorch", rivals.ckatorch_cka)),
            case(
                "hsic_test",
                64,
                number(fastmmd.hsic_test, "statistic", sigmas=8.0, y_sigmas=8.0, seed=0),
                None,
                few,
                hyppo=hyppo[1],
            ),
            case(
                "cmmd_test",
                66,
                conditional(number(fastmmd.cmmd_test, "statistic"), sigmas=8.0, y_sigmas=1.0, seed=0),
                conditional(rivals.cmmd_test, sigma=8.0),
            ),
        ]

    def quick(self) -> list[Case]:
        first = [self.cmmd(kind, True) for kind in ("dense", "diagonal")]
        return [*first, self.mmd2(1024, 768), self.weights(100)]

    def gpu_targets(self) -> list[Case]:
        return [
            self.cmmd("dense", False, target=10, versus="eager"),
            self.cmmd("dense", False, graphed=True, target=2, versus="torch.compile"),
            self.cmmd("dense", True, target=10, versus="eager"),
            self.cmmd("dense", True, graphed=True, target=2, versus="torch.compile", most_ms=0.025),
            self.weights(781, target=2),
            self.weights(1, target=1),
            *(self.mmd2(16_384, features, target=2, most_megabytes=256) for features in (64, 768, 3072)),
        ]

    def full(self) -> list[Case]:
        """On a GPU, the cases with a target come first, in case time runs out."""
        cases = [
            self.cmmd("diagonal", False, "images", target=TARGET),
            self.cmmd("dense", False, "images", target=TARGET),
            self.cmmd("dense", True, "images", target=TARGET),
            self.cmmd("diagonal", True, "images", target=TARGET),
            self.weights(781, target=TARGET),
            self.mmd2(2048, 3, target=TARGET),
            self.mmd2(2048, 64, kernel="energy", target=TARGET),
            self.rke(10_000, target=TARGET),
            self.test(2000, target=5),
            *self.statistics(4000, target=2),
            self.precision_recall(10_000, target=2),
        ]
        first = self.gpu_targets() if self.device.type == "cuda" else []
        return first + [case for case in cases if case.name not in {earlier.name for earlier in first}]
