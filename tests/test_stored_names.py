"""Strings and hashes that released run directories depend on. The values are those of 0.2.0."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from wsl_core import Column, Dataset, Split, pin_state_keys
from wsl_core.seeding import derive_seed


@dataclass(frozen=True)
class ExtendedColumn(Column):
    unit: str = "mm"


@pytest.mark.parametrize("column_class", [Column, ExtendedColumn])
def test_data_fingerprint_ignores_other_column_fields(column_class):
    columns = (column_class("size"), column_class("color", ("red", "green")))
    split = Split(np.array([[1.5, 0], [2.5, 1]], np.float32), candidates=np.eye(2, dtype=bool))
    assert Dataset("pinned", ("a", "b"), split, columns=columns).fingerprint == "beafc02f40300faa"


def test_seed_derivation_is_stable():
    assert derive_seed(7, "weights", 0, "regularizer") == 7647344148347304034


def test_pinned_state_keys_keep_their_name_and_order():
    def build_model(value):
        layer = nn.Module()
        layer.std, layer.mean = nn.Buffer(torch.tensor(value)), nn.Buffer(torch.tensor(0.0))
        pin_state_keys(layer, std="deviation")
        return nn.Sequential(layer)

    state, restored = build_model(3.0).state_dict(), build_model(1.0)
    assert list(state) == ["0.deviation", "0.mean"]
    restored.load_state_dict(state)
    assert restored[0].std == 3
