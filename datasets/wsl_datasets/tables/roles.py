"""Detection of the columns that are not features: roles, identifiers, free text and true labels."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsl_core import InputError
from wsl_datasets.options import split_names
from wsl_datasets.tables.categories import BOOLEANS, is_boolean
from wsl_datasets.tables.schema import ColumnSchema, format_type_override
from wsl_datasets.tables.table import ROLES, Table, normalize_name, normalize_whitespace

ROLE_TYPES = {
    "image": "image",
    "id": "id",
    "candidates": "class set",
    "label": "class",
    "verified": "class",
}
ID_NAME_PATTERN = re.compile(r"(.* )?(id|uuid|guid|key|no|nr|number|idx)|id .*|(row )?index|row")
PERSONAL_NAME_PATTERN = re.compile(
    r"(patient|user|customer|client|subject|participant|person|member|student|employee|account)"
    r" ?(id|no|number|name)|(.* )?(ssn|mrn|iban|phone|telephone)( no| number)?"
    r"|(first|last|full|sur) ?name"
)
ORDINAL_NAME_PATTERN = re.compile(
    r"\b(time\w*|date|year|month|week|day|hour|minute|second|age|step|epoch|depth|dose|[txyz])s?\b"
)
"""The names of measurements that may increase steadily, as a serial number does."""
RECORD_NAME_PATTERN = re.compile(
    r"(.* )?(invoice|order|ticket|receipt|transaction|serial|ref|reference|record|case|sample|entry"
    r"|item|code|seq|sequence|num|pk|patient|user|customer|subject)|[a-z]+id"
)
"""The names under which increasing integers are identifiers, even with gaps."""
EMAIL_PATTERN = re.compile(r"[^@\s]+@[^@\s]+\.\w+")
IMAGE_PATH_PATTERN = re.compile(r".+\.(jpe?g|png|gif|webp|avif|tiff?|bmp|ppm|jp2)", re.IGNORECASE)
LABEL_NAME_PATTERN = re.compile(
    r"(true|gold|correct|actual|ground ?truth|gt) ?(label|class|y)s?( name| id)?|y true"
    r"|(ground ?)?truth|target|(label|target) ?(name|id|text|index|idx|str|code)"
)
POSSIBLE_LABEL_NAME_PATTERN = re.compile(r"\b(label|class|target|true|gold|gt|actual|y)s?\b")
LABEL_SUFFIX_PATTERN = re.compile(
    r"(.* )?(label|class|target|true|gold|gt|actual|y|id|code|no|number|index|idx)s?"
)
EARLIER_VALUE_NAME_PATTERN = re.compile(
    r"\b(prev|previous|prior|last|past|old|former|initial|baseline|before|lag\d*|yesterday)\b"
)
"""The names of an earlier state, which often equals the class and is a legitimate feature."""
COPY_TOLERANCE = 0.01
MIN_ID_COUNT = 20
"""A column with fewer distinct values is too small to be recognized as identifiers or free text."""
MIN_TEXT_WORDS = 4
SAMPLE_ROW_COUNT = 5000


def describe_role_columns(table: Table) -> dict[str, ColumnSchema]:
    """Return the schema of each column that has a role or is in `table.ignore`."""
    ignored = map(table.require_column, split_names(table.options.ignore))
    roles = dict.fromkeys(ignored, ("any", "ignored"))
    roles |= dict.fromkeys(table.annotator_columns, ("class set", "annotator"))
    for role in ROLES:
        if column := table.find_role_column(role):
            roles[column] = ROLE_TYPES.get(role, "category"), role
    return {name: ColumnSchema(normalize_whitespace(name), *roles[name]) for name in roles}


def infer_string_type(table: Table, name: str) -> str:
    """Return "boolean", "image", "text", "id" or "category" for a column of strings."""
    cells, codes = table.factorize_column(name)
    if len(cells) < MIN_ID_COUNT and is_boolean(cells):
        return "boolean"
    is_present = np.array([bool(cell.strip()) for cell in cells])
    counts = np.bincount(codes, minlength=len(cells))[is_present]
    sample = [cell.strip() for cell in cells[:SAMPLE_ROW_COUNT] if cell.strip()]
    if sample and all(map(IMAGE_PATH_PATTERN.fullmatch, sample)):
        return "image"
    if sum(bool(EMAIL_PATTERN.fullmatch(cell)) for cell in sample) > len(sample) / 2:
        return "id"
    if len(counts) < MIN_ID_COUNT:
        return "category"
    is_diverse = len(counts) > counts.sum() / 5
    repeated_fraction = counts[counts > 2].sum() / counts.sum()
    if (
        repeated_fraction < 0.5
        and np.mean([len(cell.split()) for cell in sample]) >= MIN_TEXT_WORDS
    ):
        return "text"
    words = _split_words(name)
    has_id_name = PERSONAL_NAME_PATTERN.fullmatch(words) or (
        is_diverse and ID_NAME_PATTERN.fullmatch(words)
    )
    return "id" if has_id_name or repeated_fraction < 0.1 else "category"


def has_personal_name(name: str) -> bool:
    """Return whether the column `name`, like patient_id, identifies a person."""
    return bool(PERSONAL_NAME_PATTERN.fullmatch(_split_words(name)))


def is_numeric_id(name: str, values: NDArray[Any]) -> bool:
    """Return whether the (N,) `values` are integers that are named or ordered like identifiers."""
    values = values[:SAMPLE_ROW_COUNT]
    values, words = values[np.isfinite(values)], _split_words(name)
    if len(values) < MIN_ID_COUNT or (values % 1).any():
        return False
    unique_count = len(np.unique(values))
    if PERSONAL_NAME_PATTERN.fullmatch(words):
        return unique_count >= MIN_ID_COUNT
    if ID_NAME_PATTERN.fullmatch(words):  # A "number" may also be a count.
        return unique_count > len(values) * (0.2 if "id" in words.split() else 0.95)
    # Under any other name, only nearly consecutive integers differ from a sorted measurement.
    is_consecutive = np.diff(values).mean() < 2
    return is_serial(name, values) and bool(is_consecutive or RECORD_NAME_PATTERN.fullmatch(words))


def is_serial(name: str, values: NDArray[Any]) -> bool:
    """Return whether the (N,) `values` are dense, strictly increasing integers, and not a time."""
    values = values[:SAMPLE_ROW_COUNT]
    values = values[np.isfinite(values)]
    if len(values) < 50 or (gaps := np.diff(values)).min() <= 0 or (values % 1).any():
        return False
    is_time = 10**9 <= values[0] < 2 * 10**9 or ORDINAL_NAME_PATTERN.search(_split_words(name))
    return bool(gaps.mean() <= len(values) / 10 and not is_time)


class LabelDetector:
    """Recognizes a copy of the true label. With candidate sets, it never reads the true labels."""

    def __init__(
        self,
        class_names: Sequence[str],
        candidate_mask: NDArray[Any] | None,
        labels: NDArray[Any] | None,
    ) -> None:
        self.class_indices = {normalize_name(name): i for i, name in enumerate(class_names)}
        supervision: Any = labels if candidate_mask is None else candidate_mask
        rows = np.random.default_rng(0).permutation(len(supervision))[:SAMPLE_ROW_COUNT]
        mask = supervision[rows]
        if candidate_mask is None:
            mask = mask[:, None] == np.arange(len(class_names))
        is_informative = mask.any(1) & ~mask.all(1)
        self.rows, self.mask = rows[is_informative], mask[is_informative]

    def is_label(self, name: str, values: NDArray[Any], categories: Sequence[str] | None) -> bool:
        """Test a column of (N,) numbers, or of indices into `categories`.

        A column that merely determines the class is a feature, unless its name suggests a label.
        Raise `InputError` if the column could be either a feature or the true label of noisy sets.
        """
        words, class_count = _split_words(name), len(self.class_indices)
        unique_values, codes, mask = self._factorize_sample(values)
        if LABEL_NAME_PATTERN.fullmatch(words):  # A "target" may also be a measurement.
            return words != "target" or len(unique_values) <= 2 * class_count + 1
        if not 2 <= len(unique_values) <= class_count + 1:
            return False
        is_earlier_value = bool(EARLIER_VALUE_NAME_PATTERN.search(words))
        # A target_speed of 30, 50 and 80 is a measurement, and a target_breed of 1, 2 and 3 is not.
        is_index = np.ptp(unique_values) <= class_count and not (unique_values % 1).any()
        if POSSIBLE_LABEL_NAME_PATTERN.search(words) and (
            categories or is_index or LABEL_SUFFIX_PATTERN.fullmatch(words)
        ):
            tolerance = COPY_TOLERANCE if is_earlier_value else 0.1
            return _is_within_sets(_find_modal_classes(codes, mask)[codes], mask, tolerance)
        names = [categories[int(v)].casefold() if categories else f"{v:g}" for v in unique_values]
        classes = np.array([self.class_indices.get(each, -1) for each in names])[codes]
        if (is_class := classes >= 0).mean() <= 0.5:
            return False
        if _is_within_sets(classes[is_class], mask[is_class], COPY_TOLERANCE):
            return True
        # Numbers and booleans match by coincidence, and a rule that abstains can be precise.
        is_feature = is_earlier_value or not categories or set(names) <= BOOLEANS.keys()
        is_feature |= bool(is_class.sum() < 0.9 * len(self.rows))
        if not is_feature and _is_within_sets(classes[is_class], mask[is_class], 0.2):
            raise InputError(
                f"Column {name} holds class names that match most rows' labels, but not all. Pass "
                f"{format_type_override(name, 'category')} if it is a feature, or "
                f"{format_type_override(name, 'ignore')} if it is the true label."
            )
        return False

    def determines_class(self, values: NDArray[Any]) -> bool:
        """Return whether the (N,) `values` map one-to-one to classes that are always candidates."""
        unique_values, codes, mask = self._factorize_sample(values)
        if len(unique_values) != len(self.class_indices):
            return False
        classes = _find_modal_classes(codes, mask)
        return len(set(classes)) == len(classes) and _is_within_sets(classes[codes], mask, 0)

    def _factorize_sample(self, values: NDArray[Any]) -> tuple[NDArray[Any], ...]:
        """Return the unique sampled `values`, and each non-empty row's code and candidate mask."""
        is_present = np.isfinite(sample := values[self.rows])
        mask = self.mask if is_present.all() else self.mask[is_present]
        return *np.unique(sample[is_present], return_inverse=True), mask


def _find_modal_classes(codes: NDArray[Any], mask: NDArray[Any]) -> NDArray[Any]:
    """Return, for each code, the most frequent candidate of its rows."""
    return np.array([mask[codes == code].sum(0).argmax() for code in range(codes.max() + 1)])


def _is_within_sets(classes: NDArray[Any], mask: NDArray[Any], tolerance: float) -> bool:
    """Return whether `classes` miss their sets at most `tolerance` times as often as chance."""
    miss_count = (~mask[np.arange(len(mask)), classes]).sum()
    chance_miss_count = (1 - mask.mean(0))[classes].sum()
    return bool(chance_miss_count >= 10 and miss_count <= tolerance * chance_miss_count)


def _split_words(name: str) -> str:
    """Convert orderID, order_id and Order-Id to "order id"."""
    return re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).strip().casefold()
