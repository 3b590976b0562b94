"""Partial-label learning: the public API, for users and for plugins.

Names are imported on first use, so a plugin's entry module can use them without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wsl_core.errors import DivergenceError, InputError, TrainingError, WslError
from wsl_core.formatting import as_path, count, listing
from wsl_core.plugins.hooks import hookimpl
from wsl_core.plugins.options import Share, option
from wsl_core.plugins.specs import (
    AlgorithmSpec,
    BackboneSpec,
    BenchmarkSpec,
    CandidatesSpec,
    Cell,
    DatasetSpec,
    DatasetStats,
    LearnerSpec,
    LogUniform,
    Preset,
    Published,
    RecipeSpec,
    RegularizerSpec,
    SelectorSpec,
    Space,
)

if TYPE_CHECKING:
    from wsl_core.authoring.checks import Finding, check_algorithm, diagnose
    from wsl_core.authoring.scaffold import new_plugin
    from wsl_core.benchmarking.launch import BenchResult, bench
    from wsl_core.data.candidate_generation import Generated
    from wsl_core.data.dataset import Column, Dataset, Rows, Source, Split
    from wsl_core.data.limits import refuse_too_large
    from wsl_core.data.splits import Division
    from wsl_core.data.supervision import Supervision
    from wsl_core.estimator.classifier import PartialLabelClassifier
    from wsl_core.estimator.model_selection import CandidateSetKFold, covering_rate_scorer
    from wsl_core.experiment.launch import run
    from wsl_core.inference.labels import labels
    from wsl_core.inference.model import Model
    from wsl_core.inference.predict import predict
    from wsl_core.inference.serialization import load_model
    from wsl_core.learners.base import Learner, Predictor
    from wsl_core.learners.neural.components import (
        Algorithm,
        Batch,
        Output,
        Regularizer,
        Selection,
        Selector,
        Task,
    )
    from wsl_core.learners.neural.functional import (
        argmax_within,
        compute_candidate_loss,
        cross_entropy,
        normalize,
        restrict,
    )
    from wsl_core.learners.neural.mixup import MixUp
    from wsl_core.learners.neural.network import Network
    from wsl_core.monitor import BenchMonitor, Monitor
    from wsl_core.report.collect import load_report
    from wsl_core.report.summary import Report
    from wsl_core.state_keys import pin_state_keys
    from wsl_core.storage.cache import cached
    from wsl_core.storage.schemas import Result

__all__ = [
    "Algorithm",
    "AlgorithmSpec",
    "BackboneSpec",
    "Batch",
    "BenchMonitor",
    "BenchResult",
    "BenchmarkSpec",
    "CandidateSetKFold",
    "CandidatesSpec",
    "Cell",
    "Column",
    "Dataset",
    "DatasetSpec",
    "DatasetStats",
    "DivergenceError",
    "Division",
    "Finding",
    "Generated",
    "InputError",
    "Learner",
    "LearnerSpec",
    "LogUniform",
    "MixUp",
    "Model",
    "Monitor",
    "Network",
    "Output",
    "PartialLabelClassifier",
    "Predictor",
    "Preset",
    "Published",
    "RecipeSpec",
    "Regularizer",
    "RegularizerSpec",
    "Report",
    "Result",
    "Rows",
    "Selection",
    "Selector",
    "SelectorSpec",
    "Share",
    "Source",
    "Space",
    "Split",
    "Supervision",
    "Task",
    "TrainingError",
    "WslError",
    "argmax_within",
    "as_path",
    "bench",
    "cached",
    "check_algorithm",
    "compute_candidate_loss",
    "count",
    "covering_rate_scorer",
    "cross_entropy",
    "diagnose",
    "hookimpl",
    "labels",
    "listing",
    "load_model",
    "load_report",
    "new_plugin",
    "normalize",
    "option",
    "pin_state_keys",
    "predict",
    "refuse_too_large",
    "restrict",
    "run",
]

_LAZY_EXPORTS = {
    "authoring.checks": "Finding check_algorithm diagnose",
    "authoring.scaffold": "new_plugin",
    "data.dataset": "Column Dataset Rows Source Split",
    "data.limits": "refuse_too_large",
    "data.supervision": "Supervision",
    "learners.base": "Learner Predictor",
    "data.candidate_generation": "Generated",
    "data.splits": "Division",
    "benchmarking.launch": "BenchResult bench",
    "monitor": "BenchMonitor Monitor",
    "report.collect": "load_report",
    "report.summary": "Report",
    "experiment.launch": "run",
    "state_keys": "pin_state_keys",
    "storage.cache": "cached",
    "storage.schemas": "Result",
    "learners.neural.components": "Algorithm Batch Output Regularizer Selection Selector Task",
    "learners.neural.functional": (
        "argmax_within compute_candidate_loss cross_entropy normalize restrict"
    ),
    "learners.neural.mixup": "MixUp",
    "learners.neural.network": "Network",
    "estimator.classifier": "PartialLabelClassifier",
    "estimator.model_selection": "CandidateSetKFold covering_rate_scorer",
    "inference.labels": "labels",
    "inference.model": "Model",
    "inference.serialization": "load_model",
    "inference.predict": "predict",
}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY_EXPORTS.items():
        if name in names.split():
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
