"""Benchmarks and reports keep different versions of a component's code apart."""

import importlib
import re
import sys
from pathlib import Path

import pytest

import wsl_core
from bench_utils import edit_json, edit_result, parse_csv, patch_workers_in_process
from utils import make_blobs, read_metrics, run_training
from wsl_core import BenchMonitor, load_report
from wsl_core.experiment import metadata
from wsl_core.storage.run_identity import list_changed_code

SETTINGS = {"data": make_blobs(), "epochs": 1, "mlp": {"width": 4}}
PLUGIN = "from wsl_baselines.cc import CC\nclass Mine(CC): ...\n"


@pytest.fixture
def trained_directories(monkeypatch):
    return patch_workers_in_process(monkeypatch)


@pytest.fixture
def edited_hashes(monkeypatch):
    """Return a dict that overrides components' code hashes, to simulate edits of built-in code."""
    hashes, compute = {}, metadata.compute_code_fingerprints

    def compute_edited(config):
        return {key: hashes.get(key, value) for key, value in compute(config).items()}

    monkeypatch.setattr(metadata, "compute_code_fingerprints", compute_edited)
    return hashes


def run_grid(**settings):
    return wsl_core.bench(**SETTINGS | {"algo": "cc", "out": "grid"} | settings)


def get_report_rows(directory="grid"):
    return {row["method"]: row for row in parse_csv(load_report(directory).render("csv"))}


def remove_code_records(directory):
    """Delete the keys that 0.2.0 did not write."""

    def edit_manifest(manifest):
        for entry in manifest["runs"]:
            for key in ("code", "wsl_version", "planned_at"):
                del entry[key]

    edit_json(Path(directory, "bench.json"), edit_manifest)
    for path in Path(directory).glob("*/config.json"):
        edit_json(path, lambda config: config.pop("code"))


@pytest.mark.parametrize("trials", [None, 2])
def test_edited_built_in_is_retrained_and_not_averaged(trained_directories, edited_hashes, trials):
    edited_hashes["algo:cc"] = "a" * 16
    run_grid(trials=trials)
    edited_hashes["algo:cc"] = "b" * 16
    result = run_grid(seeds=2, trials=trials)
    assert (result.failures, list(result.report.tables[0].rows)) == ({}, ["cc"])
    assert len(set(trained_directories)) == 3 * (trials or 1)
    seed_counts = {name: row["n"] for name, row in get_report_rows().items()}
    assert seed_counts == {"cc (code=aaaaaaaa, superseded)": "1", "cc (code=bbbbbbbb)": "2"}

    edited_hashes["algo:cc"] = "a" * 16  # Reverting the edit reuses the first run.
    run_grid(trials=trials)
    assert len(trained_directories) == 3 * (trials or 1)
    assert set(get_report_rows()) == {"cc (code=aaaaaaaa)", "cc (code=bbbbbbbb, superseded)"}


def test_built_in_edit_after_launch_fails_pending_runs(trained_directories, edited_hashes):
    class EditingMonitor(BenchMonitor):
        def run_end(self, run, error):
            edited_hashes["core"] = "edited"

    failures = run_grid(seeds=2, monitor=EditingMonitor()).failures
    assert "changed since the launch" in failures[trained_directories[1].name]

    assert not run_grid(seeds=2).failures  # Seed 1 now occupies the first launch's directory.
    assert [(row["n"], row["n_planned"]) for row in get_report_rows().values()] == [
        ("1", "2"),
        ("2", "2"),
    ]


@pytest.mark.parametrize("is_legacy", [False, True])
def test_superseded_plugin_version_is_not_ranked(trained_directories, is_legacy):
    for source in (PLUGIN, PLUGIN + "EDITED = True\n"):
        Path("mine.py").write_text(source)
        run_grid(algo=["mine.py:Mine", "cc"])
    for directory, accuracy in zip(trained_directories, (0.9, 0.5, 0.6), strict=True):
        edit_result(directory, test_accuracy=accuracy)
    if is_legacy:
        remove_code_records("grid")
    best = {
        re.sub("=[0-9a-f]{8}", "", name): row["best"] for name, row in get_report_rows().items()
    }
    assert best == {
        "mine.py:Mine (code, superseded)": "False",
        "mine.py:Mine (code)": "True",
        "cc": "False",
    }


@pytest.mark.parametrize("is_legacy", [False, True])
def test_ablation_rows_show_no_code_hash(trained_directories, is_legacy):
    Path("mine.py").write_text(PLUGIN)
    Path("penalty.py").write_text(
        "from wsl_core import Regularizer\n"
        "class Penalty(Regularizer):\n"
        "    def loss(self, *arguments): ...\n"
    )
    run_grid(algo="mine.py:Mine", regularizer=["penalty.py:Penalty", "none"], warmup=1)
    if is_legacy:
        remove_code_records("grid")
    assert list(get_report_rows()) == [
        "mine.py:Mine (regularizer=penalty.py:Penalty)",
        "mine.py:Mine (regularizer=none)",
    ]


def test_runs_without_code_hashes_are_reused_and_averaged(trained_directories):
    run_grid(defaults="0.2")
    remove_code_records("grid")
    run_grid(seeds=2)
    assert (len(trained_directories), get_report_rows()["cc"]["n"]) == (2, "2")


def test_standalone_runs_of_different_code_are_not_averaged(edited_hashes):
    for seed, (algo, core_hash) in enumerate([("cc", "old"), ("cc", "new"), ("proden", "newer")]):
        edited_hashes["core"] = core_hash
        wsl_core.run(algo=algo, seed=seed, **SETTINGS)
    assert list(get_report_rows("runs")) == ["cc (code=old, superseded)", "cc (code=new)", "proden"]
    assert "different versions of the code of core." in load_report("runs").render("md")


@pytest.fixture
def write_scale_module(tmp_path, monkeypatch):
    """Write an algorithm that imports a loss scale dynamically, and return its setter."""
    (tmp_path / "library").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "library")
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    Path("scaled.py").write_text(
        "import importlib\nfrom wsl_baselines.cc import CC\nclass Scaled(CC):\n"
        "    def loss(self, batch):\n"
        "        return importlib.import_module('loss_scale').SCALE * super().loss(batch)['loss']"
    )
    yield lambda scale: (tmp_path / "library" / "loss_scale.py").write_text(f"SCALE = {scale}")
    sys.modules.pop("loss_scale", None)


def test_result_of_outdated_imported_code_is_not_reused_after_a_reload(write_scale_module):
    write_scale_module(1)
    module = importlib.import_module("loss_scale")
    write_scale_module(100)
    outdated = run_training(algo="scaled.py:Scaled", epochs=1)
    assert run_training(algo="scaled.py:Scaled", epochs=1).folder == outdated.folder
    importlib.reload(module)
    current = run_training(algo="scaled.py:Scaled", epochs=1)
    assert read_metrics(current)[0]["loss"] > 50 * read_metrics(outdated)[0]["loss"]


@pytest.mark.parametrize(("third_party", "expected"), [("a", []), ("b", ["algo:mine"])])
def test_upgrade_excuses_changes_of_built_in_code_only(third_party, expected):
    def make_metadata(version, third_party, built_in):
        code = {"core": built_in * 16, "algo:mine": third_party * 16 + built_in * 16}
        return {"versions": {"wsl-toolkit": version}, "code": code}

    saved, current = make_metadata("1", "a", "x"), make_metadata("2", third_party, "y")
    assert list_changed_code(saved, current) == expected
