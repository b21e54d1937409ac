"""`python -m fastmmd score`, `test`, `rank`, `features` and `check`."""

import gc
from functools import partial

from tqdm import tqdm

from ._cli import check, drift, features, rank, score
from ._cli.toolkit import Parser, one_line_errors, pick_device
from ._engine.recorder import tracking

COMMANDS = {"score": score, "test": drift, "rank": rank, "features": features, "check": check}


def main(argv: list[str] | None = None) -> None:
    parser = Parser(prog="python -m fastmmd")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--device", help="default: cuda if there is one")
    args = parser.parse_args(argv)
    bar = partial(tqdm, desc=args.command, leave=False, delay=2, mininterval=0.5)
    with one_line_errors("eval", "use fewer rows, or a smaller --size"), tracking(bar):
        args.device = str(pick_device(args.device))
        COMMANDS[args.command].run(args)


if __name__ == "__main__":
    gc.freeze()  # Reading a table makes many objects, and each collection would walk through all of torch.
    main()
