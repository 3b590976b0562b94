"""Content hashes. They determine run directory names, so their definition must not change."""

import hashlib

import numpy as np


class RawText(str):
    """A string that `compute_fingerprint` hashes as is, without `repr`'s quotes."""

    __repr__ = str.__str__


def compute_fingerprint(*values: object) -> str:
    """Hash arrays by shape, dtype and content, and other values by `repr`, to 16 hex digits."""
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, np.ndarray):
            digest.update(f"{value.shape}{value.dtype}".encode())
            digest.update(np.ascontiguousarray(value).data)
        else:
            digest.update(repr(value).encode())
    return digest.hexdigest()[:16]
