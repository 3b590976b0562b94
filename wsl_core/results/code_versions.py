"""Comparison of the code that two runs used."""

from wsl_core.storage.manifest import ManifestEntry
from wsl_core.storage.run_identity import list_changed_code

COMPONENT_KEYS = ("algo", "data", "candidates", "backbone", "selector", "regularizer")
"""The settings whose values name components."""


def get_version_key(entry: ManifestEntry) -> str:
    """Return a string that is equal for entries with identical code hashes and release."""
    return repr((entry.code_metadata, entry.fingerprints.get("code")))


def find_changed_hashes(entry: ManifestEntry, other: ManifestEntry) -> dict[str, str]:
    """Return `entry`'s hash of each component of which `other` used a different version."""
    if entry.code and other.code and entry.wsl_version == other.wsl_version:
        changed = list_changed_code(other.code_metadata, entry.code_metadata)
        return {component: entry.code[component] for component in changed}
    # Across releases, only the combined hash of all third-party components is comparable, and
    # only between runs with the same components.
    own_hash, other_hash = entry.fingerprints.get("code"), other.fingerprints.get("code")
    has_same_components = all(
        entry.settings.get(k) == other.settings.get(k) for k in COMPONENT_KEYS
    )
    if own_hash and other_hash and own_hash != other_hash and has_same_components:
        return {"plugins": own_hash}
    return {}
