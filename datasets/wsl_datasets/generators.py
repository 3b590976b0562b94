"""Candidate generators that need no model. Each returns an (N, K) mask over the training split.

All but the noisy and annotators generators include the true label in every set.
"""

import math

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from wsl_core import Dataset, Division, Generated, InputError, count, listing
from wsl_datasets.options import (
    CoarseOptions,
    ComplementaryOptions,
    LongTailOptions,
    NoisyOptions,
    SemiOptions,
    split_names,
)

Mask = NDArray[np.bool_]
Indices = NDArray[np.int64]

CHUNK_ELEMENTS = 2**22


def generate_singleton_sets(dataset: Dataset, q: None, rng: Generator, options: object) -> Mask:
    """Generate sets that contain only the true label."""
    return make_true_label_mask(dataset)


def generate_flip_sets(dataset: Dataset, q: float, rng: Generator, options: object) -> Mask:
    """Generate sets that contain each wrong label independently with probability `q`."""
    true_mask = make_true_label_mask(dataset)
    return true_mask | (rng.random(true_mask.shape, np.float32) < q)


def generate_uniform_sets(dataset: Dataset, q: None, rng: Generator, options: object) -> Mask:
    """Sample uniformly from the sets that contain the true label, except the full set."""
    # At q = 0.5 all sets are equally likely. Full sets are rejected and resampled.
    true_mask, candidate_mask = (
        make_true_label_mask(dataset),
        generate_flip_sets(dataset, 0.5, rng, options),
    )
    while len(full_indices := np.flatnonzero(candidate_mask.all(1))):
        resampled = rng.random(true_mask[full_indices].shape) < 0.5
        candidate_mask[full_indices] = true_mask[full_indices] | resampled
    return candidate_mask


def generate_complementary_sets(
    dataset: Dataset, q: None, rng: Generator, options: ComplementaryOptions
) -> Mask:
    """Generate sets that contain every class except `options.count` random wrong labels."""
    if options.count >= (class_count := len(dataset.classes)):
        raise InputError(
            f"complementary.count must be at most {class_count - 1:,}, not {options.count:,}: "
            f"{dataset.name} has {class_count:,} classes, and the true label is never excluded."
        )
    return ~_sample_wrong_labels(make_true_label_mask(dataset), options.count, rng)


def generate_noisy_sets(
    dataset: Dataset, q: float, rng: Generator, options: NoisyOptions
) -> Generated:
    """Generate `flip` sets, then remove the true label with probability `options.rate`."""
    true_mask, candidate_mask = (
        make_true_label_mask(dataset),
        generate_flip_sets(dataset, q, rng, options),
    )
    is_noisy = rng.random(len(candidate_mask)) < options.rate
    candidate_mask[is_noisy] &= ~true_mask[is_noisy]
    is_empty = ~candidate_mask.any(1)
    candidate_mask[is_empty] = _sample_wrong_labels(true_mask[is_empty], 1, rng)
    note = f"The true label is not a candidate in {is_noisy.mean():.1%} of the rows."
    return Generated(candidate_mask, notes=(note,))


def generate_hierarchical_sets(dataset: Dataset, q: float, rng: Generator, options: object) -> Mask:
    """Generate `flip` sets that are restricted to the superclass of the true label."""
    if dataset.groups is None:
        raise InputError(
            f"candidates=hierarchical needs superclasses, and {dataset.name} has none. "
            "Use cifar100, or data with a coarse_label column."
        )
    return generate_flip_sets(dataset, q, rng, options) & _make_superclass_mask(
        dataset, dataset.groups
    )


def generate_coarse_sets(
    dataset: Dataset, q: None, rng: Generator, options: CoarseOptions
) -> Generated:
    """Generate sets that contain every class in the superclass of the true label."""
    groups = _parse_superclasses(dataset, options.groups) if options.groups else dataset.groups
    if groups is None:
        raise InputError(
            f"candidates=coarse needs superclasses, and {dataset.name} has none. Group its "
            f"classes ({listing(dataset.classes, 10)}) as in --set 'coarse.groups=a|b;c|d|e', "
            "or add a coarse_label column to the table."
        )
    note = (
        f"The candidate sets distinguish {len(set(groups)):,} superclasses, but not the classes "
        "within one. Accuracy is measured on classes."
    )
    return Generated(_make_superclass_mask(dataset, groups), notes=(note,))


def generate_semi_sets(
    dataset: Dataset, q: None, rng: Generator, options: SemiOptions, division: Division
) -> Generated:
    """Label `options.per_class` training rows of each class, and give other rows the full set.

    The same fraction of validation rows is labeled, so that tuning gets no extra supervision.
    """
    is_labeled = np.zeros(len(dataset.train), bool)
    train_by_class = _group_by_class(dataset, division.train, rng)
    validation_by_class = _group_by_class(dataset, division.validation, rng)
    for train_indices, validation_indices in zip(train_by_class, validation_by_class, strict=True):
        is_labeled[train_indices[: options.per_class]] = True
        labeled_count = len(validation_indices) * options.per_class / max(len(train_indices), 1)
        is_labeled[validation_indices[: math.ceil(labeled_count)]] = True
    summary = count(int(is_labeled[division.train].sum()), "training row")
    if len(division.validation):
        summary += f" and {count(int(is_labeled[division.validation].sum()), 'validation row')}"
    notes = [f"Labeled: {summary}."]
    class_sizes = zip(dataset.classes, map(len, train_by_class), strict=True)
    if small_classes := [name for name, size in class_sizes if size < options.per_class]:
        notes.append(
            f"Classes with fewer than {options.per_class:,} rows to label: "
            f"{listing(small_classes)}."
        )
    return Generated(make_true_label_mask(dataset) | ~is_labeled[:, None], notes=tuple(notes))


def generate_longtail_sets(
    dataset: Dataset, q: float, rng: Generator, options: LongTailOptions, division: Division
) -> Generated:
    """Generate `flip` sets, and drop training rows so that class sizes decay exponentially."""
    candidate_mask = generate_flip_sets(dataset, q, rng, options)
    train_by_class = _group_by_class(dataset, division.train, rng)
    # Rank by size over all rows, so that the tail classes do not depend on the seed.
    total_sizes = np.bincount(np.asarray(dataset.train.labels), minlength=len(dataset.classes))
    by_size = np.argsort(-total_sizes, kind="stable").tolist()
    ranked_classes = [label for label in by_size if len(train_by_class[label])]
    fractions = options.ratio ** -np.linspace(0, 1, len(ranked_classes))
    head_size = (np.array([len(train_by_class[k]) for k in ranked_classes]) / fractions).min()
    sizes = np.maximum(np.floor(head_size * fractions + 1e-6), 1).astype(int).tolist()
    is_dropped = np.zeros(len(candidate_mask), bool)
    for label, size in zip(ranked_classes, sizes, strict=True):
        is_dropped[train_by_class[label][size:]] = True
    head, tail = (f"{sizes[rank]:,} ({dataset.classes[ranked_classes[rank]]})" for rank in (0, -1))
    note = f"Training rows per class range from {head} to {tail}."
    return Generated(candidate_mask, is_dropped, (note,))


def generate_annotators_sets(dataset: Dataset, q: None, rng: Generator, options: object) -> Mask:
    """Return the union of the annotators' labels.

    The table reader computes the union, because it must also exclude those columns from the inputs.
    """
    if not dataset.annotators:
        raise InputError(
            f"No annotators' columns are specified for {dataset.name}, and candidates=annotators "
            "requires them. For a table, use --set 'table.annotators=ann|bob|cy'."
        )
    return np.asarray(dataset.train.candidates)


def make_true_label_mask(dataset: Dataset) -> Mask:
    """Return the true labels of the training split as a one-hot (N, K) mask."""
    true_mask: Mask = np.asarray(dataset.train.labels)[:, None] == np.arange(len(dataset.classes))
    return true_mask


def make_row_chunks(row_count: int, column_count: int) -> list[slice]:
    """Split the rows into slices of about `CHUNK_ELEMENTS`, to bound float64 temporaries."""
    chunk_size = max(1, CHUNK_ELEMENTS // column_count)
    return [slice(start, start + chunk_size) for start in range(0, row_count, chunk_size)]


def _sample_wrong_labels(true_mask: Mask, label_count: int, rng: Generator) -> Mask:
    """Sample `label_count` wrong labels for each row, uniformly and without replacement."""
    sampled_mask = np.zeros_like(true_mask)
    for chunk in make_row_chunks(*true_mask.shape):
        sort_keys = rng.random(true_mask[chunk].shape) + true_mask[chunk]  # True labels sort last.
        np.put_along_axis(sampled_mask[chunk], sort_keys.argsort(1)[:, :label_count], True, 1)
    return sampled_mask


def _group_by_class(dataset: Dataset, row_indices: Indices, rng: Generator) -> list[Indices]:
    """Split `row_indices` into one shuffled array for each class."""
    shuffled = rng.permutation(row_indices)
    labels = np.asarray(dataset.train.labels)[shuffled]
    end_offsets = np.bincount(labels, minlength=len(dataset.classes)).cumsum()
    return np.split(shuffled[labels.argsort(kind="stable")], end_offsets[:-1])


def _make_superclass_mask(dataset: Dataset, superclasses: tuple[int, ...]) -> Mask:
    """Return the (N, K) mask of the classes in the superclass of each row's true label."""
    groups = np.array(superclasses)
    mask: Mask = groups[dataset.train.labels, None] == groups
    return mask


def _parse_superclasses(dataset: Dataset, text: str) -> tuple[int, ...]:
    """Parse `a|b;c|d` into a superclass id for each class. An unlisted class gets a unique id."""
    class_indices = {name.casefold(): index for index, name in enumerate(dataset.classes)}
    class_indices |= {name: index for index, name in enumerate(dataset.classes)}
    groups: dict[int, int] = {}
    for group, members in enumerate(text.split(";")):
        for name in split_names(members):
            if (index := class_indices.get(name, class_indices.get(name.casefold()))) is None:
                raise InputError(
                    f"coarse.groups contains {name!r}, which is not among the classes "
                    f"({listing(dataset.classes, 20)}). The format is a|b;c|d|e."
                )
            if groups.setdefault(index, group) != group:
                raise InputError(f"coarse.groups has {name!r} in two groups. List it only once.")
    if len(groups) == len(dataset.classes) and len(set(groups.values())) == 1:
        raise InputError(
            "coarse.groups has every class in one group; at least 2 groups are required. "
            "Separate groups with ';'."
        )
    return tuple(groups.get(index, -1 - index) for index in range(len(dataset.classes)))
