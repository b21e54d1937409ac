"""Tables that must differ, tables that must not, and files that must get a verdict."""

import gzip
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastmmd
from fastmmd._tables import threads

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore:fastmmd leaves out", "error::RuntimeWarning")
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


def moments(draw, side):
    """In March, or in April."""
    return pd.Timestamp(f"2024-0{3 + side}-01") + pd.to_timedelta(draw.integers(30 * 86400, size=ROWS), "s")


def unix(times):
    return (times - pd.Timestamp(0)).total_seconds().astype(int)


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
    "births lost": lambda draw, side: ["1900-01-01"] * ROWS if side else born(draw, 0),
    "open ends": lambda draw, side: np.where(
        draw.random(ROWS) < [0.1, 0.95][side], "9999-12-31", born(draw, 0)
    ),
    "a clock that stops": lambda draw, side: ["2024-04-01 10:00"] * ROWS if side else moments(draw, 0),
    "a clock with defaults": lambda draw, side: np.where(
        draw.random(ROWS) < 0.18 * side, "1970-01-01 00:00:00", moments(draw, side).astype(str)
    ),
    "keys that repeat": lambda draw, side: draw.choice(keys(draw)[:60], ROWS) if side else keys(draw),
    "a clock in 1970": lambda draw, side: moments(draw, 0) - pd.Timedelta(days=19_780 * side),
    "prices become codes": lambda draw, side: keys(draw) if side else prices(draw).round(3).astype(str),
    "mostly stars": lambda draw, side: np.where(
        draw.random(ROWS) < 0.6, "**", np.char.mod("%.5f", draw.normal(3 * side, size=ROWS))
    ),
    "padded": lambda draw, side: np.char.mod("%07.2f", prices(draw, 3**side)),
    "wholly moved": lambda draw, side: draw.integers(1000, size=ROWS) + 5000 * side,
    "sorted and moved": lambda draw, side: np.sort(prices(draw) + 1000 * side),
    "large and moved": lambda draw, side: draw.integers(10**8, size=ROWS) + 10**9 * (1 + side),
    "labels replaced": lambda draw, side: draw.choice([f"plan{i + 3 * side:05}" for i in range(3)], ROWS),
    "rounded": lambda draw, side: prices(draw).round(2 - 2 * side),
    "other units": lambda draw, side: [f"{price:.0f} {['g', 'kg'][side]}" for price in prices(draw)],
    "snr": lambda draw, side: draw.normal(10 + 5 * side, size=ROWS),
    "user": lambda draw, side: draw.gamma(3, 3 + 6 * side, ROWS).round(1),
    "time_ms": lambda draw, side: np.sort(prices(draw, 20**side)),
    "product_id": lambda draw, side: (100 ** draw.random(ROWS)).astype(int) + 1 + side,
    "customer_id": lambda draw, side: np.where(
        draw.random(ROWS) < 0.5 * side, 7, draw.integers(25, size=ROWS)
    ),
    "domains": lambda draw, side: (
        keys(draw) + np.where(draw.random(ROWS) < 0.2 + 0.6 * side, "@one.org", "@two.org")
    ),
    "tags": lambda draw, side: [
        f"{draw.choice(['red', 'blue', 'green'][side:])}_{draw.choice(list('abcdefghijklmnop'))}"
        for _ in range(ROWS)
    ],
    "the end of time": lambda draw, side: np.where(np.arange(ROWS) < 90 * side, "9999-12-31", born(draw, 0)),
}


def tables(name, column, rows=ROWS):
    draws = [np.random.default_rng(side) for side in (0, 1)]
    return [
        pd.DataFrame({name: column(draw, side), "steady": draw.normal(size=rows)})
        for side, draw in enumerate(draws)
    ]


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
    "created": lambda draw, side: unix(moments(draw, side)),
    "rising": lambda draw, side: 1000 * unix(moments(draw, side).sort_values()),
    "packed": lambda draw, side: moments(draw, side).strftime("%Y%m%d").astype(int),
    "SAS": lambda draw, side: moments(draw, side).strftime("%d%b%Y:%H:%M:%S").str.upper(),
    "the next day": lambda draw, side: (
        ["2024-04-01"] * ROWS if side else moments(draw, 0).strftime("%Y-%m-%d")
    ),
    "year": lambda draw, side: [2023 + side] * ROWS,
    "exported": lambda draw, side: [f"2024-0{3 + side}-28"] * ROWS,
}


SPELT = [
    "%d/%b/%Y:%H:%M:%S +0000",
    "%d %b %Y %H:%M:%S",
    "%a, %d %b %Y %H:%M:%S GMT",
    "%Y%m%dT%H%M%SZ",
    "%Y-%m-%d_%H-%M-%S",
    "%Y-%m-%d %H:%M:%S,000",
    "%Y-%m-%d %H:%M:%S PST",
    "%Y:%m:%d %H:%M:%S",
    "%d-%b-%y %I.%M.%S %p",
    "%m/%d/%y %H:%M",
    "%Y%m%d%H%M",
    "%Y%m%d%H",
    "%Y%m",
    "%Y年%m月%d日",
    "%m/%Y",
    "%b-%y",
]


@pytest.mark.parametrize("spelling", SPELT)
def test_a_time_is_the_same_in_every_spelling(spelling):
    times = pd.Timestamp("2024-04-01 04:04:04") + pd.to_timedelta(np.arange(40) * 1_000_003, "s")
    texts = [time.strftime(spelling) for time in times]
    right = pd.to_datetime(texts, format=spelling)
    result = fastmmd.mmd_test(pd.Series(texts).str.upper(), pd.Series(right), permutations=19, block=1)
    assert result.columns[0].size == 0


@pytest.mark.parametrize(
    ("written", "day"),
    [
        ("2024-W10", "2024-03-04"),
        ("2024Q2", "2024-04-01"),
        ("Q2 2024", "2024-04-01"),
        ("05-MAR-56", "1956-03-05"),
    ],
)
def test_weeks_quarters_and_short_years_of_birth(written, day):
    frames = (pd.DataFrame({"born": [text] * 9}) for text in (written, day))
    assert fastmmd.mmd_test(*frames, permutations=19).columns[0].size == 0


def test_a_day_that_its_month_lacks_is_not_the_next_months():
    frames = (pd.DataFrame({"x": [20240115] * 95 + [day] * 5}) for day in (20240302, 20240231))
    assert fastmmd.mmd_test(*frames, permutations=19, block=1).columns[0].size == pytest.approx(0.05)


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
    "months": ([f"{i % 12 + 1:02}" for i in TENTHS], TENTHS % 12 + 1),
    "cancelled": (TENTHS / 10, (20 + TENTHS / 10) - 20),
    "Excel's days": (45352 + TENTHS, (np.datetime64("2024-03-01") + TENTHS).astype(str)),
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


def test_words_for_a_blank_and_empty_columns_are_noted():
    frame = pd.DataFrame({"answer": ["Some", "NA"] * 9, "unused": np.nan})
    first, second = fastmmd.mmd_test(frame, frame, permutations=19).notes
    assert (
        first.startswith("'answer': 'NA' counts as blank") and second == "'unused': it is empty in every set."
    )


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


def test_a_columns_other_cells_settle_its_marks(verdict):
    plain = "x\n" + "1234\n12.5\n" * 20
    for cells in '1.234\n"12,5"\n', '"1,234"\n12.5\n':
        assert (
            verdict(
                [
                    plain.replace("\n", ",1\n").replace("x,1", "x,y"),
                    "x,y\n" + cells.replace("\n", ",1\n") * 20,
                ],
                "--json",
            )["pvalue"]
            == 1
        )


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


def test_counters_and_identifiers_may_be_new(verdict):
    def frame(draw, side, rows):
        return pd.DataFrame(
            {
                "n": np.arange(rows),
                "invoice": draw.permutation(3 * rows)[:rows] + 10_000 * side,
                "tweetId": 1_700_000_000_000_000_000 + 10**6 * side + np.arange(rows),
                "ref": [f"ORD-20240{3 + side}-{i:04}" for i in range(rows)],
                "orderid": 10**7 * (1 + side) + draw.integers(10**6, size=rows),
                "age": draw.integers(18, 80, rows),
            }
        )

    report = verdict(
        [frame(np.random.default_rng(side), side, 200 + 400 * side) for side in (0, 1)], "--json"
    )
    assert not report["drift"] and list(report["left_out"]) == ["n", "invoice", "tweetId", "ref", "orderid"]


def test_a_column_that_one_set_has_is_drift(verdict, tmp_path):
    a, b = tables("x", lambda draw, side: draw.normal(side, size=ROWS))
    frames = a.assign(old=1, **{"unit price": 2}), b.assign(UnitPrice=2)
    report = verdict(frames, "--json", "--plot", tmp_path / "drift.png")
    changes = {column["name"]: column["change"] for column in report["columns"] if column["pvalue"] <= 0.01}
    assert report["drift"] and list(changes) == ["old", "x"] and changes["old"].endswith("a.csv has it")
    assert fastmmd.mmd_test(a, a.assign(new=1), seed=0).pvalue == 0.001
    with pytest.raises(SystemExit, match="no column in common"):
        verdict([a[["x"]], a[["steady"]]])


def test_a_tenth_of_another_kind_of_message_is_found():
    draw = np.random.default_rng(0)
    letters, chances = list("etaoinshrdlucmwy"), 1 / np.arange(1, 2001)
    words = ["".join(draw.choice(letters, draw.integers(2, 8))) for _ in chances]

    def messages(share):
        rows = [list(draw.choice(words, draw.integers(4, 16), p=chances / chances.sum())) for _ in range(500)]
        for row in rows[: int(500 * share)]:
            row += list(draw.choice(["free", "prize", "claim", "txt", "win", "call", "urgent"], 3))
            row.append(f"0{draw.integers(10**9, 10**10)}")
        return pd.DataFrame({"text": draw.permutation([" ".join(row) for row in rows])})

    results = [fastmmd.mmd_test(messages(0), messages(0.1), permutations=199, seed=0) for _ in range(5)]
    assert all(
        result.pvalue <= 0.01 and result.columns[0].change == "its content changed" for result in results
    )


def test_a_small_shift_has_its_size_and_no_typical_rows(verdict):
    frames = tables("x", lambda draw, side: draw.normal(0.06 * side, size=15_000), 15_000)
    flags = "--json", "--pairs", 1e6, "--permutations", 199
    report = verdict(frames, *flags)
    gap = pytest.importorskip("scipy.stats").ks_2samp(*(frame["x"] for frame in frames))
    assert report["drift"] and report["typical"] == {"a": [], "b": []}
    assert report["columns"][0]["size"] == pytest.approx(gap.statistic)
    assert not verdict(frames, *flags, "--min-size", 0.1, "--fail-on-drift")["drift"]


def test_threads_give_the_same_result(monkeypatch):
    frames = [frame.assign(note=questions(np.random.default_rng(0), 0)) for frame in tables("born", born)]
    alone = fastmmd.mmd_test(*frames, permutations=99, seed=0)
    pools = []
    monkeypatch.setattr(threads, "THREADED_ROWS", 0)
    monkeypatch.setattr(threads, "ThreadPoolExecutor", lambda count: pools.append(1) or ThreadPoolExecutor(3))
    assert fastmmd.mmd_test(*frames, permutations=99, seed=0) == alone and pools


def test_the_kernel_meets_a_long_table_in_blocks_and_the_columns_meet_it_whole():
    a, b = tables("x", lambda draw, side: draw.normal(size=4000), 4000)
    options = {"pairs": 500_000, "permutations": 199, "block": 1, "seed": 0}
    related = fastmmd.mmd_test(a, b.assign(steady=b["x"]), **options)
    assert related.pvalue <= 0.02 and "rows within random blocks" in related.notes[0]
    assert fastmmd.mmd_test(a, b.assign(x=b["x"] + 0.12), **options).columns[0] == ("x", 0.005)
    assert fastmmd.mmd_test(a, b[:3990], **options).pvalue > 0.05
    assert "a sample of the rows" in fastmmd.mmd_test(a, b[:40], **options).notes[0]


def test_a_large_change_passes_min_size(verdict):
    report = verdict(
        tables("pay", lambda draw, side: ["card"] * (210 - 90 * side) + ["cash"] * (90 + 90 * side)),
        "--json",
        "--min-size",
        0.1,
    )
    assert report["drift"] and report["columns"][0]["size"] == pytest.approx(0.3)
    assert report["columns"][0]["change"] == "'card' 70% → 40%"


def test_sentences_one_to_a_line(verdict):
    files = ["\n".join(questions(np.random.default_rng(side), side)) for side in (0, 1)]
    first, second = verdict(files, suffix=".txt").split("Rows most typical of")[1:]
    assert first.count(" card") == 5 and " card" not in second


def test_too_many_columns_are_refused(verdict):
    text = ",".join(f"c{i}" for i in range(5001)) + "\n" + ",".join("1" * 5001) + "\n"
    with pytest.raises(SystemExit, match="5,001 columns, past the limit of 5,000"):
        verdict([text, text])
