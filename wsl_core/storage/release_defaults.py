"""Detects output directories from before 0.3.0, whose runs resume with that release's defaults."""

from contextlib import suppress
from pathlib import Path

from wsl_core.errors import InputError
from wsl_core.formatting import as_path
from wsl_core.storage.run_directory import RunDirectory

DEFAULT_PARENT = Path("runs")
RELEASE_OVERRIDES = {"defaults": "0.2"}


def get_release_overrides(output_directory: str | Path | None) -> dict[str, str]:
    """Return `defaults=0.2` if the run or benchmark directory holds a run of 0.2.0 or earlier."""
    if not output_directory:
        return {}
    root = as_path(output_directory)
    run_paths = (root, *(path.parent for path in root.glob("*/config.json")))
    return RELEASE_OVERRIDES if any(map(_is_release_run, run_paths)) else {}


def list_unfinished_release_runs() -> list[Path]:
    """List the default run directories that hold a checkpoint of 0.2.0 or earlier."""
    run_paths = (path.parent for path in DEFAULT_PARENT.glob("*/checkpoint.pt"))
    return list(filter(_is_release_run, run_paths))


def _is_release_run(path: Path) -> bool:
    """Return whether `path` is a run with no code hashes, which later releases always record."""
    with suppress(InputError):  # A missing or corrupt file is reported when it is used.
        return not RunDirectory(path).read_metadata()["code"]
    return False
