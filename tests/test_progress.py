"""The estimate of a run's remaining time, and the lines that report it."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from utils import make_blobs, make_plan
from wsl_core.cli import display
from wsl_core.experiment.pipeline import Pipeline
from wsl_core.learners.neural import progress


def test_estimate_excludes_the_first_step_and_weights_epochs_by_cost(monkeypatch):
    clock, reports = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(progress, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    engine = Pipeline(make_plan(data=make_blobs(), recipe="paper", epochs=3, warmup=1)).engine
    monitor = SimpleNamespace(advance=lambda *values: reports.append(values))
    report_progress = progress.ProgressEstimator(engine, monitor).start_epoch()
    for clock.now, fraction in ((100, 0.25), (101, 0.5)):
        report_progress(fraction)
    # The warm-up epoch costs 4 forward passes a row and takes 4 s. Each later one costs 12.
    assert reports == [pytest.approx((0.5, 65 / 4, 2 + 12 + 12))]


@pytest.mark.parametrize(
    ("device", "recipe", "seconds_left", "expected_time", "suggests_fast_recipe"),
    [
        ("cuda", "paper", 9000, "2.5 h", True),
        ("cuda:1", "paper", 9000, "2.5 h", True),
        ("cuda", "paper", 594, "10.0 min", False),
        ("cuda", "fast", 9000, "2.5 h", False),
        ("cpu", "paper", 9000, "2.5 h", False),
    ],
)
def test_long_paper_run_on_a_gpu_suggests_the_fast_recipe(
    device, recipe, seconds_left, expected_time, suggests_fast_recipe, monkeypatch, capsys
):
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(display, "time", SimpleNamespace(monotonic=lambda: clock.now))
    metadata = make_plan(data=make_blobs(), recipe=recipe).metadata
    metadata["hardware"]["device"] = device
    monitor = display.RunDisplay()
    monitor.planned(Path("run"), metadata)
    monitor.begin(0)
    for clock.now, estimate in ((2, 10**6), (7, seconds_left), (20, 1)):
        monitor.advance(0.1, 100, estimate)
    stderr = capsys.readouterr().err
    assert stderr.count("Expected time") == stderr.count(f"about {expected_time}") == 1
    assert ("--recipe fast" in stderr) == suggests_fast_recipe
