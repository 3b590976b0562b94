"""Resolves a method such as `auto`, which chooses another method from the data."""

from wsl_core.config.overrides import ConfigOverrides
from wsl_core.config.validation import NEURAL_ONLY_KEYS
from wsl_core.plugins import specs
from wsl_core.plugins.registry import get_registry


def find_neural_key(overrides: ConfigOverrides, stats: specs.DatasetStats) -> str | None:
    """Return the first key of `overrides` that only a neural algorithm can use, if any."""
    spec_classes = (
        specs.AlgorithmSpec,
        specs.BackboneSpec,
        specs.RegularizerSpec,
        specs.SelectorSpec,
    )
    owners = {spec.name for cls in spec_classes for spec in get_registry().list_specs(cls)}
    keys = set(NEURAL_ONLY_KEYS)
    if stats.inputs == "frozen features":
        owners.discard("timm")
    else:
        keys |= {"backbone", "precision"}
    if overrides.get("recipe") != "quick":
        keys.add("recipe")
    return next((key for key in overrides if key in keys or key.partition(".")[0] in owners), None)
