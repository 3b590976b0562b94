"""Detects a diverged run after each epoch."""

import math

import torch
from torch import nn
from torch.nn.utils import get_total_norm

MAX_LOSS_MAGNITUDE = 1e6
"""A network with normalization layers can diverge without ever reaching NaN."""
MAX_PARAMETER_MAGNITUDE = 1e5
"""A bounded loss stays small even if the parameters diverge."""


class DivergenceDetector:
    def __init__(self, networks: nn.Module) -> None:
        state = networks.state_dict().values()
        self._tensors = [tensor for tensor in state if tensor.is_floating_point()]
        self._parameters = [p.detach() for p in networks.parameters() if p.requires_grad]

    def find_symptom(self, loss: float) -> str | None:
        """Describe the value that indicates divergence, or return None."""
        if not abs(loss) < MAX_LOSS_MAGNITUDE:
            return f"the loss is {loss:.3g}"
        if not torch.stack([tensor.sum() for tensor in self._tensors]).sum().isfinite():
            return "a weight is not finite"
        magnitude = float(get_total_norm(self._parameters, math.inf))
        if magnitude > MAX_PARAMETER_MAGNITUDE:
            return f"a weight has grown to {magnitude:.3g}"
        return None
