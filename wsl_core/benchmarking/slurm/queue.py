"""`slurm/jobs.json`: a benchmark's active jobs, so that a relaunch submits no run twice."""

import getpass
import os
import subprocess
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from wsl_core.errors import InputError
from wsl_core.storage.files import read_json, write_json


@dataclass(frozen=True)
class SubmittedJob:
    """An element of `jobs.json`. The field names are the file's keys."""

    cluster: str
    id: Annotated[str, msgspec.Meta(pattern=r"^[1-9][0-9]{0,8}(_[0-9]+)?$")]
    """The Slurm job ID, or the process ID of a local job."""
    runs: list[str]
    """The names of the run directories, in training order."""


class JobQueue:
    def __init__(self, benchmark_directory: Path, has_pending_runs: bool) -> None:
        """Load the active jobs. Without pending runs they are irrelevant, and squeue is skipped."""
        self.directory = benchmark_directory / "slurm"
        self._path = self.directory / "jobs.json"
        self._hint = f"If none of its jobs is active, delete {self._path}."
        self.jobs: list[SubmittedJob] = []
        if has_pending_runs and self._path.exists():
            try:
                self.jobs = read_json(self._path, list[SubmittedJob])
                self.remove_ended_jobs()
            except InputError as error:
                raise InputError(f"{str(error).rstrip('.')}. {self._hint}") from None

    def add_jobs(self, jobs: Sequence[SubmittedJob]) -> None:
        self._save_jobs([*self.jobs, *jobs])

    def remove_ended_jobs(self) -> None:
        has_slurm_jobs = any(job.cluster == "slurm" for job in self.jobs)
        slurm_ids = _list_slurm_job_ids() if has_slurm_jobs else set()

        def is_active(job: SubmittedJob) -> bool:
            return job.id in slurm_ids if job.cluster == "slurm" else _is_running(int(job.id))

        self._save_jobs([job for job in self.jobs if is_active(job)])

    def untrack_finished_jobs(self, ended_runs: Set[str]) -> None:
        """Remove the jobs whose runs are all in `ended_runs`, even if they have not exited yet."""
        self._save_jobs([job for job in self.jobs if not ended_runs >= set(job.runs)])

    def check_empty(self) -> None:
        """Raise InputError if any job is queued or running."""
        if self.jobs:
            raise InputError(
                f"{self.directory.parent} still has jobs queued or running. {self._hint} "
                f"Otherwise wait for them with --slurm, or cancel them: {self.cancel_command}"
            )

    @property
    def cancel_command(self) -> str:
        array_ids = dict.fromkeys(job.id.partition("_")[0] for job in self.jobs)
        # submitit's local jobs ignore SIGTERM.
        return " ".join(["scancel" if self.jobs[0].cluster == "slurm" else "kill -INT", *array_ids])

    def get_error_path(self, run_name: str) -> Path:
        """Return the file for a run's error, which can occur before the run directory exists."""
        return self.directory / f"{run_name}.error"

    def get_log_path(self, job: SubmittedJob) -> Path:
        return self.directory / f"{job.id}_0_log.out"

    def _save_jobs(self, jobs: list[SubmittedJob]) -> None:
        if jobs != self.jobs:
            self.jobs = jobs
            write_json(self._path, [asdict(job) for job in jobs])


def _list_slurm_job_ids() -> set[str]:
    """Return the IDs of the user's queued and running jobs, from squeue.

    submitit uses sacct instead, and so waits forever on a cluster without job accounting.
    """
    # A filter such as SQUEUE_PARTITION would hide jobs, and they would be submitted again.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    command = ["squeue", "--noheader", "--all", "--array", "--format=%i", "--user"]
    try:
        process = subprocess.run(
            [*command, getpass.getuser()],
            capture_output=True,
            text=True,
            timeout=120,
            check=True,
            env=environment,
        )
    except (OSError, subprocess.SubprocessError) as error:
        reason = str(getattr(error, "stderr", None) or error).strip()
        raise InputError(f"squeue failed to list the queued jobs: {reason}") from None
    return set(process.stdout.split())


def _is_running(process_id: int) -> bool:
    with suppress(ChildProcessError):
        os.waitpid(process_id, os.WNOHANG)  # Reap a zombie, which `os.kill` would still find.
    try:
        os.kill(process_id, 0)
    except OSError:
        return False
    return True
