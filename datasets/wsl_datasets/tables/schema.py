"""The type and parsing rule of each column, as stored with a model, and `table.types`."""

import shlex
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Literal

import msgspec

from wsl_core import InputError
from wsl_datasets.column_options import COLUMN_TYPES
from wsl_datasets.options import TableOptions, split_names
from wsl_datasets.tables.table import ROLES, Table

DateOrder = Literal["dmy", "mdy"]
FEATURE = "feature"


class ColumnSchema(msgspec.Struct, omit_defaults=True):
    """One entry of `Table.schema["columns"]`. The field names are keys in `config.json`."""

    name: str
    type: str
    role: str
    """`FEATURE`, a key of `ROLES`, "annotator", "unused" or "ignored"."""
    width: int = 1
    """The number of model inputs: the length of a vector."""
    offset: float = 0.0
    """Subtracted in float64, so that the values stay distinct in float32."""
    range: tuple[float, float] | None = None
    """The minimum and maximum of a number column."""
    missing_fraction: float = 0.0
    is_percent: bool = False
    unit: str | None = None
    """The suffix of every cell of a number column, or `DURATION_UNIT`."""
    missing_markers: tuple[str, ...] = ()
    """The words, such as ND, that are missing values in a column given the type "number"."""
    is_case_sensitive: bool = False
    date_order: DateOrder | None = None


def load_column_schemas(table: Table) -> list[ColumnSchema]:
    try:
        return msgspec.convert(table.schema.get("columns", []), list[ColumnSchema])
    except msgspec.ValidationError as error:
        raise InputError(f"data.schema in the run's config.json is corrupt: {error}.") from None


def store_column_schemas(table: Table, schemas: Iterable[ColumnSchema]) -> None:
    table.schema["columns"] = msgspec.json.decode(msgspec.json.encode(list(schemas)))


def is_legacy(table: Table) -> bool:
    """Return whether `defaults=0.2` applies, under which every feature is a number or category."""
    return bool(table.schema.get("defaults") == "0.2")


def parse_type_overrides(options: TableOptions) -> dict[str, str]:
    """Return the type that `table.types` gives each column name."""
    overrides = {}
    for entry in split_names(options.types):
        name, _, column_type = map(str.strip, entry.rpartition(":"))
        if not name or column_type not in COLUMN_TYPES:
            raise InputError(
                f"table.types has the entry {entry!r}; expected COLUMN:TYPE, where TYPE is one of "
                f"{', '.join(COLUMN_TYPES)}."
            )
        overrides[name] = column_type
    return overrides


def expand_type_overrides(options: TableOptions, roles: Collection[str] = ROLES) -> TableOptions:
    """Copy the entries of `table.types` to the options for `roles`, `ignore` and `text`."""
    overrides = parse_type_overrides(options)
    changes = {}
    for role in roles:
        names = [name for name in overrides if overrides[name] == role]
        if len(names) == 1 and not getattr(options, role):
            changes[role] = names[0]
    for key, types in (("ignore", ("ignore",)), ("text", ("category", "text"))):
        if names := [name for name in overrides if overrides[name] in types]:
            changes[key] = "|".join([*split_names(getattr(options, key)), *names])
    return replace(options, **changes)  # type: ignore[arg-type]


def format_type_override(name: str, column_type: str) -> str:
    return f"--set {shlex.quote(f'table.types={name}:{column_type}')}"
