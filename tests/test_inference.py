"""Labels, predictions and models from finished runs, and the scikit-learn estimator."""

import csv
import io
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import wsl_core
from utils import (
    StopAfter,
    encode_training_split,
    has_same_weights,
    make_blobs,
    make_image_blobs,
    make_plan,
    run_training,
    save_images,
)
from wsl_core import InputError, PartialLabelClassifier, covering_rate_scorer
from wsl_core.backbones.options import PretrainedOptions
from wsl_core.backbones.pretrained import PretrainedBackbone
from wsl_core.data import input_store
from wsl_core.experiment.pipeline import Pipeline

CLASS_NAMES = np.array(["=1+1", "NA", "wren"])


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.fixture
def frame():
    split = make_blobs(row_count=90).train
    frame = pd.DataFrame(split.inputs, columns=list("abcdef"))
    frame.insert(0, "id", [f"{index:03}" for index in range(90)])
    frame["site"] = np.where(np.arange(90) % 2, "north", "south")
    frame["remark"] = [f"note {index}" for index in range(90)]
    frame["candidates"] = ["|".join(CLASS_NAMES[row]) for row in split.candidates]
    frame.loc[5, "a"] = None
    frame.to_csv("birds.csv", index=False)
    return frame


def test_labels_are_inferred_for_a_table_without_true_labels(frame, wsl):
    frame.loc[3, "candidates"] = "NA|wren"  # The true label is the first class.
    frame["split"] = ["train"] * 3 + ["val"] * 9 + ["train"] * 73 + ["test"] * 5
    frame.to_csv("birds.csv", index=False)
    process = wsl("run --data birds.csv --epochs 60 --out run")
    assert "76 train, 9 validation, 5 test" in process.stderr
    assert "Filled" not in process.stderr  # The one empty cell is in a validation row.
    assert process.stdout.split("\n")[0].startswith("Labels selected")
    assert "Covering rate" in process.stdout

    rows = parse_csv(wsl("labels run").stdout)
    assert list(rows[0])[:6] == ["id", "label", "confidence", "selected", "candidates", "suspect"]
    assert [row["id"] for row in rows] == list(frame["id"][:85])
    assert rows[0]["label"] == "'=1+1"
    assert [row["id"] for row in rows if row["suspect"] == "true"] == ["003"]
    assert {row["selected"] for row in rows[3:12]} == {"false"}

    wsl("labels run --out labels.jsonl")
    records = [json.loads(line) for line in Path("labels.jsonl").read_text().splitlines()]
    assert all(row["label"] in (row["candidates"] or list(CLASS_NAMES)) for row in records)
    assert [
        index for index, row in enumerate(records) if row["label"] != CLASS_NAMES[index % 3]
    ] == [3]


def test_metrics_use_the_rows_that_have_true_labels(frame):
    frame["label"] = np.where(np.arange(90) < 70, CLASS_NAMES[np.arange(90) % 3], "")
    frame.to_csv("birds.csv", index=False)
    result = run_training("birds.csv", epochs=10)
    assert result.test_accuracy == result.label_accuracy == result.covering_rate == 1


def test_a_moved_run_predicts_by_column_name(frame, wsl):
    run_training("birds.csv", epochs=10, out="run")
    shutil.move("run", "elsewhere")
    Path("birds.csv").unlink()
    new_frame = (
        frame.drop(columns=["candidates", "remark"])
        .assign(extra=1)
        .iloc[:, ::-1]
        .rename(columns=str.upper)
    )
    new_frame.loc[0, "SITE"] = "never seen"
    new_frame.to_csv("new.csv", index=False, sep=";", decimal=",")
    predicted = wsl_core.predict("elsewhere", "new.csv").to_pydict()
    assert predicted["id"] == list(frame["id"])
    assert predicted["label"] == list(CLASS_NAMES[np.arange(90) % 3])

    new_frame.drop(columns="C").to_csv("new.csv", index=False)
    process = wsl("predict elsewhere new.csv")
    assert process.exit_code == 2
    assert "lacks columns that the model needs: c." in process.stderr


def test_out_overwrites_a_file_only_with_force(frame, wsl):
    run_training("birds.csv", out="run")
    before = Path("birds.csv").read_bytes()
    for command in ("labels run", "predict run birds.csv", "report run"):
        assert "--force" in wsl(command, "--out", "birds.csv").stderr
    assert Path("birds.csv").read_bytes() == before
    assert wsl("labels run --force --out birds.csv").exit_code == 0


def test_labels_rejects_an_unfinished_or_missing_run(wsl):
    with pytest.raises(KeyboardInterrupt):
        run_training(out="run", monitor=StopAfter(1))
    assert "has not finished" in wsl("labels run").stderr
    assert "not a run directory" in wsl("labels nowhere").stderr


@pytest.mark.parametrize("algo", ["crosel", "pico"])
def test_a_run_loads_as_a_torch_module(algo):
    data = make_image_blobs()
    result = run_training(data, algo=algo, convnet={"width": 8}, precision="float32", epochs=2)
    model = wsl_core.load_model(result.folder)
    logits = model(torch.tensor(data.train.inputs).permute(0, 3, 1, 2) / 255)
    np.testing.assert_allclose(
        logits.detach().softmax(1), model.probabilities(data.train.inputs), atol=1e-5
    )
    best = wsl_core.argmax_within(logits, torch.tensor(data.train.candidates))
    assert [data.classes[index] for index in best] == wsl_core.labels(result)["label"].to_pylist()
    assert model.classes == data.classes


def test_streaming_gives_the_same_weights_as_resident_data(monkeypatch):
    settings = {"data": make_image_blobs(), "convnet": {"width": 8}, "validation": 0.2}
    monkeypatch.setattr("wsl_core.learners.neural.batches.CHUNK_VALUES", {"cpu": 1})
    run_training(out="resident", **settings)
    monkeypatch.setattr(input_store, "MAX_RESIDENT_BYTES", 0)
    assert Pipeline(make_plan(**settings)).engine.inputs.resident is None
    run_training(out="streamed", **settings)
    assert has_same_weights("resident", "streamed")


@pytest.fixture
def mock_hub(monkeypatch):
    """Mock pretrained weights with a seeded initialization, and return the requested names."""
    original_create_model, downloads = timm.create_model, []

    def create_model(name, pretrained=False, **options):
        if pretrained:
            downloads.append(name)
            torch.manual_seed(7)
        return original_create_model(name, **options)

    monkeypatch.setattr(timm, "create_model", create_model)
    save_images(
        "photos",
        *(f"{class_name}/{index}.png" for class_name in ("ant", "bee") for index in range(12)),
    )
    return downloads


def test_user_images_get_a_frozen_pretrained_backbone_by_default(mock_hub):
    def resolve_backbone_settings(**settings):
        training = make_plan(data="photos", algo="cc", q=0.3, **settings).config.neural.training
        return training.backbone, training.pretrained, training.freeze

    assert resolve_backbone_settings() == ("vit_small_patch14_dinov2.lvd142m", True, True)
    assert resolve_backbone_settings(backbone="resnet50") == ("resnet50", True, True)
    assert resolve_backbone_settings(pretrained=True) == ("resnet18.a1_in1k", True, False)
    assert (
        resolve_backbone_settings(backbone="convnet")
        == resolve_backbone_settings(pretrained=False)
        == ("convnet", False, False)
    )
    with pytest.raises(InputError, match="convnet has no pretrained weights"):
        resolve_backbone_settings(backbone="convnet", freeze=True)


@pytest.mark.parametrize("mode", ["freeze", "pretrained"])
def test_a_pretrained_run_predicts_without_the_cache_or_the_hub(mock_hub, mode):
    settings = {mode: True, "backbone": "test_vit", "timm": {"size": 32}, "epochs": 12}
    run_training("photos", q=0.3, out="run", **settings)
    shutil.rmtree(".cache")
    mock_hub.clear()
    save_images("new", "ant.jpg", "deeper/bee.png")
    predicted = wsl_core.predict("run", "new").to_pydict()
    assert (predicted["id"], predicted["label"]) == (["ant.jpg", "deeper/bee.png"], ["ant", "bee"])
    assert wsl_core.predict("run", "new/ant.jpg")["label"].to_pylist() == ["ant"]
    assert not mock_hub


def test_frozen_features_are_cached_across_algorithms(mock_hub, monkeypatch):
    settings = {"backbone": "test_vit", "timm": {"size": 32}}
    run_training("photos", q=0.3, **settings)
    monkeypatch.delattr("wsl_core.encoders.pretrained.forward_with_autocast")
    assert run_training("photos", q=0.5, algo="pico", seed=1, **settings).status == "done"


def test_feature_cache_is_invalidated_when_the_weights_change(mock_hub, monkeypatch):
    settings = {"data": "photos", "q": 0.3, "backbone": "test_vit", "timm": {"size": 32}}
    before = encode_training_split(make_plan(**settings))
    monkeypatch.setattr(torch, "manual_seed", lambda seed: torch.default_generator.manual_seed(8))
    assert not np.array_equal(encode_training_split(make_plan(**settings)), before)


def test_unsupported_input_size_for_a_frozen_backbone_is_rejected(mock_hub, wsl):
    process = wsl("run --data photos --q 0.3 --backbone densenet121 --set timm.size=16")
    assert (process.exit_code, "fails at timm.size=16" in process.stderr) == (2, True)


def test_pretrained_backbone_keeps_its_released_state_keys():
    backbone = PretrainedBackbone("test_vit", torch.zeros(2, 3, 8, 8), PretrainedOptions(32), False)
    state = backbone.state_dict()
    assert {key for key in state if not key.startswith("model.")} == {"mean", "deviation"}
    backbone.load_state_dict(state | {"deviation": torch.full((3, 1, 1), 7.0)})
    assert (backbone.std == 7).all()


def test_pretrained_backbone_accepts_a_list_of_feature_maps():
    pixels, options = torch.zeros(2, 3, 8, 8), PretrainedOptions(240)
    assert PretrainedBackbone("crossvit_tiny_240", pixels, options, False).eval()(pixels).shape == (
        2,
        288,
    )


@pytest.mark.parametrize("image_size", [32, 300])
def test_pretrained_preprocessing_matches_timm(mock_hub, image_size):
    image = Image.open("photos/ant/0.png").resize((image_size, image_size), Image.BICUBIC)
    pixels = torch.tensor(np.asarray(image)).permute(2, 0, 1)[None] / 255
    backbone = PretrainedBackbone("resnet18.a1_in1k", pixels, PretrainedOptions(), download=False)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(backbone.model))
    assert (backbone.preprocess_images(pixels)[0] - transform(image)).abs().mean() < 0.02


def test_the_estimator_accepts_a_mask_or_class_names():
    split = make_blobs(row_count=60).train
    name_lists = [list(CLASS_NAMES[row]) for row in split.candidates]
    target_formats = (split.candidates, name_lists, ["|".join(row) for row in name_lists])
    target_formats += (
        pd.DataFrame(split.candidates, columns=CLASS_NAMES),
        pd.DataFrame({"sets": target_formats[2]}),
    )
    fitted = [
        PartialLabelClassifier(epochs=15).fit(split.inputs, targets) for targets in target_formats
    ]
    assert np.array_equal(fitted[0].labels_, split.labels)
    for model in fitted[1:]:
        assert np.array_equal(model.labels_, CLASS_NAMES[split.labels])
        assert np.array_equal(model.confidence_, fitted[0].confidence_)
    restored = pickle.loads(pickle.dumps(fitted[1]))
    assert np.array_equal(restored.predict(split.inputs), CLASS_NAMES[split.labels])
    np.testing.assert_allclose(restored.predict_proba(split.inputs).sum(1), 1, atol=1e-5)
    assert restored.score(split.inputs[:4], [["wren"], ["NA"], [], ["owl", "NA"]]) == 1 / 3
    assert not Path("runs").exists()


def test_the_estimator_works_in_a_pipeline_and_a_grid_search():
    split = make_blobs(row_count=60).train
    pipeline = make_pipeline(StandardScaler(), PartialLabelClassifier("proden", epochs=10))
    grid = {"partiallabelclassifier__lr": [1e-7, 1e-2]}
    search = GridSearchCV(pipeline, grid, scoring=covering_rate_scorer, cv=2, error_score="raise")
    search.fit(split.inputs, [list(CLASS_NAMES[row]) for row in split.candidates])
    assert search.best_params_ == {"partiallabelclassifier__lr": 1e-2}
    assert search.best_score_ == 1
