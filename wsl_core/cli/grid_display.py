"""A benchmark's progress: live bars on a terminal, and one line per ended run."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self, override

from rich.progress import (
    BarColumn,
    Progress,
    ProgressColumn,
    Task,
    TaskID,
    TaskProgressColumn,
    TextColumn,
)
from rich.table import Column
from rich.text import Text

from wsl_core.cli.console import print_message, stderr
from wsl_core.config.schema import CRITERION_METRICS
from wsl_core.formatting import format_duration, format_percent
from wsl_core.monitor import BenchMonitor
from wsl_core.storage.run_directory import RunDirectory


class RemainingTimeColumn(ProgressColumn):
    """Replaces rich's column, whose window of 1,000 updates measures only the latest run."""

    def __init__(self, estimate_seconds: Callable[[Task], float]) -> None:
        super().__init__(Column(no_wrap=True))
        self.estimate_seconds = estimate_seconds

    @override
    def render(self, task: Task) -> Text:
        seconds = self.estimate_seconds(task)
        return Text(f"{format_duration(seconds)} left" if seconds else "", "progress.remaining")


def _extrapolate_remaining_seconds(task: Task) -> float:
    """Extrapolate from the mean speed since the task's `baseline`. Return 0 if it is unknown."""
    start_time, start_progress = task.fields["baseline"]
    if task.remaining is None or task.completed <= start_progress:
        return 0
    elapsed = task.get_time() - start_time
    return float(elapsed * task.remaining / (task.completed - start_progress))


class GridDisplay(BenchMonitor):
    def __init__(self) -> None:
        self.progress = Progress(
            TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold")),
            BarColumn(min(40, stderr.width // 6)),
            TaskProgressColumn(),
            RemainingTimeColumn(self._estimate_remaining_seconds),
            console=stderr,
            transient=True,
            disable=not stderr.is_interactive,
            refresh_per_second=2,
        )
        self.run_count = self.ended_count = 0
        self.has_run_ended = False
        self.run_tasks: dict[Path, TaskID] = {}
        self.completed_fractions: dict[Path, float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.progress.live.is_started:
            self.progress.stop()

    @override
    def begin(self, folder: Path, runs: int, finished: int, workers: Sequence[str]) -> None:
        self.run_count, self.ended_count = runs, finished
        already_done = f", of which {finished} are done already" if finished else ""
        worker_counts = (f"{number} × {name}" for name, number in Counter(workers).items())
        print_message(f"Output   {folder}")
        print_message(f"Runs     {runs}{already_done}")
        print_message(f"Workers  {', '.join(worker_counts)}")
        baseline = self.progress.get_time(), finished
        self.grid_task = self.progress.add_task("", total=runs, baseline=baseline)
        self._update_grid_task()
        self.progress.start()

    @override
    def advance(self, run: Path, share: float) -> None:
        self.completed_fractions[run] = share
        if run not in self.run_tasks:
            now, name = self.progress.get_time(), f"  {run.name}"
            self.run_tasks[run] = self.progress.add_task(name, total=1, baseline=(now, share))
            if (
                not self.has_run_ended
            ):  # Progress restored from checkpoints must not count as speed.
                self.progress.update(self.grid_task, baseline=(now, self.completed_runs))
        self.progress.update(self.run_tasks[run], completed=share)
        self._update_grid_task()

    @override
    def run_end(self, run: Path, error: str | None) -> None:
        prefix, directory = self._record_run_end(run), RunDirectory(run)
        if error:
            for line in f"{prefix}  failed: {error}".splitlines():
                print_message(line, "red")
        elif result := directory.read_result():
            criterion = directory.read_metadata()["settings"].get("select")
            # With a criterion, test scores are hidden so that they cannot influence tuning.
            if criterion in CRITERION_METRICS:
                validation_score = getattr(result, CRITERION_METRICS[criterion])
                prefix += f"  {criterion} {format_percent(validation_score)}"
            elif result.test_accuracy is not None:
                prefix += f"  {format_percent(result.test_accuracy)}"
            print_message(f"{prefix}  {format_duration(result.train_seconds)}")

    @override
    def trial_lost(self, run: Path) -> None:
        print_message(f"{self._record_run_end(run)}  diverged; the search continues", "yellow")

    def _record_run_end(self, run: Path) -> str:
        """Remove the run's progress bar, count the run, and return the prefix of its line."""
        if run in self.run_tasks:
            self.progress.remove_task(self.run_tasks.pop(run))
            del self.completed_fractions[run]
            self.has_run_ended = True
        self.ended_count += 1
        self._update_grid_task()
        return f"[{self.ended_count}/{self.run_count}] {run.name}"

    @property
    def completed_runs(self) -> float:
        """The number of ended runs, plus the completed fraction of each active run."""
        return self.ended_count + sum(self.completed_fractions.values())

    def _estimate_remaining_seconds(self, task: Task) -> float:
        """Estimate the time left for `task`. The grid takes at least as long as any active run."""
        tasks = self.progress.tasks if task.id == self.grid_task else [task]
        return max(map(_extrapolate_remaining_seconds, tasks))

    def _update_grid_task(self) -> None:
        description = f"{self.ended_count} of {self.run_count} runs"
        self.progress.update(self.grid_task, completed=self.completed_runs, description=description)
