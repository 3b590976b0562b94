"""Column types are inferred once, stored with the model, and applied to every later input."""

import json
from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn import datasets

from utils import make_plan, save_images
from wsl_core import Column, InputError, Split
from wsl_core.data import loading
from wsl_core.data.duplicates import find_row_groups
from wsl_core.encoders import tabular
from wsl_core.encoders.tabular import TabularEncoder

ROW_COUNT = 120
INDICES = np.arange(ROW_COUNT)
CLASS_NAMES = np.array(["ant", "bee", "fly"])
LABELS = CLASS_NAMES[INDICES % 3]
CANDIDATES = [f"{a}|{b}" for a, b in zip(LABELS, CLASS_NAMES[INDICES // 3 % 3], strict=True)]
NOISE = np.random.default_rng(0).normal(size=ROW_COUNT).round(3)
SHUFFLED = np.random.default_rng(0).permutation(ROW_COUNT)
DAYS = pd.date_range("2024-01-01", periods=ROW_COUNT)


def make_frame(**columns):
    return pd.DataFrame({"noise": NOISE, **columns, "candidates": CANDIDATES})


def load_dataset(data, **options):
    return loading.load_dataset({"data": data} | {f"table.{k}": v for k, v in options.items()})[1]


def load_rows(dataset, data):
    schema = json.loads(json.dumps(dataset.schema))
    return loading.load_rows(data, (len(dataset.columns),), dataset.columns, {}, {}, schema)


def write_csv(text, name="t.csv"):
    Path(name).write_text(text)
    return name


def get_types(dataset):
    return {column["name"]: column["type"] for column in dataset.schema["columns"]}


def fit_encoder(*columns):
    inputs = np.column_stack(columns).astype(np.float32)
    encoder = TabularEncoder.fit(inputs, np.arange(len(inputs)), None, is_robust=True)
    return encoder, encoder.encode(Split(inputs), None)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("opened", DAYS.strftime("%d %b %Y"), "date"),
        ("paid", ["Yes", "no"] * 60, "boolean"),
        ("embedding", [f"[{i}, 0.5]" for i in INDICES], "vector"),
        ("review", [f"It arrived after {i} days" for i in INDICES], "text"),
        ("photo", [f"img/{i}.JPG" for i in INDICES], "image"),
        ("contact", [f"p{i // 10}@example.org" for i in INDICES], "id"),
        ("patientId", [f"p{i // 6}" for i in INDICES], "id"),
        ("code", [f"c{i // 2}" for i in INDICES], "id"),
        ("order_id", 7 * SHUFFLED, "id"),
        ("invoice", 1000 + 3 * INDICES + INDICES % 2, "id"),
        ("true_label", SHUFFLED % 3, "class"),
        ("species", LABELS, "class"),
        ("class", INDICES % 3 + 5, "class"),
        ("class", SHUFFLED % 3, "number"),
        ("genotype", ["AA", "Aa", "aa"] * 40, "category"),
        ("shop_id", [f"s{i // 6}" for i in INDICES], "category"),
        ("version", [f"v1.{i % 4}.10" for i in INDICES], "category"),
        ("year", 1900 + INDICES, "number"),
        ("room number", INDICES % 30, "number"),
        ("population", 1000 + INDICES**2, "number"),
        ("counter", 500 + INDICES, "id"),
        ("elevation", 300 + 10 * INDICES, "number"),
        ("rent", 400 + 7 * INDICES + INDICES % 3, "number"),
        ("target", 50 + NOISE, "number"),
        ("target", INDICES % 3, "class"),
        ("target_pressure", 20 + 15 * (INDICES % 3), "number"),
        ("target_genus", 1 + INDICES % 3, "class"),
        ("previous_insect", np.where(SHUFFLED < 8, np.roll(LABELS, 1), LABELS), "category"),
        ("role", [f"Head of the unit {i % 30}" for i in INDICES], "category"),
        ("network", ["3G", "4G", "5G"] * 40, "category"),
        ("arrival", [f"{i % 25}:00" for i in INDICES], "date"),
    ],
)
def test_column_type_is_inferred_and_only_features_are_kept(name, values, expected):
    dataset = load_dataset(make_frame(**{name: values}))
    assert get_types(dataset)[name] == expected
    assert (len(dataset.columns) == 1) == (expected in ("text", "image", "id", "class"))


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits"])
def test_every_measurement_of_a_real_dataset_is_a_feature(name):
    bunch = getattr(datasets, f"load_{name}")(as_frame=True)
    dataset = load_dataset(bunch.frame.assign(label=bunch.target))
    assert [column.name for column in dataset.columns] == list(bunch.data.columns)
    np.testing.assert_array_equal(dataset.train.inputs, bunch.data.astype(np.float32))


def test_types_option_overrides_types_and_roles():
    frame = make_frame(order_id=SHUFFLED, zip=INDICES % 4, target=NOISE, ref=INDICES, id=NOISE)
    types = "order_id:number|zip:category|target:number|ref:id|noise:ignore|id:number"
    dataset = load_dataset(frame, types=types)
    assert [column.name for column in dataset.columns] == ["order_id", "zip", "target", "id"]
    assert dataset.columns[1].categories == ("0", "1", "2", "3")
    with pytest.raises(InputError, match="expected COLUMN:TYPE"):
        load_dataset(frame, types="zip:string")


def test_run_prints_types_and_stores_no_identifier(wsl):
    make_frame(email=[f"p{i // 2}@example.org" for i in INDICES]).to_csv("t.csv", index=False)
    stderr = " ".join(wsl("run --data t.csv --algo cc --epochs 1 --out run").stderr.split())
    assert "Columns feature number noise unused id email candidates class set candidates" in stderr
    assert not any(b"example.org" in path.read_bytes() for path in Path("run").iterdir())


def test_defaults_of_0_2_keep_its_column_types():
    make_frame(day=DAYS, order_id=SHUFFLED).to_csv("t.csv", index=False)
    dataset = loading.load_dataset({"data": "t.csv", "defaults": "0.2"})[1]
    assert dataset.columns[1:] == (Column("day", tuple(DAYS.astype(str))), Column("order_id"))


@pytest.mark.parametrize(
    "date_format",
    ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%B %d, %Y", "%Y/%m/%d 12:00 AM"],
)
def test_dates_become_days_in_any_format(date_format):
    inputs = load_dataset(make_frame(day=DAYS.strftime(date_format))).train.inputs
    assert inputs[:, 1].tolist() == (19723 + INDICES).tolist()


def test_date_order_is_stored_and_an_ambiguous_one_is_an_error():
    dataset = load_dataset(make_frame(day=DAYS.strftime("%m/%d/%Y")))
    rows = load_rows(dataset, write_csv("noise,day\n0,02/01/2024\n0,2024-02-01T06:00+06:00\n"))
    assert rows.split.inputs[:, 1].tolist() == [19723 + 31] * 2
    ambiguous = write_csv("day,candidates\n02/01/2024,a\n03/01/2024,b\n")
    with pytest.raises(InputError, match=r"table\.types=day:date-dmy"):
        load_dataset(ambiguous)
    assert load_dataset(ambiguous, types="day:date-dmy").train.inputs[0] == 19724


def test_unix_times_stay_distinct_in_tables_and_arrays():
    frame = make_frame(time=1_700_000_000 + SHUFFLED)
    plan = make_plan(data=frame)
    dataset = plan.problem.dataset
    features = plan.encoder.encode(dataset.train, dataset.columns)
    assert len(set(features[:, 1])) == ROW_COUNT
    array = Split(frame[["noise", "time"]].to_numpy())
    np.testing.assert_array_equal(plan.encoder.encode(array, None), features)


def test_prediction_reuses_the_decimal_separator():
    dataset = load_dataset(write_csv("mass;wing;candidates\n1.200;7,5;a\n900;8;b\n"))
    pd.DataFrame({"mass": ["1.250"], "wing": [7.125]}).to_excel("new.xlsx", index=False)
    for name in (write_csv("mass;wing\n1.250;7,125\n", "new.csv"), "new.xlsx"):
        assert load_rows(dataset, name).split.inputs.tolist() == [[1250, 7.125]]
    assert load_rows(dataset, write_csv("mass;wing\n1.250;7\n")).split.inputs[0, 0] == 1250


def test_ambiguous_separators_are_an_error_in_training():
    pd.DataFrame({"x": "1.250", "y": ["7,5", "8"], "label": ["a", "b"]}).to_excel("t.xlsx")
    for name in (write_csv("x;y;label\n1.250;7,125;a\n900;8;b\n"), "t.xlsx"):
        with pytest.raises(InputError, match=r"table\.decimal=comma"):
            load_dataset(name)
        assert load_dataset(name, decimal="comma").train.inputs[0, 0] == 1250


def test_prediction_reads_unsigned_percentages_by_the_training_range():
    dataset = load_dataset(write_csv("share,candidates\n25%,a\n75%,b\n"))
    for cell in ("50%", "50", "0.5"):
        assert load_rows(dataset, write_csv(f"share\n{cell}\n")).split.inputs[0, 0] == 0.5
    with pytest.raises(InputError, match=r"column share: .* has no percent sign"):
        load_rows(dataset, write_csv("share\n5\n"))


@pytest.mark.parametrize(
    ("training_cells", "expected"),
    [(("15", "85"), 40), (("0", "100"), 40), (("0.1", "0.9"), 0.4), (("0", "3"), 0.4)],
)
def test_prediction_reads_percent_signs_on_the_training_scale(training_cells, expected):
    dataset = load_dataset(write_csv("share,candidates\n{},a\n{},b\n".format(*training_cells)))
    inputs = load_rows(dataset, write_csv("share\n40%\n0.5\n")).split.inputs
    np.testing.assert_allclose(inputs[:, 0], [expected, 0.5])


def test_percent_sign_that_fits_both_scales_is_an_error():
    dataset = load_dataset(write_csv("share,candidates\n0,a\n5,b\n"))
    with pytest.raises(InputError, match=r"column share: .* has a percent sign"):
        load_rows(dataset, write_csv("share\n4%\n"))


def test_cells_with_and_without_a_percent_sign_have_one_scale():
    dataset = load_dataset(write_csv("share,candidates\n25%,a\n75%,b\n50,a\n"))
    assert dataset.train.inputs[:, 0].tolist() == [0.25, 0.75, 0.5]
    assert load_rows(dataset, write_csv("share\n25%\n50\n")).split.inputs.tolist() == [
        [0.25],
        [0.5],
    ]


def test_mostly_textual_number_column_is_an_error_until_its_type_is_given():
    frame = make_frame(zinc=[f"{i}.5" if i % 3 == 0 else "BDL" for i in SHUFFLED])
    with pytest.raises(InputError, match=r"'BDL' is not a number.*table\.types=zinc:number"):
        load_dataset(frame)
    dataset = load_dataset(frame, types="zinc:number")
    expected = np.where(SHUFFLED % 3, np.nan, SHUFFLED + 0.5)
    np.testing.assert_array_equal(dataset.train.inputs[:, 1], expected)
    inputs = load_rows(dataset, write_csv("noise,zinc\n0,BDL\n0,2\n")).split.inputs
    np.testing.assert_array_equal(inputs[:, 1], [np.nan, 2])


def test_common_unit_is_removed_and_stored():
    dataset = load_dataset(make_frame(span=[f"{i}.25 cm" for i in SHUFFLED]))
    np.testing.assert_array_equal(dataset.train.inputs[:, 1], SHUFFLED + 0.25)
    inputs = load_rows(dataset, write_csv("noise,span\n0,3cm\n0,4\n0,\n")).split.inputs
    np.testing.assert_array_equal(inputs[:, 1], [3, 4, np.nan])
    with pytest.raises(InputError, match="'3 in' is not in the training unit, cm"):
        load_rows(dataset, write_csv("noise,span\n0,3 in\n"))


def test_durations_become_seconds():
    dataset = load_dataset(make_frame(lap=[f"{i}:30" for i in SHUFFLED]))
    np.testing.assert_array_equal(dataset.train.inputs[:, 1], 60 * SHUFFLED + 30)
    inputs = load_rows(dataset, write_csv("noise,lap\n0,05:10.5\n0,1:02:03\n")).split.inputs
    assert inputs[:, 1].tolist() == [310.5, 3723]


def test_time_column_accepts_hours_past_midnight_in_prediction():
    dataset = load_dataset(make_frame(lap=[f"{i % 20}:00" for i in SHUFFLED]))
    assert load_rows(dataset, write_csv("noise,lap\n0,30:00\n")).split.inputs[0, 1] == 1.25


def test_inexact_copy_of_the_label_is_ambiguous():
    frame = make_frame(genus=np.where(SHUFFLED < 8, np.roll(LABELS, 1), LABELS))
    with pytest.raises(InputError, match=r"genus:category if it is a feature.*genus:ignore"):
        load_dataset(frame)
    assert get_types(load_dataset(frame, types="genus:category"))["genus"] == "category"


@pytest.mark.parametrize("values", [[f"p{i}" for i in SHUFFLED // 4], SHUFFLED // 4])
def test_rows_with_one_value_of_an_identifier_are_held_out_together(values):
    frame = make_frame(patient_id=values, mass=SHUFFLED / 2)
    problem = make_plan(data=frame, validation=0.2, test=0.2).problem
    patients = SHUFFLED // 4
    parts = problem.train_indices, problem.validation_indices, problem.test_indices
    assert all(map(len, parts))
    assert sum(len(set(patients[indices])) for indices in parts) == 30
    groups = find_row_groups(problem.dataset.train, [])
    np.testing.assert_array_equal(groups[:, None] == groups, patients[:, None] == patients)


def test_missing_identifiers_and_an_identifier_that_links_most_rows_form_no_group():
    patients = [f"p{i // 2}" if i < 100 else ("", "unknown")[i % 2] for i in INDICES]
    visits = [f"v{(i + 1) // 2}" for i in INDICES]
    dataset = load_dataset(make_frame(visit_id=visits, patient_id=patients))
    assert len(set(dataset.train.group_ids)) == 50 + 20
    assert "same visit_id may be in different splits" in " ".join(dataset.notes)


def test_images_of_one_patient_form_a_group():
    save_images(Path(), "a.png", "b.png", "c.png", "d.png")
    rows = "a.png,p1,ant\nb.png,p2,bee\nc.png,p1,ant\nd.png,p3,bee\n"
    dataset = load_dataset(write_csv(f"image,patient_id,label\n{rows}"))
    assert dataset.train.group_ids.tolist() == [0, 1, 0, 3]


def test_test_rows_with_a_training_identifier_are_not_scored():
    splits = ["train"] * 90 + ["test"] * 30
    frame = make_frame(patient_id=INDICES // 4, split=splits, label=LABELS)
    assert make_plan(data=frame).problem.test_overlap.excluded_count == 2
    assert load_dataset(frame.assign(patient_id=INDICES % 90)).train.group_ids is None


def test_several_outliers_in_a_small_table_are_all_clipped():
    values = np.concatenate([NOISE[:94], [-4e5, 1e5, 2e5, 3e5, 4e5, 5e5]])
    features = fit_encoder(values)[1][:, 0]
    np.testing.assert_array_equal(features[:94], values[:94].astype(np.float32))
    assert np.abs(features).max() < 20


def test_empty_row_is_unusable_and_empty_column_is_an_error():
    dataset = load_dataset(make_frame(mass=NOISE, ticked=[1, None] * 60))
    rows = load_rows(dataset, write_csv("id,noise,mass,ticked\na,1,2,\nb,,,\nc,,2,\n"))
    assert rows.unusable.tolist() == [False, True, False]
    with pytest.raises(InputError, match=r"empty in every row: mass\."):
        load_rows(dataset, write_csv("noise,mass,ticked\n1,,\n2,,\n"))


def test_letter_case_distinguishes_short_values_and_merges_are_reported():
    dataset = load_dataset(
        make_frame(gene=["AA", "Aa", "aa"] * 40, tree=["Oak", "oak", "elm"] * 40)
    )
    assert [c.categories for c in dataset.columns[1:]] == [("AA", "Aa", "aa"), ("elm", "oak")]
    assert "one value for each class: gene." in " ".join(dataset.notes)
    assert "In tree, read as one value: Oak = oak" in " ".join(dataset.notes)


def test_label_column_does_not_change_the_training_rows():
    frame = make_frame(split=["train"] * 90 + ["test"] * 30)
    first, second = (make_plan(data=data).problem for data in (frame, frame.assign(label=LABELS)))
    assert first.train_indices.tolist() == second.train_indices.tolist()


def test_outlier_is_clipped_and_located_and_infinity_is_missing():
    mass = np.where(INDICES == 7, 1e9, np.where(INDICES == 9, np.inf, NOISE))
    plan = make_plan(data=make_frame(mass=mass), validation=0)
    features = plan.encoder.encode(plan.problem.dataset.train, None)
    assert np.abs(features).max() < 20
    notes = " ".join(plan.metadata["data"]["notes"])
    assert "Clipped outliers: mass (data row 8)" in notes
    assert "1 infinite value as empty: mass" in notes
    assert plan.encoder.describe_anomalies(np.array([[np.inf, 500], [0, 0]]), None) == [
        "Infinite values, read as empty: noise (1 row).",
        "Values far outside the training range, clipped: mass (1 row).",
    ]


def test_skewed_sparse_and_binary_columns_are_not_clipped():
    columns = [np.exp(NOISE), INDICES == 5, np.where(INDICES % 9, 0, 100 + NOISE), INDICES % 3]
    np.testing.assert_array_equal(fit_encoder(*columns)[1].T, np.array(columns, np.float32))


def test_emptiness_is_a_feature():
    encoder, features = fit_encoder([1, np.nan] * 4)
    assert features[:2].tolist() == [[1, 0], [1, 1]]
    assert encoder.encode(Split(np.zeros((1, 1))), None).tolist() == [[1, 1]]


def test_repeated_categories_are_used_up_to_the_limit(monkeypatch):
    codes = np.arange(900.0)[:, None] % 300
    arguments = codes, np.arange(900), [Column("shop", tuple(map(str, range(300))))], True
    assert TabularEncoder.fit(*arguments).feature_count == 300
    monkeypatch.setattr(tabular, "MAX_ONE_HOT_CELLS", 900 * 250)
    assert "50 rarer values, in 150 training rows" in TabularEncoder.fit(*arguments).notes[-1]


NUMBERS = st.integers(-(10**6), 10**6).map(lambda value: value / 100)
CELL_STRATEGIES = {
    "amount": NUMBERS,
    "color": st.sampled_from(["red", "dark, blue", "grün", 'a "b"']),
    "paid": st.booleans(),
    "day": st.dates(date(1950, 1, 1), date(2100, 1, 1)),
    "seen": st.integers(0, 10**5).map(lambda s: datetime(2024, 3, 1) + timedelta(seconds=s)),
    "embedding": st.lists(NUMBERS, min_size=3, max_size=3),
}


@st.composite
def draw_tables(draw):
    """Draw an Arrow table with any subset of the column types, and with empty cells."""
    row_count = draw(st.integers(4, 10))
    columns = {"id": [f"r{i}" for i in range(row_count)], "mass": NOISE[:row_count]}
    for name in draw(st.lists(st.sampled_from(list(CELL_STRATEGIES)), min_size=2, unique=True)):
        cells = CELL_STRATEGIES[name]
        columns[name] = [draw(cells), *(draw(cells | st.none()) for _ in range(row_count - 1))]
    return pa.table(columns | {"candidates": CANDIDATES[:row_count]})


def convert_to_every_format(table):
    frame = pd.DataFrame(table.to_pylist())
    frame.to_csv("t.csv", index=False)
    frame.to_excel("t.xlsx", index=False)
    frame.to_parquet("t.parquet")
    Path("t.jsonl").write_text("\n".join(json.dumps(row, default=str) for row in table.to_pylist()))
    return [table, frame, pl.from_arrow(table), "t.csv", "t.xlsx", "t.parquet", "t.jsonl"]


SEEDED = settings(
    max_examples=8,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@SEEDED
@given(draw_tables())
def test_every_format_gives_the_same_inputs_and_keeps_every_row(table):
    expected, *others = map(load_dataset, convert_to_every_format(table))
    assert expected.train.names == table["id"].to_pylist()
    assert {(d.fingerprint, d.columns) for d in others} == {
        (expected.fingerprint, expected.columns)
    }


@SEEDED
@given(draw_tables(), st.integers(0, 3))
def test_predicting_training_rows_gives_the_training_encoding(table, start):
    dataset = load_dataset(table)
    encoder = TabularEncoder.fit(dataset.train.inputs, np.arange(len(table)), dataset.columns, True)
    expected = encoder.encode(dataset.train, dataset.columns)
    subset = pa.concat_tables([table[start:], table[:1]])
    for data in convert_to_every_format(subset):
        rows = load_rows(dataset, data)
        assert rows.split.names == subset["id"].to_pylist()
        actual = encoder.encode(rows.split, rows.columns)
        np.testing.assert_array_equal(actual, np.concatenate([expected[start:], expected[:1]]))
