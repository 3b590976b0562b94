"""End-to-end CLI tests from a table to its labels and predictions."""

import csv
import io
import json
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from wsl_core.data import loading

CLASS_NAMES = [
    "NA",
    "None",
    "007",
    "=1+1",
    "-ve",
    "@home",
    'a "b"',
    "it's",
    "x, y",
    "日本 é",
    "<b>",
]
RUN_COMMAND = "run --epochs 2 --set warmup=1 --out run --data"


def read_output_rows(filename):
    """Read the rows as dicts, removing the apostrophe that escapes formulas in CSV and TSV."""
    if filename.endswith(".parquet"):
        return pd.read_parquet(filename).to_dict("records")
    content = Path(filename).read_bytes().decode()
    if filename.endswith(".jsonl"):
        return list(map(json.loads, content.splitlines()))
    delimiter = "," if filename.endswith(".csv") else "\t"
    rows = list(csv.DictReader(io.StringIO(content, newline=""), delimiter=delimiter))
    assert not any(cell.startswith(("=", "-", "@")) for row in rows for cell in row.values())
    return [{key: cell.removeprefix("'") for key, cell in row.items()} for row in rows]


@pytest.mark.parametrize(
    ("seed", "algo", "input_format"),
    [(0, "crosel", "csv"), (1, "proden", "jsonl"), (2, "cc", "parquet")],
)
def test_class_names_and_ids_round_trip_and_labels_are_candidates(seed, algo, input_format, wsl):
    rng = np.random.default_rng(seed)
    ids = [
        *CLASS_NAMES,
        *(rng.choice([" ", "\n", "\t"]).join(rng.choice(CLASS_NAMES, 3)) for _ in range(22)),
    ]
    candidate_sets = [
        sorted({CLASS_NAMES[index % 11], *rng.choice(CLASS_NAMES, index % 3).tolist()})
        for index in range(33)
    ]
    frame = pd.DataFrame(
        {"id": ids, "x": rng.normal(size=33), "candidates": map("|".join, candidate_sets)}
    )
    frame.to_csv("t.csv", index=False)
    frame.to_json("t.jsonl", orient="records", lines=True)
    frame.to_parquet("t.parquet")
    assert wsl(RUN_COMMAND, f"t.{input_format}", "--algo", algo).exit_code == 0

    for suffix in ("csv", "tsv", "jsonl", "parquet"):
        wsl(f"labels run --out labels.{suffix}")
        wsl(f"predict run t.{input_format} --out new.{suffix}")
        labels, predictions = (
            read_output_rows(f"labels.{suffix}"),
            read_output_rows(f"new.{suffix}"),
        )
        assert [row["id"] for row in labels] == [row["id"] for row in predictions] == ids
        assert all(
            row["label"] in candidates
            for row, candidates in zip(labels, candidate_sets, strict=True)
        )
        assert {row["label"] for row in predictions} <= set(CLASS_NAMES)
        reloaded = loading.load_dataset({"data": f"labels.{suffix}"})[1]
        assert [
            sorted(np.array(reloaded.classes)[row]) for row in reloaded.train.candidates
        ] == candidate_sets
        assert "not the truth" in " ".join(reloaded.notes)


def test_predict_parses_categories_and_dates_from_any_format(wsl):
    days = [datetime(2024, 3, 2 + index % 2) for index in range(20)]
    grades = ["very good", "very good", "average", "average"] * 5
    frame = pd.DataFrame({"grade": grades, "day": days, "candidates": ["forêt", "mer"] * 10})
    frame.to_csv("t.csv", index=False, encoding="cp1252")
    assert wsl(RUN_COMMAND, "t.csv", "--encoding", "cp1252", "--algo", "cc").exit_code == 0
    expected = wsl("predict run t.csv --encoding cp1252").stdout
    assert "forêt" in wsl("labels run").stdout

    new_frame = frame[["grade", "day"]].replace("very good", " Very  GOOD")
    new_frame.to_parquet("new.parquet")
    new_frame.to_excel("new.xlsx", index=False)
    assert wsl("predict run new.parquet").stdout == wsl("predict run new.xlsx").stdout == expected
    assert len(expected.splitlines()) == 21

    Path("new.csv").write_text("grade,day\npoor,2024-03-02\naverage,2025-01-01\n")
    process = wsl("predict run new.csv")
    assert (
        len(process.stdout.splitlines()) == 3
    )  # The "average" row is not dropped as a summary row.
    assert "read as empty: poor" in process.stderr
    Path("new.csv").write_text("grade,day\naverage,02/03/2024\n")
    assert "table.types=day:date-dmy" in wsl("predict run new.csv").stderr
    assert wsl("predict run new.csv --set table.types=day:date-dmy").exit_code == 0


def test_modified_table_is_not_served_from_the_cache(wsl):
    Path("t.csv").write_text("x,candidates\n" + "1,ant\n2,bee\n" * 5)
    assert wsl(RUN_COMMAND, "t.csv", "--algo", "cc").exit_code == 0
    Path("t.csv").write_text("x,candidates\n" + "1,ant\n3,bee\n" * 5)
    assert wsl(RUN_COMMAND, "t.csv", "--algo", "cc").exit_code == 2
