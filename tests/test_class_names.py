"""No class arises from a separator or a missing-value marker, and real classes are kept."""

import csv
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from wsl_core import InputError
from wsl_core.data import loading

SETS = [["ant"], ["bee"], ["elk"], ["ant", "bee"], ["bee", "elk"], ["ant", "bee", "elk"]]
MASK = [[int(name in names) for name in ("ant", "bee", "elk")] for names in SETS]


def load_columns(columns, name="t.csv", **options):
    columns = {"x": list(range(len(next(iter(columns.values())))))} | columns
    if name.endswith(".parquet"):
        parquet.write_table(pa.table(columns), name)
    else:
        with Path(name).open("w", newline="") as file:
            csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return loading.load_dataset({"data": name} | {f"table.{k}": v for k, v in options.items()})[1]


def get_sets(data):
    return [np.array(data.classes)[mask].tolist() for mask in data.train.candidates]


@pytest.mark.parametrize("separator", ["/", " / ", " ", " or ", " OR ", "+", " & ", "\n", "_"])
@pytest.mark.parametrize("sets", [SETS, [["ant", "bee"], ["bee", "elk"], ["ant", "elk"]]])
def test_joined_class_names_are_split(separator, sets):
    data = load_columns({"candidates": list(map(separator.join, sets))})
    assert get_sets(data) == sets
    assert "Split sets at" in " ".join(data.notes)


def test_two_separators_in_one_column_are_both_split():
    cells = [";|"[index % 2].join(names) for index, names in enumerate(SETS)]
    assert get_sets(load_columns({"candidates": cells})) == SETS


@pytest.mark.parametrize(
    "cells",
    [
        ["red wine", "white wine", "red grape", "white grape"],
        ["tiger", "cat", "tiger cat", "sea lion", "polar bear"],
        ["tiger", "cat", "tiger cat", "cat|tiger"],
        ["animal/cat", "animal/dog", "plant/oak"],
        ["0-9", "10-19", "20-29"],
        ["0-10", "10-20", "20-30", "30-40", "40-50", "50-60"],
        ["B-PER", "I-PER", "B-LOC", "I-LOC", "O"],
        ["A+", "A-", "B+", "AB+", "A", "B"],
        ["AC/DC", "Queen"],
        ["forest", "shrub", "water", "forest/shrub|water"],
        ["none", "mild", "severe"],
        ["Na", "Mg", "Fe"],
        ["-1", "1"],
        ["-2", "-1", "0", "1", "2"],
        ["+", "-"],
        ["NA", "NA|EU", "EU", "SA"],
    ],
    ids=" ".join,
)
def test_ordinary_class_names_are_kept(cells):
    data = load_columns({"candidates": cells})
    assert list(map(set, get_sets(data))) == [set(cell.split("|")) for cell in cells]


def test_single_joined_name_is_ambiguous():
    columns = {"candidates": ["ant", "bee", "ant/bee"]}
    with pytest.raises(InputError, match=r"'ant/bee' could be one name .* table\.separator=/"):
        load_columns(columns)
    assert get_sets(load_columns(columns, separator="/"))[2] == ["ant", "bee"]
    assert get_sets(load_columns(columns, classes="ant|bee"))[2] == ["ant", "bee"]
    assert get_sets(load_columns(columns, separator="|"))[2] == ["ant/bee"]
    assert get_sets(load_columns(columns, classes="ant|bee|ant/bee"))[2] == ["ant/bee"]


@pytest.mark.parametrize("marker", ["?", "NA", "n/a", "Unknown", "-1", "-1.0", "nan", "#REF!"])
def test_marker_means_unlabeled_unless_declared(marker):
    columns = {"candidates": ["ant", "bee", marker, marker], "label": [marker, "bee", "", "ant"]}
    data = load_columns(columns)
    assert get_sets(data) == [["ant"], ["bee"], ["ant", "bee"], ["ant", "bee"]]
    assert data.train.labels.tolist() == [-1, 1, -1, 0]
    assert f"Read as unlabeled: {marker} (3 cells)" in " ".join(data.notes)
    data = load_columns(columns, classes=f"ant|bee|{marker}")
    assert (get_sets(data)[2], data.train.labels[0]) == ([marker], 2)


@pytest.mark.parametrize(
    "cells",
    [
        ["Tea, green", "Tea, black", "Coffee"],
        ["top", "bottom", "left", "right", "top-left", "top-right", "bottom-left"],
        ["top", "bottom", "left", "right", "top left", "top right", "bottom left"],
    ],
)
def test_compound_class_names_are_ambiguous(cells):
    with pytest.raises(InputError, match=r"could be one name .*table\.separator=\|"):
        load_columns({"candidates": cells})
    assert get_sets(load_columns({"candidates": cells}, separator="|")) == [[c] for c in cells]


@pytest.mark.parametrize("column", ["label", "candidates"])
@pytest.mark.parametrize("names", [("-1", "0", "1"), ("Unknown", "ant", "bee")])
def test_marker_as_frequent_as_a_class_is_ambiguous_in_plain_labels(column, names):
    with pytest.raises(InputError, match=rf"column {column} .*table\.classes={names[0]}\|"):
        load_columns({column: names * 6})
    for classes in (names, names[1:]):
        assert load_columns({column: names * 6}, classes="|".join(classes)).classes == classes
    for marker_count in (2, 30):
        cells = names[1:] * 6 + names[:1] * marker_count
        assert load_columns({column: cells}).classes == names[1:]
    splits = ["test", "train", "train"] * 6
    assert load_columns({column: names * 6, "split": splits}).classes == names[1:]


def test_minus_one_is_an_abstention_and_list_padding():
    data = load_columns({"f1": [0, -1, -1], "f2": [-1, 1, -1]}, annotators="f*")
    assert get_sets(data) == [["0"], ["1"], ["0", "1"]]
    assert "4 abstentions" in " ".join(data.notes)
    data = load_columns({"candidates": [[2, -1, -1], [0, 1, -1]]}, "t.parquet")
    assert get_sets(data) == [["2"], ["0", "1"]]


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("t.parquet", list),
        ("t.parquet", lambda row: list(map(bool, row))),
        ("t.csv", str),
        ("t.csv", lambda row: str(np.array(row, float))),
        ("t.csv", lambda row: " ".join(map(str, row))),
    ],
)
def test_indicator_vectors_are_sets(name, convert):
    columns = {"candidates": list(map(convert, MASK)), "label": [0, 1, 2, -1, 1, 0]}
    data = load_columns(columns, name)
    assert (data.classes, data.train.candidates.tolist()) == (("0", "1", "2"), MASK)
    data = load_columns(columns, name, classes="ant|bee|elk")
    assert (get_sets(data), data.train.labels.tolist()) == (SETS, columns["label"])
    with pytest.raises(InputError, match="vectors of length 3; expected 2"):
        load_columns(columns, name, classes="ant|bee")


def test_sets_of_the_classes_zero_and_one_are_not_vectors():
    assert get_sets(load_columns({"candidates": ["0", "0|1", "1"]})) == [["0"], ["0", "1"], ["1"]]


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_indicator_columns_are_sets_and_not_features(name):
    columns = dict(zip(("ant", "bee", "elk"), np.transpose(MASK).tolist(), strict=True))
    data = load_columns(columns, name, candidates="ant|bee|elk")
    assert (get_sets(data), [column.name for column in data.columns]) == (SETS, ["x"])
    with pytest.raises(InputError, match=r"data row 3, column x: .* is not 0 or 1"):
        load_columns(columns, name, candidates="ant|x")


def test_declared_numeric_codes_are_distinct():
    columns = {"candidates": ["41", "41.0", "41.2"]}
    assert "table.classes" in " ".join(load_columns(columns).notes)
    assert get_sets(load_columns(columns, classes="41|41.0|41.2")) == [["41"], ["41.0"], ["41.2"]]
