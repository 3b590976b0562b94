"""Summaries of a run: its data and settings before training, and its result afterwards."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from wsl_core.config.metrics import METRICS
from wsl_core.formatting import (
    count,
    escape_control_characters,
    format_component_options,
    format_duration,
    format_percent,
    listing,
)
from wsl_core.storage.run_directory import RunDirectory, has_test_rows
from wsl_core.storage.schemas import Result

LabeledLines = Iterator[tuple[str, str]]


def describe_run(metadata: Mapping[str, Any], run_directory: Path) -> LabeledLines:
    """Yield the label and text of each line that summarizes `metadata`, a run's config.json."""
    settings, hardware = metadata["settings"], metadata["hardware"]
    has_images = len(metadata["data"]["shape"]) > 1
    yield from _describe_data(settings, metadata["data"], has_images)
    if "learner" in metadata:
        options = format_component_options(metadata["learner"], settings)
        yield "Method", f"{settings['algo']}{options}, seed {settings['seed']}"
    else:
        yield from _describe_neural_training(settings, has_images)
    yield "Device", f"{hardware['device']} ({hardware['name']}), {hardware['precision']}"
    if has_images and hardware["device"] == "cpu" and settings.get("recipe") in ("paper", "fast"):
        yield "Note", "This recipe is intended for a GPU. On a CPU, --recipe quick takes minutes."
    yield "Directory", str(run_directory)


def _describe_data(
    settings: Mapping[str, Any], data: Mapping[str, Any], has_images: bool
) -> LabeledLines:
    yield "Data", ", from ".join(dict.fromkeys((settings["data"], data["origin"])))
    row_counts = {split: data[f"{split}_rows"] for split in ("train", "validation", "test")}
    yield "Rows", ", ".join(f"{size:,} {split}" for split, size in row_counts.items() if size)
    if has_images:
        height, width, channel_count = data["shape"]
        yield "Images", f"{width}×{height}, {'grayscale' if channel_count == 1 else 'color'}"
    column_schemas = data.get("schema", {}).get("columns", ())
    if any(column["role"] in ("feature", "unused") for column in column_schemas):
        yield from _describe_columns(column_schemas)
    elif not has_images:
        column_names = [column["name"] for column in data["columns"]]
        yield "Columns", f"{len(column_names):,}: {listing(column_names)}"
    yield "Classes", f"{len(data['classes']):,}: {listing(data['classes'], 10)}"
    source = settings["candidates"] or "from the data"
    if settings["q"] is not None:
        source += f" at q = {settings['q']:g}"
    source += format_component_options(settings["candidates"], settings)
    sizes = "{mean:.2f} per row; rows with one: {single:,}, with every class: {full:,}"
    yield "Candidates", f"{source}: {sizes.format_map(data['set_sizes'])}"
    yield from (("Note", note) for note in data["notes"])


def _describe_columns(column_schemas: Sequence[Mapping[str, Any]]) -> LabeledLines:
    """Yield a table with one line for each pair of role and type, features first."""
    groups = defaultdict(list)
    for column in sorted(column_schemas, key=lambda column: column["role"] != "feature"):
        width = f" ({column['width']:,})" if "width" in column else ""
        groups[column["role"], column["type"]].append(column["name"] + width)
    role_width, type_width = (max(map(len, texts)) for texts in zip(*groups, strict=True))
    for index, ((role, column_type), names) in enumerate(groups.items()):
        line = f"{role:<{role_width}}  {column_type:<{type_width}}  {listing(names)}"
        yield "" if index else "Columns", line


def _describe_neural_training(settings: Mapping[str, Any], has_images: bool) -> LabeledLines:
    method, backbone = settings["algo"], settings["backbone"]
    if components := " and ".join(filter(None, (settings["selector"], settings["regularizer"]))):
        method += f" ({components})"
    yield "Method", f"{method}, seed {settings['seed']}"
    if settings["pretrained"]:
        backbone += " (frozen)" if settings["freeze"] else " (pretrained)"
    details = [backbone, count(settings["epochs"], "epoch"), f"batch {settings['batch_size']}"]
    details.append(f"{settings['optimizer']} at lr {settings['lr']:g}")
    if has_images and not settings["freeze"]:
        details.append("flips" if settings["mirror"] else "no flips")
    yield "Recipe", f"{settings['recipe']}: {', '.join(details)}"


def get_metric_titles(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Return the title of each built-in metric, for the run that `metadata` describes."""
    titles = {key: metric.title for key, metric in METRICS.items()}
    if metadata.get("plain_labels"):
        split = "test" if has_test_rows(metadata) else "validation"
        titles["test_accuracy"] = f"Agreement with {split} labels"
    elif not has_test_rows(metadata):
        titles["test_accuracy"] = "Accuracy on validation rows"
    return titles


def format_result(result: Result) -> str:
    """Format a finished run's metrics, training time and directory as two aligned columns."""
    metadata = RunDirectory.open_finished(result).read_metadata()
    titles = get_metric_titles(metadata)
    if metadata.get("plain_labels") and not has_test_rows(metadata):
        del titles["covering_rate"], titles["approximated_accuracy"]  # Both equal the agreement.
    lines = {
        title: format_percent(value, 2)
        for key, title in titles.items()
        if (value := getattr(result, key)) is not None
    }
    if result.chosen_epoch:
        lines["Best epoch"] = f"{result.chosen_epoch} of {result.epochs}"
    lines["Training time"] = format_duration(result.train_seconds)
    lines["Directory"] = escape_control_characters(result.folder)
    width = max(map(len, lines))
    return "\n".join(f"{title:<{width}}  {value}" for title, value in lines.items())
