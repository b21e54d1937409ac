"""Memory stays linear in the rows and in the features, however a loss is differentiated."""

import sys

import processes
import pytest

SCRIPT = """
import torch, fastmmd
from bench.measure import peak_megabytes
from fastmmd._engine import tiles
from fastmmd.kernels import Linear, Radial

own = Radial(lambda t: 1 / (1 + t))

def penalty(loss, rows):
    torch.autograd.grad(loss, rows, create_graph=True)[0].square().sum().backward()

for call, (rows, features, _) in {calls}.items():
    if "hsic" in call or "cka" in call or "own" in call:  # Small tiles let a quick call have many.
        tiles.CPU_TILE_BYTES = 1 << 19
    for count in 20, rows:  # The first call loads what torch needs.
        a, b = (torch.randn(count, features, requires_grad=True) for _ in range(2))
        peak = peak_megabytes(lambda: eval(call), torch.device("cpu"))
    print(peak)
"""
# Each call's rows and features, and its limit in MB, which is far under what its dense matrices would take.
CALLS = [
    {
        "penalty(fastmmd.mmd2(a, b, sigmas=8), b)": (6_000, 16, 150),
        "fastmmd.mmd2(a, b).backward()": (12_000, 32, 100),
        "fastmmd.rke(a.detach(), sigma=20)": (20_000, 64, 100),
        "fastmmd.precision_recall(a, b)": (10_000, 32, 100),
    },
    {
        "fastmmd.cmmd(a[:10], a[:10, 0], b, draws=len(b) // 10, sigmas='median').backward()": (4_000, 3, 150),
        "fastmmd.hsic(a, b[:, :10], kernel=Linear(), y_kernel=Linear())": (256, 24_576, 100),
        "torch.func.grad(lambda z: fastmmd.cka(a.detach(), z, sigmas=2.0))(b.detach())": (2_000, 3, 30),
        "penalty(fastmmd.hsic(a.detach(), b, sigmas=2.0, y_sigmas=2.0), b)": (2_000, 3, 50),
        "torch.func.grad(lambda z: fastmmd.mmd2(a.detach(), z, kernel=own))(b.detach())": (2_000, 3, 30),
        "penalty(fastmmd.mmd2(a.detach(), b, kernel=own), b)": (1_500, 3, 30),
    },
]


@pytest.mark.skipif(sys.platform != "linux", reason="reads resident memory from /proc")
@pytest.mark.parametrize("calls", CALLS, ids=["losses and scores", "draws, hsic and own kernels"])
def test_memory_is_linear(calls):
    peaks = map(float, processes.python("-c", SCRIPT.format(calls=calls))[0].split())
    for (call, (*_, limit)), peak in zip(calls.items(), peaks, strict=True):
        assert peak < limit, call
