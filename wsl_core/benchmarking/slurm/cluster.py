"""Submission of a grid's runs as one job array, and polling of their result files."""

import logging
import math
import os
import re
import shutil
import time
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from wsl_core.benchmarking.slurm.options import (
    build_executor_parameters,
    has_gpu_request,
    parse_slurm_options,
)
from wsl_core.benchmarking.slurm.queue import JobQueue, SubmittedJob
from wsl_core.benchmarking.tasks import RunEvent, RunTask
from wsl_core.errors import InputError
from wsl_core.formatting import count
from wsl_core.storage.run_directory import RunDirectory

log = logging.getLogger("wsl")

POLL_SECONDS = {"slurm": 30.0, "local": 0.2}
GRACE_POLLS = 2
"""Polls to wait after a job ends, because a shared file system may show its files late."""
USER_VARIABLE_PREFIXES = ("SLURM_CONF", "SBATCH_")
"""Environment variables that configure sbatch, and that submitit's `clean_env` also removes."""


class Cluster:
    def __init__(
        self, options: object, device: str, data_dir: str | Path | None, worker_count: int | None
    ) -> None:
        """Validate the `--slurm` `options`. `device` need exist only on the compute nodes."""
        self.options, self.sbatch_flags = parse_slurm_options(options)
        self.data_dir, self.worker_count = data_dir, worker_count
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(device)):
            raise InputError(f"There is no device {device!r}. Choose from: cpu, cuda, cuda:N.")
        if device == "auto":
            device = "cuda" if has_gpu_request(self.options, self.sbatch_flags) else "cpu"
        self.device, self.has_gpu = device, device != "cpu"
        self.name = f"{self.options.cluster} job array on {device}"
        if not find_spec("submitit"):
            raise InputError("--slurm needs submitit: install wsl-toolkit with its slurm extra.")
        missing = [name for name in ("sbatch", "srun", "squeue") if not shutil.which(name)]
        if missing and self.options.cluster == "slurm":
            raise InputError(
                f"This machine has no {missing[0]}. Launch from the cluster's login node, or run "
                "the jobs locally with --slurm cluster=local."
            )

    def dispatch_runs(self, tasks: Sequence[RunTask], queue: JobQueue) -> Generator[RunEvent]:
        """Submit the `tasks` that are not in `queue` yet, and yield an event as each run ends."""
        directories = {task.directory.name: task.directory for task in tasks}
        queued = {name for job in queue.jobs for name in job.runs} & directories.keys()
        if queued:
            log.info("Waiting for %s that an earlier launch submitted.", count(len(queued), "run"))
        if new_tasks := [task for task in tasks if task.directory.name not in queued]:
            queue.add_jobs(self._submit_array(new_tasks, queue))
        try:
            yield from self._poll_runs(directories, queue)
        except (KeyboardInterrupt, GeneratorExit):
            if queue.jobs and self.options.cluster == "slurm":
                log.warning("The jobs are still active. To cancel them: %s", queue.cancel_command)
            raise

    def _submit_array(self, tasks: Sequence[RunTask], queue: JobQueue) -> list[SubmittedJob]:
        import submitit
        from submitit.core.utils import FailedJobError, FailedSubmissionError

        from wsl_core.benchmarking.slurm.job import ArrayJob

        options, is_local = self.options, self.options.cluster == "local"
        path = str(queue.directory.resolve())
        if "%" in path:
            raise InputError(f"Slurm expands the % in {path!r} as a pattern. Choose another --out.")
        if not path.isprintable():  # The path is written into the sbatch script.
            raise InputError(f"The path {path!r} must be one line of text. Choose another --out.")
        tasks = [replace(task, directory=task.directory.absolute()) for task in tasks]
        for task in tasks:
            queue.get_error_path(task.directory.name).unlink(missing_ok=True)
        job_count = min(len(tasks), options.array_size)
        if is_local:  # The local executor starts all jobs at once.
            job_count = min(job_count, self.worker_count or 1)
        jobs = []
        for index in range(job_count):
            job_tasks = tasks[index::job_count]
            error_paths = {t.directory: queue.get_error_path(t.directory.name) for t in job_tasks}
            jobs.append(
                ArrayJob(job_tasks, error_paths, self.device, options.cpus_per_task, self.data_dir)
            )
        executor_cls = submitit.LocalExecutor if is_local else submitit.SlurmExecutor
        # An in-memory Dataset is pickled with its job, and can exceed submitit's limit of 1 GB.
        executor = executor_cls(
            queue.directory, options.max_num_timeout, max_pickle_size_gb=math.inf
        )
        executor.update_parameters(
            **build_executor_parameters(options, self.sbatch_flags, self.worker_count)
        )
        kept = {k: v for k, v in os.environ.items() if k.startswith(USER_VARIABLE_PREFIXES)}
        try:
            with submitit.helpers.clean_env():  # Jobs must not inherit an enclosing allocation.
                os.environ.update(kept)
                job_ids = [job.job_id for job in executor.submit_array(jobs)]
        except (FailedJobError, FailedSubmissionError) as error:
            raise InputError(
                f"sbatch rejected {count(job_count, 'job')}: {' '.join(str(error).split())} "
                "If the array is too large, lower --slurm array_size."
            ) from None
        log.info("Submitted %s. Their logs are in %s.", count(job_count, "job"), queue.directory)
        return [
            SubmittedJob(options.cluster, job_id, [task.directory.name for task in job.tasks])
            for job_id, job in zip(job_ids, jobs, strict=True)
        ]

    def _poll_runs(self, directories: dict[str, Path], queue: JobQueue) -> Generator[RunEvent]:
        """Yield an event as each run ends. Only each job's first pending run can be the next."""
        pending = [(job, deque(n for n in job.runs if n in directories)) for job in queue.jobs]
        missed_polls = {job.id: 0 for job in queue.jobs}
        while pending := [(job, names) for job, names in pending if names]:
            time.sleep(POLL_SECONDS[self.options.cluster])
            try:
                queue.remove_ended_jobs()
            except InputError as error:  # An overloaded Slurm controller must not abort the wait.
                log.warning("%s", error)
            active_ids = {job.id for job in queue.jobs}
            for job, names in pending:
                if job.id not in active_ids:
                    missed_polls[job.id] += 1
                ended_job = job if missed_polls[job.id] > GRACE_POLLS else None
                while names and (event := _read_end_event(directories[names[0]], queue, ended_job)):
                    names.popleft()
                    yield event
        queue.untrack_finished_jobs(directories.keys())


def _read_end_event(
    directory: Path, queue: JobQueue, ended_job: SubmittedJob | None
) -> RunEvent | None:
    """Return the final event of the run in `directory`, or None if the run is still pending."""
    with suppress(InputError):  # A corrupt run must not abort the wait for the others.
        if (result := RunDirectory(directory).read_result()) and result.status == "done":
            return RunEvent(directory, has_ended=True)
    if (error_path := queue.get_error_path(directory.name)).exists():
        return RunEvent(directory, has_ended=True, error=error_path.read_text(encoding="utf-8"))
    if ended_job:
        log_path = queue.get_log_path(ended_job)
        error = f"Job {ended_job.id} ended before the run finished. See {log_path}."
        return RunEvent(directory, has_ended=True, error=error)
    return None
