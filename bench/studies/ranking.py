"""The GMMN-DP paper's Table 1, by `python -m fastmmd rank` on the trainer's runs for CIFAR-10.

GMMN-DP gets a wide first layer and few images, so that two cores can reach the paper's regime, where the
generator all but reproduces its training set. Finished runs in --out are kept.
"""

import argparse
import contextlib
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fastmmd
import fastmmd_train
from fastmmd.__main__ import main as command
from fastmmd.features import Extractor
from fastmmd_train._datasets import load_dataset
from fastmmd_train._pictures import save_labelled_rows
from fastmmd_train._run_folder import holds_run, read_metrics
from fastmmd_train._sampling import Sampler

from ..report import table
from .common import arguments, write_report

BANDWIDTHS = (0.0, 0.08, 0.15)
STAGES = (8, 4, 2, 1)  # GMMN-DP is looked at after its steps over each of these


def trained(args: argparse.Namespace, name: str, steps: int, **settings: Any) -> Path:
    run = args.out / f"run-{name}"
    if len(read_metrics(run)) < steps or not (run / "samples.png").exists():
        shared = {"steps": steps, "limit": args.limit, "preset": args.preset, "vae_steps": args.vae_steps}
        config = fastmmd_train.Config("cifar10", args.cifar10, run, **shared, **settings)
        fastmmd_train.train(config, resume=holds_run(run))
    return run


def rms(first: Tensor, second: Tensor) -> float:
    return ((first.float() - second) / 127.5).square().mean().sqrt().item()


def stages(args: argparse.Namespace) -> str:
    """Keeps the samples of the first and last, and gives each one's distance from its training images."""
    kept = args.out / "stages.json"
    lines = json.loads(kept.read_text()) if kept.exists() else []
    for share in STAGES[len(lines) :]:
        steps = max(1, args.steps // share)
        sampler = Sampler.open(trained(args, "gmmn-dp", steps, widths=args.widths), "cpu")
        originals = load_dataset(sampler.config).images[sampler.draw(args.count, 0.0, 0).sources]
        samples = [sampler.sample(args.count, bandwidth) for bandwidth in BANDWIDTHS]
        for bandwidth, images in zip(BANDWIDTHS, samples, strict=True):
            if share == 1 or (share == STAGES[0] and bandwidth != BANDWIDTHS[1]):
                save(args, f"GMMN-DP{' early' * (share > 1)} h={bandwidth:g}", images)
        lines.append([steps, *(rms(images, originals) for images in samples), rms(samples[-1], samples[0])])
        kept.write_text(json.dumps(lines))
    return table(["step", *(f"RMS at h = {h:g}" for h in BANDWIDTHS), "moved by h = 0.15"], lines)


def scale_of_codes(run: Path) -> str:
    codes = Sampler.open(run, "cpu").codes
    spacing = fastmmd.nearest(codes, codes, k=2).distances[:, 1].median()
    return (
        f"The codes have a deviation of {codes.std():.2f}, and {(codes.abs() < 3).float().mean():.1%} lie in "
        f"[−3, 3]. A code's nearest neighbour is {spacing:.1f} away, and h = 0.15 moves it by "
        f"{0.15 * codes.shape[1] ** 0.5:.1f}. "
        f"{(codes.std(0) < 0.2).sum()} dimensions have a deviation under 0.2."
    )


def by_bandwidth(args: argparse.Namespace, run: Path) -> str:
    """On half as many samples."""
    sampler, count = Sampler.open(run, "cpu"), args.count // 2
    originals = load_dataset(sampler.config).images[sampler.draw(count, 0.0, 0).sources]
    extractor, lines = (
        Extractor(args.features, model=args.model if args.features == "inception" else None),
        [],
    )
    for bandwidth in BANDWIDTHS:
        logits = extractor.extract(samples := sampler.sample(count, bandwidth)).logits
        score = None if logits is None else "{:.2f} ± {:.2f}".format(*fastmmd.inception_score(logits))
        lines.append([bandwidth, rms(samples, originals), score])
    return table(["h", "RMS", "Inception Score"], lines)


def save(args: argparse.Namespace, name: str, images: Tensor, folder: str = "models") -> Path:
    (args.out / folder).mkdir(exist_ok=True)
    np.save(path := args.out / folder / f"{name}.npy", images.numpy())
    return path


def sections(args: argparse.Namespace) -> Iterator[str]:
    yield stages(args)
    yield scale_of_codes(args.out / "run-gmmn-dp")
    means = trained(args, "means", max(1, args.steps // 2), widths=args.widths, partition="vae-means")
    yield from ("With the posterior's means as codes:", scale_of_codes(means), by_bandwidth(args, means))
    for name, steps, settings in (
        ("GMMN", args.steps // 3, {"loss": "mmd"}),
        ("sharp", args.steps // 8, {"recipe": "sharp", "encoder": args.encoder}),
    ):
        run = trained(args, name.lower(), max(1, steps), **settings)
        save(args, name, fastmmd_train.sample(run, args.count))
    data = load_dataset(Sampler.open(run, "cpu").config)
    held_out = data.held_out[
        torch.randperm(len(data.held_out), generator=torch.Generator().manual_seed(0))[: args.count]
    ]
    reference, train = save(args, "held-out", held_out, "real"), save(args, "train", data.images, "real")
    models = [*sorted((args.out / "models").iterdir()), train]
    save_labelled_rows(
        args.out / "samples.png",
        [(path.stem.replace("GMMN-", ""), torch.from_numpy(np.load(path))) for path in models],
        12,
        "",
    )
    flags = ["--features", args.features, *(["--model", args.model] if args.features == "inception" else [])]
    flags += ["--train", train, "--format", "markdown", "--plot", args.out / "copies.png"]
    with contextlib.redirect_stdout(output := io.StringIO()):
        command(list(map(str, ["rank", reference, *models, *flags])))
    yield re.sub(r"\S*/(models/|(?=real/))|\.npy", "", output.getvalue())


def main(argv: list[str] | None = None) -> None:
    parser = arguments("ranking", __doc__, "cifar10")
    parser.add_argument("--steps", type=int, default=12_000, help="the other runs take fixed shares of them")
    parser.add_argument("--widths", type=int, nargs="+", default=[1024, 64, 32], help="of GMMN-DP")
    parser.add_argument("--preset", default="small")
    parser.add_argument("--vae-steps", type=int)
    parser.add_argument("--encoder", help="of the sharp recipe")
    parser.add_argument("--limit", type=int, default=2048, help="training images")
    parser.add_argument("--count", type=int, default=2000, help="samples of each model")
    parser.add_argument("--features", default="inception")
    parser.add_argument("--model", default="timm/inception_v3.tv_in1k", help="Inception's weights")
    write_report(sections, parser.parse_args(argv))


if __name__ == "__main__":
    main()
