"""Inference of each image's split and class from its path: [SPLIT/]CLASS/.../IMAGE."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from wsl_core import InputError, listing
from wsl_datasets.tables.table import SPLIT_ALIASES, normalize_name, normalize_whitespace

UNLABELED_NAMES = ("unlabelled", "unlabeled")

Parents = tuple[str, ...]
"""The names of the directories above an image, outermost first."""


def match_split_names(names: Iterable[str]) -> dict[str, str]:
    """Map the `names` that denote a split to it: aliases, and pairs such as x_train and x_test."""
    splits: dict[str, str] = {}
    groups: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in names:
        if split := SPLIT_ALIASES.get(normalize_name(name)):
            splits[name] = split
            continue
        words = re.findall(r"[^\W\d_]+|\d+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold())
        if len(aliases := [word for word in words if word in SPLIT_ALIASES]) == 1:
            affixes = tuple("" if word in aliases else word for word in words)
            groups[affixes][name] = SPLIT_ALIASES[aliases[0]]
    for group in groups.values():
        if {"train"} < set(group.values()):
            splits |= group
    return splits


def is_unlabeled(name: str) -> bool:
    return normalize_name(name) in UNLABELED_NAMES


def infer_splits_and_classes(
    directory: Path, images: Sequence[PurePosixPath], class_level: int | None
) -> tuple[list[str | None], list[str]]:
    """Return each image's split or None, and its class directory's name or "" if it has none."""
    image_parents = [file.parts[:-1] for file in images]
    unique_parents = set(image_parents)
    labeled = {parents for parents in unique_parents if parents and not is_unlabeled(parents[0])}
    splits = _find_split_directories(directory, labeled, class_level)
    parsed: dict[Parents, tuple[str | None, Parents]] = dict.fromkeys(unique_parents, (None, ()))
    # In CLASS/SPLIT/IMAGE, the split is the second level.
    inner_splits = match_split_names({parents[1] for parents in labeled if len(parents) > 1})
    has_inner_splits = (
        not (splits or class_level)
        and {"train"} < set(inner_splits.values())
        and all(len(parents) > 1 and parents[1] in inner_splits for parents in labeled)
    )
    for parents in labeled:
        if has_inner_splits:
            parsed[parents] = (inner_splits[parents[1]], parents[:1])
        elif splits:  # Extracting train.zip into train/ gives train/train/CLASS.
            is_repeated = all(p[1:2] == p[:1] for p in labeled if p[0] == parents[0])
            parsed[parents] = (splits[parents[0]], parents[2 if is_repeated else 1 :])
        else:
            parsed[parents] = (None, parents)
    if not class_level:
        _reject_ambiguous_levels(directory, {parents for _, parents in parsed.values()})
    index, names = (class_level or 1) - 1, {}
    for parents, (_, levels) in parsed.items():
        has_class = len(levels) > index and not any(map(is_unlabeled, levels[: index + 1]))
        names[parents] = levels[index] if has_class else ""
    if splits and not any(names.values()):
        raise InputError(
            f"In {directory}, {listing([f'{name}/' for name in sorted(splits)])} hold images but "
            "no class directories. Use SPLIT/CLASS/IMAGE, or add a table with image and "
            "candidates columns."
        )
    return [parsed[p][0] for p in image_parents], [names[p] for p in image_parents]


def resolve_held_out_classes(
    directory: Path, splits: Sequence[str | None], names: list[str]
) -> tuple[list[str], list[str]]:
    """Return (`names`, notes). A test split that shares no class with training is unlabeled."""
    classes: dict[str, set[str]] = defaultdict(set)
    for split, name in set(zip(splits, names, strict=True)):
        classes[split or "train"] |= set(map(normalize_whitespace, name.split("|"))) - {""}
    notes = []
    for split in ("val", "test"):
        if not classes["train"] or not (unseen := sorted(classes[split] - classes["train"])):
            continue
        subject = f"The {split} split has directories with no training image: {listing(unseen)}."
        if len(unseen) < len(classes[split]):
            notes.append(f"{subject} They count as classes, which the model cannot learn.")
        elif split == "test":
            names = ["" if s == split else name for s, name in zip(splits, names, strict=True)]
            notes.append(f"{subject} It shares no class with training, so it is unlabeled.")
        else:
            raise InputError(
                f"{subject} In {directory}, sort those images into the class directories "
                f"({listing(sorted(classes['train']))}), or move them to unlabeled/."
            )
    return names, notes


def _find_split_directories(
    directory: Path, labeled: set[Parents], class_level: int | None
) -> dict[str, str]:
    """Map each top directory to its split, or return {} if the top directories are not splits."""
    children = _group_children(labeled)
    splits = match_split_names(children)
    if all(normalize_name(name) in SPLIT_ALIASES for name in children):
        return splits
    # Next to bus/, train/ is a class, unless it has class directories of its own.
    is_nested = any(
        len({parents[1:] for parents in labeled if parents[0] == name}) > 1
        for name, split in splits.items()
        if split == "train"
    )
    others = sorted(children.keys() - splits.keys())
    if class_level == 1 or (others and not is_nested and len(set(splits.values())) < 2):
        return {}
    if others:
        raise InputError(
            f"{directory} has the splits {listing(sorted(splits))}, and next to them "
            f"{listing(others)}. Move those out or into unlabeled/, or pass "
            "--set table.class_level=1 if all of these are classes."
        )
    return splits


def _group_children(paths: Iterable[Parents]) -> dict[str, set[str]]:
    """Map each first-level name to the second-level names below it."""
    children: dict[str, set[str]] = defaultdict(set)
    for parents in filter(None, paths):
        children[parents[0]].update(parents[1:2])
    return children


def _reject_ambiguous_levels(directory: Path, paths: set[Parents]) -> None:
    """Raise if every first-level directory has two or more second-level names in common."""
    children = {
        name: names for name, names in _group_children(paths).items() if not is_unlabeled(name)
    }
    if len(children) > 1 and len(shared := set.intersection(*children.values())) > 1:
        raise InputError(
            f"In {directory}, the classes may be {listing(sorted(children))}, or the directories "
            f"in each of them: {listing(sorted(shared))}. Pass --set table.class_level=1 for the "
            "former, or 2 for the latter."
        )
