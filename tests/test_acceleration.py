"""Optimizations that must not change the computed result."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import wsl_core
from utils import make_blobs, make_image_blobs, make_plan, read_metrics, run_training
from wsl_core import InputError
from wsl_core.experiment.pipeline import Pipeline
from wsl_core.learners.neural import acceleration, network, optimizers
from wsl_core.learners.neural.prediction import predict_logits


@pytest.mark.parametrize(
    ("optimizer_class", "reference_class"),
    [
        (optimizers.SGD, partial(torch.optim.SGD, momentum=0.9)),
        (optimizers.NesterovSGD, partial(torch.optim.SGD, momentum=0.9, nesterov=True)),
        (optimizers.Adam, torch.optim.Adam),
    ],
)
def test_optimizers_match_torch_optim(optimizer_class, reference_class):
    torch.manual_seed(0)
    initial = torch.randn(5, 3, 2, 2)
    # The built-in optimizer gets the channels-last layout of a network's kernels.
    parameter, reference_parameter = map(
        nn.Parameter, (initial.to(memory_format=torch.channels_last), initial)
    )
    optimizer, reference_optimizer = (
        optimizer_class({parameter: 0.5}, 0.9, 0.01),
        reference_class([reference_parameter], lr=0.05, weight_decay=0.01),
    )
    for gradient in torch.randn(5, *initial.shape):
        parameter.grad, reference_parameter.grad = (
            gradient.to(memory_format=torch.channels_last),
            gradient,
        )
        optimizer.step(0.1)
        reference_optimizer.step()
    torch.testing.assert_close(parameter, reference_parameter)
    assert parameter.grad is None


@pytest.mark.parametrize("shape", [(4, 3, 2, 2), (3, 7), (7, 3)])
def test_muon_matches_an_svd_reference(shape):
    """Newton-Schulz applies an odd polynomial to the singular values, and keeps the vectors."""
    rng, lr, momentum = np.random.default_rng(0), 0.1, 0.6
    expected, velocity = rng.normal(size=shape), np.zeros(shape)
    parameter = nn.Parameter(torch.tensor(expected, dtype=torch.float32))
    optimizer = optimizers.Muon({parameter: 0.5}, momentum, bfloat16=False)
    for gradient in rng.normal(size=(4, *shape)):
        parameter.grad = torch.tensor(gradient, dtype=torch.float32)
        optimizer.step(2 * lr)
        velocity = momentum * velocity + gradient
        direction = (gradient + momentum * velocity).reshape(shape[0], -1)
        left, values, right = np.linalg.svd(direction, full_matrices=False)
        values /= np.linalg.norm(values)
        for _ in range(3):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        expected *= np.sqrt(shape[0]) / np.linalg.norm(expected)
        expected -= lr * (left * values @ right).reshape(shape)
    np.testing.assert_allclose(parameter.detach(), expected, atol=1e-5)


def test_compiled_run_matches_eager_run_and_loads_uncompiled(monkeypatch, wsl):
    """Use a tracing-only backend: generating kernels needs a C++ compiler and takes a minute."""
    batch_sizes = []

    def backend(graph, inputs):
        batch_sizes.append(len(next(x for x in inputs if x.shape[1:] == (3, 8, 8))))
        return graph.forward

    compiled = torch.compile(network.Network._run_backbone, dynamic=False, backend=backend)
    monkeypatch.setattr(network, "_compile_backbone", lambda: compiled)
    settings = {"data": make_image_blobs(), "convnet": {"width": 8}, "precision": "float32"}
    settings["comix"] = {"batch_share": 1}
    runs = [
        run_training(out=str(compile), compile=compile, **settings) for compile in (False, True)
    ]
    losses = [[line["loss"] for line in read_metrics(run.folder)] for run in runs]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    # The peers share the graphs: main batch, co-mix with and without gradient, and prediction.
    assert sorted(batch_sizes) == [16, 32, 32, 1365]
    eager, loaded = (wsl_core.load_model(run.folder) for run in runs)
    rows = make_image_blobs().test.inputs
    np.testing.assert_allclose(eager.probabilities(rows), loaded.probabilities(rows), atol=1e-3)
    assert run_training(out="True", **settings) == runs[1]
    np.savez("new.npz", images=settings["data"].test.inputs)
    assert len(wsl("predict True new.npz").stdout.splitlines()) == 31


def test_replay_requires_replayable_components_and_cuda():
    acceleration.check_replay(
        make_plan(data=make_image_blobs(), algo="crosel").config.neural, torch.device("cuda")
    )
    with pytest.raises(InputError, match="resnet18 is not declared replayable"):
        run_training(make_image_blobs(), backbone="resnet18", replay=True)
    with pytest.raises(InputError, match="CUDA"):
        run_training(replay=True)


def test_fast_recipe_trains_a_deeper_network_with_cutout():
    data = make_blobs(shape=(16, 16, 3))
    result = run_training(data, recipe="fast", convnet={"width": 8}, epochs=6)
    assert result.test_accuracy > 0.9
    stages = wsl_core.load_model(result.folder).networks[0].backbone.stages
    assert [sum(isinstance(layer, nn.Conv2d) for layer in stage) for stage in stages] == [3] * 3
    main_batch, regularizer_batch = next(
        Pipeline(make_plan(data=data, recipe="fast", convnet={"width": 8})).engine.iterate_batches(
            0
        )
    )
    assert regularizer_batch is None
    assert ((main_batch.x == 127 / 255).all(1).sum((1, 2)) >= 9).all()


@pytest.mark.parametrize("keep_unselected", [True, False])
def test_selector_reuses_step_logits_and_predicts_the_other_rows(keep_unselected):
    cross = {"bank": "steps", "history": 1, "threshold": 0.9, "keep_unselected": keep_unselected}
    engine = Pipeline(
        make_plan(data=make_blobs(), warmup=1, batch_size=8, epochs=9, cross=cross)
    ).engine
    engine.train_epoch()
    step_logits, observed = torch.full((65, 3), torch.nan), []
    algorithm, row_mask = engine.peers[1].algorithm, engine.selections[1].rows
    algorithm.update = lambda batch, out: step_logits.__setitem__(batch.index, out["logits"])
    engine.selector.observe = observed.append
    engine.train_epoch()
    assert row_mask.all() == keep_unselected
    expected = torch.where(
        row_mask[:, None], step_logits, predict_logits(engine.prediction_networks[1], engine.inputs)
    )
    torch.testing.assert_close(observed[0][1], expected.softmax(1), atol=0.02, rtol=0)


@pytest.mark.parametrize("mirror", [True, False])
def test_flips_are_averaged_unless_they_change_the_class(mirror):
    data = make_image_blobs()
    result = run_training(data, algo="cc", average_flips=True, mirror=mirror, precision="float32")
    model, rows = wsl_core.load_model(result.folder), data.test.inputs
    probabilities = model.probabilities(rows)
    assert np.allclose(probabilities, model.probabilities(rows[:, :, ::-1]), atol=1e-6) == mirror
    assert (probabilities.argmax(1) == data.test.labels).mean() == result.test_accuracy


def test_tabular_run_does_not_import_the_compiler():
    np.savez(
        "rows.npz", data=make_blobs().train.inputs, partial_target=make_blobs().train.candidates
    )
    code = "import sys, wsl_core; wsl_core.run(data='rows.npz', epochs=3); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"torch", "torch._dynamo", "torchvision", "timm"} & set(loaded) == {"torch"}
