"""Label-free image features: pooled responses to whitened patches (Coates et al., 2011)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from wsl_core import Task

MAX_SIDE = 32
"""Larger images are downscaled to this height and width."""
MIN_FILTERS, MAX_FILTERS = 8, 256
FEATURES_PER_FILTER = 8
"""Two signs in each cell of a 2×2 grid."""
MAX_FEATURE_VALUES = 2**27
"""512 MiB in float32. The filter count is reduced to stay within this limit."""
SAMPLE_IMAGE_COUNT, BATCH_SIZE = 2048, 64
ACTIVATION_THRESHOLD = 0.5
"""In standard deviations of the filter responses."""


def extract_patch_features(task: Task) -> Tensor:
    """Return (N, d) features of the training images. Filters are patches sampled from them."""
    max_count_for_memory = MAX_FEATURE_VALUES // (FEATURES_PER_FILTER * task.num_rows)
    filter_count = max(MIN_FILTERS, min(MAX_FILTERS, task.num_rows // 2, max_count_for_memory))
    weight, bias = _fit_filters(task, filter_count)
    features = weight.new_zeros(task.num_rows, FEATURES_PER_FILTER * filter_count)
    for images, output in zip(
        map(_downscale_images, task.iterate_inputs(BATCH_SIZE)),
        features.split(BATCH_SIZE),
        strict=True,
    ):
        for view in (images, images.flip(3)) if task.mirror else (images,):
            responses = F.linear(_extract_patches(view), weight, bias).relu_()
            output += F.adaptive_avg_pool2d(responses.permute(0, 3, 1, 2), 2).flatten(1)
    return features.sqrt_()


def _fit_filters(task: Task, filter_count: int) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of a linear layer with each filter and its negative."""
    sample_stride = -(-task.num_rows // SAMPLE_IMAGE_COUNT)
    images = torch.cat(
        [_downscale_images(inputs[:1]) for inputs in task.iterate_inputs(sample_stride)]
    ).cpu()
    patches = _extract_patches(images).flatten(0, 2)
    patches = patches[torch.randint(len(patches), (min(4 * len(patches), 2**16),))].double()
    mean = patches.mean(0)
    centered = patches - mean
    variances, directions = torch.linalg.eigh(centered.T @ centered / len(centered))
    whitening = directions / (variances + 0.05 * variances.mean() + 1e-12).sqrt()
    filters = F.normalize(centered[torch.arange(filter_count) % len(centered)] @ whitening)
    weight = filters @ whitening.T
    weight = torch.cat([weight, -weight]) / (centered @ weight.T).std().clamp_min(1e-12)
    bias = -weight @ mean - ACTIVATION_THRESHOLD
    return weight.to(task.candidates.device).float(), bias.to(task.candidates.device).float()


def _downscale_images(images: Tensor) -> Tensor:
    height, width = images.shape[2:]
    return F.adaptive_avg_pool2d(images, (min(height, MAX_SIDE), min(width, MAX_SIDE)))


def _extract_patches(images: Tensor) -> Tensor:
    """Return (B, rows, columns, values) patches, normalized for brightness and contrast."""
    side = min(images.shape[2:])
    size, stride = min(side, side // 8 + 2), 2 if side >= 24 else 1
    patches = images.unfold(2, size, stride).unfold(3, size, stride).movedim(1, 3).flatten(3)
    patches = patches - 0.8 * patches.mean(3, keepdim=True)
    return patches / (patches.square().mean(3, keepdim=True) + 0.02).sqrt()
