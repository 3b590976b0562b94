"""Shell completion of option values. Nothing here imports torch."""

from collections.abc import Callable, Iterable, Sequence

import click
from click.shell_completion import CompletionItem

from wsl_core.cli.catalog import list_entries
from wsl_core.plugins.registry import SPEC_CATEGORIES

Completer = Callable[[click.Context, click.Parameter, str], list[CompletionItem]]


def make_completer(
    list_choices: Callable[[click.Context], Iterable[str]], allow_paths: bool = False
) -> Completer:
    """Return a completer of the last item in a comma-separated list.

    With `allow_paths`, the shell completes a path if no choice matches.
    """

    def complete(context: click.Context, param: click.Parameter, text: str) -> list[CompletionItem]:
        head, comma, prefix = text.rpartition(",")
        matches = [choice for choice in list_choices(context) if choice.startswith(prefix)]
        if allow_paths and not matches:
            return complete_path(context, param, text)
        return [CompletionItem(head + comma + match) for match in sorted(matches)]

    return complete


def make_name_completer(
    *topics: str, extra_choices: Sequence[str] = (), allow_paths: bool = False
) -> Completer:
    """Return a completer of `extra_choices` and the names that `wsl list` shows under `topics`."""

    def list_names(_: click.Context) -> list[str]:
        return [*(e["name"] for topic in topics for e in list_entries(topic)), *extra_choices]

    return make_completer(list_names, allow_paths)


def complete_path(
    context: click.Context, param: click.Parameter, text: str
) -> list[CompletionItem]:
    """Delegate to the shell's path completion."""
    return [CompletionItem(text, type="file")]


def _list_option_keys(_: click.Context) -> list[str]:
    """Return `KEY=` for each training setting and each component option."""
    setting_keys = [entry["key"] for entry in list_entries("settings")]
    component_keys = {
        option["key"]
        for category in SPEC_CATEGORIES
        for entry in list_entries(category)
        for option in entry.get("options", ())
    }
    return [f"{key}=" for key in (*setting_keys, *sorted(component_keys))]


complete_option_key = make_completer(_list_option_keys)
complete_algorithm = make_name_completer("algorithms", "learners", allow_paths=True)
complete_dataset = make_name_completer("datasets", allow_paths=True)
