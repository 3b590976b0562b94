"""Parsing of `--slurm KEY=VALUE`, and its translation into submitit's parameters."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from wsl_core.config.overrides import flatten_overrides
from wsl_core.errors import InputError, make_unknown_name_error
from wsl_core.plugins.options import list_option_keys, option, parse_options

SBATCH_PREFIX = "sbatch."
RESERVED_FLAGS = {
    *("array", "output", "error", "signal", "time"),
    *("ntasks", "ntasks_per_node", "nodes"),
}
"""Each job is a single task, whose files and time limit signal submitit manages."""
UNSUPPORTED_FLAGS = {"parsable", "quiet", "clusters"}
"""With these flags, sbatch or squeue does not print the job IDs in the expected format."""


@dataclass(frozen=True)
class SlurmOptions:
    cluster: Literal["slurm", "local"] = option("slurm", "local runs the jobs on this machine.")
    timeout_min: int = option(60, "Time limit per job, in minutes.", low=2)
    max_num_timeout: int = option(20, "Maximum number of requeues after a timeout.", low=0)
    array_size: int = option(1000, "Maximum number of jobs; further runs share them.", low=1)
    gpus_per_node: int = option(0, "GPUs per job. A run uses at most one.", low=0, high=1)
    cpus_per_task: int = option(1, "CPU cores, and therefore threads, per job.", low=1)
    mem_gb: int | None = option(None, "Memory per job, in GB.", low=1)
    partition: str | None = option(None, "Passed to sbatch.")
    account: str | None = option(None, "Passed to sbatch.")
    qos: str | None = option(None, "Passed to sbatch.")
    constraint: str | None = option(None, "Passed to sbatch.")
    gres: str | None = option(None, "Passed to sbatch.")
    setup: str | None = option(None, "A shell command to run first, such as `module load cuda`.")


def parse_slurm_options(requested: object) -> tuple[SlurmOptions, dict[str, Any]]:
    """Return the named options, and the additional flags given as `sbatch.FLAG`."""
    if not isinstance(requested, Mapping):
        raise InputError(f"slurm takes options, as in --slurm partition=gpu; got {requested!r}.")
    values, flags = flatten_overrides(requested), {}
    for key, value in values.items():
        if not str(value).isprintable():
            raise InputError(f"The Slurm option {key} must be one line of text; got {value!r}.")
        if re.fullmatch(r"sbatch\.[a-z][a-z_]*", key):
            if (flag := key.removeprefix(SBATCH_PREFIX)) in RESERVED_FLAGS:
                raise InputError(f"wsl sets {key} itself. For a time limit, give timeout_min.")
            if flag in UNSUPPORTED_FLAGS:
                raise InputError(f"{key} prevents wsl from reading the job IDs. Remove it.")
            flags[flag] = {"true": True, "false": False}.get(str(value).lower(), value)
        elif key not in list_option_keys(SlurmOptions):
            error = make_unknown_name_error("Slurm option", key, list_option_keys(SlurmOptions))
            raise InputError(f"{error} Pass other sbatch flags as {SBATCH_PREFIX}FLAG=VALUE.")
    return parse_options(SlurmOptions, values), flags


def has_gpu_request(options: SlurmOptions, flags: Mapping[str, Any]) -> bool:
    """Return whether any option or sbatch flag requests a nonzero number of GPUs."""
    resources = f"{options.gres},{flags.get('gres')}".split(",")
    requests = [str(options.gpus_per_node), *(each for each in resources if "gpu" in each)]
    for flag, value in flags.items():
        if flag.startswith("gpus") and value is not False:
            requests += str(value).split(",")
    # A request ends in its count, as in `2` and `gpu:a100:2`. Without one, the count is 1.
    return not all(re.fullmatch(r"(.*:)?0+", request) for request in requests)


def build_executor_parameters(
    options: SlurmOptions, flags: Mapping[str, Any], worker_count: int | None
) -> dict[str, Any]:
    """Return the keyword arguments for `update_parameters` of submitit's executor."""
    parameters: dict[str, Any] = {
        "gpus_per_node": options.gpus_per_node or None,
        "setup": [options.setup] if options.setup else None,
        "stderr_to_stdout": True,
    }
    if options.cluster == "local":
        parameters["timeout_min"] = options.timeout_min
    else:
        # If a cluster preempts without a signal, Slurm itself must requeue the job.
        extra_flags = {k: v for k, v in {"requeue": True, **flags}.items() if v is not False}
        passed_keys = ("cpus_per_task", "partition", "account", "qos", "constraint", "gres")
        parameters |= {
            **{key: getattr(options, key) for key in passed_keys},
            "job_name": "wsl",
            # From Slurm 22.05 until 23.11, srun does not inherit this flag from sbatch.
            "srun_args": [f"--cpus-per-task={flags.get('cpus_per_task') or options.cpus_per_task}"],
            "time": options.timeout_min,
            "mem": options.mem_gb and f"{options.mem_gb}G",
            "array_parallelism": worker_count,
            "additional_parameters": extra_flags,
        }
    return {key: value for key, value in parameters.items() if value is not None}
