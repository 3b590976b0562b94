"""Rejects invalid names and keys in the user's settings."""

from collections.abc import Container, Iterable, Sequence

from wsl_core.config.components import find_method_specs
from wsl_core.config.image_defaults import normalize_backbone
from wsl_core.config.overrides import ConfigOverrides
from wsl_core.config.schema import SETTINGS_CLASSES, BackboneConfig, ComponentConfig, TrainingConfig
from wsl_core.errors import InputError, make_unknown_name_error
from wsl_core.plugins.options import list_option_keys, parse_options
from wsl_core.plugins.registry import get_registry
from wsl_core.plugins.specs import RecipeSpec, Spec

NEURAL_ONLY_KEYS = frozenset(
    {*list_option_keys(TrainingConfig), "selector", "regularizer"}
    - {*list_option_keys(BackboneConfig)}
)


def validate_overrides(overrides: ConfigOverrides) -> None:
    """Validate the names and values that do not depend on the data, before any download."""
    settings = overrides | {"data": ""}  # `data` may be a Dataset.
    for settings_class in SETTINGS_CLASSES:
        parse_options(settings_class, settings)
    names = parse_options(ComponentConfig, settings)
    find_method_specs(names)
    normalize_backbone(overrides)
    if names.recipe:
        get_registry().find_spec(RecipeSpec, names.recipe)


def validate_keys(
    keys: Iterable[str], specs: Sequence[Spec], optional: Container[str] = ()
) -> None:
    """Raise unless each key is a shared setting, or an option of one of `specs`.

    A key in `optional` may also belong to a component outside `specs`.
    """
    valid_keys = [key for cls in SETTINGS_CLASSES for key in list_option_keys(cls)]
    for spec in specs:
        own_keys = list_option_keys(spec.options, spec.option_prefix)
        if duplicates := set(own_keys).intersection(valid_keys):
            raise InputError(
                f"Two components of this run have the option {min(duplicates)}. Rename one of them."
            )
        valid_keys += own_keys
    names = [spec.name for spec in specs]
    for key in keys:
        if key in valid_keys:
            continue
        owner, dot, _ = key.partition(".")
        if not dot or owner in names:
            raise make_unknown_name_error("option", key, valid_keys)
        if key not in optional:
            raise InputError(
                f"{key} is an option of {owner!r}, which this run does not use. "
                f"It uses {', '.join(names)}."
            )
