"""The pluggy hook specifications. No hook is called inside a training step."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

import pluggy

from wsl_core.plugins import specs

hookspec = pluggy.HookspecMarker("wsl")
hookimpl = pluggy.HookimplMarker("wsl")


class Hooks(Protocol):
    @hookspec
    def wsl_algorithms(self) -> Iterable[specs.AlgorithmSpec]:
        """Return losses for the neural learner."""

    @hookspec
    def wsl_learners(self) -> Iterable[specs.LearnerSpec]:
        """Return methods that have their own fitting procedure."""

    @hookspec
    def wsl_selectors(self) -> Iterable[specs.SelectorSpec]:
        """Return rules that select the labels that each peer network trains on."""

    @hookspec
    def wsl_regularizers(self) -> Iterable[specs.RegularizerSpec]:
        """Return additional losses, each computed on a separate batch."""

    @hookspec
    def wsl_backbones(self) -> Iterable[specs.BackboneSpec]:
        """Return networks that map inputs to features."""

    @hookspec
    def wsl_recipes(self) -> Iterable[specs.RecipeSpec]:
        """Return named sets of training settings."""

    @hookspec
    def wsl_datasets(self) -> Iterable[specs.DatasetSpec]:
        """Return datasets and file readers."""

    @hookspec
    def wsl_candidates(self) -> Iterable[specs.CandidatesSpec]:
        """Return generators of candidate sets."""

    @hookspec
    def wsl_benchmarks(self) -> Iterable[specs.BenchmarkSpec]:
        """Return named grids of runs, with published figures."""

    @hookspec
    def wsl_run_start(
        self, run_directory: Path, metadata: Mapping[str, Any], epochs_done: int
    ) -> None:
        """Track a run that starts or resumes. `metadata` is a copy of its `config.json`."""

    @hookspec
    def wsl_epoch_end(self, folder: Path, record: Mapping[str, Any]) -> None:
        """Track an epoch. `record` is a read-only view of its line in `metrics.jsonl`."""

    @hookspec
    def wsl_run_end(self, run_directory: Path, result: Any) -> None:
        """Track the end of a run: a done or failed `Result`, or None after an interrupt."""
