"""`bench.json`: the planned runs of a benchmark, from which a report detects missing runs."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
from msgspec import Struct, field

from wsl_core.errors import InputError
from wsl_core.plugins.specs import Cell, Published
from wsl_core.storage.files import has_files, read_json, write_json
from wsl_core.storage.run_identity import get_hashed_settings, list_changed_code
from wsl_core.storage.schemas import FORMAT_VERSION, FingerprintsSchema, PositiveInt, SettingsSchema

MANIFEST_FILENAME = "bench.json"
DirectoryName = Annotated[str, msgspec.Meta(pattern=r"^(?!\.\.?$)[^/\\:\x00]+$")]
"""The name of a direct subdirectory of the benchmark directory."""


class Trial(Struct, frozen=True):
    directory_name: DirectoryName = field(name="folder")
    values: dict[str, Any]
    """The value of each searched setting."""


class Search(Struct, frozen=True):
    space: dict[str, str]
    """The range of each searched setting, as text."""
    trials: Annotated[list[Trial], msgspec.Meta(min_length=1)]
    steps: PositiveInt | None = None
    """The trial length, if requested in steps. A run's hashed settings hold only its epochs."""

    @property
    def grouping_settings(self) -> dict[str, Any]:
        digest = hashlib.sha256(json.dumps(self.space, sort_keys=True).encode()).hexdigest()[:8]
        settings = {"trials": len(self.trials), "searched": "+".join(self.space), "space": digest}
        return settings | ({"steps": self.steps} if self.steps else {})


class ManifestEntry(Struct, frozen=True):
    """One cell under one seed. For a search, the directory and settings are those of trial 0."""

    directory_name: DirectoryName = field(name="folder")
    settings: dict[str, Any]
    fingerprints: dict[str, str]
    has_own_candidates: bool = field(name="own_sets")
    """Whether the algorithm defines its own candidate sets, as the supervised upper bound does."""
    label: str | None = None
    published: Published | None = None
    search: Search | None = None
    code: dict[str, str] = field(default_factory=dict)
    """The code hash of each component. Empty in files written by 0.2.0 or earlier."""
    wsl_version: str | None = None
    planned_at: float | None = None
    """The Unix time of the latest launch that included this entry."""

    @classmethod
    def from_metadata(cls, directory_name: str, metadata: Mapping[str, Any], cell: Cell) -> Self:
        return cls(
            directory_name,
            get_hashed_settings(metadata),
            metadata["fingerprints"],
            metadata["own_sets"],
            cell.label,
            cell.published,
            code=metadata.get("code", {}),
            wsl_version=metadata.get("versions", {}).get("wsl-toolkit"),
        )

    @property
    def code_metadata(self) -> dict[str, Any]:
        """The keys of the run's `config.json` that `list_changed_code` compares."""
        return {"code": self.code, "versions": {"wsl-toolkit": self.wsl_version}}

    @property
    def directory_names(self) -> list[str]:
        if self.search:
            return [trial.directory_name for trial in self.search.trials]
        return [self.directory_name]

    @property
    def key(self) -> tuple[str, str, str]:
        """The entry's identity. One directory can be a plain run and trial 0 of many searches."""
        return self.directory_name, self.get_cell_key(), json.dumps(self.code, sort_keys=True)

    @property
    def grouping_settings(self) -> dict[str, Any]:
        """The hashed settings, the search's settings, and the combined hash of external plugins."""
        plugin_hash = self.fingerprints.get("code")
        search_settings = self.search.grouping_settings if self.search else {}
        return self.settings | search_settings | ({"code": plugin_hash[:8]} if plugin_hash else {})

    def get_cell_key(self, *ignored_keys: str) -> str:
        """Return a string that is equal for entries that differ only in seed and `ignored_keys`."""
        settings = {k: v for k, v in self.grouping_settings.items() if k not in ignored_keys}
        return json.dumps([settings | {"seed": None}, self.fingerprints["data"]], sort_keys=True)


class ManifestHeader(Struct, frozen=True):
    format: int


class Manifest(ManifestHeader, frozen=True):
    entries: list[ManifestEntry] = field(name="runs")

    def __post_init__(self) -> None:
        """Validate the entries. msgspec converts a ValueError into a ValidationError."""
        for entry in self.entries:
            name = entry.directory_name
            try:
                msgspec.convert(entry.settings, SettingsSchema)
                msgspec.convert(entry.fingerprints, FingerprintsSchema)
            except msgspec.ValidationError as error:
                raise ValueError(f"in the entry of {name}: {error}") from None
            if entry.directory_names[0] != name:
                raise ValueError(f"trial 0 of the search {name} is {entry.directory_names[0]}")


def read_manifest(directory: Path) -> list[ManifestEntry]:
    """Return the entries of `directory`'s manifest, or an empty list if it has none."""
    path = directory / MANIFEST_FILENAME
    if not os.path.lexists(path):
        return []
    try:
        if (format_version := read_json(path, ManifestHeader).format) == FORMAT_VERSION:
            return read_json(path, Manifest).entries
    except InputError as error:
        raise InputError(
            f"{error} Move or delete that file and repeat the `wsl bench` command, which "
            "rewrites it and keeps the finished runs."
        ) from None
    raise InputError(f"{path} has format {format_version}: upgrade wsl to open it.")


def update_manifest(directory: Path, new_entries: Sequence[ManifestEntry]) -> None:
    """Merge `new_entries` into `directory`'s manifest.

    Of two equal searches, the one with more trials is kept, because it includes the other's
    trials. Entries for different versions of the code are all kept.
    """
    versions_by_key: dict[tuple[object, ...], list[ManifestEntry]] = {}
    for entry in (*read_manifest(directory), *new_entries):
        search = entry.search.grouping_settings if entry.search else {}
        key = entry.directory_name, search.get("space"), search.get("steps")
        versions = versions_by_key.setdefault(key, [])
        for index, existing in enumerate(versions):
            if not list_changed_code(existing.code_metadata, entry.code_metadata):
                longest = max(entry, existing, key=lambda each: len(each.directory_names))
                versions[index] = msgspec.structs.replace(entry, search=longest.search)
                break
        else:
            versions.append(entry)
    entries = [entry for versions in versions_by_key.values() for entry in versions]
    path = directory / MANIFEST_FILENAME
    try:
        write_json(path, msgspec.to_builtins(Manifest(FORMAT_VERSION, entries)))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def validate_benchmark_directory(directory: Path, entries: Sequence[ManifestEntry]) -> None:
    """Reject a non-empty `directory` that has neither a manifest nor a run of `entries`."""
    expected_names = (MANIFEST_FILENAME, *(entry.directory_name for entry in entries))
    if has_files(directory) and not any((directory / name).exists() for name in expected_names):
        raise InputError(
            f"{directory} exists and is not a benchmark directory. Choose another --out."
        )
