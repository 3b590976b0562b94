"""RandAugment and AutoAugment: sequences of operations, sampled independently for each image."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from wsl_core.learners.neural.augmentation import color, geometry
from wsl_core.learners.neural.augmentation.transfer import to_device

Array = NDArray[Any]

OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "AutoContrast": color.autocontrast,
    "Equalize": color.equalize_histogram,
    "Invert": lambda images, _: 255 - images,
    "Brightness": color.adjust_brightness,
    "Color": color.adjust_saturation,
    "Contrast": color.adjust_contrast,
    "Sharpness": color.adjust_sharpness,
    "Posterize": color.posterize,
    "Solarize": color.solarize,
    "Rotate": geometry.rotate_images,
    "ShearX": geometry.shear_x,
    "ShearY": geometry.shear_y,
    "TranslateX": geometry.translate_x,
    "TranslateY": geometry.translate_y,
}
"""Keyed by torchvision's names. RandAugment samples by index, so the order affects results."""
RANDAUGMENT_OPERATIONS = np.array(["Identity", *(name for name in OPERATIONS if name != "Invert")])


def apply_randaugment(images: Tensor, rng: Generator, levels: Array, probability: float) -> Tensor:
    """Apply one random operation per round, each with the given `probability`.

    `levels` is (rounds, B): the magnitudes, on a scale of 0 to 10.
    """
    batch_size = len(images)
    for level in levels:
        apply_mask = rng.random(batch_size) < probability
        names = np.where(apply_mask, rng.choice(RANDAUGMENT_OPERATIONS, batch_size), "")
        signed = level * rng.choice((-1, 1), batch_size)
        magnitudes = {
            **dict.fromkeys(("Brightness", "Color", "Contrast", "Sharpness"), 0.05 + 0.09 * level),
            **dict.fromkeys(("ShearX", "ShearY", "TranslateX", "TranslateY"), 0.03 * signed),
            "Posterize": 4 + np.floor(0.4 * level),
            "Solarize": 256 - np.floor(25.6 * level),
            "Rotate": 3 * signed,
        }
        images = apply_operations(images, names, magnitudes)
    return images


def apply_autoaugment(images: Tensor, rng: Generator, policy: str) -> Tensor:
    """Apply a random two-step sub-policy of torchvision's `cifar10` or `svhn` policy."""
    policy_names, probabilities, levels = _load_autoaugment_policy(policy)
    batch_size = len(images)
    subpolicy = rng.integers(len(policy_names), size=batch_size)
    for step in range(2):
        apply_mask = rng.random(batch_size) < probabilities[subpolicy, step]
        names = np.where(apply_mask, policy_names[subpolicy, step], "")
        level = levels[subpolicy, step] / 9
        signed = level * rng.choice((-1, 1), batch_size)
        magnitudes = {  # The same ranges as torchvision's.
            **dict.fromkeys(("Brightness", "Color", "Contrast", "Sharpness"), 1 + 0.9 * signed),
            **dict.fromkeys(("ShearX", "ShearY"), 0.3 * signed),
            **dict.fromkeys(("TranslateX", "TranslateY"), 150 / 331 * signed),
            "Posterize": 8 - np.round(4 * level),
            "Solarize": 255 * (1 - level),
            "Rotate": 30 * signed,
        }
        images = apply_operations(images, names, magnitudes)
    return images


def apply_operations(images: Tensor, names: Array, magnitudes: Mapping[str, Array]) -> Tensor:
    """Apply operation `names[i]` to image i, with magnitude `magnitudes[names[i]][i]`.

    A name that is not in `OPERATIONS` leaves its image unchanged.
    """
    images = images.clone()
    for name, operation in OPERATIONS.items():
        indices = np.flatnonzero(names == name)
        if len(indices):
            magnitude = magnitudes[name][indices] if name in magnitudes else np.zeros(len(indices))
            index = to_device(indices, images.device)
            images[index] = operation(images[index], to_device(magnitude, images.device))
    return images


@cache
def _load_autoaugment_policy(name: str) -> tuple[Array, Array, Array]:
    """Return the operation names, probabilities and levels, each (sub-policies, 2)."""
    from torchvision.transforms import AutoAugment, AutoAugmentPolicy

    subpolicies = AutoAugment(AutoAugmentPolicy(name)).policies
    names, probabilities, levels = (
        np.array([[step[field] or 0 for step in steps] for steps in subpolicies])
        for field in range(3)
    )
    return names, probabilities, levels
