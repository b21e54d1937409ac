"""Facts about this machine and this install."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path

import torch


def cache_folder() -> Path:
    return Path(os.environ.get("FASTMMD_CACHE") or Path.home() / ".cache" / "fastmmd")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = platform.processor()
    if (info := Path("/proc/cpuinfo")).exists():
        with info.open() as lines:
            facts = dict(reversed(re.findall(r"(model name|cpu family|model)\s*: (.*)", lines.read(1000))))
        model = facts.get("model name", model)
        if not re.search(r"\d{3}", model) and "cpu family" in facts:  # Virtual machines hide the part number.
            model += f" family {facts['cpu family']} model {facts['model']}"
    model = re.sub(r"\((R|TM)\)| Processor", "", model)
    return f"{model} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


def versions() -> dict[str, str]:
    from . import __version__

    triton = next(iter(importlib.metadata.distributions(name="triton")), None)
    return {
        "fastmmd": __version__,
        "torch": str(torch.__version__),
        "triton": triton.version if triton else "none",
    }
