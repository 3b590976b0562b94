"""Encodes images as the features of a frozen pretrained backbone."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, override

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from wsl_core.config.run_config import Component
from wsl_core.data.dataset import Column, Dataset, Split
from wsl_core.data.fingerprint import compute_fingerprint
from wsl_core.data.input_store import InputStore, to_float
from wsl_core.device import forward_with_autocast
from wsl_core.encoders.base import Encoder
from wsl_core.errors import InputError
from wsl_core.formatting import format_duration
from wsl_core.plugins.specs import BackboneSpec
from wsl_core.storage.cache import cached

log = logging.getLogger("wsl")

LOG_INTERVAL_SECONDS = 15


@dataclass(frozen=True)
class BackboneEncoder(Encoder):
    """Computes features on the device that `backbone` is on."""

    backbone: nn.Module
    bfloat16: bool

    @override
    @torch.no_grad()
    def encode(self, split: Split, columns: Sequence[Column] | None) -> NDArray[Any]:
        device = next(self.backbone.parameters()).device
        chunk_size = 8 if device.type == "cpu" else 128
        features, done_count = [], 0
        started_at = logged_at = time.monotonic()
        for images in InputStore(split.inputs, device).iterate_chunks(chunk_size):
            features.append(
                forward_with_autocast(self.backbone, to_float(images), self.bfloat16).cpu()
            )
            done_count += len(images)
            if (now := time.monotonic()) - logged_at > LOG_INTERVAL_SECONDS:
                logged_at = now
                remaining = format_duration((now - started_at) * (len(split) / done_count - 1))
                log.info(
                    "%s of %s images, %s left", f"{done_count:,}", f"{len(split):,}", remaining
                )
        return torch.cat(features).numpy()


@dataclass(frozen=True)
class CachedBackboneEncoder(Encoder):
    """Encodes the splits of `dataset` through the disk cache. The backbone loads on first use."""

    component: Component[BackboneSpec]
    dataset: Dataset
    device: torch.device
    bfloat16: bool

    @cached_property
    def encoder(self) -> BackboneEncoder:
        name, options = self.component.name, self.component.options
        sample = to_float(InputStore(self.dataset.train.inputs[:2], torch.device("cpu"))[:])
        with torch.random.fork_rng([]), torch.no_grad():
            backbone = self.component.spec.load()(name, sample, options).eval()
            try:
                backbone(sample)
            except (RuntimeError, AssertionError, ValueError) as error:
                raise InputError(
                    f"The backbone {name} fails at timm.size={options.size}: "
                    f"{str(error).rstrip('.')}. Set the size that it was made for."
                ) from error
        return BackboneEncoder(backbone, self.bfloat16)

    @override
    def encode(self, split: Split, columns: Sequence[Column] | None) -> NDArray[Any]:
        name, dataset, backbone = self.component.name, self.dataset, self.encoder.backbone

        def write_features(path: Path) -> None:
            log.info("Computing %s features of %s images, for the cache.", name, f"{len(split):,}")
            backbone.to(self.device)
            features = self.encoder.encode(split, columns)
            backbone.cpu()
            with path.open("wb") as file:
                np.save(file, features)

        source = (dataset.name, dataset.origin, split is dataset.train)
        key = ("features", name, self.component.options, self.bfloat16, source)
        # The weights behind a name can change, with timm's default tag or on the Hub.
        weights = compute_fingerprint(*(value.numpy() for value in backbone.state_dict().values()))
        version = (split.inputs_fingerprint, weights)
        features: NDArray[Any] = cached(key, version, write_features, np.load)
        return features
