"""A backbone: any module from a batch of inputs to (B, d) features."""

import torch
from torch import Tensor, nn


def build_backbone(name: str, sample: Tensor, options: object) -> nn.Module:
    return nn.Sequential(FourierFeatures(sample[0].numel(), 64), nn.Linear(128, 128), nn.ReLU())


class FourierFeatures(nn.Module):
    def __init__(self, input_size: int, frequency_count: int) -> None:
        super().__init__()
        self.frequencies = nn.Buffer(3 * torch.randn(input_size, frequency_count) / input_size**0.5)

    def forward(self, inputs: Tensor) -> Tensor:
        phases = inputs.flatten(1) @ self.frequencies
        return torch.cat([phases.sin(), phases.cos()], 1)
