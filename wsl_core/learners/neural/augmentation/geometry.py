"""Geometric operations on (B, C, H, W) uint8 images. Parameters are (B,) unless stated."""

import torch
from torch import Tensor
from torch.nn import functional as F


def crop_and_flip(images: Tensor, offset_y: Tensor, offset_x: Tensor, flip_mask: Tensor) -> Tensor:
    """Shift the crop window by integer offsets, with reflection padding, then flip horizontally."""
    y, x = _make_pixel_indices(images)
    x = torch.where(flip_mask[:, None, None], x.flip(-1), x)
    height, width = images.shape[2:]
    row_indices = _reflect_indices(y + offset_y[:, None, None], height)
    return _gather_pixels(images, row_indices, _reflect_indices(x + offset_x[:, None, None], width))


def apply_cutout(
    images: Tensor, center_y: Tensor, center_x: Tensor, size: Tensor, fill: int
) -> Tensor:
    """Set a `size` × `size` square, clipped at the border, to the pixel value `fill`."""
    size = size[:, None, None]
    y, x = _make_pixel_indices(images)
    y, x = y - center_y[:, None, None] + size // 2, x - center_x[:, None, None] + size // 2
    square_mask = ((y >= 0) & (y < size)) & ((x >= 0) & (x < size))
    return images.clone().masked_fill_(square_mask[:, None], fill)


def rotate_images(images: Tensor, degrees: Tensor) -> Tensor:
    """Rotate counterclockwise about the image center."""
    cos, sin = degrees.deg2rad().cos()[:, None, None], degrees.deg2rad().sin()[:, None, None]
    y, x = _make_pixel_centers(images)
    center_y, center_x = images.shape[2] / 2, images.shape[3] / 2
    y, x = y - center_y, x - center_x
    return _sample_nearest(images, sin * x + cos * y + center_y, cos * x - sin * y + center_x)


def shear_x(images: Tensor, factor: Tensor) -> Tensor:
    y, x = _make_pixel_centers(images)
    return _sample_nearest(images, y, x + factor[:, None, None] * y)


def shear_y(images: Tensor, factor: Tensor) -> Tensor:
    y, x = _make_pixel_centers(images)
    return _sample_nearest(images, y + factor[:, None, None] * x, x)


def translate_x(images: Tensor, width_fraction: Tensor) -> Tensor:
    y, x = _make_pixel_centers(images)
    return _sample_nearest(images, y, x + width_fraction[:, None, None] * images.shape[3])


def translate_y(images: Tensor, height_fraction: Tensor) -> Tensor:
    y, x = _make_pixel_centers(images)
    return _sample_nearest(images, y + height_fraction[:, None, None] * images.shape[2], x)


def warp_affine(images: Tensor, matrices: Tensor) -> Tensor:
    """Warp bilinearly by (B, 2, 3) matrices from output to input coordinates, both in [−1, 1]."""
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    warped = F.grid_sample(images.float(), grid, padding_mode="border", align_corners=False)
    return warped.round_().to(torch.uint8)


def _make_pixel_indices(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row indices (1, H, 1) and the column indices (1, 1, W)."""
    y, x = (torch.arange(size, device=images.device) for size in images.shape[2:])
    return y[None, :, None], x[None, None, :]


def _make_pixel_centers(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the y (1, H, 1) and x (1, 1, W) coordinates of the pixel centers."""
    y, x = _make_pixel_indices(images)
    return y + 0.5, x + 0.5


def _reflect_indices(indices: Tensor, size: int) -> Tensor:
    """Map out-of-range indices into [0, size), as reflection padding does."""
    return size - 1 - (size - 1 - indices.abs()).abs()


def _sample_nearest(images: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Sample the pixel that contains each (y, x) coordinate, or 0 outside the image."""
    height, width = images.shape[2:]
    in_bounds = ((y >= 0) & (y < height)) & ((x >= 0) & (x < width))
    row_indices, column_indices = y.long().clamp(0, height - 1), x.long().clamp(0, width - 1)
    return _gather_pixels(images, row_indices, column_indices).mul_(in_bounds[:, None])


def _gather_pixels(images: Tensor, row_indices: Tensor, column_indices: Tensor) -> Tensor:
    """Read each output pixel from its source indices, which broadcast to (B, H, W)."""
    batch_size, channels, height, width = images.shape
    pixels = images.permute(0, 2, 3, 1).reshape(batch_size, height * width, channels)
    index = (row_indices * width + column_indices).view(batch_size, -1, 1).expand(-1, -1, channels)
    return pixels.gather(1, index).view(batch_size, height, width, channels).permute(0, 3, 1, 2)
