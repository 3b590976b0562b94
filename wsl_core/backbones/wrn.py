"""CIFAR-style WideResNets, assembled from timm's ResNetV2 and registered with timm."""

import re
from typing import Any

import timm
from timm.layers import ClassifierHead, create_conv2d
from timm.models import ResNetV2, build_model_with_cfg, register_model
from torch import nn

from wsl_core.errors import InputError

NAME_PATTERN = re.compile(r"wrn_(\d+)_(\d+)")


class WideResNet(ResNetV2):
    def __init__(
        self, depth: int, width: int, in_chans: int = 3, global_pool: str = "avg", **kwargs: Any
    ) -> None:
        super().__init__(
            layers=[(depth - 4) // 6] * 3,
            channels=(16 * width, 32 * width, 64 * width),
            in_chans=in_chans,
            stem_chs=16,
            basic=True,
            bottle_ratio=1.0,
            norm_layer=nn.BatchNorm2d,
            conv_layer=create_conv2d,
            **kwargs,
        )
        # Replace timm's ImageNet stem (a strided 7×7 with pooling) and head (a 1×1 convolution).
        stem = nn.Conv2d(in_chans, 16, 3, padding=1, bias=False)
        nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
        self.stem = nn.Sequential(stem)
        self.head = ClassifierHead(self.num_features, self.num_classes, pool_type=global_pool)
        if isinstance(self.head.fc, nn.Linear):
            nn.init.zeros_(self.head.fc.bias)


def register_wide_resnet(name: str) -> None:
    """Register the model `name`, of the form `wrn_DEPTH_WIDTH`, with `timm.create_model`."""
    match = NAME_PATTERN.fullmatch(name)
    depth, width = map(int, match.groups()) if match else (0, 0)
    if depth % 6 != 4 or not 10 <= depth <= 202 or not 1 <= width <= 32:
        raise InputError(
            f"backbone={name} is not a valid WideResNet. Expected wrn_DEPTH_WIDTH, with a "
            "depth of 10, 16, 22, 28, 34, … 202 and a width from 1 to 32."
        )

    def create_model(pretrained: bool = False, **kwargs: Any) -> nn.Module:
        # timm logs a warning if `pretrained_cfg` is missing.
        kwargs["pretrained_cfg"] = kwargs.get("pretrained_cfg") or {"input_size": (3, 32, 32)}
        return build_model_with_cfg(
            WideResNet, name, pretrained, depth=depth, width=width, **kwargs
        )

    if not timm.is_model(name):
        create_model.__name__ = name
        register_model(create_model)


for _name in ("wrn_16_4", "wrn_28_2", "wrn_28_10", "wrn_34_10"):
    register_wide_resnet(_name)
