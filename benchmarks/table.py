"""Time 10,000 steps on Lost, including process start-up: wsl against a PLENCH-style loop.

python benchmarks/table.py DIR    # DIR contains lost.mat
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPEAT_COUNT = 3


def time_python_process(*arguments):
    """Return the wall-clock seconds of `python ARGUMENTS`, run in an empty directory."""
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as working_directory:
        start_time = time.perf_counter()
        subprocess.run(command, cwd=working_directory, check=True, capture_output=True)
        return time.perf_counter() - start_time


def measure_median_seconds(*arguments):
    return statistics.median(time_python_process(*arguments) for _ in range(REPEAT_COUNT))


if __name__ == "__main__":
    os.environ["WSL_TENSORBOARD"] = "0"
    data_directory = Path(sys.argv[1]).resolve()
    baseline_script = Path(__file__).resolve().with_name("plain_table.py")
    print("| algorithm | plain loop | wsl | ratio |\n|---|---|---|---|")
    for algo in ("cc", "rc"):
        baseline_seconds = measure_median_seconds(
            baseline_script, algo, data_directory / "lost.mat"
        )
        command = f"-m wsl_core run --algo {algo} --data lost --recipe plench --data-dir"
        wsl_seconds = measure_median_seconds(*command.split(), data_directory)
        speedup = baseline_seconds / wsl_seconds
        print(
            f"| {algo} | {baseline_seconds:.1f} s | {wsl_seconds:.1f} s | {speedup:.1f}× |",
            flush=True,
        )
