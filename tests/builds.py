"""The C++ loops as other compilers and processors build them: by clang, and for ARM under `qemu-aarch64`.

`SANITIZE=thread,undefined` adds a build by g++ with those sanitizers, which not every kernel can run.
"""

import ctypes
import functools
import hashlib
import os
import platform
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import filelock
import pytest
import torch

from fastmmd._engine.cpu import library, route, sources

NATIVE = sources.FOLDER
SANITIZE = os.environ.get("SANITIZE")
NAMES = ["installed", "avx2", "clang", "arm", *(["sanitized"] if SANITIZE else [])]
FLAGS = ["-std=gnu++17", "-O1", "-pthread", "-fno-math-errno", "-ffp-contract=fast", "-Wno-psabi"]
FLAGS += [f"-DSOURCE_DIGEST={sources.digest()}"]


def has_compiler():
    return platform.system() != "Windows" and any(map(shutil.which, ("g++", "clang++")))


def load(name, monkeypatch):
    """A build's functions by name. Skips the test if this machine cannot run it."""
    if library.loops is None:
        pytest.skip("the C++ loops were not built")
    if name == "installed":
        return library.loops
    if library.instruction_set() == "neon" or (name, library.instruction_set()) == ("avx2", "avx2"):
        pytest.skip("the installed build is this one, or the processor is not x86")
    if name == "avx2":
        return library.load("avx2")
    if name == "clang":  # With threads of its own, as where torch has no OpenMP.
        return library.load_file(
            _compiled("clang++", "-mavx2", "-mfma", "-shared", "-fPIC", NATIVE / "exports.cpp"), False
        )
    if name == "arm" and not shutil.which("qemu-aarch64"):
        pytest.skip("qemu-aarch64 is not installed")
    return _Served(_server(name), monkeypatch).functions


def _compiled(compiler, *arguments):
    """Kept between runs, and shared by the workers of one."""
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    paths = [*sorted(NATIVE.iterdir()), Path(__file__), Path(__file__).with_name("serve_calls.cpp")]
    digest = hashlib.sha256(repr(arguments).encode() + b"".join(map(Path.read_bytes, paths))).hexdigest()[:16]
    target = Path(tempfile.gettempdir()) / f"fastmmd-{compiler}-{digest}"
    with filelock.FileLock(f"{target}.lock"):
        if not target.exists():
            subprocess.run([compiler, *FLAGS, *arguments, "-o", f"{target}.partial"], check=True)
            Path(f"{target}.partial").rename(target)
    return str(target)


@functools.cache
def _server(name):
    source = f"-I{NATIVE}", Path(__file__).with_name("serve_calls.cpp")
    if name == "arm":
        command = ["qemu-aarch64", _compiled("aarch64-linux-gnu-g++", "-static", *source)]
    else:
        flags = "-mavx2", "-mfma", "-g1", f"-fsanitize={SANITIZE}", "-fno-sanitize-recover=all"
        command = [_compiled("g++", *flags, *source)]
    environment = os.environ | {"TSAN_OPTIONS": "halt_on_error=1"}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


class _Served:
    """Sends each call, with the memory of the tensors whose addresses it holds, to serve_calls.cpp."""

    def __init__(self, server, monkeypatch):
        plan = route.plan

        def noting(request):
            run = plan(request)

            def noted(operands, addresses):
                self.operands = operands  # The route turns their tuples into arrays.
                run(operands, addresses)

            return run and noted

        self.server, self.operands = server, []
        monkeypatch.setattr(route, "plan", noting)
        self.functions = {
            name: functools.partial(self.call, index) for index, name in enumerate(library.FUNCTIONS)
        }
        self.functions["configure"](bytes(32) + library.TOLERANCES, 0)

    def call(self, function, arguments, threads):
        server, memory = self.server, dict(_memory_of(each) for each in self.operands if each is not None)
        server.stdin.write(struct.pack("4q", function, threads, len(arguments), len(memory)) + arguments)
        for start, size in memory.items():
            server.stdin.write(struct.pack("2q", start, size) + ctypes.string_at(start, size))
        server.stdin.flush()
        for start, size in memory.items():
            returned = server.stdout.read(size)
            assert len(returned) == size, "the loops crashed"  # Other tests share the plans' numbers.
            ctypes.memmove(start, returned, size)
        return struct.unpack("q", server.stdout.read(8))[0]


def _memory_of(operand):
    if isinstance(operand, torch.Tensor):
        return operand.untyped_storage().data_ptr(), operand.untyped_storage().nbytes()
    return operand.buffer_info()[0], 8 * len(operand)
