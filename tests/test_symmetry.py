"""Components are equivariant: permuting the classes permutes every gradient and buffer."""

import pytest
import torch
from torch import nn

from wsl_core import Batch, Network, Selection, Task
from wsl_core.learners.neural.peer import Peer
from wsl_core.plugins.registry import SPEC_CATEGORIES, get_registry
from wsl_core.plugins.specs import AlgorithmSpec

ROW_COUNT, CLASS_COUNT, EPOCH_COUNT = 12, 5, 4
"""No other dimension has the size CLASS_COUNT, so class dimensions can be found by size."""
EARLY_START = {
    "pop": {"window": 2, "theta": 0.4},
    "fredis": {"interval": 2, "theta": 0.2, "delta": 0.2},
    "alim": {"start": 0},
    "pico_plus": {"knn_start": 2},
    "cross": {"history": 2, "threshold": 0.4},
}
"""Options under which each method's late parts begin within EPOCH_COUNT epochs."""


def build_component(category, name, task):
    spec = get_registry().find_spec(SPEC_CATEGORIES[category], name)
    return spec.load()(task, spec.options(**EARLY_START.get(name, {}))).double()


def trace_training(name, permutation, seed, has_extra_components):
    """Return every loss, gradient and buffer of a short run, in the original class order."""
    torch.manual_seed(seed)
    random_values = torch.rand(ROW_COUNT, CLASS_COUNT)
    candidate_mask = (random_values < 0.4) | (random_values == random_values.amin(1, keepdim=True))
    candidate_mask[0], candidate_mask[1] = True, torch.arange(CLASS_COUNT) == 2
    candidate_mask, inputs = (
        candidate_mask[:, permutation],
        torch.randn(3, ROW_COUNT, 4, dtype=torch.float64),
    )

    def build_network():
        head = nn.Linear(4, CLASS_COUNT)
        head.weight.data, head.bias.data = (
            3 * head.weight.data[permutation],
            head.bias.data[permutation],
        )
        return Network(nn.Identity(), head, torch.zeros(4), torch.ones(4))

    task = Task(candidate_mask, build_network, EPOCH_COUNT, 1, predict=lambda net: net(inputs[0]))
    peer = Peer(
        build_component("algorithms", name, task), build_component("regularizers", "comix", task)
    )
    algorithm, selector = peer.algorithm, build_component("selectors", "cross", task)
    # Ties go to the lowest class, so the prototypes and the weights must not start equal.
    for key, buffer in algorithm.named_buffers():
        if key.endswith("centroids"):
            buffer.copy_(torch.randn_like(buffer)[permutation])
        elif key == "weights":
            buffer.mul_(1 + torch.rand_like(buffer)[:, permutation] / 100)

    trace, row_indices = {}, torch.arange(ROW_COUNT)
    for epoch in range(EPOCH_COUNT):
        selection = (
            (has_extra_components and selector.select()) or [Selection.nothing(candidate_mask)]
        )[0]
        algorithm.begin_epoch(epoch)
        peer.regularizer.begin_epoch(epoch, selection)
        batch = Batch(row_indices, selection.candidates, tuple(inputs[: len(algorithm.views)]))
        loss, output = peer.compute_gradients(
            batch,
            Batch(row_indices, candidate_mask, tuple(inputs[1:])) if has_extra_components else None,
        )
        state = {
            "loss": loss,
            "selected": selection.selected,
            "candidate_mask": selection.candidates,
        }
        with torch.no_grad():
            for key, parameter in peer.named_parameters():
                if parameter.grad is not None:
                    state[f"gradient of {key}"] = parameter.grad
                    parameter -= 0.05 * parameter.grad
            peer.zero_grad()
            algorithm.update(batch, output)
            algorithm.end_epoch(epoch)
            selector.observe(algorithm.net(inputs[0]).softmax(1).expand(2, -1, -1))
        state |= peer.state_dict() | selector.state_dict()
        trace |= {
            (epoch, key): restore_class_order(key, value, permutation)
            for key, value in state.items()
        }
    return trace


def restore_class_order(key, value, permutation):
    """Undo `permutation` in class labels, and along each class dimension of `value`."""
    if key.endswith("labels"):
        return torch.where(value < 0, value, permutation[value])
    for axis in (axis for axis, length in enumerate(value.shape) if length == CLASS_COUNT):
        value = value.index_select(axis, permutation.argsort())
    return value.clone()


@pytest.mark.parametrize("name", [spec.name for spec in get_registry().list_specs(AlgorithmSpec)])
@pytest.mark.parametrize(
    ("seed", "has_extra_components"),
    [(0, False), (1, True)],
    ids=["alone", "with selector and regularizer"],
)
def test_permuting_the_classes_permutes_every_gradient_and_buffer(name, seed, has_extra_components):
    permutations = torch.arange(CLASS_COUNT), torch.tensor([3, 0, 4, 1, 2])
    original, permuted = (
        trace_training(name, permutation, seed, has_extra_components)
        for permutation in permutations
    )
    del original[0, "labels"], permuted[0, "labels"]  # The selector's history is only half filled.
    torch.testing.assert_close(permuted, original)
    assert original[EPOCH_COUNT - 1, "selected"].any() == has_extra_components
