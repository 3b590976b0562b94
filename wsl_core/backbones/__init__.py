"""The built-in backbones, registered through the public plugin hook."""

from dataclasses import replace

from wsl_core.backbones.options import ConvNetOptions, MlpOptions, PretrainedOptions, TimmOptions
from wsl_core.plugins.hooks import hookimpl
from wsl_core.plugins.specs import BackboneSpec, Preset

PRETRAINED = BackboneSpec(
    name="timm",
    summary="A timm model with pretrained weights, selected by --pretrained or --freeze.",
    target="wsl_core.backbones.pretrained:build_pretrained",
    options=PretrainedOptions,
    standardises=True,
)
PRETRAINED_EMPTY = replace(PRETRAINED, target="wsl_core.backbones.pretrained:build_without_weights")
"""The same architecture with no download, for weights that are loaded from a run directory."""


@hookimpl
def wsl_backbones() -> list[BackboneSpec]:
    timm_target = "wsl_core.backbones.timm_models:build_timm_model"
    return [
        BackboneSpec(
            name="convnet",
            summary="Six convolutions on a whitening stem: the most accuracy per CPU minute.",
            target="wsl_core.backbones.convnet:build_convnet",
            options=ConvNetOptions,
            replayable=True,
            presets=(Preset({"convnet.width": 16}, inputs="tiny images"),),
        ),
        BackboneSpec(
            name="mlp",
            summary="A multi-layer perceptron, for features or flattened images.",
            target="wsl_core.backbones.mlp:build_mlp",
            options=MlpOptions,
            replayable=True,
        ),
        BackboneSpec(
            name="wrn_34_10",
            summary="The CroSel paper's WideResNet.",
            target=timm_target,
            replayable=True,
        ),
        BackboneSpec(
            name="wrn_28_2",
            summary="A small WideResNet. Any wrn_DEPTH_WIDTH works, with a depth of 10, 16, 22, …",
            target=timm_target,
            accepts=lambda name: name.startswith("wrn_"),
            replayable=True,
        ),
        BackboneSpec(
            name="timm",
            summary="Any timm model, by its own name, such as resnet18. See also --pretrained.",
            target=timm_target,
            options=TimmOptions,
            accepts=lambda name: True,
        ),
    ]
