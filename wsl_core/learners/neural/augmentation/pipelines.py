"""The augmentation pipelines behind the view names `plain`, `weak`, `main` and `strong`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from wsl_core.config.schema import TrainingConfig
from wsl_core.learners.neural.augmentation import color, geometry
from wsl_core.learners.neural.augmentation.policies import apply_autoaugment, apply_randaugment
from wsl_core.learners.neural.augmentation.transfer import to_device

View = Callable[[Tensor, Generator], Tensor]
"""Maps stored inputs (uint8 images or float features) to inputs of the same shape and dtype."""


def build_views(training: TrainingConfig, feature_std: Tensor | None = None) -> dict[str, View]:
    """Return the views by name: for features if `feature_std` (d,) is given, else for images."""
    if feature_std is None:
        augmenter = ImageAugmenter(training.mirror, training.shift)
        # The keys are the values of the `main_view` and `strong_view` options.
        pipelines: dict[str, View] = {
            "weak": augmenter.apply_weak,
            "cutout": augmenter.apply_cutout,
            "light": augmenter.apply_color_jitter,
            "wobble": augmenter.apply_random_affine,
            "resized": augmenter.apply_resized_crop,
            "randaugment": augmenter.apply_randaugment,
            "autoaugment": augmenter.apply_cifar10_autoaugment,
            "autoaugment-svhn": augmenter.apply_svhn_autoaugment,
        }
        return {
            "plain": _apply_identity,
            "weak": pipelines["weak"],
            "main": pipelines[training.main_view],
            "strong": pipelines[training.strong_view],
        }
    noise_std = training.noise * feature_std

    def add_gaussian_noise(inputs: Tensor, rng: Generator) -> Tensor:
        noise = rng.standard_normal(tuple(inputs.shape), np.float32)
        return inputs + noise_std * to_device(noise, inputs.device)

    views: dict[str, View] = dict.fromkeys(("plain", "weak", "main"), _apply_identity)
    return views | {"strong": add_gaussian_noise}


def _apply_identity(inputs: Tensor, rng: Generator) -> Tensor:
    return inputs


class ImageAugmenter:
    """The image pipelines. Offsets and cutout sizes are fractions of the shorter image side."""

    def __init__(self, horizontal_flip: bool, max_shift: float) -> None:
        self.horizontal_flip, self.max_shift = horizontal_flip, max_shift

    def apply_weak(self, images: Tensor, rng: Generator) -> Tensor:
        """Apply the weak augmentation: a random shift and, if enabled, a horizontal flip."""
        return self._shift_and_flip(images, rng, self.max_shift)

    def apply_cutout(self, images: Tensor, rng: Generator) -> Tensor:
        """Apply the weak augmentation, then a small cutout."""
        return _apply_random_cutout(self.apply_weak(images, rng), rng, 0.375, fill=127)

    def apply_randaugment(self, images: Tensor, rng: Generator) -> Tensor:
        """Apply CroSel's strong view: the weak augmentation, two RandAugment rounds, a cutout."""
        levels = rng.integers(1, 10, (2, len(images)))
        images = apply_randaugment(self.apply_weak(images, rng), rng, levels, probability=0.5)
        return _apply_random_cutout(images, rng, 0.5, fill=127)

    def apply_cifar10_autoaugment(self, images: Tensor, rng: Generator) -> Tensor:
        """Apply CRDPLL's and POP's strong view: the weak augmentation, a cutout, AutoAugment."""
        images = _apply_random_cutout(self.apply_weak(images, rng), rng, 0.5, fill=0)
        return apply_autoaugment(images, rng, "cifar10")

    def apply_svhn_autoaugment(self, images: Tensor, rng: Generator) -> Tensor:
        """Apply a large cutout, then AutoAugment's SVHN policy, with no shift or flip."""
        return apply_autoaugment(_apply_random_cutout(images, rng, 0.625, fill=0), rng, "svhn")

    def apply_resized_crop(self, images: Tensor, rng: Generator) -> Tensor:
        """Apply PiCO's key view: a random resized crop, three RandAugment rounds, a cutout."""
        batch_size = len(images)
        area = rng.uniform(0.2, 1, batch_size)
        # Bound the aspect ratio so that neither side of the crop exceeds the image.
        max_log_ratio = np.minimum(np.log(4 / 3), -np.log(area))
        aspect_ratio = np.exp(rng.uniform(-max_log_ratio, max_log_ratio))
        width, height = np.sqrt(area * aspect_ratio), np.sqrt(area / aspect_ratio)
        x, y = rng.uniform(-1, 1, (2, batch_size)) * (1 - width, 1 - height)
        images = _warp_images(images, np.array([[width, 0 * x, x], [0 * y, height, y]]))
        images = self._shift_and_flip(images, rng, max_shift=0)
        images = apply_randaugment(images, rng, rng.uniform(0, 10, (3, batch_size)), probability=1)
        return _apply_random_cutout(images, rng, rng.uniform(0, 0.5, batch_size), fill=122)

    def apply_color_jitter(self, images: Tensor, rng: Generator) -> Tensor:
        """Apply the weak augmentation, brightness and contrast jitter, and a small cutout.

        Short runs underfit with anything stronger.
        """
        brightness, contrast = to_device(rng.uniform(0.7, 1.3, (2, len(images))), images.device)
        images = color.adjust_brightness(self.apply_weak(images, rng), brightness)
        return _apply_random_cutout(color.adjust_contrast(images, contrast), rng, 0.375, fill=127)

    def apply_random_affine(self, images: Tensor, rng: Generator) -> Tensor:
        """Apply the weak augmentation, then a small bilinear affine warp.

        This suits tiny images, for which a shift of one pixel is already large.
        """
        matrices = np.eye(2, 3)[..., None] + rng.uniform(-0.15, 0.15, (2, 3, len(images)))
        return _warp_images(self.apply_weak(images, rng), matrices)

    def _shift_and_flip(self, images: Tensor, rng: Generator, max_shift: float) -> Tensor:
        short_side = min(images.shape[2:])
        max_offset = min(int(max_shift * short_side + 0.5), short_side - 1)
        if not max_offset and not self.horizontal_flip:
            return images
        offsets = rng.integers(-max_offset, max_offset + 1, (2, len(images)))
        offset_y, offset_x = to_device(offsets, images.device)
        flip_probability = 0.5 if self.horizontal_flip else 0
        flip_mask = to_device(rng.random(len(images)) < flip_probability, images.device)
        return geometry.crop_and_flip(images, offset_y, offset_x, flip_mask)


def _apply_random_cutout(
    images: Tensor, rng: Generator, size_fraction: float | NDArray[Any], fill: int
) -> Tensor:
    """Fill a randomly centered square whose side is `size_fraction` of the shorter image side."""
    batch_size, _, height, width = images.shape
    sizes = np.round(np.full(batch_size, size_fraction) * min(height, width)).astype(np.int64)
    centers = rng.integers(height, size=batch_size), rng.integers(width, size=batch_size)
    center_y, center_x, size = to_device(np.stack([*centers, sizes]), images.device)
    return geometry.apply_cutout(images, center_y, center_x, size, fill)


def _warp_images(images: Tensor, matrices: NDArray[Any]) -> Tensor:
    """Warp `images` by (2, 3, B) affine matrices, and return them in channels-last format."""
    warped = geometry.warp_affine(images, to_device(matrices, images.device).permute(2, 0, 1))
    return warped.contiguous(memory_format=torch.channels_last)
