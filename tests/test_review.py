"""The review loop: the columns of `labels`, `--review` and verified labels."""

import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import wsl_core
from utils import make_blobs, make_plan, save_images
from wsl_core import InputError
from wsl_core.data.loading import load_dataset
from wsl_core.data.verified import add_verified_labels
from wsl_core.experiment.label_inference import infer_labels
from wsl_core.inference.review import select_review_rows
from wsl_core.storage import inferred_labels

CLASSES = np.array(["=cat", "dog", "fox"])
FAST_SETTINGS = {"algo": "cc", "epochs": 1}


def parse_csv(text):
    return pd.read_csv(io.StringIO(text), dtype={"id": str})


def load_verified_labels(data, verified=None, **settings):
    dataset = add_verified_labels(load_dataset({"data": data, **settings})[1], verified)
    return {row: int(label) for row, label in enumerate(dataset.train.verified) if label >= 0}


@pytest.fixture
def frame():
    """Write pets.csv: separable classes, in which the sets of rows 0 to 2 lack the true class."""
    split = make_blobs(row_count=90, shape=(4,), q=0.1, seed=1).train
    frame = pd.DataFrame(split.inputs.round(3), columns=["a", "b", "c", "confidence"])
    frame.insert(0, "id", [f"{index:03}" for index in range(90)])
    split.candidates[:3] = np.eye(3, dtype=bool)[[1, 2, 0]]
    frame["candidates"] = ["|".join(CLASSES[row]) for row in split.candidates]
    frame.to_csv("pets.csv", index=False)
    return frame


def test_the_review_loop_corrects_labels_over_two_rounds(frame, wsl):
    wsl("run --data pets.csv --out first")
    table = wsl_core.labels("first", probabilities=True).to_pandas()
    posterior = table[[f"p_{name}" for name in CLASSES]].to_numpy()
    mask = np.array(
        [np.isin(CLASSES, names if len(names) else CLASSES) for names in table.candidates]
    )
    assert table.index[table.suspect].tolist() == [0, 1, 2]
    assert table.suggested.tolist() == CLASSES[np.arange(90) % 3].tolist()
    assert table.label.tolist() == CLASSES[(posterior + mask).argmax(1)].tolist()
    assert (table.selected == (table.confidence >= 0.9)).all()
    np.testing.assert_allclose(posterior.sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(table.confidence, (posterior * mask).max(1), atol=1e-4)
    np.testing.assert_allclose(table.suspect_score, (posterior * ~mask).sum(1), atol=1e-4)

    Path("reviews").mkdir()
    review = parse_csv(wsl("labels first --review 3").stdout).sort_values("id")
    assert review.id.tolist() == ["000", "001", "002"]
    assert review.verified.isna().all()
    assert review.input_confidence.tolist() == frame.confidence[:3].tolist()
    # A spreadsheet drops leading zeros, and may write semicolons and a byte order mark.
    review.assign(id=[0, 1, 2], verified=["'=cat", " Dog", None]).to_csv(
        "reviews/1.csv", index=False, sep=";", decimal=",", encoding="utf-8-sig"
    )
    process = wsl("run --data pets.csv --verified reviews/1.csv --out second")
    assert "Verified labels, for training: 2 rows" in process.stderr
    review = wsl_core.labels("second", review=1).to_pandas()
    assert review.id.tolist() == ["002"]
    review.assign(verified="fox", label="dog").to_excel("reviews/2.xlsx", index=False)

    table = wsl_core.labels(wsl_core.run(data="pets.csv", verified="reviews")).to_pandas()
    assert table.label[:3].tolist() == CLASSES.tolist()
    assert (table.confidence[:3] == 1).all()
    assert not table.suspect.any()


@pytest.mark.parametrize("algorithm", ["crossfit", "cc", "crosel"])
def test_verified_labels_that_contradict_the_features_are_unchanged(frame, algorithm):
    frame["verified"] = ["fox"] * 2 + [""] * 88
    settings = {} if algorithm == "crossfit" else {"epochs": 2}
    result = wsl_core.run(data=frame, algo=algorithm, **settings)
    for row in wsl_core.labels(result, probabilities=True).slice(0, 2).to_pylist():
        assert (row["label"], row["suggested"], row["suspect"]) == ("fox", "fox", False)
        assert (row["confidence"], row["p_fox"], row["suspect_score"]) == (1, 1, 0)
    columns = json.loads(Path(result, "config.json").read_text())["data"]["columns"]
    assert [column["name"] for column in columns] == ["a", "b", "c", "confidence"]


@pytest.mark.parametrize("split", ["hashed", "random", "plench"])
def test_verified_rows_are_never_held_out_and_other_rows_keep_their_split(frame, split):
    settings = {"test": 0.2, "validation": 0.2, "split": split}
    before = make_plan(data=frame, **settings).problem
    rows = [before.validation_indices[0], before.test_indices[0]]
    frame["verified"] = np.where(frame.index.isin(rows), "dog", "")
    after = make_plan(data=frame, **settings).problem
    assert set(after.train_indices) == {*before.train_indices, *rows}
    assert after.test_indices.tolist() == before.test_indices[1:].tolist()
    assert after.validation_indices.tolist() == before.validation_indices[1:].tolist()
    assert after.candidate_mask[rows].tolist() == [[False, True, False]] * 2


def test_verified_labels_of_the_datas_own_test_rows_are_ignored_with_a_note(frame):
    frame["split"] = ["train"] * 80 + ["test"] * 10
    frame["verified"] = [""] * 89 + ["dog"]
    problem = make_plan(data=frame).problem
    assert not problem.verified_mask.any()
    assert any("verified labels of 1 test row" in note for note in problem.notes)


@pytest.mark.parametrize(
    ("column", "cells", "is_plain"),
    [
        ("label", ["a", "b", "c", ""], True),
        ("candidates", ["a", "b", "c", ""], True),
        ("verified", ["a", "b", "c", ""], True),
        ("candidates", ["a", "b", "c", "a|b"], False),
    ],
)
def test_only_plain_labels_can_be_replaced_by_a_non_candidate(column, cells, is_plain):
    problem = make_plan(data=pd.DataFrame({"x": np.arange(8) / 3, column: cells * 2})).problem
    inferred = infer_labels(problem, [(np.arange(8), np.tile([0.2, 0.1, 0.7], (8, 1)))], None)
    assert problem.has_plain_labels == is_plain
    assert inferred.labels[0] == (2 if is_plain and column != "verified" else 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,verified\n999,dog", "data row 1, column id: '999' is not an id"),
        ("id,verified\n1.000,dog", "is not an id"),
        ("id,verified\n,dog", "is not an id"),
        ("id,verified\n001,wolf", "'wolf' is not one of the classes"),
        ("id,verified\n001,dog|fox", "is not one of the classes"),
        ("id,verified\n001,dog\n1,fox", "conflicts with 'dog' .* checked.csv, data row 1"),
        ("id,label\n001,dog", "no column 'verified'"),
    ],
)
def test_an_invalid_verified_file_is_rejected(frame, text, message):
    Path("checked.csv").write_text(text + "\n")
    with pytest.raises(InputError, match=message):
        load_verified_labels("pets.csv", "checked.csv")


@pytest.mark.parametrize(("verified", "message"), [("absent.csv", "existing"), (3, "not int")])
def test_an_invalid_verified_argument_is_rejected(frame, verified, message):
    with pytest.raises(InputError, match=message):
        wsl_core.run(data="pets.csv", verified=verified)


def test_a_column_files_and_frames_are_merged(frame):
    frame["verified"] = ["dog"] + [None] * 89
    Path("checked.csv").write_text("id,verified\n000,dog\n001,fox\n001,fox\n002,?\n999,\n")
    extra = pd.DataFrame({"id": [4.0, 5.0], "verified": ["=cat", None]})
    assert load_verified_labels(frame, ["checked.csv", extra]) == {0: 1, 1: 2, 4: 0}
    with pytest.raises(InputError, match="conflicts with 'dog'"):
        load_verified_labels(frame, extra.assign(id=[0, 1]))


def test_a_feature_named_verified_needs_a_type(frame):
    frame["verified"] = np.arange(90) % 2 == 0
    with pytest.raises(InputError, match="types=verified:category"):
        load_dataset({"data": frame})
    for settings in ({"table.types": "verified:category"}, {"defaults": "0.2"}):
        assert load_dataset({"data": frame, **settings})[1].columns[-1].name == "verified"


def test_a_label_column_points_to_verified(frame):
    notes = load_dataset({"data": frame.assign(label="dog")})[1].notes
    assert any("scoring only" in note and "named verified" in note for note in notes)


def test_a_review_distinguishes_rows_with_the_same_id(frame):
    frame["id"] = [f"owner {index // 2}" for index in range(90)]
    frame["split"] = ["test"] * 4 + ["train"] * 86
    result = wsl_core.run(data=frame, **FAST_SETTINGS)
    review = wsl_core.labels(result, review=100, data=frame).to_pandas().set_index("id")
    assert len(review) == 86
    assert review.a["owner 3#2"] == frame.a[7]
    checked = pd.DataFrame({"id": ["owner 3#2"], "verified": ["fox"]})
    assert load_verified_labels(frame, checked) == {3: 2}
    with pytest.raises(InputError, match="is the id of 2 rows"):
        load_verified_labels(frame, checked.assign(id="owner 3"))


def test_a_review_has_no_inputs_if_the_data_moved_or_changed(frame, wsl, monkeypatch):
    wsl_core.run(data="pets.csv", out="other/run", **FAST_SETTINGS)
    frame.assign(verified="dog").to_csv("pets.csv", index=False)  # Labels may change.
    monkeypatch.chdir("other")
    assert "a" in parse_csv(wsl("labels run --review 2").stdout)
    shutil.move("../pets.csv", "moved.csv")
    process = wsl("labels run --review 2")
    assert "has moved" in process.stderr
    assert parse_csv(process.stdout).columns[-1] == "verified"
    assert "a" in parse_csv(wsl("labels run --review 2 --data moved.csv").stdout)
    frame[::-1].to_csv("../pets.csv", index=False)
    process = wsl("labels run --review 2")
    assert "have changed" in process.stderr
    assert parse_csv(process.stdout).columns[-1] == "verified"
    assert "integer from 1" in wsl("labels run --review 0").stderr


def test_a_review_alternates_between_frequent_confusions():
    problem = make_plan(data=make_blobs(row_count=20, q=0.9)).problem
    problem.candidate_mask[:] = True
    posterior = np.array([[0.55, 0.45, 0]] * 10 + [[0, 0.3, 0.7]] * 9 + [[0.5, 0, 0.5]])
    inferred = infer_labels(problem, [(np.arange(20), posterior)], None)
    rows = select_review_rows(inferred, inferred.details, 3, 20).tolist()
    assert rows[:3] == [0, 1, 10]
    assert sorted(rows) == list(range(20))
    inferred.details.verified[:] = True
    assert not len(select_review_rows(inferred, inferred.details, 3, 20))


def test_a_review_of_arrays_has_their_features():
    split = make_blobs().train
    np.savez("blobs.npz", x=split.inputs, candidates=split.candidates)
    result = wsl_core.run(data="blobs.npz", **FAST_SETTINGS)
    for row in wsl_core.labels(result, review=2).to_pylist():
        assert row["x5"] == pytest.approx(split.inputs[int(row["id"]), 5])


def test_a_review_of_images_has_paths_and_can_be_saved_in_their_directory(wsl):
    names = [f"{name}/{index}.png" for name in ("ant", "bee", "unlabeled") for index in range(3)]
    save_images("photos", *names)
    wsl_core.run(data="photos", backbone="mlp", out="run", **FAST_SETTINGS)
    review = parse_csv(wsl("labels run --review 2").stdout)
    assert review.image.tolist() == [str(Path("photos", name).resolve()) for name in review.id]
    review.assign(verified="bee").to_csv("photos/review.csv", index=False)
    expected = {names.index(name): 1 for name in review.id}
    assert load_verified_labels("photos", "photos/review.csv") == expected


def test_predict_gives_probabilities_except_for_an_unusable_row(frame, wsl):
    wsl_core.run(data="pets.csv", out="run", **FAST_SETTINGS)
    frame.loc[0, ["a", "b", "c", "confidence"]] = None
    frame.to_csv("new.csv", index=False)
    table = parse_csv(wsl("predict run new.csv --probabilities").stdout)
    assert list(table.columns[3:]) == ["p_=cat", "p_dog", "p_fox"]
    assert table.iloc[0, 1:].isna().all()
    expected = wsl_core.load_model("run").probabilities(frame[1:])
    np.testing.assert_allclose(table.iloc[1:, 3:], expected, atol=1e-5)


def test_only_the_top_probabilities_are_stored_above_the_size_limit(monkeypatch, tmp_path):
    monkeypatch.setattr(inferred_labels, "MAX_DENSE_CELLS", 1)
    problem = make_plan(data=make_blobs(row_count=120, class_count=120)).problem
    posterior = np.random.default_rng(0).dirichlet(np.full(120, 0.2), 120)
    inferred = infer_labels(problem, [(np.arange(120), posterior)], None)
    Path(inferred.FILE_NAME).write_bytes(inferred.to_bytes())
    details = inferred_labels.InferredLabels.load(tmp_path, 120).details
    assert details.probabilities.shape == (120, 32)
    decoded, is_top = (
        details.decode_posterior(slice(None), 120),
        posterior.argsort().argsort() >= 88,
    )
    np.testing.assert_allclose(decoded[is_top], posterior[is_top], atol=1e-5)
    np.testing.assert_allclose(
        decoded.sum(1, where=~is_top), posterior.sum(1, where=~is_top), atol=3e-4
    )


def test_a_released_run_has_empty_new_columns_and_no_probabilities(wsl):
    run = Path(__file__).parent / "released" / "0.2.0" / "table"
    table = parse_csv(wsl("labels", run).stdout)
    assert table.label.notna().all()
    assert table[["suggested", "suspect_score"]].isna().all(axis=None)
    for arguments in ({"probabilities": True}, {"review": 2}):
        with pytest.raises(InputError, match="Train again"):
            wsl_core.labels(run, **arguments)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *(("verified", values) for values in (np.full(65, 3), np.zeros(65), np.zeros(2, int))),
        *(("weights", np.full(65, value)) for value in (-1, 0, np.nan, np.inf)),
        ("weights", [1] * 65),
    ],
)
def test_invalid_verified_labels_and_weights_are_rejected(name, values):
    dataset = make_blobs()
    with pytest.raises(InputError, match=f"{name} must be 65"):
        replace(dataset, train=replace(dataset.train, **{name: values}))
