"""Color operations that match Pillow's ImageEnhance and ImageOps.

Each takes (B, C, H, W) uint8 images and a (B,) magnitude. A `factor` of 1 is the identity.
"""

import torch
from torch import Tensor
from torch.nn import functional as F


def adjust_brightness(images: Tensor, factor: Tensor) -> Tensor:
    return _blend_images(images.new_zeros(()), images, factor)


def adjust_saturation(images: Tensor, factor: Tensor) -> Tensor:
    return _blend_images(_to_grayscale(images), images, factor)


def adjust_contrast(images: Tensor, factor: Tensor) -> Tensor:
    mean_luminance = _to_grayscale(images).mean((1, 2, 3), keepdim=True).round()
    return _blend_images(mean_luminance, images, factor)


def adjust_sharpness(images: Tensor, factor: Tensor) -> Tensor:
    blurred = images.float()
    # Pillow's SMOOTH filter: the 3×3 sum plus four times the center, with the border unchanged.
    window_sum = F.avg_pool2d(blurred, 3, stride=1, padding=1, divisor_override=1)
    blurred[..., 1:-1, 1:-1] = ((window_sum + 4 * blurred) / 13).round()[..., 1:-1, 1:-1]
    return _blend_images(blurred, images, factor)


def posterize(images: Tensor, bit_count: Tensor) -> Tensor:
    """Keep the `bit_count` most significant bits of each pixel value."""
    return images & _unsqueeze_to_4d(256 - 2 ** (8 - bit_count.long())).to(torch.uint8)


def solarize(images: Tensor, threshold: Tensor) -> Tensor:
    """Invert the pixel values at or above `threshold`."""
    return torch.where(images < _unsqueeze_to_4d(threshold), images, 255 - images)


def autocontrast(images: Tensor, _magnitude: Tensor) -> Tensor:
    """Rescale each channel to the full range of 0 to 255."""
    # Imported lazily: torchvision takes over a second to import, and most runs do not need it.
    from torchvision.transforms.v2 import functional

    return functional.autocontrast(images)  # type: ignore[no-any-return]


def equalize_histogram(images: Tensor, _magnitude: Tensor) -> Tensor:
    from torchvision.transforms.v2 import functional

    return functional.equalize(images.contiguous())  # type: ignore[no-any-return]


def _unsqueeze_to_4d(values: Tensor) -> Tensor:
    """Reshape (B,) values to (B, 1, 1, 1), which broadcasts against images."""
    return values.view(-1, 1, 1, 1)


def _to_grayscale(images: Tensor) -> Tensor:
    """Return the (B, 1, H, W) float luminance."""
    if images.shape[1] == 1:
        return images.float()
    red, green, blue = images.split(1, dim=1)
    return torch.round(0.299 * red + 0.587 * green + 0.114 * blue)


def _blend_images(base: Tensor, images: Tensor, factor: Tensor) -> Tensor:
    """Interpolate from `base` (factor 0) to `images` (factor 1); extrapolate above 1."""
    blended = images.float().sub_(base).mul_(_unsqueeze_to_4d(factor)).add_(base)
    return blended.clamp_(0, 255).to(torch.uint8)
