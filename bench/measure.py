"""Clocks, memory gauges, and what the device can do at best."""

import contextlib
import ctypes
import importlib.metadata
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fastmmd._engine.ops import multiply
from fastmmd._engine.task import Options
from fastmmd._machine import device_name

PACKAGES = (
    "fastmmd",
    "torch",
    "triton",
    "numpy",
    "torchmetrics",
    "ckatorch",
    "pykeops",
    "geomloss",
    "rke-score",
    "hyppo",
    "prdc",
    "torch-fidelity",
    "alibi-detect",
)


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], Any], device: torch.device, calls: int = 1) -> float:
    start = now(device)
    for _ in range(calls):
        work()
    return (now(device) - start) / calls


def summary(samples: list[float]) -> dict[str, float]:
    """Median and quartiles in milliseconds."""
    low, middle, high = statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else samples * 3
    return {"ms": 1e3 * middle, "ms_low": 1e3 * low, "ms_high": 1e3 * high, "samples": len(samples)}


def _status(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak_megabytes(work: Callable[[], Any], device: torch.device) -> float | None:
    """Memory that `work` takes beyond what is held already; on CPU, resident memory, on Linux alone."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    if sys.platform != "linux":
        work()
        return None
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status("VmRSS")
    work()
    return (_status("VmHWM") - before) / 1e6


def ceilings(device: torch.device) -> dict[str, float]:
    """The best of several large float32 products and copies, by torch, oneDNN or our own loops."""
    side = 8192 if device.type == "cuda" else 1536
    matrix, source = torch.randn(side, side, device=device), torch.randn(1 << 25, device=device)
    target = torch.empty_like(source)
    products: list[Callable[[], Any]] = [
        lambda: matrix @ matrix,
        lambda: multiply(matrix[None], matrix[None], Options()),
    ]
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(matrix, matrix, None, "none", [], ""))
    product = min(seconds(work, device) for work in products * 5)
    copy = min(seconds(lambda: target.copy_(source), device) for _ in range(5))
    return {"gflops": 2 * side**3 / product / 1e9, "gigabytes_per_second": 2 * source.nbytes / copy / 1e9}


def environment(device: torch.device) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {"device": device_name(device), "kind": device.type, "versions": versions}
