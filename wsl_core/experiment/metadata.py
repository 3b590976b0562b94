"""Builds `config.json`, and derives the run directory's name from it."""

import hashlib
import json
import platform
import re
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from wsl_core.config.run_config import RunConfig
from wsl_core.data.fingerprint import compute_fingerprint
from wsl_core.data.problem import Problem
from wsl_core.device import describe_device, uses_bfloat16
from wsl_core.encoders.base import Encoder
from wsl_core.encoders.tabular import TabularEncoder
from wsl_core.errors import InputError
from wsl_core.experiment.code_fingerprints import (
    compute_code_fingerprints,
    compute_plugin_fingerprint,
)
from wsl_core.learners.neural.distributed import get_world_size
from wsl_core.plugins.registry import get_registry
from wsl_core.storage.run_directory import RunDirectory
from wsl_core.storage.run_identity import get_hashed_settings, list_changed_code
from wsl_core.storage.schemas import FORMAT_VERSION

RECORDED_PACKAGES = ("wsl-toolkit", "torch", "torchvision", "timm", "datasets", "numpy")


def build_metadata(
    config: RunConfig, problem: Problem, encoder: Encoder, device: torch.device
) -> dict[str, Any]:
    """Build the contents of `config.json`."""
    plugins = [get_registry().find_plugin(component.spec) for component in config.components]
    plugin_code, process_count = compute_plugin_fingerprint(config), get_world_size()
    return {
        "format": FORMAT_VERSION,
        **({} if config.neural else {"learner": config.algorithm.spec.name}),
        "settings": config.to_flat_dict(),
        "neutral": config.get_unhashed_keys(),
        "fingerprints": problem.fingerprints | ({"code": plugin_code} if plugin_code else {}),
        "code": compute_code_fingerprints(config),
        "own_sets": bool(config.algorithm.spec.candidates),
        **({"plain_labels": True} if config.has_plain_labels else {}),
        "data": _describe_data(problem, encoder),
        "hardware": {
            "device": str(device),
            "name": describe_device(device) + (f" × {process_count}" if process_count > 1 else ""),
            "precision": "bfloat16" if uses_bfloat16(config.precision, device) else "float32",
        },
        "versions": {"python": platform.python_version()}
        | {package: _find_version(package) for package in RECORDED_PACKAGES},
        "plugins": {plugin.name: plugin.package for plugin in plugins if plugin},
    }


def get_directory_name(metadata: dict[str, Any]) -> str:
    """Join the main settings with a hash of all settings and of the data."""
    settings = get_hashed_settings(metadata)
    identity = json.dumps([settings, metadata["fingerprints"]], sort_keys=True)
    segments = [
        Path(settings["algo"]).name,
        settings["data"],
        *([] if settings["q"] is None else [f"q{settings['q']:g}"]),
        settings["recipe"],
        f"seed{settings['seed']}",
        hashlib.sha256(identity.encode()).hexdigest()[:8],
    ]
    return "-".join(re.sub(r"[^\w.-]+", "_", segment)[:40] for segment in segments)


def choose_run_directory(parent: Path, metadata: dict[str, Any]) -> Path:
    """Return the run's default directory, or a sibling if that one holds a run of other code."""
    path = parent / get_directory_name(metadata)
    with suppress(InputError):  # A missing or corrupt config.json is handled when the run starts.
        if list_changed_code(RunDirectory(path).read_metadata(), metadata):
            return path.with_name(f"{path.name}-{compute_fingerprint(metadata['code'])[:8]}")
    return path


def _describe_data(problem: Problem, encoder: Encoder) -> dict[str, Any]:
    """Build the `data` section of `config.json`."""
    dataset, set_sizes = problem.dataset, problem.candidate_mask.sum(1)
    tabular = encoder if isinstance(encoder, TabularEncoder) else None
    return {
        "origin": dataset.origin,
        "path": _find_absolute_path(dataset.origin),
        "rows_fingerprint": dataset.train.rows_fingerprint,
        "shape": list(dataset.train.inputs.shape[1:]),
        "train_rows": len(problem.train_indices),
        "validation_rows": len(problem.validation_indices),
        "test_rows": len(dataset.test or problem.test_indices),
        "labelled_test_rows": problem.labeled_test_row_count,
        "validates_on_labels": problem.has_singleton_validation_sets,
        "set_sizes": {
            "mean": float(set_sizes.mean()),
            "single": int((set_sizes == 1).sum()),
            "full": int((set_sizes == len(dataset.classes)).sum()),
        },
        "notes": [*problem.notes, *(tabular.get_notes(dataset) if tabular else ())],
        "schema": dict(dataset.schema),
        "classes": list(dataset.classes),
        "columns": tabular and [encoding.to_dict() for encoding in tabular.encodings],
    }


def _find_absolute_path(origin: str) -> str | None:
    """Return the absolute form of `origin` if it is an existing path that JSON can store."""
    with suppress(OSError, ValueError):
        return str(Path(origin).resolve(strict=True)).encode().decode()
    return None


@cache
def _find_version(package: str) -> str | None:
    """Return the installed version of `package`, or None if it is not installed."""
    try:
        return version(package)
    except ModuleNotFoundError:
        return None
