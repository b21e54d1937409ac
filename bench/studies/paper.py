"""Reproduces the GMMN-DP paper's experiments, and compares the features recipe at equal time.

Finished runs in --out are kept, so the command can be stopped and given again.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

import fastmmd_train
from fastmmd_train import Config
from fastmmd_train._datasets import load_dataset
from fastmmd_train._evaluation import BANDWIDTHS
from fastmmd_train._pictures import save_images, smoothed
from fastmmd_train._run_folder import holds_run, read_metrics
from fastmmd_train._sampling import Sampler

from ..report import table
from .common import arguments, write_report

IMAGES = 300 * 64
SHOWN = 12
SCORES = {"mode_count": "mode count", "rrke": "RRKE", "frechet": "Fréchet", "precision": "precision"}
SCORES |= {"coverage": "coverage"}


def train(args: argparse.Namespace, dataset: str, name: str, steps: int, **settings: Any) -> Path:
    run = args.out / f"{dataset}-{name}"
    if len(read_metrics(run)) < steps or not (run / "samples.png").exists():
        settings |= {"data": getattr(args, dataset), "preset": args.preset, "vae_steps": args.vae_steps}
        config = Config(dataset=dataset, out=run, steps=steps, limit=IMAGES, **settings)
        fastmmd_train.train(config, resume=holds_run(run))
    return run


def seconds(run: Path) -> float:
    return sum(record["seconds_per_step"] for record in read_metrics(run))


def score_table(args: argparse.Namespace, runs: dict[str, tuple[Path, Any]], features: list[str]) -> str:
    """Each run at its bandwidths; the last one also gives the yardsticks."""
    lines = []
    for index, (name, (run, bandwidths)) in enumerate(runs.items()):
        report = fastmmd_train.evaluate(run, count=args.count, bandwidths=bandwidths, features=features)
        for row in report["rows"]:
            if row["source"] == "generator" or index == len(runs) - 1:
                cells = [name if row["source"] == "generator" else row["source"], row["bandwidth"]]
                cells += [row["pixels"][key] for key in SCORES]
                cells += [row.get(space, {}).get("frechet") for space in features]
                lines.append([*cells, *row["novelty"].values()])
    header = ["images", "h", *SCORES.values(), *(f"{space} Fréchet" for space in features)]
    return table([*header, "distance ratio", "own image"], lines)


def rms(run: Path) -> float:
    """From samples at h = 0 to the training images that gave them their codes, on [-1, 1]."""
    sampler = Sampler.open(run, None)
    codes, noise, sources = sampler.draw(2000, 0.0, 0)
    samples = sampler.render(sampler.generator, codes, noise)
    originals = load_dataset(sampler.config).images[sources]
    return ((samples.float() - originals) / 127.5).square().mean().sqrt().item()


def comparison_grid(path: Path, runs: list[Path]) -> str:
    """A row for each run, then the last one's VAE decoder, on the same draws."""
    sampler = Sampler.open(runs[-1], None)
    assert sampler.decoder is not None
    rows = [fastmmd_train.sample(run, SHOWN) for run in runs]
    rows += [sampler.render(sampler.decoder, sampler.draw(SHOWN, None, 0).codes)]
    save_images(path, torch.cat(rows), SHOWN)
    return f"![Rows: {', '.join(run.name for run in runs)}, VAE decoder]({path.name})"


def interpolations(path: Path, run: Path) -> str:
    save_images(path, fastmmd_train.interpolate(run, frames=SHOWN)[[0, 1, 4, 5]].flatten(0, 1), SHOWN)
    return f"![Two sweeps of one dimension, and two paths between codes]({path.name})"


def loss_against_quality(args: argparse.Namespace) -> str:
    """Trains the main CIFAR-10 run in stages, which changes nothing in it, and scores each."""
    kept = args.out / "stages.json"
    stages = json.loads(kept.read_text()) if kept.exists() else []
    for steps in [max(1, args.steps >> shift) for shift in range(5, -1, -1)][len(stages) :]:
        run = train(args, "cifar10", "gmmn-dp", steps)
        pixels = fastmmd_train.evaluate(run, count=args.count, bandwidths=[0.15], features=[])["rows"][0][
            "pixels"
        ]
        recent = [record["loss"] for record in read_metrics(run)[-50:]]
        stages.append([steps, sum(recent) / len(recent), rms(run), pixels["frechet"], pixels["rrke"]])
        kept.write_text(json.dumps(stages))
    return table(["step", "loss", "RMS at h = 0", "pixel Fréchet", "RRKE"], stages)


def features_run(args: argparse.Namespace, budget: float) -> Path:
    """Trains in ever shorter stretches, so as to end just within `budget` seconds."""
    steps = max(1, args.steps // 40)
    while True:
        run = train(args, "cifar10", "features", steps, recipe="features", encoder=args.encoder)
        done, spent = len(read_metrics(run)), seconds(run)
        if (more := int(0.8 * (budget - spent) * done / spent)) < max(1, done / 100):
            return run
        steps = done + more


def sections(args: argparse.Namespace) -> Iterator[str]:
    yield f"`{args.preset}` preset, {args.steps:,} steps (MNIST: half), scored on {args.count:,} samples."
    yield from ("## Loss against quality", loss_against_quality(args))
    ours = train(args, "cifar10", "gmmn-dp", args.steps)
    better = features_run(args, seconds(ours))
    plain = train(args, "cifar10", "gmmn", args.steps, loss="mmd")
    shuffled = train(args, "cifar10", "random", args.steps, partition="random")

    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="CMMD²")
    for name, run in (("VAE partition", ours), ("random partition", shuffled)):
        axes.plot(*smoothed(read_metrics(run)), label=name)
    axes.legend()
    figure.savefig(args.out / "partitions.png")
    rows = [(run.name, len(read_metrics(run)), seconds(run), rms(run)) for run in (ours, shuffled, better)]
    yield from ("## Runs", table(["run", "steps", "seconds", "RMS at h = 0"], rows))
    yield "![Loss under each partition](partitions.png)"

    runs = {"GMMN": (plain, [0.15]), "random partition": (shuffled, [0.15])}
    runs |= {"features recipe": (better, [0.15]), "GMMN-DP": (ours, list(BANDWIDTHS))}
    yield from ("## CIFAR-10", comparison_grid(args.out / "cifar10.png", [plain, shuffled, better, ours]))
    yield interpolations(args.out / "cifar10-interpolation.png", ours)
    yield score_table(args, runs, args.features)

    plain = train(args, "mnist", "gmmn", args.steps // 2, loss="mmd")
    ours = train(args, "mnist", "gmmn-dp", args.steps // 2)
    yield from ("## MNIST", comparison_grid(args.out / "mnist.png", [plain, ours]))
    yield interpolations(args.out / "mnist-interpolation.png", ours)
    yield score_table(args, {"GMMN": (plain, [0.3]), "GMMN-DP": (ours, [0.0, 0.3])}, [])


def main(argv: list[str] | None = None) -> None:
    parser = arguments("paper", __doc__, "mnist", "cifar10")
    parser.add_argument("--preset", default="small")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--vae-steps", type=int)
    parser.add_argument("--count", type=int, default=500, help="samples for each score")
    parser.add_argument("--features", nargs="*", default=["dinov2"], help="networks that score CIFAR-10")
    parser.add_argument("--encoder", help="of the features recipe")
    write_report(sections, parser.parse_args(argv))


if __name__ == "__main__":
    main()
