"""What this command line shares with the trainer's: flags, and how a command times, prints and ends."""

import argparse
import codecs
import contextlib
import io
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from .. import kernels
from .._files import replacing, write_text
from .._machine import device_name
from .._readers.pixels import RANGES

__all__ = ["RANGES", "device_name", "replacing", "write_text"]  # handed on to the trainer

TABLE_MODULES = ("pandas", "pyarrow", "openpyxl")
KERNELS: dict[str, Any] = {
    "gaussian": kernels.Gaussian,
    "laplace": kernels.Laplace,
    "matern": kernels.Matern,
    "rational-quadratic": kernels.RationalQuadratic,
    "energy": kernels.Energy,
    "polynomial": kernels.Polynomial,
    "linear": kernels.Linear,
}
KERNEL_HELP = f"{', '.join(KERNELS)}; a number after a colon is its nu, alpha, power or degree"
_SPELLED = {"→": "->", "−": "-", "λ": "lambda", "σ": "sigma", "β": "beta", "²": "^2", "±": "+/-", "×": "x"}


class Parser(argparse.ArgumentParser):
    def parse_args(self, *arguments: Any, **options: Any) -> Any:
        _print_any_character()
        return super().parse_args(*arguments, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {printable_line(message)} (see {self.prog} --help)\n")


def named_kernel(text: str, sigmas: Any) -> kernels.Kernel:
    match = re.fullmatch(r"([a-z-]+)(?::([\d.]+))?", text.lower().replace("_", "-"))
    if not match or match[1] not in KERNELS:
        raise ValueError(
            f"--kernel must be one of {', '.join(KERNELS)}, perhaps with a number as in matern:2.5; "
            f"got {text!r}"
        )
    kind = KERNELS[match[1]]
    numbers = [] if match[2] is None else [int(match[2]) if match[2].isdigit() else float(match[2])]
    if numbers and match[1] in ("gaussian", "laplace", "linear"):
        raise ValueError(f"--kernel {match[1]} takes no number; bandwidths have their own flag")
    if issubclass(kind, kernels._WithBandwidths):
        return kind(sigmas, *numbers)
    return kind(*numbers)


def pick_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError):
        raise ValueError(f"--device {name} is not available here; try --device cpu") from None
    return device


def milliseconds(work: Callable[[], Any], device: torch.device, seconds: float = 0.3) -> float:
    """The median time of a call, measured for about this many `seconds`."""

    def timed(calls: int) -> float:
        torch.get_device_module(device).synchronize(device)
        began = time.perf_counter()
        for _ in range(calls):
            work()
        torch.get_device_module(device).synchronize(device)
        return (time.perf_counter() - began) / calls

    work()
    if (once := timed(1)) > seconds:
        return 1e3 * once
    calls = max(1, int(seconds / 5 / once))
    return 1e3 * statistics.median(timed(calls) for _ in range(5 if calls > 1 else 3))


def printable(text: Any, most: int = 200) -> str:
    """A cell or a name on one line, with nothing that a terminal would obey."""
    shown = re.sub(
        r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]",
        lambda match: repr(match[0])[1:-1],
        str(text),
    )
    return shown if len(shown) <= most else shown[: most // 2] + "…" + shown[1 - (most + 1) // 2 :]


def printable_line(text: Any) -> str:
    """Whole, as it may hold any file's or column's name."""
    return printable(text, sys.maxsize)


def _spell_out(error: Any) -> tuple[str, int]:
    character = error.object[error.start]
    return _SPELLED.get(character, character.encode("ascii", "backslashreplace").decode()), error.start + 1


def _print_any_character() -> None:
    """A Windows pipe has no "λ", which must not end a command."""
    codecs.register_error("fastmmd", _spell_out)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="fastmmd")


class TooLarge(MemoryError):
    pass


def check_fits_memory(what: str, size: float) -> None:
    """The system may promise more memory than it has, and later kill the process without a word."""
    if hasattr(os, "sysconf") and size > (total := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
        raise TooLarge(f"{what} needs {size / 1e9:,.1f} GB, and this machine has {total / 1e9:,.1f} GB")


@contextlib.contextmanager
def one_line_errors(extra: str, advice: str) -> Iterator[None]:
    """`extra` has the packages that the work may need, and `advice` says how to use less memory."""
    try:
        yield
    except ModuleNotFoundError as error:
        name = (error.name or "a package").partition(".")[0]
        extra = "tables" if name in TABLE_MODULES or (name, extra) == ("matplotlib", "eval") else extra
        command = f'pip install ".[{extra}]"'
        sys.exit(f"error: {name} is missing; install the {extra} extra: {command} in the fastmmd checkout")
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)):
            raise
        sys.exit(
            f"error: out of memory{f': {printable_line(error)}' if type(error) is TooLarge else ''}; {advice}"
        )
    except (ValueError, TypeError, OSError, FloatingPointError) as error:
        sys.exit(f"error: {printable_line(error)}")
    except KeyboardInterrupt as stop:
        if stop.args:
            print(stop.args[0], file=sys.stderr)
        sys.exit(130)
