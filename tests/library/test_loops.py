"""The C++ loops, in each build that this processor can run."""

import importlib.util
import platform
import random
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import fastmmd
from bench import regimes
from bench.regimes import relative_error, value_and_gradients
from fastmmd import reference
from fastmmd.backends.cpu import library

pytestmark = [
    pytest.mark.usefixtures("poisoned_memory"),
    pytest.mark.skipif(
        (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="the loops are for x86 Linux"
    ),
]


@pytest.fixture(params=["AVX2", "AVX512"])
def calls(request, monkeypatch):
    """Selects a build, and records the name and result of each call to it."""
    if torch.backends.cpu.get_cpu_capability() not in (request.param, "AVX512"):
        pytest.skip(f"this processor has no {request.param}")
    if (loops := library.load(request.param)) is None:
        pytest.skip("the C++ loops were not built; `pip install -e .` builds them")
    recorded, call = [], library.call

    def record(name, *arguments):
        recorded.append((name, call(name, *arguments)))
        return recorded[-1][1]

    monkeypatch.setattr(library, "loops", loops)
    monkeypatch.setattr(library, "call", record)
    return recorded


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_the_loops_build(tmp_path):
    """An install passes over a failed build, so nothing else would show one."""
    if not all(importlib.util.find_spec(f"{library.__package__}._{name}") for name in ("avx2", "avx512")):
        command = [
            sys.executable,
            "setup.py",
            "build_ext",
            "-b",
            tmp_path / "lib",
            "-t",
            tmp_path / "objects",
        ]
        built = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
        assert len(list(tmp_path.rglob("_avx*.so"))) == 2, built.stderr


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("regime", regimes.REGIMES)
def test_drawn_sizes_in_each_regime(regime, seed, calls):
    pick = random.Random(f"{regime} {seed}")
    n, m = (pick.randint(2, (9, 70, 160, 900)[seed]) for _ in range(2))
    features = pick.randint(1, (1100, 1100, 200, 30)[seed])
    a, b, sigmas = regimes.make(regime, n, n if regime == "close" else m, features, seed)
    options = {"sigmas": sigmas, "unbiased": pick.random() < 0.5}
    value, gradients = value_and_gradients(partial(fastmmd.mmd2, **options), a, b)
    truth, true_gradients = value_and_gradients(partial(reference.mmd2, **options), a.double(), b.double())
    assert value.item() == pytest.approx(truth.item(), rel=3e-5, abs=3e-7)
    assert max(map(relative_error, gradients, true_gradients)) <= (1e-3 if regime == "close" else 1e-4)
    assert (
        fastmmd.rbf_gram(a, b, sigmas=sigmas) - reference.rbf_gram(a, b, sigmas=sigmas)
    ).abs().max() <= 1e-4


def test_cmmd_is_four_calls(calls):
    x, x_gen, _ = regimes.make("plain", 64, 64, 600)
    fastmmd.cmmd(x, regimes.conditions("dense", 64), x_gen.requires_grad_()).backward()
    assert [name for name, _ in calls] == ["matrix", "solve", "paired", "pair_sum"]


@pytest.mark.parametrize(
    ("regime", "rows", "bits"), [("plain", 64, 32), ("clusters", 64, 32), ("close", 64, 64), ("plain", 8, 64)]
)
def test_arithmetic_widens_only_when_it_must(regime, rows, bits, calls):
    a, b, _ = regimes.make(regime, rows, rows, 600)
    fastmmd.mmd2(a, b.requires_grad_()).backward()
    assert calls == [("pair_sum", bits)]


@pytest.mark.parametrize(("rows", "names"), [(20, {"matrix"}), (700, {"step"})])
def test_exponentials_over_their_whole_range(rows, names, calls):
    b = torch.linspace(0, 15, rows)
    gram = fastmmd.rbf_gram(b / 1e3, b, sigmas=1)
    assert {called for called, _ in calls} == names
    torch.testing.assert_close(gram.double(), reference.rbf_gram(b / 1e3, b, sigmas=1), rtol=2e-5, atol=1e-30)


@pytest.mark.parametrize("same", [False, True])
@pytest.mark.parametrize(("rows", "features"), [(1, 9), (37, 3), (67, 21), (530, 130)])
def test_a_tile_of_distances_is_accurate_relative_to_itself(rows, features, same, calls, steer):
    steer(without=["cpu-few-rows"])
    a = torch.randn(rows + 20, features)
    a[-5:] = a[:5] + 1e-3
    b, kernel = None if same else a[20:], fastmmd.kernels.Energy(2)
    found = fastmmd.gram(a, b, kernel=kernel).double()
    torch.testing.assert_close(found, reference.gram(a, b, kernel=kernel), rtol=2e-5, atol=0)
    assert {name for name, _ in calls} == {"step"}


def test_float64_keeps_its_digits(calls):
    a, b = torch.randn(2, 37, 19, dtype=torch.float64)
    value, gradients = value_and_gradients(fastmmd.mmd2, a, b)
    truth, true_gradients = value_and_gradients(reference.mmd2, a, b)
    assert max(map(relative_error, (value, *gradients), (truth, *true_gradients))) <= 1e-13


@pytest.mark.parametrize("rows", [1, 3, 31, 64, 77, 128])
def test_weights_and_their_gradient(rows, calls):
    y, upstream = torch.randn(3, rows, 5, dtype=torch.float64), torch.randn(rows, rows)
    expected = torch.stack([reference.cmmd_weights(system) for system in y])
    assert relative_error(fastmmd.cmmd_weights(y, batch_dims=1), expected) <= 1e-10
    assert [name for name, _ in calls] == ["matrix", "solve"]
    found, true = (
        value_and_gradients(lambda y, weights=weights: weights(y) * upstream, y[0])[1][0]
        for weights in (fastmmd.cmmd_weights, reference.cmmd_weights)
    )
    torch.testing.assert_close(found, true)


@pytest.mark.parametrize("rows", [64, 500])
def test_a_saturated_kernel_gives_exact_zeros(rows, calls):
    a, b = 100 * torch.randn(2, rows, 300)
    value, gradients = value_and_gradients(partial(fastmmd.mmd2, sigmas=1, unbiased=True), a, b)
    assert not any(result.any() for result in (value, *gradients, fastmmd.rbf_gram(a, b, sigmas=1)))


def test_the_number_of_threads_changes_no_bit(calls):
    a, b, _ = regimes.make("plain", 67, 67, 1300)
    y = torch.randn(5, 67, 3)

    def results(threads):
        torch.set_num_threads(threads)
        value, gradients = value_and_gradients(lambda x, x_gen: fastmmd.cmmd(x, y[0], x_gen), a, b)
        return value, *gradients, fastmmd.rbf_gram(a), fastmmd.cmmd_weights(y, batch_dims=1)

    try:
        assert all(map(torch.equal, results(1), results(3)))
    finally:
        torch.set_num_threads(1)


def test_a_lazily_negated_view_is_read_with_its_sign(backend, device):
    a = torch.complex(*torch.randn(2, 1, 1, device=device)).conj().imag
    assert a.is_neg() and a.is_contiguous()
    assert fastmmd.mmd2(a, a.clone(), backend=backend).item() == pytest.approx(0, abs=3e-7)
