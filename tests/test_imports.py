"""The package's imports follow the layers in docs/architecture.md."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest
from commands import run_python

import uqnb

PACKAGE_DIRECTORY = Path(uqnb.__file__).parent
# A module imports only from its own entry and from earlier layers.
LAYERS = [
    ["errors"],
    ["workspace", "escape", "stats", "parameters", "reasoning"],
    ["tables", "records"],
    ["models"],
    ["data"],
    ["grading"],
    ["experiment", "migration"],
    ["measurement"],
    ["judging"],
    ["epistemic", "protocol"],
    ["claims"],
    ["plots"],
    ["execution"],
    ["supplement"],
    ["cli"],
    ["__main__"],
]
LAYER_INDICES = {name: index for index, names in enumerate(LAYERS) for name in names}


@pytest.fixture(scope="module")
def import_graph():
    """Map each module to the modules that it imports, including lazy and nested imports."""
    paths = {
        ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE_DIRECTORY.rglob("*.py")
    }
    graph = {}
    for module, path in paths.items():
        package, imported = module if path.stem == "__init__" else module.rpartition(".")[0], set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                for name in {alias.name for alias in node.names} - {"__version__"}:
                    imported.add(f"{source}.{name}" if f"{source}.{name}" in paths else source)
        graph[module] = imported & paths.keys()
    return graph


def test_imports_have_no_cycle(import_graph):
    assert "uqnb.records" in import_graph["uqnb.measurement"]
    assert len(list(TopologicalSorter(import_graph).static_order())) == len(import_graph)


def test_imports_follow_layer_order(import_graph):
    violations = []
    for module in import_graph.keys() - {"uqnb"}:
        for imported in import_graph[module]:
            importer_name, imported_name = module.split(".")[1], [*imported.split("."), "__main__"][1]
            if importer_name != imported_name and LAYER_INDICES[imported_name] >= LAYER_INDICES[importer_name]:
                violations.append(f"{module} imports {imported}")
    assert not violations


def test_imports_defer_heavy_libraries():
    code = """
import sys, uqnb
assert not sys.modules.keys() & {"numpy", "pandas"}
uqnb.ask, uqnb.evaluate, uqnb.load_model, uqnb.grade
assert not sys.modules.keys() & {"torch", "transformers", "openai", "sklearn"}
"""
    process = run_python("-c", code)
    assert process.returncode == 0, process.stderr
