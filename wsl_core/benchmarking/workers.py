"""Long-lived worker processes. A worker that fails or dies loses one run and is restarted."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, override

import joblib
import torch

from wsl_core.benchmarking.planning import Planner
from wsl_core.benchmarking.tasks import RunEvent, RunTask
from wsl_core.errors import WslError
from wsl_core.experiment.metadata import get_directory_name
from wsl_core.experiment.runner import execute_run
from wsl_core.monitor import Monitor
from wsl_core.results.seed_results import is_divergence_message
from wsl_core.storage.run_directory import RunDirectory
from wsl_core.storage.run_identity import list_changed_code


@dataclass(frozen=True)
class WorkerSlot:
    """The resources of one worker."""

    device: torch.device
    thread_count: int
    blocked_signals: tuple[signal.Signals, ...] = ()
    """Signals other than SIGINT that only the parent process handles."""


def allocate_slots(
    device: torch.device, run_count: int, worker_count: int | None
) -> list[WorkerSlot]:
    """Divide the GPUs and CPU cores among workers: by default one per GPU, or one per core."""
    # joblib respects cgroup limits and affinity. Threads that share a physical core are slow.
    core_count = joblib.cpu_count(only_physical_cores=True)
    devices = [device]
    if device.type == "cuda" and device.index is None:
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    default_count = core_count if device.type == "cpu" else len(devices)
    slot_count = min(run_count, worker_count or default_count)
    omp_threads = os.environ.get("OMP_NUM_THREADS", "")
    max_threads = int(omp_threads) if omp_threads.isdecimal() else core_count
    thread_count = max(1, min(core_count // slot_count, max_threads))
    return [WorkerSlot(devices[index % len(devices)], thread_count) for index in range(slot_count)]


def dispatch_runs(
    tasks: Sequence[RunTask], slots: Sequence[WorkerSlot], data_dir: str | Path | None
) -> Generator[RunEvent]:
    """Run `tasks` on one worker per slot, and yield their events. Closing stops the workers."""
    pending = deque(tasks)
    workers = [Worker(slot, data_dir) for slot in slots[: len(tasks)]]
    try:
        for worker in workers:
            worker.submit_run(pending.popleft())
        while busy := {worker.pipe: worker for worker in workers if worker.task}:
            for worker in [busy[pipe] for pipe in wait(list(busy))]:  # type: ignore[index]
                event = worker.receive_event()
                if event.has_ended and pending:
                    worker.submit_run(pending.popleft())
                yield event
    finally:
        for worker in workers:
            worker.stop_process()


class Worker:
    """The parent's handle on a worker process, which is spawned on demand."""

    def __init__(self, slot: WorkerSlot, data_dir: str | Path | None) -> None:
        self.slot, self.data_dir = slot, data_dir
        self.task: RunTask | None = None
        self.process: BaseProcess | None = None

    def submit_run(self, task: RunTask) -> None:
        if not (self.process and self.process.is_alive()):
            # KeyboardInterrupt is raised only in the main thread, so it cannot abort this spawn.
            with ThreadPoolExecutor(1) as executor:
                executor.submit(self._start_process).result()
        self.task = task
        with suppress(OSError):  # If the process has just died, `receive_event` reports it.
            self.pipe.send(task)

    def _start_process(self) -> None:
        """Spawn the worker with SIGINT and `slot.blocked_signals` blocked.

        The process inherits this thread's signal mask.
        """
        if sys.platform != "win32":
            resource_tracker.ensure_running()  # Starting the tracker later would unblock them.
            signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, *self.slot.blocked_signals))
        context = multiprocessing.get_context("spawn")  # CUDA and OpenMP are not fork-safe.
        self.pipe, child_pipe = context.Pipe()
        process = context.Process(
            target=_run_worker_loop, args=(child_pipe, self.slot, self.data_dir)
        )
        process.start()
        self.process = process
        child_pipe.close()

    def receive_event(self) -> RunEvent:
        """Wait for the current run's next event. The death of the process is a failed run."""
        assert self.task
        assert self.process
        try:
            event: RunEvent = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            error = f"The worker process died with exit code {self.process.exitcode}."
            if self.process.exitcode == -9:
                error += " If memory ran out, lower --workers or --batch-size."
            event = RunEvent(self.task.directory, has_ended=True, error=error)
        if event.has_ended:
            self.task = None
        if event.error and not is_divergence_message(event.error):
            self.stop_process()  # A failure can corrupt the CUDA context or leak GPU memory.
        return event

    def stop_process(self) -> None:
        if self.process:
            self.process.kill()  # Always safe, because run files are written atomically.
            self.process.join()


def _run_worker_loop(
    pipe: "Connection[Any, Any]", slot: WorkerSlot, data_dir: str | Path | None
) -> None:
    """Execute the tasks received on `pipe` until it closes. This is a worker's entry point."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    logging.getLogger("wsl").setLevel(logging.ERROR)  # The parent has logged dataset warnings.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(slot.thread_count)
    if slot.device.type == "cuda":
        torch.cuda.set_device(slot.device)
    planner = Planner(data_dir, slot.device)
    with suppress(EOFError, OSError):  # The parent has exited.
        while True:
            task = pipe.recv()
            error = execute_task(planner, task, pipe.send)
            pipe.send(RunEvent(task.directory, has_ended=True, error=error))


def execute_task(
    planner: Planner, task: RunTask, send_event: Callable[[RunEvent], None]
) -> str | None:
    """Train the run of `task`. Return its error message, or None on success."""
    try:
        plan = planner.create_plan(task.overrides)
        # This process has read the code and the data again, possibly after an edit.
        has_same_digest = task.directory.name.startswith(get_directory_name(plan.metadata))
        changed_code = list_changed_code(plan.metadata | {"code": task.code}, plan.metadata)
        if changed_code or not has_same_digest:
            return "The run's code, data or candidate sets have changed since the launch."
        epoch_count = plan.config.neural.training.epochs if plan.config.neural else 1
        monitor = ProgressForwarder(send_event, task.directory, epoch_count)
        execute_run(plan, RunDirectory(task.directory), monitor)
    except WslError as error:
        return str(error)
    except Exception as error:
        return "".join(traceback.format_exception(error)).strip()
    return None


def _exit_with_parent() -> None:
    """Exit when the parent does. An orphan would hold its run's lock and block a relaunch."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


@dataclass
class ProgressForwarder(Monitor):
    """Sends a run's progress to the parent process."""

    send_event: Callable[[RunEvent], None]
    directory: Path
    epoch_count: int

    @override
    def advance(self, epochs_done: float, rows_per_second: float, seconds_left: float) -> None:
        self.send_event(RunEvent(self.directory, epochs_done / self.epoch_count))
