"""The training loop. It is handed its step, and knows nothing of the loss."""

import dataclasses
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from . import _run_folder as files
from ._config import UNLIMITED_STEPS, Config
from ._pictures import save_images
from ._sampling import Sampler
from ._state import Checkpoint
from ._step import Step

ENDING_SECONDS = 1.5  # for the pictures at the end, beside the last checkpoint
TRIAL_SECONDS = 30  # in which a run that replaces another can still be taken back
PREVIEW_GROWTH, MOST_PREVIEWS = 1.25, 24


class Clock:
    def __init__(self, config: Config, began: float) -> None:
        self.began, self.budget = began, 60 * (config.minutes or math.inf)

    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def remaining(self) -> float:
        return self.budget - self.elapsed()


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM are noted, so that the loop can stop between steps."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = [signal.signal(number, lambda caught, _: received.append(caught)) for number in numbers]
    try:
        yield received
    finally:
        for number, handler in zip(numbers, previous, strict=True):
            signal.signal(number, handler)


class Loop:
    """If it `replaces` a run, it writes nothing until it has trained a while, must checkpoint, or is done."""

    def __init__(self, folder: Path, step: Step, state: Checkpoint, clock: Clock, replaces: bool) -> None:
        self.folder, self.step, self.state, self.clock, self.replaces = folder, step, state, clock, replaces
        self.config, self.ranks, self.done = step.config, step.ranks, state.step
        self.pace, self.ending, self.previewed = 0.0, ENDING_SECONDS, state.step
        self.unspent = clock.elapsed() if state.step == 0 else 0.0  # The schedule starts after the set-up.
        self.trial_end = clock.elapsed() + TRIAL_SECONDS
        self.unwritten: list[dict[str, float]] = []

    def run(self) -> None:
        config, ranks = self.config, self.ranks
        total = None if config.steps == UNLIMITED_STEPS else config.steps
        bar = tqdm(desc="generator", initial=self.done, total=total, disable=ranks.rank > 0, mininterval=0.5)
        with _deferred_signals() as signals, bar:
            if self.done == 0 and not self.replaces:
                ranks.on_first(self._checkpoint)
            stopping = False
            while not stopping and (window := ranks.on_first(self._window)):
                losses = self._take(window, signals)
                bar.set_postfix(loss=f"{losses.mean():.4g}", refresh=False)
                bar.update(len(losses))
                ranks.on_first(lambda: self._record(losses))  # noqa: B023
                stopping = bool(ranks.total(torch.tensor(len(signals), device=ranks.device)))
                if stopping and self.done < config.steps and ranks.on_first(lambda: self.replaces):
                    raise KeyboardInterrupt(f"stopped at step {self.done:,}, and kept the old run")
            ranks.on_first(self._end)
            if stopping and self.done < config.steps:
                raise KeyboardInterrupt(f"stopped at step {self.done:,}; go on with --resume")

    def _window(self) -> list[float]:
        """The run's progress at each of the steps up to the next look at the loss."""
        config, clock = self.config, self.clock
        until_due = config.checkpoint_every - self.done % config.checkpoint_every
        count = min(config.log_every, until_due, config.steps - self.done)
        left = clock.remaining() - self.ending
        if left < math.inf:  # Half of what fits, in case the pace changes. Every run takes at least one step.
            fitting = math.ceil(int(left / self.pace) / 2) if self.pace else int(left > 0 or self.done == 0)
            count = min(count, fitting)
        spent = clock.elapsed() - self.unspent
        timed = ((spent + index * self.pace) / (spent + max(left, 1e-9)) for index in range(count))
        return [max(share, (self.done + index) / config.steps) for index, share in enumerate(timed)]

    def _take(self, window: list[float], signals: list[int]) -> Tensor:
        ranks, began = self.ranks, time.perf_counter()
        losses = torch.empty(len(window), device=ranks.device)
        for index, progress in enumerate(window):
            losses[index] = self.step(self.done + index, progress)
            if signals and ranks.count == 1:  # Several ranks must stop together, after the window.
                losses = losses[: index + 1]
                break
        losses = ranks.total(losses).cpu() / ranks.count
        self.pace = (time.perf_counter() - began) / len(losses)
        if bad := (~losses.isfinite()).nonzero().flatten().tolist():
            raise self._diverged(f"the loss is non-finite (NaN or infinite) at step {self.done + 1 + bad[0]}")
        self.done += len(losses)
        return losses

    def _record(self, losses: Tensor) -> None:
        for step, loss in enumerate(losses.tolist(), self.done - len(losses) + 1):
            self.unwritten.append({"step": step, "loss": loss, "seconds_per_step": self.pace})
        due = self.done % self.config.checkpoint_every == 0
        if self.replaces and not due and self.clock.elapsed() < self.trial_end:
            return
        self._write_metrics()
        if due:
            self._checkpoint()
        if self.done >= PREVIEW_GROWTH * self.previewed + 10:
            self._preview()

    def _write_metrics(self) -> None:
        if self.replaces:
            self._checkpoint()
            self.replaces = False
            files.clear_results(self.folder)
            files.write_settings(self.folder, self.state.config)
        files.append_metrics(self.folder, self.unwritten)
        self.unwritten = []

    def _end(self) -> None:
        self._write_metrics()
        if self.done != self.state.step:
            self._checkpoint()
        if self.done != self.previewed:
            self._preview()

    def _diverged(self, what: str) -> FloatingPointError:
        kept = "the old run" if self.replaces else f"the last good checkpoint, at step {self.state.step},"
        return FloatingPointError(f"{what}; {kept} is kept. Try a lower --learning-rate")

    def _checkpoint(self) -> None:
        began, learned = time.monotonic(), self.step.learned()
        if not all(tensor.isfinite().all() for tensor in learned.generator.values()):
            raise self._diverged(f"the weights are non-finite (NaN or infinite) at step {self.done}")
        state = dataclasses.replace(self.state, learned=learned, step=self.done, seconds=self.clock.elapsed())
        files.save_checkpoint(self.folder, state)
        self.state = state
        self.ending = ENDING_SECONDS + 4 * (time.monotonic() - began)

    def _preview(self) -> None:
        network, self.previewed = self.step.average or self.step.generator, self.done
        images = Sampler(self.state, network.eval(), self.ranks.device).sample(64)
        self.step.generator.train()
        save_images(self.folder / files.PREVIEWS / f"step-{self.done:09d}.png", images)
        if len(kept := files.previews(self.folder)) > MOST_PREVIEWS:
            for path in kept[-2:0:-2]:  # every other one, but for the first and the last
                path.unlink()
