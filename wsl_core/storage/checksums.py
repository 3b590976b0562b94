"""`checksums.json`: the SHA-256 of each file of a finished run."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from wsl_core.errors import InputError
from wsl_core.storage.files import read_bytes, read_json, write_json

FILE_NAME = "checksums.json"


def write_checksums(directory: Path, contents: Mapping[str, bytes]) -> None:
    checksums = {name: _compute_checksum(name, content) for name, content in contents.items()}
    write_json(directory / FILE_NAME, checksums)


def read_verified(path: Path) -> bytes:
    """Read a run's file, and verify its checksum if the directory has one for it."""
    checksums_path = path.with_name(FILE_NAME)
    checksums = read_json(checksums_path, dict[str, str]) if checksums_path.exists() else {}
    content = read_bytes(path)
    if path.name in checksums and checksums[path.name] != _compute_checksum(path.name, content):
        raise InputError(
            f"{path} is corrupt: its checksum does not match. Restore it or, if it was changed "
            f"on purpose, delete {checksums_path}."
        )
    return content


def _compute_checksum(name: str, content: bytes) -> str:
    """Hash `content`, ignoring the CRLF line endings that Git may give to JSON files."""
    is_text = name.endswith((".json", ".jsonl"))
    return hashlib.sha256(content.replace(b"\r\n", b"\n") if is_text else content).hexdigest()
