"""Decides whether two `config.json` documents describe the same run."""

import json
from collections.abc import Mapping
from typing import Any

BUILT_IN_HASH_LENGTH = 16
"""A component's code hash ends in this many digits that cover wsl's own source."""


def get_hashed_settings(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that distinguish one run from another."""
    unhashed_keys = metadata["neutral"]
    return {key: value for key, value in metadata["settings"].items() if key not in unhashed_keys}


def get_wsl_version(metadata: Mapping[str, Any]) -> str | None:
    version: str | None = metadata["versions"].get("wsl-toolkit")
    return version


def list_changed_code(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """List the components whose source was edited. Upgrading wsl does not count as an edit."""
    is_upgrade = get_wsl_version(saved) != get_wsl_version(current)
    compared = slice(-BUILT_IN_HASH_LENGTH if is_upgrade else None)
    return [
        key
        for key, value in current["code"].items()
        if saved["code"].get(key, value)[compared] != value[compared]
    ]


def describe_mismatch(saved: Mapping[str, Any], current: Mapping[str, Any]) -> str | None:
    """Describe how the `saved` run differs from the `current` one, with a hint, or return None."""
    old, new = get_hashed_settings(saved), json.loads(json.dumps(get_hashed_settings(current)))
    changed_keys = [key for key in new if old.get(key, new[key]) != new[key]]
    # A different component also has different option keys, which would add nothing to the message.
    if keys := changed_keys or sorted(old.keys() ^ new.keys()):
        differences = "; ".join(
            f"{key} is {old.get(key, 'unset')} there and {new.get(key, 'unset')} here"
            for key in keys
        )
        return f"{differences}. Choose another --out, or repeat that run's settings to resume it."
    hint = "Choose another --out, or delete that directory."
    for name, fingerprint in current["fingerprints"].items():
        if saved["fingerprints"].get(name) != fingerprint:
            return f"its {name} changed since. {hint}"
    if changed_code := list_changed_code(saved, current):
        return f"its code changed since ({', '.join(changed_code)}). {hint}"
    return None
