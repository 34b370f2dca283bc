"""The metadata record in a stored fit's directory, and a reader of that directory."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
from pydantic import JsonValue, ValidationError

from purgeline.warehouse.lineage.store_reader import OutdatedLineageError
from purgeline.warehouse.store.file_names import PERCENTILES_FILE
from purgeline.warehouse.store.records import FrozenRecord

_SETTINGS_FILE = "settings.json"


class TaskMetadata(FrozenRecord):
    """The stored form of a model's `Task`."""

    target: str
    kind: str
    horizons: tuple[int, ...]
    levels: tuple[float, ...]
    bars_per_day: int
    seed: int
    device: str


class NeedsMetadata(FrozenRecord):
    """The stored form of a model's `Needs`."""

    learns: bool
    features: tuple[str, ...]
    tokens: bool
    kinds: tuple[str, ...]
    labels: dict[str, str]
    history: int
    sequences: tuple[str, ...]
    parents: tuple[str, ...]
    backbones: tuple[str, ...] = ()


class ModelMetadata(FrozenRecord):
    """The stored description of a model or of one of its ancestors."""

    description: str
    type: str
    params: dict[str, JsonValue]
    task: TaskMetadata
    features: tuple[str, ...]
    needs: NeedsMetadata


class FitMetadata(FrozenRecord):
    """The contents of a fit's `settings.json`.

    `family` holds the model and its ancestors by name. `memory_budget` is written only for a model that reads tokens,
    and `parents`, the configuration of each parent, only for a model that has any.
    """

    name: str
    type: str
    params: dict[str, JsonValue]
    task: TaskMetadata
    features: tuple[str, ...]
    fit_stride: int
    memory_budget: int | None = None
    parents: dict[str, JsonValue] | None = None
    family: dict[str, ModelMetadata]
    universe: tuple[str, ...]

    @classmethod
    def read(cls, fit_directory: Path) -> FitMetadata:
        return cls.model_validate_json((fit_directory / _SETTINGS_FILE).read_bytes())

    def write(self, fit_directory: Path) -> None:
        (fit_directory / _SETTINGS_FILE).write_bytes(self.model_dump_json(indent=2, exclude_unset=True).encode())


@dataclass(frozen=True)
class StoredFit:
    """A fit on disk. `row_counts` is keyed by role, and `parent_fits` holds the parents that are stored separately."""

    directory: Path
    version: str
    row_counts: Mapping[str, int]
    parent_fits: tuple[StoredFit, ...] = ()

    @cached_property
    def metadata(self) -> FitMetadata:
        try:
            return FitMetadata.read(self.directory)
        except FileNotFoundError, ValidationError:
            raise OutdatedLineageError(f"The fit {self.version}") from None

    @property
    def model_metadata(self) -> ModelMetadata:
        return self.metadata.family[self.metadata.name]

    @cached_property
    def features(self) -> list[str]:
        """The feature names of the model and its ancestors."""
        return list(dict.fromkeys(name for member in self.metadata.family.values() for name in member.features))

    @cached_property
    def percentiles(self) -> dict[str, pl.Series]:
        """The training percentiles of each feature. This fit's take precedence over those of its ancestors."""
        parent_percentiles = {
            name: column for parent_fit in self.parent_fits for name, column in parent_fit.percentiles.items()
        }
        return parent_percentiles | pl.read_ipc((self.directory / PERCENTILES_FILE).read_bytes()).to_dict()

    def compute_percentile(self, feature: str, value: float | None) -> tuple[float | None, bool]:
        """Return the training percentile (0 to 100) of `value` for `feature`, and whether it is out of the training
        range.

        Ties get their midrank. The result is (None, False) if `value` is None or `feature` has no percentiles.
        """
        if (
            value is None
            or feature not in self.percentiles
            or np.isnan(cut_points := self.percentiles[feature].to_numpy())[0]
        ):
            return None, False
        left_index = np.searchsorted(cut_points, value, "left")
        right_index = np.searchsorted(cut_points, value, "right")
        percentile = (
            (left_index + right_index - 1) / 2
            if left_index < right_index
            else np.interp(value, cut_points, np.arange(len(cut_points)))
        )
        return round(float(percentile), 1), not cut_points[0] <= value <= cut_points[-1]
