"""The local modules that a plugin imports: those outside Purgeline, the standard library and `site-packages`."""

import ast
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder, all_suffixes
from importlib.util import cache_from_source, find_spec, resolve_name
from pathlib import Path

_INSTALL_DIRECTORY_NAMES = {"site-packages", "dist-packages"}


def find_local_modules(plugin_path: Path, loaded_names: Iterable[str] = ()) -> dict[str, Path]:
    """Return the file, by name, of each local module that the plugin imports, directly or not, in functions too.

    No module is executed. `loaded_names` adds imports that the source does not show, such as those of computed names.
    """
    modules: dict[str, Path] = {}
    pending = [*_iter_imported_names(plugin_path, package=""), *loaded_names]
    while pending:
        for name, path in _iter_module_files(pending.pop(), plugin_path.parent):
            if name not in modules:
                modules[name] = path
                pending += _iter_imported_names(path, name if path.stem == "__init__" else name.rpartition(".")[0])
    return modules


def unload_package(package: str) -> None:
    """Remove the top-level module `package` and its submodules from `sys.modules`."""
    for name in list(sys.modules):
        if name.partition(".")[0] == package:
            del sys.modules[name]


def delete_bytecode(source_path: Path) -> None:
    """Delete the bytecode of `source_path`, which Python reuses after an edit of the same size in the same second."""
    with suppress(OSError):
        Path(cache_from_source(source_path)).unlink()


def _iter_imported_names(path: Path, package: str) -> Iterator[str]:
    """Yield the absolute name of all that the file `path` in `package` imports, which may be a module's attribute."""
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError, ValueError:
        # A compiled extension, or an error that the import itself reports.
        return
    for node in ast.walk(tree):
        for name in _get_imported_names(node):
            with suppress(ImportError):
                yield resolve_name(name, package)


def _get_imported_names(node: ast.AST) -> list[str]:
    match node:
        case ast.Import(names=aliases):
            return [alias.name for alias in aliases]
        case ast.ImportFrom(module=module, names=aliases, level=level):
            return ["." * level + (f"{module}." if module else "") + alias.name for alias in aliases]
        case ast.Call(
            func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
            args=[ast.Constant(value=str(name)), *_],
        ):
            return [name]
    return []


def _iter_module_files(name: str, plugin_directory: Path) -> Iterator[tuple[str, Path]]:
    """Yield the name and file of the module `name` and of each package above it, if they are local."""
    prefix, *parts = name.split(".")
    if prefix in ("purgeline", "__main__", "__mp_main__"):
        return
    try:
        spec = find_spec(prefix) or PathFinder.find_spec(prefix, [str(plugin_directory)])
    except ValueError:
        # A module that was created in memory has no spec.
        return
    if not spec:
        return
    if spec.has_location and spec.origin:
        if not (path := Path(spec.origin)).is_file() or _is_installed(path):
            return
        yield prefix, path
    directories = [path for path in map(Path, spec.submodule_search_locations or ()) if not _is_installed(path)]
    for part in parts:
        prefix = f"{prefix}.{part}"
        candidates = (
            directory / f"{stem}{suffix}"
            for directory in directories
            for stem in (f"{part}/__init__", part)
            for suffix in all_suffixes()
        )
        if module_path := next(filter(Path.is_file, candidates), None):
            yield prefix, module_path
        directories = [directory / part for directory in directories]


def _is_installed(path: Path) -> bool:
    standard_directories = (sysconfig.get_path("stdlib"), sysconfig.get_config_var("DESTSHARED"))
    return not _INSTALL_DIRECTORY_NAMES.isdisjoint(path.parts) or any(
        path.resolve().is_relative_to(Path(directory).resolve()) for directory in standard_directories if directory
    )
