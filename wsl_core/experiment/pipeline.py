"""The in-memory pipeline: Dataset → Encoder → Learner → Predictor. It writes no run directory."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsl_core.config.metrics import METRICS
from wsl_core.config.schema import CRITERION_METRICS, OPTIMISTIC_SCORES_NOTE
from wsl_core.data.blocks import iterate_row_blocks
from wsl_core.data.dataset import Split
from wsl_core.data.duplicates import find_row_groups
from wsl_core.data.input_store import InputStore
from wsl_core.data.splits import RowIndices
from wsl_core.device import is_out_of_memory
from wsl_core.encoders.pretrained import CachedBackboneEncoder
from wsl_core.errors import InputError, TrainingError
from wsl_core.experiment.calibration import MIN_STEP_COUNT, Calibrator
from wsl_core.experiment.evaluation import Evaluator, Metrics
from wsl_core.experiment.history import History
from wsl_core.experiment.label_inference import build_report_assets, infer_labels
from wsl_core.experiment.plan import RunPlan
from wsl_core.inference.logits import iterate_logits
from wsl_core.inference.model import Model
from wsl_core.learners.base import Learner, Predictor
from wsl_core.learners.neural.engine import Engine
from wsl_core.learners.neural.learner import NeuralLearner
from wsl_core.seeding import derive_seed
from wsl_core.storage.inferred_labels import InferredLabels
from wsl_core.storage.report_assets import ReportAssets
from wsl_core.storage.schemas import EpochRecord

LARGE_MASK_CELLS = 10**8
"""From this many rows × classes, per-row state is the likely cause of an out-of-memory error."""
MAX_REFIT_VALIDATION_ROWS = 2_000
"""On larger data, the validation rows add too little accuracy to justify a second fit."""
REFIT_NOTE = "The final model also trained on the validation rows. Scores are from held-out rows."


@dataclass(frozen=True)
class FitOutput:
    model: Model
    labels: InferredLabels
    assets: ReportAssets
    metrics: Metrics
    train_seconds: float
    notes: tuple[str, ...]


class Pipeline:
    """Encodes the training split and prepares the learner, which may reject the plan."""

    def __init__(self, plan: RunPlan) -> None:
        config, problem = plan.config, plan.problem
        self.plan, self.history = plan, History()
        self._encoded_train = plan.encoder.encode(problem.dataset.train, problem.dataset.columns)
        seed, device = derive_seed(config.seed, "learner") % 2**32, str(plan.device)
        self.learner: Learner
        if config.neural:
            self.learner = NeuralLearner(config.neural, seed, device)
            self.learner.epoch_callbacks.append(self._evaluate_epoch)
        else:
            self.learner = config.algorithm.spec.load()(config.algorithm.options, seed, device)
        with translate_resource_errors(plan):
            # With test rows to evaluate on, a refitting learner needs no fit without validation.
            is_final = self._refits and problem.labeled_test_row_count > 0
            self._select_training_rows(includes_validation=is_final)
            self.learner.prepare(self._inputs, self._supervision)

    @property
    def engine(self) -> Engine:
        """The training engine, which only the neural learner has."""
        assert isinstance(self.learner, NeuralLearner)
        return self.learner.engine

    @cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.plan.problem, self.plan.config.holdout.select, self._select_inputs)

    def fit(self) -> FitOutput:
        """Train the learner, evaluate its predictor, and infer the label of every non-test row."""
        plan, learner, history = self.plan, self.learner, self.history
        problem, started_at = plan.problem, time.perf_counter()
        predictor = learner.fit(self._inputs, self._supervision)
        seconds, selections = time.perf_counter() - started_at, None
        if isinstance(learner, NeuralLearner):
            history.restore_best_epoch(learner.engine)
            seconds, selections = history.train_seconds, learner.engine.selections
            notes, metrics = [*learner.iterate_notes(history.records)], history.best_record
        else:
            self._validate_predictor(predictor)
            metrics = self.evaluator.evaluate_predictor(predictor)
        test_classes = self.evaluator.predict_test_rows(predictor)
        if not isinstance(learner, NeuralLearner):
            if self._refits and problem.labeled_test_row_count:
                metrics = {"test_accuracy": metrics["test_accuracy"]}
            elif self._refits:
                self._select_training_rows(includes_validation=True)
                started_at = time.perf_counter()
                predictor = learner.fit(self._inputs, self._supervision)
                seconds += time.perf_counter() - started_at
            notes = [*learner.notes, *([REFIT_NOTE] if self._refits else [])]
        if plan.config.holdout.select != "last" and not problem.labeled_test_row_count:
            notes.append(OPTIMISTIC_SCORES_NOTE)
        labels = infer_labels(problem, self._iterate_posteriors(predictor), selections)
        temperature = 1.0
        if (
            isinstance(learner, NeuralLearner)
            and learner.options.training.calibrate
            and learner.step_count >= MIN_STEP_COUNT
        ):
            try:
                calibrator = Calibrator(
                    plan, learner.predictor, self._encoded_train, self._row_groups
                )
            except InputError as error:
                notes.append(f"Confidence is not calibrated: {error}")
            else:
                labels = calibrator.calibrate_labels(labels, selections)
                temperature = calibrator.fit_temperature()
        metrics = metrics | {"label_accuracy": self.evaluator.compute_label_accuracy(labels)}
        encoder, dataset = plan.encoder, problem.dataset
        encoder = encoder.encoder if isinstance(encoder, CachedBackboneEncoder) else encoder
        shape = dataset.train.inputs.shape[1:]
        return FitOutput(
            Model(encoder, predictor, dataset.classes, shape, temperature=temperature).eval(),
            labels,
            build_report_assets(problem, labels, test_classes),
            {name: metrics.get(name) for name in METRICS},
            seconds,
            tuple(notes),
        )

    def _select_inputs(self, split: Split, indices: RowIndices) -> Any:
        """Return encoded rows as an array or, for the neural learner, as an `InputStore`."""
        plan, dataset = self.plan, self.plan.problem.dataset
        is_train = split is dataset.train
        encoded = self._encoded_train if is_train else plan.encoder.encode(split, dataset.columns)
        return InputStore(encoded, plan.device, indices) if plan.config.neural else encoded[indices]

    @property
    def _refits(self) -> bool:
        """Whether the final model also trains on the validation rows that wsl held out."""
        config, problem = self.plan.config, self.plan.problem
        return (
            getattr(config.algorithm.spec, "refits", False)
            and config.holdout.select == "last"
            and problem.dataset.train.validation is None
            and 0 < len(problem.validation_indices) <= MAX_REFIT_VALIDATION_ROWS
        )

    def _select_training_rows(self, includes_validation: bool) -> None:
        """Set the indices, the inputs and the supervision of the rows that the learner fits."""
        problem = self.plan.problem
        self._indices = problem.train_indices
        if includes_validation:
            self._indices = np.union1d(self._indices, problem.validation_indices)
        self._supervision = problem.select_supervision(self._indices)
        if not self.plan.config.neural:
            groups = self._row_groups[self._indices]
            self._supervision = replace(self._supervision, groups=groups)
        self._inputs = self._select_inputs(problem.dataset.train, self._indices)

    @cached_property
    def _row_groups(self) -> RowIndices:
        split = self.plan.problem.dataset.train
        return find_row_groups(split, [] if split.ids is None else split.names)

    def _iterate_posteriors(
        self, predictor: Predictor
    ) -> Iterator[tuple[RowIndices, NDArray[Any]]]:
        """Yield each block of non-test rows: its indices in the split, and its (B, K) posterior."""
        problem, learner, groups = self.plan.problem, self.learner, []
        class_count = len(problem.dataset.classes)
        if learner.posterior is None:
            groups.append((self._indices, self._inputs))
        else:
            for rows in iterate_row_blocks(len(self._indices), class_count):
                yield self._indices[rows], learner.posterior[rows]
        if len(others := np.setdiff1d(problem.non_test_indices, self._indices)):
            groups.append((others, self._select_inputs(problem.dataset.train, others)))
        for indices, inputs in groups:
            for rows, logits in iterate_logits(predictor, inputs, class_count):
                supervision = problem.select_supervision(indices[rows])
                yield indices[rows], learner.compute_posterior(logits, supervision)

    def _evaluate_epoch(self, record: EpochRecord) -> None:
        """Add the evaluation metrics to a neural epoch's `record`, and append it to the history."""
        learner = self.learner
        assert isinstance(learner, NeuralLearner)
        engine, training = learner.engine, learner.options.training
        if record["phase"] != "warmup" and engine.selector is not None and engine.selections:
            record |= self.evaluator.evaluate_selections(engine.selections)
        interval = training.score_every or training.epochs
        if engine.epoch == training.epochs or engine.epoch % interval == 0:
            record |= self.evaluator.evaluate_predictor(learner.predictor)
        self.history.add_epoch(
            record, engine, CRITERION_METRICS.get(self.plan.config.holdout.select)
        )

    def _validate_predictor(self, predictor: object) -> None:
        """Raise unless a plugin's `fit` returned a `Predictor` that gives (N, K) logits."""
        if not isinstance(predictor, Predictor):
            actual = type(predictor).__name__
            raise TrainingError(
                f"{type(self.learner).__name__}.fit returned {actual}, not a Predictor."
            )
        logits = np.asarray(predictor.predict_logits(self._inputs[:2]))
        expected = (2, len(self.plan.problem.dataset.classes))
        if logits.shape != expected or not np.isfinite(logits.max(1)).all():
            raise TrainingError(
                f"{type(predictor).__name__}.predict_logits must return shape {expected} "
                f"for 2 rows, with no NaN; got {logits.shape} with the maximum {logits.max()}."
            )


@contextmanager
def translate_resource_errors(plan: RunPlan) -> Iterator[None]:
    """Convert out-of-memory and disk errors to a `TrainingError` with a hint."""
    try:
        yield
    except (OSError, RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise TrainingError(f"Out of memory. {_suggest_memory_fix(plan)}") from error
        if isinstance(error, OSError):
            raise TrainingError(
                f"{error}. Once that is fixed, the same command resumes."
            ) from error
        raise


def _suggest_memory_fix(plan: RunPlan) -> str:
    config, mask = plan.config, plan.problem.candidate_mask
    if mask.size >= LARGE_MASK_CELLS:
        return (
            f"{len(mask):,} rows × {mask.shape[1]:,} classes take {mask.size / 1e9:.1f} GB for "
            "each copy of the candidate sets, and 4 times that for an algorithm's state. Use "
            "fewer rows or classes, or a machine with more memory."
        )
    if not config.neural:
        return f"`wsl list {config.algorithm.name}` shows the learner's options."
    return (
        f"Lower --batch-size (now {config.neural.training.batch_size}), or choose a smaller "
        f"--backbone than {config.neural.training.backbone}. Other settings need another --out."
    )
