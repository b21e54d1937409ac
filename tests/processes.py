"""Runs Python in a fresh process, from the checkout, and keeps a process quick."""

import ctypes
import os
import platform
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def keep_freed_memory():
    """glibc hands large blocks back at once, and the emulators would spend their time on page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 29)
        ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 25)


def start(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    """The process's output and error text, once it has ended with `status`."""
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == status, errors[-3000:]
    return output, errors


def python(*arguments, status=0, **environment):
    return finish(start(*arguments, **environment), status)


def on_ranks(count, *arguments):
    """Output of `torchrun` with gloo processes on loopback."""
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node", count, "--local-addr", "127.0.0.1")
    rendezvous = ("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0")
    interface = "lo" if sys.platform == "linux" else "lo0"
    return python(*launcher, *rendezvous, *arguments, GLOO_SOCKET_IFNAME=interface, CUDA_VISIBLE_DEVICES="")[
        0
    ]
