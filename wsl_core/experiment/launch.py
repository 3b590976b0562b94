"""Starts a run in this process, or in each process that `torchrun` launched."""

from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from wsl_core.config.overrides import flatten_overrides
from wsl_core.config.validation import validate_overrides
from wsl_core.data.loading import load_dataset
from wsl_core.data.verified import add_verified_labels
from wsl_core.device import find_device
from wsl_core.errors import InputError, TrainingError
from wsl_core.experiment.checkpoint import deserialize_state
from wsl_core.experiment.metadata import choose_run_directory, get_directory_name
from wsl_core.experiment.pipeline import Pipeline, translate_resource_errors
from wsl_core.experiment.plan import RunPlan
from wsl_core.experiment.runner import execute_run
from wsl_core.formatting import as_path
from wsl_core.learners.neural import distributed
from wsl_core.monitor import Monitor
from wsl_core.storage.release_defaults import (
    DEFAULT_PARENT,
    RELEASE_OVERRIDES,
    get_release_overrides,
    list_unfinished_release_runs,
)
from wsl_core.storage.run_directory import RunDirectory
from wsl_core.storage.schemas import Result


def run(
    *,
    verified: Any = None,
    out: str | Path | None = None,
    data_dir: str | Path | None = None,
    device: str = "auto",
    monitor: Monitor | None = None,
    **settings: Any,
) -> Result:
    """Train one model, as `wsl run` does. The same call resumes it, or returns its result.

    Args:
        verified: Labels that a person confirmed, which are trained on: a table with the columns
            `id` and `verified`, as a path or a data frame; a directory of such tables; or a list.
        out: The run directory. The default is under `runs/`, named after the settings and data.
        data_dir: A directory with local copies of registered datasets.
        device: "auto", "cpu", "cuda" or "cuda:N".
        monitor: Receives progress callbacks.
        **settings: The keys of `wsl list settings`, and `algo`, `data`, `q`, `candidates`,
            `selector`, `regularizer`, `recipe` and `seed`. A component's options are a dict under
            its name, as in `cross={"threshold": 0.95}`. `data` may also be a `Dataset`.

    Returns:
        The run's metrics and directory.

    Raises:
        InputError: The settings or the data are invalid, or `out` holds another run.
        TrainingError: Training started and failed.
    """
    overrides = get_release_overrides(out) | flatten_overrides(settings)
    validate_overrides(overrides)
    with distributed.init_distributed(find_device(device)) as local_device:
        reader, dataset = load_dataset(overrides, data_dir)
        loaded = reader, add_verified_labels(dataset, verified)
        plan = RunPlan.create(overrides, *loaded, local_device)
        if not out and "defaults" not in overrides and (paths := list_unfinished_release_runs()):
            with suppress(InputError):
                release_plan = RunPlan.create(overrides | RELEASE_OVERRIDES, *loaded, local_device)
                if get_directory_name(release_plan.metadata) in {path.name for path in paths}:
                    plan = release_plan
        if distributed.get_world_size() > 1 and not plan.config.neural:
            raise InputError(f"The learner {plan.config.algorithm.name} does not support torchrun.")
        if not distributed.is_main_process():
            return _train_secondary_process(plan)
        path = as_path(out) if out else choose_run_directory(DEFAULT_PARENT, plan.metadata)
        try:
            result = execute_run(
                plan, RunDirectory(path), Monitor() if monitor is None else monitor
            )
        except InputError as error:
            distributed.broadcast_object(InputError(str(error)))
            raise
        return distributed.broadcast_object(result)


def _train_secondary_process(plan: RunPlan) -> Result:
    """Train from the main process's state under `torchrun`, without evaluating or saving."""
    try:
        message: Any = distributed.broadcast_object(None)
        if isinstance(message, InputError):
            raise message
        if isinstance(message, Result):
            return message
        directory_name, state = message
        if directory_name != get_directory_name(plan.metadata):
            raise InputError("The processes of this run were given different settings or data.")
        engine = Pipeline(plan).engine
        engine.load_state_dict(deserialize_state(state))
        with translate_resource_errors(plan):
            while engine.epoch < engine.training.epochs:
                engine.train_epoch()
        return cast(Result, distributed.broadcast_object(None))
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise TrainingError(f"This process stopped, or lost the main process: {cause}") from error
