"""Series and subjects get blocks and groups with no flag, and independent rows do not."""

import numpy as np
import pytest

import fastmmd

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore:fastmmd leaves out")

from bench.studies.drift import dealt, hourly, series, shops, subjects  # noqa: E402

KINDS = {
    "series": (lambda draw, side: series(draw, 0.9), "Blocks of"),
    "hourly": (hourly, "Blocks of"),
    "shuffled hours": (lambda draw, side: hourly(draw, side).sample(frac=1, random_state=0), "Blocks of"),
    "shuffled numbers": (
        lambda draw, side: (
            subjects(draw, np.arange(40))
            .assign(who=np.arange(200) // 5 + 40 * side)
            .sample(frac=1, random_state=0)
        ),
        "Groups of rows with the same 'who'",
    ),
    "shops": (lambda draw, side: shops(draw, side, 80), "Blocks of"),
    "subjects": (
        lambda draw, side: subjects(draw, 40 * side + np.arange(40)),
        "Groups of rows with the same 'who'",
    ),
}


def pair(make, seed):
    draw = np.random.default_rng(seed)
    return make(draw, 0), make(draw, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_the_level_holds_and_a_shift_is_found(kind):
    make, permuted = KINDS[kind]
    results = [fastmmd.mmd_test(*pair(make, seed), permutations=39, seed=seed) for seed in range(30)]
    assert sum(result.pvalue <= 0.05 for result in results) <= 4
    assert all(result.notes[-1].startswith(permuted) for result in results)
    a, b = pair(make, 0)
    result = fastmmd.mmd_test(a, b.assign(x=b["x"] + 3 * a["x"].std()), seed=0)
    assert result.pvalue <= 0.01 and result.columns[0].name == "x"


def named(name, labels, rows=5):
    def make(draw, side):
        frame = subjects(draw, np.arange(40), rows).drop(columns="who")
        return frame.assign(**{name: np.repeat(labels(draw, side), rows)}).sample(frac=1, random_state=0)

    return make


@pytest.mark.parametrize(
    ("make", "permuted"),
    [
        (named("animal", lambda draw, side: draw.integers(10**5, 10**6, 40)), "same 'animal'"),
        (named("cust_no", lambda draw, side: 7 * np.arange(40) + 1000 * side), "same 'cust_no'"),
        (named("subject", lambda draw, side: np.arange(40), rows=15), "same 'subject'"),
        (lambda draw, side: series(draw, 0.8).assign(depth=np.arange(300) / 2), "Blocks of"),
        (
            lambda draw, side: series(draw, 0.8).assign(
                at=[f"8:{i // 60:02}:{i % 60:02}" for i in range(300)]
            ),
            "Blocks of",
        ),
        (shops, "steps of 'date'"),
    ],
)
def test_what_is_permuted(make, permuted):
    assert permuted in fastmmd.mmd_test(*pair(make, 0), permutations=19).notes[-1]


def test_a_memory_that_only_one_set_has_is_no_evidence():
    draw = np.random.default_rng(0)
    assert fastmmd.mmd_test(series(draw, 0), series(draw, 0.9), permutations=19).notes == ()


def test_one_series_split_at_random_is_dealt_anew_by_rows():
    for seed in range(5):
        a, b = dealt(np.random.default_rng(seed))
        result = fastmmd.mmd_test(a, b.assign(x=b["x"] + a["x"].std()), permutations=99, seed=0)
        assert result.notes == () and result.columns[0] == ("x", 0.01)
        apart = dealt(np.random.default_rng(seed), one_series=False)
        assert fastmmd.mmd_test(*apart, permutations=19).notes[-1].startswith("Blocks of")


def test_an_amount_that_explains_another_column_is_no_subject():
    def make(draw, side):
        heat = draw.integers(30, size=300)
        return pd.DataFrame({"heat": heat + 30 * side, "x": heat + draw.normal(size=300)})

    result = fastmmd.mmd_test(*pair(make, 0), seed=0)
    assert result.notes == () and result.columns[0] == ("heat", 0.001)


def test_another_regions_postal_codes_are_no_subjects():
    make = named("zip", lambda draw, side: 10_000 + 80_000 * side + draw.choice(200, 40, replace=False))
    assert fastmmd.mmd_test(*pair(make, 0), seed=0).columns[0] == ("zip", 0.001)


def test_very_many_groups_keep_the_level_in_bundles(monkeypatch):
    monkeypatch.setattr("fastmmd._drift.splits.MOST_GROUPS", 30)
    monkeypatch.setattr("fastmmd._drift.splits.LEAST_BUNDLES", 10)
    draw, groups = np.random.default_rng(0), (np.arange(200) // 4, 50 + np.arange(160) // 4)

    def pvalue(shift):
        a, b = (draw.normal(size=90)[labels] for labels in groups)
        return fastmmd.mmd_test(a, b + shift, groups=groups, permutations=39, seed=0).pvalue

    assert sum(pvalue(0) <= 0.05 for _ in range(40)) <= 5 and pvalue(2) <= 0.05


def test_given_groups_and_blocks_are_obeyed():
    a, b = pair(KINDS["subjects"][0], 0)
    assert fastmmd.mmd_test(a, b, groups="who", seed=0).notes == ("Whole groups were permuted.",)
    a, b = pair(KINDS["series"][0], 1)
    assert fastmmd.mmd_test(a, b, block=30, seed=0).notes == ("Blocks of 30 rows were permuted.",)
    declared, as_arrays = (
        fastmmd.mmd_test(a, b, block=1, seed=0),
        fastmmd.mmd_test(a.to_numpy(), b.to_numpy()),
    )
    assert declared.notes == as_arrays.notes == () and declared.pvalue <= 0.01
    with pytest.raises(ValueError, match="too few groups or blocks"):
        fastmmd.mmd_test(a, b, block=150)


def test_groups_with_rows_in_both_sets_show_a_small_change():
    draw = np.random.default_rng(0)
    before = subjects(draw, np.arange(40))
    after = before.assign(x=before["x"] + 0.15 + 0.1 * draw.normal(size=200))
    groups = before["who"], after["who"]
    assert (
        fastmmd.mmd_test(before["x"].to_numpy(), after["x"].to_numpy(), groups=groups, seed=0).pvalue <= 0.01
    )


@pytest.mark.parametrize("order", ["x", "kind", "a change midway"])
def test_a_sorted_file_and_a_change_midway_are_no_series(order):
    def make(draw, side):
        x = draw.normal(size=300)
        frame = pd.DataFrame(
            {"row": range(300), "x": x, "y": x + draw.normal(size=300), "kind": np.where(x > 0, "b", "a")}
        )
        return (
            frame.sort_values(order) if order in frame else frame.assign(x=x + 2 * side * (frame.index > 150))
        )

    assert not any("permuted" in note for note in fastmmd.mmd_test(*pair(make, 0), permutations=19).notes)


@pytest.mark.parametrize(
    ("make", "flags"),
    [
        (lambda draw, side: series(draw, 0.99, rows=100), []),
        (lambda draw, side: subjects(draw, 2 * side + np.arange(2), 50).rename(columns={"who": "id"}), []),
        (lambda draw, side: series(draw, 0), ["--block", 150]),
    ],
)
def test_too_few_to_tell(make, flags, verdict):
    frames = pair(make, 0)
    assert verdict(frames, "--json", *flags)["drift"] is None and "too few to tell" in verdict(frames, *flags)
    with pytest.raises(SystemExit) as stop:
        verdict(frames, "--fail-on-drift", *flags)
    assert stop.value.code == 4
    if not flags:
        with pytest.warns(UserWarning, match="too few to tell"):
            fastmmd.mmd_test(*frames)
