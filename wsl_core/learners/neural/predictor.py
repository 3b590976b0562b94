"""The neural learner's trained model: the mean logits of its peer networks."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, cast, override

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from wsl_core.config.run_config import Component
from wsl_core.data.input_store import InputStore
from wsl_core.learners.base import Predictor
from wsl_core.learners.neural.acceleration import configure_backends
from wsl_core.learners.neural.network import Network
from wsl_core.learners.neural.network_factory import NetworkFactory
from wsl_core.learners.neural.prediction import extract_features, forward_with_flips, predict_logits
from wsl_core.plugins.specs import BackboneSpec


@dataclass(frozen=True)
class NeuralPredictor(Predictor):
    """`Model` saves the networks as its own submodules, so this class needs no `get_state`."""

    networks: nn.ModuleList
    averages_flips: bool

    @classmethod
    def allocate(
        cls,
        weights: Mapping[str, Tensor],
        backbone: Component[BackboneSpec],
        image_sample: Tensor,
        class_count: int,
        *,
        bfloat16: bool,
        averages_flips: bool,
    ) -> Self:
        """Build untrained networks with the architecture of the saved `weights`."""
        mean = weights["networks.0.mean"]
        sample = image_sample if mean.ndim > 1 else torch.zeros(2, len(mean))
        factory = NetworkFactory(
            backbone, class_count, bfloat16, sample, mean, torch.ones_like(mean)
        )
        peer_count = sum(bool(re.fullmatch(r"networks\.\d+\.mean", key)) for key in weights)
        return cls(nn.ModuleList(factory() for _ in range(peer_count)), averages_flips)

    @override
    def predict_logits(
        self, inputs: NDArray[Any] | InputStore, rows: NDArray[np.int64] | None = None
    ) -> NDArray[Any]:
        """Return the (N, K) logits of the rows at the indices `rows`, by default all."""
        if not isinstance(inputs, InputStore):
            inputs = InputStore(inputs, next(self.networks.parameters()).device)
        with configure_backends(inputs.device, getattr(self.networks[0], "compiled", False)):
            logits = [
                predict_logits(net, inputs, rows, flips=self.averages_flips)
                for net in self.networks
            ]
        return torch.stack(logits).mean(0).cpu().numpy()

    def extract_features(self, inputs: InputStore) -> NDArray[Any]:
        """Return the first network's (N, d) features."""
        network = cast(Network, self.networks[0])
        with configure_backends(inputs.device, network.compiled):
            return extract_features(network, inputs).cpu().numpy()

    def forward(self, x: Tensor) -> Tensor:
        """Return differentiable (B, K) logits for one batch of float inputs."""
        logits = [forward_with_flips(net, x, self.averages_flips) for net in self.networks]
        return torch.stack(logits).mean(0)
