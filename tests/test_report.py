import base64
import json
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
from click.testing import CliRunner
from rich.console import Console

from bench_utils import edit_result, parse_csv
from utils import StopAfter, make_blobs, make_image_blobs, run_training
from wsl_core import Cell, InputError, Published, load_report
from wsl_core.cli import main
from wsl_core.report import html as html_report
from wsl_core.report.summary import build_report
from wsl_core.results.discovery import load_seed_results
from wsl_core.storage.manifest import ManifestEntry, update_manifest
from wsl_core.storage.report_assets import ReportAssets
from wsl_core.storage.run_directory import RunDirectory

SPECIAL_NAMES = ("=1+1", "<b>[red]$x$", "a_b%|β₁")
SPECIAL_LABEL = "[red]<b>$y$ & \\ #1\x1b"


def train_with_accuracy(accuracy, **settings):
    """Train a run, overwrite its test accuracy, and return its directory."""
    directory = Path(run_training(**{"algo": "cc", "epochs": 1} | settings).folder)
    edit_result(directory, test_accuracy=accuracy)
    return directory


def get_report_rows(*directories):
    """Return the first two columns of the Markdown report as a dict."""
    lines = CliRunner().invoke(main, ["report", "--format=md", *(directories or ["runs"])]).stdout
    return dict(re.findall(r"^\| (?!Method)(.*?) \| (.*?) \|", lines, re.MULTILINE))


def make_entry(directory, cell):
    metadata = RunDirectory(directory).read_metadata()
    return ManifestEntry.from_metadata(directory.name, metadata, cell)


def write_partial_benchmark(cells, label=None):
    """Write a manifest with one finished run, and an unstarted run per dict of changed settings."""
    directory = train_with_accuracy(0.5)
    finished = make_entry(directory, Cell({}, label))
    unstarted = [
        msgspec.structs.replace(
            finished,
            directory_name=f"run{n}",
            settings=finished.settings | changes,
            published=Published("X", 81.01, 0.38),
        )
        for n, changes in enumerate(cells)
    ]
    update_manifest(Path("runs"), [finished, *unstarted])


def test_cell_shows_mean_and_sample_standard_deviation():
    for seed, accuracy in enumerate((0.9, 1.0, 0.95)):
        train_with_accuracy(accuracy, seed=seed)
    assert get_report_rows() == {"cc": "95.0 ± 5.0"}
    assert "sample standard deviation over n = 3" in load_report("runs").render("md")
    train_with_accuracy(0.96, algo="proden")
    assert get_report_rows() == {"cc": "95.0 ± 5.0 (n = 3)", "proden": "**96.0 (n = 1)**"}


def test_n_counts_only_seeds_with_score(wsl):
    for seed, accuracy in enumerate((0.9, None, 1.0)):
        train_with_accuracy(accuracy, seed=seed)
    assert "n = 2 seeds" in wsl("report runs --format md").stdout
    assert parse_csv(wsl("report runs --format csv").stdout)[0]["n"] == "2"


def test_different_settings_or_data_are_not_averaged():
    train_with_accuracy(0.5, lr=0.1)
    train_with_accuracy(0.7, lr=0.2, seed=1)
    assert get_report_rows() == {"cc (lr=0.1)": "50.0", "cc (lr=0.2)": "**70.0**"}
    train_with_accuracy(0.9, data=make_blobs(seed=1), lr=0.1, seed=2)
    assert len(load_report("runs").tables) == 2


def test_row_names_show_differing_protocol():
    train_with_accuracy(0.5)
    train_with_accuracy(0.7, algo="proden", epochs=2)
    assert set(get_report_rows()) == {"cc (epochs=1)", "proden (epochs=2)"}


def test_row_names_show_differing_backbone_options():
    train_with_accuracy(0.5)
    train_with_accuracy(0.7, algo="proden", mlp={"width": 7})
    assert set(get_report_rows()) == {"cc (mlp.width=500)", "proden (mlp.width=7)"}


def test_row_names_show_setting_recorded_by_one_run():
    train_with_accuracy(0.5, validation=0.2, split="random")
    train_with_accuracy(0.6, validation=0.2, split="plench")
    train_with_accuracy(0.7, validation=0.2, split="random", algo="proden", select="oracle")
    assert set(get_report_rows()) == {"cc", "cc (split=plench)", "proden (select=oracle)"}


def test_manifest_without_search_key_is_read():
    directory = train_with_accuracy(0.5)
    run = msgspec.to_builtins(make_entry(directory, Cell({}, "old")))
    for key in ("search", "code", "wsl_version", "planned_at"):
        del run[key]
    run["published"] = {"source": "Someone", "accuracy": 81.0}
    Path("runs/bench.json").write_text(json.dumps({"format": 1, "runs": [run]}))
    assert get_report_rows() == {"old": "50.0"}


def test_copied_run_counts_once():
    shutil.copytree(train_with_accuracy(0.5), "runs/copy")
    assert get_report_rows("runs", "runs/copy") == {"cc": "50.0"}


def test_reference_and_incomplete_cells_are_not_marked_best():
    for algo, accuracy in {"cc": 0.5, "proden": 0.6, "lws": 0.9, "supervised": 1.0}.items():
        train_with_accuracy(accuracy, algo=algo, epochs=2)
    with pytest.raises(KeyboardInterrupt):
        run_training(algo="lws", epochs=2, seed=1, monitor=StopAfter(1))
    assert get_report_rows() == {
        "cc": "50.0 (n = 1)",
        "proden": "**60.0 (n = 1)**",
        "lws": "90.0 † (1 of 2)",
        "supervised": "100.0 (n = 1)",
    }


def test_manifest_adds_labels_published_results_and_unstarted_runs():
    directory = train_with_accuracy(0.5)
    cell = Cell({}, "ours", Published("Someone 2020", 81.01, 0.38))
    finished = make_entry(directory, cell)
    missing = msgspec.structs.replace(
        finished, directory_name="missing", settings=finished.settings | {"seed": 1}
    )
    update_manifest(Path("runs"), [finished, missing])
    text = load_report("runs").render("md")
    assert "| Method | Test accuracy | Published | Time |" in text
    assert "| ours | 50.0 † (1 of 2) | 81.01 ± 0.38 |" in text
    assert "Someone 2020; not measured here" in text
    assert "ours" in load_report("runs").render("html")


@pytest.fixture
def special_text_report():
    data = replace(make_image_blobs(), name=" ".join(SPECIAL_NAMES), classes=SPECIAL_NAMES)
    directory = Path(run_training(data, convnet={"width": 8}).folder)
    edit_result(directory, notes=[f"Raise --epochs: {' '.join(SPECIAL_NAMES)}"])
    cell = Cell({}, SPECIAL_LABEL, Published(SPECIAL_LABEL, 50.0, note=SPECIAL_LABEL))
    update_manifest(
        directory.parent,
        [make_entry(directory, cell)],
    )
    return load_report("runs")


def test_user_text_is_escaped_in_every_format(special_text_report, wsl):
    name = " ".join(SPECIAL_NAMES)
    plain, table, markdown, latex, html = (
        wsl("report runs --format", format).stdout
        for format in ("table", "csv", "md", "latex", "html")
    )
    assert " ".join(plain.split()).count(name) == 2  # The title and the note.
    assert "\n[red]<b>$y$ & \\ #1\\x1b  " in plain
    assert [parse_csv(table)[0][key] for key in ("data", "method")] == [f"'{name}", SPECIAL_LABEL]
    assert markdown.count(r"\<b\>\[red\]\$x\$ a\_b%\|") == 2
    assert r"| \[red\]\<b\>\$y\$ \& \\ \#1" in markdown
    assert latex.count(r"\$x\$ a\_b\%\textbar{}") == 2
    assert "{-}-epochs" in latex
    assert not re.search(r"<b>(\[red|\$y)", html)
    assert "&lt;b&gt;[red]$x$" in html
    figures = [base64.b64decode(data) for data in re.findall(r'svg\+xml;base64,([^"]+)', html)]
    assert b"[red]&lt;b&gt;$y$" in figures[0]
    assert b"&lt;b&gt;[red]$x$</text>" in figures[1]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_and_shrinks_to_fit(special_text_report):
    write_partial_benchmark({"q": q / 10} for q in range(7))
    body = rf"\begin{{document}}{load_report('runs').render('latex')}\end{{document}}"
    for packages, too_wide in (("booktabs", True), ("booktabs,graphicx", False)):
        Path("paper.tex").write_text(rf"\documentclass{{article}}\usepackage{{{packages}}}{body}")
        log = subprocess.check_output(["pdflatex", "-halt-on-error", "paper.tex"])
        assert bool(re.search(rb"Overfull \\hbox \(\d{3}", log)) == too_wide


@pytest.mark.parametrize("width", [40, 60, 80, None])
def test_terminal_output_is_not_truncated(wsl, monkeypatch, width):
    write_partial_benchmark(
        ({"q": q / 10, "lr": q % 2 + 1} for q in range(1, 8)), "self_paced and a long tail"
    )
    console = Console(width=width or 40, force_terminal=bool(width), color_system=None)
    monkeypatch.setattr("wsl_core.cli.report.stdout", console)
    text = wsl("report runs").stdout
    assert text.count("81.01 ± 0.38") == text.count("† (0 of 1)") == 7
    assert all(f"q = 0.{q} " in text for q in range(1, 8))
    assert text.count("self_paced") == 3 * text.count("Method")
    assert max(map(len, text.splitlines())) <= width if width else text.count("Method") == 1


def test_html_page_is_self_contained(special_text_report, wsl):
    assert wsl("report runs --out pages/report.html").exit_code == 0
    sources = re.findall(r'(?:src|href)="(.{14})', Path("pages/report.html").read_text())
    assert sources == ["data:image/svg"] * 2 + ["data:image/png"] * 18


def test_report_assets_match_result():
    result = run_training(make_image_blobs(q=0.8), epochs=1, convnet={"width": 8})
    assets = ReportAssets.load(Path(result.folder))
    assert (assets.test_labels == assets.test_predictions).mean() == result.test_accuracy
    assert assets.candidates[range(18), assets.chosen].all()


def test_html_page_with_many_classes_is_small():
    directory = train_with_accuracy(0.5)
    metadata = RunDirectory(directory).read_metadata()
    metadata["data"]["classes"] = list(map(str, range(100_000)))
    (directory / "config.json").write_text(json.dumps(metadata))
    labels = np.arange(100_000)
    (directory / ReportAssets.FILE_NAME).write_bytes(ReportAssets(labels, labels // 2).to_bytes())
    assert len(load_report("runs").render("html")) < 300_000


def test_html_page_limits_curves_and_problems(monkeypatch):
    monkeypatch.setattr(html_report, "MAX_CURVES", 1)
    monkeypatch.setattr(html_report, "MAX_PROBLEMS", 1)
    train_with_accuracy(0.4, lr=0.1)
    train_with_accuracy(0.6, lr=0.2)
    train_with_accuracy(0.5, data=replace(make_blobs(), name="more"))
    html = load_report("runs").render("html")
    curves, _ = (base64.b64decode(data) for data in re.findall(r'base64,([^"]+)', html))
    assert (b"lr=0.1" in curves, b"lr=0.2" in curves) == (False, True)
    assert all(text in html for text in ("the 1 best rows", "first 1 problems", "<h1>more"))


def test_missing_and_corrupt_runs_are_reported():
    with pytest.raises(InputError, match="no run in nowhere"):
        load_report("nowhere")
    (train_with_accuracy(0.5) / "result.json").write_text('{"status": "do')
    with pytest.raises(InputError, match=r"result\.json is corrupt"):
        load_report("runs")


def test_notes_list_training_settings_that_differ_between_methods():
    train_with_accuracy(0.5, lr=0.1)
    train_with_accuracy(0.5, algo="lws", lr=0.1)
    assert "settings differ" not in load_report("runs").render("md")
    train_with_accuracy(0.6, algo="proden", lr=0.2, standardise=0.5)
    expected = "cc, lws: lr=0.1, standardise=default; proden: lr=0.2, standardise=0.5."
    for format in ("table", "md", "latex", "html"):
        assert expected in " ".join(load_report("runs").render(format).split())


def test_non_neural_learner_is_reported_without_neural_settings():
    train_with_accuracy(0.5)
    (train_with_accuracy(0.7, algo="proden") / "metrics.jsonl").write_text("")
    neural, other = load_seed_results(["runs"])
    settings = {key: other.entry.settings[key] for key in ("data", "candidates", "q", "seed")}
    settings |= {"algo": "forest", "forest.depth": 3, "validation": 0.0, "test": 0.0}
    learner = replace(other, entry=msgspec.structs.replace(other.entry, settings=settings))
    report = build_report([neural, learner])
    assert list(report.tables[0].rows) == ["cc", "forest"]
    assert "| forest | **70.0** |" in report.render("md")
    assert "settings differ" not in report.render("md")
    assert all("forest" in report.render(format) for format in ("table", "latex", "csv", "html"))
    assert "epoch" not in build_report([learner]).render("md")
