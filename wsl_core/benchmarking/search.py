"""Random hyperparameter search: the search space and its sampling. Does not import torch."""

import math
import random
from collections.abc import Container, Sequence

from wsl_core.config.overrides import ConfigOverrides
from wsl_core.config.run_config import RunConfig
from wsl_core.config.schema import ComponentConfig, HoldoutConfig
from wsl_core.errors import InputError
from wsl_core.plugins.options import list_option_keys
from wsl_core.plugins.specs import LogUniform, Space

UNSEARCHABLE_KEYS = {*list_option_keys(ComponentConfig), *list_option_keys(HoldoutConfig)}
"""Validation scores are not comparable between trials that differ in one of these settings."""


def build_search_space(config: RunConfig, pinned_keys: Container[str]) -> Space:
    """Merge the default space with the components' spaces, and remove `pinned_keys`."""
    space = dict(_build_default_space(config))
    algorithm, *others = config.learning_components.values()
    recipe = [config.recipe] if config.neural else []
    for spec in (component.spec for component in (*recipe, *others, algorithm)):
        for key, values in spec.space.items():
            if error := _find_range_error(key, values):
                raise InputError(f"The search space of {spec.name} is invalid: {key} {error}.")
        space |= spec.space
    return {key: values for key, values in space.items() if key not in pinned_keys}


def sample_trial(space: Space, seed: int, trial_index: int) -> ConfigOverrides:
    """Sample a value for each key of `space`.

    Each key has its own RNG stream, so a value depends on neither the trial count nor other keys.
    """
    return {
        key: _compute_quantile(values, random.Random(f"{seed} {trial_index} {key}").random())
        for key, values in space.items()
    }


def format_range(values: Sequence[object] | LogUniform) -> str:
    if isinstance(values, LogUniform):
        return f"{values.low:.3g} to {values.high:.3g}"
    return ", ".join(map(str, values))


def _build_default_space(config: RunConfig) -> Space:
    """Return the recipe's space, or ranges around `config`'s values. Learners share no space."""
    if config.neural is None:
        return {}
    if build_space := config.recipe.spec.build_space:
        return build_space(config.to_flat_dict())
    training = config.neural.training
    lr, decay, batch_size = training.lr, training.weight_decay, training.batch_size
    return {
        "lr": LogUniform(lr / 5, lr * 5),
        **({"weight_decay": LogUniform(decay / 10, decay * 10)} if decay else {}),
        "batch_size": (max(2, batch_size // 2), batch_size, batch_size * 2),
    }


def _compute_quantile(values: Sequence[object] | LogUniform, probability: float) -> object:
    """Evaluate the inverse CDF of a uniform choice or a log-uniform range at `probability`."""
    if not isinstance(values, LogUniform):
        return values[int(probability * len(values))]
    # Three significant digits are easy to retype, and remove platform-dependent rounding.
    rounded = float(f"{values.low * (values.high / values.low) ** probability:.3g}")
    return min(max(rounded, values.low), values.high)


def _find_range_error(key: str, values: object) -> str | None:
    """Return the reason that `key` cannot be searched over `values`, or None if it can."""
    if key in UNSEARCHABLE_KEYS:
        return "must be the same in every trial"
    if isinstance(values, LogUniform):
        is_valid = 0 < values.low <= values.high < math.inf
        return None if is_valid else f"requires 0 < low <= high; got {values}"
    if isinstance(values, Sequence) and not isinstance(values, str) and len(values) > 0:
        return None
    return f"must be a non-empty list or a LogUniform; got {values!r}"
