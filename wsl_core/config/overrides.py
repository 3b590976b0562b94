"""The user's settings as one flat mapping, such as `{"epochs": 30, "cross.threshold": 0.95}`."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wsl_core.errors import InputError

ConfigOverrides = dict[str, Any]

MAX_CONFIG_BYTES = 2**20


def flatten_overrides(values: Mapping[str, Any], prefix: str = "") -> ConfigOverrides:
    """Join nested keys with dots, normalize `-` to `_` in option names, and drop None values."""
    overrides: ConfigOverrides = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            overrides = merge_overrides(overrides, flatten_overrides(value, f"{prefix}{name}."))
        elif value is not None:
            component, dot, option_name = f"{prefix}{name}".rpartition(".")
            key = component + dot + option_name.replace("-", "_")
            entry = {key: str(value) if isinstance(value, Path) else value}
            overrides = merge_overrides(overrides, entry)
    return overrides


def merge_overrides(first: ConfigOverrides, second: ConfigOverrides) -> ConfigOverrides:
    """Return the union of two mappings, raising an `InputError` if a key has two values."""
    for key in first.keys() & second.keys():
        if first[key] != second[key]:
            raise InputError(f"{key} is given twice, as {first[key]} and as {second[key]}.")
    return first | second


def read_config_file(path: Path) -> ConfigOverrides:
    """Read the TOML file of `--config`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CONFIG_BYTES + 1)
        if len(text) > MAX_CONFIG_BYTES:
            raise ValueError("it is over 1 MiB.")
        return flatten_overrides(tomllib.loads(text))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path} as a UTF-8 TOML file: {error}") from None
