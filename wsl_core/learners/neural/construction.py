"""Builds a run's task, selector and peers."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from wsl_core.config.run_config import Component, NeuralConfig
from wsl_core.config.schema import TrainingConfig
from wsl_core.data.input_store import InputStore, to_float
from wsl_core.device import fork_seeded_rng
from wsl_core.errors import InputError, make_unknown_name_error
from wsl_core.learners.neural.augmentation.pipelines import View
from wsl_core.learners.neural.components import Selector, Task
from wsl_core.learners.neural.network import Network, is_backbone
from wsl_core.learners.neural.network_factory import NetworkFactory
from wsl_core.learners.neural.peer import Peer
from wsl_core.learners.neural.plugin_validation import construct_component, describe_value
from wsl_core.learners.neural.prediction import extract_features, predict_logits
from wsl_core.seeding import derive_seed


def build_task(
    training: TrainingConfig, inputs: InputStore, candidate_mask: Tensor, factory: NetworkFactory
) -> Task:
    batch_size = min(training.batch_size, len(inputs))
    return Task(
        candidate_mask,
        factory,
        epochs=training.epochs,
        warmup=training.warmup,
        steps=math.ceil(len(inputs) / batch_size),
        predict=partial(_predict_for_plugin, inputs=inputs),
        batch_size=batch_size,
        iterate_inputs=lambda batch_size: map(to_float, inputs.iterate_chunks(batch_size)),
        mirror=training.mirror,
        extract_features=partial(_extract_features_for_plugin, inputs=inputs),
    )


def build_components(
    config: NeuralConfig, task: Task, device: torch.device, bfloat16: bool
) -> tuple[list[Peer], Selector | None]:
    """Build the peers with their optimizers, and the selector, on `device`."""

    def build_component(component: Component[Any] | None, *stream: object) -> Any:
        if component is None:
            return None
        with fork_seeded_rng(derive_seed(config.seed, "weights", *stream), device):
            return construct_component(component.spec.load(), task, component.options).to(device)

    selector: Selector | None = build_component(config.selector, "selector")
    peers = []
    for index in range(1 if selector is None else selector.peers):
        algorithm = build_component(config.algorithm, index)
        peers.append(Peer(algorithm, build_component(config.regularizer, index, "regularizer")))
    for index, peer in enumerate(peers):
        with fork_seeded_rng(derive_seed(config.seed, "optimizers", index), device):
            peer.create_optimizers(config.training, bfloat16)
        if selector is not None and selector.reuses_logits:
            peer.step_logits = torch.empty(task.candidates.shape, device=device)
    return peers, selector


def validate_view_names(peer: Peer, named_views: Mapping[str, View]) -> None:
    for view in (*peer.algorithm.views, *getattr(peer.regularizer, "views", ())):
        if isinstance(view, str) and view not in named_views:
            raise make_unknown_name_error("view", view, named_views)


def _predict_for_plugin(network: Any, inputs: InputStore) -> Tensor:
    """Implement `Task.predict`, which also accepts the bound method `net.features`."""
    if getattr(network, "__func__", None) is Network.features:
        return extract_features(network.__self__, inputs)
    hint = "Call task.predict(net) for logits, or task.extract_features(net) for features."
    if not isinstance(network, nn.Module):
        raise InputError(
            f"task.predict received {describe_value(network)}; expected a Network. {hint}"
        )
    if is_backbone(network):
        raise InputError(
            f"task.predict received net.backbone, which would skip input standardization. {hint}"
        )
    return predict_logits(network, inputs)


def _extract_features_for_plugin(network: object, inputs: InputStore) -> Tensor:
    """Implement `Task.extract_features`."""
    if not isinstance(network, Network):
        raise InputError(
            f"task.extract_features received {describe_value(network)}; expected a Network, such "
            "as self.net."
        )
    return extract_features(network, inputs)
