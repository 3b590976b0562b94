"""Each variant of a table file loads like the clean file, or raises an explanatory error."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from utils import encode_training_split, make_plan
from wsl_core import Column, InputError
from wsl_core.data import loading
from wsl_core.encoders import tabular

HEADER = ["id", "wing", "mass", "habitat", "candidates", "label"]
ROWS = [
    ["007", 1.5, 1200.25, "forêt", "robin|wren", "robin"],
    ["008", 2.25, 8, "marsh", "wren", ""],
    ["009", "", 9.5, "forêt", "NA|robin", "NA"],
    ["010", -0.125, 11, "marsh", "", "wren"],
]


def format_csv(rows=ROWS, header=HEADER, **dialect):
    csv.writer(buffer := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(
        [header, *rows]
    )
    return buffer.getvalue()


def load_table(content, name="birds.csv", **options):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return loading.load_dataset({"data": name} | {f"table.{k}": v for k, v in options.items()})[1]


def assert_matches_clean_table(data):
    assert data.classes == ("NA", "robin", "wren")
    assert data.train.names == ["007", "008", "009", "010"]
    assert data.train.candidates.astype(int).tolist() == [
        [0, 1, 1],
        [0, 0, 1],
        [1, 1, 0],
        [1, 1, 1],
    ]
    assert data.train.labels.tolist() == [1, -1, 0, 2]
    assert [column.categories for column in data.columns] == [None, None, ("forêt", "marsh")]
    expected = [[1.5, 1200.25, 0], [2.25, 8, 1], [np.nan, 9.5, 0], [-0.125, 11, 1]]
    np.testing.assert_array_equal(data.train.inputs, expected)


CLEAN_CSV = format_csv()
GERMAN_CSV = format_csv(delimiter=";").replace(".", ",")
VARIANTS = {
    "clean": CLEAN_CSV,
    "tabs": format_csv(delimiter="\t"),
    "bars": format_csv(delimiter="|"),
    "quoted": format_csv(quoting=csv.QUOTE_ALL),
    "windows": ("\ufeff" + format_csv(lineterminator="\r\n")),
    "old mac": format_csv(lineterminator="\r"),
    "decimal commas": GERMAN_CSV,
    "thousands": GERMAN_CSV.replace("1200", "1.200"),
    "english thousands": CLEAN_CSV.replace("1200.25", '"$1,200.25"'),
    "titles": "Candidates, by bird\n\nMay,,,,,\n" + CLEAN_CSV,
    "excel's hint": "sep=;\n" + GERMAN_CSV,
    "blank rows": CLEAN_CSV.replace("\n008", "\n\n,,,,,\n  \n008") + ",,,,,\n",
    "empty column": CLEAN_CSV.replace("\n", ",\n"),
    "spaces": CLEAN_CSV.replace(",", ", "),
    "header case": format_csv(header=[f" {name.upper()} " for name in HEADER]),
    "class case": CLEAN_CSV.replace("NA|robin", "NA| Robin").replace("wren,robin", "wren,ROBIN"),
    "semicolon sets": CLEAN_CSV.replace("|", ";"),
    "comma sets": format_csv(delimiter="\t").replace("|", ", "),
    "missing word": CLEAN_CSV.replace("009,,", "009,N/A,"),
    "joined files": format_csv(ROWS[:2]) + "\ufeff" + format_csv(ROWS[2:]),
    "wrapped headings": format_csv(header=["id", "wing\n(mm)", "mass\n(g)", *HEADER[3:]]),
    "no last line break": format_csv(quoting=csv.QUOTE_ALL).rstrip(),
    "row numbers": format_csv([[n, *row] for n, row in enumerate(ROWS)], ["", *HEADER]),
}


@pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS)
def test_csv_variant_matches_clean_table(content):
    assert_matches_clean_table(load_table(content))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_encoding_option_is_applied(encoding):
    Path("birds.csv").write_bytes(CLEAN_CSV.encode(encoding))
    assert_matches_clean_table(load_table(None, encoding=encoding))


def test_workbook_skips_title_and_notes_sheet():
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("Birds")
    for row in (["Survey"], [], HEADER, *ROWS):
        sheet.append(row)
    workbook.save("birds.xlsx")
    assert_matches_clean_table(load_table(None, "birds.xlsx"))
    workbook.copy_worksheet(sheet)
    workbook.save("birds.xlsx")
    with pytest.raises(InputError, match=r"table\.sheet"):
        load_table(None, "birds.xlsx")


@pytest.mark.parametrize(
    "container", [list, lambda names: np.array(names, object), lambda names: list(np.array(names))]
)
def test_pandas_list_cells_load_in_every_format(container):
    frame = pd.DataFrame(ROWS, columns=HEADER)
    frame["wing"] = pd.to_numeric(frame["wing"])
    frame["candidates"] = [container(c.split("|") if c else []) for c in frame["candidates"]]
    frame.to_parquet("birds.parquet")
    frame.to_json("birds.jsonl", orient="records", lines=True)
    frame.to_csv("birds.csv")
    for name in ("birds.parquet", "birds.jsonl", "birds.csv"):
        assert_matches_clean_table(load_table(None, name))


def test_merged_cell_fills_its_rows_and_typed_numbers_keep_decimal_point():
    workbook = openpyxl.Workbook()
    for row in (["x", "y", "candidates"], [1.234, "1,5", "a|b"], [2, "2,5"], [3, 3, "c"]):
        workbook.active.append(row)
    workbook.active.merge_cells("C2:C3")
    workbook.save("birds.xlsx")
    train = load_table(None, "birds.xlsx", decimal="point").train
    assert train.candidates.astype(int).tolist() == [[1, 1, 0], [1, 1, 0], [0, 0, 1]]
    np.testing.assert_allclose(train.inputs, [[1.234, 1.5], [2, 2.5], [3, 3]])


def test_repeated_category_is_not_a_totals_row():
    assert len(load_table("grade,label\naverage,a\ngood,b\naverage,\n").train) == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN_CSV + "Total,3.625,1228.75,,,\n", "Line 6 .* row of totals: id is 'Total'"),
        ("Birds\n\n" + CLEAN_CSV + "\n,,,,,\nGrand total:,,,,,\n", "Line 10 .* row of totals"),
        (CLEAN_CSV.replace("\n009", "\nSubtotal,3,9,,,\n009"), "Line 4 .* row of totals"),
        (CLEAN_CSV.replace("\n009", "\n008 Total,2.25,8,,,\n009"), "Line 4 .* row of totals"),
        (GERMAN_CSV + "Mean;1,21;307,2;;;\n", "Line 6 .* row of totals"),
        (CLEAN_CSV + "Annual total,3.625,1228.75,,,\n", "Line 6 .* row of totals"),
        (CLEAN_CSV.replace("\n007", "\n,mm,%,,,\n007"), "Line 2 .* row of units: it has mm, %"),
        (CLEAN_CSV.replace("\n007", "\n-,-,-,-,-,-\n007"), "Line 2 .* row of units"),
        ("x,candidates\n%,\n1,a\n2,b\n", "Line 2 .* row of units"),
    ],
)
def test_totals_or_units_row_is_rejected_with_its_line_number(content, message):
    with pytest.raises(InputError, match=message):
        load_table(content)


def test_totals_row_is_located_in_typed_formats():
    frame = pd.DataFrame({"site": ["x", "y", "Sum"], "mass": [1, 2, 3], "label": ["a", "b", None]})
    frame.to_excel("birds.xlsx", index=False, startrow=2)
    frame.to_json("birds.jsonl", orient="records", lines=True)
    frame.to_parquet("birds.parquet")
    for suffix, location in {"xlsx": "Line 6", "jsonl": "Line 3", "parquet": "Data row 3"}.items():
        with pytest.raises(InputError, match=f"{location} of .* row of totals"):
            load_table(None, f"birds.{suffix}")


def test_example_named_like_a_total_is_kept_and_reported():
    data = load_table("plan,x,candidates\nbasic,5,a\nfitness total,9,\npro,7,b\nmean,2,\n")
    assert data.train.inputs[:, 1].tolist() == [5, 9, 7, 2]
    assert "data row 2 (fitness total), data row 4 (mean)" in " ".join(data.notes)


def test_pandas_nan_is_an_empty_cell():
    frame = pd.DataFrame({"x": [1, 2, 3], "candidates": [1, 2, np.nan]})
    Path("birds.jsonl").write_text("\n".join(map(json.dumps, frame.to_dict("records"))))
    parquet.write_table(pa.table(frame.to_dict("list")), "birds.parquet")
    for name in ("birds.jsonl", "birds.parquet"):
        assert load_table(None, name).train.candidates.tolist() == [[1, 0], [0, 1], [1, 1]]


def test_role_and_ignored_columns_are_not_features():
    header = "mass (g, dry);day;file_name;fine_label;label\n"
    data = load_table(header + "1,5;01.02.2024;a.wav;1;a\n2;3.4.24;b.wav;2;b", ignore="file_name")
    assert data.columns == (Column("mass (g, dry)"), Column("day", ("01.02.2024", "3.4.24")))


def test_options_rename_and_ignore_columns():
    content = format_csv(
        [[*row, "x"] for row in ROWS], ["ring", *HEADER[1:4], "maybe", "truth", "note"]
    )
    assert_matches_clean_table(
        load_table(content, id="ring", candidates="maybe", label="truth", ignore="note")
    )


def test_integer_classes_keep_spelling_and_sort_numerically():
    data = load_table("x,candidates,label\n1,1|2,1.0\n2,10|2,\n3,10,10.0\n")
    assert (data.classes, data.train.labels.tolist()) == (("1", "2", "10"), [0, -1, 2])


def test_split_column_assigns_rows():
    data = load_table("x,label,Split\n1,a,TEST\n2,b,train\n3,a,Validation\n4,b,\n")
    assert (data.train.names, data.test.names) == (["1", "2", "3"], ["0"])
    assert (data.train.inputs.tolist(), data.test.inputs.tolist()) == ([[2], [3], [4]], [[1]])
    assert data.train.validation.tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("content", "message", "options", "classes"),
    [
        ("x,candidates\n1,a|b\n2,A\n", r"table\.case", {"case": "keep"}, ("A", "a", "b")),
        (
            "x,candidates\n1,Polish|polish\n2,oil\n",
            r"table\.case",
            {"case": "merge"},
            ("oil", "polish"),
        ),
        ('x,candidates\n1,"Lee, Jo"\n2,Kim\n', "separator", {"separator": "|"}, ("Kim", "Lee, Jo")),
        ('x,candidates\n1,"a, b;c"\n2,c\n', "separator", {"separator": ";"}, ("a, b", "c")),
        ('x,candidates\n"1,234",a\n2,b\n', r"table\.decimal", {"decimal": "comma"}, ("a", "b")),
        ("x,candidates\n1,a\n2,b\n3x,a\n", "data row 3, column x: '3x'", {"text": "x"}, ("a", "b")),
        ("firm,label\nShell,a\nEni,b\nTotal,\n", "table.text=firm", {"text": "firm"}, ("a", "b")),
        ("x,label\n1,a|b\n2,b\n", r"table\.candidates=label", {"candidates": "label"}, ("a", "b")),
        (
            "x,candidates,label\n1,a,c\n2,b,\n",
            r"table\.classes",
            {"classes": "c|b|a"},
            ("c", "b", "a"),
        ),
    ],
)
def test_ambiguity_error_names_the_resolving_option(content, message, options, classes):
    with pytest.raises(InputError, match=message):
        load_table(content)
    assert load_table(content, **options).classes == classes


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no rows"),
        ('x,candidates\n1,"{a,b}"\n2,"{b,c}"\n3,"{a,c}"', "in brackets or quotes"),
        ('x, candidates\n1, "a|b"\n2, b', "in brackets or quotes"),
        ("x,candidates\n", "no rows|Empty"),
        ("x,y\n1,2\n", "needs a candidates column .* It has: x, y"),
        ("x,x,candidates\n1,2,a\n", "more than one column called x"),
        ("id,candidates\n1,a\n2,b\n", "needs an image column, or"),
        ("x,candidates\n1,a\n2,b,c\n", "Line 3 .* has 3 cells, and the header has 2"),
        ('x,candidates\n1,a\n2,b\n3,"a\n4,b\n', "Line 4 .* has an unclosed quote"),
        ('x,candidates\n1,a\n2,b\n3,"a\n', "Line 4 .* has an unclosed quote"),
        ('x,candidates\n1,"a\n2,b\n3,"a\n4,b\n', "Line 2 .* has an unclosed quote"),
        ("x,candidates\n1,a\n2,b\0\0", "line 3 has a NUL"),
        ("x,candidates\n1,robin\n2,wren\n3,robin|wr", "data row 3, .* looks truncated"),
        ("x,y,label\n1,2,a\ny,x,label\n3,4,b\n", "data row 2, is a second header"),
        ("x,label\n1,a\nx,y,label\n3,4,b\n5,6,a\n", "Line 3 .* has 3 cells"),
        ("x,label\n1,a\n2,b\n5'11,a\n", "data row 3, column x"),
        ("x,candidates\n1,{'a': 1}\n2,{'b': 1}\n", "is a mapping"),
        ("x,candidates\n1,a\n1e30,b\n", "data row 2, column x"),
        ("x,candidates,split\n1,a,train\n2,b,tset\n", "'tset' is not train, val or test"),
        ("x;y;candidates\n1,5;2.5;a\n2;3;b\n", "column y: '2.5'"),
    ],
)
def test_invalid_table_is_rejected(content, message):
    with pytest.raises(InputError, match=message):
        load_table(content)


def test_id_column_is_rejected_as_classes():
    with pytest.raises(InputError, match=r"Column candidates .* the limit is 2,000,000,000"):
        load_table("x,candidates\n" + "".join(f"1,c{n}\n" for n in range(45_000)))


def test_preprocessing_is_fitted_on_training_rows_and_reported():
    rows = ["1,oak,5,a,train", "3,oak,5,b,train", ",elm,5,a,train", "2,ELM,5,b,train"]
    rows += ["90,fir,6,a,val", ",fir,7,b,val", "80,fir,8,a,test"]
    load_table("\n".join(["height,tree,fixed,candidates,split", *rows]))
    plan = make_plan(data="birds.csv")
    assert encode_training_split(plan).tolist() == [
        [1, 5, 0, 1],
        [3, 5, 0, 1],
        [2, 5, 1, 0],
        [2, 5, 1, 0],
        [5, 5, 0, 0],
        [2, 5, 0, 0],
    ]
    notes = json.dumps(plan.metadata["data"]["notes"])
    assert all(phrase in notes for phrase in ("1 empty cell", "tree (2)", "never repeats: fixed"))
    assert plan.encoder.encodings[0] == tabular.ColumnEncoding("height", 2, bounds=(-1, 5))


@pytest.mark.parametrize("seed", range(8))
def test_random_names_ids_and_numbers_round_trip_in_any_dialect(seed):
    rng = np.random.default_rng(seed)

    def make_word(index):
        return "".join(rng.choice(list("aé=<>[]$%_,;\"'日"), 4)) + str(index)

    classes, ids = [make_word(k) for k in range(5)], [make_word(n) for n in range(40)]
    sets = (rng.random((40, 5)) < 0.4) | np.eye(5, dtype=bool)[np.arange(40) % 5]
    numbers = (rng.normal(size=40) * 10.0 ** rng.integers(-8, 8, 40)).astype(np.float32)
    decimal_separator = rng.choice([".", ","])
    rows = [
        [
            ids[n],
            str(numbers[n]).replace(".", decimal_separator),
            "|".join(np.array(classes)[sets[n]]),
        ]
        for n in range(40)
    ]
    data = load_table(
        format_csv(rows, ["id", "x", "candidates"], delimiter=str(rng.choice(list(",;\t"))))
    )
    assert data.train.names == ids
    assert np.array_equal(data.train.inputs[:, 0], numbers)
    assert np.array_equal(data.train.candidates[:, [data.classes.index(c) for c in classes]], sets)


def test_row_counter_and_rare_classes_are_reported(wsl):
    sets = ["robin", "wren|robin"] * 10 + ["robn", "?", "crow, or so"]
    rows = [f"{1001 + n};{n % 3};{cell}" for n, cell in enumerate(sets)]
    Path("birds.csv").write_text("\n".join(["Sample No;size;candidates", *rows, ""]))
    stderr = wsl("run --data birds.csv --epochs 1").stderr
    assert 'only one row names: "crow, or so", robn.' in stderr
    assert "--set 'table.types=Sample No:number'" in stderr
    stderr = wsl("run --data birds.csv --epochs 1 --set", "table.id=Sample No").stderr
    assert "being identifiers" not in stderr
