import pytest
import torch

import fastmmd
from fastmmd import reference
from fastmmd._drift import two_sample
from fastmmd._engine import tiles
from fastmmd._engine.task import Options
from fastmmd._losses.bandwidths import bind
from fastmmd.kernels import Gaussian


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("n", "m", "features"), [(9, 14, 2), (130, 60, 20)])
def test_each_permutation_gets_its_unbiased_mmd(n, m, features, dtype, backend, device, monkeypatch):
    monkeypatch.setattr(tiles, "tile_side", lambda rows: 128)
    pooled, sigmas = torch.randn(n + m, features, dtype=dtype) + 1e3, (2.0, 9.0)
    members = torch.stack([torch.randperm(n + m) < n for _ in range(6)], 1)
    options = Options(backend, "float32")
    rows = pooled[None].to(device)
    found = two_sample.permuted_statistics(
        bind(Gaussian(sigmas), [rows], options), rows, members, True, options
    ).cpu()
    expected = torch.tensor(
        [[reference.mmd2(pooled[s], pooled[~s], sigmas=w, unbiased=True) for s in members.T] for w in sigmas]
    )
    torch.testing.assert_close(found - found[:, :1], expected - expected[:, :1], rtol=0, atol=3e-7)


def test_statistic_floor_and_seed(backend, device):
    a, b = torch.randn(30, 2, device=device), torch.randn(25, 2, device=device) + 3
    result = fastmmd.mmd_test(a, b, sigmas=1, permutations=99, seed=0, backend=backend)
    assert result.pvalue == 0.01
    assert result.statistic == pytest.approx(reference.mmd2(a, b, sigmas=1, unbiased=True).item(), rel=3e-5)
    first, second = (fastmmd.mmd_test(a, b - 3, permutations=49, seed=4, backend=backend) for _ in range(2))
    assert first == second
    assert first.sigmas == pytest.approx(
        [fastmmd.median_sigma(a, b - 3).item() * 2.0**k for k in range(-3, 2)]
    )


@pytest.mark.parametrize("discrete", [False, True])
def test_level_under_the_null(discrete):
    """300 tests at level 0.1 reject 30 times on average, with a deviation of 5."""
    draw = (lambda rows: torch.randint(4, (rows, 2))) if discrete else (lambda rows: torch.randn(rows, 3))
    rejections = sum(
        fastmmd.mmd_test(draw(20), draw(13), permutations=39, seed=seed).pvalue <= 0.1 for seed in range(300)
    )
    assert 15 <= rejections <= 45


def test_the_ladder_finds_fine_structure_that_the_median_misses():
    a = torch.rand(300, 1) * 4
    b = torch.randint(8, (300, 1)) / 2 + 0.25
    assert fastmmd.mmd_test(a, b, seed=0).pvalue <= 0.01
    assert fastmmd.mmd_test(a, b, sigmas="median", seed=0).pvalue > 0.05


@pytest.mark.parametrize(
    "rows", [torch.ones(40, 3), torch.randn(200, 300) * 100], ids=["all equal", "saturated"]
)
def test_a_kernel_that_sees_nothing_rejects_nothing(rows):
    assert fastmmd.mmd_test(rows[::2], rows[1::2], sigmas=1, permutations=99, seed=0).pvalue > 0.9
