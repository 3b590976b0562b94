"""The disk cache of downloads, decoded images and frozen features."""

import hashlib
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

from wsl_core.errors import InputError
from wsl_core.storage.files import lock_file

CACHE_FORMAT_VERSION = 1
"""Hashed into every key. Increment it when the format of the cached files changes."""


def cached[T](
    key: object, stamp: object, write: Callable[[Path], object], read: Callable[[Path], T]
) -> T:
    """Read a cached file, creating it first if it is missing, outdated or corrupt.

    Args:
        key: Identifies the cache entry, by its `repr`.
        stamp: The entry's version, by its `repr`. Only the latest version of a key is kept.
        write: Writes the file at the given path.
        read: Reads the file at the given path.

    Returns:
        The result of `read`.

    Raises:
        InputError: The cache directory is not writable.
    """
    directory = Path(os.environ.get("WSL_CACHE_DIR") or platformdirs.user_cache_dir("wsl-toolkit"))
    name = _hash_repr((CACHE_FORMAT_VERSION, key))
    path, checksum_path = directory / f"{name}-{_hash_repr(stamp)}", directory / f"{name}.checksum"

    def read_verified() -> T:
        # A file from 0.1.0 has no checksum, and may be a download that cannot be repeated.
        if checksum_path.exists() and checksum_path.read_bytes() != _compute_checksum(path):
            raise ValueError(f"{path} is corrupt.")
        return read(path)

    with suppress(OSError, ValueError, EOFError):
        return read_verified()
    temporary_path = path.with_suffix(".partial")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with lock_file(directory / f"{name}.lock"):
            with suppress(OSError, ValueError, EOFError):
                return read_verified()  # Another process wrote it while this one waited.
            for stale_path in directory.glob(f"{name}-*"):
                stale_path.unlink()
            try:
                write(temporary_path)
                checksum_path.write_bytes(_compute_checksum(temporary_path))
                temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)
            return read(path)
    except OSError as error:
        raise InputError(
            f"Cannot write the cache in {directory}: {error}. Set WSL_CACHE_DIR to move it."
        ) from error


def _compute_checksum(path: Path) -> bytes:
    """Return the file's CRC-32 in hex. Neither NumPy nor Arrow detects corrupted values."""
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            checksum = zlib.crc32(chunk, checksum)
    return b"%08x" % checksum


def _hash_repr(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:20]
