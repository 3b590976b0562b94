"""Atomic writes, validated JSON, and directory locks."""

import errno
import json
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import filelock
import msgspec

from wsl_core.errors import InputError


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` on success, and keeps the permissions of the replaced file.

    A crash leaves either the old content or the new.
    """
    temporary_path = path.with_name(f".{path.name}.partial")
    old_mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
    opener = partial(os.open, mode=0o666 if old_mode is None else old_mode | stat.S_IWUSR)
    try:
        with open(temporary_path, "wb", opener=opener) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        # The umask may have cleared bits. File systems with one fixed mode reject any chmod.
        if old_mode is not None and old_mode != stat.S_IMODE(temporary_path.stat().st_mode):
            temporary_path.chmod(old_mode)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with open_atomically(path) as file:
        file.write(content)


def encode_json(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def write_json(path: Path, value: object) -> None:
    write_atomically(path, encode_json(value))


def read_bytes(path: Path) -> bytes:
    """Read a regular file, raising an `InputError` on failure."""
    try:
        if path.exists() and not path.is_file():  # Reading a pipe or a device might never end.
            raise InputError(f"Cannot read {path}: it is not a file.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def read_json[T](path: Path, schema: type[T]) -> T:
    return decode_json(path, read_bytes(path), schema)


def decode_json[T](path: Path, content: bytes, schema: type[T]) -> T:
    """Parse `content` as the type `schema`. Errors name `path`."""
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is corrupt: {error}.") from None
    return validate_schema(path, value, schema)


def validate_schema[T](path: Path, value: object, schema: type[T]) -> T:
    """Convert parsed JSON to the type `schema`. Errors name `path`."""
    try:
        return msgspec.convert(value, schema)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"{path} is corrupt: {error}.") from None


def has_files(path: Path) -> bool:
    """Return whether `path` is a file, or a directory with a non-hidden entry."""
    return path.exists() and (not path.is_dir() or any(path.glob("[!.]*")))


@contextmanager
def lock_file(path: Path, *, blocking: bool = True) -> Iterator[None]:
    """Lock `path` exclusively. Unless `blocking`, raise `filelock.Timeout` if it is locked."""
    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(path, blocking=blocking))
        except OSError as error:
            # filelock falls back on ENOSYS only, and NFS without a lock manager returns ENOLCK.
            if error.errno != errno.ENOLCK:
                raise
            # The failed attempt may have left a file at `path`, which a soft lock would wait for.
            stack.enter_context(filelock.SoftFileLock(f"{path}.soft", blocking=blocking))
        yield


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and lock it exclusively. The lock of a dead process is released."""
    with ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock_file(directory / ".lock", blocking=False))
        except filelock.Timeout:
            raise InputError(f"Another process is training in {directory}.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {directory}: {error.strerror}.") from None
        yield
