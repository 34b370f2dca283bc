"""User-defined features and models: the `feature` and `model` decorators, and the plugin file loader."""

import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from types import ModuleType

import polars as pl

from purgeline.assets.study.resolved_study import PluginCatalog
from purgeline.ml.models.contract import Model
from purgeline.warehouse.arrays import Floats
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.features.feature import Feature
from purgeline.warehouse.features.frames import evaluate_frame_feature
from purgeline.warehouse.features.rolling_windows import RollingWindows
from purgeline.warehouse.store.code_version import PLUGIN_DIGEST
from purgeline.warehouse.store.hashing import compute_digest, compute_file_digest
from purgeline.warehouse.store.local_modules import delete_bytecode, find_local_modules, unload_package

_PLUGIN_ATTRIBUTE = "__purgeline__"
_MAX_LOOKBACK = 1_000_000
# What the last call of `load_plugins` added to `sys.path`, and the top-level local modules that it found.
_added_directories: list[str] = []
_local_packages: set[str] = set()


def feature[Function: Callable[[pl.DataFrame], object]](
    lookback: int, *, name: str | None = None, unit: str = "none", reads: Sequence[str] = ()
) -> Callable[[Function], Function]:
    """Declare a feature: a function from one symbol's bars to one value per bar, as a Series, expression or array.

    The frame has a row for every calendar slot, null where the bar is missing, so shifts and windows measure time. Row
    i of the result is the value at that bar's close, computed from that bar and at most `lookback` earlier bars.
    `reads=["market"]` adds the columns computed from other symbols. `name` defaults to the function's name.
    """
    if not isinstance(lookback, int) or not 0 <= lookback <= _MAX_LOOKBACK:
        raise DataError(
            f"Write @purgeline.feature(lookback=N), with N from 0 to {_MAX_LOOKBACK} bars; got {lookback!r}."
        )
    if set(reads) - {"market"}:
        raise DataError(f'A feature supports `reads=["market"]` only, got {reads!r}. Other columns come with the bars.')

    def decorate(function: Function) -> Function:
        feature_name = name or function.__name__

        @wraps(function)
        def compute(windows: RollingWindows) -> Floats:
            with _wrap_plugin_errors(inspect.getfile(function)):
                return evaluate_frame_feature(function, lookback, windows)

        definition = (inspect.getdoc(function) or f"From {Path(inspect.getfile(function)).name}").splitlines()[0]
        setattr(
            function,
            _PLUGIN_ATTRIBUTE,
            (feature_name, Feature(feature_name, definition, unit, lookback + 1, compute, tuple(reads))),
        )
        return function

    return decorate


def model(name: str) -> Callable[[type], type[Model]]:
    """Declare the model type `name`: a class with `fit`, `predict`, `save` and `load`.

    A class that does not inherit from `purgeline.Model` is replaced by a subclass that does.
    """
    if not isinstance(name, str):
        raise DataError(f'`name` must be a string, got {name!r}. Write @purgeline.model("its-name").')

    def decorate(user_class: type) -> type[Model]:
        class_attributes = {"__module__": user_class.__module__, "__doc__": user_class.__doc__}
        model_class: type[Model] = (
            user_class
            if issubclass(user_class, Model)
            else type(user_class.__name__, (user_class, Model), class_attributes)
        )
        if model_class.__abstractmethods__:
            raise DataError(f"The model {name} lacks {', '.join(sorted(model_class.__abstractmethods__))}.")
        if len(inspect.signature(model_class.__init__).parameters) < 3:
            raise DataError(f"The model {name} needs `__init__(self, params, task)`, or no `__init__` of its own.")
        for method in ("needs", "fit", "predict", "save", "load"):
            setattr(model_class, method, _wrap_plugin_errors(inspect.getfile(user_class))(getattr(model_class, method)))
        model_class.type_id = user_class.__name__
        setattr(model_class, _PLUGIN_ATTRIBUTE, (name, model_class))
        return model_class

    return decorate


def load_plugins(root: Path, files: Iterable[str]) -> PluginCatalog:
    """Execute the plugin `files`, relative to `root`, and return their models and features.

    Nothing is cached, so an edit to a plugin, or to a local module that it imports, takes effect immediately.
    """
    _reset_import_state()
    models: dict[str, type[Model]] = {}
    features: dict[str, Feature] = {}
    for file in files:
        path = root / file
        if not path.is_file():
            raise DataError(f"plugins: there is no file {file} in {root}.")
        module, digest = _load_plugin(path)
        for name, definition in _find_definitions(vars(module).values()):
            if name in models or name in features:
                raise DataError(f"plugins: {name} is defined twice.")
            setattr(definition.compute if isinstance(definition, Feature) else definition, PLUGIN_DIGEST, digest)
            if isinstance(definition, Feature):
                features[name] = definition
            else:
                models[name] = definition
    return PluginCatalog(models, features)


def _reset_import_state() -> None:
    """Undo the imports of the last load, whose workspace may have other modules of the same names."""
    while _local_packages:
        unload_package(_local_packages.pop())
    sys.path[:] = [directory for directory in sys.path if directory not in _added_directories]
    _added_directories.clear()
    importlib.invalidate_caches()


def _load_plugin(path: Path) -> tuple[ModuleType, str]:
    """Return the module of the plugin at `path`, and a digest of it and of the local modules that it imports."""
    if str(path.parent) not in sys.path:
        # Last, so that no file of the user shadows an installed package.
        sys.path.append(str(path.parent))
        _added_directories.append(str(path.parent))
    known_modules = find_local_modules(path)
    _invalidate_modules(known_modules)
    previous_names = set(sys.modules)
    try:
        module = _execute_plugin(path)
    finally:
        modules = find_local_modules(path, sys.modules.keys() - previous_names)
        _invalidate_modules(modules)
    # The plugin has changed `sys.path` or computed a module's name, so it may have imported stale code.
    if modules != known_modules:
        module = _execute_plugin(path)
    digest = compute_file_digest(path)
    module_digests = [(name, compute_file_digest(modules[name])) for name in sorted(modules)]
    return module, compute_digest(digest, module_digests) if modules else digest


def _invalidate_modules(modules: Mapping[str, Path]) -> None:
    """Make the next import read `modules` from source. A package is unloaded once per load, so plugins share it."""
    for name, source_path in modules.items():
        delete_bytecode(source_path)
        if (package := name.partition(".")[0]) not in _local_packages:
            _local_packages.add(package)
            unload_package(package)


def _execute_plugin(path: Path) -> ModuleType:
    module = ModuleType(f"purgeline_plugin_{compute_digest(path)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    with _wrap_plugin_errors(str(path)):
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _find_definitions(values: Iterable[object]) -> list[tuple[str, Feature | type[Model]]]:
    """Return the decorated objects in `values`, including those in lists, for features created in a loop."""
    candidates = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    return list(
        dict.fromkeys(
            vars(item)[_PLUGIN_ATTRIBUTE]
            for item in candidates
            if callable(item) and _PLUGIN_ATTRIBUTE in getattr(item, "__dict__", ())
        )
    )


@contextmanager
def _wrap_plugin_errors(file: str) -> Iterator[None]:
    """Convert an exception to a `DataError` that gives its line in the plugin `file`, without a traceback."""
    try:
        yield
    except DataError:
        raise
    except Exception as error:
        line_numbers = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        location = Path(file).name + (f", line {line_numbers[-1]}" if line_numbers else "")
        raise DataError(f"{location}: {type(error).__name__}: {str(error).strip()}") from error
