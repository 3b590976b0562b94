"""Data frames, results and numeric classes as arguments of the Python API."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from PIL import Image

import wsl_core
from utils import has_same_weights, save_images
from wsl_core import Dataset, InputError, PartialLabelClassifier, Split

FRAME = pd.DataFrame({"small": [0.0, 1.0] * 8, "large": np.arange(16) % 3 * 100.0})


def test_data_frame_columns_match_by_name_and_a_result_is_accepted_as_a_path():
    FRAME.assign(candidates=["a", "b"] * 8).to_csv("rows.csv", index=False)
    result = wsl_core.run(data="rows.csv", algo="cc", epochs=3)
    model = wsl_core.load_model(result)
    expected = model.probabilities(FRAME.to_numpy())
    np.testing.assert_array_equal(model.probabilities(FRAME[["large", "small"]]), expected)
    with pytest.raises(InputError, match="lacks columns that the model needs: large"):
        model.probabilities(FRAME.rename(columns={"large": "other"}))
    assert len(wsl_core.labels(result)) == 16


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_frame_gives_the_same_model_and_probabilities_as_its_file(convert):
    frame = FRAME.assign(color=pd.Categorical(["red", "blue"] * 8), candidates=["a", "b"] * 8)
    frame.to_csv("rows.csv", index=False)
    settings = {"algo": "cc", "epochs": 1}
    wsl_core.run(data="rows.csv", out="file", **settings)
    wsl_core.run(data=convert(frame), out="frame", **settings)
    assert has_same_weights("file", "frame")
    assert wsl_core.predict("frame", convert(frame)) == wsl_core.predict("file", "rows.csv")
    model = wsl_core.load_model("frame")
    np.testing.assert_array_equal(
        model.probabilities(convert(frame)), model.probabilities("rows.csv")
    )


def test_probabilities_of_pil_images_and_paths_equal_those_of_predict():
    save_images("photos", "ant/0.png", "ant/1.png", "bee/0.png", "bee/1.png")
    result = wsl_core.run(data="photos", algo="cc", q=0, backbone="mlp", epochs=1, validation=0)
    image = Image.open("photos/ant/0.png").resize((50, 31))
    image.save("new.png")
    (expected,) = wsl_core.predict(result, "new.png")["confidence"].to_pylist()
    model = wsl_core.load_model(result)
    for inputs in (image, [image], ["new.png"], "new.png"):
        assert model.probabilities(inputs).max() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("candidates", "message"), [([-1, 0, 1, 1] * 4, "Give None"), (["a", "b"] * 7, "has 14")]
)
def test_the_estimator_rejects_ambiguous_or_misaligned_labels(candidates, message):
    with pytest.raises(InputError, match=message):
        PartialLabelClassifier().fit(FRAME, candidates)


def test_classes_may_be_numbers(wsl):
    split = Split(FRAME.to_numpy(), np.arange(16) % 2)
    result = wsl_core.run(data=Dataset("m", (3, 7), split, split), algo="cc", q=0, epochs=1)
    assert wsl_core.labels(result)["label"].to_pylist() == [3, 7] * 8
    assert wsl("report --format html", result.folder).exit_code == 0
