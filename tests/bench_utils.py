"""Helpers for the benchmark and report tests."""

import csv
import io
import json
from pathlib import Path

from wsl_core.benchmarking import launch
from wsl_core.benchmarking.planning import Planner
from wsl_core.benchmarking.tasks import RunEvent
from wsl_core.benchmarking.workers import execute_task


def patch_workers_in_process(monkeypatch):
    """Train in this process instead of spawning workers. Return the list of trained directories."""
    directories = []

    def dispatch_runs(tasks, slots, data_dir):
        for task in tasks:
            directories.append(task.directory)
            error = execute_task(Planner(data_dir, slots[0].device), task, lambda event: None)
            yield RunEvent(task.directory, has_ended=True, error=error)

    monkeypatch.setattr(launch, "dispatch_runs", dispatch_runs)
    return directories


def edit_json(path, edit):
    """Apply `edit` in place to the contents of a JSON file, and delete the sibling checksums."""
    path = Path(path)
    edit(contents := json.loads(path.read_text()))
    path.write_text(json.dumps(contents))
    path.with_name("checksums.json").unlink(missing_ok=True)


def edit_result(directory, **fields):
    """Overwrite `fields` in a finished run's result."""
    edit_json(Path(directory, "result.json"), lambda result: result.update(fields))


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))
