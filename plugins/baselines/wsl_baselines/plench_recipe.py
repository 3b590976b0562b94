"""PLENCH's default training settings and its hyperparameter search space."""

from collections.abc import Mapping
from typing import Any

from wsl_core import DatasetStats, LogUniform, RecipeSpec, Share, Space


def build_settings(stats: DatasetStats, options: object) -> dict[str, object]:
    """Return PLENCH's default configuration for tables, which uses no augmentation."""
    is_small = stats.row_count < 10_000
    return {
        "backbone": "mlp",
        "steps": 10_000 if is_small else 20_000,
        "warmup": 10,
        "batch_size": 128,
        "optimizer": "adam",
        "lr": 1e-3,
        "weight_decay": 1e-5,
        "schedule": "constant",
        "noise": 0,
        "calibrate": False,
        "split": "plench",
        "preprocessing": "plain",
        "score_every": Share(1 / 10 if is_small else 1 / 20),
    }


def build_search_space(settings: Mapping[str, Any]) -> Space:
    return {
        "lr": LogUniform(10**-4.5, 10**-2.5),
        "weight_decay": LogUniform(1e-6, 1e-3),
        "batch_size": (32, 64, 128) if settings["backbone"] == "mlp" else (64, 128, 256),
    }


SPEC = RecipeSpec(
    name="plench",
    summary="PLENCH's protocol for tables: an MLP, Adam, and its data splits.",
    target=f"{__name__}:build_settings",
    build_space=build_search_space,
    citation="Wang et al., ICLR 2025 (PLENCH)",
)
