"""The model interface, shared by built-in models and plugins: `Model`, its inputs and its forecasts."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from types import MappingProxyType
from typing import ClassVar

import numpy as np
from pydantic import BaseModel, ConfigDict

from purgeline.ml.arrays import Bools, Floats, Ints
from purgeline.ml.backbones.hub import BackboneHub
from purgeline.ml.backbones.tokens import Tokens
from purgeline.ml.distributions.steps import Steps
from purgeline.ml.models.sequences import Branch


class Params(BaseModel):
    """Base class of the hyperparameters that a model accepts under `params:`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


@dataclass(frozen=True)
class Task:
    """A forecasting task: the label `target` of type `kind`, its `horizons` in bars, and the quantile `levels`."""

    target: str
    kind: str
    horizons: tuple[int, ...]
    levels: tuple[float, ...]
    bars_per_day: int = 96
    seed: int = 0
    device: str = "auto"


@dataclass(frozen=True)
class Needs:
    """The inputs that a model requires. It receives no others, and is rejected before training if any is missing.

    `learns`: whether it gets the study's features. `features`: additional features, by name.
    `tokens`: whether it reads the embedding store. `kinds`: the kinds of label that it can forecast.
    `labels`: additional training labels, as a mapping of name to kind.
    `history`: the lookback, in bars, of the past outcomes that `predict` receives for each row.
    `sequences`: windows of past bars, among `fine`, `medium` and `coarse`.
    `parents`: other models of the study, fitted on the same rows first, whose forecasts it reads.
    `backbones`: pretrained weights that it loads, by their names on the hub. The lock pins their revisions.
    """

    learns: bool = True
    features: tuple[str, ...] = ()
    tokens: bool = False
    kinds: tuple[str, ...] = ("return",)
    labels: Mapping[str, str] = field(default_factory=dict)
    history: int = 0
    sequences: tuple[str, ...] = ()
    parents: tuple[str, ...] = ()
    backbones: tuple[str, ...] = ()


@dataclass(frozen=True)
class Inputs:
    """The data available at each forecast origin. Rows are sorted by symbol, then by origin.

    `symbol` (rows,) indexes `symbols`. `origin` (rows,) is in microseconds since 1970, UTC.
    `features` (rows, names) is float32, and NaN where a feature is undefined.
    `parents` holds each parent model's forecast for these rows. `for_parents` holds the parents' own inputs, which
    are removed before the child model is called.
    """

    symbols: tuple[str, ...]
    symbol: Ints
    origin: Ints
    names: tuple[str, ...]
    features: Floats
    tokens: Tokens | None = None
    history: "History | None" = None
    sequences: Mapping[str, Branch] = field(default_factory=dict)
    parents: Mapping[str, "Forecast"] = field(default_factory=dict)
    for_parents: Mapping[str, "Inputs"] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.origin)

    def __getitem__(self, rows: Ints | Bools | slice) -> "Inputs":
        tokens = None if self.tokens is None else self.tokens[rows]
        history = self.history and replace(self.history, first=self.history.first[rows], stop=self.history.stop[rows])
        keys = self.symbols, self.symbol[rows], self.origin[rows]
        sequences = {name: branch[rows] for name, branch in self.sequences.items()}
        parents = {name: forecast[rows] for name, forecast in self.parents.items()}
        for_parents = {name: inputs[rows] for name, inputs in self.for_parents.items()}
        return Inputs(*keys, self.names, self.features[rows], tokens, history, sequences, parents, for_parents)

    def feature(self, name: str) -> Floats:
        """Return the values of the feature `name`, with shape (rows,)."""
        return self.features[:, self.names.index(name)]


@dataclass(frozen=True)
class History:
    """Past origins with their `target`, of shape (past rows, horizons), which is NaN where unknown.

    At horizon h, row i may use only the past rows `first[i]:stop[i, h]`: those of the same symbol, within the lookback,
    whose outcome was known at its origin. The causality audit rejects a model that reads others.
    """

    inputs: Inputs
    target: Floats
    first: Ints
    stop: Ints

    def sum_over_window(self, values: Floats) -> Floats:
        """Sum `values` (past rows, horizons, ...) over each row's permitted window, treating NaN as 0.

        The result has shape (rows, horizons, ...).
        """
        cumulative_sums = np.concatenate(
            [np.zeros((1, *values.shape[1:])), np.nancumsum(values, axis=0, dtype=np.float64)]
        )
        sums: Floats = cumulative_sums[self.stop, np.arange(self.stop.shape[1])] - cumulative_sums[self.first]
        return sums


@dataclass(frozen=True)
class Examples:
    """Inputs with their outcomes. `target` and each of `labels` have shape (rows, horizons), with NaN if unknown.

    Every row has a target for at least one horizon. An outcome that a label's filter excludes is NaN. `parents` holds
    each parent model's training rows, at its own stride, and is cleared before the child model is called.
    """

    inputs: Inputs
    target: Floats
    labels: Mapping[str, Floats] = field(default_factory=dict)
    parents: Mapping[str, "Examples"] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: Ints | Bools | slice) -> "Examples":
        labels = {name: values[rows] for name, values in self.labels.items()}
        return Examples(self.inputs[rows], self.target[rows], labels, self.parents)


@dataclass(frozen=True)
class Forecast:
    """Any of: `point` and `p_up` (rows, horizons), and `quantiles` (rows, horizons, levels), in the target's unit.

    A model whose target is a path sets `steps` instead.
    """

    point: Floats | None = None
    quantiles: Floats | None = None
    p_up: Floats | None = None
    steps: Steps | None = None

    def __getitem__(self, rows: Ints | Bools | slice) -> "Forecast":
        return Forecast(**{name: values[rows] for name, values in vars(self).items() if values is not None})


class Model(ABC):
    """A forecasting model, fitted once per fold. A row's forecast must depend only on that row's inputs.

    To declare a subclass's hyperparameters, set `params_type` to a subclass of `Params`.
    """

    # The permanent name of the type in users' records. It never changes, even if the class is renamed or moved.
    type_id: ClassVar[str]
    # Raised when the same params and rows give other forecasts. The model then counts as a new trial.
    behavior_version: ClassVar[int] = 1
    # Raised when `load` can no longer read what `save` wrote before.
    weights_format: ClassVar[int] = 1
    params_type: ClassVar[type[Params]] = Params
    # One entry for each epoch or round, for the report and MLflow: `step`, and any losses.
    training_log: Sequence[Mapping[str, float]] = ()
    # Optional feature importances of the fitted model, in any unit.
    importances: Mapping[str, float] = MappingProxyType({})
    # Set before `fit` to a directory that survives a crash. A later fit on the same rows resumes from the checkpoints
    # in it.
    checkpoint_directory: Path | None = None
    # Set before `fit` and `load`: the source of pretrained weights.
    hub: BackboneHub | None = None
    # Set before `fit`: the pinned revision of each of its `backbones`.
    revisions: Mapping[str, str] = MappingProxyType({})
    # The training cutoff of its pretrained weights, set by `fit` and `load`. Scores before it are flagged.
    pretrained_until: date | None = None
    # Whether it computes on `task.device`. If so, a cluster runs it on a worker with a GPU.
    on_device: ClassVar[bool] = False

    def __init__(self, params: Params, task: Task) -> None:
        self.params = params
        self.task = task

    @classmethod
    def get_behavior_version(cls, task: Task, symbol_count: int) -> int:
        """Return the version for `task` on `symbol_count` symbols. An override keeps an earlier, equivalent one."""
        return cls.behavior_version

    def needs(self) -> Needs:
        """Return the inputs that the model requires."""
        return Needs()

    @abstractmethod
    def fit(self, fit: Examples, stop: Examples) -> None:
        """Train on the `fit` rows. The `stop` rows follow them in time, and are for early stopping and calibration."""

    @abstractmethod
    def predict(self, inputs: Inputs) -> Forecast: ...

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write everything that `load` needs to `folder`, in a format other than pickle."""

    @abstractmethod
    def load(self, folder: Path) -> None: ...


class ArrayModel(Model):
    """A model whose fitted state is the named arrays in `state`, saved as safetensors."""

    state: dict[str, Floats]

    def save(self, folder: Path) -> None:
        from safetensors.numpy import save_file

        save_file(
            {name: np.ascontiguousarray(array) for name, array in self.state.items()}, folder / "model.safetensors"
        )

    def load(self, folder: Path) -> None:
        from safetensors.numpy import load_file

        self.state = load_file(folder / "model.safetensors")
