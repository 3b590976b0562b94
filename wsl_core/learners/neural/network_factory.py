"""Builds a run's networks from its backbone and the statistics of its inputs."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from wsl_core.config.run_config import Component, NeuralConfig
from wsl_core.data.input_store import InputStore, to_float
from wsl_core.device import is_out_of_memory, uses_bfloat16
from wsl_core.errors import InputError, WslError
from wsl_core.learners.neural.moments import compute_mean_std
from wsl_core.learners.neural.network import Network
from wsl_core.plugins.specs import BackboneSpec

SAMPLE_VALUES = 2**21
"""The approximate number of input values that a backbone receives for data-dependent init."""


@dataclass(frozen=True)
class NetworkFactory:
    """Builds networks on the CPU, so that their initial weights are the same on any device."""

    backbone: Component[BackboneSpec]
    class_count: int
    bfloat16: bool
    sample: Tensor
    """A batch of inputs, not yet standardized."""
    mean: Tensor
    std: Tensor
    compiled: bool = False

    @classmethod
    def from_inputs(cls, config: NeuralConfig, inputs: InputStore, class_count: int) -> Self:
        """Create a factory whose networks standardize by the statistics of `inputs`."""
        training, row_count = config.training, len(inputs)
        stride = max(1, min(row_count * inputs.values_per_row // SAMPLE_VALUES, row_count // 2))
        sample = to_float(inputs[::stride].cpu())
        mean, std = compute_mean_std(inputs)
        is_varying = std > 1e-7 * mean.abs()
        if (exponent := training.standardise) < 1:  # Scale the residual stds to a mean square of 1.
            residual_std = std[is_varying] ** (1 - exponent)
            std = std**exponent * residual_std.square().mean().sqrt()
        std = torch.where(is_varying, std, 1)
        if config.backbone.spec.standardises:
            mean, std = torch.zeros_like(mean), torch.ones_like(mean)
        bfloat16 = uses_bfloat16(training.precision, inputs.device)
        return cls(config.backbone, class_count, bfloat16, sample, mean, std, training.compile)

    def __call__(self) -> Network:
        """Build a newly initialized network. Raise InputError if the backbone rejects `sample`."""
        name, sample = self.backbone.name, (self.sample - self.mean) / self.std
        try:
            backbone = self.backbone.spec.load()(name, sample, self.backbone.options)
            with torch.no_grad():
                _, feature_count = backbone.eval()(sample[:2]).shape
        except WslError:
            raise
        except (RuntimeError, AssertionError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            shape = "×".join(map(str, sample.shape[1:]))
            raise InputError(
                f"The backbone {name} fails on inputs of {shape}: {str(error).rstrip('.')}. "
                "Choose another --backbone: mlp takes any shape."
            ) from error
        head = nn.Linear(feature_count, self.class_count)
        nn.init.zeros_(head.bias)
        network = Network(backbone, head, self.mean, self.std, self.bfloat16, self.compiled)
        return network.train().to(memory_format=torch.channels_last)
