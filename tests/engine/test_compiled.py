"""The kernels as Triton compiles them, launched by their real path and run as PTX on the CPU."""

import functools
import importlib
import json
import pkgutil

import processes
import pytest

pytest.importorskip("triton")

from fastmmd import kernels
from fastmmd._engine.triton import kernels as source

FEW_ROWS = {"differences", "solve", "few_rows_sweep", "finish", "scale"}
FUSED = {"anchors", "pack", "product_sweep", "gather", "finish", "scale"}
SHORT_ROWS = {"differences", "short_rows_sweep", "gather", "finish", "scale"}
SHORT_ROWS |= {"labels", "shares", "moments", "variance", "shift"}
LONG_ROWS = FUSED | {"differences", "products", "count", "median", "centre", "centred_weights"}
LONG_ROWS |= {"multiply", "gram_product"}


def in_a_process(*arguments, **environment):
    compiling = {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1", "CUDA_VISIBLE_DEVICES": ""}
    return json.loads(processes.python(*arguments, **compiling, **environment)[0])


run_as_ptx = functools.partial(in_a_process, "tests/compiled_kernels.py")


def assert_right(results, expected_kernels, redone=()):
    for name, result in results.items():
        assert result["value"] <= 1 and result["gradient"] <= 1e-4 and not result["faults"], (name, result)
    assert {kernel for result in results.values() for kernel in result["kernels"]} == expected_kernels
    assert tuple(name for name, result in results.items() if result["redone"]) == redone


def test_these_tests_run_every_kernel():
    modules = [f"{source.__name__}.{each.name}" for each in pkgutil.iter_modules(source.__path__)]
    names = {name for module in map(importlib.import_module, modules) for name in vars(module)}
    launched = {name.removesuffix("_kernel") for name in names if name.endswith("_kernel")}
    assert launched == FEW_ROWS | FUSED | SHORT_ROWS | LONG_ROWS


def test_the_papers_call():
    results = run_as_ptx("few_rows")
    assert_right(results, FEW_ROWS, ("close",))
    assert results["other sizes"]["compilations"] == results["dense"]["compilations"]
    assert results["diagonal"]["instructions"] < 0.7 * results["dense"]["instructions"]  # It needs no factor.


def test_the_fused_sweep_is_short_and_has_no_cliff():
    results = run_as_ptx("fused")
    loop, plain = results.pop("tile loop"), results["plain"]
    assert loop["instructions"] <= 100 and not loop["spills"]
    assert_right(results, FUSED, ("close",))
    assert all(result["compilations"] == plain["compilations"] for result in results.values())
    assert plain["float64 instructions"] <= plain["instructions"] / 100
    assert results.pop("close")["instructions"] <= 10 * results["not close"]["instructions"]
    for name, result in results.items():
        assert result["instructions"] <= 2 * plain["instructions"], name


def test_short_rows_under_every_formula():
    results = run_as_ptx("short_rows", "streams")
    assert (results.pop("streams"), results.pop("workspaces")) == ([0, 7], 2)  # A plan holds neither.
    loop = results.pop("tile loop")
    assert loop["instructions"] <= 70 and not loop["spills"]
    assert any("race" in fault for fault in results.pop("no barriers")["faults"])
    assert_right(results, SHORT_ROWS)
    assert {name for result in results.values() for name in result["formulas"]} == set(kernels._FORMULAS)


def test_hsic_of_long_rows():
    assert_right(run_as_ptx("long_rows"), LONG_ROWS)


@pytest.mark.parametrize("capability", [75, 90])
def test_the_sweep_fits_the_oldest_and_the_newest_gpus(capability):
    """Loading a kernel checks its shared memory."""
    (sweep,) = in_a_process("-m", "bench.kernels", capability, "--features", 128, "--json").values()
    assert sweep["tensor cores"] == (capability != 75) and sweep["stack"] <= 512, sweep
