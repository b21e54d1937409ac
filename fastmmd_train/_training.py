"""A run from start to end: its folder, data and partition, and what it leaves behind."""

import dataclasses
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fastmmd._cli.toolkit import check_fits_memory, pick_device

from . import _run_folder as files
from ._config import Config, given_settings, resolve, resumed
from ._datasets import Dataset, check_fingerprint, load_dataset
from ._loop import Clock, Loop
from ._partition import partition
from ._pictures import plot_losses, save_side_by_side
from ._ranks import Ranks, join
from ._recipes import recipe_for
from ._sampling import Sampler
from ._state import Checkpoint, Partition
from ._step import Step
from ._timing import timing_lines

PARTITION_SHARE = 0.25  # of a run's minutes, at most
BYTES_PER_PARAMETER = 16  # its value, its gradient and Adam's two moments


def train(asked: Config, resume: bool, overwrite: bool, began: float) -> Path:
    given = given_settings(asked)
    folder = Path(given.get("out", f"runs/{asked.dataset}")).expanduser()
    with join(pick_device(asked.device)) as ranks, ExitStack() as held:
        given |= {"out": str(folder), "device": str(ranks.device)}
        if "data" in given:
            given["data"] = str(Path(given["data"]).expanduser().absolute())
        ranks.on_first(lambda: held.enter_context(files.claimed(folder)))
        config, saved, replaces = ranks.on_first(lambda: _open(folder, given, ranks, resume, overwrite))
        config = dataclasses.replace(config, data=given.get("data", config.data))  # Machines may differ here.
        clock = Clock(config, began - (saved.seconds if saved else 0))
        dataset = load_dataset(config, saved.data if saved else None)
        fingerprint, done = saved.data if saved else dataset.fingerprint(), saved.step if saved else 0
        check_fingerprint(config, fingerprint, ranks.on_first(lambda: fingerprint))
        if ranks.device.type == "cpu":
            _check_memory(config, fingerprint["shape"][1:])
        settings = dataclasses.asdict(config)
        _introduce(config, dataset, saved, ranks)
        if not replaces:
            ranks.on_first(lambda: files.write_settings(folder, settings))
            ranks.on_first(lambda: files.rewind_metrics(folder, done))
        divide = partial(partition, config, dataset, ranks.device, PARTITION_SHARE * clock.remaining())
        parts, learned = (saved.partition, saved.learned) if saved else (ranks.on_first(divide), None)
        with closing(Step(config, dataset.images, parts, ranks, learned)) as step:
            ranks.say(*step.loss.notes())
            state = Checkpoint(settings, fingerprint, ranks.count, parts, step.learned(), done)
            Loop(folder, step, state, clock, replaces).run()
        ranks.on_first(lambda: _finish(folder, dataset, step))
    return folder


def _open(
    folder: Path, given: dict[str, Any], ranks: Ranks, resume: bool, overwrite: bool
) -> tuple[Config, Checkpoint | None, bool]:
    """The settings, the checkpoint to go on from, and whether an old run is to be replaced."""
    if resume and overwrite:
        raise ValueError("--resume and --overwrite exclude each other")
    if (present := files.files_in_the_way(folder)) and not (resume and files.CHECKPOINT in present):
        if not files.holds_run(folder):
            raise FileExistsError(f"{folder} holds {present[0]}, not from a fastmmd run; give another --out")
        if not (resume or overwrite):
            raise FileExistsError(f"{folder} already holds a run; give --resume, --overwrite or a new --out")
    if not resume:
        return resolve(given, ranks.device), None, bool(present)
    if files.CHECKPOINT not in present:  # It may have stopped before the partition was done.
        if files.read_metrics(folder) or set(present) & set(files.DERIVED):
            raise FileNotFoundError(
                f"{folder} has trained, but its {files.CHECKPOINT} is missing; put it back, or start anew "
                "with --overwrite"
            )
        return resumed(files.read_settings(folder), given), None, False
    saved = files.load_checkpoint(folder)
    config = resumed(saved.config, given)
    if saved.processes != ranks.count:
        raise ValueError(f"cannot resume: the number of processes was {saved.processes}, now {ranks.count}")
    if saved.step > config.steps:
        raise ValueError(f"--steps {config.steps} is behind the run, which is at step {saved.step}")
    return config, saved, False


def _check_memory(config: Config, shape: tuple[int, ...]) -> None:
    with torch.device("meta"):
        unfitted = Partition(torch.empty(0, config.code_dim), None, torch.empty(0))
        network = recipe_for(config).network(config, unfitted, shape)
    size = BYTES_PER_PARAMETER * sum(weights.numel() for weights in network.parameters())
    check_fits_memory("a generator of these --widths", size)


def _introduce(config: Config, dataset: Dataset, saved: Checkpoint | None, ranks: Ranks) -> None:
    count, height, width, channels = dataset.images.shape
    backend = config.backend.replace("auto", "triton" if ranks.device.type == "cuda" else "torch")
    ranks.say(
        f"device {ranks.device}{f' × {ranks.count} processes' * (ranks.count > 1)}, backend {backend}, "
        f"preset {config.preset}{' (a reconstruction)' * (config.preset == 'paper')}, recipe {config.recipe}",
        f"{count:,} images of {width}×{height}×{channels}, and {len(dataset.held_out):,} held out",
        *([f"resuming at step {saved.step:,}"] if saved else []),
    )


def _finish(folder: Path, dataset: Dataset, step: Step) -> None:
    config, ranks, records = step.config, step.ranks, files.read_metrics(folder)
    samples = Sampler.open(folder, str(ranks.device)).sample(64)
    real = dataset.images[torch.linspace(0, len(dataset.images) - 1, 64).long()]
    save_side_by_side(folder / "samples.png", {"generated": samples, "real": real})
    if records:
        loss_name = "energy distance" if config.recipe == "sharp" else f"{config.loss.upper()}²"
        plot_losses(folder / "loss.png", records, loss_name)
    ranks.say(f"samples: {folder / 'samples.png'}")
    if step.calls:
        ranks.say(*timing_lines(step, [record["seconds_per_step"] for record in records[-step.calls :]]))
