"""The command line."""

import argparse
import typing
from pathlib import Path
from typing import Any

from fastmmd._cli.toolkit import Parser, one_line_errors

from . import Config, evaluate, interpolate, sample, train
from ._config import DATASETS, DEFAULTS, FIELDS, flag


def _add_settings(parser: argparse.ArgumentParser) -> None:
    for name, field in list(FIELDS.items())[1:]:
        default = "" if DEFAULTS[name] is None else f" (default: {DEFAULTS[name]})"
        options: dict[str, Any] = {"help": field.metadata["help"] + default}
        if field.type is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif typing.get_origin(field.type) is tuple:
            options |= {"type": typing.get_args(field.type)[0], "nargs": "+", "metavar": "N"}
        elif field.type in (int, float):
            options |= {"type": field.type, "metavar": "N"}
        else:
            options["choices"] = field.metadata.get("choices")
        parser.add_argument(flag(name), **options)
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint, with its settings")
    parser.add_argument("--overwrite", action="store_true", help="replace the run in --out")


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="python -m fastmmd_train", description="Train and use a GMMN-DP image generator.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name in DATASETS:
        _add_settings(commands.add_parser(name, help=f"train on {name.replace('images', 'your own images')}"))

    def on_run(name: str, text: str, picture: str = "") -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=text, argument_default=argparse.SUPPRESS)
        command.add_argument("run", metavar="RUN", type=Path, help="a run folder")
        command.add_argument("--seed", type=int)
        command.add_argument("--device")
        if picture:
            command.add_argument("--out", type=Path, help=f"a .png, .npz or folder (default: RUN/{picture})")
        return command

    command = on_run("sample", "draw images from a run", "sample.png")
    command.add_argument("--count", type=int, help="default: 64")
    command.add_argument("--bandwidth", type=float, help="h of the KDE over the codes (default: the run's)")
    command.add_argument("--label", help="a class, for --recipe sharp or --partition labels or kmeans")
    command = on_run("interpolate", "sweep four code dimensions, and go between codes", "interpolation.png")
    command.add_argument("--dimension", type=int, help="default: the four that change the image most")
    command.add_argument("--frames", type=int, help="default: 10")
    command = on_run("evaluate", "score a run against held-out images")
    command.add_argument("--count", type=int, help="samples a row (default: 1,000 on CPU, 10,000 on CUDA)")
    command.add_argument("--bandwidths", type=float, nargs="+", help="default: 0 0.08 0.15 0.3")
    command.add_argument("--features", nargs="+", help="as in rank (default: dinov2 inception pixels)")
    command.add_argument("--model", help="other weights for dinov2, or without that for inception")
    command.add_argument("--data", help="the training data, if they have moved")
    command.add_argument("--held-out", help="real images to score against, in place of the run's")
    return parser


def _run(command: str, options: dict[str, Any]) -> None:
    if command in DATASETS:
        switches = {name: options.pop(name) for name in ("resume", "overwrite")}
        train(Config(dataset=command, **options), **switches)
        return
    from ._pictures import check_destination, save_images

    run = options.pop("run")
    if command == "evaluate":
        evaluate(run, **options)
        out = run / "evaluation.md"
        print(out.read_text(encoding="utf-8").partition("![")[0])
    elif command == "sample":
        out = options.pop("out", run / "sample.png")
        check_destination(out, options.get("count", 64))
        save_images(out, sample(run, **options))
    else:
        out = options.pop("out", run / "interpolation.png")
        rows = interpolate(run, **options)
        save_images(out, rows.flatten(0, 1), rows.shape[1])
    print(f"wrote {out}")


def main(argv: list[str] | None = None) -> None:
    options = vars(_parser().parse_args(argv))
    with one_line_errors("train", "lower --preset, --widths, --batch-size or --limit, or --no-resident"):
        _run(options.pop("command"), options)


if __name__ == "__main__":
    main()
