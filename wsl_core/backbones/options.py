"""Options of the built-in backbones. Importing this module does not import torch."""

from dataclasses import dataclass
from typing import Literal

from wsl_core.plugins.options import option


@dataclass(frozen=True)
class ConvNetOptions:
    width: int = option(
        32, "Base channel count; the stages have 1, 3 and `top` times as many.", low=8, high=1024
    )
    stride: int = option(1, "Stride of the whitening stem.", low=1, high=8)
    depth: int = option(
        2,
        "Convolutions per stage; above 2, a skip connection is added.",
        low=2,
        high=9,
        identifies="if changed",
    )
    top: int = option(
        6, "Channel multiplier of the last stage.", low=1, high=16, identifies="if changed"
    )


@dataclass(frozen=True)
class MlpOptions:
    width: int = option(500, "Units per hidden layer.", low=1, high=16_384)
    depth: int = option(1, "Number of hidden layers; 0 gives a linear model.", low=0, high=64)
    dropout: float = option(0.0, "Dropout probability after each hidden layer.", low=0, high=0.99)
    bins: int = option(
        1,
        "Quantile bins per feature; above 1, features are encoded piecewise-linearly.",
        low=1,
        high=256,
        identifies="if changed",
    )
    noise: float = option(
        0.0,
        "Gaussian input noise during training, in standard deviations.",
        low=0,
        identifies="if changed",
    )
    masking: float = option(
        0.0,
        "Probability of masking each feature during training.",
        low=0,
        high=0.99,
        identifies="if changed",
    )


@dataclass(frozen=True)
class TimmOptions:
    stem: Literal["imagenet", "auto"] = option(
        "imagenet",
        "auto gives a ResNet a stem without downsampling, for images of up to 64 pixels.",
        identifies="if changed",
    )


@dataclass(frozen=True)
class PretrainedOptions:
    size: int = option(224, "Input resolution; by default, that of the weights.", low=16, high=1024)
    crop_mode: Literal["center", "squash", "border", "auto"] = option(
        "center",
        "How a non-square image becomes square; auto never crops its long side.",
        identifies="if changed",
    )
    definition: str | None = option(
        None,
        "The architecture of an hf-hub: or local-dir: model, as JSON. Set automatically.",
        identifies="if changed",
    )
