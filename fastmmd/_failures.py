"""A user's mistake ends with a line that names its cause."""

import argparse
import codecs
import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

TABLE_MODULES = ("pandas", "pyarrow", "openpyxl")
_SPELLED = {"→": "->", "−": "-", "λ": "lambda", "σ": "sigma", "β": "beta", "²": "^2", "±": "+/-", "×": "x"}


def _spell_out(error: Any) -> tuple[str, int]:
    character = error.object[error.start]
    return _SPELLED.get(character, character.encode("ascii", "backslashreplace").decode()), error.start + 1


def print_any_character() -> None:
    """A Windows pipe has no "λ", which must not end a command."""
    codecs.register_error("fastmmd", _spell_out)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="fastmmd")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


@contextlib.contextmanager
def one_line_errors(extra: str, advice: str) -> Iterator[None]:
    """`extra` has the packages that the work may need, and `advice` says how to use less memory."""
    try:
        yield
    except ModuleNotFoundError as error:
        name = (error.name or "a package").partition(".")[0]
        extra = "tables" if name in TABLE_MODULES or (name, extra) == ("matplotlib", "eval") else extra
        sys.exit(
            f'error: {name} is missing; install the {extra} extra: pip install ".[{extra}]" in '
            f"the fastmmd checkout"
        )
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(
            error
        ):
            raise
        sys.exit(f"error: out of memory{f': {error}' if type(error) is TooLarge else ''}; {advice}")
    except (ValueError, TypeError, OSError, FloatingPointError) as error:
        sys.exit(f"error: {error}")


class TooLarge(MemoryError):
    pass


def check_fits_memory(what: str, size: float) -> None:
    """The system may promise more memory than it has, and later kill the process without a word."""
    if hasattr(os, "sysconf") and size > (total := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
        raise TooLarge(f"{what} needs {size / 1e9:,.1f} GB, and this machine has {total / 1e9:,.1f} GB")
