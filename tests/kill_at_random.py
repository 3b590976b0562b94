"""Kill runs and benchmarks at random times, and compare their files with uninterrupted ones.

Too slow for the test suite: `python tests/kill_at_random.py [KILLS] [SEED]`. Exits 1 on an error.
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import cycle
from pathlib import Path

MLP_OPTIONS = "--backbone mlp --set mlp.width=64"
COMMANDS = [
    "run --algo crosel --q 0.5 --epochs 12",
    f"bench --algo crosel,proden --q 0.5 --seeds 2 --epochs 40 {MLP_OPTIONS} --workers 2",
    f"run --algo pico --q 0.3 --epochs 40 {MLP_OPTIONS} --select covering-rate",
    f"bench --algo cc,pop --q 0.5 --trials 3 --epochs 30 {MLP_OPTIONS} --workers 2",
]
PHASES = ["startup", "training", "training", "write"]


def start_command(command, directory):
    return subprocess.Popen(
        [sys.executable, "-m", "wsl_core", *command.split(), "--out", directory],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def wait_for_phase(phase, process, directory, seconds, rng):
    """Wait until `process` is in `phase`. `seconds` is the uninterrupted duration."""
    if phase != "write":
        low, high = (0.05, 0.3) if phase == "startup" else (0.3, 0.9)
        time.sleep(rng.uniform(low, high) * seconds)
        return
    seen, remaining_writes = set(directory.rglob(".*.partial")), rng.randint(1, 8)
    while remaining_writes > 0 and process.poll() is None:
        current = set(directory.rglob(".*.partial"))
        remaining_writes, seen = remaining_writes - len(current - seen), current


def read_outputs(directory):
    """Read the output files, masking the times and paths that differ between equal runs."""
    masked_fields, found = dict.fromkeys(("seconds", "train_seconds", "folder", "planned_at")), {}
    for file in directory.rglob("*"):
        name = file.relative_to(directory)
        if file.name == "metrics.jsonl":
            found[name] = [
                json.loads(line) | masked_fields for line in file.read_text().splitlines()
            ]
        elif file.name == "result.json":
            found[name] = json.loads(file.read_text()) | masked_fields
        elif file.name == "bench.json":
            found[name] = [entry | masked_fields for entry in json.loads(file.read_text())["runs"]]
        elif file.suffix in (".safetensors", ".partial") or file.name == "config.json":
            found[name] = file.read_bytes()
    return found


def get_result_mtimes(directory):
    return {file: file.stat().st_mtime_ns for file in directory.rglob("result.json")}


def run_with_kills(command, directory, seconds, rng, kill_counts):
    """Kill the command up to four times, then let it finish. Yield each error."""
    for attempt in range(5):
        before, process, kill_signal = (
            get_result_mtimes(directory),
            start_command(command, directory),
            None,
        )
        if attempt < 4:
            wait_for_phase(phase := rng.choice(PHASES), process, directory, seconds, rng)
            if process.poll() is None:
                kill_signal = rng.choice(
                    [signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]
                )
                (os.killpg if rng.random() < 0.5 else os.kill)(process.pid, kill_signal)
        stderr = process.communicate(timeout=600)[1]  # Also waits for any orphan.
        if "Traceback" in stderr or (process.returncode and not kill_signal):
            yield f"exit {process.returncode} after {kill_signal!r}: {stderr[-1500:]}"
        if not before.items() <= get_result_mtimes(directory).items():
            yield "a finished run was lost or trained again"
        if not process.returncode:
            return
        if kill_signal:
            kill_counts[command.split()[0], kill_signal.name, phase] += 1


def main(kill_count=50, seed=0):
    rng, kill_counts, references, error_count = random.Random(seed), Counter(), {}, 0
    with tempfile.TemporaryDirectory() as temp_directory:
        for index, command in enumerate(cycle(COMMANDS)):
            if kill_counts.total() >= kill_count:
                break
            if command not in references:
                start_time, directory = (
                    time.monotonic(),
                    Path(temp_directory, f"uninterrupted {index}"),
                )
                process = start_command(command, directory)
                stderr = process.communicate()[1]
                assert not process.returncode, stderr
                references[command] = read_outputs(directory), time.monotonic() - start_time
            (expected, seconds), directory = (
                references[command],
                Path(temp_directory, f"interrupted {index}"),
            )
            errors = list(run_with_kills(command, directory, seconds, rng, kill_counts))
            actual = read_outputs(directory)
            errors += [
                f"{f} differs" for f in {*actual, *expected} if actual.get(f) != expected.get(f)
            ]
            error_count += len(errors)
            print(
                f"{kill_counts.total()} kills; wsl {command}:",
                *errors or ["same"],
                sep="\n  ",
                flush=True,
            )
    for category, count in sorted(kill_counts.items()):
        print(count, *category)
    return 1 if error_count else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
