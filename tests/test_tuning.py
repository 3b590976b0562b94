import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import wsl_core
from bench_utils import edit_result, parse_csv, patch_workers_in_process
from utils import make_blobs, make_plan
from wsl_core import InputError, LogUniform, load_report
from wsl_core.benchmarking import search
from wsl_core.benchmarking.grid import expand_grid
from wsl_core.benchmarking.planning import Planner, plan_grid
from wsl_core.plugins.registry import get_registry
from wsl_core.plugins.specs import AlgorithmSpec, BenchmarkSpec, DatasetSpec


@pytest.fixture(autouse=True)
def trained_directories(monkeypatch):
    return patch_workers_in_process(monkeypatch)


@pytest.fixture
def set_cc_space(monkeypatch):
    spec = get_registry().find_spec(AlgorithmSpec, "cc")
    return lambda space: monkeypatch.setitem(vars(spec), "space", space)


def run_search(**settings):
    defaults = {"algo": "cc", "data": make_blobs(), "epochs": 2, "trials": 3, "mlp": {"width": 8}}
    return wsl_core.bench(**defaults | settings)


def plan_searches(trials=6, seeds=1, **settings):
    jobs = expand_grid(None, {"algo": "cc", "data": make_blobs()} | settings, seeds, trials)
    return [entry.search for entry in plan_grid(jobs, Planner(None, torch.device("cpu"))).entries]


def get_csv_rows(report, **options):
    return parse_csv(report.render("csv", **options))


def test_samples_are_shared_by_algorithms_and_differ_by_seed(set_cc_space):
    set_cc_space({"mlp.dropout": (0.1, 0.2)})
    cc, proden, next_seed, _ = plan_searches(algo=["cc", "proden"], recipe="plench", seeds=2)
    assert proden.trials[0].values == {"lr": 1e-3, "weight_decay": 1e-5, "batch_size": 128}
    assert {trial.values["mlp.dropout"] for trial in cc.trials[1:]} == {0.1, 0.2}
    for cc_trial, proden_trial in zip(cc.trials, proden.trials, strict=True):
        assert proden_trial.values.items() < cc_trial.values.items()
    assert len({trial.values["lr"] for trial in cc.trials + next_seed.trials}) == 11


def test_default_space_is_plench_or_surrounds_recipe_values():
    space = search.build_search_space(
        make_plan(data=make_blobs(), algo="cc", recipe="plench").config, ()
    )
    assert space["lr"] == LogUniform(10**-4.5, 10**-2.5)
    learning_rates = sorted(search.sample_trial(space, 0, trial)["lr"] for trial in range(400))
    assert (
        10**-4.5
        <= learning_rates[0]
        < 4e-5
        < 2.5e-4
        < learning_rates[200]
        < 4e-4
        < learning_rates[-1]
        <= 10**-2.5
    )
    (paper,) = plan_searches(recipe="paper", batch_size=8)
    assert paper.space == {"lr": "0.02 to 0.5", "weight_decay": "1e-05 to 0.001"}


@pytest.mark.parametrize(
    "space",
    [{"lr": ()}, {"lr": LogUniform(0, 1)}, {"lr": (-1,)}, {"validation": (0.2,)}, {"cc.x": (1,)}],
)
def test_invalid_space_error_names_component(set_cc_space, space):
    set_cc_space(space)
    with pytest.raises(InputError, match="search space of cc is invalid"):
        plan_searches()


@pytest.mark.parametrize(("select", "best_index"), [(None, 1), ("oracle", 2)])
def test_best_trial_is_chosen_by_validation_score(trained_directories, wsl, select, best_index):
    directory = run_search(select=select).folder
    for run, (covering_rate, oracle, test) in zip(
        trained_directories, [(0.5, 0.5, 1.0), (0.9, 0.5, 0.1), (0.6, 0.9, 0.2)], strict=True
    ):
        edit_result(
            run,
            covering_rate=covering_rate,
            oracle_accuracy=oracle,
            test_accuracy=test,
            train_seconds=2,
        )
    report = run_search(select=select).report
    (row,) = get_csv_rows(report)
    assert (float(row["test_accuracy"]), row["search_seconds"]) == (best_index / 10, "6.0")
    assert f"| cc | {10 * best_index}.0 | 6.0 s |" in (text := report.render("md"))
    assert "of 3 trials" in text
    assert ("which uses true labels" in text) == (select == "oracle")
    for format in ("table", "md", "latex", "csv"):
        assert load_report(directory).render(format) == report.render(format)
        assert (
            trained_directories[best_index].name
            in wsl("report --winners --format", format, directory).stdout
        )


def test_more_trials_reuse_runs_and_trial_counts_are_not_averaged(trained_directories):
    first = run_search(trials=2, seeds=2)
    second = run_search(trials=3)
    assert (second.folder, len(trained_directories)) == (first.folder, 5)
    run_search(trials=2, select="oracle", out=first.folder)
    run_search(trials=2, weight_decay=1e-4, out=first.folder)  # The default's value, but pinned.
    rows = get_csv_rows(load_report(first.folder))
    assert sorted((row["select"], row["trials"], row["n"]) for row in rows) == [
        *[("covering-rate", "2", "1")] * 2,
        ("covering-rate", "3", "1"),
        ("oracle", "2", "1"),
    ]


def test_diverged_trial_is_skipped_and_missing_trial_marks_cell_incomplete(
    trained_directories, set_cc_space
):
    set_cc_space({"lr": (1e9,)})
    assert not run_search().failures
    relaunch = run_search()
    assert (relaunch.failures, len(trained_directories)) == ({}, 3)
    assert "Trials that diverged: 2 of cc." in relaunch.report.render("md")
    assert "†" not in relaunch.report.render("md")
    shutil.rmtree(trained_directories[2])
    assert "† (0 of 1)" in load_report(relaunch.folder).render("md")


def test_search_fails_if_every_trial_diverges(wsl):
    result = wsl("bench --algo cc --q 0.3 --backbone mlp --epochs 2 --lr 1e9 --trials 2")
    assert (result.exit_code, "† (0 of 1)" in result.stdout) == (1, True)
    assert "Every trial diverged" in result.stderr
    assert "No search has finished" in wsl("report runs --winners").stderr


def test_html_lists_best_trials_and_warns_of_optimistic_scores():
    report = run_search(data=replace(make_blobs(), name="<b>", test=None), trials=2).report
    page = report.render("html")
    assert Path(get_csv_rows(report, winners=True)[0]["folder"]).name in page
    assert "optimistic" in page
    assert "<b>" not in page


@pytest.mark.parametrize(
    ("select", "published"),
    [(None, (72.92, 3.59)), ("approximated-accuracy", (71.33, 3.75)), ("oracle", (74.34, 2.68))],
)
def test_plench_shows_published_result_of_selected_criterion(select, published):
    jobs = expand_grid("plench", {"algo": ["lws", "crosel"], "data": "lost", "select": select})
    lws, crosel = (job.cell.published for job in jobs[:2])
    assert ((lws.accuracy, lws.deviation), crosel) == (published, None)
    assert (select or "covering-rate") in lws.source
    assert [job.trial_count for job in jobs] == [20] * 10


def test_plench_can_be_filtered_and_uses_registered_datasets(wsl):
    grid = "bench plench --algo cc,lws,pop --data lost,msrcv2,birdsong --dry-run"
    assert "900 runs" in wsl(grid).stderr
    assert "36 runs" in wsl(f"{grid} --trials 2 --seeds 2").stderr
    names = {
        cell.settings["data"] for cell in get_registry().find_spec(BenchmarkSpec, "plench").cells
    }
    assert len(names & {spec.name for spec in get_registry().list_specs(DatasetSpec)}) == 9


def test_searches_in_steps_and_epochs_are_separate_cells():
    run_search(trials=2, epochs=None, steps=2, out="both")
    run_search(trials=2, seeds=2, out="both")
    first, second, _ = json.loads(Path("both/bench.json").read_text())["runs"]
    assert first["folder"] == second["folder"]
    report = load_report("both")
    assert [row["n"] for row in get_csv_rows(report)] == ["1", "2"]
    assert all(text in report.render("md") for text in ("steps=2", "2 steps", "2 epochs"))


def test_diverged_run_outside_search_is_failure_and_is_retried(trained_directories):
    for launch_count in (1, 2):
        failures = run_search(trials=1, lr=1e9, select=["last", "covering-rate"]).failures
        assert failures[trained_directories[0].name].startswith("Training diverged")
        assert trained_directories.count(trained_directories[0]) == launch_count


def test_notes_state_where_covering_rate_uses_true_labels():
    both = run_search(algo=["cc", "supervised"], trials=1).report.render("md")
    assert "no true label, except for supervised" in both
    assert "which uses true labels" in run_search(algo="supervised", trials=1).report.render("md")


def test_plench_best_names_algorithm_of_published_result():
    cells = get_registry().find_spec(BenchmarkSpec, "plench-best").cells
    published = [cell.published for cell in cells if cell.published]
    assert [each.accuracy for each in published] == [73.10, 52.61, 72.48]
    for each, algorithm in zip(published, ("op_w", "idgp", "idgp"), strict=True):
        assert f"{algorithm}'s, the best of PLENCH's 20" in each.note
        assert "covering-rate" in each.source


def test_plench_defaults_and_ranges_of_contrastive_methods():
    dirk, plus, alim = plan_searches(algo=["dirk", "pico_plus", "alim"], recipe="plench")
    assert dirk.trials[0].values["dirk.queue"] == 8192
    assert plus.space["pico_plus.reliable"] == "0.6, 0.8, 0.95, 0.99, 1.0"
    assert alim.space["alim.noise"] == "0.1, 0.2, 0.3, 0.4, 0.5, 0.7"
    assert alim.space["alim.start"] == "20, 40, 80, 100, 140"
