"""Access to the named arrays of an `.npz` or `.mat` file, with shapes known before any read."""

import hashlib
import io
import math
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, override

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from wsl_core import InputError, cached
from wsl_datasets.readers.isolation import parse_in_subprocess
from wsl_datasets.tables.table import MAX_UNCOMPRESSED_BYTES

COMPRESSION_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
MATLAB_CACHE_VERSION = 1
"""Increment it when the result of `matlab.parse_file` changes."""
ARRAY_GLOBALS = {
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.numeric", "_frombuffer"),
}


class Archive:
    def __init__(self, path: Path) -> None:
        self.path, self.is_matlab = path, path.suffix.lower() == ".mat"
        self.shapes: dict[str, tuple[int, ...]]
        with translate_read_errors(path):
            if self.is_matlab:
                self._variables = _read_matlab_variables(path)
                self.shapes = {key: shape for key, (shape, _) in self._variables.items()}
            else:
                self.shapes = _read_npz_shapes(path)

    def read_array(self, key: str) -> NDArray[Any]:
        """Return the dense array `key`. The caller must validate `shapes[key]` first."""
        with translate_read_errors(self.path):
            if not self.is_matlab:
                return _read_npz_array(self.path, key)
            shape, value = self._variables[key]
            if isinstance(value, np.ndarray):
                return value
            coordinates, nonzeros = value
            dense = np.zeros(shape, nonzeros.dtype, order="F")
            dense[coordinates] = nonzeros
            return dense


class ArrayUnpickler(pickle.Unpickler):
    """Loads only NumPy arrays and built-in containers, since a cache directory may be shared."""

    @override
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in ARRAY_GLOBALS:
            raise ValueError(f"a cached file refers to {module}.{name}; expected only arrays")
        return super().find_class(module, name)


def _read_matlab_variables(path: Path) -> Any:
    """Return `matlab.parse_file(path)`, cached by content to avoid importing SciPy again."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    parse_once = cache(lambda: parse_in_subprocess("matlab", path))

    def write_cache(cache_path: Path) -> None:
        with cache_path.open("wb") as file:
            pickle.dump(parse_once(), file, protocol=5)

    def read_cache(cache_path: Path) -> Any:
        with cache_path.open("rb") as file:
            return ArrayUnpickler(file).load()

    try:
        return cached(("matlab", digest), MATLAB_CACHE_VERSION, write_cache, read_cache)
    except InputError:  # The cache directory is not writable.
        return parse_once()


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception to an `InputError` that names `path`."""
    try:
        yield
    except MemoryError:
        raise InputError(f"{path} does not fit in memory. Save it with fewer rows.") from None
    except Exception as error:  # Libraries raise many exception types for a corrupt file.
        cause = str(error)[:200].rstrip(".") or type(error).__name__
        raise InputError(f"Cannot read {path}: {cause}.") from error


@contextmanager
def open_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            # Python decompresses other methods without a size limit, and a corrupt length field
            # turns later members into a comment.
            if member.compress_type not in COMPRESSION_METHODS or member.comment:
                raise ValueError("the archive is corrupt, or was not written by NumPy or torch")
        yield archive


def _read_npz_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    shapes = {}
    with open_zip(path) as archive:
        for member in archive.infolist():
            with archive.open(member) as file:  # Opening also detects a corrupt member name.
                if member.filename.endswith(".npy") and "/" not in member.filename:
                    shapes[member.filename.removesuffix(".npy")] = _read_npy_header(file)[0]
    return shapes


def _read_npz_array(path: Path, key: str) -> NDArray[Any]:
    with open_zip(path) as archive, archive.open(f"{key}.npy") as file:
        shape, item_size = _read_npy_header(file)
        if math.prod(shape) * item_size > MAX_UNCOMPRESSED_BYTES:
            raise ValueError(f"{key} exceeds the limit of {MAX_UNCOMPRESSED_BYTES // 10**9} GB")
        file.seek(0)
        array = npy.read_array(file, allow_pickle=False)
        if file.read(1):  # zipfile verifies the checksum only at the end of the member.
            raise ValueError(f"{key} is corrupt")
    return array


def _read_npy_header(file: Any) -> tuple[tuple[int, ...], int]:
    """Return the array's shape and item size."""
    prefix = io.BytesIO(file.read(2**14))  # NumPy would read a header of any declared length.
    is_version_1 = npy.read_magic(prefix) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, _, dtype = read_header(prefix)
    return shape, dtype.itemsize
