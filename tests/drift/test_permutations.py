"""The permutation tests: their statistics, level and power."""

import itertools

import pytest
import torch

import fastmmd
from fastmmd import reference
from fastmmd._drift.splits import Splits
from fastmmd._engine import resampling
from fastmmd._losses.bandwidths import bind
from fastmmd.kernels import Energy, Gaussian, Linear


@pytest.mark.parametrize("n", [10, 13])
def test_each_shift_gets_its_hsic(n, backend, device, monkeypatch):
    monkeypatch.setattr(resampling, "BAND", 4)
    (x, y), options = torch.randn(2, n, 2, device=device), fastmmd._engine.task.Options(backend, "float32")
    sides = [resampling.CentredGram(bind(Gaussian(1), [z[None]], options), z[None], options) for z in (x, y)]
    found = resampling.shifted_inner_products(sides[0], torch.arange(n), sides[1], torch.arange(n)) / n**2
    torch.testing.assert_close(
        found,
        torch.stack(
            [reference.hsic(x, y.roll(-s, 0), kernel=Gaussian(1), y_kernel=Gaussian(1)) for s in range(n)]
        ),
    )


def flags(rows, share=0.1):
    return (torch.rand(rows) < share).float()


NULLS = {
    "independence": lambda **o: fastmmd.hsic_test(torch.randn(25, 2), torch.randn(25), **o),
    "independent flags": lambda **o: fastmmd.hsic_test(flags(60), flags(60), **o),
    "conditional": lambda **o: fastmmd.cmmd_test(
        (y := torch.randn(30)) + torch.randn(30), y, y + torch.randn(30), **o
    ),
    "classes": lambda **o: fastmmd.cmmd_test(
        (y := torch.randint(3, (30,))) + flags(30), y, y + flags(30), **o
    ),
    "rare flags": lambda **o: fastmmd.mmd_test(flags(300, 0.003), flags(300, 0.003), sigmas=1, **o),
    "blocks": lambda **o: fastmmd.mmd_test(torch.randn(90), torch.randn(70), pairs=3000, **o),
}


@pytest.mark.parametrize("name", NULLS)
def test_each_test_holds_its_level(name):
    """150 tests at level 0.1 reject 15 times on average, with a deviation of 3.7; fewer where splits tie."""
    rejections = sum(NULLS[name](permutations=39, seed=seed).pvalue <= 0.1 for seed in range(150))
    assert (0 if "flags" in name or name == "classes" else 5) <= rejections <= 25


def test_dependence_without_correlation_is_found(backend, device):
    x = torch.randn(100, device=device)
    found = fastmmd.hsic_test(
        x, x.square() + 0.3 * torch.randn_like(x), permutations=199, seed=0, backend=backend
    )
    assert found.pvalue == 0.005


def test_a_wrong_conditional_with_the_right_marginal_is_found(backend, device):
    y = torch.randn(150, device=device)
    x, x_gen = y + torch.randn_like(y), -y + torch.randn_like(y)
    assert fastmmd.cmmd_test(x, y, x_gen, permutations=199, seed=0, backend=backend).pvalue == 0.005
    assert fastmmd.mmd_test(x, x_gen, seed=0).pvalue > 0.05


@pytest.mark.parametrize(
    ("rows", "kernel"), list(itertools.product([200, 700], [None, Gaussian(1), Energy(), Linear()])), ids=str
)
def test_rounding_decides_no_tie(rows, kernel):
    a = torch.zeros(rows).index_fill(0, torch.tensor(7), 1)
    assert fastmmd.mmd_test(a, torch.zeros(rows), kernel=kernel, permutations=199, seed=0).pvalue == 1


def test_mostly_equal_rows_get_a_width_and_equal_rows_no_alarm():
    a, b = ((torch.arange(100) < count).float() for count in (5, 30))
    assert fastmmd.mmd_test(a, b, seed=0).pvalue <= 0.01 and fastmmd.median_sigma(a, b) == 1
    assert fastmmd.median_sigma(torch.zeros(9000).index_fill(0, torch.tensor(4), 3)) == 3
    same = torch.ones(9, 2)
    assert [
        test.pvalue
        for test in (
            fastmmd.mmd_test(same, same),
            fastmmd.hsic_test(same, a[:9]),
            fastmmd.cmmd_test(same, same, same),
        )
    ] == [1] * 3


def test_many_permutations_go_in_chunks(monkeypatch):
    counts, draw = [], Splits.draw
    monkeypatch.setattr(Splits, "draw", lambda *given: counts.append(given[1]) or draw(*given))
    assert fastmmd.mmd_test(torch.randn(20), torch.randn(20) + 9, permutations=19_999).pvalue == 1 / 20_000
    assert sum(counts) == 20_000 and max(counts) <= 8192


def test_the_conditional_test_is_right_past_one_tile():
    x, x_gen, y = torch.randn(3, 1100, 2)
    x_gen, kernel = x_gen + 0.3 * y, Gaussian(1.0)
    across = reference.gram(x, x_gen, kernel=kernel)
    pairs = (
        reference.gram(x, kernel=kernel) + reference.gram(x_gen, kernel=kernel) - across - across.T
    ) * reference.gram(y, kernel=kernel)
    result = fastmmd.cmmd_test(x, y, x_gen, sigmas=1, y_sigmas=1, permutations=399, seed=0)
    assert result.statistic == pytest.approx(pairs.fill_diagonal_(0).sum().item() / (1100 * 1099), rel=1e-4)
    assert result.null_distribution.std().item() == pytest.approx(
        2**0.5 * pairs.norm().item() / (1100 * 1099), rel=0.2
    )
