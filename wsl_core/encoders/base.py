"""The encoder protocol."""

from collections.abc import Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from wsl_core.data.dataset import Column, Split


class Encoder(Protocol):
    """A transformation that is fixed before training, and applied unchanged at prediction time."""

    def encode(self, split: Split, columns: Sequence[Column] | None) -> NDArray[Any]:
        """Return a learner's inputs for every row of `split`, whose features are `columns`."""


class IdentityEncoder:
    """Passes images through unchanged."""

    def encode(self, split: Split, columns: Sequence[Column] | None) -> NDArray[Any]:
        return split.inputs
