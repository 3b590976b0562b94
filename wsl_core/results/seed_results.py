"""The result of one cell under one seed: a single run, or the best trial of a search."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from wsl_core.config.schema import CRITERION_METRICS, ComponentConfig
from wsl_core.errors import DivergenceError, InputError
from wsl_core.formatting import listing
from wsl_core.plugins.options import list_option_keys
from wsl_core.storage.files import has_files
from wsl_core.storage.manifest import ManifestEntry
from wsl_core.storage.run_directory import RunDirectory, has_test_rows
from wsl_core.storage.run_identity import get_hashed_settings, list_changed_code
from wsl_core.storage.schemas import Result


def is_divergence_message(error: str | None) -> bool:
    """Return whether `error` is the message of a DivergenceError, which a retry would repeat."""
    return error is not None and error.startswith(DivergenceError.MESSAGE_PREFIX)


@dataclass(frozen=True)
class StoredRun:
    """The state of a planned run's directory, which may not exist yet."""

    directory: RunDirectory
    result: Result | None = None
    read_error: str | None = None
    """Why the directory is unusable, and the fix. Such a run counts as unfinished."""
    started_at: float | None = None
    """The modification time of `config.json`, or None if the run has not started."""
    hardware: str = ""
    has_test_rows: bool = False
    validates_on_labels: bool = False
    has_plain_labels: bool = False

    @classmethod
    def read(cls, path: Path, entry: ManifestEntry, trial_index: int) -> Self:
        directory = RunDirectory(path)
        try:
            if not has_files(path):  # A run writes config.json before any other file.
                return cls(directory)
            metadata, result = directory.read_metadata(), directory.read_result()
            if list_changed_code(metadata, entry.code_metadata):
                return cls(directory)  # A launch with other code used the still empty directory.
            _check_run_matches_entry(path, metadata, result, entry, trial_index)
            started_at = (path / "config.json").stat().st_mtime
        except (InputError, OSError) as error:
            message = f"{str(error).rstrip('.')}. To train it again, delete {path}."
            return cls(directory, read_error=message)
        hardware = metadata["hardware"]
        return cls(
            directory,
            result,
            started_at=started_at,
            hardware=", ".join(filter(None, (hardware["name"], hardware.get("precision")))),
            has_test_rows=has_test_rows(metadata),
            validates_on_labels=metadata["data"].get("validates_on_labels", metadata["own_sets"]),
            has_plain_labels=metadata.get("plain_labels", False),
        )

    @property
    def name(self) -> str:
        return self.directory.path.name

    @property
    def is_done(self) -> bool:
        return self.result is not None and self.result.status == "done"

    @property
    def has_diverged(self) -> bool:
        return self.result is not None and is_divergence_message(self.result.error)


def _check_run_matches_entry(
    path: Path,
    metadata: dict[str, Any],
    result: Result | None,
    entry: ManifestEntry,
    trial_index: int,
) -> None:
    """Raise InputError if the directory or one of its files belongs to a different run."""
    actual, expected = get_hashed_settings(metadata), entry.settings
    if entry.search and trial_index:  # Sampled values can change derived settings, such as epochs.
        sampled = {k: v for k, v in entry.search.trials[trial_index].values.items() if k in actual}
        fixed_keys = (actual | expected).keys() & list_option_keys(ComponentConfig)
        expected = actual | {key: expected.get(key) for key in sorted(fixed_keys)} | sampled
    expected = json.loads(json.dumps(expected | {"own_sets": entry.has_own_candidates}))
    actual |= {"own_sets": metadata["own_sets"]}
    differing = [key for key in expected | actual if expected.get(key, ...) != actual.get(key, ...)]
    if differing or entry.fingerprints != metadata["fingerprints"]:
        keys = listing(differing) or "their fingerprints"
        raise InputError(f"{path} is not the run that bench.json lists: they differ in {keys}.")
    identity = tuple(actual[key] for key in ("algo", "data", "q", "seed"))
    if result and (result.algorithm, result.dataset, result.q, result.seed) != identity:
        raise InputError(f"{path} contains the result.json of another run.")


@dataclass(frozen=True)
class SeedResult:
    entry: ManifestEntry
    runs: list[StoredRun]
    """The trials of a search, in order, or the single run."""

    @classmethod
    def read(cls, parent: Path, entry: ManifestEntry) -> Self:
        names = enumerate(entry.directory_names)
        return cls(entry, [StoredRun.read(parent / name, entry, index) for index, name in names])

    @property
    def seed(self) -> int:
        return int(self.entry.settings["seed"])

    @property
    def planned_at(self) -> float:
        """The Unix time of the latest launch or, if none was recorded, of the first run's start."""
        return self.entry.planned_at or self.runs[0].started_at or 0

    @property
    def diverged_trial_count(self) -> int:
        return sum(run.has_diverged for run in self.runs) if self.entry.search else 0

    @property
    def has_search_diverged(self) -> bool:
        """Whether every trial diverged."""
        return self.diverged_trial_count == len(self.runs)

    @cached_property
    def best_trial_index(self) -> int | None:
        """The first trial with the highest validation score, or None until all have ended."""
        finished = [index for index, run in enumerate(self.runs) if run.is_done]
        if not finished or len(finished) + self.diverged_trial_count < len(self.runs):
            return None
        return max(finished, key=lambda index: self.get_validation_score(index) or 0)

    def get_validation_score(self, trial_index: int) -> float | None:
        """Return a finished trial's value of the metric that the setting `select` names."""
        metric = CRITERION_METRICS.get(str(self.entry.settings.get("select")))
        return getattr(self.runs[trial_index].result, metric) if metric else None

    @property
    def is_done(self) -> bool:
        return self.best_trial_index is not None

    @property
    def best_run(self) -> StoredRun:
        """The best trial or, until there is one, the first run."""
        return self.runs[self.best_trial_index or 0]

    @property
    def train_seconds(self) -> float:
        """The total training time of all runs, including diverged trials."""
        results = {run.name: run.result for run in self.runs}  # Equal trials share a directory.
        return sum(result.train_seconds for result in results.values() if result)
