"""This machine and this install: their names, their cache, and the tuning saved for them."""

import importlib.metadata
import json
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch

from ._version import __version__


def cache_folder() -> Path:
    return Path(os.environ.get("FASTMMD_CACHE") or Path.home() / ".cache" / "fastmmd")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = platform.processor()
    if (info := Path("/proc/cpuinfo")).exists():
        with info.open() as lines:
            fields = dict(reversed(re.findall(r"(model name|cpu family|model)\s*: (.*)", lines.read(1000))))
        model = fields.get("model name", model)
        if (
            not re.search(r"\d{3}", model) and "cpu family" in fields
        ):  # Virtual machines hide the part number.
            model += f" family {fields['cpu family']} model {fields['model']}"
    model = re.sub(r"\((R|TM)\)| Processor", "", model)
    return f"{model} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


def versions() -> dict[str, str]:
    triton = next(iter(importlib.metadata.distributions(name="triton")), None)
    return {
        "fastmmd": __version__,
        "torch": str(torch.__version__),
        "triton": triton.version if triton else "none",
    }


def tuning_file(device: torch.device) -> Path:
    """Its name holds the device and the versions, so that a tuning is never used for others."""
    words = [device_name(device), *versions().values()]
    return cache_folder() / f"tiles {' '.join(words)}.json".replace(" ", "-").replace("/", "-")


def saved_tuning(device: torch.device) -> Any:
    """What `python -m fastmmd check --tune` saved, unchecked. A missing or damaged file holds nothing."""
    try:
        return json.loads(tuning_file(device).read_bytes())
    except (OSError, ValueError):
        return {}
