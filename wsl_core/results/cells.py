"""Aggregation of seed results into cells. Only runs that differ in seed alone are averaged."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from wsl_core.plugins.specs import Published
from wsl_core.results.code_versions import COMPONENT_KEYS, find_changed_hashes, get_version_key
from wsl_core.results.seed_results import SeedResult
from wsl_core.storage.manifest import ManifestEntry, Search


@dataclass(frozen=True)
class MetricSummary:
    mean: float
    std: float | None
    """The sample standard deviation, or None for a single run."""
    count: int
    """The number of values. A finished run has none if its seed held out no labeled row."""


@dataclass(frozen=True, eq=False)
class CellResult:
    """The results of one version of one method on one problem, one per seed."""

    seed_results: list[SeedResult]

    @cached_property
    def entry(self) -> ManifestEntry:
        """The most recently planned entry, which represents the cell."""
        return max(self.seed_results, key=lambda result: result.planned_at).entry

    @cached_property
    def planned_at(self) -> float:
        return max(result.planned_at for result in self.seed_results)

    @cached_property
    def code_versions(self) -> dict[str, ManifestEntry]:
        """One entry per distinct code record. Seeds from different releases have several."""
        return {get_version_key(result.entry): result.entry for result in self.seed_results}

    @cached_property
    def settings(self) -> dict[str, Any]:
        return self.entry.grouping_settings

    @property
    def is_neural(self) -> bool:
        return "epochs" in self.settings  # A learner on frozen features has a backbone too.

    @property
    def criterion(self) -> str:
        """The setting `select`."""
        return str(self.settings.get("select", "last"))

    @property
    def search(self) -> Search | None:
        return self.entry.search

    @property
    def trial_count(self) -> int | None:
        return len(self.search.trials) if self.search else None

    @property
    def is_reference(self) -> bool:
        """Whether the algorithm has its own candidate sets, and so is a bound, not a competitor."""
        return self.entry.has_own_candidates

    @property
    def label(self) -> str:
        labels = filter(None, (result.entry.label for result in self.seed_results))
        return next(labels, str(self.settings["algo"]))

    @property
    def published(self) -> Published | None:
        return next(filter(None, (result.entry.published for result in self.seed_results)), None)

    @cached_property
    def finished_seeds(self) -> list[SeedResult]:
        return [result for result in self.seed_results if result.is_done]

    @property
    def is_complete(self) -> bool:
        return len(self.finished_seeds) == len(self.seed_results)

    def summarize_metric(self, metric: str) -> MetricSummary | None:
        """Summarize the `Result` field `metric` over the finished seeds, if any has a value."""
        results = (seed.best_run.result for seed in self.finished_seeds)
        values = [value for result in results if (value := getattr(result, metric)) is not None]
        if not values:
            return None
        std = statistics.stdev(values) if len(values) > 1 else None
        return MetricSummary(statistics.fmean(values), std, len(values))

    def find_changed_hashes(self, other: "CellResult") -> dict[str, str]:
        """Return this cell's hash of each component of which `other` used a different version."""
        pairs = product(self.code_versions.values(), other.code_versions.values())
        return {key: value for pair in pairs for key, value in find_changed_hashes(*pair).items()}

    def count_seeds(self, metric: str) -> int:
        """Count the seeds with a value of `metric` or, if none has one, the finished seeds."""
        summary = self.summarize_metric(metric)
        return summary.count if summary else len(self.finished_seeds)


def group_into_cells(results: Sequence[SeedResult]) -> list[CellResult]:
    """Group `results` by settings, dataset and code version."""
    return [
        _build_cell(same_code)
        for same_settings in group_by(results, lambda result: result.entry.get_cell_key("code"))
        for same_code in _split_by_code_version(same_settings)
    ]


def group_by_code(cells: Sequence[CellResult]) -> list[list[CellResult]]:
    """Group the cells that have the same components and code hashes."""
    return group_by(
        cells,
        lambda c: (*sorted(c.code_versions), *(str(c.settings.get(k)) for k in COMPONENT_KEYS)),
    )


def group_by[T](items: Iterable[T], get_key: Callable[[T], Hashable]) -> list[list[T]]:
    """Group `items` by key, in order of first occurrence."""
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return list(groups.values())


def _split_by_code_version(results: Sequence[SeedResult]) -> list[list[SeedResult]]:
    """Partition `results` so that no group has two versions of a component.

    A result without code hashes matches every version, and joins the one planned nearest before
    it, or else the oldest.
    """
    groups: list[list[list[SeedResult]]] = []
    oldest_first = sorted(results, key=lambda result: result.planned_at)
    for version in group_by(oldest_first, lambda result: get_version_key(result.entry)):
        for group in reversed(groups):
            if not any(find_changed_hashes(version[0].entry, other[0].entry) for other in group):
                group.append(version)
                break
        else:
            groups.append([version])
    return [[result for version in group for result in version] for group in groups]


def _build_cell(results: Sequence[SeedResult]) -> CellResult:
    """Keep one result per seed: a finished one if possible, and the most recently planned."""
    unique = [
        max(duplicates, key=lambda result: (result.is_done, result.planned_at))
        for duplicates in group_by(results, lambda result: result.seed)
    ]
    return CellResult(sorted(unique, key=lambda result: result.seed))
