"""Runs the kernels as PTX for sm_89, and prints errors, faults and instruction counts as JSON.

Each call takes its real path to the driver of bench/null_gpu.py, and the PTX is run on the parameters that
arrive there. Compiling cannot share a process with the interpreter:
`TRITON_INTERPRET=0 python tests/compiled_kernels.py GROUP`.
"""

import contextlib
import gc
import json
import os
import re
import sys
import warnings
from functools import partial
from unittest import mock

import processes
import ptx
import torch
import triton

import fastmmd
from bench import regimes
from bench.null_gpu import null_gpu, recorded
from bench.sass import code_of
from fastmmd import reference
from fastmmd._engine import plans
from fastmmd._engine.triton.program import Buffer, Program
from fastmmd.kernels import Energy, Gaussian, Laplace, Linear, Matern, Polynomial, RationalQuadratic

CAPABILITY = int(os.environ.get("CAPABILITY", 89))


def buffers_in(value):
    if isinstance(value, tuple):
        return [buffer for item in value for buffer in buffers_in(item)]
    return [value] if isinstance(value, Buffer) else []


@contextlib.contextmanager
def emulated(report, ran, barriers=True):
    """`ran` gets each launch, with its compiled kernel and the float64 instructions that it ran."""
    replay = Program.replay

    def run(program, operands, addresses):
        parameters = []
        with recorded(
            lambda given: parameters.append(ptx.read_parameters(program.compiled[len(parameters)], given))
        ) as seen:
            replay(program, operands, addresses)
        if operands[-1] is not None:
            operands[-1].fill_(torch.nan)
        for launch, compiled, values, at_driver in zip(
            program.launches, program.compiled, parameters, seen, strict=True
        ):
            regions = [
                (operands[buffer.place].data_ptr() + buffer.offset, buffer.size * buffer.dtype.itemsize)
                for buffer in buffers_in(tuple(launch.arguments.values()))
            ]
            text, before = compiled.asm["ptx"], report.float64_instructions
            ptx.run(
                compiled,
                at_driver.grid,
                values,
                regions,
                report,
                text if barriers else re.sub(r"bar\.sync\s+0;", "", text),
            )
            ran.append(
                (
                    launch,
                    compiled,
                    (report.float64_instructions - before) / at_driver.blocks / at_driver.threads,
                )
            )

    with null_gpu(CAPABILITY, arithmetic=True), mock.patch.object(Program, "replay", run):
        yield


def measure(ours, exact, *inputs, weight=1.0, barriers=True, gradient=True):
    report, ran = ptx.Report(), []
    results = regimes.value_and_gradients if gradient else lambda function, *given: (function(*given), ())
    with emulated(report, ran, barriers):
        value, gradients = results(ours, *inputs)
    truth, true_gradients = results(exact, *(rows.double() for rows in inputs))
    share = ((value - truth).abs() / (3e-5 * truth.abs() + 3e-7 * weight)).nan_to_num(torch.inf)
    return {
        "value": share.max().item(),  # of its bound
        "gradient": max(map(regimes.relative_error, gradients, true_gradients), default=0),
        "faults": list(report.faults),
        "redone": any(launch.name == "finish" and float64 > 100 for launch, _, float64 in ran),
        "instructions": report.instructions,
        "float64 instructions": report.float64_instructions,
        "kernels": [launch.name for launch, *_ in ran],
        "formulas": sorted(
            {each.formula.name.value for launch, *_ in ran if (each := launch.arguments.get("sweep"))}
            | {each.name.value for launch, *_ in ran if (each := launch.arguments.get("formula"))}
        ),
        "compilations": sorted({compiled.hash for _, compiled, _ in ran}),
    }


def both(name, *fixed, **options):
    return [partial(getattr(on, name), *fixed, **options) for on in (fastmmd, reference)]


def mmd2(a, b, sigmas=fastmmd.PAPER_SIGMAS, **how):
    return measure(*both("mmd2", a, sigmas=sigmas), b, **how)


def cmmd(x, y, x_gen, **options):
    ridge = options.get("ridge", 0.01)
    return measure(
        *both("cmmd", x, y, **options),
        x_gen,
        weight=reference.cmmd_weights(y, ridge=ridge).abs().sum().item(),
    )


def tile_loop(name):
    """Of the last plan's sweep on plain data: machine instructions for a pair, and those that spill."""
    program = next(
        plan.run
        for plan in reversed(plans._plans.values())
        if name in [each.name for each in plan.run.launches]
    )
    launch, compiled = next(
        pair for pair in zip(program.launches, program.compiled, strict=True) if pair[0].name == name
    )
    return code_of(compiled).per_pair(launch.tiles)


def few_rows():
    """The paper's call, with each kind of solve."""
    x, x_gen, _ = regimes.make("plain", 37, 37, 260)
    y = {kind: regimes.conditions(kind, 37) for kind in ("diagonal", "dense", "singular")}
    results = {
        kind: cmmd(x, torch.nn.functional.pad(y[kind], (0, 64 - y[kind].shape[1])), x_gen) for kind in y
    }
    results["close"] = cmmd(x, torch.nn.functional.pad(y["dense"], (0, 61)), x + 1e-4 * x_gen)
    x, x_gen, _ = regimes.make("plain", 50, 50, 300)
    results["other sizes"] = cmmd(x, regimes.conditions("diagonal", 50), x_gen)
    results["blind"] = measure(
        partial(fastmmd.cmmd, 45 * x, regimes.conditions("diagonal", 50)),
        partial(
            reference.cmmd,
            45 * x,
            regimes.conditions("diagonal", 50),
            sigmas=[32 * s for s in fastmmd.PAPER_SIGMAS],
        ),
        x_gen,
        weight=50,
    )
    observed, draws = torch.randn(3, 20), torch.randn(5, 3, 20)
    results["score"] = measure(
        lambda z: fastmmd.kernel_score(observed, z),
        lambda z: torch.stack([reference.kernel_score(observed[i], z[:, i]) for i in range(3)]),
        draws,
    )
    y = y["singular"][:14]
    truth = reference.cmmd_weights(y, ridge=1e-6)
    results["tiny ridge"] = measure(
        *both("cmmd_weights", ridge=1e-6), y, weight=truth.max().item(), gradient=False
    )
    return results


def fused():
    sets = regimes.everyday_sets(256, 128)
    results = {name: mmd2(*sets[name], (12.0,)) for name in ("plain", "ten clusters", "padding", "one-hot")}
    results["tile loop"] = tile_loop("product_sweep")
    results["small values"] = mmd2(*sets["small values"], (12.0,))
    results["clusters"] = mmd2(*regimes.make("clusters", 256, 256, 128)[:2], (12.0,))
    results["close"] = mmd2(*regimes.make("close", 129, 129, 68)[:2], (12.0,))
    results["not close"] = mmd2(*regimes.make("plain", 129, 129, 68)[:2], (12.0,))
    a, b, sigmas = regimes.make("pixels", 270, 37, 100)
    return results | {"odd sizes": mmd2(a, b, sigmas[-1:])}


def short_rows():
    a, b, _ = regimes.make("plain", 140, 131, 3)
    results = {"plain": mmd2(a, b, (1.0,)), "tile loop": tile_loop("short_rows_sweep")}
    results["no barriers"] = mmd2(*regimes.make("close", 140, 131, 3)[:2], (1.0,), barriers=False)
    x, labels = torch.randn(20, 1), torch.arange(20) % 3
    results["labels, two draws"] = cmmd(x, labels, torch.randn(40, 1), draws=2, kernel=Energy(), ridge=1)
    ladder = fastmmd.sigma_ladder(x, x + 1).tolist()
    padded, weights = torch.cat([x, x[:1] / 0]), torch.cat([torch.rand(20), torch.zeros(1)])
    results["weights"] = measure(
        partial(fastmmd.mmd2, padded, a_weights=weights, sigmas="ladder", unbiased=True),
        partial(reference.mmd2, x, a_weights=weights[:20], sigmas=ladder, unbiased=True),
        x + 1,
    )
    results["large solve"] = cmmd(a, a, b[:, :3].repeat(2, 1)[:140], sigmas=1.0, ridge=1.0)
    # Without the guard there is no float64 sweep to compile. The same lines give each formula in float64.
    for kernel in (
        Laplace(2.0),
        Matern(2.0),
        Matern(2.0, 2.5),
        RationalQuadratic(2.0, 0.7),
        Energy(1.5),
        Polynomial(),
    ):
        size = reference.gram(x, kernel=kernel).abs().mean().clamp(min=1).item()
        ours = partial(fastmmd.mmd2, x, kernel=kernel, precision="tf32")
        results[str(kernel)] = measure(ours, partial(reference.mmd2, x, kernel=kernel), x.cos(), weight=size)
    return results


def long_rows():
    x, y = regimes.make("clusters", 130, 130, 140)[0], torch.randn(130, 1)
    kernels = {"kernel": Gaussian(torch.pdist(x.double()).quantile(0.5).item()), "y_kernel": Linear()}
    hsic = partial(fastmmd.hsic, y_kernel=Linear())
    results = {
        "hsic": measure(lambda z: hsic(z, y), lambda z: reference.hsic(z, y, **kernels), x, weight=0.01)
    }
    vectors = torch.randn(70, 5)
    results["product"] = measure(
        lambda z: fastmmd.kernel_matmul(z, x[:70], vectors, kernel=kernels["kernel"]),
        lambda z: reference.gram(z, x[:70].double(), kernel=kernels["kernel"]) @ vectors.double(),
        x,
        weight=30,
        gradient=False,
    )
    left, right = torch.randn(1, 70, 50), torch.randn(1, 50, 9)
    product = partial(fastmmd._engine.ops.multiply, options=fastmmd._engine.task.Options())
    return results | {"multiply": measure(product, torch.matmul, left, right, weight=30, gradient=False)}


def streams():
    """A plan must hold neither, or calls on two streams would race."""
    a, seen, workspaces, replay = torch.randn(20, 1), [], [], Program.replay

    def noted(program, operands, addresses):
        workspaces.append(operands[-1])
        replay(program, operands, addresses)

    with null_gpu(CAPABILITY), mock.patch.object(Program, "replay", noted):
        for stream in 0, 7:
            with (
                mock.patch.object(
                    triton.runtime.driver.active, "get_current_stream", lambda device, s=stream: s
                ),
                recorded() as launches,
            ):
                fastmmd.mmd2(a, a, sigmas=1.0, precision="tf32")
            seen += {launch.stream for launch in launches}
    return {"streams": seen, "workspaces": len({workspace.data_ptr() for workspace in workspaces})}


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    warnings.simplefilter("error", RuntimeWarning)  # that a route could not be built
    torch.manual_seed(0)
    processes.keep_freed_memory()
    gc.freeze()
    print(json.dumps({name: result for group in sys.argv[1:] for name, result in globals()[group]().items()}))
