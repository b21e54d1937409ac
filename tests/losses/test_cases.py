"""Small inputs with known answers. Each is a fault that some kernel library has had."""

import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fastmmd

A, B = [0.0, 1.0], [2.0, 4.0]
close = partial(pytest.approx, abs=2e-6)


@pytest.fixture
def on(backend, device):
    """The public functions at σ = 1, taking lists."""

    def bound(function, **fixed):
        def call(*sets, **options):
            tensors = [torch.tensor(rows, device=device) if isinstance(rows, list) else rows for rows in sets]
            return function(*tensors, **{**fixed, **options}, backend=backend)

        return call

    functions = {name: bound(getattr(fastmmd, name), sigmas=1.0) for name in ("mmd2", "cmmd")}
    functions |= {
        name: bound(getattr(fastmmd, name), sigma=1.0) for name in ("rke", "mode_count", "rrke", "vendi")
    }
    return SimpleNamespace(
        **functions, median_sigma=bound(fastmmd.median_sigma), tensor=partial(torch.tensor, device=device)
    )


@pytest.mark.parametrize(
    ("b", "biased", "unbiased"),
    [(B, 0.994278, 0.365211), (A, 0.0, -0.393469), ([2.0, 4.0, 5.0], 1.052710, 0.606306)],
)
def test_estimators(on, b, biased, unbiased):
    assert on.mmd2(A, b).item() == close(biased)
    assert on.mmd2(A, b, unbiased=True).item() == close(unbiased)


def test_one_row(on):
    assert on.mmd2([0.0], [1.0]).item() == close(0.786939)
    with pytest.raises(ValueError, match=r"unbiased.*two rows in a"):
        on.mmd2([0.0], [1.0], unbiased=True)


@pytest.mark.parametrize(("b", "expected"), [(B, [0.1673, -0.6232]), (A, [0.0, 0.0])])
def test_gradient(on, b, expected):
    a = on.tensor(A, requires_grad=True)
    on.mmd2(a, b).backward()
    assert a.grad.tolist() == pytest.approx(expected, abs=5e-5 if any(expected) else 1e-12)


@pytest.mark.parametrize("sigma", [0, -1, math.nan, math.inf, [1, 0], torch.tensor([1.0, -1.0])])
def test_bad_bandwidth(on, sigma):
    with pytest.raises(ValueError, match="sigmas must be positive and finite"):
        on.mmd2(A, B, sigmas=sigma)


@pytest.mark.parametrize(
    ("offset", "dtype"), [(1e4, torch.float32), (300, torch.float16), (30, torch.bfloat16)]
)
def test_offsets_change_nothing_even_under_autocast(on, device, offset, dtype):
    a, b = ((on.tensor(rows) + offset).to(dtype) for rows in (A, B))
    with torch.autocast(device, torch.bfloat16 if device == "cpu" else torch.float16):
        value = on.mmd2(a, b)
    assert value.dtype == torch.float32
    assert value.item() == close(0.994278)


def test_repeated_rows(on, backend, device, events):
    on.mmd2(A, B)
    compiled = device == "cuda" or "cpu" in events
    copies = 150 if (backend, device) == ("triton", "cpu") else 25_000 if compiled else 2_500
    assert on.mmd2(A * copies, B * copies).item() == close(0.994278)


def test_zero_median(on):
    assert on.median_sigma(A, B).item() == 2
    assert on.median_sigma([3.0, 3.0], [3.0, 3.0]).item() == 1


def test_singular_conditions(on):
    assert on.cmmd(A, [0.0, 0.0], B).item() == close(0.984409)


def test_conditioning_matters(on):
    assert on.cmmd([0.0, 1.0], [0.0, 10.0], [1.0, 0.0]).item() == close(1.542866)
    assert on.mmd2([0.0, 1.0], [1.0, 0.0]).item() == close(0)


def test_python_floats_keep_their_digits():
    a, b = ([1.7e9 + step for step in steps] for steps in ((0, 10, 20), (30, 40, 50)))
    assert fastmmd.mmd2(a, b, sigmas=10).item() == close(1.063465)


def test_masked_entries_are_refused():
    with pytest.raises(ValueError, match="masked"):
        fastmmd.mmd2(np.ma.masked_array([0.0, 1.0, 9.0], [0, 0, 1]), B)


@pytest.mark.parametrize("scale", [1e20, 1e-25])
@pytest.mark.parametrize("copies", [1, 200])
def test_extreme_scales(on, scale, copies):
    a, b = (on.tensor(rows * copies) * scale for rows in (A, B))
    assert on.median_sigma(a[:2], b[:2]).item() == pytest.approx(2 * scale, rel=1e-6, abs=0)
    assert on.mmd2(a, b, sigmas=scale).item() == close(0.994278)


def test_numpy_scalars_are_numbers():
    assert fastmmd.mmd_test(A, B, seed=np.int64(3)) == fastmmd.mmd_test(A, B, seed=3)
    assert fastmmd.rrke(A, B, sigma=np.float32(1), subsample=np.int8(1), seed=np.int64(3)).isfinite()
    assert fastmmd.kernels.Gaussian(np.array([1, 2])) == fastmmd.kernels.Gaussian((1.0, 2.0))


@pytest.mark.parametrize("rows", [2, 500])
def test_another_default_device_changes_nothing(rows):
    a, b = torch.randn(2, rows, 9)
    calls = [
        *(lambda: fastmmd.mmd2(a, b, sigmas="median"), lambda: fastmmd.cmmd(a, b, b)),
        *(
            lambda: fastmmd.mmd_test(a, b, seed=0, permutations=9).pvalue,
            lambda: fastmmd.mmd_estimate(a, b).value,
        ),
        *(
            lambda: fastmmd.hsic_test(a, b, seed=0, permutations=9).pvalue,
            lambda: fastmmd.cmmd_test(a, b, b, seed=0).pvalue,
        ),
        lambda: fastmmd.rrke(a, b, sigma=3, subsample=9),
    ]
    expected = [call() for call in calls]
    with torch.device("meta"):
        assert [call() for call in calls] == expected
