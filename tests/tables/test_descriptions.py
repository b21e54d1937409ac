"""A change is planted, and the sentence about it is read back against the data."""

import re

import numpy as np
import pytest

import fastmmd

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore:fastmmd leaves out")
SHARES = r"([\d.]+)% → ([\d.]+)%"


def said(before, after):
    result = fastmmd.mmd_test(
        pd.DataFrame({"x": before}), pd.DataFrame({"x": after}), permutations=199, seed=0
    )
    assert result.pvalue <= 0.01
    return result.columns[0].change


def abbreviated(number):
    return f"{number / 1e6:.3g}M" if number >= 1e6 else f"{number / 1e3:.3g}K"


SPELLINGS = ["{:.3f}".format, "${:,.2f}".format, "{:.2f} kg".format, "{:012.2f}".format, abbreviated]


@pytest.mark.parametrize("seed", range(30))
def test_the_sentence_is_true(seed):
    draw = np.random.default_rng(seed)
    spell, kind = SPELLINGS[seed % 5], ["scaled", "zeros", "blanks", "word"][seed // 5 % 4]
    numbers = [draw.lognormal(13, 0.4, draw.integers(400, 800)) for _ in "ab"]
    numbers[1] *= draw.choice([0.4, 2.7]) if kind == "scaled" else 1
    blank = draw.choice([0, 0.3, 0.7])
    sets = [
        np.where(draw.random(len(each)) < blank, "", list(map(spell, each))).astype(object)
        for each in numbers
    ]
    planted = {"zeros": spell(0), "blanks": "", "word": "n/k"}.get(kind)
    if planted is not None:
        filled = np.flatnonzero(sets[1] != "")
        sets[1][draw.permutation(filled)[: int(draw.uniform(0.15, 0.2) * len(sets[1]))]] = planted
    sentence = said(*sets)
    if kind == "scaled":
        found = re.fullmatch(r"median ([\d,.]+)\D* → ([\d,.]+)\D*", sentence).groups()
        medians = [np.median(each[cells != ""]) for each, cells in zip(numbers, sets, strict=True)]
        assert [float(text.replace(",", "")) for text in found] == pytest.approx(medians, rel=0.02)
    else:
        pattern = {
            "zeros": rf"0\D* in {SHARES} of rows",
            "blanks": f"blank {SHARES}",
            "word": f"'n/k' {SHARES}",
        }[kind]
        shares = [100 * np.mean(cells == planted) for cells in sets]
        assert list(map(float, re.fullmatch(pattern, sentence).groups())) == pytest.approx(shares, abs=0.51)


def test_infinities_have_no_mean():
    frame = pd.DataFrame({"x": [-np.inf, 1, 2, 3, np.inf]})
    assert fastmmd.mmd_test(frame, frame, permutations=19).columns[0].change == "median 2 → 2"


def test_a_sentence_speaks_in_the_datas_units():
    steps = np.random.default_rng(0).permutation(101)
    assert said([f"{i}%" for i in steps], [f"{i + 40}%" for i in steps]) == "median 50% → 90%"
    days = np.datetime64("2024-01-01") + steps
    assert said(days, days + 40) == "median 2024-02-20 → 2024-03-31"
    waits = pd.to_timedelta(steps, "min")
    assert said(waits, waits + pd.Timedelta(hours=1)) == "median 0:50 → 1:50"
    assert said([[i, i] for i in steps], [(i, i + 80) for i in steps]) == "list mean: median 50 → 90"
    links = [
        [f"http://{['shop.com', 'news.com', 'news.org'][i % share]}/{i:x}" for i in range(600)]
        for share in (2, 3)
    ]
    assert said(*links) in ("written with 'shop' 50% → 33%", "written with 'news' 50% → 67%")
    many = np.random.default_rng(0).normal(size=(2, 1000))
    many[1, :30] = 5000 + np.arange(30)
    assert said(*many) == "5000 or more in 0% → 3% of rows"
    assert re.fullmatch(
        r"written with '(g' 100% → 0%|kg' 0% → 100%)",
        said([f"{i} g" for i in steps], [f"{i} kg" for i in steps]),
    )
