"""`wsl list`."""

import json
from collections.abc import Iterator, Sequence

import click
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from wsl_core.cli.catalog import TOPICS, Entry, find_entries, find_topic, list_entries
from wsl_core.cli.completion import make_completer
from wsl_core.cli.console import stdout
from wsl_core.errors import make_unknown_name_error
from wsl_core.formatting import count, escape_control_characters, format_assignment, listing
from wsl_core.plugins.specs import AlgorithmSpec

OVERVIEW_TOPICS = ("benchmarks", "algorithms", "learners", "datasets", "backbones")
MIN_DESCRIPTION_WIDTH = 44
"""With fewer columns available, a description is printed below its name instead of beside it."""


def _list_names_in_topic(context: click.Context) -> list[str]:
    topic = context.params.get("topic")
    return [entry["name"] for entry in list_entries(topic)] if topic in TOPICS else []


@click.command("list", short_help="Show what is installed.", epilog=f"Topics: {', '.join(TOPICS)}.")
@click.argument(
    "topic", required=False, shell_complete=make_completer(lambda _: TOPICS, allow_paths=True)
)
@click.argument(
    "name", required=False, shell_complete=make_completer(_list_names_in_topic, allow_paths=True)
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_command(topic: str | None, name: str | None, as_json: bool) -> None:
    """Show what is installed. With a NAME or file.py:Class, show its options and citation."""
    if topic and topic not in TOPICS:
        if name:
            raise make_unknown_name_error("topic", topic, TOPICS)
        topic, name = find_topic(topic), topic
    entries = {
        each: find_entries(each, name) if name else list_entries(each)
        for each in ([topic] if topic else OVERVIEW_TOPICS)
    }
    if as_json:
        click.echo(json.dumps(entries[topic] if topic else entries, indent=2, default=str))
    elif topic == "settings":
        title = "Settings, with the paper recipe's values. config.json records a run's values."
        _print_options(title, entries[topic])
    elif topic and name:
        for entry in entries[topic]:
            _print_details(entry)
    else:
        for each, topic_entries in entries.items():
            for title, group in _group_by_setting(each.capitalize(), topic_entries).items():
                if group or topic:
                    rows = [(entry["name"], _format_summary(entry)) for entry in group]
                    _print_table(title, rows)
        if not topic:
            other_topics = "|".join(each for each in TOPICS if each not in OVERVIEW_TOPICS)
            stdout.print(f"Details: wsl list NAME\nMore:    wsl list {other_topics}")


def _group_by_setting(title: str, entries: list[Entry]) -> dict[str, list[Entry]]:
    """Group `entries` by supervision setting, with the default setting and algorithm first.

    Entries without a setting form one group, under `title`.
    """
    groups: dict[str, list[Entry]] = {}
    entries = sorted(entries, key=lambda entry: entry.get("plugin") != "crosel")
    for entry in sorted(entries, key=lambda entry: entry.get("setting") != AlgorithmSpec.setting):
        heading = f"{title} for {entry['setting']}" if "setting" in entry else title
        groups.setdefault(heading, []).append(entry)
    return groups or {title: []}


def _format_summary(entry: Entry) -> str:
    """Format an entry's summary, then a plugin's components and errors or a benchmark's grid."""
    lines = [entry["summary"]]
    lines += [f"{topic}: {', '.join(names)}" for topic, names in entry.get("provides", {}).items()]
    lines += [f"Error: {escape_control_characters(error)}" for error in entry.get("faults", ())]
    if entry.get("cells"):
        lines += [f"  {line}" for line in _summarize_benchmark(entry)]
    return "\n".join(lines)


def _summarize_benchmark(entry: Entry) -> Iterator[str]:
    """Yield lines with a benchmark's datasets, q, best published accuracy, algorithms and size."""
    cells = entry["cells"]
    datasets = _list_distinct_values(cells, "data")
    if len(datasets) > 3:
        yield listing(datasets, 3)
    else:
        for dataset in datasets:
            line = dataset
            dataset_cells = [cell for cell in cells if cell["settings"].get("data") == dataset]
            if q_values := _list_distinct_values(dataset_cells, "q"):
                line += f", q = {', '.join(q_values)}"
            if published := [cell["published"] for cell in dataset_cells if cell["published"]]:
                line += f"; published: up to {max(each['accuracy'] for each in published):.2f}%"
            yield line
    yield listing(_list_distinct_values(cells, "algo"), 7)
    size = f"{count(len(cells), 'cell')} × {count(entry['seeds'], 'seed')}"
    if entry["trials"]:
        size += f" × {count(entry['trials'], 'trial')}"
    yield f"{size}, {entry['recipe']} recipe"


def _list_distinct_values(cells: list[Entry], key: str) -> list[str]:
    """Return the values of the setting `key` in `cells`, in order of first occurrence."""
    values = (str(cell["settings"][key]) for cell in cells if key in cell["settings"])
    return list(dict.fromkeys(values))


def _print_details(entry: Entry) -> None:
    """Print one entry with its citation, cells, options, presets and search space."""
    stdout.print(entry["name"], style="bold")
    stdout.print(_format_summary(entry))
    stdout.print(entry.get("citation", ""), style="dim", end="\n\n")
    if entry.get("cells"):
        _print_benchmark_cells(entry["cells"])
    if entry.get("options"):
        _print_options("Options, for --set", entry["options"])
    if entry.get("presets"):
        rows = [
            (_format_preset_conditions(preset["when"]), _format_assignments(preset["values"]))
            for preset in entry["presets"]
        ]
        _print_table("Presets: defaults that depend on the recipe and the data", rows)
    if entry.get("space"):
        rows = [(key, _format_search_range(values)) for key, values in entry["space"].items()]
        _print_table("Search space, for wsl bench --trials", rows)


def _format_preset_conditions(conditions: Entry) -> str:
    templates = {"max_rows_per_class": "up to {} rows per class", "min_classes": "{}+ classes"}
    phrases = (templates.get(key, "{}").format(value) for key, value in conditions.items())
    return ", ".join(phrases) or "always"


def _format_search_range(values: Entry | list[object]) -> str:
    if isinstance(values, dict):
        return "{low:.3g} to {high:.3g}, log-uniform".format_map(values)
    return ", ".join(map(str, values))


def _print_benchmark_cells(cells: list[Entry]) -> None:
    rows = []
    for cell in cells:
        accuracy = f"{cell['published']['accuracy']:.2f}" if cell["published"] else "-"
        rows.append((accuracy, _format_assignments(cell["settings"])))
    _print_table("Cells: published accuracy in %, and settings", rows)
    for source in dict.fromkeys(cell["published"]["source"] for cell in cells if cell["published"]):
        stdout.print(f"Published by {source}.", style="dim")


def _print_options(title: str, options: list[Entry]) -> None:
    rows = [
        (format_assignment(each["key"], each["default"]), f"{each['summary']} ({each['takes']})")
        for each in options
    ]
    _print_table(title, rows)


def _format_assignments(values: Entry) -> str:
    return " ".join(format_assignment(key, value) for key, value in values.items())


def _print_table(title: str, rows: Sequence[tuple[str, str]]) -> None:
    """Print (name, description) rows in two columns, or stacked on a narrow terminal."""
    stdout.print(title, style="bold")
    if stdout.width - max((len(name) for name, _ in rows), default=0) < MIN_DESCRIPTION_WIDTH:
        for name, description in rows:
            stdout.print(Padding.indent(Text(name, "cyan", overflow="fold"), 2))
            stdout.print(Padding.indent(Text(description, overflow="fold"), 4))
        stdout.print()
        return
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    table.add_column(style="cyan", no_wrap=True)
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*row)
    stdout.print(table, "")
