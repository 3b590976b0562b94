"""Discovery of the runs below a directory, including planned runs that have not started."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from wsl_core.errors import InputError
from wsl_core.formatting import as_path
from wsl_core.plugins.specs import Cell
from wsl_core.results.seed_results import SeedResult
from wsl_core.storage.manifest import ManifestEntry, read_manifest
from wsl_core.storage.run_directory import RunDirectory

log = logging.getLogger("wsl")


def load_seed_results(directories: Sequence[str | Path]) -> list[SeedResult]:
    """Read every run in or below `directories`, logging a warning for each unreadable one."""
    entries: dict[tuple[Path, tuple[str, ...]], ManifestEntry] = {}
    scan_errors: list[str] = []
    for directory in directories:
        errors: list[str] = []
        found = list(_find_entries(Path(os.path.realpath(as_path(directory))), errors))
        if not found:
            raise InputError(" ".join([f"There is no run in {directory}.", *errors[:1]]))
        for parent, entry in found:
            entries.setdefault((parent, entry.key), entry)
        scan_errors += errors
    results = [SeedResult.read(parent, entry) for (parent, _), entry in entries.items()]
    read_errors = [run.read_error for result in results for run in result.runs]
    if read_errors and all(read_errors):
        raise InputError(read_errors[0])
    for error in dict.fromkeys(filter(None, [*scan_errors, *read_errors])):
        log.warning("Skipped: %s", error)
    return results


def _find_entries(root: Path, errors: list[str]) -> Iterator[tuple[Path, ManifestEntry]]:
    """Yield each run's parent directory and entry, and append unreadable paths to `errors`."""
    listed_runs: set[Path] = set()

    def record_error(error: OSError) -> None:
        errors.append(f"Cannot read {error.filename}: {error.strerror}.")

    for directory, subdirectory_names, _ in root.walk(on_error=record_error):
        subdirectory_names[:] = sorted(n for n in subdirectory_names if not n.startswith("."))
        try:
            for entry in read_manifest(directory):
                listed_runs.update(directory / name for name in entry.directory_names)
                yield directory, entry
        except InputError as error:
            # Without the manifest, the trials of a search would be reported as independent runs.
            if any(_is_run_directory(directory / name) for name in subdirectory_names):
                raise
            errors.append(str(error))
        if directory not in listed_runs and _is_run_directory(directory):
            try:
                metadata = RunDirectory(directory).read_metadata()
            except InputError as error:
                errors.append(str(error))
                continue
            yield directory.parent, ManifestEntry.from_metadata(directory.name, metadata, Cell({}))


def _is_run_directory(directory: Path) -> bool:
    """Require two of a run's three JSON files, so that a run with one missing is still found."""
    names = ("config.json", "metrics.jsonl", "result.json")
    return sum(os.path.lexists(directory / name) for name in names) > 1
