"""The files of a run. Each is replaced whole or not at all."""

import contextlib
import json
import os
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from fastmmd._cli.toolkit import replacing, write_text

from ._state import Checkpoint

FORMAT_VERSION = 2
CHECKPOINT, CONFIG, METRICS, PREVIEWS = "checkpoint.pt", "config.json", "metrics.jsonl", "previews"
PICTURES = ("samples.png", "loss.png", "sample.png", "interpolation.png", "bandwidths.png", "neighbours.png")
DERIVED = (*PICTURES, "evaluation.json", "evaluation.md")
UNREADABLE = (RuntimeError, EOFError, OSError, LookupError, ValueError)
# From each old format to the next.
MIGRATIONS = {1: lambda stored: stored | {"seconds": 0.0, "mixture": None}}


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """One writer at a time. The system lets go of the lock however the process ends."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"--out {folder} is a file; it must be a folder")
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise BlockingIOError(f"{folder} is in use by another run; wait, or give another --out") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()
        with contextlib.suppress(OSError):  # A run that never started leaves nothing behind.
            for path in made:
                path.rmdir()


def files_in_the_way(folder: Path) -> list[str]:
    return [name for name in (CHECKPOINT, CONFIG, METRICS, *DERIVED) if (folder / name).exists()]


def holds_run(folder: Path) -> bool:
    """Whether this program wrote the files there. Other programs use the same names."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return {"format_version", "dataset", "preset"} <= set(read_settings(folder))
    with contextlib.suppress(OSError, ValueError):
        return bool(load_checkpoint(folder))
    return False


def without_run_pictures(folder: Path, files: list[Path]) -> list[Path]:
    """A run folder may lie inside the data, or be the data's folder itself."""
    places = {parent for file in files for parent in file.relative_to(folder).parents}
    runs = {place for place in places if (folder / place / CONFIG).is_file() and holds_run(folder / place)}

    def written_by_a_run(name: Path) -> bool:
        own = Path() in runs and (str(name) in PICTURES or name.parts[0] == PREVIEWS)
        return own or any(parent in runs for parent in name.parents[:-1])

    kept = [file for file in files if not written_by_a_run(file.relative_to(folder))] if runs else files
    if not kept:
        raise ValueError(f"{folder} holds no images but those of a run")
    return kept


def previews(folder: Path) -> list[Path]:
    return sorted((folder / PREVIEWS).glob("step-" + "[0-9]" * 9 + ".png"))


def write_settings(folder: Path, settings: dict[str, Any]) -> None:
    write_text(folder / CONFIG, json.dumps({"format_version": FORMAT_VERSION, **settings}, indent=2) + "\n")


def clear_results(folder: Path) -> None:
    for path in (*(folder / name for name in (METRICS, *DERIVED)), *previews(folder)):
        path.unlink(missing_ok=True)


def read_settings(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / CONFIG).read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise FileNotFoundError(f"{folder} holds no run to resume; check --out, or drop --resume") from None
    except ValueError as error:
        raise ValueError(f"{folder / CONFIG} is damaged: {error}") from error


def save_checkpoint(folder: Path, state: Checkpoint) -> None:
    with replacing(folder / CHECKPOINT) as file:
        torch.save({**state.flat(), "format_version": FORMAT_VERSION}, file)


def load_checkpoint(folder: Path) -> Checkpoint:
    path = folder / CHECKPOINT
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a run folder with a {CHECKPOINT}")
    try:
        with path.open("rb") as file:  # once, as a run may replace it meanwhile
            with zipfile.ZipFile(file) as archive:
                # Torch stores checksums, unless it was told not to, but never looks at them.
                if any(entry.CRC for entry in archive.infolist()) and archive.testzip() is not None:
                    raise zipfile.BadZipFile
            file.seek(0)
            state = torch.load(file, map_location="cpu", weights_only=True)
    except (*UNREADABLE, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        cause = type(error).__name__
        raise ValueError(f"{path} is damaged, unreadable or not a fastmmd checkpoint ({cause})") from error
    version = state.get("format_version") if isinstance(state, dict) else None
    if not isinstance(version, int):
        raise ValueError(f"{path} is not a fastmmd checkpoint: it has no format version")
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, which is newer than this fastmmd; upgrade it")
    try:
        for old in range(version, FORMAT_VERSION):
            state = MIGRATIONS[old](state)
        return Checkpoint.from_flat(state)
    except KeyError as error:
        raise ValueError(f"{path} is not a fastmmd checkpoint: it lacks {error}") from error


def append_metrics(folder: Path, records: list[dict[str, float]]) -> None:
    try:
        with (path := folder / METRICS).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}; the last checkpoint is intact") from error


def read_metrics(folder: Path) -> list[dict[str, float]]:
    records = []
    with contextlib.suppress(FileNotFoundError):
        for line in (folder / METRICS).read_text(encoding="utf-8-sig").splitlines():
            with contextlib.suppress(ValueError):  # A killed run may leave half a line.
                records.append(json.loads(line))
    return records


def rewind_metrics(folder: Path, step: int) -> None:
    """Drop the steps after the checkpoint, which are about to be taken again."""
    kept = [json.dumps(record) + "\n" for record in read_metrics(folder) if record["step"] <= step]
    write_text(folder / METRICS, "".join(kept))
