"""Corrupt, invalid and oversized array files, and the size limits."""

import io
import pickle
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
from scipy import sparse

from fuzzing import iterate_corruptions
from wsl_core import Dataset, InputError, Split
from wsl_core.data import loading
from wsl_datasets import cifar10n
from wsl_datasets.readers.archives import Archive

X = np.arange(12.0).reshape(6, 2)
LABELS = np.arange(6) % 3
CANDIDATE_MASK = np.maximum(np.eye(3)[LABELS], np.eye(3)[[1, 1, 0, 0, 2, 2]])
MAT_VARIABLES = {
    "data": X,
    "partial_target": sparse.csc_matrix(CANDIDATE_MASK.T),
    "target": LABELS + 1,
}
RUN = "run --algo cc --epochs 1 --data"


def make_cell_array(*cells):
    array = np.empty(len(cells), object)
    array[:] = list(map(np.array, cells))
    return array


FOLDS = {"tr": make_cell_array([1, 2, 3, 4], [4, 5, 6]), "te": make_cell_array([5, 6], [1, 2, 3])}


class PicklePayload:
    def __reduce__(self):
        return open, ("touched", "w")


def load_dataset(name, data_dir=None):
    return loading.load_dataset({"data": name}, data_dir)[1]


def get_error_message(result):
    assert result.exit_code == 2
    return result.stderr


def write_npz_headers(name, **shapes):
    """Write an .npz file whose arrays have headers but no values."""
    with zipfile.ZipFile(name, "w") as archive:
        for key, shape in shapes.items():
            header = {"descr": "|u1", "fortran_order": False, "shape": shape}
            with archive.open(f"{key}.npy", "w") as file:
                np.lib.format.write_array_header_1_0(file, header)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "save", "trial_count"),
    [  # Each read of a .mat file starts a subprocess.
        ("a.mat", lambda f: scipy.io.savemat(f, FOLDS | MAT_VARIABLES, do_compression=True), 4),
        ("a.npz", lambda f: np.savez_compressed(f, X=X, candidates=CANDIDATE_MASK, y=LABELS), 80),
    ],
)
def test_corrupt_array_file_is_rejected_or_loads_unchanged(name, save, trial_count):
    save(name)
    original, expected, messages = Path(name).read_bytes(), load_dataset(name).fingerprint, []
    for content in iterate_corruptions(original, trial_count):
        Path(name).write_bytes(content)
        try:
            assert load_dataset(name).fingerprint == expected
        except InputError as error:
            messages.append(str(error))
    assert len(messages) > trial_count / 3
    assert all(name in message for message in messages)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((9, 96), (77, 96)),  # The features' type.
        ((5, 36, 0), (5, 36, 10**9)),  # A sparse matrix's first row index.
        ((0, 2, 3, 5, 6, 8, 9), (0, 10**9, 0, 0, 0, 0, 0)),  # Its column pointers.
    ],
)
def test_mat_file_that_crashes_scipy_is_rejected(wsl, before, after):
    scipy.io.savemat(buffer := io.BytesIO(), MAT_VARIABLES)
    old, new = (struct.pack(f"<{len(integers)}i", *integers) for integers in (before, after))
    Path("a.mat").write_bytes(buffer.getvalue().replace(old, new))
    assert "Cannot read a.mat" in get_error_message(wsl(RUN, "a.mat"))


@pytest.mark.parametrize("version", ["4", "5"])
def test_sparse_mat_variable_loads(version):
    scipy.io.savemat("a.mat", MAT_VARIABLES, format=version)
    assert load_dataset("a.mat").train.candidates.tolist() == CANDIDATE_MASK.astype(bool).tolist()


def test_mat_version_4_negative_size_is_rejected(wsl):
    Path("a.mat").write_bytes(struct.pack("<5i2s", 50, -22, 1, 0, 2, b"x") + bytes(200))
    assert "Cannot read a.mat" in get_error_message(wsl(RUN, "a.mat"))


def test_npz_hidden_member_or_changed_dtype_is_rejected(wsl):
    np.savez("a.npz", X=np.ones((6, 4000)), y=LABELS, candidates=CANDIDATE_MASK)
    content = Path("a.npz").read_bytes()
    comment_length = content.rindex(b"y.npy") - 14
    hidden = content[:comment_length] + b"\xff" + content[comment_length + 1 :]
    for corrupt in (hidden, content.replace(b"<f8", b"<f4", 1)):
        Path("a.npz").write_bytes(corrupt)
        assert "corrupt" in get_error_message(wsl(RUN, "a.npz"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": X * 1j}, "data does not hold real numbers"),
        ({"data": ["text"]}, "neither a matrix nor images"),
        ({"data": np.where(X == 5, 2**62, 0)}, "row 2 has a number beyond"),
        ({"target": LABELS + 0.5}, "label 0.5 is not a class"),
        ({"target": LABELS - 2}, "label -2 is not a class"),
        ({"target": LABELS[:5]}, "does not match 6 rows"),
        ({"partial_target": CANDIDATE_MASK * np.nan}, "not a 0/1 matrix"),
        ({"id": CANDIDATE_MASK}, "id does not match 6 rows"),
        ({"tr": [1, 2, 3, 4], "te": [4, 5, 6]}, "no row twice or in both"),
        ({"tr": [1, 1, 1, 1, 0, 0], "te": [0, 0, 0, 0, 1, 1]}, "no row twice or in both"),
        ({"tr": [1, 2], "te": [5.5, np.nan]}, "te does not hold row numbers"),
        ({"tr": ["all"], "te": [5, 6]}, "tr does not hold row numbers"),
    ],
)
def test_invalid_array_is_rejected(wsl, change, message):
    np.savez("a.npz", **MAT_VARIABLES | {"partial_target": CANDIDATE_MASK} | change)
    assert message in get_error_message(wsl(RUN, "a.npz"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": {"values": X}}, "does not match 1 rows"),
        ({"target": make_cell_array(*"abcabc")}, "neither real numbers nor plain text"),
    ],
)
def test_mat_struct_or_text_cell_array_is_rejected(wsl, change, message):
    scipy.io.savemat("a.mat", MAT_VARIABLES | change)
    assert message in get_error_message(wsl(RUN, "a.mat"))


def test_mat_duplicate_variable_is_rejected(wsl):
    scipy.io.savemat(buffer := io.BytesIO(), MAT_VARIABLES)
    Path("a.mat").write_bytes(buffer.getvalue() + buffer.getvalue()[128:])
    assert "Duplicate variable name" in get_error_message(wsl(RUN, "a.mat"))


def test_numeric_label_codes_match_classes_by_value():
    np.savez("a.npz", X=X, y=[10, 20, 30, 10, 20, np.nan], classes=[30, 10, 20])
    data = load_dataset("a.npz")
    assert (data.classes, data.train.labels.tolist()) == (("30", "10", "20"), [1, 2, 0, 1, 2, -1])


def test_array_files_never_execute_pickles(wsl):
    np.savez("inner.npz", X=np.full((6, 2), PicklePayload()), y=LABELS)
    Path("outer.npz").write_bytes(pickle.dumps(PicklePayload()))
    Path("MNIST/raw").mkdir(parents=True)
    Path("MNIST/processed").mkdir()
    Path("cifar-10-batches-py").mkdir()
    for name in ("training.pt", "test.pt"):
        torch.save(PicklePayload(), f"MNIST/processed/{name}")
    for name in ("batches.meta", "test_batch", *(f"data_batch_{n}" for n in range(1, 6))):
        Path("cifar-10-batches-py", name).write_bytes(pickle.dumps(PicklePayload()))
    for name in ("inner.npz", "outer.npz", "mnist", "cifar10"):
        assert "Error" in get_error_message(wsl(RUN, name, "--q", 0.5, "--data-dir", "."))
    assert not Path("touched").exists()


def test_cifar10n_label_file_size_is_limited():
    with zipfile.ZipFile("CIFAR-10_human.pt", "w") as archive:
        archive.writestr("archive/data.pkl", b"}r" + struct.pack("<I", 10**6) + b".")
    with pytest.raises(InputError, match="limit of 10,000 opcodes"):
        load_dataset("cifar10n", ".")
    write_npz_headers("cifar10n.npz", **dict.fromkeys(cifar10n.LABEL_KEYS, (10**9,)))
    with pytest.raises(InputError, match="more than CIFAR-10's 50,000 rows"):
        load_dataset("cifar10n", ".")


@pytest.mark.parametrize(
    ("input_shape", "mask_shape", "message"),
    [
        ((2, 1), (2, 100_001), "100,001 classes; the limit is 100,000"),
        ((40_000, 1), (60_000, 40_000), "40,000 rows × 60,000 classes"),
        ((10**8 + 1, 1), (10**8 + 1, 2), "100,000,001 rows; the limit"),
        ((10**6 + 1, 3), (3, 2), "1,000,001 features; the limit"),
        ((10**5, 10**5), (10**5, 2), "100,000 rows × 100,000 features"),
        ((3, 1, 4097, 3), (3, 2), "a side of 4,097 pixels; the limit is 4,096"),
    ],
)
def test_oversized_shape_is_rejected_before_reading(wsl, input_shape, mask_shape, message):
    write_npz_headers("a.npz", X=input_shape, candidates=mask_shape)
    assert message in get_error_message(wsl(RUN, "a.npz"))


def test_oversized_sparse_matrix_is_rejected_before_densifying(wsl, monkeypatch):
    scipy.io.savemat("a.mat", {"data": X, "partial_target": CANDIDATE_MASK, "junk": {"z": 1j}})
    assert wsl(RUN, "a.mat", "--out", "run").exit_code == 0
    scipy.io.savemat("a.mat", {"data": sparse.csc_matrix((10**7, 1000))})
    monkeypatch.delattr(Archive, "read_array")
    assert "10,000,000 rows × 1,000 features" in get_error_message(wsl("predict run a.mat"))


def test_in_memory_dataset_has_same_limits_in_both_splits():
    def make_split(*shape):
        return Split(np.broadcast_to(np.uint8(0), shape))

    classes = tuple(map(str, range(100_000)))
    Dataset("most", classes, make_split(2, 10**6))
    for arguments, message in [
        (((*classes, "more"), make_split(2, 1)), "100,001 classes"),
        ((classes, make_split(2, 10**6 + 1)), "1,000,001 features"),
        ((classes, make_split(2, 1), make_split(20_001, 1)), "20,001 rows × 100,000 classes"),
    ]:
        with pytest.raises(InputError, match=message):
            Dataset("more", *arguments)


def test_mat_file_is_cached_by_content(monkeypatch):
    scipy.io.savemat("a.mat", FOLDS | MAT_VARIABLES)
    expected = load_dataset("a.mat").fingerprint
    Path("b.mat").write_bytes(Path("a.mat").read_bytes())
    with monkeypatch.context() as patch:
        patch.delattr("wsl_datasets.readers.archives.parse_in_subprocess")
        assert load_dataset("b.mat").fingerprint == expected
    scipy.io.savemat("a.mat", MAT_VARIABLES)
    assert load_dataset("a.mat").fingerprint != expected
    monkeypatch.setenv("WSL_CACHE_DIR", "a.mat/unwritable")
    assert load_dataset("b.mat").fingerprint == expected
