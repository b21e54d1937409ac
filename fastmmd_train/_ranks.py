"""The processes of a run: one, or those that `torchrun` started."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Result = TypeVar("Result")


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1

    def on_first(self, work: Callable[[], Result]) -> Result:
        """Run `work` on the first rank, which alone sees the run folder. Every rank gets its error."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except (ValueError, OSError, FloatingPointError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def total(self, values: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(values)
        return values

    def say(self, *lines: str) -> None:
        if self.rank == 0 and lines:
            print(*lines, sep="\n", flush=True)


@contextmanager
def join(device: torch.device) -> Iterator[Ranks]:
    if device.type == "cuda":
        if device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
        torch.cuda.set_device(device)
    running = dist.is_available() and dist.is_initialized()
    started = not running and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if started:  # The other ranks wait while the first trains the VAE.
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=2))
    try:
        yield Ranks(device, dist.get_rank(), dist.get_world_size()) if running or started else Ranks(device)
        if started:  # Gloo's threads abort the process if they still hold a tensor at exit.
            dist.barrier()
    finally:
        if started:
            dist.destroy_process_group()
