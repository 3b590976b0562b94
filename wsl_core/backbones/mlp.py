"""A multi-layer perceptron."""

import math

import torch
from torch import Tensor, nn

from wsl_core.backbones.options import MlpOptions
from wsl_core.errors import InputError
from wsl_core.state_keys import pin_state_keys

MAX_INPUT_FEATURES = 1_000_000
CHUNK_ROWS = 256


def build_mlp(name: str, sample: Tensor, options: MlpOptions) -> nn.Module:
    """Build an MLP from inputs shaped like `sample` to (B, d) features."""
    feature_count = sample[0].numel() * options.bins
    if feature_count > MAX_INPUT_FEATURES:
        raise InputError(
            f"mlp.bins={options.bins} gives {feature_count:,} input features; the limit is "
            f"{MAX_INPUT_FEATURES:,}. Lower mlp.bins, or use fewer features."
        )
    layers = nn.Sequential(InputLayer(sample.flatten(1), options))
    for index in range(options.depth):
        linear = nn.Linear(options.width if index else feature_count, options.width)
        dropout = FastDropout(options.dropout) if options.dropout else nn.Identity()
        layers.extend([linear, nn.ReLU(inplace=True), dropout])
    return layers


class FastDropout(nn.Dropout):
    """Dropout that takes four 16-bit mask values from each random int64 on a CPU.

    There, sampling torch's own mask takes longer than the linear layer.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and input.is_cpu):
            return super().forward(input)
        size, threshold = input.numel(), round(self.p * 2**16)
        samples = torch.randint(-(2**63), 2**63 - 1, (math.ceil(size / 4),)).view(torch.int16)
        keep_mask = samples[:size].view(input.shape) >= threshold - 2**15
        return input * keep_mask.to(input.dtype).div_(1 - threshold / 2**16)


class InputLayer(nn.Module):
    """Flattens and bins the inputs. In training mode, also adds noise and masks features."""

    def __init__(self, sample: Tensor, options: MlpOptions) -> None:
        super().__init__()
        self.noise_std, self.mask_probability = options.noise, options.masking
        self.bins = PiecewiseLinearEncoding(sample, options.bins) if options.bins > 1 else None

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.flatten(1)
        if self.training and self.noise_std:
            inputs = inputs + self.noise_std * torch.randn_like(inputs)
        encoded: Tensor = inputs if self.bins is None else self.bins(inputs)
        if self.training and self.mask_probability:  # Values are centered, so zero is the mean.
            keep_mask = torch.rand_like(inputs) >= self.mask_probability
            scale = keep_mask / (1 - self.mask_probability)
            encoded = encoded.view(*inputs.shape, -1) * scale[..., None]
        return encoded.flatten(1)


class PiecewiseLinearEncoding(nn.Module):
    """The encoding of Gorishniy et al. (NeurIPS 2022), from (B, d) to (B, d, bin_count).

    Each output rises from 0 to 1 across one quantile bin, and is centered on its sample mean.
    """

    def __init__(self, sample: Tensor, bin_count: int) -> None:
        super().__init__()
        edges = sample.quantile(torch.linspace(0, 1, bin_count + 1), 0).T
        widths = edges.diff()
        self.left_edges = nn.Buffer(edges[:, :-1].contiguous())
        # Ties give zero-width bins. Rounding error must not turn those into step functions.
        inverse_widths = torch.where(widths > 0, 1 / widths.clamp_min(1e-3), 0)
        self.inverse_widths = nn.Buffer(inverse_widths.contiguous())
        self.mean = nn.Buffer(torch.zeros_like(self.left_edges))
        chunk_sums = torch.stack([self(chunk).sum(0) for chunk in sample.split(CHUNK_ROWS)])
        self.mean.copy_(chunk_sums.sum(0) / len(sample))
        pin_state_keys(self, left_edges="starts", inverse_widths="slopes", mean="centres")

    def forward(self, inputs: Tensor) -> Tensor:
        return ((inputs[..., None] - self.left_edges) * self.inverse_widths).clamp(0, 1) - self.mean
