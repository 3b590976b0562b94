"""`bench`: run a grid to completion, or resume an earlier launch."""

import hashlib
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from wsl_core.benchmarking.grid import GridSize, expand_grid
from wsl_core.benchmarking.planning import Planner, plan_grid
from wsl_core.benchmarking.slurm.cluster import Cluster
from wsl_core.benchmarking.slurm.queue import JobQueue
from wsl_core.benchmarking.workers import allocate_slots, dispatch_runs
from wsl_core.device import find_device
from wsl_core.errors import InputError
from wsl_core.formatting import as_path, count
from wsl_core.monitor import BenchMonitor
from wsl_core.plugins.options import parse_options
from wsl_core.report.summary import Report, build_report
from wsl_core.results.seed_results import SeedResult, is_divergence_message
from wsl_core.storage.files import lock_directory
from wsl_core.storage.manifest import ManifestEntry, update_manifest, validate_benchmark_directory
from wsl_core.storage.release_defaults import (
    DEFAULT_PARENT,
    RELEASE_OVERRIDES,
    get_release_overrides,
)


@dataclass(frozen=True)
class BenchResult:
    """The outcome of `bench`.

    Attributes:
        folder: The benchmark directory.
        report: The report of this grid's runs. `folder` may also contain other runs.
        failures: The error message of each unfinished run, by directory name. A diverged trial
            is included only if every trial of its search diverged.
    """

    folder: Path
    report: Report
    failures: dict[str, str]


def bench(
    benchmark: str | None = None,
    *,
    seeds: int | None = None,
    trials: int | None = None,
    workers: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    data_dir: str | Path | None = None,
    device: str = "auto",
    monitor: BenchMonitor | None = None,
    **settings: Any,
) -> BenchResult:
    """Run a named benchmark or a grid, as `wsl bench` does, reusing finished runs.

    Without `slurm`, the runs train in spawned processes, so a script must call this function
    under `if __name__ == "__main__":`.

    Args:
        benchmark: A name from `wsl list benchmarks`, or None for a grid of `settings`.
        seeds: The number of runs per cell. Defaults to the benchmark's, or 1.
        trials: The number of configurations to try per cell and seed. The setting `select`
            chooses among them.
        workers: The number of concurrent runs. Defaults to one per GPU, or one per CPU core.
        slurm: The options of `--slurm`. If given, the runs are submitted as a job array.
        out: The benchmark directory. Defaults to a subdirectory of `runs`.
        data_dir: The directory of downloaded datasets.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        monitor: Receives progress callbacks.
        **settings: The settings of `run`. Each list is an axis of the grid, as in
            `bench(algo=["crosel", "cc"], data="digits", q=[0.3, 0.5], seeds=5)`.

    Returns:
        The benchmark directory, the report, and the errors of failed runs.

    Raises:
        InputError: A setting, a dataset or `out` is invalid. A failed run raises nothing.
    """
    out = out or (DEFAULT_PARENT / benchmark if benchmark else None)
    jobs = expand_grid(benchmark, get_release_overrides(out) | settings, seeds, trials)
    workers = parse_options(GridSize, {"workers": workers}).workers
    cluster = None if slurm is None else Cluster(slurm, device, data_dir, workers)
    local_device = find_device("cpu" if cluster else device)
    planner = Planner(data_dir, local_device, bool(cluster and cluster.has_gpu))
    grid = plan_grid(jobs, planner)
    directory = as_path(out) if out else DEFAULT_PARENT / _get_default_name(grid.entries)
    release_paths = filter(get_release_overrides, DEFAULT_PARENT.glob("bench-*"))
    if not (out or directory.exists()) and (paths := set(release_paths)):
        with suppress(InputError):  # Continue this grid if an earlier release started it.
            jobs = expand_grid(benchmark, RELEASE_OVERRIDES | settings, seeds, trials)
            release_grid = plan_grid(jobs, planner)
            if (path := DEFAULT_PARENT / _get_default_name(release_grid.entries)) in paths:
                grid, directory = release_grid, path
    monitor = BenchMonitor() if monitor is None else monitor
    validate_benchmark_directory(directory, grid.entries)
    with lock_directory(directory):
        tasks, entries = grid.assign_directories(directory)
        planned_at = time.time()
        update_manifest(directory, [replace(entry, planned_at=planned_at) for entry in entries])
        trial_names = {name for e in entries if e.search for name in e.directory_names}
        runs = {run.name: run for e in entries for run in SeedResult.read(directory, e).runs}
        failures = {name: run.read_error for name, run in runs.items() if run.read_error}
        # A diverged trial is not retried, because it would diverge again.
        finished_names = {
            name
            for name, run in runs.items()
            if run.is_done or (run.has_diverged and name in trial_names)
        }
        skipped_names = finished_names | failures.keys()
        tasks = [task for task in tasks if task.directory.name not in skipped_names]
        queue = JobQueue(directory, has_pending_runs=bool(tasks))
        if cluster:
            worker_names, events = [cluster.name], cluster.dispatch_runs(tasks, queue)
        else:
            queue.check_empty()
            # Sized for the full grid, so that a relaunch gives each run the same thread count.
            slots = allocate_slots(local_device, len(runs), workers)
            worker_names = [f"{s.device} with {count(s.thread_count, 'thread')}" for s in slots]
            events = dispatch_runs(tasks, slots, data_dir)
        monitor.begin(directory, len(runs), len(finished_names), worker_names)
        for name, error in failures.items():
            monitor.run_end(directory / name, error)
        with closing(events):
            for event in events:
                if not event.has_ended:
                    monitor.advance(event.directory, event.completed_fraction)
                elif event.directory.name in trial_names and is_divergence_message(event.error):
                    monitor.trial_lost(event.directory)
                else:
                    if event.error:
                        failures[event.directory.name] = event.error
                    monitor.run_end(event.directory, event.error)
    results = [SeedResult.read(directory, entry) for entry in entries]
    for result in results:
        failures |= {run.name: run.read_error for run in result.runs if run.read_error}
        if result.has_search_diverged:
            failures[result.entry.directory_name] = "Every trial of its search diverged."
    return BenchResult(directory, build_report(results), failures)


def describe_failures(result: BenchResult) -> list[str]:
    """Return one message, with a count and a fix, for each category of failure in `result`."""
    seed_results = [seed for cell in result.report.cells for seed in cell.seed_results]
    diverged_search_count = sum(seed.has_search_diverged for seed in seed_results)
    corrupt_count = len({run.name for seed in seed_results for run in seed.runs if run.read_error})
    failed_count = len(result.failures) - diverged_search_count - corrupt_count
    messages = []
    if diverged_search_count:
        seeds = count(diverged_search_count, "seed")
        messages.append(f"Every trial diverged for {seeds}. Try a lower --lr.")
    if corrupt_count:
        runs = count(corrupt_count, "run")
        messages.append(f"{runs} cannot be read. Delete the directories named above.")
    if failed_count > 0:
        messages.append(f"{count(failed_count, 'run')} failed. Repeat the command to retry.")
    return messages


def _get_default_name(entries: Sequence[ManifestEntry]) -> str:
    """Return a directory name that is independent of the seed and trial counts.

    A launch with more seeds or trials therefore reuses the finished runs.
    """
    cell_keys = sorted({replace(entry, search=None).get_cell_key() for entry in entries})
    return f"bench-{hashlib.sha256(repr(cell_keys).encode()).hexdigest()[:8]}"
