"""Tables as programs really save them, and files past the limits."""

import gzip
import struct
import sys
import zipfile

import numpy as np
import processes
import pytest

pd = pytest.importorskip("pandas")
openpyxl = pytest.importorskip("openpyxl")


def table(shift):
    draw = np.random.default_rng(shift)
    return pd.DataFrame(
        {
            "age": draw.integers(18, 80, 120),
            "city": draw.choice(["Köln", "Oslo"], 120),
            "score": draw.normal(shift, size=120).round(3),
        }
    )


def as_r_does(frame, path):
    lines = [f'"{i + 1}" {age} "{city}" {score}' for i, age, city, score in frame.itertuples()]
    path.write_text("\n".join(['"age" "city" "score"', *lines, ""]), encoding="utf-8")


def in_parts(save, suffix):
    def write(frame, path):
        path.mkdir()
        (path / "_SUCCESS").touch()
        for part, rows in enumerate((frame[:50], frame[:0], frame[50:][frame.columns[::-1]])):
            getattr(rows, save)(path / f"{part}{suffix}", index=False)

    return write


def behind(first_sheet, state):
    def write(frame, path):
        with pd.ExcelWriter(path) as book:
            first_sheet.to_excel(book, sheet_name="first", index=False)
            frame.to_excel(book, sheet_name="data", index=False)
            book.book.active, book.book["first"].sheet_state = 1, state

    return write


SAVED = {
    "r.txt": as_r_does,
    "r.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index_label=False),
    "unicode.txt": lambda frame, path: frame.to_csv(
        path, sep="\t", index=False, encoding="utf-16", lineterminator="\r\n"
    ),
    "totals.csv": lambda frame, path: path.write_text(
        frame.to_csv(index=False) + f"Total,,{frame['score'].sum()}\n", encoding="utf-8"
    ),
    "b.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "b.feather": lambda frame, path: frame.to_feather(path),
    "csv folder": in_parts("to_csv", ".csv"),
    "parquet folder": in_parts("to_parquet", ".parquet"),
    "hidden.xlsx": behind(table(0), "hidden"),
    "cover.xlsx": behind(pd.DataFrame({"Report": ["May", "Sales"], "Version": ["a", "b"]}), "visible"),
}


@pytest.fixture
def against_clean(command, tmp_path):
    table(0).to_csv(tmp_path / "a.csv", index=False)
    return lambda name: command("test", tmp_path / "a.csv", tmp_path / name, "--json")


@pytest.mark.parametrize("name", SAVED)
def test_it_gives_the_clean_files_verdict(name, against_clean, tmp_path):
    table(1).to_csv(tmp_path / "clean.csv", index=False)
    SAVED[name](table(1), tmp_path / name)
    report = against_clean(name)
    assert report["drift"] and report["columns"] == against_clean("clean.csv")["columns"]


def test_a_category_named_total_is_no_row_of_totals(command, tmp_path):
    (path := tmp_path / "a.csv").write_text("kind,x\n" + "Part,1\nTotal,2\n" * 10)
    assert command("test", path, path, "--json")["rows"] == [20, 20]


def test_numbers_that_look_like_a_packed_buffer_are_numbers(command, tmp_path):
    pd.DataFrame({"x": [1 << 39, 0x184D2204] * 9}).to_feather(
        path := tmp_path / "a.feather", compression="uncompressed"
    )
    assert command("test", path, path, "--json")["rows"] == [18, 18]


def test_arrow_reads_even_rows_and_pandas_the_rest_alike(against_clean, tmp_path, monkeypatch):
    text = table(1).to_csv(index=False).replace("Oslo", '"Os,\n""lo"').replace("\n5", "\n\n5")
    (tmp_path / "even.csv").write_text("\ufeff" + text, encoding="utf-8")
    (tmp_path / "titled.csv").write_text("A title\n" + text, encoding="utf-8")
    by_pandas = against_clean("titled.csv")
    monkeypatch.setattr(pd, "read_csv", None)
    assert against_clean("even.csv")["columns"] == by_pandas["columns"] and by_pandas["rows"] == [120, 120]


def test_a_column_that_only_later_files_have(against_clean, tmp_path):
    (tmp_path / "parts").mkdir()
    table(0)[:60].to_parquet(tmp_path / "parts" / "0.parquet")
    table(0)[60:].assign(late=1).to_parquet(tmp_path / "parts" / "1.parquet")
    report = against_clean("parts")
    assert report["drift"] and report["columns"][0]["name"] == "late"


def test_an_error_in_a_workbook_is_a_blank(against_clean, tmp_path):
    table(0).astype(object).assign(age=["#N/A"] * 3 + table(0)["age"].tolist()[3:]).to_excel(
        tmp_path / "b.xlsx", index=False
    )
    assert against_clean("b.xlsx")["rows"] == [120, 120]


@pytest.mark.parametrize("header", ["age,,,score", "a b,a  b,ab,score"])
def test_odd_headers(header, command, tmp_path):
    for shift in 0, 1:
        rows = table(shift)[["age", "age", "age", "score"]].to_csv(index=False, header=False)
        (tmp_path / f"{shift}.csv").write_text(f"{header}\n{rows}")
    report = command("test", tmp_path / "0.csv", tmp_path / "1.csv", "--json")
    assert (
        report["rows"] == [120, 120]
        and len(report["columns"]) == 4
        and report["columns"][0]["name"] == "score"
    )


UNDER_A_CAP = """
import resource, sys
import openpyxl, pandas, PIL.GifImagePlugin
from fastmmd.__main__ import main
taken = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (taken + (3 << 29),) * 2)
for path in sys.argv[1:]:
    try:
        main(["test", path, path, "--device", "cpu"])
    except SystemExit as stop:
        print(stop)
"""


@pytest.mark.skipif(not sys.platform.startswith("linux"), reason="it caps memory through /proc")
def test_files_past_a_limit_are_refused_in_little_memory(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["x"])
    book.create_sheet()["XFD1048576"] = 1
    book.save(tmp_path / "far.xlsx")
    (tmp_path / "rows.csv.gz").write_bytes(gzip.compress(b"1,2\n" * (1 << 22)) * 600)
    (tmp_path / "line.csv.gz").write_bytes(gzip.compress(bytes(1 << 24)) * 600)
    pa = pytest.importorskip("pyarrow")
    zeros = pa.array(np.zeros(1 << 20, np.int8)).buffers()[1]
    cell = pa.LargeStringArray.from_buffers(1, pa.array([0, len(zeros)]).buffers()[1], zeros)
    batch = pa.record_batch({str(index): cell for index in range(2100)})
    packed = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_file(tmp_path / "batch.feather", batch.schema, options=packed) as file:
        file.write(batch)
    (tmp_path / "pictures").mkdir()
    frame = b"," + struct.pack("<4HB", 0, 0, 1, 1, 0) + b"\x02\x02D\x01\x00"
    header = b"GIF89a" + struct.pack("<2H3B", 4000, 4000, 128, 0, 0) + bytes(3) + b"\xff" * 3
    (tmp_path / "pictures" / "long.gif").write_bytes(header + frame * 2000 + b";")
    with zipfile.ZipFile(tmp_path / "zeros.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(100))
        archive.infolist()[0].file_size = 10 << 30
    paths = sorted(tmp_path.iterdir())
    said = processes.python("-c", UNDER_A_CAP, *paths)[0].splitlines()
    assert len(said) == len(paths) and all("limit" in line for line in said), said
