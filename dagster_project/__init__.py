"""Purgeline: a pipeline from market bars to a leakage-free forecast evaluation.

Importing this package loads no heavy dependency. The plugin API is imported on first attribute access.
"""

from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from purgeline.api import Workspace
    from purgeline.ml.distributions.steps import Steps
    from purgeline.ml.models.contract import ArrayModel, Examples, Forecast, Inputs, Model, Needs, Params
    from purgeline.ml.models.sequences import Branch
    from purgeline.plugins import feature, model

__all__ = [
    "ArrayModel",
    "Branch",
    "Examples",
    "Forecast",
    "Inputs",
    "Model",
    "Needs",
    "Params",
    "Steps",
    "feature",
    "model",
    "open",
]


def open(folder: str | PathLike[str] | None = None) -> "Workspace":
    """Open the workspace in `folder`, which defaults to `PURGELINE_WORKSPACE`, then to the current directory."""
    from purgeline.api import Workspace

    return Workspace(folder)


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'purgeline' has no attribute {name!r}")
    return getattr(import_module("purgeline.plugins" if name.islower() else "purgeline.ml.models.contract"), name)
