"""Options of the file readers and of the candidate generators."""

from dataclasses import dataclass
from typing import Literal

from wsl_core import option
from wsl_datasets.column_options import ColumnOptions
from wsl_datasets.image_options import ImageOptions


@dataclass(frozen=True)
class TableOptions(ImageOptions, ColumnOptions):
    candidates: str | None = option(None, "The column or key of sets, or 0/1 columns as a|b|c.")
    annotators: str | None = option(
        None, "Columns whose union is the candidate set, as a|b or rater*.", identifies="if changed"
    )
    label: str | None = option(None, "The column or key of true labels.")
    verified: str | None = option(
        None, "The column of verified labels, which are trained on.", identifies="if changed"
    )
    image: str | None = option(None, "The column of images.")
    id: str | None = option(None, "The column or key of row ids.")
    split: str | None = option(None, "The column that holds train, val or test.")
    features: str | None = option(None, "The key of the features, in a .mat or .npz file.")
    classes: str | None = option(None, "Every class, in order, as a|b|c.")
    separator: str | None = option(None, "The separator of names in a candidates cell.")
    case: Literal["merge", "keep"] | None = option(None, "Whether a and A are one class.")
    encoding: str | None = option(None, "A text file's encoding. By default it is detected.")
    quoting: Literal["standard", "none"] | None = option(
        None, "Whether double quotes enclose cells in a CSV or TSV file.", identifies="if changed"
    )
    sheet: str | None = option(None, "A workbook's sheet, or a Hugging Face configuration.")
    fold: int = option(1, "Which of a .mat file's stored splits to use.", low=1)


@dataclass(frozen=True)
class ComplementaryOptions:
    count: int = option(1, "Wrong labels that each row rules out.", low=1)


@dataclass(frozen=True)
class SemiOptions:
    per_class: int = option(10, "Labeled training rows in each class.", low=1, high=10**9)


@dataclass(frozen=True)
class CoarseOptions:
    groups: str | None = option(None, "Superclasses, as a|b;c|d|e, overriding the dataset's.")


@dataclass(frozen=True)
class NoisyOptions:
    rate: float = option(0.1, "Probability that a set lacks the true label.", low=0, high=1)


@dataclass(frozen=True)
class LongTailOptions:
    ratio: float = option(100.0, "Largest class size divided by the smallest.", low=1, high=10**9)


def split_names(text: str | None) -> list[str]:
    """Split an option value of the form a|b into its non-empty, stripped names."""
    return [name.strip() for name in (text or "").split("|") if name.strip()]
