"""Save the features of a set of images, for the other commands to take in its place."""

import argparse
from pathlib import Path

from .._readers.saved_features import Features, load_features, save_features
from . import sets as reading
from .toolkit import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("set", metavar="SET", type=Path, help="a folder or an array of images")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.npz")
    reading.add_reading_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if args.out.suffix.lower() != ".npz" or not args.out.parent.is_dir():
        raise ValueError(f"--out {args.out} must end in .npz, and be in a folder that exists")
    if args.out.exists() and load_features(args.out) is None:
        raise FileExistsError(f"--out {args.out} exists, and is not a file of features; name another")
    if not args.model:
        args.features = args.features or "dinov2"
    (loaded,) = reading.load_sets([args.set], args)
    if loaded.origin is None or not loaded.has_pictures:
        raise ValueError(f"{args.set} holds no images, so it has no features to make")
    rows = loaded.rows.flatten(1).cpu()
    numbers = {file: place for place, file in enumerate(dict.fromkeys(loaded.files or ()))}
    places = [numbers[file] for file in loaded.files] if loaded.files else list(range(len(rows)))
    save_features(args.out, Features(rows, loaded.logits, loaded.origin, places))
    shape = f"{len(rows):,} × {rows.shape[1]:,}"
    print(f"wrote {printable(args.out)}: {shape} features of {reading.features_note([loaded])}")
