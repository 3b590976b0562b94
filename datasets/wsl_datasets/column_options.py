"""The table options that control feature columns."""

from dataclasses import dataclass
from typing import Literal

from wsl_core import option

FEATURE_TYPES = ("number", "date", "date-dmy", "date-mdy", "boolean", "category", "vector")
ROLE_TYPES = ("image", "id", "label", "verified", "candidates", "split")
COLUMN_TYPES = (*FEATURE_TYPES, "text", *ROLE_TYPES, "ignore")
"""The values of `table.types`."""


@dataclass(frozen=True)
class ColumnOptions:
    types: str | None = option(
        None,
        f"Column types or roles, as zip:category|ref:id. One of {', '.join(COLUMN_TYPES)}.",
        identifies="if changed",
    )
    ignore: str | None = option(None, "Columns that are not features, as a|b.")
    text: str | None = option(None, "Columns to read as categories, even if numeric, as a|b.")
    decimal: Literal["point", "comma"] | None = option(None, "The decimal separator.")
