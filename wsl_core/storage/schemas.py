"""The required keys of a run's JSON files in every release. The files may have more."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta

FORMAT_VERSION = 1

PositiveInt = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, le=1)] | None
EpochRecord = dict[str, Any]
"""A line of `metrics.jsonl`."""


class SettingsSchema(TypedDict):
    algo: str
    data: str
    candidates: str | None
    q: Fraction
    recipe: str
    seed: int


class NeuralSettingsSchema(TypedDict):
    """The additional settings of a run whose `config.json` names no learner."""

    backbone: str
    epochs: PositiveInt
    precision: str


class FingerprintsSchema(TypedDict):
    data: str
    code: NotRequired[str]


class ColumnSchema(TypedDict):
    name: str
    fill: Annotated[float, Meta(ge=-1e19, le=1e19)]
    constant: bool
    categories: list[str] | None


class DataSchema(TypedDict):
    shape: tuple[PositiveInt, ...]
    classes: Annotated[list[str | int | float], Meta(min_length=2)]
    columns: list[ColumnSchema] | None
    train_rows: int
    validation_rows: int
    test_rows: int
    labelled_test_rows: NotRequired[int]
    schema: NotRequired[dict[str, Any]]
    origin: NotRequired[str]
    path: NotRequired[str | None]
    """The absolute path of the data, from which `labels --review` reads the inputs."""
    rows_fingerprint: NotRequired[str]


class HardwareSchema(TypedDict):
    name: str
    precision: str


class MetadataSchema(TypedDict):
    """`config.json`."""

    settings: SettingsSchema
    learner: NotRequired[str]
    neutral: NotRequired[list[str]]
    """The keys of `settings` that stay out of the run's hash."""
    fingerprints: FingerprintsSchema
    code: NotRequired[dict[str, str]]
    versions: NotRequired[dict[str, str | None]]
    own_sets: bool
    data: DataSchema
    hardware: HardwareSchema


class EpochMetrics(TypedDict):
    """The required keys of an `EpochRecord`."""

    epoch: PositiveInt
    seconds: Seconds
    loss: float
    phase: str
    test_accuracy: Fraction
    selection_ratio: Fraction
    selection_accuracy: Fraction
    covering_rate: Fraction


@dataclass(frozen=True, kw_only=True)
class Result:
    """The outcome of a run, as stored in `result.json`. It can be passed wherever a run path can.

    Metrics are fractions from the kept epoch, or None where they do not apply.

    Attributes:
        status: "done" or "failed".
        algorithm: The value of `--algo`.
        dataset: The dataset's name.
        q: The value of `--q`, if the candidate sets were generated with one.
        recipe: The recipe's name.
        seed: The run's seed.
        epochs: The number of completed epochs; 0 for a non-neural learner.
        train_seconds: The training time, excluding loading, evaluation and saving.
        test_accuracy: The accuracy on the labeled rows of `evaluation_split`.
        evaluation_split: "test", or "validation" if there are no labeled test rows.
        selection_ratio: The fraction of training rows for which the selector chose a label.
        selection_accuracy: The fraction of the selected labels that are correct.
        label_accuracy: The accuracy of the inferred labels on rows with several candidates.
        covering_rate: The fraction of validation rows whose prediction is a candidate.
        approximated_accuracy: The covering rate, weighted by the prediction's probability among
            the candidates.
        folder: The run directory.
        notes: Warnings about the run.
        error: The error message of a failed run.
        oracle_accuracy: The accuracy on labeled validation rows, with `select=oracle` only.
        chosen_epoch: The epoch that the `select` criterion kept, counting from 1.
        excluded_test_rows: The number of labeled test rows that `test_accuracy` excludes, because
            a training row has the same id. None before 0.3.0.
        duplicate_test_rows: The number of scored test rows that have the same inputs as a training
            row. None before 0.3.0.
    """

    status: Literal["done", "failed"]
    algorithm: str
    dataset: str
    q: Fraction
    recipe: str
    seed: int
    epochs: int
    train_seconds: Seconds
    test_accuracy: Fraction
    evaluation_split: Literal["test", "validation"] | None = None
    selection_ratio: Fraction
    selection_accuracy: Fraction
    label_accuracy: Fraction
    covering_rate: Fraction
    approximated_accuracy: Fraction
    folder: str
    notes: tuple[str, ...] = ()
    error: str | None = None
    oracle_accuracy: Fraction = None
    chosen_epoch: int | None = None
    excluded_test_rows: int | None = None
    duplicate_test_rows: int | None = None

    def __fspath__(self) -> str:
        return self.folder


def upgrade_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Add the `config.json` keys that earlier releases did not write. The file is not changed."""
    data = {"labelled_test_rows": metadata["data"]["test_rows"], "schema": {}} | metadata["data"]
    return {"neutral": [], "code": {}, "versions": {}} | metadata | {"data": data}
