"""A validated run that has not started: its configuration, problem and encoder."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch

from wsl_core.config.overrides import ConfigOverrides
from wsl_core.config.resolve import resolve_config
from wsl_core.config.run_config import Component, RunConfig
from wsl_core.data.dataset import Dataset
from wsl_core.data.problem import Problem, build_problem
from wsl_core.device import uses_bfloat16
from wsl_core.encoders.base import Encoder, IdentityEncoder
from wsl_core.encoders.pretrained import CachedBackboneEncoder
from wsl_core.encoders.tabular import TabularEncoder
from wsl_core.experiment.flip_safety import is_flip_safe
from wsl_core.experiment.metadata import build_metadata
from wsl_core.learners.neural.distributed import get_world_size
from wsl_core.plugins.specs import DatasetSpec

FLIP_NOTES = {
    True: "Horizontal flips are on: flipped images match their candidate sets. "
    "--set mirror=false turns them off.",
    False: "Horizontal flips are off: the candidate sets do not show that a flip keeps the class. "
    "--set mirror=true turns them on.",
}


@dataclass(frozen=True)
class RunPlan:
    config: RunConfig
    problem: Problem
    encoder: Encoder
    device: torch.device

    @classmethod
    def create(
        cls,
        overrides: ConfigOverrides,
        reader: Component[DatasetSpec],
        dataset: Dataset,
        device: torch.device,
        optional: frozenset[str] = frozenset(),
    ) -> Self:
        """Resolve the configuration, hold out rows, and fit the encoder on the training rows."""
        overrides, gpu = overrides | {"data": reader.name}, device.type == "cuda"
        config = resolve_config(
            overrides,
            reader,
            dataset.stats,
            gpu=gpu,
            optional=optional,
            is_distributed=get_world_size() > 1,
        )
        problem = build_problem(dataset, config)
        if config.neural and config.neural.training.mirror_test and dataset.train.inputs.ndim == 4:
            config = config.replace_mirror(is_safe := is_flip_safe(problem))
            problem.notes.append(FLIP_NOTES[is_safe])
        problem.notes.extend(config.notes)
        problem.notes.extend(_describe_upsampling(config, dataset))
        encoder: Encoder = IdentityEncoder()
        if dataset.train.inputs.ndim == 2:
            encoder = TabularEncoder.fit(
                dataset.train.inputs,
                problem.train_indices,
                dataset.columns,
                config.holdout.preprocessing == "robust",
            )
        elif config.frozen_backbone:
            bfloat16 = uses_bfloat16(config.precision, device)
            encoder = CachedBackboneEncoder(config.frozen_backbone, dataset, device, bfloat16)
        return cls(config, problem, encoder, device)

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """The contents of `config.json`."""
        return build_metadata(self.config, self.problem, self.encoder, self.device)


def _describe_upsampling(config: RunConfig, dataset: Dataset) -> list[str]:
    """Return a note if `table.size` limited the images to less than the backbone's resolution."""
    settings = config.to_flat_dict()
    stored_size, input_size = settings.get("table.size"), settings.get("timm.size", 0)
    if stored_size != max(dataset.train.inputs.shape[1:3]) or stored_size >= input_size:
        return []
    return [
        f"Images are stored at table.size={stored_size} and upsampled to timm.size={input_size}. "
        f"--set table.size={input_size} keeps the detail of larger files."
    ]
