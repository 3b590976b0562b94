"""CroSel and its components: the `cross` selector and the `comix` regularizer."""

from dataclasses import replace

from wsl_core import AlgorithmSpec, BenchmarkSpec, Preset, RegularizerSpec, SelectorSpec, hookimpl
from wsl_crosel.benchmarks import build_benchmarks
from wsl_crosel.options import CoMixOptions, CrossOptions

CITATION = (
    "Tian, Wei, Wang and Feng, CroSel: Cross Selection of Confident Pseudo Labels for "
    "Partial-Label Learning, CVPR 2024"
)
MAX_ROWS_PER_CLASS = 250
# The conditions for soft targets. On other images, the warm-up can resolve more labels than
# the probe.
SMALL_IMAGE_DATA = Preset(
    {}, inputs="images", max_rows_per_class=MAX_ROWS_PER_CLASS, min_classes=30
)
SMALL_TINY_IMAGE_DATA = Preset(
    {}, inputs="tiny images", max_rows_per_class=MAX_ROWS_PER_CLASS, min_classes=10
)
SOFT_TARGET_SETTINGS = {"cross.targets": "soft", "cross.probe": True, "warmup": 1}
IMAGE_SETTINGS = {"lr": 0.4, "backbone_lr": 0.2, "main_view": "light", "comix.weight": 0.5}
TINY_IMAGE_SETTINGS = {"comix.batch_share": 0.25}


@hookimpl
def wsl_algorithms() -> list[AlgorithmSpec]:
    return [
        AlgorithmSpec(
            name="crosel",
            summary="Two networks select confident labels for each other, with co-mix.",
            target="wsl_crosel.algorithm:CroSel",
            selector="cross",
            regularizer="comix",
            replayable=True,
            presets=(
                Preset({"augment_warmup": False}, recipe="paper"),
                replace(
                    SMALL_IMAGE_DATA, values=SOFT_TARGET_SETTINGS | IMAGE_SETTINGS, recipe="quick"
                ),
                replace(SMALL_IMAGE_DATA, values={"backbone_lr": 0.125}, recipe="fast"),
                replace(
                    SMALL_TINY_IMAGE_DATA,
                    values=SOFT_TARGET_SETTINGS | TINY_IMAGE_SETTINGS,
                    recipe="quick",
                ),
            ),
            citation=CITATION,
        )
    ]


@hookimpl
def wsl_benchmarks() -> list[BenchmarkSpec]:
    return build_benchmarks()


@hookimpl
def wsl_selectors() -> list[SelectorSpec]:
    return [
        SelectorSpec(
            name="cross",
            summary="Each network trains on the labels that its peer predicts consistently.",
            target="wsl_crosel.cross:CrossSelection",
            options=CrossOptions,
            space={"cross.threshold": (0.7, 0.8, 0.9, 0.95), "cross.history": (2, 3, 5)},
            presets=(
                Preset(
                    {
                        "cross.history": 2,
                        "cross.threshold": 0.8,
                        "cross.confidence": "candidates",
                        "cross.keep_unselected": True,
                    },
                    recipe="quick",
                ),
                Preset({"cross.bank": "steps"}, "quick", "images"),
                Preset({"cross.bank": "pass"}, "fast", "images"),
            ),
            citation=CITATION,
        )
    ]


@hookimpl
def wsl_regularizers() -> list[RegularizerSpec]:
    return [
        RegularizerSpec(
            name="comix",
            summary="Consistency between a weak and a strong view, with MixUp.",
            target="wsl_crosel.comix:CoMix",
            options=CoMixOptions,
            replayable=True,
            space={"comix.weight": (0.25, 0.5, 1, 2, 4), "comix.dynamic": (True, False)},
            presets=(
                Preset({"comix.weight": 4}, recipe="paper", dataset="cifar10"),
                Preset({"comix.batch_share": 0.125}, recipe="quick", inputs="images"),
                Preset({"comix.batch_share": 0.25}, recipe="fast", inputs="images"),
                Preset({"comix.batch_share": 0.25}, recipe="quick", inputs="fine-tuned images"),
                # An MLP memorizes a small table, so every row is selected and λ_d would be zero.
                Preset({"comix.dynamic": False, "comix.weight": 0.5}, "quick", "features"),
            ),
            citation=CITATION,
        )
    ]
