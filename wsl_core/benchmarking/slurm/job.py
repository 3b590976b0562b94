"""One job of the array. It trains in a worker process, so that a crash loses only one run."""

import signal
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from submitit.core.utils import DelayedSubmission

from wsl_core.benchmarking.tasks import RunTask
from wsl_core.errors import InputError
from wsl_core.storage.files import write_atomically


@dataclass(frozen=True)
class ArrayJob:
    tasks: Sequence[RunTask]
    error_paths: dict[Path, Path]
    """The file for each run's error message, by run directory."""
    device: str
    thread_count: int
    data_dir: str | Path | None

    def __call__(self) -> None:
        # These slow imports follow submitit's signal handlers; an earlier preemption is fatal.
        from wsl_core.benchmarking.workers import allocate_slots, dispatch_runs
        from wsl_core.device import find_device

        # Skip the runs that failed before this job was requeued.
        tasks = [task for task in self.tasks if not self.error_paths[task.directory].exists()]
        try:
            (slot,) = allocate_slots(find_device(self.device), run_count=1, worker_count=1)
        except InputError as error:
            for task in tasks:
                self._write_error(task.directory, str(error))
            return
        # Slurm may signal every process of the job. This one handles it, then stops the worker.
        preemption_signals = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
        slot = replace(slot, thread_count=self.thread_count, blocked_signals=preemption_signals)
        with closing(dispatch_runs(tasks, [slot], self.data_dir)) as events:
            for event in events:
                if event.error:
                    self._write_error(event.directory, event.error)

    def _write_error(self, run_directory: Path, error: str) -> None:
        write_atomically(self.error_paths[run_directory], error.encode(errors="replace"))

    def checkpoint(self) -> DelayedSubmission:
        """Return the job for submitit to requeue. Each run resumes from its own checkpoint."""
        return DelayedSubmission(self)
