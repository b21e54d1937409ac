"""A run from start to end: data, partition, the loop, and what it leaves behind."""

import dataclasses
import signal
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from . import _run_folder as files
from ._config import Config, given_settings, pick_device, resolve, resumed
from ._datasets import Dataset, load_dataset
from ._objective import diagnose
from ._partition import partition
from ._pictures import plot_losses, save_grid
from ._ranks import Ranks, join
from ._sampling import Sampler
from ._step import Step


def train(asked: Config, resume: bool, overwrite: bool) -> Path:
    given = given_settings(asked)
    folder = Path(given.get("out", f"runs/{asked.dataset}")).expanduser()
    with join(pick_device(asked.device)) as ranks:
        given |= {"out": str(folder), "device": str(ranks.device)}
        if "data" in given:
            given["data"] = str(Path(given["data"]).expanduser().absolute())
        config, saved = ranks.on_first(lambda: _open(folder, given, ranks, resume, overwrite))
        config = dataclasses.replace(config, data=given.get("data", config.data))  # Machines may differ here.
        dataset = load_dataset(config)
        state = _starting_state(folder, config, dataset, saved, ranks)
        with closing(Step(config, dataset.images, state, ranks)) as step:
            ranks.say(*diagnose(config, step.first_batch, step.weights))
            _loop(folder, step, state)
        ranks.on_first(lambda: _finish(folder, config, ranks))
    return folder


def _open(
    folder: Path, given: dict[str, Any], ranks: Ranks, resume: bool, overwrite: bool
) -> tuple[Config, dict[str, Any] | None]:
    if resume and overwrite:
        raise ValueError("--resume and --overwrite exclude each other")
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"--out {folder} is a file; it must be a folder")
    if not resume:
        if files.holds_run(folder) and not overwrite:
            raise FileExistsError(
                f"{folder} already holds a run; give --resume, --overwrite or another --out"
            )
        return resolve(given, ranks.device), None
    if not (folder / files.CHECKPOINT).exists():  # stopped before the partition was done
        return resumed(files.read_settings(folder), given), None
    saved = files.load_checkpoint(folder)
    config = resumed(saved["config"], given)
    if saved["processes"] != ranks.count:
        raise ValueError(
            "cannot resume with changed settings: "
            f"the number of processes was {saved['processes']} and is now {ranks.count}"
        )
    if saved["step"] > config.steps:
        raise ValueError(f"--steps {config.steps} is behind the run, which is at step {saved['step']}")
    return config, saved


def _starting_state(
    folder: Path, config: Config, dataset: Dataset, saved: dict[str, Any] | None, ranks: Ranks
) -> dict[str, Any]:
    facts, settings = dataset.facts(), dataclasses.asdict(config)
    expected = saved["data"] if saved else ranks.on_first(lambda: facts)
    if facts != expected:
        source = config.data or config.dataset
        raise ValueError(
            f"the data set in {source} is not this run's: its images or labels have changed "
            f"(shape {expected['shape']}, now {facts['shape']})"
        )
    count, height, width, channels = facts["shape"]
    backend = (
        config.backend if config.backend != "auto" else "triton" if ranks.device.type == "cuda" else "torch"
    )
    ranks.say(
        f"device {ranks.device}"
        + (f" × {ranks.count} processes" if ranks.count > 1 else "")
        + f", backend {backend}, "
        f"preset {config.preset}{' (a reconstruction)' * (config.preset == 'paper')}, recipe {config.recipe}",
        f"{count:,} images of {width}×{height}×{channels}, and {len(dataset.held_out):,} held out",
    )
    ranks.on_first(lambda: files.start(folder, settings, fresh=saved is None))
    if saved is None:
        saved = {"step": 0, "processes": ranks.count, "data": facts}
        saved |= ranks.on_first(lambda: partition(config, dataset, ranks.device))
    else:
        ranks.say(f"resuming at step {saved['step']:,}")
    ranks.on_first(lambda: files.rewind_metrics(folder, saved["step"]))
    return saved | {"config": settings}


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM are noted, so that the loop can stop between steps."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {
        number: signal.signal(number, lambda caught, _: received.append(caught)) for number in numbers
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _loop(folder: Path, step: Step, state: dict[str, Any]) -> None:
    config, ranks, done = step.config, step.ranks, state["step"]

    def stop_unless(finite: bool, what: str) -> None:
        if not finite:
            raise FloatingPointError(
                f"{what}; the last good checkpoint, at step {state['step']}, is kept. "
                "Try a lower --learning-rate"
            )

    def checkpoint() -> None:
        current = state | step.state() | {"step": done}
        finite = all(tensor.isfinite().all() for tensor in current["generator"].values())
        stop_unless(finite, f"the weights are non-finite (NaN or infinite) at step {done}")
        files.save_checkpoint(folder, current)
        state.update(current)

    with (
        _deferred_signals() as signals,
        tqdm(
            desc="generator", initial=done, total=config.steps, disable=ranks.rank > 0, mininterval=0.5
        ) as bar,
    ):
        if "generator" not in state:
            ranks.on_first(checkpoint)
        while done < config.steps:
            until_due = config.checkpoint_every - done % config.checkpoint_every
            losses = torch.empty(min(config.log_every, until_due, config.steps - done), device=ranks.device)
            began = time.perf_counter()
            for index in range(len(losses)):
                losses[index] = step(done + index)
                if signals and ranks.count == 1:  # Several ranks must stop together, after the window.
                    losses = losses[: index + 1]
                    break
            losses = ranks.total(losses).cpu() / ranks.count
            seconds = (time.perf_counter() - began) / len(losses)
            bad = (~losses.isfinite()).nonzero().flatten().tolist()
            stop_unless(
                not bad, f"the loss is non-finite (NaN or infinite) at step {done + 1 + min(bad, default=0)}"
            )
            records = [
                {"step": done + 1 + i, "loss": loss, "seconds_per_step": seconds}
                for i, loss in enumerate(losses.tolist())
            ]
            ranks.on_first(lambda: files.append_metrics(folder, records))  # noqa: B023
            done += len(losses)
            bar.set_postfix(loss=f"{losses.mean():.4g}", refresh=False)
            bar.update(len(losses))
            stopping = bool(ranks.total(torch.tensor(len(signals), device=ranks.device)))
            if stopping or done == config.steps or done % config.checkpoint_every == 0:
                ranks.on_first(checkpoint)
            if stopping and done < config.steps:
                raise KeyboardInterrupt(f"stopped at step {done:,} with a checkpoint in {folder}")


def _finish(folder: Path, config: Config, ranks: Ranks) -> None:
    records = files.read_metrics(folder)
    save_grid(
        folder / "samples.png", Sampler(folder, str(ranks.device)).sample(64, config.bandwidth, 0, None)
    )
    if records:
        plot_losses(folder / "loss.png", records, "CMMD²" if config.loss == "cmmd" else "MMD²")
        milliseconds = 1000 * statistics.median(record["seconds_per_step"] for record in records)
        ranks.say(f"{milliseconds:.1f} ms per iteration (median) on {ranks.device}")
    ranks.say(f"samples: {folder / 'samples.png'}")
