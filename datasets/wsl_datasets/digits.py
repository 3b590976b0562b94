"""scikit-learn's handwritten digits."""

import numpy as np
from sklearn.datasets import load_digits

from wsl_core import Dataset, Source, Split


def load_dataset(source: Source, options: object) -> Dataset:
    bunch = load_digits()
    images = np.round(bunch.images[..., None] * 255 / 16).astype(np.uint8)
    all_rows = Split(images, bunch.target.astype(np.int64), ids=np.arange(len(images)))
    # Every fifth image of each class is a test image, whatever the seed or the library versions.
    test = np.sort(np.concatenate([np.flatnonzero(bunch.target == k)[4::5] for k in range(10)]))
    train = np.setdiff1d(np.arange(len(images)), test)
    return Dataset(
        "digits",
        tuple("0123456789"),
        all_rows.take(train),
        all_rows.take(test),
        mirror=False,
        origin="scikit-learn",
    )
