"""Time the default learner as whole processes: on Lost, and on a large CSV with peak memory.

python benchmarks/learner_speed.py DIR [ROW_COUNT]    # DIR contains lost.mat

Lost is compared with one CC run of the PLENCH-style loop in plain_table.py. The CSV has 100
features and 10 classes, and is measured at ROW_COUNT (default 1,000,000) and at a tenth of that.
"""

import os
import sys
from pathlib import Path

from scaling import measure_run, write_table
from table import measure_median_seconds

if __name__ == "__main__":
    os.environ["WSL_TENSORBOARD"] = "0"
    data_directory = Path(sys.argv[1]).resolve()
    max_row_count = int(sys.argv[2]) if sys.argv[2:] else 1_000_000
    baseline_script = Path(__file__).resolve().with_name("plain_table.py")
    baseline_seconds = measure_median_seconds(baseline_script, "cc", data_directory / "lost.mat")
    command = "-m wsl_core run --data lost --data-dir"
    seconds = measure_median_seconds(*command.split(), data_directory)
    print(
        f"Lost: plain CC loop {baseline_seconds:.1f} s, wsl {seconds:.1f} s, "
        f"ratio {seconds / baseline_seconds:.2f}",
        flush=True,
    )
    for row_count in (max_row_count // 10, max_row_count):
        seconds, peak_gb = measure_run(write_table, row_count, options="")
        print(f"{row_count:,} × 100: {seconds:.1f} s, {peak_gb:.1f} GB", flush=True)
