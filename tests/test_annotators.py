"""Candidate sets that are the union of annotators' labels: in a table, and in CIFAR-10N."""

import pickle
import zipfile
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

import wsl_core
from utils import make_plan, save_images
from wsl_core import InputError
from wsl_core.data import loading
from wsl_core.storage.run_identity import get_hashed_settings

TABLE = """wing,label1,Label2,label3,label
1,robin,Robin,,robin
2,wren, robin,NA,wren
3,, ,,NA
4,wren|NA,,wren,
"""


def load_table(annotators, content=TABLE, **options):
    Path("birds.csv").write_text(content)
    overrides = {
        f"table.{key}": value for key, value in {"annotators": annotators, **options}.items()
    }
    return loading.load_dataset({"data": "birds.csv"} | overrides)[1]


@pytest.mark.parametrize("annotators", ["label1|label2|label3", "label*"])
def test_candidate_set_is_union_of_annotator_labels(annotators):
    data = load_table(annotators)
    assert data.classes == ("NA", "robin", "wren")
    assert data.train.candidates.tolist() == [[0, 1, 0], [1, 1, 1], [1, 1, 1], [1, 0, 1]]
    assert data.train.labels.tolist() == [1, 2, 0, -1]
    assert [column.name for column in data.columns] == ["wing"]
    assert "label1, Label2, label3, with 5 abstentions" in " ".join(data.notes)


def test_annotator_names_locate_header_and_override_label_role():
    data = load_table("label|bob", "Survey\nx;label;bob;candidates\n1;1;2;9\n2;3;1.0;9\n")
    assert (data.classes, data.train.labels, len(data.train)) == (("1", "2", "3"), None, 2)
    assert "candidates is not used" in " ".join(data.notes)


@pytest.mark.parametrize(
    ("annotators", "options", "message"),
    [
        ("label1|cy", {}, "no column 'cy'. It has: wing"),
        ("rater*", {}, "no column 'rater"),
        ("label1", {"candidates": "label3"}, "not both"),
        ("label1|label3", {"label": "label3"}, "as table.label and in table.annotators"),
        ("label*", {"classes": "robin|NA"}, "data row 2, column label1"),
    ],
)
def test_invalid_annotators_option_is_rejected(annotators, options, message):
    with pytest.raises(InputError, match=message):
        load_table(annotators, **options)


def test_annotators_option_requires_a_table():
    np.savez("arrays.npz", X=np.eye(4), y=[0, 1, 0, 1])
    save_images("photos", "ant/1.png", "bee/2.png")
    for name in ("arrays.npz", "photos"):
        with pytest.raises(InputError, match=r"table\.annotators names"):
            loading.load_dataset({"data": name, "table.annotators": "a|b"})


def test_annotator_columns_are_not_features():
    rows = "".join(f"{n},{'xy'[n > 9] * 3},{'xyz'[n % 3] * 3}\n" for n in range(20))
    Path("a.csv").write_text("size,ann,bob\n" + rows)
    settings = {"data": "a.csv", "algo": "cc", "epochs": 2, "table": {"annotators": "ann|bob"}}
    plan = make_plan(candidates="annotators", **settings)
    assert plan.problem.fingerprints == make_plan(**settings).problem.fingerprints
    run_directory = wsl_core.run(**settings).folder
    Path("new.csv").write_text("size\n" + "".join(f"{n}\n" for n in range(20)))
    assert wsl_core.predict(run_directory, "a.csv") == wsl_core.predict(run_directory, "new.csv")


def test_unset_annotators_option_is_not_hashed():
    Path("a.csv").write_text("x,candidates\n" + "".join(f"{n},{n % 2}\n" for n in range(9)))
    assert "table.annotators" not in get_hashed_settings(make_plan(data="a.csv").metadata)
    with pytest.raises(InputError, match="No annotators' columns"):
        make_plan(data="a.csv", candidates="annotators")


TRUE_LABELS, *VOTES = np.random.default_rng(0).integers(10, size=(4, 30))
LABEL_ARRAYS = {"clean_label": TRUE_LABELS} | {
    f"random_label{n}": v for n, v in enumerate(VOTES, 1)
}
PIXELS = np.broadcast_to(np.arange(30, dtype=np.uint8)[:, None, None, None], (30, 32, 32, 3))
BATCHES = np.arange(30).reshape(5, 6)


def write_hub_copy(order):
    """Write CIFAR-10 in the Hub's layout. Each image's pixels equal its original row index."""
    features = {"img": datasets.Image(), "label": datasets.ClassLabel(names=list("abcdefghij"))}
    Path("store/cifar10/data").mkdir(parents=True)
    for split, rows in (("train", order), ("test", BATCHES[0])):
        columns = {
            "img": [Image.fromarray(PIXELS[row]) for row in rows],
            "label": TRUE_LABELS[rows],
        }
        dataset = datasets.Dataset.from_dict(columns, datasets.Features(features))
        dataset.to_parquet(f"store/cifar10/data/{split}-00000-of-00001.parquet")


def write_torchvision_copy(monkeypatch):
    (directory := Path("store/cifar-10-batches-py")).mkdir(parents=True)
    files = {f"data_batch_{n}": rows for n, rows in enumerate(BATCHES, 1)}
    for name, rows in (files | {"test_batch": BATCHES[0]}).items():
        content = {"data": PIXELS[rows].reshape(6, -1), "labels": TRUE_LABELS[rows].tolist()}
        (directory / name).write_bytes(pickle.dumps(content))
    (directory / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *arguments: True)


def load_cifar10n(data_dir="store"):
    return loading.load_dataset({"data": "cifar10n"}, data_dir)[1]


@pytest.mark.parametrize("batches", [[0, 1, 2, 3, 4], [3, 2, 1, 4, 0], None])
def test_cifar10n_labels_align_with_images_in_every_copy(batches, monkeypatch):
    if batches:
        write_hub_copy(BATCHES[batches].ravel())
        np.savez("store/cifar10n.npz", **LABEL_ARRAYS)
    else:
        write_torchvision_copy(monkeypatch)
        torch.save(LABEL_ARRAYS, "store/CIFAR-10_human.pt")
    data = load_cifar10n()
    assert np.array_equal(data.train.inputs, PIXELS)
    assert np.array_equal(data.train.labels, TRUE_LABELS)
    for mask, votes in zip(data.train.candidates, np.transpose(VOTES), strict=True):
        assert set(np.flatnonzero(mask)) == set(votes)
    assert (data.name, data.train.ids, data.test.ids) == ("cifar10n", None, None)


@pytest.mark.parametrize("order", [np.arange(30)[::-1], np.arange(25), BATCHES[[0, 0, 2, 3, 4]]])
def test_cifar10n_unverifiable_image_order_is_rejected(order):
    write_hub_copy(order.ravel())
    np.savez("store/cifar10n.npz", **LABEL_ARRAYS)
    with pytest.raises(InputError, match="Cannot verify which image"):
        load_cifar10n()


def test_cifar10n_label_file_errors_include_download_url():
    def assert_rejected(message):
        with pytest.raises(InputError, match=rf"{message}.*CIFAR-10_human\.pt from https://github"):
            load_cifar10n(".")

    assert_rejected("needs its human labels")
    Path("CIFAR-10_human.pt").write_text("<html>")
    assert_rejected("Cannot read")
    torch.save({"clean_label": TRUE_LABELS}, "CIFAR-10_human.pt")
    assert_rejected("has no random_label1")
    np.savez("cifar10n.npz", **LABEL_ARRAYS | {"random_label2": TRUE_LABELS + 1})
    assert_rejected("random_label2 is not a class")


def test_cifar10n_label_file_never_executes_pickles():
    class PicklePayload:
        def __reduce__(self):
            return open, ("touched", "w")

    with zipfile.ZipFile("CIFAR-10_human.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"clean_label": PicklePayload()}))
    with pytest.raises(InputError, match="only arrays are read"):
        load_cifar10n(".")
    np.savez("cifar10n.npz", clean_label=np.array([PicklePayload()]))
    with pytest.raises(InputError, match="Cannot read"):
        load_cifar10n(".")
    assert not Path("touched").exists()
