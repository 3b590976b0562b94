"""The tutorials and examples run as written, and the generated pages are current."""

import ast
import json
import math
import re
import runpy
import shlex
import site
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import wsl_core
from bench_utils import patch_workers_in_process
from utils import read_metrics
from wsl_core.plugins.hooks import Hooks
from wsl_core.plugins.registry import get_registry

ROOT = Path(__file__).parents[1]
PIP_OPTIONS = ["--quiet", "--no-index", "--no-build-isolation", "--no-deps", "--no-compile"]


def read_page(name):
    return (ROOT / name).read_text(encoding="utf-8")


@pytest.fixture
def run_commands(wsl, tmp_path, monkeypatch):
    """Return a function that runs `wsl`, `python` and `pip` command lines, and returns stdout.

    `wsl` and `python` run in this process, so torch is imported once. `pip` installs offline into
    a temporary directory. `run_options` is appended to each `wsl run`. Neural runs skip
    calibration, which takes longer than their training and has its own tests.
    """
    patch_workers_in_process(monkeypatch)
    monkeypatch.setattr("wsl_core.experiment.pipeline.MIN_STEP_COUNT", math.inf)
    monkeypatch.setattr(sys, "path", [*sys.path])
    site_directory = str(tmp_path / "site")

    def run_command(line, run_options):
        program, *arguments = shlex.split(line.replace("$WSL", str(ROOT)), comments=True)
        if program == "python":
            runpy.run_path(*arguments, run_name="__main__")
            return ""
        if program == "pip":
            command = [sys.executable, "-m", "pip", *arguments, "--target", site_directory]
            subprocess.run(command + PIP_OPTIONS, check=True)
            site.addsitedir(site_directory)
            get_registry.cache_clear()
            return ""
        assert program == "wsl"
        result = wsl("", *arguments, *(run_options.split() if arguments[0] == "run" else ()))
        assert result.exit_code == 0, result.output
        return result.stdout

    yield lambda script, run_options="": "".join(
        map(partial(run_command, run_options=run_options), script.splitlines())
    )
    get_registry.cache_clear()


def prepare_page(name):
    """Save each code block of a page that has a title, and return the page's `sh` blocks."""
    text = read_page(f"docs/{name}")
    for file_name, source in re.findall(r'```\w+ title="(.+?)"\n(.*?)```', text, re.DOTALL):
        Path(file_name).write_text(source, encoding="utf-8")
    return "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))


def test_plugin_tutorial_compares_a_new_loss_with_crosel(run_commands):
    # The MLP trains and compiles much faster than the default convolutional backbone.
    script = re.sub(
        r"^wsl (run|bench|plugin check) .*",
        r"\g<0> --set backbone=mlp --set optimizer=adam --set lr=0.003 --set backbone_lr=1",
        prepare_page("writing-a-plugin.md"),
        flags=re.MULTILINE,
    )
    output = run_commands(script)
    assert len(Path("my_loss.py").read_text().splitlines()) <= 15
    assert output.count("pass  ") == 6
    accuracies = dict(re.findall(r"^\| (\S+) \| \**([\d.]+)", output, re.MULTILINE))
    assert set(accuracies) == {r"my\_loss.py:MyLoss", "sharp", "crosel"}
    assert min(map(float, accuracies.values())) > 85


def test_table_tutorial_labels_reviews_and_predicts(run_commands):
    run_commands(prepare_page("tables.md"))
    assert json.loads(Path("runs/wines/result.json").read_text())["algorithm"] == "crossfit"
    label_lines = Path("labels.csv").read_text().splitlines()
    assert len(label_lines) == 161
    assert f"```text\n{label_lines[0]}\n" in read_page("docs/tables.md")
    assert len(Path("review.csv").read_text().splitlines()) == 6
    reviewed = {row["id"]: row for row in wsl_core.labels("runs/wines-2").to_pylist()}
    assert (reviewed["083"]["label"], reviewed["083"]["confidence"]) == ("cultivar B", 1)
    assert Path("predictions.csv").read_text().splitlines()[1].startswith("000,cultivar A,")


def test_training_component_examples_learn_and_log_metrics(run_commands):
    run_commands(prepare_page("training-components.md"), run_options="--epochs 10")
    directories = list(Path("runs").iterdir())
    assert len(directories) == 4
    last_records = [read_metrics(directory)[-1] for directory in directories]
    assert min(record["test_accuracy"] for record in last_records) > 0.7
    logged_names = {name for record in last_records for name in record}
    assert logged_names >= {"candidate_mass", "feature_norm", "entropy"}


def test_example_package_implements_every_hook(run_commands):
    run_commands('pip install "$WSL/examples/plugin"\nwsl bench spirals --out grid')
    assert set(dir(sys.modules["wsl_example"])) >= {name for name in vars(Hooks) if "wsl_" in name}
    directories = [path.parent for path in Path("grid").glob("*/result.json")]
    results = [json.loads((directory / "result.json").read_text()) for directory in directories]
    assert [result["test_accuracy"] > 0.9 for result in results] == [True] * 4
    assert sum(result["selection_ratio"] is not None for result in results) == 2
    setting_values = set()
    for directory, result in zip(directories, results, strict=True):
        first, *epoch_lines, last = (directory / "progress.txt").read_text().splitlines()
        assert (first, last) == (f"{result['algorithm']}: 0 epochs done", "done")
        assert len(epoch_lines) == result["epochs"]
        settings = json.loads((directory / "config.json").read_text())["settings"]
        setting_values.update(settings.values())
    assert setting_values >= {"averaged", "margin", "agreement", "waves", "neighbours", "cosine"}
    (knn_directory,) = Path("grid").glob("knn-*")
    test_split = sys.modules["wsl_example.data"].generate_spirals(None, None).test
    probabilities = wsl_core.load_model(knn_directory).probabilities(test_split.inputs)
    assert (probabilities.argmax(1) == test_split.labels).mean() > 0.9


def test_plugin_page_quotes_the_example_package():
    paths = ROOT.glob("examples/plugin/src/wsl_example/*.py")
    source = "".join(map(read_page, paths))
    blocks = re.findall(r"```python\n(.*?)\n```", read_page("docs/plugins.md"), re.DOTALL)
    definitions = [definition for block in blocks for definition in block.split("\n\n\n")]
    assert definitions
    assert [definition for definition in definitions if definition not in source] == []


def test_plugins_import_only_the_public_api():
    """From wsl_core, allow only `from wsl_core import NAME` with a name in `__all__`."""
    paths = [
        path for top in ("plugins", "datasets", "examples") for path in (ROOT / top).rglob("*.py")
    ]
    imported_names = set()
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported_names |= {prefix + alias.name for alias in node.names}
    core_names = {name for name in imported_names if name.startswith("wsl_core")}
    assert "wsl_core.Algorithm" in core_names
    assert core_names <= {f"wsl_core.{name}" for name in wsl_core.__all__}


def test_generated_pages_are_current():
    pages = runpy.run_path(str(ROOT / "docs/generate_reference.py"))["build_pages"]()
    stale_names = [path.name for path, text in pages.items() if read_page(path) != text]
    assert stale_names == [], "Run `make docs`."


def test_every_public_name_exists_and_is_documented():
    assert all(getattr(wsl_core, name) for name in wsl_core.__all__)
    documented_names = re.findall(r"^## `(\w+)`", read_page("docs/api.md"), re.MULTILINE)
    assert set(documented_names) >= set(wsl_core.__all__)


def test_readme_figures_match_the_results_pages():
    section = read_page("README.md").partition("## Results")[2].partition("\n## ")[0]
    figures = set(re.findall(r"\d+\.\d+", section))
    pages = read_page("docs/results.md") + read_page("docs/performance.md")
    assert figures
    assert figures <= set(re.findall(r"\d+\.\d+", pages))


def test_links_resolve_to_files_and_headings():
    broken_links = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_page(page)):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append((page.name, name, anchor))
    assert broken_links == []


def list_anchors(page):
    titles = re.findall(r"^#+ (.*)", read_page(page).lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
