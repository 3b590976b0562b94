"""Discovers the installed plugins, and looks up their components by name.

An error in one plugin is recorded under its name, and disables only that plugin's components.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, cast, get_type_hints

import pluggy

from wsl_core.errors import InputError, make_unknown_name_error
from wsl_core.plugins import specs
from wsl_core.plugins.file_loader import is_file_reference, list_file_spec_classes, load_file_spec
from wsl_core.plugins.hooks import Hooks

log = logging.getLogger("wsl")

type AnySpec = specs.Spec | specs.BenchmarkSpec

DISTRIBUTION = "wsl-toolkit"
SPEC_CATEGORIES: dict[str, type[AnySpec]] = {
    "benchmarks": specs.BenchmarkSpec,
    "algorithms": specs.AlgorithmSpec,
    "learners": specs.LearnerSpec,
    "datasets": specs.DatasetSpec,
    "backbones": specs.BackboneSpec,
    "candidates": specs.CandidatesSpec,
    "selectors": specs.SelectorSpec,
    "regularizers": specs.RegularizerSpec,
    "recipes": specs.RecipeSpec,
}
"""The spec class that each hook `wsl_<category>` returns."""
HOOK_NAMES = [name for name in vars(Hooks) if name.startswith("wsl_")]


@dataclass
class Plugin:
    name: str
    package: str
    """The distribution's name and version."""
    specs_by_category: dict[str, list[AnySpec]] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)

    @property
    def is_built_in(self) -> bool:
        return self.package.partition(" ")[0] == DISTRIBUTION


class Registry:
    def __init__(self) -> None:
        self.manager = pluggy.PluginManager("wsl")
        self.manager.add_hookspecs(Hooks)
        self.plugins: list[Plugin] = []
        discovered = [
            (Plugin(point.name, _describe_package(point)), point)
            for point in entry_points(group="wsl")
        ]
        for plugin, point in sorted(discovered, key=lambda pair: not pair[0].is_built_in):
            try:
                self._load_plugin(plugin, point)
            except (Exception, SystemExit) as error:
                plugin.errors.append(f"The plugin failed to load: {error!r}")
            self.plugins.append(plugin)
        self._record_name_conflicts()

    def list_providers[S: AnySpec](self, spec_class: type[S]) -> list[tuple[Plugin, S]]:
        """List every registered instance of `spec_class`, with the plugin that provides it."""
        return [
            (plugin, spec)
            for plugin in self.plugins
            for category_specs in plugin.specs_by_category.values()
            for spec in category_specs
            if isinstance(spec, spec_class)
        ]

    def list_specs[S: AnySpec](self, spec_class: type[S]) -> list[S]:
        return [spec for _, spec in self.list_providers(spec_class)]

    def find_plugin(self, spec: AnySpec) -> Plugin | None:
        """Return the plugin that provides `spec`, or None for a component loaded from a file."""
        providers = self.list_providers(type(spec))
        return next((plugin for plugin, provided in providers if provided == spec), None)

    def find_spec[S: AnySpec](self, spec_class: type[S], name: str) -> S:
        """Return the spec called `name`, or else the family that accepts `name`."""
        if is_file_reference(name) and list_file_spec_classes(spec_class):
            return cast(S, load_file_spec(name, spec_class))
        providers = self.list_providers(spec_class)
        matches = [(plugin, spec) for plugin, spec in providers if spec.name == name]
        if not matches:
            matches = [pair for pair in providers if _is_accepted(*pair, name)]
            # The built-in families accept any path and any timm name, so they have lowest priority.
            matches = [pair for pair in matches if not pair[0].is_built_in] or matches[:1]
        if len(matches) > 1:
            plugins = " and ".join(f"{plugin.name} ({plugin.package})" for plugin, _ in matches)
            raise InputError(
                f"{plugins} both provide the {spec_class.NOUN} {name!r}. Rename or uninstall one."
            )
        if matches:
            return matches[0][1]
        error = make_unknown_name_error(spec_class.NOUN, name, (spec.name for _, spec in providers))
        if broken := ", ".join(plugin.name for plugin in self.plugins if plugin.errors):
            raise InputError(
                f"{error} Some plugins have errors ({broken}): see `wsl list plugins`."
            )
        raise error

    def notify_trackers(self, hook_name: str, **arguments: object) -> None:
        """Call a tracking hook. A tracker that raises is disabled, and the run continues."""
        implementations = getattr(self.manager.hook, hook_name).get_hookimpls()
        modules = {item.plugin_name: item.plugin for item in reversed(implementations)}
        for name, module in modules.items():
            try:
                self._call_plugin_hook(hook_name, module, **arguments)
            except (Exception, SystemExit) as error:
                log.warning("The plugin %s stops tracking: %r", name, error)
                self.manager.unregister(module)

    def _call_plugin_hook(self, hook_name: str, module: object, **arguments: object) -> list[Any]:
        """Call one plugin's implementations only, so that an exception can be attributed to it."""
        others = [other for other in self.manager.get_plugins() if other is not module]
        return list(self.manager.subset_hook_caller(hook_name, others)(**arguments) or ())

    def _load_plugin(self, plugin: Plugin, point: EntryPoint) -> None:
        """Import the entry point's module, and collect its specs and errors in `plugin`."""
        if duplicate := next((other for other in self.plugins if other.name == plugin.name), None):
            plugin.errors.append(f"Not loaded: {duplicate.package} has a plugin of this name.")
            return
        module = point.load()
        self.manager.register(module, plugin.name)
        implemented = {caller.name for caller in self.manager.get_hookcallers(module) or ()}
        for name in sorted(implemented - set(HOOK_NAMES)):
            plugin.errors.append(str(make_unknown_name_error("hook", name, HOOK_NAMES)))
        for name in sorted(set(dir(module)).intersection(HOOK_NAMES) - implemented):
            plugin.errors.append(f"{name} lacks the @hookimpl decorator.")
        if not implemented and not plugin.errors:
            plugin.errors.append(f"{point.value} implements no hook.")
        for category, spec_class in SPEC_CATEGORIES.items():
            if (hook_name := f"wsl_{category}") in implemented:
                try:
                    results = self._call_plugin_hook(hook_name, module) or [None]
                    plugin.specs_by_category[category] = [
                        spec for result in results for spec in _validate_specs(result, spec_class)
                    ]
                except Exception as error:
                    plugin.errors.append(f"{hook_name} failed: {error!r}")

    def _record_name_conflicts(self) -> None:
        """Add an error to each plugin that reuses a name. Algorithms and learners share names."""
        others = (cls for cls in SPEC_CATEGORIES.values() if not issubclass(cls, specs.MethodSpec))
        namespaces: list[type[AnySpec]] = [specs.MethodSpec, *others]
        for spec_class in namespaces:
            plugins_by_name = defaultdict(list)
            for plugin, spec in self.list_providers(spec_class):
                plugins_by_name[spec.name].append(plugin)
            for name, (first, *duplicates) in plugins_by_name.items():
                for plugin in duplicates:
                    plugin.errors.append(
                        f"{first.name} provides the {spec_class.NOUN} {name!r} too, so neither "
                        "can be used."
                    )


@cache
def get_registry() -> Registry:
    return Registry()


def get_category(spec: AnySpec) -> str:
    """Return the key of `SPEC_CATEGORIES` that `spec` belongs to."""
    return next(key for key, cls in SPEC_CATEGORIES.items() if isinstance(spec, cls))


def _describe_package(point: EntryPoint) -> str:
    return f"{point.dist.name} {point.dist.version}" if point.dist else point.value


def _is_accepted(plugin: Plugin, spec: object, name: str) -> bool:
    """Return whether `spec` is a family whose `accepts` predicate is true for `name`."""
    accepts = getattr(spec, "accepts", None)
    try:
        return bool(accepts and accepts(name))
    except Exception as error:
        log.warning("accepts(%r) failed in the plugin %s: %r", name, plugin.name, error)
        return False


def _validate_specs(hook_result: Any, spec_class: type) -> list[Any]:
    """Return a hook's result as a list, raising unless it holds valid `spec_class` instances."""
    returned = list(hook_result) if isinstance(hook_result, Iterable) else [None]
    if not all(isinstance(spec, spec_class) for spec in returned):
        raise TypeError(f"the hook must return a list of {spec_class.__name__}")
    for spec in returned:
        get_type_hints(getattr(spec, "options", specs.NoOptions))  # Raises on an undefined name.
    return returned
