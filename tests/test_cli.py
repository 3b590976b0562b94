"""The `wsl` command: output, options, completion and startup."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from utils import make_blobs, make_image_blobs, make_plan, save_images
from wsl_core import InputError
from wsl_core.cli import main
from wsl_core.cli.console import stderr, stdout
from wsl_core.cli.display import RunDisplay
from wsl_core.config.resolve import resolve_config

RUN = "run --backbone mlp --epochs 2"


def parse_json(result):
    return json.loads(result.stdout)


def test_run_prints_results_to_stdout_and_progress_to_stderr(wsl):
    result = wsl(f"{RUN} --q 0.3")
    assert result.exit_code == 0
    assert result.stdout.startswith("Test accuracy")
    assert "Recipe      quick" in result.stderr
    assert "epoch 2/2" in result.stderr
    assert "\x1b" not in result.output
    (run_directory,) = Path("runs").iterdir()
    assert run_directory.name.startswith("crosel-digits-q0.3-quick-seed0-")

    repeated = wsl(f"{RUN} --q 0.3 --json")
    assert parse_json(repeated) == json.loads((run_directory / "result.json").read_text())
    assert "already finished" in repeated.stderr


def test_live_display_has_a_column_per_metric(wsl, monkeypatch):
    monkeypatch.setattr(stderr, "is_interactive", True)
    output = wsl(f"{RUN} --q 0.3 --set cross.history=1").stderr
    assert "epoch loss accuracy selected correct time" in " ".join(output.split())


@pytest.mark.parametrize(
    ("is_interactive", "expected"),
    [
        (False, "epoch 1/2 loss 0.5000 test accuracy 75.0% entropy 1.25"),
        (True, "epoch loss accuracy entropy time 1 0.5000 75.0% 1.25"),
    ],
)
def test_display_shows_plugin_metrics(is_interactive, expected, monkeypatch, capsys):
    monkeypatch.setattr(stderr, "is_interactive", is_interactive)
    record = {"epoch": 1, "seconds": 1, "loss": 0.5, "phase": "main", "test_accuracy": 0.75}
    with RunDisplay() as display:
        display.planned(Path("run"), make_plan(data=make_blobs(), epochs=2).metadata)
        display.begin(0)
        display.epoch_end(record | {"covering_rate": None, "entropy": 1.25})
    assert expected in " ".join(capsys.readouterr().err.split())


def test_display_accepts_a_learner_without_neural_settings(monkeypatch, capsys):
    monkeypatch.setattr(stderr, "is_interactive", True)
    settings = {"algo": "forest", "data": "blobs", "candidates": None, "q": None, "seed": 3}
    metadata = make_plan(data=make_blobs()).metadata
    metadata |= {"learner": "forest", "settings": settings | {"forest.trees": 9}}
    with RunDisplay() as display:
        display.planned(Path("run"), metadata)
        display.begin(0)
    output = capsys.readouterr().err
    assert "forest (forest.trees=9), seed 3" in output
    assert "epoch" not in output


def test_generated_options_show_the_field_help_choices_and_default(wsl):
    help_text = " ".join(wsl("run --help").stdout.split())
    descriptions = {
        each["key"]: each["summary"] for each in parse_json(wsl("list settings --json"))
    }
    assert f"--batch-size N {descriptions['batch_size']} --lr X" in help_text
    assert "--freeze " + descriptions["freeze"].split()[0] in help_text
    assert "One of last, covering-rate" in help_text
    assert "[default: auto]" in help_text


@pytest.mark.parametrize("key", ["algo", "selector", "regularizer"])
@pytest.mark.parametrize(
    ("command", "value"), [("run", '"own.py:Own"'), ("bench", '["own.py:Own"]')]
)
def test_config_file_cannot_name_a_python_file(wsl, key, command, value):
    Path("own.py").write_text("open('executed', 'w')")
    Path("settings.toml").write_text(f"q = 0.3\n{key} = {value}\n")
    result = wsl(f"{command} --config settings.toml")
    assert result.exit_code == 2
    assert f"--{key} FILE.py:CLASS" in result.stderr
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Give --q"),
        ("wines.csv", "write --data wines.csv"),
        ("--q 1.5", "q must be a number from 0 up to 1, not '1.5'"),
        ("--q nan", "q must be a number"),
        ("--q 1", "nothing to learn"),
        ("--q .5 --algo crossel", "Did you mean crosel or"),
        ("--data cifar10 --algo crossel", "Did you mean crosel or"),
        ("--candidates Maybe", "pass --set table.candidates=Maybe"),
        ("--q .5 --data cifar", "Did you mean cifar10"),
        ("--q .5 --data my/directory", "no such file or directory"),
        ("--q .5 --data-dir nowhere", "not a directory"),
        ("--q .5 --epochs 0", "epochs must be an integer from 1"),
        ("--q .5 --epochs 2.5", "epochs must be an integer"),
        ("--q .5 --lr inf", "lr must be a number"),
        ("--q .5 --set noise=1e300", "the limit is 1e+30"),
        ("--q .5 --recipe fancy", "Unknown recipe 'fancy'"),
        ("--q .5 --device tpu", "Choose from: cpu"),
        ("--q .5 --candidates hierarchical", "needs superclasses"),
        ("--q .5 --set cross.treshold=0.5", "Did you mean cross.threshold"),
        ("--q .5 --algo crosel --set threshold=0.5", "Did you mean cross.threshold?"),
        ("--q .5 --set cross.threshold=2", "from 0 up to 1"),
        ("--q .5 --set mirror=maybe", "true or false"),
        ("--q .5 --set warmup", "KEY=VALUE"),
        ("--q .5 --set q=0.3", "given twice"),
        ("--q .5 --algo cc --set comix.weight=2", "which this run does not use"),
        ("--q .5 --config missing.toml", "Cannot read missing.toml"),
    ],
)
def test_invalid_option_prints_one_error_and_creates_no_directory(wsl, arguments, message):
    result = wsl(f"run {arguments}")
    assert result.exit_code == 2
    assert message in result.stderr
    assert result.stderr.count("\n") == 1
    assert not result.stdout
    assert not Path("runs").exists()


def test_divergence_exits_with_1(wsl):
    result = wsl("run --q 0.5 --lr 1e6")
    assert result.exit_code == 1
    assert "diverged" in result.stderr


def test_flags_override_a_config_file_with_bom_and_crlf(wsl):
    text = "q = 0.1\r\nbatch-size = 256\r\nepochs = 9\r\n[cross]\r\nthreshold = 0.75\r\n"
    Path("settings.toml").write_bytes(text.encode("utf-8-sig"))
    wsl(f"{RUN} --config settings.toml --set comix.mixup=False --out run")
    settings = json.loads(Path("run/config.json").read_text())["settings"]
    expected = {"q": 0.1, "batch_size": 256, "epochs": 2, "cross.threshold": 0.75}
    assert settings.items() >= (expected | {"comix.mixup": False}).items()


def test_markup_and_control_characters_in_user_input_are_printed_literally(wsl):
    assert "[red]x\\x1b[0m" in wsl("run --q 0.5 --data-dir", "[red]x\x1b[0m").stderr


def test_recipe_schedules_scale_and_explicit_values_do_not():
    def resolve_warmup(**settings):
        return make_plan(
            data=make_blobs(), recipe="paper", **settings
        ).config.neural.training.warmup

    assert (resolve_warmup(), resolve_warmup(epochs=40), resolve_warmup(epochs=1)) == (10, 2, 1)
    assert resolve_warmup(epochs=40, warmup=7) == 7


def test_paper_recipe_has_the_published_hyperparameters():
    data = replace(make_image_blobs(), name="cifar10")
    assert (
        make_plan(data=data, recipe="paper").config.to_flat_dict().items()
        >= {
            "backbone": "wrn_34_10",
            "epochs": 200,
            "warmup": 10,
            "batch_size": 64,
            "optimizer": "sgd",
            "lr": 0.1,
            "momentum": 0.9,
            "weight_decay": 1e-4,
            "cross.history": 3,
            "cross.threshold": 0.9,
            "cross.confidence": "all",
            "cross.keep_unselected": False,
            "comix.weight": 4,
            "comix.alpha": 0.75,
            "comix.batch_share": 1,
        }.items()
    )


def test_only_a_benchmark_image_dataset_on_a_gpu_defaults_to_paper():
    plan = make_plan(data="digits", q=0.5)
    digits = plan.problem.dataset.stats

    def resolve_recipe(stats, gpu):
        return resolve_config({"q": 0.5}, plan.config.dataset, stats, gpu=gpu).recipe.name

    large = replace(digits, inputs="images")
    assert resolve_recipe(large, gpu=True) == "paper"
    assert resolve_recipe(large, gpu=False) == resolve_recipe(digits, gpu=True) == "quick"
    assert resolve_recipe(replace(large, name="my photos"), gpu=True) == "quick"


def test_q_is_rejected_for_data_with_candidate_sets():
    with pytest.raises(InputError, match="its own candidate sets"):
        make_plan(data=make_blobs(), q=0.5)


def test_list_shows_options_defaults_and_the_citation(wsl):
    assert "tiny_imagenet" in wsl("list").stdout
    details = wsl("list algorithms crosel").stdout
    assert "cross.threshold=0.9" in details
    assert "CVPR 2024" in details
    assert [entry["name"] for entry in parse_json(wsl("list selectors --json"))] == ["cross"]
    assert wsl("list crosel").stdout == details
    assert wsl("list algorithms crossel").exit_code == 2


@pytest.mark.parametrize("arguments", ["list", "list settings", "list crosel", "list crosel-main"])
def test_list_truncates_nothing_on_a_narrow_terminal(arguments, wsl, monkeypatch):
    outputs = {}
    for width in (40, 200):
        monkeypatch.setattr(stdout, "_width", width)
        outputs[width] = wsl(arguments).stdout
    assert max(map(len, outputs[40].splitlines())) <= 40
    assert "".join(outputs[40].split()) == "".join(outputs[200].split())


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("run --algo cros", ["plain,crosel", "plain,crossfit"]),
        ("run --algo my_lo", ["file,my_lo"]),
        ("run --selector my_se", ["file,my_se"]),
        ("run --regularizer co", ["plain,comix"]),
        ("run --select co", ["plain,covering-rate"]),
        ("plugin check comi", ["plain,comix"]),
        ("list my_se", ["file,my_se"]),
        ("run --recipe p", ["plain,paper", "plain,plench"]),
        ("run --set cross.th", ["plain,cross.threshold="]),
        ("bench --algo cc,pico_", ["plain,cc,pico_plus"]),
        ("bench smo", ["plain,smoke"]),
        ("list datasets cifar100", ["plain,cifar100"]),
        ("labels ru", ["file,ru"]),
    ],
)
def test_shell_completes_names_keys_and_paths(command_line, expected):
    variables = {"COMP_WORDS": f"wsl {command_line}", "COMP_CWORD": str(len(command_line.split()))}
    env = variables | {"_WSL_COMPLETE": "bash_complete"}
    assert CliRunner().invoke(main, env=env, prog_name="wsl").stdout.split() == expected


def test_invalid_run_directory_suggests_nearby_runs(wsl):
    wsl(f"{RUN} --q 0.3 --out runs/wines")
    for path, reason in [("runs", "no config.json"), ("runs/wine", "does not exist")]:
        assert f"{reason}. The newest runs there: runs/wines." in wsl("labels", path).stderr


def test_out_follows_a_symlink_and_never_replaces_a_pipe(wsl):
    wsl(f"{RUN} --q 0.3 --out run")
    os.mkfifo("pipe.csv")
    assert wsl("labels run --force --out pipe.csv").exit_code == 2
    assert Path("pipe.csv").is_fifo()
    Path("link.csv").symlink_to("labels.csv")
    wsl("labels run --out link.csv")
    assert Path("labels.csv").read_text().startswith("id,label")


@pytest.mark.parametrize("arguments", ["--help", "run --help", "list", "list algorithms crosel"])
def test_help_and_list_import_no_numerical_library(arguments):
    # Python 3.12 ignores __lazy_modules__, so the test disables lazy imports too.
    script = (
        "import sys; getattr(sys, 'set_lazy_imports_filter', id)(lambda *args: False);"
        "from wsl_core.cli import program; program()"
    )
    command = [sys.executable, "-X", "importtime", "-c", script, *arguments.split()]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert {"click", "rich.live"} <= imported
    assert not imported & {"torch", "numpy", "timm", "datasets"}


def test_python_m_imports_nothing_from_the_working_directory():
    Path("rich.py").write_text("raise SystemExit('The local file was run.')")
    result = subprocess.run(
        [sys.executable, "-m", "wsl_core", "-h"], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_timm_run_prints_no_leak_report_at_exit():
    save_images(".", "ant.png", "bee.png")
    Path("images.csv").write_text("image,candidates\n" + "ant.png,ant\nbee.png,bee\n" * 6)
    arguments = "run --data images.csv --backbone test_resnet --set pretrained=false --epochs 1"
    command = [sys.executable, "-m", "wsl_core", *arguments.split(), "--algo", "cc"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "leaked" not in process.stderr


def test_default_run_skips_garbage_collection_at_exit():
    script = (
        "import atexit, gc; from wsl_core.cli import program;"
        "atexit.register(lambda: print(gc.get_freeze_count())); program()"
    )
    command = [sys.executable, "-c", script, "run", "--q", "0.3", "--epochs", "1"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert int(process.stdout.split()[-1]) > 100_000


def test_accuracy_without_test_rows_is_titled_as_validation_accuracy(wsl):
    Path("rows.csv").write_text("x,label,candidates\n" + "1,a,a\n2,b,a|b\n" * 10)
    result = wsl("run --data rows.csv --algo pop --regularizer comix --epochs 1 --out run")
    assert result.stdout.startswith("Accuracy on validation rows")
    assert "accuracy on validation rows" in result.stderr
    report = " ".join(wsl("report run").stdout.split())
    assert "accuracy is measured on the validation rows" in report
    assert report.count("never began") == 2


def test_tilde_expands_to_home_except_before_an_unknown_user(wsl, monkeypatch):
    monkeypatch.setenv("HOME", "home")
    assert wsl(f"{RUN} --q 0.3 --out ~draft").exit_code == 0
    assert wsl("labels ~draft").exit_code == wsl("report ~draft").exit_code == 0
    wsl("labels ~draft --out=~/labels.csv")
    assert Path("~draft/result.json").exists()
    assert Path("home/labels.csv").exists()
