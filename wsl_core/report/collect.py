"""`load_report`: the report of the runs below some directories."""

from pathlib import Path

from wsl_core.report.summary import Report, build_report
from wsl_core.results.discovery import load_seed_results


def load_report(*folders: str | Path) -> Report:
    """Summarize every run in or below `folders`, as `wsl report` does.

    A corrupt run counts as unfinished, and a warning is logged.

    Args:
        *folders: Run directories, benchmark directories, or their ancestors.

    Returns:
        A report with one table per dataset and candidate generator.

    Raises:
        InputError: A directory contains no run, every run is corrupt, or a `bench.json` is.
    """
    return build_report(load_seed_results(folders))
