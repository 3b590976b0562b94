"""Measure time and peak memory of `wsl run` on a large table and image set, and a tenth of each.

Each run is a new process with a cold cache: it reads the files, trains one epoch of CC, and
saves its labels and model. Needs Linux, and 6 GB of temporary disk space.
"""

import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from PIL import Image

CLASS_COUNT, CHUNK_ROWS = 10, 10_000


def sample_candidates(rng: np.random.Generator, labels: np.ndarray) -> list[str]:
    random_labels = rng.integers(CLASS_COUNT, size=len(labels))
    return [f"class {a}|class {b}" for a, b in zip(labels, random_labels, strict=True)]


def write_table(directory: Path, row_count: int) -> list[str]:
    """Write a CSV file, and return the `wsl run` arguments that read it."""
    rng, path = np.random.default_rng(0), directory / "table.csv"
    with path.open("wb") as file:
        for start in range(0, row_count, CHUNK_ROWS):
            features = rng.normal(size=(100, CHUNK_ROWS)).round(4)
            columns = {f"x{index}": column for index, column in enumerate(features)}
            columns["candidates"] = sample_candidates(rng, features[:CLASS_COUNT].argmax(0))
            options = pyarrow.csv.WriteOptions(include_header=not start)
            pyarrow.csv.write_csv(pa.table(columns), file, options)
    return ["--data", str(path)]


def write_images(directory: Path, row_count: int) -> list[str]:
    """Write JPEG files, and return the `wsl run` arguments that read them.

    At 96×96, 100,000 images exceed the limit for data on the device, so they are streamed.
    """
    rng, jpeg_by_class = np.random.default_rng(0), []
    for _ in range(CLASS_COUNT):
        image = Image.fromarray(rng.integers(256, size=(12, 12, 3), dtype=np.uint8))
        image.resize((96, 96)).save(content := io.BytesIO(), "JPEG")
        jpeg_by_class.append(content.getvalue())
    labels = rng.integers(CLASS_COUNT, size=row_count)
    names = [f"{index}.jpg" for index in range(row_count)]
    for name, label in zip(names, labels, strict=True):
        (directory / name).write_bytes(jpeg_by_class[label])
    annotations = pa.table({"image": names, "candidates": sample_candidates(rng, labels)})
    pyarrow.csv.write_csv(annotations, directory / "sets.csv")
    return ["--data", str(directory), "--backbone", "convnet", "--set", "convnet.stride=8"]


def measure_run(
    write_dataset, row_count: int, options: str = "--algo cc --epochs 1"
) -> tuple[float, float]:
    """Return the seconds and the peak RSS in GB, which includes memory-mapped pages."""
    with (
        tempfile.TemporaryDirectory() as data_directory,
        tempfile.TemporaryDirectory() as output_directory,
    ):
        command = [sys.executable, "-m", "wsl_core", "run", *options.split()]
        command += ["--out", f"{output_directory}/run"]
        command += write_dataset(Path(data_directory), row_count)
        environment = os.environ | {"WSL_CACHE_DIR": f"{output_directory}/cache"}
        start_time = time.perf_counter()
        process = subprocess.Popen(command, env=environment, stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"wsl run failed with exit code {os.waitstatus_to_exitcode(status)}.")
        return time.perf_counter() - start_time, usage.ru_maxrss * 1024 / 1e9


if __name__ == "__main__":
    print("| data | a tenth | full size | time ratio | memory ratio |\n|---|---|---|---|---|")
    for title, write_dataset, row_count in (
        ("CSV, 1,000,000 × 100", write_table, 1_000_000),
        ("100,000 JPEGs, 96×96", write_images, 100_000),
    ):
        small, large = (measure_run(write_dataset, size) for size in (row_count // 10, row_count))
        cells = " | ".join(
            f"{seconds:.1f} s, {peak_gb:.1f} GB" for seconds, peak_gb in (small, large)
        )
        print(f"| {title} | {cells} | {large[0] / small[0]:.1f} | {large[1] / small[1]:.1f} |")
