"""Loads a component from a `file.py:Class` reference, with no packaging."""

import hashlib
import pkgutil
import sys
import traceback
from functools import cache
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

from wsl_core.errors import InputError, make_unknown_name_error
from wsl_core.formatting import as_path
from wsl_core.plugins.specs import AlgorithmSpec, NoOptions, RegularizerSpec, SelectorSpec, Spec

MODULE_PREFIX = "wsl_file_"
BASE_CLASS_NAMES: dict[type[Spec], str] = {
    AlgorithmSpec: "Algorithm",
    SelectorSpec: "Selector",
    RegularizerSpec: "Regularizer",
}
"""The public base class of each type of component that a file can provide."""


def is_file_reference(name: str) -> bool:
    """Return whether looking up the component `name` would execute a file."""
    return ".py" in name


def list_file_spec_classes(spec_class: type) -> list[type[Spec]]:
    """List the subclasses of `spec_class` that a file can provide."""
    return [cls for cls in BASE_CLASS_NAMES if issubclass(cls, spec_class)]


def load_file_spec(reference: str, spec_class: type = Spec) -> Spec:
    """Build the spec of a class in a file, with its `Options` under its lowercase name."""
    module, class_name = _load_module(reference)
    base_names = {cls: BASE_CLASS_NAMES[cls] for cls in list_file_spec_classes(spec_class)}
    # Resolved by name, because the base classes import torch.
    bases = {cls: pkgutil.resolve_name(f"wsl_core:{name}") for cls, name in base_names.items()}
    spec_classes = {
        name: cls
        for cls, base in bases.items()
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, base) and value is not base
    }
    if class_name not in spec_classes:
        expected = f"{' or '.join(base_names.values())} subclass in {reference.rpartition(':')[0]}:"
        raise make_unknown_name_error(expected, class_name, spec_classes)
    return spec_classes[class_name](
        name=class_name.lower(),
        summary=reference,
        target=f"{module.__name__}:{class_name}",
        options=getattr(getattr(module, class_name), "Options", NoOptions),
    )


def _load_module(reference: str) -> tuple[ModuleType, str]:
    """Return the module and the class name of a `file.py:Class` reference."""
    file_name, _, class_name = reference.rpartition(":")
    if not file_name.endswith(".py"):
        raise InputError(f"{reference} names no class. Write it as my_loss.py:MyLoss.")
    path = as_path(file_name).resolve()
    try:
        return _execute_source(path, path.read_bytes()), class_name
    except OSError as error:
        raise InputError(f"Cannot read {file_name}: {error.strerror}.") from None


@cache
def _execute_source(path: Path, source: bytes) -> ModuleType:
    """Execute `source` as a new module. A cached .pyc could miss an edit within one second."""
    module = ModuleType(MODULE_PREFIX + hashlib.sha256(bytes(path) + source).hexdigest()[:12])
    module.__file__ = str(path)
    module.__spec__ = spec_from_file_location(module.__name__, path)  # linecache needs its loader.
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # Like a script, the file may import its siblings.
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:  # A script may parse arguments and exit.
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == str(path)]
        location = f"{path.name}, line {line_numbers[-1]}" if line_numbers else path.name
        raise InputError(f"{location}: {type(error).__name__}: {error}") from error
    return module
