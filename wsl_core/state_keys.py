"""Decouples a module's attribute names from the keys in stored checkpoints and models."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn


def pin_state_keys(module: nn.Module, **stored_keys: str) -> None:
    """Store renamed buffers or parameters under fixed `state_dict` keys, so saved runs still load.

    Args:
        module: The module that owns the tensors.
        **stored_keys: The stored key of each attribute, as in `std="deviation"`.
    """
    attribute_names = {key: name for name, key in stored_keys.items()}
    module.register_state_dict_post_hook(partial(_rename_keys, stored_keys))
    module.register_load_state_dict_pre_hook(partial(_rename_keys, attribute_names))


def _rename_keys(
    new_keys: Mapping[str, str], module: nn.Module, state: dict[str, Any], prefix: str, *_: object
) -> None:
    """Rename the module's entries in `state` in place. The order is kept, since it is hashed."""
    for key in [key for key in state if key.startswith(prefix)]:
        name = key.removeprefix(prefix)
        state[prefix + new_keys.get(name, name)] = state.pop(key)
