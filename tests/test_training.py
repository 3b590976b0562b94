"""Engine behavior that is not observable through the command line."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from utils import (
    as_float64,
    as_mask,
    assert_matches,
    load_reference_cases,
    make_batch,
    make_blobs,
    make_image_blobs,
    make_plan,
    run_training,
)
from wsl_core import Batch
from wsl_core.authoring.capture_check import CaptureChecker
from wsl_core.config.schema import TrainingConfig
from wsl_core.data.input_store import to_float
from wsl_core.device import is_out_of_memory
from wsl_core.experiment.evaluation import score_validation_rows
from wsl_core.experiment.pipeline import Pipeline
from wsl_core.learners.neural import optimizers
from wsl_core.learners.neural.schedules import compute_lr_multiplier
from wsl_core.plugins.registry import get_registry
from wsl_core.plugins.specs import AlgorithmSpec

ALGORITHMS = [spec.name for spec in get_registry().list_specs(AlgorithmSpec) if not spec.candidates]


def test_crosel_learns_digits():
    result = run_training("digits", q=0.5, epochs=6, batch_size=128, calibrate=False)
    assert result.test_accuracy > 0.93
    assert result.selection_ratio > 0.7
    assert result.selection_accuracy > 0.97


@pytest.mark.parametrize("row_count", [65, 10])
def test_every_row_is_trained_on_and_observed_by_the_selector(row_count):
    engine = Pipeline(make_plan(data=make_blobs(row_count=row_count), batch_size=64)).engine
    batch_indices = []
    engine.peers[0].algorithm.update = lambda batch, out: batch_indices.append(batch.index)
    engine.train_epoch()
    assert set(torch.cat(batch_indices).tolist()) == set(range(row_count))
    assert {len(index.unique()) for index in batch_indices} == {min(row_count, 64)}
    assert (engine.selector.confidences[-1] > 0).all()


def test_unlabeled_rows_do_not_count_as_covered():
    data = make_blobs()
    validation_mask = np.arange(65) < 20
    data.train.candidates[:10] = True
    data.train.candidates[10:20] = ~np.eye(3, dtype=bool)[data.train.labels[10:20]]
    assert (
        run_training(
            replace(data, train=replace(data.train, validation=validation_mask))
        ).covering_rate
        == 0
    )


def test_comix_on_unselected_rows_is_skipped_if_all_rows_are_selected():
    result = run_training(
        make_blobs(q=0), cross={"threshold": 0}, comix={"scope": "unselected"}, epochs=6
    )
    assert (result.selection_ratio, result.test_accuracy) == (1, 1)


@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
def test_losses_and_gradients_are_finite_on_extreme_logits(algo, precision):
    engine = Pipeline(
        make_plan(data=make_blobs(), algo=algo, regularizer="comix", precision=precision)
    ).engine
    peer = engine.peers[0]
    peer.algorithm.net.head.bias.data = torch.tensor([1e4, -1e4, 0])
    peer.regularizer.weight.fill_(1)
    candidate_mask, rows = as_mask([[0, 1, 0], [1, 1, 1], [0, 1, 1], [1, 0, 0]]), engine.inputs[:4]
    main_batch = make_batch(candidate_mask, *[rows] * len(peer.algorithm.views))
    loss, output = peer.compute_gradients(main_batch, make_batch(candidate_mask, rows, rows))
    with torch.no_grad():
        peer.algorithm.update(main_batch, output)
    assert loss.isfinite()
    assert all(p.grad.isfinite().all() for p in peer.algorithm.net.parameters())
    assert all(buffer.isfinite().all() for buffer in peer.buffers())


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_step_reads_no_value_on_the_host(algo):
    """Tensors on the meta device have no values, so any host synchronization raises."""
    settings = {"regularizer": "comix", "precision": "float32", "optimizer": "muon"}
    engine = Pipeline(make_plan(data=make_image_blobs(), algo=algo, **settings)).engine
    peer = engine.peers[0].to("meta")
    rows, candidate_mask = (
        to_float(engine.inputs[:4]).to("meta"),
        engine.candidate_mask[:4].to("meta"),
    )
    index = torch.arange(4, device="meta")
    peer.optimizers = optimizers.build_optimizers(peer, engine.training, bfloat16=False)
    main_batch = Batch(index, candidate_mask, (rows,) * len(peer.algorithm.views))
    assert peer.step(main_batch, Batch(index, candidate_mask, (rows, rows)), 0.1).is_meta


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_step_can_be_captured_as_a_cuda_graph(algo):
    plan = make_plan(
        data=make_blobs(row_count=8), algo=algo, selector="none", regularizer="comix", warmup=0
    )
    assert plan.config.algorithm.spec.replayable
    engine, checker = Pipeline(plan).engine, CaptureChecker()
    peer = engine.peers[0]
    ((main_batch, regularizer_batch),) = engine.iterate_batches(0)
    _, output = checker.wrap("loss", peer.compute_gradients)(main_batch, regularizer_batch)
    with torch.no_grad():
        checker.wrap("update", peer.algorithm.update)(main_batch, output)
    assert checker.errors == []


def test_step_schedule_scales_with_the_epoch_count():
    def list_multipliers(epochs):
        return [
            compute_lr_multiplier(TrainingConfig(epochs=epochs), epoch, 0.5)
            for epoch in range(epochs)
        ]

    assert list_multipliers(200) == pytest.approx([1] * 100 + [0.1] * 50 + [0.01] * 50)
    assert list_multipliers(4) == pytest.approx([1, 1, 0.1, 0.01])


def test_paper_recipe_warms_up_on_unaugmented_images():
    plan = make_plan(
        data=make_image_blobs(), recipe="paper", backbone="mlp", warmup=1, cross={"history": 1}
    )
    engine, is_unaugmented = Pipeline(plan).engine, []
    engine.peers[0].algorithm.update = lambda batch, out: is_unaugmented.append(
        torch.equal(batch.x, engine.inputs[batch.index] / 255)
    )
    for _ in range(2):
        engine.train_epoch()
    assert is_unaugmented == [True, True, False, False]


@pytest.mark.parametrize("case", load_reference_cases("model_selection").values())
def test_validation_metrics_match_the_reference_vectors(case):
    scores = score_validation_rows(
        as_float64(case["inputs"]["logits"]), as_mask(case["inputs"]["candidates"]).numpy()
    )
    for name, values in scores.items():
        assert_matches(as_float64(values.mean()), case["expected"][name])


def test_training_tolerates_a_constant_feature():
    data = make_blobs()
    data.train.inputs[:, 0] = data.test.inputs[:, 0] = np.float32(0.1)
    assert run_training(data, algo="cc").test_accuracy > 0.9


@pytest.mark.parametrize(
    ("algo", "part_prefix", "settings", "option", "values"),
    [
        ("pop", "Purification", {"pop.window": 2, "warmup": 1}, "theta", (0, 0.4)),
        ("fredis", "Correction", {"fredis.interval": 2}, "delta", (0, 1)),
        ("pico", "The prototypes", {"warmup": 2}, "phi_start", (0, 1)),
        ("pico_plus", "Filtering", {"warmup": 0}, "reliable", (0.5, 1)),
        (
            "pico_plus",
            "The contrast",
            {"pico_plus.knn_start": 2, "warmup": 1},
            "neighbours",
            (2, 9),
        ),
        ("alim", "The weighting", {"alim.start": 1}, "noise", (0, 0.9)),
        ("dirk", "The contrast", {"warmup": 2}, "target_temperature", (0.01, 9)),
        ("crdpll", "The consistency", {}, "weight", (1, 9)),
        ("papi", "The alignment", {}, "weight", (1, 9)),
        ("solar", "Training", {}, "weight", (0.5, 1)),
    ],
)
def test_late_part_is_reported_only_if_it_changed_no_weight(
    algo, part_prefix, settings, option, values
):
    def build_engine(epochs, value):
        overrides = {f"{algo}.{option}": value, "mlp.width": 8, "lr": 0.1, **settings}
        return Pipeline(
            make_plan(
                data=make_blobs(row_count=16), algo=algo, epochs=epochs, batch_size=8, **overrides
            )
        ).engine

    delays = build_engine(9, values[0]).peers[0].algorithm.late_parts()
    (delay,) = (epochs for name, epochs in delays.items() if name.startswith(part_prefix))
    for epochs in (delay, delay + 1):
        engines = [build_engine(epochs, value) for value in values]
        for engine in engines * epochs:
            engine.train_epoch()
        is_reported = any(note.startswith(part_prefix) for note in engines[0].notes)
        has_equal_weights = torch.equal(
            *(engine.prediction_networks[0].head.weight for engine in engines)
        )
        assert is_reported == has_equal_weights == (epochs == delay)


@pytest.mark.parametrize(("batch_size", "is_reported"), [(8, False), (16, True)])
def test_idgp_warmup_takes_one_more_step(batch_size, is_reported):
    plan = make_plan(
        data=make_blobs(row_count=16), algo="idgp", epochs=2, warmup=1, batch_size=batch_size
    )
    assert bool(Pipeline(plan).engine.notes) == is_reported


@pytest.mark.parametrize(
    "message",
    [
        "std::bad_alloc",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ],
)
def test_library_allocation_errors_count_as_out_of_memory(message):
    assert is_out_of_memory(RuntimeError(message))


def test_training_works_without_torch_distributed(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    monkeypatch.delattr(torch.distributed, "is_torchelastic_launched")
    assert run_training(algo="cc", epochs=1).status == "done"
