"""Runs the kernels as PTX for sm_89, and prints errors, faults and instruction counts as JSON.

Compiling cannot share a process with the interpreter: `TRITON_INTERPRET=0 python tests/compiled_kernels.py
GROUP`.
"""

import json
import re
import sys
import warnings
from functools import partial

import ptx
import torch

import fastmmd
from bench import regimes
from bench.stand_in import pretend_gpu
from fastmmd import reference
from fastmmd.kernels import Energy, Gaussian


def measure(ours, exact, *inputs, weight=1.0, barriers=True):
    report, gates = ptx.Report(), []

    def run(launch):
        text = launch.compiled.asm["ptx"]
        ptx.run(
            launch.compiled,
            launch.grid,
            launch.arguments,
            report,
            text if barriers else re.sub(r"bar\.sync\s+0;", "", text),
        )
        if launch.name == "total" and launch.arguments["gate_ptr"] is not None:
            gates.append(bool(launch.arguments["gate_ptr"].any()))

    with pretend_gpu(89, build=True, run=run) as launches:
        value, gradients = regimes.value_and_gradients(ours, *inputs)
    truth, true_gradients = regimes.value_and_gradients(exact, *(rows.double() for rows in inputs))
    return {
        "value": ((value - truth).abs() / (3e-5 * truth.abs() + 3e-7 * weight)).max().item(),  # of its bound
        "gradient": max(map(regimes.relative_error, gradients, true_gradients)),
        "faults": list(report.faults),
        "redone": any(gates),
        "instructions": report.instructions,
        "float64 instructions": report.float64_instructions,
        "kernels": sorted({launch.name for launch in launches}),
        "compilations": sorted({launch.compiled.hash for launch in launches}),
    }


def mmd2(a, b, sigmas=fastmmd.PAPER_SIGMAS, **how):
    return measure(
        partial(fastmmd.mmd2, a, sigmas=sigmas), partial(reference.mmd2, a, sigmas=sigmas), b, **how
    )


def fused():
    sets = regimes.everyday_sets(128, 128)
    results = {
        name: mmd2(*sets[name]) for name in ("plain", "ten clusters", "padding", "one-hot", "small values")
    }
    results |= {name: mmd2(*regimes.make(name, 128, 128, 128)) for name in ("clusters", "close")}
    a, b, sigmas = regimes.make("pixels", 270, 37, 128)
    return results | {"odd sizes": mmd2(a, b, sigmas[1:])}  # as many bandwidths as the others have


def control():
    return {"no barriers": mmd2(*regimes.make("plain", 20, 20, 128), barriers=False)}


def others():
    a, b, _ = regimes.make("clusters", 35, 70, 130)
    y, x = regimes.conditions("dense", 35), torch.randn(35, 3)
    draws = {"draws": 2, "kernel": Energy(), "ridge": 1}
    medians = [Gaussian(torch.pdist(rows.double()).quantile(0.5).item()) for rows in (a, x)]
    return {
        "long rows, two draws": measure(
            partial(fastmmd.cmmd, a, y, **draws), partial(reference.cmmd, a, y, **draws), b, weight=1e4
        ),
        "hsic": measure(
            partial(fastmmd.hsic, a),
            partial(reference.hsic, a, kernel=medians[0], y_kernel=medians[1]),
            x,
            weight=0.01,
        ),
    }


def rarer():
    """Not run by the tests, as each case compiles its own sweeps."""
    a, b, _ = regimes.make("pixels", 70, 45, 20)
    labels, weights, results = (torch.arange(70) % 3, torch.arange(45) % 4), torch.rand(70), {}
    ladder = fastmmd.sigma_ladder(a, b).tolist()
    for name, options in {
        "ladder": {"sigmas": "ladder"},
        "weights": {"a_weights": weights, "unbiased": True, "sigmas": 200.0},
        **{str(kernel): {"kernel": kernel} for kernel in regimes.kernels_for(200.0)},
    }.items():
        exact = {"sigmas": ladder} if name == "ladder" else options
        size = reference.gram(a, kernel=options.get("kernel", Gaussian(1))).abs().mean().clamp(min=1).item()
        results[name] = measure(
            partial(fastmmd.mmd2, **options), partial(reference.mmd2, **exact), a, b, weight=size
        )
    results["labels"] = measure(
        *(lambda x, g, on=on: on.cmmd(x, labels[0], g, labels[1]) for on in (fastmmd, reference)), a, b
    )
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    return results | {"own products": mmd2(*regimes.make("plain", 70, 45, 130))}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    print(json.dumps({name: result for group in sys.argv[1:] for name, result in globals()[group]().items()}))
