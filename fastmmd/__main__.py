"""`python -m fastmmd score`, `test`, `rank` and `check`."""

import gc
import sys

import torch

from . import _progress
from ._cli import check, drift, rank, score
from ._failures import Parser, one_line_errors, print_any_character

COMMANDS = {"score": score, "test": drift, "rank": rank, "check": check}


def main(argv: list[str] | None = None) -> None:
    print_any_character()
    parser = Parser(prog="python -m fastmmd")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    try:
        torch.empty(0, device=args.device)
    except (RuntimeError, AssertionError, ImportError):
        sys.exit(f"error: --device {args.device} is not available here")
    try:
        with one_line_errors("eval", "use fewer rows, or a smaller --size"), _progress.shown(args.command):
            COMMANDS[args.command].run(args)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    gc.freeze()  # Reading a table makes many objects, and each collection would walk through all of torch.
    main()
