"""`python -m fastmmd rank` on the trainer's three recipes and a copier, for CIFAR-10."""

import argparse
import contextlib
import io
from collections.abc import Iterator

import numpy as np
import torch

import fastmmd_train
from fastmmd.__main__ import main as command
from fastmmd_train._datasets import load_dataset
from fastmmd_train._sampling import Sampler

from .common import arguments, write_report

RECIPES = ("paper", "features", "sharp")


def sections(args: argparse.Namespace) -> Iterator[str]:
    sets = {}
    for recipe in RECIPES:
        run = args.out / f"run-{recipe}"
        if not (run / "samples.png").exists():
            config = fastmmd_train.Config(
                "cifar10", args.cifar10, run, recipe=recipe, minutes=args.minutes, limit=args.limit
            )
            fastmmd_train.train(config, overwrite=True)
        sets[recipe] = fastmmd_train.sample(run, args.count)
    data = load_dataset(Sampler.open(run, "cpu").config, None)
    source = torch.Generator().manual_seed(0)
    copies = data.images[torch.randperm(len(data.images), generator=source)[: args.count]]
    sets["copier"] = (copies + torch.randint(-2, 3, copies.shape, generator=source)).clamp(0, 255).byte()
    reference = data.held_out[torch.randperm(len(data.held_out), generator=source)[: 2 * args.count]]
    for name, images in {**sets, "held-out": reference, "training": data.images}.items():
        np.save(args.out / f"{name}.npy", images.numpy())

    flags = ["--train", args.out / "training.npy", "--features", args.features, "--format", "markdown"]
    paths = [args.out / f"{name}.npy" for name in ("held-out", *sets)]
    with contextlib.redirect_stdout(output := io.StringIO()):
        command(list(map(str, ["rank", *paths, *flags, "--plot", args.out / "copies.png"])))
    yield output.getvalue().replace(f"{args.out}/", "").replace(".npy", "")


def main(argv: list[str] | None = None) -> None:
    parser = arguments("ranking", __doc__, "cifar10")
    parser.add_argument("--minutes", type=float, default=1, help="of training, for each recipe")
    parser.add_argument("--limit", type=int, default=1000, help="training images")
    parser.add_argument("--count", type=int, default=200, help="samples of each model")
    parser.add_argument("--features", default="dinov2")
    write_report(sections, parser.parse_args(argv))


if __name__ == "__main__":
    main()
