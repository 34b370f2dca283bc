"""No module imports itself through others. Imports in functions count, and those under `TYPE_CHECKING` do not."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def read_package_sources():
    sources = {}
    for directory in ("dagster_project", "assets", "resources", "warehouse", "ml"):
        for path in (ROOT / directory).rglob("*.py"):
            parts = path.relative_to(ROOT).with_suffix("").parts
            name = ".".join(["purgeline", *(part for part in parts if part not in ("dagster_project", "__init__"))])
            sources[name] = path.read_text(encoding="utf-8")
    return sources


def iter_runtime_imports(node, modules):
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            submodule = f"{node.module}.{alias.name}"
            yield submodule if submodule in modules else node.module
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from iter_runtime_imports(child, modules)


def sort_modules(sources):
    """Return the modules in import order, or raise `CycleError` with the modules of a cycle."""
    imports = {name: set(iter_runtime_imports(ast.parse(source), sources)) for name, source in sources.items()}
    return list(TopologicalSorter(imports).static_order())


def test_package_has_no_import_cycle():
    modules = sort_modules(read_package_sources())
    assert modules.index("purgeline.warehouse.lock") < modules.index("purgeline.api")


def test_cycle_through_a_local_import_is_detected():
    with pytest.raises(CycleError):
        sort_modules({"p.a": "from p import b", "p.b": "def load():\n    from p.a import name"})
