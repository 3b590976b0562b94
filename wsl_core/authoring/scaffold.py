"""Creates a plugin package from templates."""

import re
from pathlib import Path
from string import Template

from wsl_core.errors import InputError, make_unknown_name_error
from wsl_core.plugins.registry import SPEC_CATEGORIES, get_registry

TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
"""Contains `common/` and one directory per kind, which are merged into the new package."""
PLUGIN_KINDS = ("algorithm", "selector", "regularizer")
MAX_NAME_LENGTH = 60


def new_plugin(name: str, parent: str | Path = ".", *, kind: str = "algorithm") -> Path:
    """Create an installable package with a working component and a test, as `wsl plugin new` does.

    Args:
        name: The directory's name. The component's name is `name` in lower case, with `_` for `-`.
        parent: The directory in which to create the package.
        kind: "algorithm", "selector" or "regularizer".

    Returns:
        The package directory, `parent/name`.

    Raises:
        InputError: If `name` or `kind` is invalid, `name` is in use, or a file cannot be written.
    """
    if kind not in PLUGIN_KINDS:
        raise make_unknown_name_error("kind", kind, PLUGIN_KINDS)
    is_identifier = re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([_-][A-Za-z0-9]+)*", name)
    if not is_identifier or len(name) > MAX_NAME_LENGTH:
        raise InputError(
            f"A plugin name starts with a letter and has at most {MAX_NAME_LENGTH} letters, "
            f"digits, - and _, as in my-loss; got {name!r}."
        )
    package_directory, component_name = Path(parent, name), name.lower().replace("-", "_")
    if component_name in _list_reserved_names():
        raise InputError(
            f"The name {component_name} is reserved, or used by an installed plugin or component. "
            "Choose another name."
        )
    if package_directory.exists():
        raise InputError(f"{package_directory} already exists.")
    variables = {
        "name": component_name,
        "kind": kind,
        "package": f"wsl_{component_name}",
        "distribution": f"wsl-{component_name.replace('_', '-')}",
        "class_name": component_name.title().replace("_", "") + kind.title(),
    }
    try:
        for template_name in ("common", kind):
            _render_templates(TEMPLATE_DIRECTORY / template_name, package_directory, variables)
    except OSError as error:
        raise InputError(f"Cannot write {package_directory}: {error.strerror}.") from None
    return package_directory


def _list_reserved_names() -> set[str]:
    registry = get_registry()
    names = {"core", "toolkit", "none", *(plugin.name for plugin in registry.plugins)}
    return names | {
        spec.name for each in SPEC_CATEGORIES.values() for spec in registry.list_specs(each)
    }


def _render_templates(source: Path, destination: Path, variables: dict[str, str]) -> None:
    """Copy each `*.in` file under `source`, substituting `variables` in its path and its text."""
    for template_path in source.rglob("*.in"):
        relative_path = str(template_path.relative_to(source).with_suffix(""))
        for key in ("kind", "package"):
            relative_path = relative_path.replace(key.upper(), variables[key])
        output_path = destination / relative_path
        output_path.parent.mkdir(parents=True, exist_ok=True)
        text = Template(template_path.read_text("utf-8")).substitute(variables)
        output_path.write_text(text, "utf-8")
