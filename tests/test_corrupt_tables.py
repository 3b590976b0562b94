"""Corrupt and oversized tables raise an error, and never crash, hang or silently lose a row."""

import io
import json
import os
import random
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

from wsl_core import InputError
from wsl_core.data import loading

ROWS = [{"id": f"r{n}", "x": n / 4, "candidates": ["ant|bee", "bee"][n % 2]} for n in range(8)]
LINES = [list(ROWS[0]), *(list(map(str, row.values())) for row in ROWS)]


def load_dataset(name):
    return loading.load_dataset({"data": name})[1]


def make_parquet(table, **options):
    parquet.write_table(table, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def make_xlsx(extra_cell=None):
    workbook = openpyxl.Workbook()
    for line in LINES:
        workbook.active.append(line)
    if extra_cell:
        workbook.active[extra_cell] = "x"
    workbook.save(buffer := io.BytesIO())
    return buffer.getvalue()


def make_ods_cell(text, attributes=""):
    start = f'<table:table-cell office:value-type="string" {attributes}>'
    return f"{start}<text:p>{text}</text:p></table:table-cell>"


def make_ods_row(*cells, repeat_count=1):
    start = f'<table:table-row table:number-rows-repeated="{repeat_count}">'
    return f"{start}{''.join(cells)}</table:table-row>"


def make_ods(*rows):
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    sheet = f'<table:table table:name="Birds">{"".join(rows)}</table:table>'
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", f"<office:body {namespaces}>{sheet}</office:body>")
    return buffer.getvalue()


def make_repeated_text_parquet(row_count):
    cells = pa.DictionaryArray.from_arrays(np.zeros(row_count, np.int32), ["x" * 10**6])
    return make_parquet(pa.table({"t": cells}), store_schema=False, write_statistics=False)


CLEAN_FILES = {
    "csv": "".join(",".join(line) + "\n" for line in LINES).encode(),
    "jsonl": "".join(json.dumps(row) + "\n" for row in ROWS).encode(),
    "parquet": make_parquet(pa.Table.from_pylist(ROWS), write_page_checksum=True),
    "xlsx": make_xlsx(),
}


def load_records(name):
    """Return each row's (id, feature values, candidate names)."""
    data = load_dataset(name)
    sets = ("|".join(np.array(data.classes)[mask]) for mask in data.train.candidates)
    return list(zip(data.train.names, data.train.inputs.tolist(), sets, strict=True))


@pytest.mark.parametrize("suffix", CLEAN_FILES)
def test_single_byte_corruption_is_rejected_or_affects_one_row(suffix):
    rng, clean, path = random.Random(3), CLEAN_FILES[suffix], Path(f"t.{suffix}")
    expected = [(row["id"], [row["x"]], row["candidates"]) for row in ROWS]
    path.write_bytes(clean)
    assert load_records(path.name) == expected
    trial_count, messages = 4 if suffix == "xlsx" else 60, []
    for _ in range(trial_count):
        index = rng.randrange(len(clean))
        byte = rng.choice([b"", b'"', b"\0", b"\n", bytes([clean[index] ^ 1 << rng.randrange(8)])])
        path.write_bytes(clean[:index] + byte + clean[index + 1 :])
        try:
            actual = load_records(path.name)
        except InputError as error:
            messages.append(str(error))
        else:
            changed = [a for a, e in zip(actual, expected, strict=True) if a[2] != e[2]]
            assert len(changed) <= 1
    assert 0 < len(messages) < trial_count
    assert all(path.name in message for message in messages)


def test_ods_merged_cell_fills_its_rows():
    covered, row_span = "<table:covered-table-cell/>", 'table:number-rows-spanned="2"'
    content = make_ods(
        make_ods_row("<table:table-cell/>", repeat_count=3),
        make_ods_row(make_ods_cell("x"), make_ods_cell("y"), make_ods_cell("candidates")),
        make_ods_row(
            make_ods_cell(1, 'table:number-columns-repeated="2"'), make_ods_cell("ant", row_span)
        ),
        make_ods_row(make_ods_cell(2), make_ods_cell(2), covered),
        make_ods_row(
            make_ods_cell(3, row_span), make_ods_cell(3, row_span), make_ods_cell("bee", row_span)
        ),  # One example, two rows high.
        make_ods_row(covered * 3),
    )
    Path("t.ods").write_bytes(content)
    assert load_dataset("t.ods").train.candidates.tolist() == [[1, 0], [1, 0], [0, 1]]


INVALID_FILES = {
    "text.xlsx": (lambda: CLEAN_FILES["csv"], r"a complete, readable .xlsx file"),
    "workbook.csv": (lambda: CLEAN_FILES["xlsx"], "not a .csv file"),
    "empty.parquet": (lambda: b"", "a complete, readable .parquet file"),
    "far.xlsx": (lambda: make_xlsx("CV900000"), "Delete any cells far from the table"),
    "repeats.ods": (
        lambda: make_ods(
            make_ods_row(
                make_ods_cell(1, 'table:number-columns-repeated="16000"'), repeat_count=10**6
            )
        ),
        "too large when uncompressed",
    ),
    "repeats.parquet": (lambda: make_repeated_text_parquet(40_000), "decompresses to 40 GB"),
    "bytes.parquet": (
        lambda: make_parquet(pa.table({"label": pa.array([b"\xff", b"a"]).view(pa.string())})),
        "Invalid UTF8",
    ),
    "zone.parquet": (
        lambda: make_parquet(pa.table({"label": pa.array([1], pa.timestamp("s", "No/where"))})),
        "zone.parquet",
    ),
    "deep.jsonl": (lambda: b"[" * 10**5, "Line 1 of deep.jsonl is not"),
    "keys.jsonl": (
        lambda: b"".join(b'{"k%d":1}\n' % n for n in range(11_000)),
        "120,989,000 absent cells",
    ),
    "case.jsonl": (lambda: b'{"x":1,"label":"a"}\n{"x":2,"Label":"b"}', "'Label' in others"),
    "wide.csv": (lambda: b"," * 200_000 + b"label\n1\n", "200,001 columns; the limit"),
    "long.csv": (lambda: b"x,label\n" + b"1" * 2**24, "Line 2 of long.csv exceeds the limit"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_error_names_the_cause(name, wsl):
    make_content, message = INVALID_FILES[name]
    Path(name).write_bytes(make_content())
    result = wsl("run --data", name)
    assert result.exit_code == 2
    assert message in " ".join(result.stderr.split())


def test_named_pipe_is_rejected_without_blocking(wsl):
    os.mkfifo("pipe.csv")
    assert "a regular file" in wsl("run --data pipe.csv").stderr
