"""Registers one component per hook. This module imports no torch, so `wsl list` starts quickly."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wsl_core import (
    AlgorithmSpec,
    BackboneSpec,
    BenchmarkSpec,
    CandidatesSpec,
    Cell,
    DatasetSpec,
    DatasetStats,
    LearnerSpec,
    Preset,
    RecipeSpec,
    RegularizerSpec,
    SelectorSpec,
    Share,
    hookimpl,
    option,
)


@dataclass(frozen=True)
class AveragedOptions:
    momentum: float = option(0.5, "EMA momentum of the targets.", low=0, high=1)


@dataclass(frozen=True)
class MarginOptions:
    gap: float = option(
        0.5, "Minimum probability gap between the top two candidates.", low=0, high=1
    )


@dataclass(frozen=True)
class NeighborsOptions:
    count: int = option(10, "Number of nearest training rows that vote.", low=1)


@hookimpl
def wsl_algorithms() -> list[AlgorithmSpec]:
    return [
        AlgorithmSpec(
            name="averaged",
            summary="PRODEN with a moving average of its targets.",
            target="wsl_example.learning:Averaged",
            options=AveragedOptions,
        )
    ]


@hookimpl
def wsl_learners() -> list[LearnerSpec]:
    return [
        LearnerSpec(
            name="knn",
            summary="The nearest training rows vote for their candidates.",
            target="wsl_example.knn:NeighborsLearner",
            predictor="wsl_example.knn:NeighborsPredictor",
            options=NeighborsOptions,
        )
    ]


@hookimpl
def wsl_selectors() -> list[SelectorSpec]:
    return [
        SelectorSpec(
            name="margin",
            summary="One network selects the top candidate if its margin is large.",
            target="wsl_example.learning:Margin",
            options=MarginOptions,
        )
    ]


@hookimpl
def wsl_regularizers() -> list[RegularizerSpec]:
    return [
        RegularizerSpec(
            name="agreement",
            summary="The squared error between the predictions of two views.",
            target="wsl_example.learning:Agreement",
        )
    ]


@hookimpl
def wsl_backbones() -> list[BackboneSpec]:
    return [
        BackboneSpec(
            name="waves",
            summary="Random Fourier features, then a hidden layer.",
            target="wsl_example.waves:build_backbone",
        )
    ]


def build_cosine_settings(stats: DatasetStats, options: object) -> dict[str, object]:
    """Return the settings that differ from the defaults, which are the `paper` recipe's."""
    return {
        "backbone": "mlp",
        "optimizer": "adam",
        "lr": 0.01,
        "schedule": "cosine",
        "batch_size": 128 if stats.row_count < 10_000 else 512,
        "epochs": 20,
        "warmup": Share(0.4),
    }


@hookimpl
def wsl_recipes() -> list[RecipeSpec]:
    return [
        RecipeSpec(
            name="cosine",
            summary="An MLP, trained with Adam on a cosine schedule.",
            target="wsl_example:build_cosine_settings",
            extends="quick",  # Components apply their presets for `quick`.
        )
    ]


@hookimpl
def wsl_datasets() -> list[DatasetSpec]:
    return [
        DatasetSpec(
            name="spirals",
            summary="Five spiral arms in the plane.",
            target="wsl_example.data:generate_spirals",
            presets=(Preset({"backbone": "waves", "noise": 0.05}),),
        )
    ]


@hookimpl
def wsl_candidates() -> list[CandidatesSpec]:
    return [
        CandidatesSpec(
            name="neighbours",
            summary="Each class adjacent to the true one is a candidate with probability q.",
            target="wsl_example.data:generate_neighbor_candidates",
        )
    ]


@hookimpl
def wsl_benchmarks() -> list[BenchmarkSpec]:
    problem = {"data": "spirals", "candidates": "neighbours", "q": 0.5}
    components = {"selector": "margin", "regularizer": "agreement"}
    return [
        BenchmarkSpec(
            name="spirals",
            summary="This plugin's components, compared with CroSel.",
            recipe="cosine",
            cells=(
                Cell({"algo": "averaged", **problem}),
                Cell(
                    {"algo": "averaged", **problem, **components},
                    label="averaged, with both components",
                ),
                Cell({"algo": "knn", **problem}),
                Cell({"algo": "crosel", **problem}),
            ),
        )
    ]


def append_progress(run_directory: Path, line: str) -> None:
    with (run_directory / "progress.txt").open("a", encoding="utf-8") as file:
        print(line, file=file)


@hookimpl
def wsl_run_start(run_directory: Path, metadata: Mapping[str, Any], epochs_done: int) -> None:
    append_progress(run_directory, f"{metadata['settings']['algo']}: {epochs_done} epochs done")


@hookimpl
def wsl_epoch_end(folder: Path, record: Mapping[str, Any]) -> None:
    append_progress(folder, f"epoch {record['epoch']}, loss {record['loss']:.3f}")


@hookimpl
def wsl_run_end(run_directory: Path, result: Any) -> None:
    append_progress(run_directory, "interrupted" if result is None else result.status)
