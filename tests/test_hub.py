"""Hugging Face data and weights: offline, and with untrusted files."""

import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import datasets
import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import timm
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import httpx

from test_data import load_dataset, write_hub_dataset
from utils import save_images
from wsl_core import InputError

RUN = "run --algo cc --q 0.3 --epochs 1"


def mock_hub(monkeypatch, directory):
    """Serve `directory` as every repository. Return the list of requested (path, config)."""
    requests = []
    for name in ("load_dataset", "load_dataset_builder"):
        original = getattr(datasets, name)

        def load_from_directory(path, config, original=original, **options):
            requests.append((path, config))
            return original(directory, config, **options)

        monkeypatch.setattr(datasets, name, load_from_directory)
    return requests


def get_error_message(result):
    assert result.exit_code == 2
    return result.stderr


def test_offline_cache_miss_error_mentions_data_dir(wsl):
    assert "--data-dir" in get_error_message(wsl(f"{RUN} --data cifar10"))


def test_offline_cache_hit_trains(wsl, monkeypatch):
    write_hub_dataset("copy", "plain_text", image="img")
    with monkeypatch.context() as patch:
        patch.setattr(huggingface_hub, "dataset_info", lambda *a, **k: SimpleNamespace(siblings=[]))
        requests = mock_hub(patch, "copy")
        load_dataset("cifar10")
    assert requests == [("uoft-cs/cifar10", "plain_text")]
    for checksum in Path(".cache").glob("*.checksum"):  # 0.1.0 wrote no checksums.
        checksum.unlink()
    Path("cifar10").mkdir()
    result = wsl(f"{RUN} --data cifar10")
    assert (result.exit_code, "--data ./cifar10" in result.stderr) == (0, True)


def test_pretrained_weights_offline(wsl, monkeypatch, tmp_path):
    def raise_connection_error(url, timeout):
        raise ConnectionError("No route")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    save_images("photos", "ant/0.png", "ant/1.png", "bee/0.png", "bee/1.png")
    command = f"{RUN} --data photos --backbone test_resnet.r160_in1k --set timm.size=32"
    # Without the mock, the library would retry for minutes.
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", raise_connection_error)
    assert "No route. --backbone convnet" in get_error_message(wsl(command))

    repository_cache = Path("hub/models--timm--test_resnet.r160_in1k")
    (snapshot := repository_cache / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (repository_cache / "refs").mkdir()
    (repository_cache / "refs/main").write_text(snapshot.name)
    (snapshot / "model.safetensors").write_bytes(b"truncated")
    assert f"Delete {repository_cache.resolve()}" in get_error_message(wsl(command))
    weights = timm.create_model("test_resnet").state_dict()
    safetensors.torch.save_file(weights, snapshot / "model.safetensors")
    assert wsl(command).exit_code == 0


@pytest.mark.usefixtures("mock_hub_metadata")
def test_imagefolder_repository_is_cached_with_its_images(monkeypatch):
    save_images("copy", "train/ant/0.jpg", "train/bee/0.jpg")
    expected = load_dataset("copy").train.inputs
    mock_hub(monkeypatch, "copy")
    load_dataset("hf:owner/name")
    shutil.rmtree("copy")
    assert np.array_equal(load_dataset("hf:owner/name").train.inputs, expected)


@pytest.mark.usefixtures("mock_hub_metadata")
def test_local_directory_is_never_read_as_hub_repository(wsl):
    write_hub_dataset("owner/name")
    assert "--data ./owner/name" in get_error_message(wsl(f"{RUN} --data hf:owner/name"))
    for name in ("parquet", Path("owner/name").resolve()):
        assert "write hf:owner/name" in get_error_message(wsl(RUN, "--data", f"hf:{name}"))


@pytest.mark.parametrize("card", ["README.md", ".huggingface.yaml"])
@pytest.mark.parametrize(
    "entry",
    [
        "data_files: ../other/data/train*",
        "data_dir: ROOT/other",
        "data_files: [{split: train, path: ['file://ROOT/other/data/train*']}]",
    ],
)
def test_card_cannot_reference_files_outside_dataset(
    card, entry, mock_hub_metadata, monkeypatch, tmp_path
):
    write_hub_dataset("mine")
    write_hub_dataset("other")
    text = f"configs:\n- config_name: default\n  {entry.replace('ROOT', str(tmp_path))}\n"
    (file := Path("mine", card)).write_text(f"---\n{text}---\n" if file.suffix == ".md" else text)
    mock_hub_metadata.siblings.append(SimpleNamespace(rfilename=card))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *a, **k: file)
    for name in ("mine", "hf:owner/name"):
        with pytest.raises(InputError, match=f"{card} points outside it"):
            load_dataset(name)


def test_dataset_script_is_never_executed():
    write_hub_dataset("mine")
    Path("mine/mine.py").write_text("open('ran', 'w')")
    with pytest.raises(InputError, match="scripts"):
        load_dataset("mine")
    assert not Path("ran").exists()


def test_invalid_parquet_directory_is_rejected():
    for name in ("set1", "set[1]", "partial", "renumbered"):
        write_hub_dataset(name)
    (file,) = Path("partial/data").glob("train*")
    file.rename(file.with_name("train-00001-of-00002.parquet"))
    write_hub_dataset("renumbered", splits=["test"], names=("bee", "ant", "cow", "doe"))
    for name, message in [
        ("set[1]", "as a pattern"),
        ("partial", "train has 1 of its 2 files"),
        ("renumbered", "orders the classes of label differently"),
    ]:
        with pytest.raises(InputError, match=message):
            load_dataset(name)


def make_dataset(row_count=4, names="ab"):
    features = datasets.Features(
        x=datasets.Value("string"), label=datasets.ClassLabel(names=list(names))
    )
    columns = {"x": [str(n) for n in range(row_count)], "label": np.arange(row_count) % 2}
    return datasets.Dataset.from_dict(columns, features)


def test_saved_splits_may_order_columns_and_classes_differently():
    test = make_dataset(names="ba").select_columns(["label", "x"])
    datasets.DatasetDict(train=make_dataset(), test=test).save_to_disk("saved")
    assert load_dataset("saved").test.labels.tolist() == [1, 0, 1, 0]
    datasets.DatasetDict(train=make_dataset(), test=test.remove_columns("x")).save_to_disk("uneven")
    with pytest.raises(InputError, match="only some of its splits have the column x"):
        load_dataset("uneven")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: content[: content.rindex(b"\xff" * 4, 0, -8)], "is truncated"),
        (lambda content: content.replace(b"\1\0\0\0\2\0\0\0\3", b"\1\0\0\0\0\0\0\0\3"), "ffset"),
    ],
)
def test_corrupt_arrow_file_is_rejected(corrupt, message):
    make_dataset(1004).save_to_disk("saved")
    (file,) = Path("saved").glob("*.arrow")
    file.write_bytes(corrupt(file.read_bytes()))
    with pytest.raises(InputError, match=message):
        load_dataset("saved")


@pytest.mark.usefixtures("mock_hub_metadata")
def test_csv_repository_uses_class_names_of_its_card(monkeypatch):
    Path("copy").mkdir()
    Path("copy/train.csv").write_text("x,candidates,label\n7,0|1,1\n8,1,-1\n9,0,0\n")
    features = "[{name: x, dtype: int64}, {name: candidates, dtype: string}, {name: label, dtype: "
    features += "{class_label: {names: [wren, robin]}}}]"
    Path("copy/README.md").write_text(f"---\ndataset_info:\n  features: {features}\n---\n")
    mock_hub(monkeypatch, "copy")
    data = load_dataset("hf:owner/name")
    assert (data.classes, data.train.labels.tolist()) == (("wren", "robin"), [1, -1, 0])
    assert data.train.candidates.tolist() == [[1, 1], [0, 1], [1, 0]]


def test_repository_files_in_no_split_are_itemized(mock_hub_metadata, monkeypatch):
    for name in ("train.parquet", "march.parquet"):
        make_dataset().to_parquet(f"copy/{name}")
        mock_hub_metadata.siblings.append(SimpleNamespace(rfilename=name))
    mock_hub(monkeypatch, "copy")
    notes = load_dataset("hf:owner/name").notes
    assert "Skipped files that belong to no split: march.parquet." in notes


@pytest.mark.parametrize("error", [OfflineModeIsEnabled("Offline"), httpx.ConnectError("No route")])
def test_first_offline_load_reads_hugging_face_cache(error, monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub, "dataset_info", Mock(side_effect=error))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    with pytest.raises(InputError, match=str(error)):
        load_dataset("hf:owner/name")
    write_hub_dataset("name")
    datasets.load_dataset("name")
    Path("hf/name").rename("hf/owner___name")  # The directory of a repository's prepared copy.
    data = load_dataset("hf:owner/name")
    assert (data.classes, len(data.train), len(data.test)) == (("ant", "bee", "cow", "doe"), 6, 6)


def test_indicator_vectors_select_class_label_names():
    make_dataset(2, "abc").add_column("candidates", [[1, 0, 1], [0, 1, 0]]).save_to_disk("saved")
    assert load_dataset("saved").train.candidates.tolist() == [[1, 0, 1], [0, 1, 0]]


def test_cifar100_superclasses_do_not_depend_on_class_spelling():
    layout = {"label": "fine_label", "coarse": True, "names": ("ant", "bee", "cow", "cra")}
    write_hub_dataset("store/cifar100", "cifar100", **layout)
    assert load_dataset("cifar100", "store").groups == (0, 0, 1, 1)
