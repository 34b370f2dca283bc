"""Code versions for the cache: a digest of the syntax trees of the modules that compute a block.

Comments, docstrings and formatting do not count. No permanent record depends on a code version.
"""

import ast
import inspect
import json
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from platformdirs import user_cache_path

from purgeline.warehouse.store.hashing import compute_digest, compute_file_digest

# The attribute of a plugin's feature or model that holds the digest of the plugin file and its local imports.
PLUGIN_DIGEST = "__plugin_version__"
# Code that changes no value of a step that merely imports it. It counts only for a step that names it in `code`.
_ISOLATED_PREFIXES = (
    "purgeline.warehouse.report.",
    "purgeline.warehouse.downloads.",
    "purgeline.assets.steps.dataset.files",
)
_SOURCES: dict[str, dict[str, str]] = {}


def compute_code_version(*definitions: Callable[..., object]) -> str:
    """Return a digest of the modules that define these classes or functions, and of Purgeline's that they import.

    Modules named `registry` are left out, so that adding a model or a feature rebuilds no other. A plugin counts by
    the text of its file and of the local modules that it imports.
    """
    sources = {source for definition in definitions for source in _list_sources(definition)}
    version = compute_digest(sorted({content for _, content in sources}))
    _SOURCES[version] = dict(sorted(sources))
    return version


def get_source_digests(version: str) -> dict[str, str]:
    """Return the digest of each module and plugin file behind a `version` that this process computed."""
    return _SOURCES[version]


def is_built_in(definition: Callable[..., object]) -> bool:
    return str(inspect.unwrap(definition).__module__).startswith("purgeline.")


def get_plugin_version(definition: Callable[..., object]) -> str | None:
    """Return a digest of the plugin's sources and of the file that defines `definition`, or None for a built-in."""
    plugin_digest = getattr(definition, PLUGIN_DIGEST, None)
    if is_built_in(definition):
        return plugin_digest
    return compute_digest(compute_file_digest(Path(inspect.getfile(inspect.unwrap(definition)))), plugin_digest)


def find_imported_modules(module: str) -> set[str]:
    """Return `module` and every Purgeline module that it imports, in functions too, without running any of them."""
    isolated = tuple(prefix for prefix in _ISOLATED_PREFIXES if not module.startswith(prefix))
    found: set[str] = set()
    pending = [module]
    while pending:
        name = pending.pop()
        if name not in found and not name.endswith(".registry") and not name.startswith(isolated):
            found.add(name)
            pending += _inspect_module(name)[1]
    return found


def parse_source(source: str) -> tuple[str, list[tuple[str, str]]]:
    """Return a digest of the syntax tree of `source` without docstrings, and its (module, name) Purgeline imports."""
    tree = ast.parse(source)
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            imports += [(str(node.module), alias.name) for alias in node.names]
        elif isinstance(node, ast.Import):
            imports += [(alias.name, "") for alias in node.names]
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return compute_digest(ast.dump(tree)), [pair for pair in imports if pair[0].partition(".")[0] == "purgeline"]


def _list_sources(definition: Callable[..., object]) -> list[tuple[str, str]]:
    inner = inspect.unwrap(definition)
    sources = _list_module_digests(inner.__module__) if is_built_in(inner) else []
    if plugin_version := get_plugin_version(definition):
        return [*sources, (Path(inspect.getfile(inner)).name, plugin_version)]
    return sources


@cache
def _list_module_digests(module: str) -> list[tuple[str, str]]:
    return [(name, _inspect_module(name)[0]) for name in find_imported_modules(module)]


@cache
def _inspect_module(module: str) -> tuple[str, list[str]]:
    spec = find_spec(module)
    assert spec is not None
    tree_digest, imports = _parse_with_cache(Path(str(spec.origin)).read_text(encoding="utf-8"))
    return tree_digest, [_resolve_module(parent, name) for parent, name in imports]


def _parse_with_cache(source: str) -> tuple[str, list[tuple[str, str]]]:
    """Parsing every module would add half a second to each command, so results are kept in the user's cache."""
    path = user_cache_path("purgeline") / "syntax-1" / compute_digest(sys.version_info[:2], source)
    with suppress(OSError, ValueError):
        tree_digest, imports = json.loads(path.read_bytes())
        return tree_digest, imports
    parsed = parse_source(source)
    # A partly written file is not valid JSON, so it is parsed and written again.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(parsed), encoding="utf-8")
    return parsed


@cache
def _resolve_module(parent: str, name: str) -> str:
    """Return the module that `from parent import name` loads."""
    spec = find_spec(parent)
    is_submodule = name and spec and spec.submodule_search_locations is not None and find_spec(f"{parent}.{name}")
    return f"{parent}.{name}" if is_submodule else parent
