"""The files of a run. Each is replaced whole or not at all."""

import contextlib
import json
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch

FORMAT_VERSION = 1
CHECKPOINT, CONFIG, METRICS = "checkpoint.pt", "config.json", "metrics.jsonl"
PICTURES = ("samples.png", "loss.png", "sample.png", "interpolation.png", "bandwidths.png", "neighbours.png")
DERIVED = (*PICTURES, "evaluation.json", "evaluation.md")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    partial = path.with_name(f".{path.name}.partial")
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


def holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in (CHECKPOINT, CONFIG, METRICS, *DERIVED))


def start(folder: Path, settings: dict[str, Any], fresh: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if fresh:
        for name in (CHECKPOINT, METRICS, *DERIVED):
            (folder / name).unlink(missing_ok=True)
    write_text(folder / CONFIG, json.dumps({"format_version": FORMAT_VERSION, **settings}, indent=2) + "\n")


def read_settings(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / CONFIG).read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{folder} holds no run to resume; check --out, or leave out --resume"
        ) from None
    except ValueError as error:
        raise ValueError(f"{folder / CONFIG} is damaged: {error}") from error


def save_checkpoint(folder: Path, state: dict[str, Any]) -> None:
    with replacing(folder / CHECKPOINT) as file:
        torch.save({**state, "format_version": FORMAT_VERSION}, file)


def load_checkpoint(folder: Path) -> dict[str, Any]:
    path = folder / CHECKPOINT
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a run folder with a {CHECKPOINT}")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, LookupError, pickle.UnpicklingError) as error:
        raise ValueError(
            f"{path} is damaged, unreadable or not a fastmmd checkpoint ({type(error).__name__})"
        ) from error
    version = state.get("format_version") if isinstance(state, dict) else None
    if not isinstance(version, int):
        raise ValueError(f"{path} is not a fastmmd checkpoint: it has no format version")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this fastmmd reads up to {FORMAT_VERSION}; upgrade it"
        )
    return state


def append_metrics(folder: Path, records: list[dict[str, float]]) -> None:
    try:
        with (folder / METRICS).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
    except OSError as error:
        raise OSError(
            f"cannot write {folder / METRICS}: {error.strerror}; the last checkpoint is intact"
        ) from error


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
