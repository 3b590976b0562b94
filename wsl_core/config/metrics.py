"""The built-in metrics, under their keys in `result.json` and `metrics.jsonl`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    title: str
    description: str
    is_per_epoch: bool = True
    """Whether `metrics.jsonl` records the metric."""


METRICS = {
    "test_accuracy": Metric("Test accuracy", "The accuracy on the labeled test rows."),
    "selection_ratio": Metric(
        "Labels selected", "The fraction of training rows for which the selector chose a label."
    ),
    "selection_accuracy": Metric(
        "Selected labels correct", "The fraction of the selected labels that are correct."
    ),
    "label_accuracy": Metric(
        "Ambiguous rows resolved correctly",
        "The accuracy of the inferred labels on rows with several candidates.",
        is_per_epoch=False,
    ),
    "covering_rate": Metric(
        "Covering rate", "The fraction of validation rows whose prediction is a candidate."
    ),
    "approximated_accuracy": Metric(
        "Approximated accuracy",
        "The covering rate, weighted by the prediction's probability among the candidates.",
    ),
    "oracle_accuracy": Metric(
        "Validation accuracy (oracle)", "The accuracy on the labeled validation rows."
    ),
}
EPOCH_METRICS = tuple(key for key, metric in METRICS.items() if metric.is_per_epoch)
