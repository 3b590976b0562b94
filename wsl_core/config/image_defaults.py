"""The defaults for decoding and resizing images, which depend on the backbone and the release."""

from wsl_core.backbones import PRETRAINED
from wsl_core.backbones.options import PretrainedOptions
from wsl_core.config.overrides import ConfigOverrides
from wsl_core.plugins.options import parse_options
from wsl_core.plugins.registry import get_registry
from wsl_core.plugins.specs import BackboneSpec

DEFAULT_SIZE = PretrainedOptions().size


def is_timm_backbone(name: str) -> bool:
    return get_registry().find_spec(BackboneSpec, name).name == PRETRAINED.name


def normalize_backbone(overrides: ConfigOverrides) -> ConfigOverrides:
    """Validate the name of a timm backbone, and replace a Hub id by its registry name."""
    if not isinstance(name := overrides.get("backbone"), str) or not is_timm_backbone(name):
        return overrides
    from wsl_core.backbones import timm_names  # Importing timm takes seconds.

    return overrides | {"backbone": timm_names.normalize_timm_name(name)}


def get_timm_defaults(overrides: ConfigOverrides, is_pretrained: bool) -> ConfigOverrides:
    """Return the defaults of the `timm.*` options for the backbone that `overrides` names."""
    is_current = overrides.get("defaults") != "0.2"
    if not is_pretrained:
        return {"timm.stem": "auto"} if is_current else {}
    defaults: ConfigOverrides = {"timm.crop_mode": "auto"} if is_current else {}
    name = normalize_backbone(overrides).get("backbone")
    if not isinstance(name, str) or not is_timm_backbone(name):
        return defaults
    from wsl_core.backbones import timm_names

    definition = timm_names.read_definition(name) if timm_names.is_external(name) else None
    config = timm_names.get_pretrained_config(name, definition)
    # DINOv2 lists 518 pixels, which costs 5 times as much, but was mostly trained at 224.
    if is_current and config and "dinov2" not in name:
        defaults["timm.size"] = max(config.input_size[1:])
    return defaults | ({"timm.definition": definition} if definition else {})


def get_reader_defaults(overrides: ConfigOverrides) -> ConfigOverrides:
    """Return the defaults of the file reader's options that follow from other settings."""
    if overrides.get("defaults") == "0.2":
        return {"table.resize": "crop", "table.pixel_range": "full", "table.class_level": 1}
    # Whether the images are photos, and so get a pretrained backbone, is not known yet.
    is_default = overrides.get("recipe") != "paper"
    is_pretrained = bool(overrides.get("pretrained", overrides.get("freeze", is_default)))
    settings = get_timm_defaults(overrides, is_pretrained) | overrides
    size = parse_options(PretrainedOptions, settings, PRETRAINED.option_prefix).size
    return {"table.size": size} if size > DEFAULT_SIZE else {}
