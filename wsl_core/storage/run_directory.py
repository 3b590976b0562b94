"""Reads and writes a run directory: its metadata, per-epoch metrics and result."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

from wsl_core.errors import InputError
from wsl_core.formatting import as_path, listing
from wsl_core.storage import checksums, schemas
from wsl_core.storage.checksums import read_verified
from wsl_core.storage.files import (
    decode_json,
    encode_json,
    has_files,
    validate_schema,
    write_atomically,
    write_json,
)
from wsl_core.storage.run_identity import describe_mismatch
from wsl_core.storage.schemas import EpochRecord, Result


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint_path = path / "checkpoint.pt"
        self.model_path = path / "model.safetensors"
        self._metadata_path = path / "config.json"
        self._metrics_path = path / "metrics.jsonl"
        self._result_path = path / "result.json"

    @classmethod
    def open_finished(cls, path: str | PathLike[str]) -> Self:
        """Open the directory of a successfully finished run, or raise an `InputError`."""
        directory = cls(as_path(path))
        if not directory._metadata_path.exists():
            reason = _explain_missing_run(directory.path)
            raise InputError(f"{path} is not a run directory: {reason}")
        result = directory.read_result()
        if result is None or result.status != "done":
            raise InputError(
                f"The run in {path} has not finished. Its `wsl run` command resumes it."
            )
        return directory

    def read_metadata(self) -> dict[str, Any]:
        """Read and validate `config.json`, upgraded to the current set of keys."""
        path = self._metadata_path
        metadata = decode_json(path, read_verified(path), dict[str, Any])
        if not isinstance(metadata.get("format"), int):
            raise InputError(f"{path} is not from a wsl run.")
        if metadata["format"] != schemas.FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format {metadata['format']}: upgrade wsl to open it."
            )
        self._validate_metadata(metadata)
        return schemas.upgrade_metadata(metadata)

    def read_result(self) -> Result | None:
        if not self._result_path.exists():
            return None
        try:
            result = decode_json(self._result_path, read_verified(self._result_path), Result)
        except InputError:
            if self._metadata_path.exists():
                self.read_metadata()  # Raises a more useful error if the format is newer.
            raise
        if result.test_accuracy is not None and result.evaluation_split is None:  # Before 0.3.0.
            is_test = has_test_rows(self.read_metadata())
            result = replace(result, evaluation_split="test" if is_test else "validation")
        return replace(result, folder=str(self.path))

    def read_metrics(self) -> list[EpochRecord]:
        """Read the complete lines of `metrics.jsonl`. A killed run may have left a partial one."""
        path = self._metrics_path
        lines = read_verified(path).split(b"\n")[:-1] if path.exists() else []
        records = [decode_json(path, line, EpochRecord) for line in lines]
        validate_schema(path, records, list[schemas.EpochMetrics])
        if [record["epoch"] for record in records] != list(range(1, len(records) + 1)):
            raise InputError(f"{path} is corrupt: its epochs do not count from 1.")
        return records

    def find_cached_result(self, metadata: Mapping[str, Any]) -> Result | None:
        """Return the result if this run is done. Raise if the directory holds anything else."""
        if self._metadata_path.exists():
            if mismatch := describe_mismatch(self.read_metadata(), metadata):
                raise InputError(f"{self.path} holds another run: {mismatch}")
        elif has_files(self.path):
            raise InputError(
                f"{self.path} exists and is not a run directory. Choose another --out."
            )
        result = self.read_result()
        return result if result and result.status == "done" else None

    def start_run(self, metadata: Mapping[str, Any], records: Sequence[EpochRecord]) -> None:
        """Write the metadata of a new run, or reset a resumed run to the epochs of `records`."""
        if not self._metadata_path.exists():
            self._validate_metadata(json.loads(encode_json(metadata)))  # It must be readable later.
            write_json(self._metadata_path, metadata)
        (self.path / checksums.FILE_NAME).unlink(missing_ok=True)
        self._result_path.unlink(missing_ok=True)
        write_atomically(self._metrics_path, b"".join(map(_encode_record, records)))

    def append_record(self, record: EpochRecord) -> None:
        with self._metrics_path.open("ab") as file:
            file.write(_encode_record(record))

    def write_failure(self, result: Result) -> None:
        # The checksums exist if only the final write of result.json failed.
        (self.path / checksums.FILE_NAME).unlink(missing_ok=True)
        write_json(self._result_path, asdict(result))

    def finish_run(self, result: Result, files: Mapping[str, bytes]) -> None:
        """Write `files`, the checksums and finally `result.json`, which marks the run as done."""
        for name, content in files.items():
            write_atomically(self.path / name, content)
        contents = {
            path.name: path.read_bytes() for path in (self._metadata_path, self._metrics_path)
        }
        contents[self._result_path.name] = result_json = encode_json(asdict(result))
        checksums.write_checksums(self.path, {**files, **contents})
        write_atomically(self._result_path, result_json)
        self.checkpoint_path.unlink(missing_ok=True)

    def _validate_metadata(self, metadata: dict[str, Any]) -> None:
        validate_schema(self._metadata_path, metadata, schemas.MetadataSchema)
        if "learner" not in metadata:
            validate_schema(self._metadata_path, metadata["settings"], schemas.NeuralSettingsSchema)


def has_test_rows(metadata: Mapping[str, Any]) -> bool:
    """Return whether the run has labeled test rows. If not, it is evaluated on validation rows."""
    return bool(metadata["data"]["labelled_test_rows"])


def _explain_missing_run(path: Path) -> str:
    """Explain why `path` is not a run directory, and suggest the newest runs near it."""
    if path.exists():
        reason, parent = "it has no config.json" if path.is_dir() else "it is a file", path
    else:
        reason, parent = "it does not exist", path.parent
    files = sorted(parent.glob("*/metrics.jsonl"), key=lambda file: -file.stat().st_mtime)
    suggestions = listing([str(file.parent) for file in files], 3)
    return f"{reason}. The newest runs there: {suggestions}." if suggestions else f"{reason}."


def _encode_record(record: EpochRecord) -> bytes:
    return json.dumps(record).encode() + b"\n"
