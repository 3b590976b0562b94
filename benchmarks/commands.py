"""Time each CLI command, including process start-up, on a small and a large input.

Times are also given relative to `python -c "import torch"`, the lower bound for a torch program.
The inputs are synthetic: a table with 100 features, and 96×96 JPEGs.
"""

import os
import tempfile
from pathlib import Path

import scaling
from table import time_python_process


def time_wsl_command(command, *arguments):
    return time_python_process("-m", "wsl_core", *command.split(), *arguments)


def time_commands(write_dataset, row_count):
    """Return the seconds of each command, on the dataset that `write_dataset` creates."""
    with (
        tempfile.TemporaryDirectory() as data_directory,
        tempfile.TemporaryDirectory() as output_directory,
    ):
        os.environ |= {"WSL_CACHE_DIR": f"{output_directory}/cache", "WSL_TENSORBOARD": "0"}
        data_arguments = write_dataset(Path(data_directory), row_count)
        run_directory, second_directory = (Path(output_directory, name) for name in ("a", "b"))
        train_command = "run --algo cc --epochs 1 --out"
        commands = {
            "one epoch, first read": (train_command, run_directory, *data_arguments),
            "one epoch, cached": (train_command, second_directory, *data_arguments),
            "reprinting a finished run": (train_command, run_directory, *data_arguments),
            "labels": ("labels", run_directory),
            "predict": ("predict", run_directory, data_arguments[1]),
            "report": ("report", run_directory),
            "report as HTML": ("report --format html", run_directory),
        }
        return {name: time_wsl_command(*arguments) for name, arguments in commands.items()}


if __name__ == "__main__":
    import_seconds = min(time_python_process("-c", "import torch") for _ in range(3))
    datasets = {
        "10,000 rows": (scaling.write_table, 10_000),
        "200,000 rows": (scaling.write_table, 200_000),
        "500 images": (scaling.write_images, 500),
        "10,000 images": (scaling.write_images, 10_000),
    }
    columns = [time_commands(*dataset) for dataset in datasets.values()]
    print(f"| command | {' | '.join(datasets)} |\n|---|{'---|' * len(datasets)}")
    for name in columns[0]:
        cells = (
            f"{timings[name]:.1f} s ({timings[name] / import_seconds:.1f}×)" for timings in columns
        )
        print(f"| {name} | {' | '.join(cells)} |")
    print(
        f"\nimport torch: {import_seconds:.2f} s; list: {time_wsl_command('list'):.2f} s; "
        f"--help: {time_wsl_command('--help'):.2f} s"
    )
