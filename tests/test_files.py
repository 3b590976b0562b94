"""Image directories, array files and Hugging Face datasets."""

from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import scipy.io
from PIL import Image
from scipy import sparse

from utils import make_plan, save_images
from wsl_core import InputError
from wsl_core.data import loading

X = np.arange(12.0).reshape(6, 2)
LABELS = np.array([0, 1, 2, 0, 1, 2])
ONE_HOT_LABELS = np.eye(3)[LABELS]
CANDIDATE_MASK = np.maximum(ONE_HOT_LABELS, np.eye(3)[[1, 1, 0, 0, 2, 2]])


def load_dataset(name, data_dir=None, **options):
    overrides = {"data": name} | {f"table.{key}": value for key, value in options.items()}
    return loading.load_dataset(overrides, data_dir)[1]


def test_class_directories_with_splits():
    save_images("photos", "train/ant/1.png", "train/bee/2.JPG", "val/bee/3.gif", "test/ant/4.png")
    Path("photos/train/ant/.DS_Store").touch()
    Path("photos/labels.csv").write_text("id,label,candidates,suspect\n1,a,a,false\n")
    data = load_dataset("photos")
    assert (data.classes, data.photos, data.train.candidates) == (("ant", "bee"), True, None)
    assert data.train.names == ["train/ant/1.png", "train/bee/2.JPG", "val/bee/3.gif"]
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([0, 1, 1], [0])
    assert data.train.validation.tolist() == [False, False, True]
    assert isinstance(data.train.inputs, np.memmap)


def test_class_can_be_named_train():
    save_images("photos", "bus/1.png", "car/2.png", "train/3.png")
    assert load_dataset("photos").classes == ("bus", "car", "train")


def test_parquet_table_infers_splits_below_common_directory():
    save_images("photos", "all/train/1.png", "all/train/2.png", "all/test/3.png")
    paths = ["all/train/1.png", "all/train/2.png", "all/test/3.png"]
    pd.DataFrame({"image": paths, "candidates": ["a|b", "b", "a"]}).to_parquet(
        "photos/sets.parquet"
    )
    data = load_dataset("photos")
    assert (data.classes, data.test.names) == (("a", "b"), paths[2:])


def test_split_tables_join_regardless_of_header_case():
    Path("birds").mkdir()
    Path("birds/train.csv").write_text("Mass,Candidates\n1,a|b\n2,c")
    Path("birds/val.csv").write_text("candidates,mass\nb,3")
    train = load_dataset("birds").train
    assert (train.inputs.tolist(), train.candidates.sum(1).tolist()) == ([[1], [2], [3]], [2, 1, 1])


def test_npz_labels_match_classes_by_name_and_keep_splits():
    split_names = ["train"] * 4 + ["val", "test"]
    np.savez("set.npz", X=X, y=list("abcabc"), classes=list("cba"), split=split_names)
    data = load_dataset("set.npz")
    assert [data.classes[k] for k in data.train.labels] == list("abcab")
    assert (data.train.validation.sum(), data.test.names) == (1, ["5"])


@pytest.mark.usefixtures("mock_hub_metadata")
def test_hub_csv_cells_stay_text(monkeypatch):
    Path("repository").mkdir()
    Path("repository/train.csv").write_text("id,x,candidates\n007,1.5,NA\n008,,NA|b\n")
    original = datasets.load_dataset
    monkeypatch.setattr(
        datasets, "load_dataset", lambda _, *a, **k: original("repository", *a, **k)
    )
    data = load_dataset("hf:owner/name")
    assert (data.classes, data.train.names) == (("b", "NA"), ["007", "008"])
    np.testing.assert_array_equal(data.train.inputs, [[1.5], [np.nan]])


def test_directory_names_can_be_candidate_sets_or_unlabeled():
    save_images("photos", "ant/1.png", "ant|bee/2.png", "cow/3.png", "unlabelled/4.png")
    candidate_mask = load_dataset("photos").train.candidates
    assert candidate_mask.astype(int).tolist() == [[1, 0, 0], [1, 1, 0], [0, 0, 1], [1, 1, 1]]


@pytest.mark.parametrize("name", ["photos", "photos/sets.csv"])
def test_flat_directories_take_classes_from_table(name):
    save_images("photos", "train/1.png", "train/2.png", "test/3.png")
    Path("photos/sets.csv").write_text(
        "image,candidates\ntest/3.png,a\ntrain/1.png,a|b\ntrain\\2.png,b"
    )
    data = load_dataset(name)
    assert (data.classes, len(data.train), data.test.names) == (("a", "b"), 2, ["test/3.png"])


def test_metadata_table_in_each_split():
    save_images("photos", "train/1.png", "train/2.png", "test/1.png")
    Path("photos/train/metadata.csv").write_text("file_name,candidates\n1.png,a|b\n2.png,b")
    Path("photos/test/metadata.jsonl").write_text('{"file_name": "1.png", "label": "a"}')
    data = load_dataset("photos")
    assert (data.train.names, data.test.labels.tolist()) == (["train/1.png", "train/2.png"], [0])


def test_rotated_palette_and_mixed_size_images_decode_upright():
    Path("photos/a").mkdir(parents=True)
    Path("photos/b").mkdir()
    upright = Image.new("RGB", (40, 60), "red")
    upright.paste("blue", (0, 30, 40, 60))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.ROTATE_90).save("photos/a/turned.jpg", exif=exif, quality=95)
    upright.resize((400, 600)).convert("P").save("photos/b/palette.png")
    images = load_dataset("photos", size=32).train.inputs
    assert images.shape == (2, 32, 21, 3)
    np.testing.assert_allclose(images[:, [2, 29], 10], [[[255, 0, 0], [0, 0, 255]]] * 2, atol=8)


def test_missing_and_corrupt_images_are_rejected_by_row_and_changed_image_is_decoded_again():
    save_images("photos", "1.png")
    Path("photos/sets.csv").write_text("image,candidates\n1.png,a\n2.png,b\n")
    with pytest.raises(InputError, match=r"missing: data row 2 \(photos/2.png\)"):
        load_dataset("photos")
    Path("photos/2.png").write_bytes(Path("photos/1.png").read_bytes()[:200])
    with pytest.raises(InputError, match=r"corrupt.*data row 2 \(photos/2.png\)"):
        load_dataset("photos")
    for color in (10, 200):
        Image.new("L", (20, 20), color).save("photos/2.png")
        assert load_dataset("photos").train.inputs[1].mean() == color
    assert len(list(Path(".cache").glob("*-*"))) == 1


@pytest.mark.parametrize(
    "content",
    [
        {
            "data": X,
            "target": sparse.csc_matrix(ONE_HOT_LABELS.T),
            "partial_target": sparse.csc_matrix(CANDIDATE_MASK.T),
        },
        {"X": X, "Y": ONE_HOT_LABELS, "Y_P": CANDIDATE_MASK},
        {"features": X.T, "label": LABELS + 1, "p_labels": 2 * CANDIDATE_MASK - 1},
    ],
)
def test_mat_alternative_keys_and_orientations(content):
    scipy.io.savemat("set.mat", content)
    data = load_dataset("set.mat")
    assert data.classes == ("1", "2", "3")
    assert all(map(np.array_equal, (X, LABELS, CANDIDATE_MASK), vars(data.train).values()))


def test_mat_stored_splits():
    stored = {
        "train_data": X[:4],
        "train_p_target": CANDIDATE_MASK[:4].T,
        "train_target": ONE_HOT_LABELS[:4].T,
    }
    scipy.io.savemat(
        "split.mat", stored | {"test_data": X[4:], "test_target": ONE_HOT_LABELS[4:].T}
    )
    assert load_dataset("split.mat").test.labels.tolist() == [1, 2]
    tr, te = (
        np.array([*map(np.array, f)], object)
        for f in ([[1, 2, 3, 4], [4, 5, 6]], [[5, 6], [1, 2, 3]])
    )
    scipy.io.savemat("folds.mat", {"features": X, "p_labels": CANDIDATE_MASK, "tr": tr, "te": te})
    assert np.array_equal(load_dataset("folds.mat", fold=2).test.inputs, X[:3])


def test_unknown_keys_are_listed_and_options_select_them():
    scipy.io.savemat("set.mat", {"A": X, "B": CANDIDATE_MASK})
    with pytest.raises(InputError, match=r"keys are: A \(6×2\), B \(6×3\)"):
        load_dataset("set.mat")
    assert np.array_equal(
        load_dataset("set.mat", features="A", candidates="B").train.candidates, CANDIDATE_MASK
    )


def test_npz_with_text_labels():
    np.savez(
        "set.npz", X=X, candidates=CANDIDATE_MASK, y=np.array(list("abcabc")), classes=list("abc")
    )
    data = load_dataset("set.npz")
    assert (data.classes, data.train.labels.tolist()) == (("a", "b", "c"), LABELS.tolist())


def test_real_world_dataset_loads_from_data_dir_and_splits_81_9_10(monkeypatch):
    with pytest.raises(InputError, match=r"Soccer Player.mat. Get it from http"):
        load_dataset("soccer", ".")
    rows = np.arange(100) % 6
    scipy.io.savemat(
        "soccer_player.mat",
        {"data": np.arange(200.0).reshape(100, 2), "partial_target": CANDIDATE_MASK[rows].T},
    )
    monkeypatch.setenv("WSL_DATA_DIR", ".")
    problem = make_plan(data="soccer", split="random").problem
    assert [
        len(indices)
        for indices in (problem.train_indices, problem.validation_indices, problem.test_indices)
    ] == [81, 9, 10]
    assert len({*problem.train_indices, *problem.validation_indices, *problem.test_indices}) == 100


@pytest.mark.usefixtures("mock_hub_metadata")
def test_hugging_face_table_loads_locally_and_from_hub(monkeypatch):
    names = datasets.ClassLabel(names=["z", "y", "x"])
    features = datasets.Features(size=datasets.Value("float32"), candidates=datasets.List(names))
    rows = datasets.Dataset.from_dict({"size": [1, 2], "candidates": [[0, 2], []]}, features)
    rows.save_to_disk("saved")
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *a, **k: {"train": rows.to_iterable_dataset()}
    )
    for name in ("saved", "hf:owner/name"):
        data = load_dataset(name)
        assert data.classes == ("z", "y", "x")
        assert data.train.candidates.astype(int).tolist() == [[1, 0, 1], [1, 1, 1]]
