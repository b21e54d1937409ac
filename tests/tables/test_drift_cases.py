"""Tables that must differ, tables that must not, and files that must get a verdict."""

import gzip

import numpy as np
import pytest
import torch

import fastmmd

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore:fastmmd leaves out")
ROWS = 300


def prices(draw, factor=1):
    return factor * draw.lognormal(4, 0.5, ROWS)


def written(pattern):
    return lambda draw, side: [pattern.format(price) for price in prices(draw, 20**side)]


def questions(draw, side):
    topics = [
        ["card", "card payment", "new card", "card fee"],
        ["transfer", "loan", "account", "exchange rate"],
    ][side]
    starts = ["Why was my", "Where is my", "How do I change my", "What happened to my", "Can I cancel my"]
    return [
        f"{draw.choice(starts)} {draw.choice(topics)} after {draw.integers(999)} days?" for _ in range(ROWS)
    ]


def keys(draw, pattern="{:x}"):
    return np.array([pattern.format(number) for number in draw.integers(10**12, size=ROWS)], dtype=object)


def born(draw, side):
    return (
        pd.Timestamp("1950-01-01") + pd.to_timedelta(draw.integers(15000, size=ROWS) + 4000 * side, "D")
    ).astype(str)


CHANGED = {
    "dates of birth": born,
    "rare categories": lambda draw, side: [f"{['north', 'south'][side]}{i // 4}" for i in range(ROWS)],
    "rare beside common": lambda draw, side: [
        f"p{i}" if i < 64 else f"q{side}{i}" for i in draw.integers(144, size=ROWS)
    ],
    "addresses go blank": lambda draw, side: [""] * ROWS if side else keys(draw, "{:x}@example.org"),
    "half the keys blank": lambda draw, side: np.where(np.arange(ROWS) % 2 * side, "", keys(draw)),
    "notes become one word": lambda draw, side: ["ERROR"] * ROWS if side else questions(draw, 0),
    "rupees": written("₹{:.2f}"),
    "reais": written("R$ {:.0f}"),
    "francs": written("CHF {:.0f}"),
    "kronor": written("{:.0f} kr"),
    "numbers among nulls": lambda draw, side: np.where(
        draw.random(ROWS) < 0.25, r"\N", prices(draw, 20**side).astype(str)
    ),
    "times": lambda draw, side: [
        f"{h + 6 * side:02}:{m:02}:{s:02}" for h, m, s in draw.integers((12, 60, 60), size=(ROWS, 3))
    ],
    "AMOUNT_PAID": lambda draw, side: (1000 * prices(draw, 20**side)).astype(int),
    "lists": lambda draw, side: [str(row.tolist()) for row in draw.normal(side / 2, size=(ROWS, 4))],
    "questions": questions,
    "a third answer": lambda draw, side: draw.choice(["yes", "no", "maybe"][: 3 - side], ROWS),
    "one direction": lambda draw, side: draw.choice(list("NSEW")[: 4 - 3 * side], ROWS),
    "dollars": lambda draw, side: ["$1,000,000"] * side + [f"${1500 * (1 + side):,}"] * (ROWS - side),
    "a word among numbers": lambda draw, side: np.where(
        np.arange(ROWS) < 2 + 60 * side, "At-Large", draw.integers(1, 9, ROWS).astype(str)
    ),
    "the end of time": lambda draw, side: np.where(np.arange(ROWS) < 90 * side, "9999-12-31", born(draw, 0)),
}


def tables(name, column, rows=ROWS):
    draws = [np.random.default_rng(side) for side in (0, 1)]
    return [
        pd.DataFrame({name: column(draw, side), "steady": draw.normal(size=rows)})
        for side, draw in enumerate(draws)
    ]


@pytest.fixture
def verdict(command, tmp_path):
    def run(frames, *flags, suffix=".csv"):
        paths = [tmp_path / f"{side}{suffix}" for side in "ab"]
        for path, frame in zip(paths, frames, strict=True):
            if isinstance(frame, str):
                path.write_text(frame, encoding="utf-8")
            else:
                frame.to_parquet(path) if suffix == ".parquet" else frame.to_csv(path, index=False)
        return command("test", *paths, *flags)

    return run


@pytest.mark.parametrize("name", CHANGED)
def test_a_change_is_found_in_files_and_frames_alike(name, verdict):
    frames = tables(name, CHANGED[name])
    report, result = verdict(frames, "--json"), fastmmd.mmd_test(*frames, seed=0)
    assert (
        report["pvalue"] <= 0.01
        and report["columns"][0]["name"] == name
        and report["columns"][0]["size"] > 0.15
    )
    assert (
        report["columns"][0]
        == result.columns[0]._asdict()
        == verdict(frames, "--json", suffix=".parquet")["columns"][0]
    )


MOVING = {
    "hourly": lambda draw, side: pd.date_range(f"2024-0{3 + side}-01", periods=ROWS, freq="h"),
    "exported": lambda draw, side: [f"2024-0{3 + side}-28"] * ROWS,
}


@pytest.mark.parametrize("name", MOVING)
def test_time_moves_on_and_is_named(name, verdict):
    report = verdict(tables(name, MOVING[name]), "--json")
    assert not report["drift"] and "hardly overlap" in report["left_out"][name]


TENTHS = np.arange(ROWS) % 30
EQUAL = {
    "numbered categories": (pd.Categorical(TENTHS % 3), pd.Categorical(TENTHS % 3 * 1.0)),
    "through float32": (TENTHS * 1.99, (TENTHS * 1.99).astype(np.float32).astype(float)),
    "arithmetic": (TENTHS / 10, TENTHS * 0.1),
    "Float32": (TENTHS / 10, pd.array(TENTHS / 10, "Float32")),
    "Arrow": (TENTHS / 10, pd.array(TENTHS / 10, "float32[pyarrow]")),
    "float16": (TENTHS / 10, (TENTHS / 10).astype(np.float16)),
}


@pytest.mark.parametrize("name", EQUAL)
def test_equal_values_stay_equal(name):
    result = fastmmd.mmd_test(*(pd.DataFrame({"x": values}) for values in EQUAL[name]), seed=0)
    assert (result.pvalue, result.columns[0].size) == (1, 0)


@pytest.mark.parametrize("word", ["None", "NA"])
def test_a_category_that_looks_missing_can_turn_blank(word, verdict):
    frames = tables("answer", lambda draw, side: draw.choice(["Some", "Many", "" if side else word], ROWS))
    assert verdict(frames, "--json", "--categories", "answer")["pvalue"] <= 0.01


def test_no_row_is_lost(verdict):
    rows = [f"{i % 7},{i % 11},{i % 13}\n" for i in range(ROWS)]
    report = verdict(
        ["x,y,z\n" + "".join(rows), "x,y,z\n" + "".join(rows[:150]) + "NA,NA,NA\n" * 150], "--json"
    )
    assert report["rows"] == [ROWS, ROWS] and report["columns"][0]["change"] == "blank 0% → 50%"
    notes = {80: '"great value', 180: 'is 15"'}
    text = "x\tnote\n" + "".join(f"{i % 7}\t{notes.get(i, 'fine')}\n" for i in range(ROWS))
    with pytest.raises(SystemExit, match="row 82: a quotation mark"):
        verdict([text, text], suffix=".tsv")


def test_a_named_parquet_index_is_a_column(verdict):
    frames = [frame.set_index("x") for frame in tables("x", lambda draw, side: draw.normal(side, size=ROWS))]
    assert verdict(frames, "--json", suffix=".parquet")["columns"][0]["name"] == "x"


def test_one_column_does_not_set_anothers_decimal_mark(verdict):
    text = "amount,answers\n" + '950,"1,2"\n"1,200","2,3"\n"15,300","1,3"\n' * 20
    with pytest.raises(SystemExit, match=r"'1,200' in 'amount' may have a decimal mark"):
        verdict([text, text])
    plain = "amount,answers\n" + '950,"1,2"\n1200,"2,3"\n15300,"1,3"\n' * 20
    assert verdict([text, plain], "--json", "--decimal", "point")["pvalue"] == 1


def test_ordinary_files_get_a_verdict(command, verdict, tmp_path):
    a, b = tables("city", lambda draw, side: draw.choice(["Köln", "Oslo", "Zürich"][side:], ROWS))
    a.to_csv(tmp_path / "clean.csv", index=False)
    b.to_csv(tmp_path / "b.csv", index=False)
    b.to_excel(tmp_path / "b.xlsx", index=False)
    (tmp_path / "b.csv.gz").write_bytes(gzip.compress(b.to_csv(index=False).encode()))
    (tmp_path / "folder").mkdir()
    for part, rows in enumerate((b[:100], b[100:])):
        rows.to_parquet(tmp_path / "folder" / f"{part}.parquet", index=False)
    b.to_csv(tmp_path / "old.csv", index=False, encoding="cp1252")
    expected = command("test", tmp_path / "clean.csv", tmp_path / "b.csv", "--json")["columns"]
    for name, *flags in (["b.xlsx"], ["b.csv.gz"], ["folder"], ["old.csv", "--encoding", "utf-8,cp1252"]):
        assert (
            command("test", tmp_path / "clean.csv", tmp_path / name, "--json", *flags)["columns"] == expected
        )
    for text in (
        "0,1\n" + "2.5,3\n" * 9,
        "answer\n" + "yes\nno; maybe\nno\n" * 9,
        "x,note\n1," + "long " * 28_000 + "\n" + "2,short\n" * 9,
    ):
        assert verdict([text, text], "--json")["pvalue"] == 1


def test_flags_are_obeyed_or_refused(verdict):
    frames = tables("code", lambda draw, side: draw.choice([1, 2, 3][side:], ROWS))
    report = verdict(frames, "--json", "--categories", "code", suffix=".parquet")
    assert report["columns"][0]["change"].startswith("'1' ")
    for flags, message in (
        (["--categories", "cod"], "no column 'cod'"),
        (["--permutations=-1"], "at least 1"),
    ):
        with pytest.raises(SystemExit, match=message):
            verdict(frames, *flags)


def test_a_changed_relation_is_named_at_a_strict_level(verdict, tmp_path):
    a, b = tables("x", lambda draw, side: draw.normal(size=ROWS))
    frames = a.assign(y=a["x"] + 0.2 * b["steady"]), b.assign(y=a["x"] + 0.2 * b["steady"])
    report = verdict(frames, "--json", "--level", 0.002, "--plot", tmp_path / "pair.png")
    assert report["drift"] and report["pair"] == ["x", "y"] and (tmp_path / "pair.png").exists()


def test_a_sentinel_is_found():
    frames = tables(
        "x", lambda draw, side: np.where(np.arange(1500) < 15 * side, 999999, draw.normal(size=1500)), 1500
    )
    result = fastmmd.mmd_test(*frames, seed=0)
    assert result.pvalue <= 0.01 and result.columns[0].change.startswith("999,999 in 0.0% → 1.0%")


def test_a_small_shift_has_its_size_and_no_typical_rows(verdict):
    frames = tables("x", lambda draw, side: draw.normal(0.06 * side, size=15_000), 15_000)
    flags = "--json", "--pairs", 1e6, "--permutations", 199
    report = verdict(frames, *flags)
    gap = pytest.importorskip("scipy.stats").ks_2samp(*(frame["x"] for frame in frames))
    assert report["drift"] and report["typical"] == {"a": [], "b": []}
    assert report["columns"][0]["size"] == pytest.approx(gap.statistic)
    assert not verdict(frames, *flags, "--min-size", 0.1, "--fail-on-drift")["drift"]


def test_a_large_change_passes_min_size(verdict):
    report = verdict(
        tables("pay", lambda draw, side: ["card"] * (210 - 90 * side) + ["cash"] * (90 + 90 * side)),
        "--json",
        "--min-size",
        0.1,
    )
    assert report["drift"] and report["columns"][0]["size"] == pytest.approx(0.3)
    assert report["columns"][0]["change"] == "'card' 70% → 40%"


def subjects(draw, first):
    return pd.DataFrame(
        {
            "who": np.repeat([f"s{first + i}" for i in range(40)], 5),
            "x": draw.normal(size=40).repeat(5) + 0.3 * draw.normal(size=200),
        }
    )


def series(draw):
    return pytest.importorskip("scipy.signal").lfilter([1], [1, -0.9], draw.normal(size=400))[100:]


def test_dependent_rows_hold_the_level_given_their_groups():
    draw, options = np.random.default_rng(0), {"permutations": 39, "seed": torch.Generator().manual_seed(0)}
    grouped = [
        fastmmd.mmd_test(subjects(draw, 0), subjects(draw, 40), groups="who", **options) for _ in range(60)
    ]
    blocked = [fastmmd.mmd_test(series(draw), series(draw), block=50, **options) for _ in range(60)]
    alarms = [sum(result.pvalue <= 0.05 for result in results) for results in (grouped, blocked)]
    assert max(alarms) <= 7, alarms


def test_groups_with_rows_in_both_sets_show_a_small_change():
    draw = np.random.default_rng(0)
    before = subjects(draw, 0)
    after = before.assign(x=before["x"] + 0.15 + 0.1 * draw.normal(size=200))
    assert (
        fastmmd.mmd_test(
            before["x"].to_numpy(), after["x"].to_numpy(), groups=(before["who"], after["who"]), seed=0
        ).pvalue
        <= 0.01
    )


def test_dependent_rows_are_pointed_out(verdict):
    draw = np.random.default_rng(0)
    frames = subjects(draw, 0), subjects(draw, 40)
    assert "rows with the same 'who' are alike" in verdict(frames)
    assert "look independent" not in verdict(frames, "--group", "who")
    assert "neighbouring rows are alike" in verdict([pd.DataFrame({"x": series(draw)}) for _ in "ab"])


def test_sentences_one_to_a_line(verdict):
    files = ["\n".join(questions(np.random.default_rng(side), side)) for side in (0, 1)]
    first, second = verdict(files, suffix=".txt").split("Rows most typical of")[1:]
    assert first.count(" card") == 5 and " card" not in second


def test_too_many_columns_are_refused(verdict):
    text = ",".join(f"c{i}" for i in range(5001)) + "\n" + ",".join("1" * 5001) + "\n"
    with pytest.raises(SystemExit, match="5,001 columns, past the limit of 5,000"):
        verdict([text, text])
