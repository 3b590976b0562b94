"""Validation of every run of a grid against its dataset, before any run trains."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from wsl_core.benchmarking.grid import Job, reject_unused_options
from wsl_core.benchmarking.search import build_search_space, format_range, sample_trial
from wsl_core.benchmarking.tasks import RunTask
from wsl_core.config.overrides import ConfigOverrides
from wsl_core.config.resolve import resolve_config
from wsl_core.config.run_config import Component, RunConfig
from wsl_core.config.schema import ComponentConfig
from wsl_core.config.validation import NEURAL_ONLY_KEYS
from wsl_core.data import loading
from wsl_core.data.dataset import Dataset
from wsl_core.errors import InputError
from wsl_core.experiment.metadata import choose_run_directory, get_directory_name
from wsl_core.experiment.pipeline import Pipeline
from wsl_core.experiment.plan import RunPlan
from wsl_core.plugins.specs import DatasetSpec
from wsl_core.storage.manifest import ManifestEntry, Search, Trial

NEURAL_KEYS = NEURAL_ONLY_KEYS | {"backbone", "precision"}


class Planner:
    """Creates run plans, loading each dataset once."""

    def __init__(
        self, data_dir: str | Path | None, device: torch.device, has_remote_gpu: bool = False
    ) -> None:
        """Set `has_remote_gpu` if the runs will train on another machine's GPU."""
        self.data_dir, self.device, self.has_remote_gpu = data_dir, device, has_remote_gpu
        self._datasets: dict[str, tuple[Component[DatasetSpec], Dataset]] = {}

    def create_plan(
        self, overrides: ConfigOverrides, optional_keys: frozenset[str] = frozenset()
    ) -> RunPlan:
        if self.has_remote_gpu:
            recipe = self.resolve_config(overrides, optional_keys).recipe
            overrides = overrides | {"recipe": recipe.name}
        return RunPlan.create(overrides, *self._load_dataset(overrides), self.device, optional_keys)

    def resolve_config(
        self, overrides: ConfigOverrides, optional_keys: frozenset[str] = frozenset()
    ) -> RunConfig:
        source, dataset = self._load_dataset(overrides)
        return resolve_config(
            overrides | {"data": source.name},
            source,
            dataset.stats,
            gpu=self.device.type == "cuda" or self.has_remote_gpu,
            optional=optional_keys,
        )

    def _load_dataset(self, overrides: ConfigOverrides) -> tuple[Component[DatasetSpec], Dataset]:
        key = loading.get_dataset_key(overrides)
        if key not in self._datasets:
            self._datasets[key] = loading.load_dataset(overrides, self.data_dir)
        return self._datasets[key]


@dataclass
class GridPlan:
    """The validated runs of a grid, under their default directory names."""

    runs: dict[str, tuple[ConfigOverrides, dict[str, Any]]] = field(default_factory=dict)
    """The overrides and the metadata of each distinct run."""
    entries: list[ManifestEntry] = field(default_factory=list)
    """One entry per cell and seed."""

    def add_run(self, overrides: ConfigOverrides, metadata: dict[str, Any]) -> str:
        """Register a run unless it is a duplicate, and return its default directory name."""
        self.runs.setdefault(name := get_directory_name(metadata), (overrides, metadata))
        return name

    def assign_directories(self, parent: Path) -> tuple[list[RunTask], list[ManifestEntry]]:
        """Return the tasks and entries, avoiding directories that hold runs of other code."""
        tasks = {
            name: RunTask(overrides, choose_run_directory(parent, metadata), metadata["code"])
            for name, (overrides, metadata) in self.runs.items()
        }

        def rename_directory[T: (ManifestEntry, Trial)](item: T) -> T:
            return replace(item, directory_name=tasks[item.directory_name].directory.name)

        entries = []
        for entry in map(rename_directory, self.entries):
            if entry.search:
                trials = [rename_directory(trial) for trial in entry.search.trials]
                entry = replace(entry, search=replace(entry.search, trials=trials))
            entries.append(entry)
        return list(tasks.values()), entries


def plan_grid(jobs: Sequence[Job], planner: Planner) -> GridPlan:
    """Validate `jobs` and list their distinct runs.

    A component's option, or a neural setting, applies only to the runs that use it; one must.
    """
    optional_keys = frozenset(
        key for job in jobs for key in job.overrides if "." in key or key in NEURAL_KEYS
    )
    unused_keys, validated_networks, entry_keys = set(optional_keys), set(), set()
    grid = GridPlan()
    for job in jobs:
        plan = planner.create_plan(job.overrides, optional_keys)
        config, settings = plan.config, plan.metadata["settings"]
        unused_keys -= settings.keys()
        model = config.neural.backbone if config.neural else config.algorithm
        network_key = repr((model, config.frozen_backbone, settings["data"]))
        # Extracting frozen features is too expensive for a login node.
        is_deferred = planner.has_remote_gpu and config.frozen_backbone
        if network_key not in validated_networks and not is_deferred:
            validated_networks.add(network_key)
            Pipeline(plan)  # Rejects an unsuitable backbone or learner, and caches frozen features.
            torch.cuda.empty_cache()
        inapplicable_keys = optional_keys - settings.keys()
        overrides = {k: v for k, v in job.overrides.items() if k not in inapplicable_keys}
        overrides["recipe"] = config.recipe.name  # The default depends on the worker's device.
        if config.neural:  # No report uses the confidence, and calibrating takes seconds per run.
            overrides.setdefault("calibrate", False)
        directory_name = grid.add_run(overrides, plan.metadata)
        entry = ManifestEntry.from_metadata(directory_name, plan.metadata, job.cell)
        requested = job.overrides.get("algo", ComponentConfig.algo)
        if entry.label is None and requested != config.algorithm.name:
            entry = replace(entry, label=f"{requested}: {config.algorithm.name}")
        if job.trial_count:
            search = _plan_search(job.trial_count, overrides, plan, planner, grid)
            entry = replace(entry, search=search)
        if entry.key not in entry_keys:
            entry_keys.add(entry.key)
            grid.entries.append(entry)
    reject_unused_options(unused_keys)
    searches = [e.search for e in grid.entries if e.search and len(e.search.trials) > 1]
    if searches and not any(search.space for search in searches):
        if all("learner" in metadata for _, metadata in grid.runs.values()):
            raise InputError(
                "--trials has nothing to search: the learners of this grid have no search space, "
                "or it is pinned. Leave out --trials, or add a neural algorithm."
            )
        raise InputError("Every setting that --trials would search is pinned. Leave one unset.")
    return grid


def _plan_search(
    trial_count: int,
    overrides: ConfigOverrides,
    default_plan: RunPlan,
    planner: Planner,
    grid: GridPlan,
) -> Search:
    """Sample the trials of one search and add their runs to `grid`. Trial 0 is `default_plan`.

    All trials share their rows and candidate sets, so only their settings are resolved again.
    """
    default_config = default_plan.config
    space, trials = build_search_space(default_config, overrides), []
    for index in range(trial_count):
        sampled = sample_trial(space, default_config.seed, index) if index else {}
        try:
            config = planner.resolve_config(overrides | sampled)
        except InputError as error:
            algorithm = default_config.algorithm.name
            raise InputError(f"The search space of {algorithm} is invalid: {error}") from None
        settings, unhashed_keys = config.to_flat_dict(), config.get_unhashed_keys()
        metadata = default_plan.metadata | {"settings": settings, "neutral": unhashed_keys}
        values = {key: settings[key] for key in space if key in settings}
        trials.append(Trial(grid.add_run(overrides | sampled, metadata), values))
    ranges = {key: format_range(values) for key, values in space.items()}
    neural = default_config.neural
    return Search(ranges, trials, neural.training.steps if neural else None)
