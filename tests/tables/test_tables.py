"""Data frames, table files, and the `test` command."""

import re

import numpy as np
import pytest
import torch

import fastmmd

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore:fastmmd leaves out")


def customers(seed, rows=120, shift=0.0):
    draw = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "Customer ID": np.arange(rows) + seed * rows,
            "income": (draw.lognormal(10, 1, rows)).round(2),
            "rate": (draw.normal(shift, 1, rows) / 100).round(5),
            "city": draw.choice(["Köln", "Oslo, NO", "=Rome"], rows),
            "member": draw.random(rows) < 0.4,
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(draw.integers(900, size=rows), "D"),
            "age": np.where(draw.random(rows) < 0.1, np.nan, draw.integers(18, 80, rows)),
            "note": [f"call {number}" for number in draw.integers(10**9, size=rows)],
        }
    )


CHANGES = {
    "rate": lambda frame: frame["rate"] + 0.01,
    "city": lambda frame: frame["city"].where(frame.index % 2 == 0, "Köln"),
    "member": lambda frame: frame.index % 5 > 0,
    "joined": lambda frame: frame["joined"] + pd.Timedelta(days=300),
    "age": lambda frame: frame["age"].where(frame.index % 2 == 0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_changed_column_is_named(name):
    b = customers(1).assign(**{name: CHANGES[name]})
    with pytest.warns(UserWarning, match="'Customer ID' .it is an identifier"):
        result = fastmmd.mmd_test(customers(0), b[b.columns[::-1]].rename(columns=str.upper), seed=0)
    assert result.pvalue <= 0.005 and [column.name for column in result.columns if column.pvalue <= 0.01] == [
        name
    ]


def test_frames_hold_the_level():
    results = [
        fastmmd.mmd_test(customers(2 * s, 30), customers(2 * s + 1, 24), permutations=39, seed=s)
        for s in range(100)
    ]
    assert (
        3 <= sum(r.pvalue <= 0.1 for r in results) <= 18
        and sum(r.columns[0].pvalue <= 0.1 for r in results) <= 18
    )


def test_a_change_in_how_columns_go_together_is_found():
    x, noise = np.random.default_rng(0).normal(size=(2, 300))
    result = fastmmd.mmd_test(
        *(pd.DataFrame({"x": x, "y": sign * x + 0.3 * noise}) for sign in (1, -1)), seed=0
    )
    assert result.pvalue <= 0.01 and result.columns[0].pvalue > 0.05


def test_polars_frames_and_the_other_tests():
    a, b = customers(0), customers(1, shift=1)
    pl = pytest.importorskip("polars")
    assert fastmmd.mmd_test(pl.from_pandas(a), pl.from_pandas(b), seed=0) == fastmmd.mmd_test(a, b, seed=0)
    assert fastmmd.hsic_test(a[["income", "city"]], a["income"].round(-4), seed=0).pvalue <= 0.01
    assert fastmmd.cmmd_test(a[["rate"]], a[["city"]], b[["rate"]], seed=0).pvalue <= 0.01
    assert fastmmd.mmd_estimate(a, b).value > 0 and fastmmd.witness(a, b, b).mean() < 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: b.add_prefix("new "), "no column in common"),
        (lambda b: b.assign(AGE=1), "more than one column named 'age'"),
        (lambda b: b[:0], "b is empty"),
        (lambda b: np.zeros((9, 8)), "must all be frames"),
    ],
)
def test_frames_that_do_not_match(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fastmmd.mmd_test(customers(0), change(customers(1)))


def german(frame):
    return frame.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y")


SAVED = {
    "b.tsv": lambda frame: frame.to_csv(index=False, sep="\t"),
    "german.csv": german,
    "excel.csv": lambda frame: (
        "\ufeffsep=;\r\nCustomers;;;;;;;\r\n;;;;;;;\r\n" + german(frame).replace("\n", "\r\n") + ";;;;;;;\r\n"
    ),
    "title.CSV": lambda frame: (
        "Export, May\n\n" + frame.rename(columns=str.upper).to_csv(index=False).replace("\n", "\n\n")
    ),
    "index.csv": lambda frame: frame.to_csv(na_rep="N/A", date_format="%m/%d/%Y"),
    "money.csv": lambda frame: frame.assign(
        income=frame["income"].map("${:,.2f}".format), rate=frame["rate"].map("{:.3%}".format)
    ).to_csv(index=False),
    "b.parquet": None,
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_spreadsheets_save_them(name, command, tmp_path):
    a, b = customers(0), customers(1, shift=0.4)
    a.to_csv(tmp_path / "a.csv", index=False)
    (tmp_path / name).write_bytes(SAVED[name](b).encode() if SAVED[name] else b.to_parquet())
    found = command("test", tmp_path / "a.csv", tmp_path / name, "--json")
    expected = fastmmd.mmd_test(a, b, seed=0)
    assert (found["pvalue"], found["statistic"], found["rows"]) == (
        expected.pvalue,
        pytest.approx(expected.statistic),
        [120, 120],
    )
    assert found["columns"] == [column._asdict() for column in expected.columns]


@pytest.mark.parametrize(
    ("content", "message", "flags"),
    [
        (
            "x;y\n1.234;1\n2.345;2\n",
            "'1.234' in 'x' may have a decimal mark or a thousands",
            ["--decimal", "comma"],
        ),
        (
            "x,y\n01/02/2024,1\n03/04/2024,2\n",
            "row 2: '01/02/2024' in 'x' may have the day or the month",
            ["--dates", "dmy"],
        ),
        ("1.5,2.5\n3.5,4.5\n", "needs a header", None),
        ("x,y\n1,2\n1,2,3\n", "row 3, column 3", None),
        ("x,y\n", "no rows", None),
        ("", "empty", None),
        ("x,\udce9\n1,2\n", "not UTF-8", None),
    ],
)
def test_a_doubtful_file_gets_its_cause_and_its_flag(content, message, flags, command, tmp_path):
    (path := tmp_path / "a.csv").write_bytes(content.encode(errors="surrogateescape"))
    with pytest.raises(SystemExit, match=re.escape(message)) as stop:
        command("test", path, path)
    if flags:
        assert flags[0] in str(stop.value) and "No difference" in command("test", path, path, *flags)


def test_the_verdict_its_picture_and_its_status(command, tmp_path):
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for seed, path in enumerate(paths):
        customers(seed, shift=seed).rename(columns={"rate": r"$\rate^$"}).to_csv(path, index=False)
    said = command("test", *paths, "--plot", tmp_path / "drift.png")
    assert (
        " differ (p = " in said
        and repr(r"$\rate^$") in said
        and "Rows most typical of" in said
        and (tmp_path / "drift.png").exists()
    )
    with pytest.raises(SystemExit) as stop:
        command("test", *paths, "--fail-on-drift")
    assert stop.value.code == 3
    assert "No difference" in command(
        "test", *paths, "--fail-on-drift", "--ignore", r"$\rate^$", "--level", 0.01
    )


@pytest.mark.parametrize("features", [[], ["--features", "pixels"]])
def test_the_rows_that_make_arrays_differ(features, command, tmp_path):
    a, b = torch.rand(2, 100, 6, 6) / 2
    b[:30] += 0.5
    pytest.importorskip("safetensors.torch").save_file({"x": a.clone()}, tmp_path / "a.safetensors")
    np.save(tmp_path / "b.npy", b.numpy())
    found = command(
        "test",
        tmp_path / "a.safetensors",
        tmp_path / "b.npy",
        "--json",
        "--plot",
        tmp_path / "p.png",
        *features,
    )
    assert found["drift"] and max(found["typical"]["b"]) < 30 and "columns" not in found
