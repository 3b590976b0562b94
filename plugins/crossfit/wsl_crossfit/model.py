"""The fitted classifier, and its conversion to and from arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wsl_core import InputError
from wsl_crossfit.graph import NeighborRegressor
from wsl_crossfit.kernel import KernelRegressor
from wsl_crossfit.link import compute_link_terms
from wsl_crossfit.scaling import Scaler
from wsl_crossfit.trees import TreeEnsemble
from wsl_crossfit.validation import convert_features

FORMAT_VERSION = 1
PREDICTION_CHUNK_ROW_COUNT = 2048


@dataclass(frozen=True)
class Link:
    """The arguments of `compute_link_terms`, and the weights of its terms."""

    prior: Tensor
    scales: Tensor
    term_weights: Tensor


_COMPONENT_TYPES = {
    "scaler": Scaler,
    "link": Link,
    "kernel": KernelRegressor,
    "graph": NeighborRegressor,
    "trees": TreeEnsemble,
}


@dataclass(frozen=True)
class CrossfitModel:
    scaler: Scaler
    link: Link
    kernel: KernelRegressor
    graph: NeighborRegressor | None = None
    trees: TreeEnsemble | None = None

    def predict_log_probabilities(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return (M, K) log P(y | x) for (M, d) unscaled features, computed in chunks.

        Raises:
            InputError: If `features` has the wrong shape or a non-finite value.
        """
        inputs = convert_features(features)
        if inputs.shape[1] != len(self.scaler.knots):
            raise InputError(
                f"features has {inputs.shape[1]} columns, but the model was fitted to "
                f"{len(self.scaler.knots)}."
            )
        outputs = np.empty((len(inputs), len(self.link.prior)), np.float32)
        for start in range(0, len(inputs), PREDICTION_CHUNK_ROW_COUNT):
            rows = slice(start, start + PREDICTION_CHUNK_ROW_COUNT)
            logits = self.compute_logits(inputs[rows].to(self.link.prior.device))
            outputs[rows] = logits.log_softmax(1).cpu().numpy()
        return outputs

    def compute_logits(self, features: Tensor) -> Tensor:
        """Return (M, K) logits for (M, d) unscaled features on the model's device."""
        inputs = self.scaler.transform(features)
        scores = [each.predict(inputs) for each in (self.kernel, self.graph) if each is not None]
        terms = compute_link_terms(scores, self.link.prior, self.link.scales)
        logits: Tensor = torch.tensordot(self.link.term_weights, terms, 1)
        return logits if self.trees is None else logits + self.trees.predict(features)

    def export_state(self) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
        """Return contiguous arrays and JSON-serializable metadata for `from_state`."""
        names = [name for name in _COMPONENT_TYPES if getattr(self, name) is not None]
        arrays = {
            f"{name}.{key}": tensor.cpu().numpy().copy()
            for name in names
            for key, tensor in vars(getattr(self, name)).items()
        }
        return arrays, {"version": FORMAT_VERSION, "components": names}

    @classmethod
    def from_state(
        cls,
        arrays: Mapping[str, NDArray[Any]],
        metadata: Mapping[str, Any],
        device: torch.device | str = "cpu",
    ) -> Self:
        """Restore a model from the output of `export_state`.

        Raises:
            InputError: If the state has another format version or lacks an entry.
        """
        if (version := metadata.get("version")) != FORMAT_VERSION:
            raise InputError(
                f"The crossfit model has format version {version!r}, expected {FORMAT_VERSION}."
            )
        components: dict[str, Any] = {}
        try:
            for name in metadata["components"]:
                component_type = _COMPONENT_TYPES[name]
                keys = [f"{name}.{field.name}" for field in fields(component_type)]
                tensors = [torch.tensor(arrays[key], device=device) for key in keys]
                components[name] = component_type(*tensors)
        except KeyError as error:
            raise InputError(f"The crossfit model is corrupt: {error} is missing.") from error
        return cls(**components)
