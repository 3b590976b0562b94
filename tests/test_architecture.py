"""The layers of `wsl_core`: no import, lazy ones included, points upward or forms a cycle."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import wsl_core

ROOT = Path(wsl_core.__file__).parent
LAYERS = [
    "errors formatting seeding monitor state_keys",
    "device plugins",
    "backbones recipes trackers",
    "config",
    "storage",
    "data",
    "encoders learners",
    "inference",
    "experiment results",
    "report",
    "benchmarking estimator authoring",
    "__init__",
    "cli",
    "__main__",
]
LAYER_INDEX = {name: index for index, layer in enumerate(LAYERS) for name in layer.split()}


def build_import_graph():
    """Map each module, as its path parts below `wsl_core`, to the modules that it imports."""

    def find_module(name):
        parts = tuple(name.split(".")[1:])
        return next((each for each in (parts, (*parts, "__init__")) if each in paths), None)

    paths = {path.relative_to(ROOT).with_suffix("").parts: path for path in ROOT.rglob("*.py")}
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                names = [(f"{node.module}.{alias.name}", node.module) for alias in node.names]
            else:
                aliases = node.names if isinstance(node, ast.Import) else ()
                names = [(alias.name, alias.name) for alias in aliases]
            graph[module] |= {
                find_module(name) or find_module(parent)
                for name, parent in names
                if parent.partition(".")[0] == "wsl_core"
            }
    return graph


def test_modules_import_only_their_own_package_and_lower_layers():
    graph = build_import_graph()
    assert ("learners", "base") in graph["experiment", "pipeline"]
    violations = [
        (module, imported)
        for module, imports in graph.items()
        for imported in imports
        if module[0] != imported[0] and LAYER_INDEX[imported[0]] >= LAYER_INDEX[module[0]]
    ]
    assert violations == []


def test_import_graph_has_no_cycle():
    graph = build_import_graph()
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)
