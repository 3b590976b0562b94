"""A corrupt or edited benchmark directory gives either correct results or an error."""

import json
import random
import shutil
import statistics
from itertools import combinations
from pathlib import Path

import pytest

import wsl_core
from bench_utils import edit_json, edit_result, parse_csv, patch_workers_in_process
from utils import make_blobs

FUZZ_CASE_COUNT = 60
FUZZ_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2,
    0.5,
    10**30,
    float("nan"),
    "",
    "x",
    "..",
    "/",
    "\ud800",
    [],
    {},
]
GRID_SETTINGS = {"algo": "cc", "epochs": 1, "seeds": 2, "mlp": {"width": 4}, "out": "grid"}


def launch_grids():
    """Run a plain cell and a cell of two-trial searches, with two seeds. Return the failures."""
    plain = wsl_core.bench(data=make_blobs(), **GRID_SETTINGS)
    return plain.failures | wsl_core.bench(data=make_blobs(), trials=2, **GRID_SETTINGS).failures


@pytest.fixture(scope="module")
def finished_benchmark(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory := tmp_path_factory.mktemp("benchmark"))
        runs = patch_workers_in_process(patch)
        launch_grids()
        # Later trials score higher, and each subset of runs has a distinct mean accuracy.
        for index, run in enumerate(runs):
            edit_result(run, test_accuracy=2**index / 100, covering_rate=index / 10)
    return directory / "grid", runs


@pytest.fixture
def runs(finished_benchmark):
    shutil.copytree(finished_benchmark[0], "grid")
    return finished_benchmark[1]


def read_csv_cells(wsl):
    result = wsl("report grid --format csv")
    return [(row["test_accuracy"], row["n"], row["n_planned"]) for row in parse_csv(result.stdout)]


CORRUPTIONS = {
    "truncated result": lambda run, _: (run / "result.json").write_text('{"status": "do'),
    "truncated config": lambda run, _: (run / "config.json").write_text("{"),
    "no config": lambda run, _: (run / "config.json").unlink(),
    "result of another run": lambda run, other: shutil.copy(other / "result.json", run),
    "another run": lambda run, other: shutil.copytree(other, run, dirs_exist_ok=True),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_run_is_marked_incomplete_and_reported_with_fix(runs, wsl, corruption):
    CORRUPTIONS[corruption](runs[0], runs[1])
    assert read_csv_cells(wsl) == [("0.02", "1", "2"), ("0.2", "2", "2")]
    result = wsl("report grid")
    assert "2.0 † (1 of 2)" in result.stdout
    assert f"delete {runs[0].resolve()}." in result.stderr


def test_relaunch_skips_corrupt_run_and_preserves_it(runs, monkeypatch):
    trained = patch_workers_in_process(monkeypatch)
    CORRUPTIONS["truncated result"](runs[0], None)
    shutil.rmtree(runs[1])
    assert f"delete {runs[0]}." in launch_grids()[runs[0].name]
    assert trained == [runs[1]]
    shutil.rmtree(runs[0])
    assert (launch_grids(), trained) == ({}, [runs[1], runs[0]])


def test_relaunch_rewrites_deleted_manifest(runs, wsl, monkeypatch):
    trained, before = patch_workers_in_process(monkeypatch), read_csv_cells(wsl)
    Path("grid/bench.json").write_text('{"format": 1, "ru')
    assert "bench.json is corrupt" in wsl("report grid").stderr
    with pytest.raises(wsl_core.InputError, match="Move or delete"):
        launch_grids()
    Path("grid/bench.json").unlink()
    assert (launch_grids(), trained, read_csv_cells(wsl)) == ({}, [], before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format=2, runs="new"), "format 2: upgrade wsl"),
        (lambda m: m["runs"][0].update(folder="../other"), "$.runs[0].folder"),
        (
            lambda m: m["runs"][2]["search"]["trials"][1].update(folder="/other"),
            "trials[1].folder",
        ),
        (lambda m: m["runs"][2]["search"]["trials"].reverse(), "trial 0 of the search"),
        (lambda m: m["runs"][0]["settings"].pop("seed"), "missing required field `seed`"),
    ],
)
def test_invalid_manifest_is_rejected(runs, wsl, change, message):
    edit_json("grid/bench.json", change)
    result = wsl("report grid")
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_unrelated_files_do_not_change_results(runs, wsl):
    before = read_csv_cells(wsl)
    Path("grid/unrelated").mkdir()
    for name in ("config.json", "metrics.jsonl", "bench.json"):
        Path("grid/unrelated", name).write_text('{"model": "bert"}\n')
    Path("grid/loop").symlink_to("loop")
    Path("grid/up").symlink_to("..")
    assert read_csv_cells(wsl) == before
    assert "unrelated/config.json is not from a wsl run" in wsl("report grid").stderr
    assert "no run in grid/loop" in wsl("report grid/loop").stderr


def test_run_in_progress_is_unfinished_and_not_corrupt(runs, wsl):
    for name in ("result.json", "model.safetensors"):
        (runs[0] / name).unlink()
    with (runs[0] / "metrics.jsonl").open("a") as file:
        file.write('{"epoch": 2, "sec')
    shutil.rmtree(runs[1])
    runs[1].mkdir()
    (runs[1] / ".config.json.partial").write_text("{")
    result = wsl("report grid --format html")
    assert (result.stderr, "† (0 of 2)" in result.stdout) == ("", True)


def corrupt_manifest(manifest, rng):
    """Delete one value, or replace it with an invalid value or one from another entry."""

    def walk_items(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from walk_items(node[key])

    items = list(walk_items(manifest))
    name = rng.choice(list(dict.fromkeys(key for _, key in items)))
    same_key_nodes = [node for node, key in items if key == name]
    node, random_value = rng.choice(same_key_nodes), rng.random()
    if random_value < 0.2:
        del node[name]
    else:
        node[name] = json.loads(
            json.dumps(rng.choice(FUZZ_VALUES + [n[name] for n in same_key_nodes] * 3))
        )


def test_fuzzed_manifest_never_gives_wrong_mean(runs, wsl):
    original, rng = Path("grid/bench.json").read_text(), random.Random(0)
    # The trials of an unlisted search count as plain runs; both trials 0 have equal settings.
    cell_scores = [(0.01, 0.02), (0.08, 0.32), (0.04, 0.16)]
    means = {
        (str(round(statistics.fmean(subset), 6)), str(n))
        for scores in cell_scores
        for n in (1, 2)
        for subset in combinations(scores, n)
    }
    outcomes = set()
    for _ in range(FUZZ_CASE_COUNT):
        Path("grid/bench.json").write_text(original)
        edit_json("grid/bench.json", lambda manifest: corrupt_manifest(manifest, rng))
        result = wsl("report grid --format", rng.choice(["table", "md", "latex"]))
        outcomes.add((result.exit_code, bool(result.stderr)))
        assert {cell[:2] for cell in read_csv_cells(wsl)} <= means | {("", "0")}
    assert outcomes == {(0, False), (0, True), (2, True)}
