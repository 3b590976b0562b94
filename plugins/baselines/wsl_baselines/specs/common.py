"""Presets and search ranges that several baselines use."""

from collections.abc import Mapping
from functools import partial

from wsl_core import AlgorithmSpec, Preset

make_replayable_spec = partial(AlgorithmSpec, replayable=True)


def prefix_keys[T](algorithm: str, **values: T) -> dict[str, T]:
    """Return `values` with keys of the form "ALGORITHM.OPTION"."""
    return {f"{algorithm}.{key}": value for key, value in values.items()}


def make_paper_preset(**values: object) -> Preset:
    return Preset(values, "paper")


def make_image_preset(values: Mapping[str, object]) -> Preset:
    return Preset(values, "quick", "images")


def make_tiny_image_preset(values: Mapping[str, object]) -> Preset:
    return Preset(values, "quick", "tiny images")


# RC's authors' settings, and PLENCH's for images. The fallback for methods whose authors give none.
PAPER_ADAM_PRESET = make_paper_preset(
    optimizer="adam", lr=1e-3, batch_size=256, schedule="constant"
)
# For losses that the `quick` recipe's Muon leaves far from converged on tiny images.
SLOW_LOSS_PRESETS = (
    PAPER_ADAM_PRESET,
    make_tiny_image_preset({"optimizer": "adam", "lr": 0.01, "backbone_lr": 1, "momentum": 0.9}),
)
AUTOAUGMENT_PRESETS = (
    make_paper_preset(strong_view="autoaugment"),
    Preset({"strong_view": "autoaugment-svhn"}, "paper", dataset="svhn"),
)

EMBEDDING_SIZES = (64, 128, 256)
QUEUE_LENGTHS = (4096, 8192)
