"""Every row of a file is read, or is named in an error or a note."""

import json
from pathlib import Path

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

from wsl_core import InputError
from wsl_core.data import loading
from wsl_datasets.readers.encoding import BLOCK_BYTES, detect_encoding

STRAY_QUOTES = 'id,x,candidates\na,1,ant\n"b,2,bee\nc,3,ant\nd",4,elk\ne,5,bee\n'


def load_table(name, content=None, **options):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return loading.load_dataset({"data": name} | {f"table.{k}": v for k, v in options.items()})[1]


def save_workbook(rows, id_format="General"):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cell in workbook.active["A"]:
        cell.number_format = id_format
    workbook.save("t.xlsx")


def test_stray_quotes_in_tsv_do_not_merge_rows():
    data = load_table("t.tsv", STRAY_QUOTES.replace(",", "\t"))
    assert data.train.names == ["a", '"b', "c", 'd"', "e"]
    assert "line 3 of t.tsv closes on line 5" in " ".join(data.notes)


def test_stray_quotes_in_csv_require_the_quoting_option():
    with pytest.raises(InputError, match=r"line 3 of t\.csv closes on line 5.*table\.quoting"):
        load_table("t.csv", STRAY_QUOTES)
    assert len(load_table("t.csv", quoting="none").train) == 5
    assert len(load_table("t.csv", quoting="standard").train) == 3


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_multiline_cell_is_one_row(delimiter):
    content = 'id|x|candidates\n"one, two, three\n\nfour"|1|ant\n\nb|2|bee\n'
    data = load_table("t.csv", content.replace("|", delimiter))
    assert data.train.names == ["one, two, three\n\nfour", "b"]
    assert "Skipped 1 blank row in t.csv." in data.notes


def test_title_and_blank_rows_are_itemized():
    rows = [["Survey"], [], ["x", "candidates"], [1, "ant"], [], [], [2, "bee"]]
    Path("t.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    save_workbook(rows)
    for name in ("t.csv", "t.xlsx"):
        expected = f"Skipped 1 row above the header and 2 blank rows in {name}."
        assert expected in load_table(name).notes


def test_parquet_file_in_no_split_is_rejected():
    Path("parts").mkdir()
    for name in ("train", "march"):
        parquet.write_table(pa.table({"x": [1, 2], "label": ["a", "b"]}), f"parts/{name}.parquet")
    with pytest.raises(InputError, match=r"belong to no split: march\.parquet"):
        load_table("parts")
    Path("parts/march.parquet").rename("parts/train-2.parquet")
    Path("parts/notes.csv").write_text("x\n1\n")
    for _ in range(2):  # The second load is from the cache.
        data = load_table("parts")
        assert len(data.train) == 4
        assert "Skipped files that belong to no split: notes.csv." in data.notes


def test_workbook_error_cells_are_itemized_and_ids_keep_zero_padding():
    rows = [["id", "x", "candidates"], [7, 1, "ant"], [8, "#DIV/0!", "bee"], [12, 3, "#REF!"]]
    save_workbook(rows, id_format="000")
    data = load_table("t.xlsx")
    assert data.train.names == ["007", "008", "012"]
    assert "column x, such as #DIV/0! on line 3; 1 cell in column candidates" in str(data.notes)


def test_uncalculated_formulas_are_rejected_unless_ignored():
    save_workbook([["x", "area", "candidates"], [1, "=A2*2", "ant"], [2, "=A3*2", "bee"]])
    with pytest.raises(InputError, match=r"2 cells in column area, such as =A2\*2 on line 2"):
        load_table("t.xlsx")
    assert len(load_table("t.xlsx", ignore="area").train) == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_encoding_is_detected_and_stated(encoding):
    rows = [{"x": 1, "label": "café"}, {"x": 2, "label": "thé"}]
    contents = {
        "t.csv": "x,label\n1,café\n2,thé\n",
        "t.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
    }
    for name, content in contents.items():
        data = load_table(name, content.encode(encoding))
        assert data.classes == ("café", "thé")
        assert (f"Read {name} as {encoding}" in str(data.notes)) != encoding.startswith("utf-8")


def test_encoding_option_overrides_detection():
    data = load_table("t.csv", "x,label\n1,да\n2,нет\n".encode("cp1251"), encoding="cp1251")
    assert data.classes == ("да", "нет")


@pytest.mark.parametrize("offset", [0, *range(BLOCK_BYTES - 4, BLOCK_BYTES + 1), 20 * BLOCK_BYTES])
def test_detection_does_not_depend_on_offset_of_first_non_ascii_byte(offset):
    for character, encoding in [("é", "utf-8"), ("🐦", "utf-8"), ("é", "cp1252")]:
        Path("t.csv").write_bytes((("1,a\n" * offset)[:offset] + f"{character}\n").encode(encoding))
        assert detect_encoding(Path("t.csv"))[0] == encoding


@pytest.mark.parametrize(("encoding", "name"), [("cp1251", "кошка"), ("shift_jis", "東京")])
def test_non_western_encoding_is_rejected_instead_of_garbled(encoding, name):
    with pytest.raises(InputError, match="--encoding"):
        load_table("t.csv", f"x,label\n1,{name}\n2,fox\n".encode(encoding))
