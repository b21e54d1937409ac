"""Writes a file whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO


@contextlib.contextmanager
def replacing(path: Path, writer: str = "") -> Iterator[IO[bytes]]:
    """Where several may write one file at once, each needs a `writer` name of its own."""
    partial = path.with_name(f".{path.name}{writer}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        # torch.save reports a failed write as a RuntimeError, raised while it handles the OSError.
        cause = error if isinstance(error, OSError) else error.__context__ or error
        kept = "; the previous one is intact" if path.exists() else ""
        raise OSError(f"cannot write {path}: {getattr(cause, 'strerror', None) or cause}{kept}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())
