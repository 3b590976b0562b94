"""Aspect ratios, bit depths, directory layouts, timm sources and the flip test."""

import os
import shutil
import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import timm
import torch
from PIL import Image, PngImagePlugin
from timm.models._hub import save_for_hf

from utils import make_blobs, make_plan, run_training, save_images
from wsl_core import Dataset, InputError, Split, load_model
from wsl_core.backbones.options import PretrainedOptions
from wsl_core.backbones.pretrained import build_without_weights
from wsl_core.data import loading
from wsl_core.experiment.pipeline import Pipeline
from wsl_core.storage.run_identity import get_hashed_settings
from wsl_datasets.options import TableOptions
from wsl_datasets.tables.images import LazyImages, decode_images
from wsl_datasets.tables.table import Table

RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def load_dataset(name="photos", defaults="current", **options):
    overrides = {f"table.{key}": value for key, value in options.items()}
    return loading.load_dataset({"data": name, "defaults": defaults} | overrides)[1]


def save_pixels(name, pixels, **parameters):
    (path := Path("photos", name)).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **parameters)
    return path


def make_strip(height, width):
    """Return a black image whose leftmost tenth is white."""
    return np.tile(np.arange(width) < width // 10, (height, 1)).astype(np.uint8) * 255


def test_shared_aspect_ratio_is_kept_and_cropping_is_reported():
    save_pixels("a/1.png", make_strip(40, 400))
    save_pixels("b/2.png", make_strip(80, 800))
    inputs = load_dataset(size=100).train.inputs
    assert inputs.shape == (2, 10, 100, 1)
    assert inputs[:, :, :8].min() == 255
    released = load_dataset(defaults="0.2")
    assert (released.train.inputs.shape, released.train.inputs.max()) == ((2, 80, 80, 1), 0)
    assert "discards over half of 2 images" in "".join(released.notes)


@pytest.mark.parametrize("resize", ["pad", "stretch"])
def test_mixed_aspect_ratios_keep_edges_in_training_and_prediction(resize):
    paths = [
        save_pixels("a/1.jpg", make_strip(200, 600)),
        save_pixels("a/2.png", make_strip(1, 900)),
        save_pixels("b/3.png", make_strip(20, 60).T),
    ]
    data = load_dataset(size=30, resize=resize)
    assert data.train.inputs.shape == (3, 30, 30, 1)
    assert data.train.inputs.max((1, 2, 3)).min() > 240
    with Image.open(paths[0]) as unloaded, Image.open(paths[1]) as loaded:
        loaded.load()
        decoded = decode_images([unloaded, loaded, paths[2]], (30, 30, 1), data.schema)
        assert (unloaded.size, loaded.size) == ((600, 200), (900, 1))
    assert np.array_equal(decoded, data.train.inputs)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (0, 255, np.uint16),
        (0, 4095, np.uint16),
        (29_000, 31_000, np.uint16),
        (0, 65_535, np.uint16),
        (-1000, 3000, np.int32),
        (0, 1e-3, np.float32),
    ],
)
def test_high_depth_images_are_scaled_by_the_training_range(low, high, dtype):
    for name, values in {"train/a": RAMP, "train/b": RAMP / 2, "test/b": RAMP / 2}.items():
        path = save_pixels(f"{name}/1.tif", (low + values * (high - low)).astype(dtype))
    save_pixels("test/b/2.tif", np.full((16, 16), 65_535, dtype))
    for data in (load_dataset(), load_dataset()):  # The second call reads the cache.
        np.testing.assert_allclose(data.train.inputs[..., 0], [255 * RAMP, 127.5 * RAMP], atol=1.5)
        assert np.array_equal(decode_images([path], (16, 16, 1), data.schema), data.test.inputs[:1])


def test_defective_pixel_does_not_set_the_range():
    pixels = np.tile(RAMP * 1000, (8, 8)).astype(np.uint16)
    pixels[0, 0] = 65_535
    save_pixels("a/1.png", pixels)
    save_pixels("b/2.png", pixels)
    assert load_dataset().train.inputs.mean() == pytest.approx(127.5, abs=1)


def test_12_bit_image_is_shifted_for_released_model_and_rejected_for_8_bit_model():
    save_images("photos", "ant/1.png", "bee/2.png")
    image = Image.fromarray(pixels := (RAMP * 4095).astype(np.uint16))
    assert np.array_equal(decode_images([image], (16, 16, 1), {})[0, ..., 0], pixels >> 8)
    with pytest.raises(InputError, match="index 0 is 16-bit with values below 4096"):
        decode_images([image], (16, 16, 1), load_dataset().schema)


def test_invalid_exif_and_large_text_chunk_are_ignored():
    pixels, text = (RAMP * 255).astype(np.uint8), PngImagePlugin.PngInfo()
    text.add_text("comment", "x" * 2**21, zip=True)
    save_pixels("a/1.png", pixels, exif=b"invalid header")
    save_pixels("a/2.webp", pixels, exif=b"invalid header", lossless=True)
    save_pixels("b/3.png", pixels, pnginfo=text)
    assert np.array_equal(load_dataset().train.inputs[..., 0], [pixels] * 3)


def test_path_matches_in_another_unicode_form():
    save_images("photos", unicodedata.normalize("NFD", "Möwe/") + "é.png", "bee/2.png")
    Path("photos/sets.csv").write_text("image,candidates\nMöwe/é.png,a\nbee/2.png,b\n")
    assert len(load_dataset("photos/sets.csv").train) == 2


def test_lazy_images_decode_only_the_slice_and_mark_failures(caplog):
    save_images(".", "ant.png")
    Path("empty.png").touch()
    data = pa.table({"image": ["ant.png", "empty.png", "gone.png"]})
    images = LazyImages(Table("new.csv", data, TableOptions()), "image", (20, 20, 3))
    assert np.array_equal(images[:1], decode_images(["ant.png"], (20, 20, 3), {}))
    assert not images.unusable.any()
    assert images[1:9].shape == (2, 20, 20, 3)
    assert images.unusable.tolist() == [False, True, True]
    assert "(empty.png): the image is corrupt" in caplog.text
    assert "(gone.png): the image is missing" in caplog.text
    assert not Path(os.environ["WSL_CACHE_DIR"]).exists()


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("x_train/{}", "x_test/{}"),
        ("TrainingSet/{}", "TestSet/{}"),
        ("train/train/{}", "test/test/{}"),
        ("{}/train", "{}/test"),
    ],
)
def test_split_directories_are_not_classes(train, test):
    paths = [f"{pattern.format(name)}/1.png" for pattern in (train, test) for name in "ab"]
    save_images("photos", *paths)
    data = load_dataset()
    assert (data.classes, data.train.names, data.test.names) == (("a", "b"), paths[:2], paths[2:])


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("ant/images bee/images", ("ant", "bee")),
        ("ant/2020 ant/2021 bee/2021 bee/2022", ("ant", "bee")),
        ("bullet_train test_tube", ("bullet_train", "test_tube")),
    ],
)
def test_class_directories_may_be_nested_or_contain_split_names(directories, expected):
    save_images("photos", *(f"{name}/1.png" for name in directories.split()))
    assert load_dataset().classes == expected


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ("train test", "test/, train/ hold images but no class directories"),
        ("train/a train/b test/a extra", "next to them extra"),
        ("train/a train/b val/images", "val split has directories with no training image: images"),
        ("north/a north/b south/a south/b", "north, south, or the .*: a, b.*table.class_level"),
    ],
)
def test_ambiguous_directory_layout_is_rejected(directories, message):
    save_images("photos", *(f"{name}/1.png" for name in directories.split()))
    with pytest.raises(InputError, match=message):
        load_dataset()


def test_class_level_selects_the_class_directories():
    save_images("photos", "north/a/1.png", "north/b/2.png", "south/a/3.png", "south/b/4.png")
    assert load_dataset(class_level=1).classes == ("north", "south")
    assert load_dataset(class_level=2).classes == ("a", "b")


def test_test_directories_without_training_images_are_reported():
    save_images("photos", "train/a/1.png", "train/b/2.png", "test/images/3.png")
    data = load_dataset()
    assert (data.classes, data.test.labels.tolist()) == (("a", "b"), [-1])
    save_images("photos", "test/a/4.png")
    assert "no training image: images. They count as classes" in "".join(load_dataset().notes)


def test_table_takes_validation_split_from_paths_without_test_directory():
    save_images(".", "train/1.png", "train/2.png", "val/3.png")
    Path("sets.csv").write_text("image,candidates\ntrain/1.png,a\ntrain/2.png,b\nval/3.png,a\n")
    assert load_dataset("sets.csv").train.validation.tolist() == [False, False, True]


def make_bar_dataset(positions):
    """Return noisy images with one bright bar, at the (rows, columns) slices of each class."""
    labels = np.arange(40 * len(positions)) % len(positions)
    images = np.random.default_rng(0).integers(60, size=(len(labels), 16, 16, 1), dtype=np.uint8)
    for label, position in enumerate(positions):
        images[labels == label, *position] += 150
    split = Split(images, candidates=np.eye(len(positions), dtype=bool)[labels])
    return Dataset("bars", tuple(f"class {index}" for index in range(len(positions))), split)


def test_flip_test_decides_mirror_without_changing_the_hashed_settings():
    rows = [np.s_[top : top + 1, :] for top in range(16)]
    symmetric = make_bar_dataset(rows[::5])
    chiral = make_bar_dataset([*rows, np.s_[:, :4], np.s_[:, -4:]])
    safe, unsafe = (
        make_plan(data=data, algo="cc", epochs=1).metadata for data in (symmetric, chiral)
    )
    assert (safe["settings"]["mirror"], unsafe["settings"]["mirror"]) == (True, False)
    assert "flips are off" in "".join(unsafe["data"]["notes"])
    assert "mirror" not in get_hashed_settings(safe) | get_hashed_settings(unsafe)
    for settings in ({"mirror": True}, {"defaults": "0.2"}):
        assert get_hashed_settings(make_plan(data=chiral, **settings).metadata)["mirror"]
    noise = np.random.default_rng(0).permutation(symmetric.train.candidates)
    shuffled = replace(symmetric, train=replace(symmetric.train, candidates=noise))
    assert not make_plan(data=shuffled).config.neural.training.mirror


def test_hub_id_gives_registry_name_and_native_size_sets_table_size():
    save_pixels("a/1.png", make_strip(300, 300))
    for name in ("a/2.png", "b/3.png", "b/4.png"):
        save_pixels(name, make_strip(300, 300).T)
    name, settings = "resnet26t.ra2_in1k", {"data": "photos", "q": 0, "validation": 0}
    for prefix in ("timm/", "hf-hub:timm/"):
        plan = make_plan(backbone=prefix + name, **settings)
        assert (plan.encoder.component.name, plan.encoder.component.options.size) == (name, 256)
        assert plan.problem.dataset.train.inputs.shape[1] == 256
    plan = make_plan(backbone=name, table={"size": 64}, **settings)
    assert "table.size=64 and upsampled to timm.size=256" in "".join(plan.problem.notes)
    assert (
        make_plan(backbone=name, defaults="0.2", **settings).encoder.component.options.size == 224
    )


@pytest.mark.parametrize(
    ("crop_mode", "keeps_edge"), [("center", False), ("auto", True), ("border", True)]
)
def test_pretrained_backbone_keeps_edges_of_wide_images(crop_mode, keeps_edge):
    images = torch.tensor(make_strip(20, 100) / 255).float()[None, None]
    backbone = build_without_weights("test_resnet", images, PretrainedOptions(32, crop_mode))
    preprocessed = backbone.preprocess_images(images)
    assert preprocessed.shape == (1, 3, 32, 32)
    assert (preprocessed.max() > 0.5) == keeps_edge


@pytest.mark.parametrize("freeze", [True, False])
def test_local_directory_model_loads_its_weights_and_is_not_needed_later(freeze):
    source = timm.create_model("test_resnet", pretrained_cfg_overlay={"input_size": (3, 32, 32)})
    save_for_hf(source, "weights", safe_serialization=True)
    data = make_blobs(row_count=16, shape=(16, 16, 3))
    settings = {"backbone": "local-dir:weights", "pretrained": True, "freeze": freeze}
    result = run_training(data, algo="cc", epochs=1, backbone_lr=0, weight_decay=0, **settings)
    shutil.rmtree("weights")
    state = load_model(result.folder).state_dict()
    (weight,) = (value for key, value in state.items() if key.endswith("model.conv1.0.weight"))
    assert torch.equal(weight, source.conv1[0].weight)


@pytest.mark.parametrize(("defaults", "side"), [("current", 4), ("0.2", 1)])
def test_resnet_stem_does_not_downsample_small_images(defaults, side):
    data = make_blobs(row_count=8, shape=(32, 32, 3))
    plan = make_plan(data=data, algo="cc", backbone="test_resnet", defaults=defaults)
    backbone = Pipeline(plan).engine.prediction_networks[0].backbone
    assert backbone.forward_features(torch.zeros(2, 3, 32, 32)).shape[2:] == (side, side)
