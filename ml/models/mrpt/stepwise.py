"""Base class of the networks that forecast each step's distribution as a correction of a base distribution."""

from abc import abstractmethod
from typing import TYPE_CHECKING, cast

import numpy as np

from purgeline.ml.arrays import Floats
from purgeline.ml.distributions.steps import Steps
from purgeline.ml.errors import ModelError
from purgeline.ml.hardware import can_compile, get_fastest_precision
from purgeline.ml.models.contract import Examples, Forecast, Inputs, Needs
from purgeline.ml.models.mrpt.layout import BranchLayout, PathNetworkLayout
from purgeline.ml.models.mrpt.params import PathNetworkParams
from purgeline.ml.models.mrpt.sampling import SAMPLE_WEIGHT_LABEL, sample_by_recency
from purgeline.ml.models.neural import NeuralModel, hash_symbols
from purgeline.ml.models.paths.inputs import (
    CALENDAR_FEATURE_SET,
    GLOBAL_FEATURE_NAMES,
    GLOBAL_FEATURE_SET,
    PATH_LABEL_KINDS,
    build_step_calendar,
    get_origin_scale,
)
from purgeline.ml.models.scaling import apply_scaler, fit_scaler
from purgeline.ml.training.config import ExecutionOptions

if TYPE_CHECKING:
    from purgeline.ml.networks.paths.network import PathNetwork
    from purgeline.ml.training.network import BatchSource, TrainableNetwork

# Without a parent, the base is a Student-t with these degrees of freedom and the trailing variance.
_DEFAULT_DF = 5.0
# A normal parent's infinite degrees of freedom are capped at this value, so that training can change them.
_MAX_DF = 100.0
# Compilation takes a minute or two, and breaks even at about this many rows, summed over all epochs.
_MIN_ROWS_TO_COMPILE = 2_000_000
_CALIBRATION_ROWS = 1024
_FIT_TO_STOP_RATIO = 3


def get_global_statistics(inputs: Inputs) -> Floats:
    """Return the global statistics of each origin, with shape (rows, statistics)."""
    return np.column_stack([inputs.feature(name) for name in GLOBAL_FEATURE_NAMES])


def get_parent_steps(inputs: Inputs, parent: str) -> Steps:
    """Return the per-step forecast of the model `parent`. Raises `ModelError` if it is not a path model."""
    if (steps := inputs.parents[parent].steps) is None:
        raise ModelError(f"`parent: {parent}` forecasts no path. Name a path model, such as seasonal-har.")
    return steps


class StepwiseModel(NeuralModel):
    """A network that shifts and rescales a base distribution for each step of a path."""

    params: PathNetworkParams

    @property
    def branches(self) -> tuple[str, ...]:
        return ("fine",)

    @property
    def layout(self) -> PathNetworkLayout:
        return PathNetworkLayout.from_array(self.state["layout"])

    @property
    @abstractmethod
    def micro_batch_size(self) -> int:
        """The micro-batch size at which two threads train fastest. A larger one does not fit in the CPU cache."""

    def needs(self) -> Needs:
        parents = (self.params.parent,) if self.params.parent else ()
        return Needs(
            learns=False,
            features=(GLOBAL_FEATURE_SET, CALENDAR_FEATURE_SET),
            kinds=PATH_LABEL_KINDS,
            sequences=self.branches,
            parents=parents,
        )

    def fit_preprocessing(self, fit: Examples) -> dict[str, Floats]:
        inputs = fit.inputs
        step_count = fit.target.shape[1]
        symbols = np.unique(hash_symbols(inputs))
        branches = {name: inputs.sequences[name] for name in self.branches}
        layout = PathNetworkLayout(
            branches={
                name: BranchLayout(columns=branch.names, length=branch.length, bucket=branch.bucket)
                for name, branch in branches.items()
            },
            statistics=len(GLOBAL_FEATURE_NAMES),
            summaries=self.params.summaries,
            steps=step_count,
            bars_per_day=self.task.bars_per_day,
            symbols=len(symbols),
            usual_df=float(np.median(self._compute_base_distribution(inputs, step_count).df)),
        )
        return {
            "layout": layout.to_array(),
            "scaler": fit_scaler(get_global_statistics(inputs)),
            "symbols": 1.0 * symbols,
        }

    def build_input_arrays(self, inputs: Inputs) -> dict[str, Floats]:
        step_count = self.layout.steps
        bars_per_day = self.task.bars_per_day
        scale = get_origin_scale(inputs, bars_per_day)
        base = self._compute_base_distribution(inputs, step_count)
        calendar = build_step_calendar(inputs, step_count, bars_per_day)
        keys = hash_symbols(inputs)
        training_keys = self.state["symbols"]
        float_arrays = {
            "scale": scale,
            "statistics": apply_scaler(get_global_statistics(inputs), self.state["scaler"]),
            "level": np.log(base.scale / scale[:, None]),
            "df": base.df,
        }
        return (
            {name: values.astype(np.float32) for name, values in float_arrays.items()}
            | {name: getattr(calendar, name).astype(np.int16) for name in ("since_open", "to_close", "weekday")}
            | {"symbol": np.where(np.isin(keys, training_keys), 1 + np.searchsorted(training_keys, keys), 0)}
        )

    def build_targets(self, examples: Examples) -> dict[str, Floats]:
        base = self._compute_base_distribution(examples.inputs, self.layout.steps)
        targets = {
            "target": (examples.target - base.mu) / base.scale,
            SAMPLE_WEIGHT_LABEL: examples.labels.get(SAMPLE_WEIGHT_LABEL),
        }
        return {name: values.astype(np.float32) for name, values in targets.items() if values is not None}

    def fit(self, fit: Examples, stop: Examples) -> None:
        max_rows = self.params.most_rows
        self.fit_on_sample(
            sample_by_recency(fit, max_rows, self.params.half_life),
            sample_by_recency(stop, max_rows and max_rows // _FIT_TO_STOP_RATIO, None),
        )

    def fit_on_sample(self, fit: Examples, stop: Examples) -> None:
        """Train on `fit` and `stop`, which are already subsampled."""
        super().fit(fit, stop)

    def initialize_network(self, fit: Examples) -> "TrainableNetwork":
        import torch

        network = self.build_network()
        sample = fit.inputs[:: -(-len(fit) // _CALIBRATION_ROWS)]
        cast("PathNetwork", network).calibrate_summaries(
            self.build_batch_source(sample, self.build_input_arrays(sample), "cpu")[torch.arange(len(sample))]
        )
        return network

    def build_batch_source(self, inputs: Inputs, arrays: dict[str, Floats], device: str) -> "BatchSource":
        from purgeline.ml.training.windows import WindowBatchSource

        branches = {name: inputs.sequences[name] for name in self.branches}
        return WindowBatchSource(super().build_batch_source(inputs, arrays, device), branches, device)

    def get_execution_options(self, device: str, row_count: int) -> ExecutionOptions:
        import torch

        params = self.params
        if params.compile and not can_compile(device):
            raise ModelError("`compile: true` needs g++ on a CPU, or Triton and a C compiler on CUDA. Remove it.")
        should_compile = device == "cuda" and row_count * params.epochs >= _MIN_ROWS_TO_COMPILE and can_compile(device)
        return ExecutionOptions(
            get_fastest_precision(device) if params.precision == "auto" else params.precision,
            should_compile if params.compile is None else params.compile,
            self.micro_batch_size * max(1, torch.get_num_threads() // 2) if device == "cpu" else None,
        )

    def get_inference_batch_size(self, device: str) -> int:
        return max(1, self.micro_batch_size // 2) if device == "cpu" else 128

    def predict(self, inputs: Inputs) -> Forecast:
        outputs = self.compute_network_outputs(inputs)
        base = self._compute_base_distribution(inputs, self.layout.steps)
        knots = base.mu[..., None] + base.scale[..., None] * outputs[..., 3:] if outputs.shape[-1] > 3 else None
        return Forecast(
            steps=Steps(base.mu + base.scale * outputs[..., 0], base.scale * outputs[..., 1], outputs[..., 2], knots)
        )

    def _compute_base_distribution(self, inputs: Inputs, step_count: int) -> Steps:
        """Return the base distribution: the parent's forecast, or else a Student-t at the trailing scale."""
        if self.params.parent:
            parent = get_parent_steps(inputs, self.params.parent)
            return Steps(parent.mu, parent.scale, np.minimum(parent.df, _MAX_DF))
        scale = np.sqrt(1 - 2 / _DEFAULT_DF) * get_origin_scale(inputs, self.task.bars_per_day)[:, None]
        return Steps(
            *(np.broadcast_to(parameter, (len(inputs), step_count)) for parameter in (0.0, scale, _DEFAULT_DF))
        )
