"""Resolves a run's configuration: defaults, then the recipe, presets, and the user's overrides."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from wsl_core.config import components, image_defaults
from wsl_core.config.delegation import find_neural_key
from wsl_core.config.overrides import ConfigOverrides
from wsl_core.config.run_config import Component, NeuralConfig, RunConfig
from wsl_core.config.schema import BackboneConfig, ComponentConfig, HoldoutConfig, TrainingConfig
from wsl_core.config.validation import NEURAL_ONLY_KEYS, validate_keys
from wsl_core.errors import InputError
from wsl_core.plugins.options import Share, parse_options
from wsl_core.plugins.registry import get_registry
from wsl_core.plugins.specs import (
    AlgorithmSpec,
    DatasetSpec,
    DatasetStats,
    LearnerSpec,
    Preset,
    RecipeSpec,
    Spec,
)

DEFAULT_VALIDATION_FRACTION = 0.1
PRETRAINING_KEYS = {"backbone", "pretrained", "freeze"}


def resolve_config(
    overrides: ConfigOverrides,
    dataset: Component[DatasetSpec],
    stats: DatasetStats,
    *,
    gpu: bool,
    optional: frozenset[str] = frozenset(),
    is_distributed: bool = False,
) -> RunConfig:
    """Build the run's configuration. Keys in `optional` are ignored if the run cannot use them."""
    overrides = image_defaults.normalize_backbone(overrides)
    overrides, notes = _apply_delegation(overrides, stats, optional, is_distributed)
    names = parse_options(ComponentConfig, overrides)
    method = components.find_method_specs(names)
    is_neural = isinstance(method.algorithm, AlgorithmSpec)
    if not is_neural and (unusable := overrides.keys() & NEURAL_ONLY_KEYS - optional):
        raise InputError(
            f"{min(unusable)} applies to neural algorithms only, and {names.algo} is a learner. "
            f"`wsl list {names.algo}` shows its options."
        )
    stats = _apply_pretraining(overrides, stats, is_neural)
    is_benchmark = is_neural and stats.inputs == "images" and stats.name == dataset.spec.name
    recipe_name = names.recipe or ("paper" if gpu and is_benchmark else "quick")
    recipe_spec = get_registry().find_spec(RecipeSpec, recipe_name)
    recipe = Component.from_settings(recipe_spec, overrides, recipe_name)
    is_user_data = bool(dataset.spec.accepts) or stats.name != dataset.spec.name
    generator = components.find_generator_spec(names, method.algorithm, stats, is_user_data)
    used = (recipe_spec, dataset.spec, generator, method.selector, method.regularizer)
    specs = [*filter(None, used), method.algorithm]
    is_registered = stats.name == dataset.spec.name
    layers = _Layers.create(recipe, stats, specs, overrides, is_registered)
    layers = layers.add_image_defaults(is_registered)

    settings, neural, frozen_backbone = layers.merge(), None, None
    backbone_config: BackboneConfig | None = None
    if isinstance(method.algorithm, AlgorithmSpec):
        backbones = components.resolve_backbones(parse_options(BackboneConfig, settings), {})
        backbone_specs = [backbone.spec for backbone in backbones if backbone]
        specs += backbone_specs
        settings = layers.merge(*backbone_specs)
        backbone_config = training = parse_options(TrainingConfig, settings)
        backbone, frozen_backbone = components.resolve_backbones(training, settings)
        neural = NeuralConfig(
            Component.from_settings(method.algorithm, settings, names.algo),
            backbone,
            _configure_optional(method.selector, settings, names.selector),
            _configure_optional(method.regularizer, settings, names.regularizer),
            names.seed,
            training,
        )
    elif stats.inputs == "frozen features":
        backbone_config = parse_options(BackboneConfig, settings)
        _, frozen_backbone = components.resolve_backbones(backbone_config, settings)
        specs += [frozen_backbone.spec] if frozen_backbone else []
    elif unusable := overrides.keys() & {"backbone", "precision"} - optional:
        raise InputError(
            f"{min(unusable)} has no effect on the learner {names.algo}, unless --freeze selects a "
            "pretrained backbone as its encoder."
        )
    validate_keys(overrides, specs, optional)
    return RunConfig(
        algorithm=Component.from_settings(method.algorithm, settings, names.algo),
        dataset=replace(dataset, name=stats.name),
        candidates=_configure_optional(generator, settings),
        recipe=recipe,
        q=names.q if generator and generator.takes_q else None,
        seed=names.seed,
        holdout=parse_options(HoldoutConfig, settings),
        backbone_config=backbone_config,
        frozen_backbone=frozen_backbone,
        neural=neural,
        notes=notes,
        has_plain_labels=generator is None and not stats.has_candidates,
    )


@dataclass(frozen=True)
class _Layers:
    """The settings below and above the backbone's presets, which depend on both."""

    recipe: RecipeSpec
    stats: DatasetStats
    lower: ConfigOverrides
    upper: ConfigOverrides

    @classmethod
    def create(
        cls,
        recipe: Component[RecipeSpec],
        stats: DatasetStats,
        specs: list[Spec],
        overrides: ConfigOverrides,
        is_registered: bool,
    ) -> "_Layers":
        """Put the recipe and the dataset's defaults below, and presets and `overrides` above."""
        recipe_settings = recipe.spec.load()(stats, recipe.options)
        if not isinstance(recipe_settings, Mapping):
            actual = type(recipe_settings).__name__
            raise InputError(f"The recipe {recipe.name} must return a dict, not {actual}.")
        try:
            validate_keys(recipe_settings, [], optional=recipe_settings)
        except InputError as error:
            raise InputError(f"In the recipe {recipe.name}: {error}") from None
        lower = {**recipe_settings, **_get_dataset_defaults(stats)}
        if overrides.get("select", "last") != "last" and not stats.has_validation:
            lower.setdefault("validation", DEFAULT_VALIDATION_FRACTION)
        presets = [preset for spec in specs for preset in spec.presets]
        has_current_defaults = overrides.get("defaults") != "0.2"
        if not has_current_defaults:  # That release had no presets with size conditions.
            presets = [preset for preset in presets if not preset.max_rows_per_class]
        upper = _merge_presets(presets, recipe.spec, stats) | overrides
        if has_current_defaults:
            holdout = parse_options(HoldoutConfig, lower | upper)
            # Published results on the registered datasets use plain random splits.
            if (holdout.validation or holdout.test) and not is_registered:
                lower.setdefault("split", "hashed")
            if stats.inputs == "features":
                lower.setdefault("preprocessing", "robust")
        if {"epochs", "steps"} <= overrides.keys():
            raise InputError("Give --epochs or steps, not both.")
        if "epochs" in overrides:
            upper["steps"] = None
        upper["epochs"] = _count_epochs(lower | upper, stats.row_count)
        return cls(recipe.spec, stats, lower, upper)

    def add_image_defaults(self, is_registered: bool) -> "_Layers":
        """Add the defaults of the timm backbones and, for a user's own images, the flip test."""
        settings, inputs = self.lower | self.upper, self.stats.inputs
        is_pretrained = inputs in ("frozen features", "fine-tuned images")
        defaults = image_defaults.get_timm_defaults(settings, is_pretrained)
        is_augmented = inputs not in ("features", "frozen features")
        is_undecided = self.stats.mirror and not is_registered and "mirror" not in self.upper
        if is_augmented and is_undecided and settings.get("defaults") != "0.2":
            defaults["mirror_test"] = True
        return replace(self, lower=defaults | self.lower)

    def merge(self, *backbone_specs: Spec) -> ConfigOverrides:
        """Merge all layers, and convert each `Share` to a number of epochs."""
        presets = [preset for spec in backbone_specs for preset in spec.presets]
        backbone_settings = _merge_presets(presets, self.recipe, self.stats)
        return {
            key: value.to_epoch_count(self.upper["epochs"]) if isinstance(value, Share) else value
            for key, value in (self.lower | backbone_settings | self.upper).items()
        }


def _apply_delegation(
    overrides: ConfigOverrides, stats: DatasetStats, optional: frozenset[str], is_distributed: bool
) -> tuple[ConfigOverrides, tuple[str, ...]]:
    """Replace a delegating `algo` by the method that it chooses, and return a note on why."""
    if overrides.get("defaults") == "0.2":
        overrides = {"algo": "crosel"} | overrides
    spec = components.find_method_specs(parse_options(ComponentConfig, overrides)).algorithm
    if not isinstance(spec, LearnerSpec) or spec.delegate is None:
        return overrides, ()
    stats = _apply_pretraining(overrides, stats, is_neural=True)
    required = {key: value for key, value in overrides.items() if key not in optional}
    neural_key = "torchrun" if is_distributed else find_neural_key(required, stats)
    name, reason = spec.delegate(stats, neural_key)
    return overrides | {"algo": name}, (f"{spec.name} chose {name}: {reason}.",)


def _configure_optional[S: Spec](
    spec: S | None, settings: ConfigOverrides, name: str | None = None
) -> Component[S] | None:
    """Parse the options of `spec`, or return None for a component that the run does not use."""
    return Component.from_settings(spec, settings, name) if spec else None


def _merge_presets(
    presets: list[Preset], recipe: RecipeSpec, stats: DatasetStats
) -> ConfigOverrides:
    """Merge the values of the `presets` that match the recipe and the dataset."""
    return {
        key: value
        for preset in presets
        if preset.recipe in (None, recipe.name, recipe.extends)
        and preset.inputs in (None, stats.inputs)
        and preset.dataset in (None, stats.name)
        and stats.row_count / stats.class_count <= (preset.max_rows_per_class or math.inf)
        and stats.class_count >= preset.min_classes
        for key, value in preset.values.items()
    }


def _get_dataset_defaults(stats: DatasetStats) -> ConfigOverrides:
    """Return the settings that the dataset determines under any recipe."""
    settings: ConfigOverrides = {"mirror": stats.mirror}
    if not stats.has_holdout:
        settings["validation"] = DEFAULT_VALIDATION_FRACTION
    if stats.inputs == "frozen features":
        settings |= {"backbone": components.DEFAULT_FROZEN_BACKBONE, "pretrained": True}
        settings["freeze"] = True
    if stats.inputs == "fine-tuned images":
        settings |= {"backbone": components.DEFAULT_FINE_TUNED_BACKBONE, "pretrained": True}
    return settings


def _count_epochs(settings: ConfigOverrides, row_count: int) -> int:
    """Return `epochs`, or the number of epochs that contain `steps` steps if that is set."""
    length_keys = settings.keys() & {"epochs", "steps", "batch_size"}
    training = parse_options(TrainingConfig, {key: settings[key] for key in length_keys})
    if training.steps is None:
        return training.epochs
    holdout = parse_options(HoldoutConfig, settings)
    train_count = row_count * (1 - holdout.test) * (1 - holdout.validation)
    return math.ceil(training.steps / math.ceil(train_count / training.batch_size))


def _apply_pretraining(
    overrides: ConfigOverrides, stats: DatasetStats, is_neural: bool
) -> DatasetStats:
    """Update `stats.inputs` for a pretrained backbone, which is the default for a user's photos."""
    keys = overrides.keys() & PRETRAINING_KEYS
    requested = parse_options(BackboneConfig, {key: overrides[key] for key in keys})
    is_default = (
        stats.photos
        and overrides.get("recipe") != "paper"
        and ("backbone" not in keys or image_defaults.is_timm_backbone(requested.backbone))
    )
    freeze = requested.freeze if "freeze" in keys else is_default and "pretrained" not in keys
    pretrained = requested.pretrained if "pretrained" in keys else is_default or freeze
    if freeze and not pretrained:
        raise InputError("freeze=true requires pretrained=true; got pretrained=false.")
    if not pretrained:
        return stats
    if stats.inputs == "features":
        raise InputError(f"--pretrained and --freeze are for images, and {stats.name} has none.")
    if not (freeze or is_neural):
        raise InputError("A non-neural learner cannot fine-tune a backbone. Give --freeze.")
    return replace(stats, inputs="frozen features" if freeze else "fine-tuned images")
