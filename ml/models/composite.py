"""Composite model that fits, saves and loads a child model with the parent models whose forecasts it reads."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from purgeline.ml.models.contract import Examples, Forecast, Inputs, Model

_PARENTS_DIRECTORY = "parents"


class CompositeModel(Model):
    """A child model with its parents. Its directory contains theirs, so it loads from that directory alone.

    `parent_directories` locates each parent that is already fitted on the same rows. `fit` trains the others.
    """

    def __init__(self, child: Model, parents: Mapping[str, Model], parent_directories: Mapping[str, Path]) -> None:
        super().__init__(child.params, child.task)
        self.child = child
        self.parents = parents
        self.parent_directories = dict(parent_directories)

    def fit(self, fit: Examples, stop: Examples) -> None:
        for name, parent in self.parents.items():
            if name in self.parent_directories:
                parent.load(self.parent_directories[name])
            else:
                parent.checkpoint_directory = (
                    self.checkpoint_directory and self.checkpoint_directory / _PARENTS_DIRECTORY / name
                )
                parent.fit(fit.parents[name], stop.parents[name])
        self.child.checkpoint_directory = self.checkpoint_directory
        self.child.fit(
            *(
                replace(examples, inputs=self._add_parent_forecasts(examples.inputs), parents={})
                for examples in (fit, stop)
            )
        )
        self.training_log = self.child.training_log
        self.importances = self.child.importances
        cutoff_dates = (model.pretrained_until for model in (self.child, *self.parents.values()))
        self.pretrained_until = max(filter(None, cutoff_dates), default=None)

    def predict(self, inputs: Inputs) -> Forecast:
        return self.child.predict(self._add_parent_forecasts(inputs))

    def _add_parent_forecasts(self, inputs: Inputs) -> Inputs:
        forecasts = {name: parent.predict(inputs.for_parents[name]) for name, parent in self.parents.items()}
        return replace(inputs, parents=forecasts, for_parents={})

    def save(self, folder: Path) -> None:
        self.child.save(folder)
        for name, parent in self.parents.items():
            parent_directory = folder / _PARENTS_DIRECTORY / name
            if name in self.parent_directories:
                # A stored fit also contains tables, a log and a block record, which `load` does not need.
                shutil.copytree(
                    self.parent_directories[name],
                    parent_directory,
                    ignore=shutil.ignore_patterns("*.parquet", "log", "block.json"),
                )
            else:
                parent_directory.mkdir(parents=True)
                parent.save(parent_directory)

    def load(self, folder: Path) -> None:
        self.child.load(folder)
        self.parent_directories = {name: folder / _PARENTS_DIRECTORY / name for name in self.parents}
        for name, parent in self.parents.items():
            parent.load(self.parent_directories[name])
