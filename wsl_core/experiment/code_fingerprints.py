"""Hashes the source code that a run uses, so that an edit never returns a stale result."""

import ast
import struct
import sys
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from modulefinder import ModuleFinder
from pathlib import Path
from types import ModuleType

from wsl_core.config.run_config import RunConfig
from wsl_core.data.fingerprint import compute_fingerprint
from wsl_core.plugins.file_loader import MODULE_PREFIX
from wsl_core.plugins.registry import get_registry

CORE_DIRECTORY = Path(__file__).parents[1]
NON_TRAINING_PACKAGES = {"authoring", "benchmarking", "cli", "report", "results"}
"""Subpackages of `wsl_core` that cannot affect a run's result."""
UNTRACKED_PACKAGES = {"wsl_core", "numpy", "timm", "torch", "torchvision", *sys.stdlib_module_names}
BUILT_IN_PACKAGES = {"wsl_baselines", "wsl_crosel", "wsl_crossfit", "wsl_datasets"}
LIBRARY_DIRECTORIES = {"site-packages", "dist-packages"}

_loaded_sources: dict[str, tuple[ModuleSpec, bytes]] = {}


def compute_code_fingerprints(config: RunConfig) -> dict[str, str]:
    """Hash the core, and each learning component with the modules that it imports.

    Dataset readers and generators need no hash, because their output is fingerprinted.
    """
    fingerprints = {"core": _hash_core()}
    for key, component in config.learning_components.items():
        module_name = component.spec.target.partition(":")[0]
        if not module_name.startswith("wsl_core."):
            component.spec.load()
            fingerprints[f"{key}:{component.name}"] = _hash_component(module_name)
    return fingerprints


def compute_plugin_fingerprint(config: RunConfig) -> str | None:
    """Hash all source files of the third-party components, or return None if there are none.

    This hash is part of the run directory's name, so its definition must not change.
    """
    paths: set[Path] = set()
    for spec in (component.spec for component in config.components):
        plugin, module_name = get_registry().find_plugin(spec), spec.target.partition(":")[0]
        is_built_in = module_name.startswith("wsl_core.") or (plugin and plugin.is_built_in)
        if module_name and not is_built_in:
            spec.load()
            paths |= _list_plugin_files(sys.modules[module_name.partition(".")[0]])
    return compute_fingerprint(*sorted(path.read_bytes() for path in paths)) if paths else None


def _list_plugin_files(module: ModuleType) -> set[Path]:
    """List a package's files, or a standalone file and the siblings that it imports."""
    if hasattr(module, "__path__"):
        return {path for directory in module.__path__ for path in Path(directory).rglob("*.py")}
    path = Path(str(module.__file__))
    if not module.__name__.startswith(MODULE_PREFIX):
        return {path}  # The siblings of an installed module are all of site-packages.
    finder = ModuleFinder([str(path.parent)], excludes=["wsl_core"])
    finder.run_script(str(path))
    return {Path(name) for found in finder.modules.values() if (name := found.__file__)}  # type: ignore[attr-defined]


@cache
def _hash_core() -> str:
    """Hash the core once per process, since an edit does not change the imported code."""
    paths = (
        path
        for path in CORE_DIRECTORY.rglob("*.py")
        if path.relative_to(CORE_DIRECTORY).parts[0] not in NON_TRAINING_PACKAGES
    )
    return compute_fingerprint(*sorted(map(_read_source, paths)))


def _hash_component(root_name: str) -> str:
    """Hash module `root_name` and its imports: any third-party code first, then the built-in code.

    Of another library in site-packages, only the modules that the component names are hashed.
    """
    own_packages = {root_name.partition(".")[0], *BUILT_IN_PACKAGES}
    visited: set[Path] = set()
    sources: dict[bool, list[bytes]] = {False: [], True: []}
    pending = [root_name]
    while pending:
        name = pending.pop()
        path, package = _find_module_path(name), name.partition(".")[0]
        if path is None or path in visited:
            continue
        visited.add(path)
        source = _read_loaded_source(name, path)
        is_library = package not in own_packages and bool(LIBRARY_DIRECTORIES & {*path.parts})
        if not is_library:
            pending += _list_imports(name, path, source)
        if not (is_library and root_name.partition(".")[0] in BUILT_IN_PACKAGES):
            sources[package in BUILT_IN_PACKAGES].append(source)
    third_party = compute_fingerprint(*sorted(sources[False])) if sources[False] else ""
    return third_party + compute_fingerprint(*sorted(sources[True]))


def _find_module_path(name: str) -> Path | None:
    """Locate the Python source of module `name` without importing it."""
    package, *submodules = name.split(".")
    if package in UNTRACKED_PACKAGES:
        return None
    spec = (
        getattr(sys.modules[package], "__spec__", None)
        if package in sys.modules
        else find_spec(package)
    )
    for submodule in submodules:
        spec = spec and PathFinder.find_spec(submodule, list(spec.submodule_search_locations or ()))
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None


def _read_loaded_source(name: str, path: Path) -> bytes:
    """Return the source that module `name` was last loaded from, even if the file changed since."""
    spec = getattr(sys.modules.get(name), "__spec__", None)  # A reload replaces the spec.
    if spec is None or spec.origin != str(path):
        return _read_source(path)
    if name not in _loaded_sources or _loaded_sources[name][0] is not spec:
        _loaded_sources[name] = spec, _read_source(path) + _read_outdated_bytecode(spec, path)
    return _loaded_sources[name][1]


def _read_outdated_bytecode(spec: ModuleSpec, path: Path) -> bytes:
    """Return the module's .pyc if `path` was edited after the import compiled it, or else b""."""
    if spec.name.startswith(MODULE_PREFIX) or not (spec.cached and Path(spec.cached).is_file()):
        return b""
    bytecode, status = Path(spec.cached).read_bytes(), path.stat()
    # The header of a timestamp-based .pyc, as PEP 552 defines it.
    flags, *stamp = struct.unpack_from("<3I", bytecode, 4)
    is_outdated = not flags and stamp != [int(status.st_mtime) % 2**32, status.st_size % 2**32]
    return bytecode if is_outdated and not sys.dont_write_bytecode else b""


@cache
def _list_imports(name: str, path: Path, source: bytes) -> list[str]:
    """List every name that module `name` imports and that may be a module."""
    names: list[str] = []
    package = name if path.name == "__init__.py" else name.rpartition(".")[0]
    with suppress(SyntaxError, ImportError):  # Loading the component reports these.
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Import():
                    names += [alias.name for alias in node.names]
                case ast.ImportFrom() if package or not node.level:
                    parent = resolve_name("." * node.level + (node.module or ""), package)
                    names += [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
                case ast.Call(
                    func=ast.Name("import_module") | ast.Attribute(attr="import_module"),
                    args=[ast.Constant(str(target)), *_],
                ):
                    names.append(resolve_name(target, package))
    return names


def _read_source(path: Path) -> bytes:
    return path.read_bytes().replace(b"\r\n", b"\n")
