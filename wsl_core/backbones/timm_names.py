"""Lookup of a timm model by a registry name, a Hub id, `hf-hub:owner/name` or `local-dir:path`."""

import json
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub
import timm
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from timm.models import PretrainedCfg, load_model_config_from_hf
from timm.models._hub import load_model_config_from_path

from wsl_core.errors import InputError, make_unknown_name_error
from wsl_core.plugins.registry import get_registry
from wsl_core.plugins.specs import BackboneSpec

HUB_PREFIX, LOCAL_PREFIX = "hf-hub:", "local-dir:"
STORED_CONFIG_KEYS = (
    *("input_size", "fixed_input_size", "interpolation"),
    *("crop_pct", "crop_mode", "mean", "std"),
)


def normalize_timm_name(name: str) -> str:
    """Return the registry name for the Hub id of a registered model. Reject an unknown name."""
    repo_id = name.removeprefix(HUB_PREFIX)
    if repo_id.startswith("timm/") and _is_registered(short_name := repo_id.removeprefix("timm/")):
        return short_name
    if not is_external(name):
        validate_registry_name(name)
    return name


def is_external(name: str) -> bool:
    """Return whether the model is defined by a config.json, and not by timm's registry."""
    return name.startswith((HUB_PREFIX, LOCAL_PREFIX))


def validate_registry_name(name: str) -> None:
    if _is_registered(name):
        return
    architecture = name.partition(".")[0]
    if timm.is_model(architecture):
        tagged = timm.list_models(f"{architecture}.*", include_tags=True)
        raise make_unknown_name_error("backbone", name, {architecture, *tagged})
    registered = {spec.name for spec in get_registry().list_specs(BackboneSpec)} - {"timm"}
    error = make_unknown_name_error("backbone", name, {*registered, *timm.list_models()})
    if "/" in name:
        raise InputError(
            f"{error} For a timm model on the Hub or on disk, give {HUB_PREFIX}{name} or "
            f"{LOCAL_PREFIX}{name}."
        )
    raise error


def read_definition(name: str) -> str:
    """Return the JSON that rebuilds an external model with no access to its source."""
    try:
        if name.startswith(HUB_PREFIX):
            config, architecture, arguments = _download_config(name.removeprefix(HUB_PREFIX))
        else:
            config, architecture, arguments = load_model_config_from_path(
                name.removeprefix(LOCAL_PREFIX)
            )
    except Exception as error:  # huggingface_hub propagates its HTTP client's exceptions.
        cause = str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"Cannot read backbone={name} as a timm model: {type(error).__name__}: {cause}."
        ) from error
    stored = {key: config[key] for key in STORED_CONFIG_KEYS if key in config}
    return json.dumps({"architecture": architecture, "arguments": arguments, "config": stored})


def get_pretrained_config(name: str, definition: str | None) -> PretrainedCfg | None:
    """Return the input size and preprocessing of an external or a registered model."""
    if definition:
        return PretrainedCfg(**json.loads(definition)["config"])
    return timm.get_pretrained_cfg(name)


def check_hub_connection(repo_id: str) -> None:
    """Fail fast if `repo_id` is not cached and the Hub is unreachable: timm retries for minutes."""
    if not any(get_cache_directory(repo_id).glob("snapshots/*/*")):
        with suppress(HfHubHTTPError, OfflineModeIsEnabled):  # timm reports these immediately.
            url = huggingface_hub.hf_hub_url(repo_id, "model.safetensors")
            huggingface_hub.get_hf_file_metadata(url, timeout=15)


def get_cache_directory(repo_id: str) -> Path:
    return Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{repo_id.replace('/', '--')}")


@cache  # A benchmark resolves the same name for every run.
def _download_config(model_id: str) -> Any:
    check_hub_connection(model_id.partition("@")[0])
    return load_model_config_from_hf(model_id)


def _is_registered(name: str) -> bool:
    # is_model ignores the tag after the dot, so a misspelled tag or a path would pass it.
    architecture, dot, _ = name.partition(".")
    return timm.is_model(architecture) and (
        not dot or name in timm.list_models(f"{architecture}.*", include_tags=True)
    )
