"""The loaders, on tiny datasets in the Hub's and torchvision's layouts."""

import io
import os
import pickle
import struct
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pytest
import scipy.io
import torchvision
from PIL import Image

from utils import make_blobs, make_plan
from wsl_core import Dataset, InputError, Split
from wsl_core.data import loading
from wsl_datasets import generators
from wsl_datasets.catalog import IMAGE_DATASETS
from wsl_datasets.readers import hub_rows

LABELS = [0, 1, 2, 3, 0, 1]
LAYOUTS = {
    "cifar10": {"image": "img"},
    "cifar100": {"image": "img", "label": "fine_label", "coarse": True},
    "svhn": {"splits": ("train", "test", "extra")},
    "mnist": {"channels": 1},
    "fashion_mnist": {"channels": 1},
    "kmnist": {"channels": 1},
    "tiny_imagenet": {"splits": ("train", "valid")},
}


def make_pixels(channels=3, seed=0):
    return np.random.default_rng(seed).integers(256, size=(6, 8, 8, channels), dtype=np.uint8)


def encode_png(array):
    buffer = io.BytesIO()
    Image.fromarray(array.squeeze()).save(buffer, "PNG")
    return buffer.getvalue()


def write_hub_dataset(
    directory,
    config=None,
    splits=("train", "test"),
    image="image",
    label="label",
    channels=3,
    coarse=False,
    files=None,
    names=("ant", "bee", "cow", "doe"),
):
    files = files or [encode_png(array) for array in make_pixels(channels)]
    columns = {image: [{"bytes": file, "path": None} for file in files], label: LABELS}
    features = {image: datasets.Image(), label: datasets.ClassLabel(names=list(names))}
    if coarse:
        columns["coarse_label"] = [k // 2 for k in LABELS]
        features["coarse_label"] = datasets.ClassLabel(names=["insect", "mammal"])
    rows = datasets.Dataset.from_dict(columns, datasets.Features(features))
    for split in splits:
        path = Path(directory, config or "data", f"{split}-00000-of-00001.parquet")
        path.parent.mkdir(parents=True, exist_ok=True)
        rows.to_parquet(path)
        if split == "extra":
            path.write_bytes(b"must never be read")
    if config:
        data_files = "".join(f"  - split: {s}\n    path: {config}/{s}-*\n" for s in splits)
        card = f"---\nconfigs:\n- config_name: {config}\n  data_files:\n{data_files}---\n"
        Path(directory, "README.md").write_text(card)


def load_dataset(name, data_dir=None):
    return loading.load_dataset({"data": name}, data_dir)[1]


@pytest.mark.parametrize("name", IMAGE_DATASETS)
def test_every_image_dataset_loads_from_data_dir(name):
    write_hub_dataset(f"store/{name}", IMAGE_DATASETS[name].config, **LAYOUTS[name])
    data = load_dataset(name, "store")
    for split in (data.train, data.test):
        assert np.array_equal(split.inputs, make_pixels(LAYOUTS[name].get("channels", 3)))
        assert split.labels.tolist() == LABELS
    assert (data.name, data.classes) == (name, ("ant", "bee", "cow", "doe"))
    assert data.mirror == (name not in ("svhn", "mnist", "kmnist"))
    assert data.groups == ((0, 0, 1, 1) if name == "cifar100" else None)


def test_directory_is_cached_until_a_file_changes(monkeypatch):
    write_hub_dataset("mine", coarse=True)
    first = load_dataset("mine")
    with monkeypatch.context() as patch:
        patch.delattr(hub_rows, "iterate_batches")
        second = load_dataset("mine")
    assert (second.fingerprint, second.groups) == (first.fingerprint, first.groups)

    file = Path("mine/data/train-00000-of-00001.parquet")
    stat = file.stat()
    write_hub_dataset(
        "mine", files=[encode_png(array) for array in make_pixels(seed=1)], coarse=True
    )
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert np.array_equal(load_dataset("mine").train.inputs, make_pixels(seed=1))


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[:300],
        lambda content: content.replace(b"bee", b"bed").replace(
            make_pixels().tobytes()[:9], bytes(9)
        ),
    ],
)
def test_corrupt_cache_is_rebuilt(corrupt):
    write_hub_dataset("mine")
    first = load_dataset("mine").fingerprint
    for path in Path(".cache").glob("*-*"):
        content = corrupt(path.read_bytes())
        path.unlink()
        path.write_bytes(content)
    assert load_dataset("mine").fingerprint == first


def test_digit_classes_disable_mirroring():
    write_hub_dataset("animals")
    write_hub_dataset("numbers", names="0123")
    assert (load_dataset("animals").mirror, load_dataset("numbers").mirror) == (True, False)


def test_grayscale_transparent_and_16_bit_images_convert_to_rgb():
    files = [encode_png(array) for array in make_pixels()]
    files[0] = encode_png(np.full((8, 8), 90, np.uint8))
    files[1] = encode_png(np.zeros((8, 8, 4), np.uint8))
    files[2] = encode_png(np.resize(np.uint16([0x8080, 0, 0xFFFF]), (8, 8)))
    write_hub_dataset("mine", files=files)
    assert load_dataset("mine").train.inputs[:3, 0, 0].tolist() == [[90] * 3, [255] * 3, [128] * 3]


def test_corrupt_image_is_rejected_by_row():
    files = [encode_png(array) for array in make_pixels()]
    files[4] = b"not an image"
    write_hub_dataset("mine", files=files)
    with pytest.raises(InputError, match=r"corrupt.*: data row 5, data row 11"):
        load_dataset("mine")


def test_non_dataset_directory_is_rejected():
    Path("empty").mkdir()
    write_hub_dataset("unlabeled", label="species")
    write_hub_dataset("truncated")
    Path("truncated/data/test-00000-of-00001.parquet").write_bytes(b"PAR1")
    for name, message in [
        ("empty", "no image and no table"),
        ("unlabeled", "It has: image, species"),
        ("truncated", "Cannot read"),
    ]:
        with pytest.raises(InputError, match=message):
            load_dataset(name)


def test_torchvision_mnist_directory():
    raw = Path("store/MNIST/raw")
    raw.mkdir(parents=True)
    for split in ("train", "t10k"):
        images = struct.pack(">4I", 0x803, 6, 8, 8) + make_pixels(1).tobytes()
        (raw / f"{split}-images-idx3-ubyte").write_bytes(images)
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I6B", 0x801, 6, *LABELS))
    data = load_dataset("mnist", "store")
    assert np.array_equal(data.train.inputs, make_pixels(1))
    assert data.test.labels.tolist() == LABELS


def test_torchvision_svhn_files(monkeypatch):
    for split in ("train", "test"):
        content = {"X": make_pixels().transpose(1, 2, 3, 0), "y": [[k or 10] for k in LABELS]}
        scipy.io.savemat(f"{split}_32x32.mat", content)
    monkeypatch.setattr(torchvision.datasets.SVHN, "_check_integrity", lambda self: True)
    data = load_dataset("svhn", ".")
    assert np.array_equal(data.train.inputs, make_pixels())
    assert data.train.labels.tolist() == LABELS


def test_torchvision_cifar_is_unpickled_only_with_official_checksum(monkeypatch):
    directory = Path("cifar-100-python")
    directory.mkdir()
    images = np.tile(make_pixels(), (1, 4, 4, 1))
    content = {
        "data": images.transpose(0, 3, 1, 2).reshape(6, -1),
        "fine_labels": LABELS,
        "coarse_labels": [k // 2 for k in LABELS],
        "fine_label_names": list("abcd"),
    }
    for name in ("train", "test", "meta"):
        (directory / name).write_bytes(pickle.dumps(content))
    with pytest.raises(InputError, match="incomplete or corrupt"):
        load_dataset("cifar100", ".")
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *arguments: True)
    data = load_dataset("cifar100", ".")
    assert np.array_equal(data.train.inputs, images)
    assert data.groups == (0, 0, 1, 1)


def test_digits_test_split_is_a_stratified_fifth():
    data = load_dataset("digits")
    train, test = np.bincount(data.train.labels), np.bincount(data.test.labels)
    assert (train + test).sum() == 1797
    assert (test == (train + test) // 5).all()


@pytest.mark.parametrize("seed", range(5))
def test_generators_keep_true_label_and_add_wrong_labels_with_probability_q(seed):
    rng = np.random.default_rng(seed)
    q, labels = rng.random(), rng.integers(12, size=4000)
    groups = np.arange(12) // 4
    split = Split(np.zeros((4000, 1)), labels)
    data = Dataset("data", tuple("abcdefghijkl"), split, groups=tuple(groups))
    true_mask, same_superclass_mask = np.eye(12, dtype=bool)[labels], groups[labels, None] == groups
    flipped, grouped = (
        g(data, q, rng, None)
        for g in (generators.generate_flip_sets, generators.generate_hierarchical_sets)
    )
    assert (flipped & grouped)[true_mask].all()
    assert flipped[~true_mask].mean() == pytest.approx(q, abs=0.02)
    assert grouped[same_superclass_mask & ~true_mask].mean() == pytest.approx(q, abs=0.02)
    assert not grouped[~same_superclass_mask].any()


def test_only_seed_determines_candidate_sets_and_held_out_rows():
    def get_fingerprints(**settings):
        return make_plan(data="digits", q=0.5, validation=0.1, **settings).problem.fingerprints

    assert (
        get_fingerprints(algo="cc")
        == get_fingerprints(algo="crosel", recipe="paper")
        != get_fingerprints(seed=1)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": np.full((65, 6), 1e30)}, "row 0 has a number beyond"),
        ({"inputs": np.zeros((65, 3, 8, 8), np.float32)}, "uint8 images"),
        ({"labels": np.full(65, 3)}, "integers from 0 to 2"),
        ({"candidates": np.zeros((65, 3), bool)}, "row 0 has no candidate"),
        ({"candidates": np.ones((65, 4), bool)}, "65 × 3 matrix"),
    ],
)
def test_invalid_split_arrays_are_rejected(change, message):
    data = make_blobs()
    with pytest.raises(InputError, match=message):
        Dataset("mine", data.classes, replace(data.train, **change))
