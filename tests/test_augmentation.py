"""Each operation matches Pillow or torchvision, with a different magnitude for each image."""

from typing import get_args

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps
from torchvision.transforms.v2 import functional as TF

from wsl_core.config.schema import StrongView, TrainingConfig
from wsl_core.learners.neural.augmentation import geometry, policies
from wsl_core.learners.neural.augmentation.pipelines import build_views

FACTORS = [0.05, 0.5, 0.86, 1.9]
FRACTIONS = [-0.27, -0.09, 0.03, 0.21]


def make_affine_reference(get_coefficients):
    return lambda image, v: image.transform(image.size, Image.AFFINE, get_coefficients(image, v))


PILLOW_REFERENCES = {
    "AutoContrast": (lambda image, _: ImageOps.autocontrast(image), FACTORS),
    "Equalize": (lambda image, _: ImageOps.equalize(image), FACTORS),
    "Invert": (lambda image, _: ImageOps.invert(image), FACTORS),
    "Brightness": (lambda image, v: ImageEnhance.Brightness(image).enhance(v), FACTORS),
    "Color": (lambda image, v: ImageEnhance.Color(image).enhance(v), FACTORS),
    "Contrast": (lambda image, v: ImageEnhance.Contrast(image).enhance(v), FACTORS),
    "Sharpness": (lambda image, v: ImageEnhance.Sharpness(image).enhance(v), FACTORS),
    "Posterize": (ImageOps.posterize, [4, 5, 7, 8]),
    "Solarize": (ImageOps.solarize, [0, 26, 128, 256]),
    "Rotate": (lambda image, v: image.rotate(v), [-27, -3, 12, 21]),
    "ShearX": (make_affine_reference(lambda image, v: (1, v, 0, 0, 1, 0)), FRACTIONS),
    "ShearY": (make_affine_reference(lambda image, v: (1, 0, 0, v, 1, 0)), FRACTIONS),
    "TranslateX": (
        make_affine_reference(lambda image, v: (1, 0, v * image.width, 0, 1, 0)),
        FRACTIONS,
    ),
    "TranslateY": (
        make_affine_reference(lambda image, v: (1, 0, 0, 0, 1, v * image.height)),
        FRACTIONS,
    ),
}


def make_random_images(channels=3, batch_size=4, height=32, width=28):
    pixels = np.random.default_rng(0).integers(
        20, 220, (batch_size, height, width, channels), np.uint8
    )
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", policies.OPERATIONS)
def test_operations_match_pillow(name, channels):
    reference, magnitudes = PILLOW_REFERENCES[name]
    images = make_random_images(channels)
    actual = policies.apply_operations(images, np.array([name] * 4), {name: np.array(magnitudes)})
    pil_images = map(reference, map(TF.to_pil_image, images), magnitudes)
    expected = torch.stack([TF.pil_to_tensor(image) for image in pil_images])
    mismatch_mask = (actual.int() - expected.int()).abs() > 1
    # Pillow rotates in fixed point, so a pixel on a boundary can come from its neighbor.
    assert mismatch_mask.float().mean() <= (0.002 if name == "Rotate" else 0)
    assert torch.equal(images, make_random_images(channels))


def test_crop_matches_torchvision():
    images = make_random_images()
    offset_y, offset_x, flip_mask = [-4, 0, 3, 4], [4, -2, 0, -4], [True, False, True, False]
    actual = geometry.crop_and_flip(images, *map(torch.tensor, (offset_y, offset_x, flip_mask)))
    for index, padded in enumerate(TF.pad(images, [4], padding_mode="reflect")):
        window = TF.crop(padded, 4 + offset_y[index], 4 + offset_x[index], 32, 28)
        assert torch.equal(
            actual[index], TF.horizontal_flip(window) if flip_mask[index] else window
        )


def test_cutout_matches_torchvision_and_is_clipped_at_the_border():
    images = make_random_images(batch_size=2)
    actual = geometry.apply_cutout(images, *torch.tensor([[16, 2], [10, 27], [16, 16]]), fill=127)
    assert torch.equal(actual[0], TF.erase(images[0], 8, 2, 16, 16, torch.tensor(127)))
    assert torch.equal(actual[1], TF.erase(images[1], 0, 19, 10, 9, torch.tensor(127)))


def test_warp_affine_matches_torchvision_resized_crop():
    images = make_random_images(batch_size=1, width=32)
    actual = geometry.warp_affine(images, torch.tensor([[[0.5, 0, 0.25], [0, 0.75, -0.125]]]))
    expected = TF.resized_crop(images.float(), 2, 12, 24, 16, [32, 32], antialias=False)
    # At the crop's border, warp_affine interpolates with outside pixels; torchvision does not.
    assert (actual - expected)[..., 1:-1, 1:-1].abs().max() <= 1


@pytest.mark.parametrize("strong_view", get_args(StrongView))
@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 20), (1, 8, 8)])
def test_views_are_sampled_per_image_and_deterministic_given_the_seed(strong_view, shape):
    copies = make_random_images(shape[0], 1, *shape[1:]).expand(64, -1, -1, -1)
    views = build_views(TrainingConfig(strong_view=strong_view))
    for name, min_unique_count in (("weak", 12), ("strong", 50)):
        sampled = views[name](copies, np.random.default_rng(0))
        assert (sampled.shape, sampled.dtype) == (copies.shape, torch.uint8)
        assert len(sampled.unique(dim=0)) >= min_unique_count
        assert torch.equal(sampled, views[name](copies, np.random.default_rng(0)))


def test_randaugment_samples_14_operations_with_probability_one_half(monkeypatch):
    sampled = []

    def record_operations(images, names, magnitudes):
        sampled.extend(names)
        return images

    monkeypatch.setattr(policies, "apply_operations", record_operations)
    images = make_random_images(batch_size=2000, height=4, width=4)
    build_views(TrainingConfig())["strong"](images, np.random.default_rng(0))
    assert set(sampled) == {"", "Identity", *PILLOW_REFERENCES} - {"Invert"}
    assert sampled.count("") == pytest.approx(2000, rel=0.05)


@pytest.mark.parametrize(("mirror", "flip_probability"), [(True, 0.5), (False, 0)])
def test_mirror_sets_the_flip_probability(mirror, flip_probability):
    images = make_random_images(batch_size=400)
    weak = build_views(TrainingConfig(mirror=mirror, shift=0))["weak"]
    is_flipped = (weak(images, np.random.default_rng(0)) == images.flip(3)).flatten(1).all(1)
    assert is_flipped.float().mean().item() == pytest.approx(flip_probability, rel=0.15)


@pytest.mark.parametrize("strong_view", get_args(StrongView))
@pytest.mark.parametrize(("height", "width"), [(1, 1), (1, 9), (40, 2)])
def test_views_accept_very_narrow_images(strong_view, height, width):
    images = make_random_images(3, 100, height, width)
    view = build_views(TrainingConfig(strong_view=strong_view, shift=0.5))["strong"]
    assert view(images, np.random.default_rng(0)).shape == images.shape
