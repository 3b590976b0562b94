"""Parser of `.mat` files. Run it only through `isolation.parse_in_subprocess`."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
from scipy import sparse


def parse_file(path: Path) -> dict[str, tuple[tuple[int, ...], Any]]:
    """Return each variable's shape and value. A sparse value is ((rows, columns), nonzeros)."""
    if scipy.io.matlab.matfile_version(path)[0] == 2:
        raise ValueError("MATLAB 7.3 files are not supported. Save it again with -v7")
    warnings.simplefilter("error", scipy.io.matlab.MatReadWarning)  # A duplicate variable name.
    with np.errstate(invalid="raise"):  # Version 4 stores sparse indices as floats.
        variables = scipy.io.loadmat(path, spmatrix=False)
    return {
        name: (value.shape, _convert_variable(value))
        for name, value in variables.items()
        if not name.startswith("__")
    }


def _convert_variable(value: Any) -> Any:
    """Convert to NumPy types only. A struct or another unsupported type becomes an empty array."""
    if sparse.issparse(value):
        if value.format == "csc":
            value.check_format(full_check=True)
            if (np.diff(value.indptr) < 0).any():  # SciPy skips this check if there are no entries.
                raise ValueError("a sparse matrix is corrupt")
        value = value.tocoo()
        value.sum_duplicates()
        return value.coords, value.data
    cells = value.flat if value.dtype == object else [value]
    if all(isinstance(cell, np.ndarray) and cell.dtype.kind in "biufU" for cell in cells):
        return np.asarray(value)
    return np.empty(0, object)
