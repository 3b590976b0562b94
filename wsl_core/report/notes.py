"""The footnotes of a table that say how its results were obtained."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

from wsl_core.config.schema import OPTIMISTIC_SCORES_NOTE, ComponentConfig
from wsl_core.formatting import count, format_assignment, listing
from wsl_core.plugins.options import list_option_keys
from wsl_core.report.tables import PROTOCOL_KEYS, TIEBREAK_KEYS, Table, is_applicable
from wsl_core.results.cells import CellResult, group_by, group_by_code

CRITERION_TITLES = {
    "covering-rate": "validation covering rate",
    "approximated-accuracy": "validation approximated accuracy",
    "oracle": "validation accuracy (oracle)",
}


def describe_model_selection(cells: Sequence[CellResult], metric: str) -> Iterator[str]:
    """Yield notes on how the reported epoch and trial of each cell were selected."""
    for group in group_by(cells, lambda cell: (cell.criterion, cell.trial_count)):
        if group[0].criterion == "last":
            yield "Rows that name no criterion keep the last epoch."
        elif trial_count := group[0].trial_count:
            yield (
                f"For each seed, the configuration (of {count(trial_count, 'trial')}) and the "
                f"epoch are those with the best {_describe_criterion(group)}."
            )
        else:
            yield f"The epoch is that with the best {_describe_criterion(group)}."
    if searched_keys := list(dict.fromkeys(key for c in cells for key in _get_search_space(c))):
        searched = [key for key in searched_keys if "." not in key]
        if components := [key.partition(".")[0] for key in searched_keys if "." in key]:
            searched.append(f"options of {_format_names(components)}")
        yield f"Searched: {', '.join(searched)}."
    diverged: Counter[str] = Counter()
    for cell in cells:
        diverged[cell.label] += sum(seed.diverged_trial_count for seed in cell.seed_results)
    if counts := [f"{number} of {label}" for label, number in diverged.items() if number]:
        yield f"Trials that diverged: {', '.join(counts)}."
    selected = (c.finished_seeds[0] for c in cells if c.finished_seeds and c.criterion != "last")
    if metric != "test_accuracy" or not all(seed.best_run.has_test_rows for seed in selected):
        yield OPTIMISTIC_SCORES_NOTE


def describe_conditions(table: Table) -> Iterator[str]:
    """Yield notes on the code, recipe, settings, hardware, run warnings and published results."""
    cells = table.cells
    current_cells = [cell for cell in cells if cell not in table.superseded_cells]
    if table.superseded_cells:
        yield "Superseded: not ranked, because the algorithm was later run with different code."
    pairs = combinations((group[0] for group in group_by_code(current_cells)), 2)
    if changed := [key for first, second in pairs for key in first.find_changed_hashes(second)]:
        yield f"The methods ran with different versions of the code of {_format_names(changed)}."
    finished_cells = [cell for cell in cells if cell.finished_seeds]
    if recipes := dict.fromkeys(
        _describe_recipe(c) for c in finished_cells or cells if c.is_neural
    ):
        yield f"Recipe: {'; '.join(recipes)}."
    yield from _describe_differing_settings(current_cells)
    runs = [(cell.label, seed.best_run) for cell in cells for seed in cell.finished_seeds]
    if hardware := "; ".join(dict.fromkeys(run.hardware for _, run in runs)):
        if any(cell.search for cell in cells):
            yield f"Time: a seed's mean training time, all its trials together ({hardware})."
        else:
            yield f"Time: a run's mean training time ({hardware})."
    # A learner's notes describe one fit, so only those of its first run are shown.
    learner_runs = {
        c.label: c.finished_seeds[0].best_run for c in finished_cells if not c.is_neural
    }
    yield from {  # Notes that differ only in their numbers are shown once.
        (label, re.sub(r"\d+", "", note)): f"{label}: {note}"
        for label, run in runs
        if run.result and learner_runs.get(label, run) is run
        for note in run.result.notes
        if note != OPTIMISTIC_SCORES_NOTE  # `describe_model_selection` yields it once per table.
    }.values()
    yield from _describe_published_results(cells)


def _describe_differing_settings(cells: Sequence[CellResult]) -> Iterator[str]:
    """Yield one note with each method's values of the training settings that differ by method.

    Protocol settings are omitted, because the row names already show them.
    """
    omitted_keys = {*list_option_keys(ComponentConfig), *PROTOCOL_KEYS, *TIEBREAK_KEYS, "code"}
    keys = dict.fromkeys(key for cell in cells for key in cell.settings if "." not in key)
    methods = group_by(cells, lambda cell: cell.label)
    assignments: dict[str, list[str]] = defaultdict(list)
    for key in (key for key in keys if key not in omitted_keys):
        values_by_label = {
            method[0].label: sorted({_format_setting(key, cell) for cell in method})
            for method in methods
            if is_applicable(key, method[0])
        }
        if len({tuple(values) for values in values_by_label.values()}) > 1:
            for label, values in values_by_label.items():
                assignments[label].append(f"{key}={' or '.join(values)}")
    if assignments:
        groups = group_by(assignments, lambda label: tuple(assignments[label]))
        parts = (f"{', '.join(labels)}: {', '.join(assignments[labels[0]])}" for labels in groups)
        yield f"Training settings differ. {'; '.join(parts)}."


def _format_setting(key: str, cell: CellResult) -> str:
    """Format the value of setting `key` in `cell`, or its range if it was searched."""
    if searched_range := _get_search_space(cell).get(key):
        return f"[{searched_range}]"
    return format_assignment(key, cell.settings.get(key, "default")).removeprefix(f"{key}=")


def _get_search_space(cell: CellResult) -> dict[str, str]:
    """Return the ranges that `cell` searched. A search of one trial samples nothing."""
    return cell.search.space if cell.search and len(cell.search.trials) > 1 else {}


def _describe_criterion(cells: Sequence[CellResult]) -> str:
    """Name the criterion that `cells` share, and say for which of them it uses true labels."""
    criterion = cells[0].criterion
    title = CRITERION_TITLES.get(criterion, criterion)  # A later release may add criteria.
    supervised = [cell.label for cell in cells if _has_labeled_validation(cell)]
    if criterion == "oracle" or len(supervised) == len(cells):
        return f"{title}, which uses true labels"
    if not supervised:
        return f"{title}, which uses no true label"
    return (
        f"{title}, which uses no true label, except for {_format_names(supervised)}, whose "
        "validation sets are single labels"
    )


def _has_labeled_validation(cell: CellResult) -> bool:
    """Return whether the cell's validation candidate sets are the true labels."""
    if cell.finished_seeds:
        return cell.finished_seeds[0].best_run.validates_on_labels
    return cell.is_reference


def _describe_recipe(cell: CellResult) -> str:
    """Name a neural cell's recipe, backbone and training length."""
    steps = cell.search and cell.search.steps  # The epochs then depend on each trial's batch size.
    length = count(steps, "step") if steps else count(cell.settings["epochs"], "epoch")
    return f"{cell.settings['recipe']} ({cell.settings['backbone']}, {length})"


def _describe_published_results(cells: Sequence[CellResult]) -> Iterator[str]:
    """Yield the source of each published result, and its caveats."""
    results = [(cell.label, cell.published) for cell in cells if cell.published]
    for source in dict.fromkeys(published.source for _, published in results):
        yield f"Published: by {source}; not measured here."
    for group in group_by(results, lambda result: result[1].note):
        if note := group[0][1].note:
            yield f"Published {', '.join(dict.fromkeys(label for label, _ in group))}: {note}"


def _format_names(names: Iterable[str]) -> str:
    """Join the distinct `names` with commas, abbreviating a long list."""
    return listing(list(dict.fromkeys(names)))
