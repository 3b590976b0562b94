"""Derives every RNG from the run's seed and a stream name, so no RNG state is ever saved.

Stream names are hashed into the seeds: renaming one changes results.
"""

import hashlib

import numpy as np


def derive_seed(seed: int, *stream: object) -> int:
    """Hash `seed` and a stream name into a 63-bit seed that does not reveal `seed`."""
    digest = hashlib.sha256(repr((seed, *stream)).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1


def make_rng(seed: int, *stream: object) -> np.random.Generator:
    """Create the NumPy generator of the named RNG stream."""
    return np.random.default_rng(derive_seed(seed, *stream))
