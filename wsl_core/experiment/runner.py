"""Executes a planned run in its directory: resumes it, records its epochs, and stores it."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from types import MappingProxyType

from wsl_core.config.metrics import METRICS
from wsl_core.experiment.checkpoint import Checkpointer, serialize_state
from wsl_core.experiment.metadata import get_directory_name
from wsl_core.experiment.pipeline import FitOutput, Pipeline, translate_resource_errors
from wsl_core.experiment.plan import RunPlan
from wsl_core.inference.serialization import serialize_model
from wsl_core.learners.neural import distributed
from wsl_core.learners.neural.learner import NeuralLearner
from wsl_core.monitor import Monitor
from wsl_core.plugins.registry import get_registry
from wsl_core.storage.files import lock_directory
from wsl_core.storage.run_directory import RunDirectory
from wsl_core.storage.run_identity import get_wsl_version
from wsl_core.storage.schemas import EpochRecord, Result

log = logging.getLogger("wsl")


def execute_run(plan: RunPlan, directory: RunDirectory, monitor: Monitor) -> Result:
    """Return the cached result of `plan` in `directory`, or else train or resume it."""
    if result := _find_cached_result(plan, directory):
        return result
    monitor.planned(directory.path, plan.metadata)
    pipeline = Pipeline(plan)  # Before the lock, so that a rejected option leaves no directory.
    with lock_directory(directory.path):
        return _find_cached_result(plan, directory) or _Runner(pipeline, directory, monitor).train()


def _find_cached_result(plan: RunPlan, directory: RunDirectory) -> Result | None:
    """Return the finished run's result, if any, with a warning if another release trained it."""
    if result := directory.find_cached_result(plan.metadata):
        version = get_wsl_version(directory.read_metadata())
        if version != get_wsl_version(plan.metadata):
            log.warning("This result is from wsl %s. To train again, give another --out.", version)
    return result


class _Runner:
    """Connects a pipeline to its locked directory, its monitor and the trackers."""

    def __init__(self, pipeline: Pipeline, directory: RunDirectory, monitor: Monitor) -> None:
        self.pipeline, self.directory, self.monitor = pipeline, directory, monitor
        self.plan, self.history = pipeline.plan, pipeline.history
        if isinstance(learner := pipeline.learner, NeuralLearner):
            self.checkpointer = Checkpointer(
                directory.checkpoint_path, learner.engine, self.history
            )
            with translate_resource_errors(self.plan):
                self.checkpointer.load_if_present()
            learner.monitor = monitor
            learner.epoch_callbacks.append(self._record_epoch)

    def train(self) -> Result:
        """Train to the end, and store the result. A failure is stored before it is raised."""
        result, path, epochs_done = None, self.directory.path, len(self.history.records)
        notify_trackers, metadata = get_registry().notify_trackers, self.plan.metadata
        is_tracked = False
        try:
            with translate_resource_errors(self.plan):
                self.directory.start_run(metadata, self.history.records)
                if distributed.get_world_size() > 1:
                    state = serialize_state(self.checkpointer.engine.state_dict())
                    distributed.broadcast_object((get_directory_name(metadata), state))
                self.monitor.begin(epochs_done)
                is_tracked = True
                arguments = {"metadata": deepcopy(metadata), "epochs_done": epochs_done}
                notify_trackers("wsl_run_start", run_directory=path, **arguments)
                return (result := self._store_output(self.pipeline.fit()))
        except Exception as error:
            result = self._build_result(str(error) or repr(error))
            with suppress(OSError):
                self.directory.write_failure(result)
            raise
        finally:
            if is_tracked:
                notify_trackers("wsl_run_end", run_directory=path, result=result)

    def _record_epoch(self, record: EpochRecord) -> None:
        """Checkpoint if one is due, append to `metrics.jsonl`, and notify monitor and trackers."""
        self.checkpointer.save_if_due()
        self.directory.append_record(record)
        view = MappingProxyType(record)
        self.monitor.epoch_end(view)
        get_registry().notify_trackers("wsl_epoch_end", folder=self.directory.path, record=view)

    def _store_output(self, output: FitOutput) -> Result:
        """Write the model, the labels, the report assets and the result."""
        problem = self.plan.problem
        is_validation = problem.evaluation_rows.is_validation
        result = replace(
            self._build_result(),
            **output.metrics,  # type: ignore[arg-type]
            train_seconds=output.train_seconds,
            notes=(*output.notes, *self._iterate_resume_notes()),
            chosen_epoch=self.history.best_epoch,
            excluded_test_rows=problem.test_overlap.excluded_count,
            duplicate_test_rows=problem.test_overlap.duplicate_count,
        )
        if result.test_accuracy is not None:
            result = replace(result, evaluation_split="validation" if is_validation else "test")
        files = {item.FILE_NAME: item.to_bytes() for item in (output.assets, output.labels)}
        files[self.directory.model_path.name] = serialize_model(output.model)
        self.directory.finish_run(result, files)
        return result

    def _build_result(self, error: str | None = None) -> Result:
        """Build a result that has no metrics."""
        config = self.plan.config
        return Result(
            status="failed" if error else "done",
            algorithm=config.algorithm.name,
            dataset=config.dataset.name,
            q=config.q,
            recipe=config.recipe.name,
            seed=config.seed,
            epochs=len(self.history.records),
            train_seconds=self.history.train_seconds,
            folder=str(self.directory.path),
            error=error,
            **dict.fromkeys(METRICS),  # type: ignore[arg-type]
        )

    def _iterate_resume_notes(self) -> Iterator[str]:
        """Yield a note if the run was started on other hardware, or by another release."""
        saved, current = self.directory.read_metadata(), self.plan.metadata
        if any(saved["hardware"][key] != current["hardware"][key] for key in ("name", "precision")):
            note = "Started on {name} in {precision}, and resumed on other hardware."
            yield note.format_map(saved["hardware"])
        if (version := get_wsl_version(saved)) != get_wsl_version(current):
            yield f"Started by wsl {version}, and resumed by wsl {get_wsl_version(current)}."
