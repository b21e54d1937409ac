"""The winners of `python -m fastmmd check --tune`, kept for one device and one set of versions."""

import hashlib
import importlib.metadata
import json
import os
import platform
import re
from pathlib import Path

import torch

from .plan import Tuning


def cache_folder() -> Path:
    return Path(os.environ.get("FASTMMD_CACHE") or Path.home() / ".cache" / "fastmmd")


def device_name(place: torch.device) -> str:
    if place.type == "cuda":
        return torch.cuda.get_device_name(place)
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
    from .. import __version__

    triton = next(iter(importlib.metadata.distributions(name="triton")), None)
    return {
        "fastmmd": __version__,
        "torch": str(torch.__version__),
        "triton": triton.version if triton else "none",
    }


def path_for(place: torch.device) -> Path:
    return cache_folder() / f"tuning-{re.sub(r'[^a-z0-9]+', '-', device_name(place).lower())}.json"


def _seal(choices: object) -> str:
    """Changes with the versions, and with any damage to the choices."""
    return hashlib.sha256(json.dumps([versions(), choices]).encode()).hexdigest()


def save(place: torch.device, tuning: Tuning) -> Path:
    path, choices = path_for(place), tuning._asdict()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_text(
        json.dumps({"versions": versions(), "choices": choices, "seal": _seal(choices)}, indent=1)
    )
    return partial.replace(path)


def load(place: torch.device) -> Tuning | None:
    """None, which means the defaults, if the file is missing, stale or damaged."""
    try:
        saved = json.loads(path_for(place).read_bytes())
        choices = saved["choices"]
        if saved["seal"] != _seal(choices):
            return None
        return Tuning(**choices | {"tiles": tuple((name, tuple(shape)) for name, shape in choices["tiles"])})
    except (OSError, ValueError, LookupError, TypeError, RuntimeError):
        return None
