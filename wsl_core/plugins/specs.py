"""The descriptions of components that plugin hooks return. Importing them is cheap."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from typing import Any, ClassVar, Literal

from wsl_core.errors import InputError

InputType = Literal["images", "tiny images", "fine-tuned images", "frozen features", "features"]
"""The inputs that a learner trains on. Tiny images have a side under 16 pixels."""


@dataclass(frozen=True)
class NoOptions:
    """The options of a component that has none."""


@dataclass(frozen=True)
class DatasetStats:
    """The properties of a dataset that recipes and presets may depend on.

    Attributes:
        name: The dataset's name.
        inputs: The type of input that the learner trains on.
        row_count: The size of the training split, before any rows are held out.
        class_count: The number of classes.
        mirror: Whether a horizontal flip preserves an image's class.
        photos: Whether the inputs are a user's own photos.
        has_candidates: Whether the dataset has its own candidate sets.
        has_holdout: Whether it has labeled test rows or its own validation rows.
        has_validation: Whether it has its own validation rows.
    """

    name: str
    inputs: InputType
    row_count: int
    class_count: int
    mirror: bool
    photos: bool
    has_candidates: bool
    has_holdout: bool
    has_validation: bool


@dataclass(frozen=True)
class Preset:
    """Settings that a component applies to the runs that match all of the given conditions.

    Attributes:
        values: The settings, under the keys of `--set`.
        recipe: The recipe to match. A recipe also matches the name that it `extends`.
        inputs: The input type to match.
        dataset: The dataset name to match.
        max_rows_per_class: The largest matching ratio of training rows to classes.
        min_classes: The smallest matching number of classes.
    """

    values: Mapping[str, object]
    recipe: str | None = None
    inputs: InputType | None = None
    dataset: str | None = None
    max_rows_per_class: int | None = None
    min_classes: int = 0


@dataclass(frozen=True)
class LogUniform:
    """A search range from `low` to `high`, sampled uniformly on a logarithmic scale."""

    low: float
    high: float


Space = Mapping[str, Sequence[object] | LogUniform]
"""The values that `wsl bench --trials` may sample, under the keys of `--set`."""


@dataclass(frozen=True, kw_only=True)
class Spec:
    """The fields that all component specs share.

    Attributes:
        name: The name that users select the component by.
        summary: The one-line description in `wsl list`.
        target: `"module:attribute"`, imported only when the component is used.
        options: A frozen dataclass with defaults, set with `--set NAME.FIELD=VALUE`.
        presets: Applied in order, over the recipe and under the user's settings.
        citation: The paper that describes the component.
        accepts: For a family of components, a predicate on the unregistered names that it serves.
        space: The options that `wsl bench --trials` searches.
        replayable: Whether a training step may be captured as a CUDA graph, skipping its Python
            code on replay.
    """

    NOUN: ClassVar[str] = "component"
    """The category's name in messages."""

    name: str
    summary: str
    target: str
    options: type = NoOptions
    presets: tuple[Preset, ...] = ()
    citation: str = ""
    accepts: Callable[[str], bool] | None = None
    space: Space = field(default_factory=dict, hash=False)
    replayable: bool = False

    def __post_init__(self) -> None:
        if not is_dataclass(self.options) or any(
            item.default is MISSING and item.default_factory is MISSING
            for item in fields(self.options)
        ):
            raise InputError(f"The options of {self.name} must be a dataclass with defaults.")

    @property
    def option_prefix(self) -> str:
        return f"{self.name}."

    def load(self) -> Any:
        """Import and return the object that `target` names."""
        return self.import_object(self.target)

    def import_object(self, reference: str) -> Any:
        """Import the object at `reference`, raising an `InputError` that names this component."""
        try:
            return pkgutil.resolve_name(reference)
        except (ImportError, AttributeError, SyntaxError) as error:
            raise InputError(f"Cannot load {self.name} from {reference}: {error}") from error


@dataclass(frozen=True, kw_only=True)
class DatasetSpec(Spec):
    """Registers a dataset or a file reader. The target is `(source, options) -> Dataset`.

    Attributes:
        rows: For a reader that `predict` can use, a reference to
            `(source, shape, columns, options) -> Rows`.
        remembered: The options that `predict` inherits from the training run.
        records: For `labels --review`, a reference to `(source, options, row_indices) -> columns`,
            which returns the original cells of those training rows as Arrow arrays by name. If it
            is absent or returns None, a review shows the dataset's features.
        verified: For the `table` reader, which reads the files of `--verified` for every dataset,
            a reference to `(sources, dataset) -> Dataset`.
    """

    NOUN = "dataset"

    rows: str | None = None
    remembered: tuple[str, ...] = ()
    records: str | None = None
    verified: str | None = None


@dataclass(frozen=True, kw_only=True)
class CandidatesSpec(Spec):
    """Registers a generator of candidate sets.

    The target is `(dataset, q, rng, options)`, and returns an (N, K) bool mask for the training
    split, or a `Generated`.

    Attributes:
        takes_q: Whether the generator requires `--q`.
        q_means: The description of `q` in messages.
        takes_rows: Whether the target has a fifth parameter, the `Division` of the rows.
        starts_from: Whether it reads the true labels or the dataset's own candidate sets.
    """

    NOUN = "candidate generator"

    takes_q: bool = True
    q_means: str = "the probability that each wrong label is a candidate"
    takes_rows: bool = False
    starts_from: Literal["labels", "sets"] = "labels"


@dataclass(frozen=True, kw_only=True)
class BackboneSpec(Spec):
    """Registers a network from inputs to (B, d) features.

    The target is `(name, sample, options) -> nn.Module`, where `sample` is a batch of standardized
    training inputs, or zeros when a saved model is loaded.

    Attributes:
        standardises: Whether the backbone takes images in [0, 1] and standardizes them itself.
    """

    NOUN = "backbone"

    standardises: bool = False


@dataclass(frozen=True, kw_only=True)
class MethodSpec(Spec):
    """The fields of anything that `--algo` selects: an algorithm or a learner.

    Attributes:
        candidates: A generator that the method always trains with, overriding `--candidates`.
        setting: The type of supervision that `wsl list` groups the method under.
    """

    NOUN = "algorithm"

    candidates: str | None = None
    setting: str = "partial labels"


@dataclass(frozen=True, kw_only=True)
class AlgorithmSpec(MethodSpec):
    """Registers a loss for the neural learner. The target is an `Algorithm` subclass.

    Attributes:
        selector: The name of the default selector.
        regularizer: The name of the default regularizer.
    """

    selector: str | None = None
    regularizer: str | None = None


@dataclass(frozen=True, kw_only=True)
class LearnerSpec(MethodSpec):
    """Registers a method with its own fitting procedure. The target is a `Learner` subclass.

    Attributes:
        predictor: `"module:attribute"` of the `Predictor` subclass that loads its saved models.
        refits: Whether, with `select=last`, the final model also trains on the rows that wsl held
            out for validation. Validation metrics then come from a first fit without them.
        delegate: Makes this an automatic choice of another method. It maps the `DatasetStats` and
            a neural-only key that the user set, or None, to that method's name and the reason.
    """

    NOUN = "learner"

    predictor: str
    refits: bool = False
    delegate: Callable[[DatasetStats, str | None], tuple[str, str]] | None = None


@dataclass(frozen=True, kw_only=True)
class SelectorSpec(Spec):
    """Registers a label selection rule. The target is a `Selector` subclass."""

    NOUN = "selector"


@dataclass(frozen=True, kw_only=True)
class RegularizerSpec(Spec):
    """Registers an additional loss. The target is a `Regularizer` subclass."""

    NOUN = "regularizer"


@dataclass(frozen=True, kw_only=True)
class RecipeSpec(Spec):
    """Registers settings that all algorithms share. The target is `(stats, options) -> dict`.

    Attributes:
        extends: Another recipe, whose name in a component's `Preset` matches this recipe too.
        build_space: Maps a run's settings to the search space that all algorithms share. By
            default, `lr`, `weight_decay` and `batch_size` vary around the recipe's values.
    """

    NOUN = "recipe"

    extends: str | None = None
    build_space: Callable[[Mapping[str, Any]], Space] | None = None


@dataclass(frozen=True)
class Published:
    """Figures from a paper, in percent. Reports show them beside the measured figures.

    Attributes:
        source: The paper and table.
        accuracy: The mean test accuracy.
        deviation: The reported standard deviation or standard error.
        selection_ratio: The percentage of rows selected.
        selection_accuracy: The percentage of selected labels that are correct.
        note: A caveat on comparing with these figures.
    """

    source: str
    accuracy: float
    deviation: float | None = None
    selection_ratio: float | None = None
    selection_accuracy: float | None = None
    note: str | None = None


@dataclass(frozen=True)
class Cell:
    """One entry of a benchmark's table, which is run once for each seed.

    Attributes:
        settings: The run's settings, under the keys of `--set`.
        label: The row label, if it is not the algorithm's name.
        published: The published figures.
        published_by_criterion: The published figures for each value of `select`.
    """

    settings: Mapping[str, object]
    label: str | None = None
    published: Published | None = None
    published_by_criterion: Mapping[str, Published] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class BenchmarkSpec:
    """Registers a named grid of runs.

    Attributes:
        name: The argument of `wsl bench`.
        summary: The one-line description in `wsl list`.
        recipe: The default recipe.
        cells: The entries of the table.
        seeds: The default of `--seeds`.
        trials: The default of `--trials`.
    """

    NOUN: ClassVar[str] = "benchmark"

    name: str
    summary: str
    recipe: str
    cells: tuple[Cell, ...]
    seeds: int = 1
    trials: int | None = None
