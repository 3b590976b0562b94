"""Samples fixed-size batches from an `InputStore`, and augments them on the device."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from wsl_core.data.input_store import InputStore, to_float
from wsl_core.learners.neural.augmentation.pipelines import View
from wsl_core.learners.neural.components import Batch, Regularizer, Selection
from wsl_core.seeding import make_rng

CHUNK_VALUES = {"cpu": 2**22, "cuda": 2**27}
"""Input values to augment at once. A chunk of many batches amortizes the kernel launches."""


@dataclass(frozen=True)
class BatchSampler:
    inputs: InputStore
    named_views: Mapping[str, View]
    seed: int

    def iterate_batches(
        self,
        selection: Selection,
        views: Sequence[str | View],
        step_count: int,
        batch_size: int,
        stream: tuple[object, ...],
    ) -> Iterator[Batch]:
        """Yield `step_count` batches from one shuffle of `selection.rows`, cycled as needed.

        Cycling also fills the last batch, so every row is used and all batches have one shape.
        `stream` names the RNG stream of the shuffle and the augmentations.
        """
        inputs, create_rng = self.inputs, partial(make_rng, self.seed, *stream)
        row_indices = np.flatnonzero(selection.rows.cpu().numpy())
        order = np.resize(create_rng("order").permutation(row_indices), step_count * batch_size)
        augmentations = [
            (self.named_views[view] if isinstance(view, str) else view, create_rng("view", index))
            for index, view in enumerate(views)
        ]
        batch_values = batch_size * inputs.values_per_row
        chunk_size = batch_size * max(1, CHUNK_VALUES[inputs.device.type] // batch_values)
        index_chunks = torch.from_numpy(order).to(inputs.device).split(chunk_size)
        input_chunks = inputs.iterate_chunks(chunk_size, order)
        for chunk_indices, chunk in zip(index_chunks, input_chunks, strict=True):
            augmented = [augment(chunk, rng) for augment, rng in augmentations]
            tensors = (chunk_indices, selection.candidates[chunk_indices], *augmented)
            for index, candidate_mask, *batch_views in zip(
                *(tensor.split(batch_size) for tensor in tensors), strict=True
            ):
                targets = None if selection.targets is None else selection.targets[index]
                yield Batch(index, candidate_mask, tuple(map(to_float, batch_views)), targets)


def get_regularizer_batch_size(regularizer: Regularizer, main_batch_size: int) -> int:
    return max(2, round(main_batch_size * regularizer.batch_share))
