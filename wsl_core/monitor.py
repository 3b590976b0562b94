"""Progress callbacks for a run or a benchmark."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


class Monitor:
    """Receives the progress of `run`. Every method does nothing unless it is overridden."""

    def planned(self, folder: Path, config: Mapping[str, Any]) -> None:
        """Called once the data is loaded and the settings are resolved.

        Args:
            folder: The run directory.
            config: The contents of its `config.json`.
        """

    def begin(self, epochs_done: int) -> None:
        """Called before training starts, or resumes after `epochs_done` epochs."""

    def advance(self, epochs_done: float, rows_per_second: float, seconds_left: float) -> None:
        """Called a few times a second with the progress, throughput and remaining time."""

    def epoch_end(self, record: Mapping[str, Any]) -> None:
        """Called after each epoch with its `record`, a line of `metrics.jsonl`."""


class BenchMonitor:
    """Receives the progress of `bench`. Every method does nothing unless it is overridden."""

    def begin(self, folder: Path, runs: int, finished: int, workers: Sequence[str]) -> None:
        """Called before the first run starts.

        Args:
            folder: The benchmark directory.
            runs: The total number of runs.
            finished: The number of runs that an earlier launch completed.
            workers: A description of each worker.
        """

    def advance(self, run: Path, share: float) -> None:
        """Called when the run in directory `run` has completed the fraction `share`."""

    def run_end(self, run: Path, error: str | None) -> None:
        """Called when the run in directory `run` finishes, or fails with the message `error`."""

    def trial_lost(self, run: Path) -> None:
        """Called instead of `run_end` when a search trial diverges. The search continues."""
