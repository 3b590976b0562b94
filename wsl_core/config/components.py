"""Looks up the components that a run's settings name."""

from dataclasses import dataclass

from wsl_core.backbones import PRETRAINED
from wsl_core.config.image_defaults import is_timm_backbone
from wsl_core.config.overrides import ConfigOverrides
from wsl_core.config.run_config import Component
from wsl_core.config.schema import BackboneConfig, ComponentConfig
from wsl_core.errors import InputError
from wsl_core.plugins import specs
from wsl_core.plugins.options import list_option_keys
from wsl_core.plugins.registry import get_registry

DEFAULT_FROZEN_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
DEFAULT_FINE_TUNED_BACKBONE = "resnet18.a1_in1k"


@dataclass(frozen=True)
class MethodSpecs:
    algorithm: specs.MethodSpec
    selector: specs.SelectorSpec | None = None
    regularizer: specs.RegularizerSpec | None = None


def find_method_specs(names: ComponentConfig) -> MethodSpecs:
    """Look up the algorithm or learner and, for an algorithm, its selector and regularizer."""
    algorithm = get_registry().find_spec(specs.MethodSpec, names.algo)
    if not isinstance(algorithm, specs.AlgorithmSpec):
        return MethodSpecs(algorithm)
    return MethodSpecs(
        algorithm,
        _find_optional_spec(specs.SelectorSpec, names.selector or algorithm.selector),
        _find_optional_spec(specs.RegularizerSpec, names.regularizer or algorithm.regularizer),
    )


def find_generator_spec(
    names: ComponentConfig,
    algorithm: specs.MethodSpec,
    stats: specs.DatasetStats,
    is_user_data: bool,
) -> specs.CandidatesSpec | None:
    """Look up the candidate generator, or return None if the dataset's own sets are used.

    Without `q`, the labels of a user's data that has no candidate sets are its sets.
    """
    find_spec = get_registry().find_spec
    requested = find_spec(specs.CandidatesSpec, names.candidates) if names.candidates else None
    reads_labels = requested.starts_from == "labels" if requested else names.q is not None
    if stats.has_candidates and reads_labels:
        raise InputError(
            f"{stats.name} has its own candidate sets: leave out --q and --candidates."
        )
    has_own_sets = stats.has_candidates or (is_user_data and names.q is None)
    if has_own_sets and not (requested or algorithm.candidates):
        return None
    generator = find_spec(specs.CandidatesSpec, algorithm.candidates or names.candidates or "flip")
    if generator.takes_q and names.q is None:
        reason = (
            f"The {generator.name} generator needs a q."
            if requested
            else f"{stats.name} has no candidate sets of its own, so they are generated."
        )
        raise InputError(f"{reason} Give --q, {generator.q_means}: --q 0.5, for example.")
    if not generator.takes_q and names.q is not None and not algorithm.candidates:
        keys = ", ".join(list_option_keys(generator.options, generator.option_prefix))
        hint = f" It is adjusted with --set: {keys}." if keys else ""
        raise InputError(f"The {generator.name} generator takes no --q: leave it out.{hint}")
    return generator


def resolve_backbones(
    config: BackboneConfig, settings: ConfigOverrides
) -> tuple[Component[specs.BackboneSpec], Component[specs.BackboneSpec] | None]:
    """Return the trainable backbone, and the frozen backbone that precedes it, if any."""
    name, find_spec = config.backbone, get_registry().find_spec
    if not config.pretrained:
        return Component.from_settings(find_spec(specs.BackboneSpec, name), settings, name), None
    if not is_timm_backbone(name):
        raise InputError(
            f"{name} has no pretrained weights. Try --backbone {DEFAULT_FINE_TUNED_BACKBONE}."
        )
    pretrained = Component.from_settings(PRETRAINED, settings, name)
    if config.freeze:
        return Component.from_settings(find_spec(specs.BackboneSpec, "mlp"), settings), pretrained
    return pretrained, None


def _find_optional_spec[S: specs.Spec](spec_class: type[S], name: str | None) -> S | None:
    """Look up a spec, or return None for no name or the name "none"."""
    return None if name is None or name == "none" else get_registry().find_spec(spec_class, name)
