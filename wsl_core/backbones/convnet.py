"""A small CNN that converges in few epochs, based on the airbench CIFAR-10 speedruns."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wsl_core.backbones.options import ConvNetOptions
from wsl_core.errors import InputError


def build_convnet(name: str, sample: Tensor, options: ConvNetOptions) -> nn.Module:
    if sample.ndim != 4:
        raise InputError(
            "backbone=convnet takes images, but the inputs are feature vectors. Use --backbone mlp."
        )
    return ConvNet(sample, options)


class ConvNet(nn.Module):
    """A fixed whitening stem and three stages: (B, C, H, W) images to (B, d) features."""

    def __init__(self, sample: Tensor, options: ConvNetOptions) -> None:
        super().__init__()
        self.stride = options.stride
        self.whitening = nn.Buffer(_compute_whitening_filters(sample, options.stride + 1))
        stage_channels = (options.width * multiplier for multiplier in (1, 3, options.top))
        channels = [len(self.whitening), *stage_channels]
        # Floor-mode pooling saves a third of the compute, but reduces a tiny image to size 0.
        ceil_mode = min(sample.shape[2:]) // options.stride < 20
        self.stages = nn.Sequential(
            *(ConvStage(*pair, options.depth, ceil_mode) for pair in pairwise(channels))
        )

    def forward(self, images: Tensor) -> Tensor:
        whitened = F.conv2d(images, self.whitening, stride=self.stride)
        feature_maps: Tensor = self.stages(F.gelu(whitened))
        # Scaling the features down keeps the head's first updates from saturating the softmax.
        # Not amax: compiled in bfloat16, its backward finds no element equal to the maximum.
        return 0.3 * F.max_pool2d(feature_maps, feature_maps.shape[2:]).flatten(1)


def _compute_whitening_filters(sample: Tensor, kernel_size: int) -> Tensor:
    """Return the filters that decorrelate the patches of `sample`, followed by their negatives."""
    patches = F.unfold(sample, kernel_size, stride=kernel_size)
    patches = patches.transpose(1, 2).flatten(0, 1).double()
    eigenvalues, eigenvectors = torch.linalg.eigh(patches.T @ patches / len(patches))
    filters = (eigenvectors / (eigenvalues + 5e-4).sqrt()).T.flip(0).float()
    return torch.cat([filters, -filters]).view(-1, sample.shape[1], kernel_size, kernel_size)


class ConvStage(nn.Sequential):
    """A convolution with pooling, then `depth` − 1 convolutions, residual if `depth` > 2."""

    def __init__(self, in_channels: int, out_channels: int, depth: int, ceil_mode: bool) -> None:
        super().__init__(
            _make_identity_conv(in_channels, out_channels), nn.MaxPool2d(2, ceil_mode=ceil_mode)
        )
        self.extend([nn.BatchNorm2d(out_channels, momentum=0.3), nn.GELU()])
        self.residual_start = len(self) if depth > 2 else None
        for _ in range(depth - 1):
            self.append(_make_identity_conv(out_channels, out_channels))
            self.extend([nn.BatchNorm2d(out_channels, momentum=0.3), nn.GELU()])

    def forward(self, feature_maps: Tensor) -> Tensor:
        for index, layer in enumerate(self):
            if index == self.residual_start:
                shortcut = feature_maps
            feature_maps = layer(feature_maps)
        return feature_maps + shortcut if self.residual_start else feature_maps


def _make_identity_conv(in_channels: int, out_channels: int) -> nn.Module:
    """Return a 3×3 convolution whose first `in_channels` filters are initialized to identity."""
    layer = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    nn.init.dirac_(layer.weight.data[:in_channels])
    return layer
