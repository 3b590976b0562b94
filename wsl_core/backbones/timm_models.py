"""Any timm model as a randomly initialized backbone."""

import timm
from torch import Tensor, nn

from wsl_core.backbones.options import TimmOptions
from wsl_core.backbones.timm_names import is_external, validate_registry_name
from wsl_core.backbones.wrn import register_wide_resnet
from wsl_core.errors import InputError

MAX_SMALL_IMAGE_SIDE = 64


def build_timm_model(name: str, sample: Tensor, options: object) -> nn.Module:
    if name.startswith("wrn_"):
        register_wide_resnet(name)
    if is_external(name):
        raise InputError(
            f"backbone={name} names pretrained weights. Give --pretrained or --freeze."
        )
    validate_registry_name(name)
    validate_image_sample(name, sample)
    config = timm.get_pretrained_cfg(name.partition(".")[0])
    kwargs = {"img_size": tuple(sample.shape[2:])} if config and config.fixed_input_size else {}
    model = timm.create_model(name, num_classes=0, in_chans=sample.shape[1], **kwargs)  # type: ignore[arg-type]
    is_adaptive = isinstance(options, TimmOptions) and options.stem == "auto"
    is_small = max(sample.shape[2:]) <= MAX_SMALL_IMAGE_SIDE
    if is_adaptive and is_small and isinstance(model, timm.models.ResNet):
        _remove_stem_downsampling(model)
    return model


def validate_image_sample(name: str, sample: Tensor) -> None:
    if sample.ndim != 4:
        raise InputError(
            f"backbone={name} takes images, but the inputs are feature vectors. Use --backbone mlp."
        )


def _remove_stem_downsampling(model: timm.models.ResNet) -> None:
    """Give a ResNet the CIFAR stem: a 3×3 first convolution of stride 1, and no pooling."""
    is_deep = isinstance(model.conv1, nn.Sequential)
    first = next(module for module in model.conv1.modules() if isinstance(module, nn.Conv2d))
    convolution = nn.Conv2d(first.in_channels, first.out_channels, 3, padding=1, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    model.set_submodule("conv1.0" if is_deep else "conv1", convolution)
    model.set_submodule("maxpool", nn.Identity())
