"""Reader of pandas and Polars data frames, and of Arrow tables."""

from typing import Any

import pyarrow as pa

from wsl_core import InputError
from wsl_datasets.options import TableOptions
from wsl_datasets.tables.indicators import merge_indicator_columns
from wsl_datasets.tables.table import Table, validate_table_size

SOURCE = "The data frame"


def read_table(frame: Any, options: TableOptions) -> Table:
    """Convert `frame` to a table whose image paths are relative to the working directory."""
    from narwhals.dependencies import is_pandas_like_dataframe

    try:
        data = _convert_pandas_frame(frame) if is_pandas_like_dataframe(frame) else pa.table(frame)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InputError(f"Cannot read a {type(frame).__name__} as a table: {error}.") from error
    validate_table_size(SOURCE, data.num_rows, data.num_columns)
    columns = [column.cast(_remove_string_views(column.type)) for column in data.columns]
    table = Table(SOURCE, pa.table(columns, data.column_names), options, ".", is_typed=True)
    return merge_indicator_columns(table)


def _convert_pandas_frame(frame: Any) -> pa.Table:
    """Convert each column and named index level. A column of mixed types becomes text."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame, columns = frame.reset_index(levels) if levels else frame, []
    for _, series in frame.items():
        try:
            columns.append(pa.array(series, from_pandas=True))
        except (pa.ArrowException, OverflowError):
            columns.append(pa.array(series.map(str, na_action="ignore"), from_pandas=True))
    return pa.table(columns, list(map(str, frame.columns)))


def _remove_string_views(data_type: pa.DataType) -> pa.DataType:
    """Replace the string type of Polars, for which Arrow lacks most compute functions."""
    if pa.types.is_dictionary(data_type):
        return pa.dictionary(data_type.index_type, _remove_string_views(data_type.value_type))
    if pa.types.is_large_list(data_type):
        return pa.large_list(_remove_string_views(data_type.value_type))
    return pa.large_string() if data_type == pa.string_view() else data_type
