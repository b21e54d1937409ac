"""The trainer's recipes at equal wall time. A run that is already in the output folder is not repeated."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from sklearn.neural_network import MLPClassifier
from torch import Tensor

import fastmmd
import fastmmd_train
from fastmmd import nearest
from fastmmd.features import Extractor
from fastmmd_train import Config
from fastmmd_train._datasets import Dataset, load_dataset
from fastmmd_train._sampling import Sampler

from ..report import table
from .common import arguments, write_report

COLUMNS = {
    "steps": "{:,.0f}",
    "Fréchet": "{:,.0f}",
    "recall": "{:.2f}",
    "mode count": "{:.1f}",
    "distance ratio": "{:.2f}",
    "own image": "{:.2f}",
}
SIDE = 8


def trained(args: argparse.Namespace, dataset: str, recipe: str, minutes: float, seed: int) -> Path:
    out = args.out / f"{dataset}-{recipe}-{minutes:g}-{seed}"
    if not (out / "samples.png").exists():
        config = Config(dataset, getattr(args, dataset), out, recipe=recipe, minutes=minutes, seed=seed)
        fastmmd_train.train(config, overwrite=True)
    return out


class Judge:
    def __init__(self, data: Dataset, count: int) -> None:
        self.images = data.images
        self.count = count
        self.extractor = Extractor("dinov2")
        held_out = data.held_out[torch.linspace(0, len(data.held_out) - 1, count).long()]
        self.scorer = fastmmd.Scorer(self.extractor(held_out))
        self.unseen = nearest(held_out, data.images)[0].median().item()

    def score(self, images: Tensor, own: Tensor | None = None) -> dict[str, float]:
        scores = self.scorer(self.extractor(images)).scores()
        distances, indices = nearest(images, self.images)
        return {
            "Fréchet": scores["frechet"],
            "recall": scores["recall"],
            "mode count": scores["mode_count"],
            "distance ratio": distances.median().item() / self.unseen,
        } | ({} if own is None else {"own image": (indices[:, 0] == own).double().mean().item()})

    def run(self, folder: Path, sketches: bool = False) -> dict[str, float]:
        sampler = Sampler.open(folder, None)
        if sketches:
            for weights in sampler.generator.get_submodule("last").parameters():
                weights.data.zero_()
        codes, noise, own = sampler.draw(self.count, None, sampler.config.seed)
        images = sampler.render(sampler.generator, codes, noise)
        scores = self.score(images, None if sampler.config.recipe == "sharp" else own)
        return scores | {"steps": 0 if sketches else sampler.step}


def row(name: str, runs: list[dict[str, float]]) -> list[str]:
    """Means, with the range of several runs."""

    def cell(key: str, form: str) -> str:
        values = [run[key] for run in runs if key in run]
        spread = f" ({form.format(min(values))}–{form.format(max(values))})" if len(values) > 1 else ""
        return form.format(sum(values) / len(values)) + spread if values else "–"

    return [name, *(cell(key, form) for key, form in COLUMNS.items())]


def draw(path: Path, panels: dict[str, Tensor]) -> None:
    figure = Figure(figsize=(3.2 * len(panels), 3.5), layout="constrained")
    for axes, (title, images) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.imshow(images.unflatten(0, (SIDE, SIDE)).transpose(1, 2).flatten(2, 3).flatten(0, 1))
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(path, dpi=110)


def digits_read(args: argparse.Namespace) -> str:
    run = trained(args, "mnist", "sharp", args.minutes, 0)
    data: Any = load_dataset(Config("mnist", args.mnist, partition="labels"))
    # No weight decay, which drives the weights of blank pixels to slow subnormal numbers.
    classifier = MLPClassifier((256,), alpha=0, early_stopping=True, n_iter_no_change=2, random_state=0)
    classifier.fit(data.images.flatten(1) / 255, data.labels)
    samples = torch.cat([fastmmd_train.sample(run, 200, label=digit, seed=digit) for digit in range(10)])
    share = classifier.score(samples.flatten(1) / 255, torch.arange(10).repeat_interleave(200))
    distances = [nearest(images, data.images)[0].median() for images in (samples, data.held_out[:2000])]
    return (
        f"MNIST: a perceptron with one hidden layer reads {share:.1%} of 2,000 samples as the digit asked "
        f"for, and {classifier.best_validation_score_:.1%} of real ones rightly. "
        f"The distance ratio is {distances[0] / distances[1]:.2f}."
    )


def sections(args: argparse.Namespace) -> Iterator[str]:
    plan = [
        ("paper", args.minutes, 1),
        ("features", args.minutes, args.seeds),
        ("sharp", args.minutes, args.seeds),
        ("sharp", args.long_minutes, 1),
    ]
    runs = {
        f"{recipe}, {minutes:g} min": [
            trained(args, "cifar10", recipe, minutes, seed) for seed in range(seeds)
        ]
        for recipe, minutes, seeds in plan
    }
    yield digits_read(args)
    data = load_dataset(Config("cifar10", args.cifar10))
    judge = Judge(data, args.count)
    rows = [row(name, [judge.run(folder) for folder in folders]) for name, folders in runs.items()]
    rows.append(row("sharp's sketches alone", [judge.run(runs[f"sharp, {args.minutes:g} min"][0], True)]))
    rows.append(row("training images", [judge.score(data.images[: args.count])]))
    yield f"CIFAR-10: {args.count} samples against as many held-out images, in DINOv2 features."
    yield table(["recipe", *COLUMNS], rows)
    panels = {name: fastmmd_train.sample(folders[0], SIDE**2) for name, folders in runs.items()}
    draw(args.out / "recipes.png", panels)
    draw(args.out / "beside-real.png", {"held-out images": data.held_out[: SIDE**2]} | panels)
    yield "![The first samples of each recipe](beside-real.png)"


def main(argv: list[str] | None = None) -> None:
    parser = arguments("recipes", __doc__, "mnist", "cifar10")
    parser.add_argument("--minutes", type=float, default=4)
    parser.add_argument("--long-minutes", type=float, default=20)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--count", type=int, default=500)
    write_report(sections, parser.parse_args(argv))


if __name__ == "__main__":
    main()
