"""The quantile head: a small network that is initialized to a base distribution and learns a correction to it."""

from typing import TYPE_CHECKING

import numpy as np

from purgeline.ml.arrays import Floats
from purgeline.ml.distributions.levels import has_middle_median
from purgeline.ml.errors import ModelError
from purgeline.ml.models.contract import Examples, Forecast, Inputs, Needs, Task
from purgeline.ml.models.neural import NeuralModel, compute_recency_weights
from purgeline.ml.models.quantile.head_params import HeadParams
from purgeline.ml.models.quantile.marginal import compute_empirical_quantiles
from purgeline.ml.models.quantile.regime_table import RegimeTableParams, fit_regime_table
from purgeline.ml.models.quantile.zero_shot import interpolate_quantile_levels
from purgeline.ml.models.scaling import apply_scaler, fit_scaler, subsample_for_scaler

if TYPE_CHECKING:
    from purgeline.ml.training.network import BatchSource, TrainableNetwork

_REALIZED_VOLATILITY_LABEL = "log_realized_volatility"
_FUNDING_FEATURE = "funding_rate"


class QuantileHeadModel(NeuralModel):
    """A network that adjusts the marginal or the volatility table, trained on the pinball loss."""

    type_id = "purgeline.ml.models.quantile.head.QuantileHead"
    params_type = HeadParams
    params: HeadParams
    behavior_version = 2

    @classmethod
    def get_behavior_version(cls, task: Task, symbol_count: int) -> int:
        # Version 1 scaled the quantiles about the middle level, whether or not that was the median.
        return 1 if has_middle_median(task.levels) else cls.behavior_version

    @property
    def _uses_volatility(self) -> bool:
        return self.params.base == "vol-table" or self.params.scaling == "volatility"

    @property
    def _uses_attention(self) -> bool:
        return self.params.tokens and self.params.readout == "attention"

    def needs(self) -> Needs:
        params = self.params
        features: tuple[str, ...] = ()
        if self._uses_volatility:
            features += (params.volatility,)
        if params.funding:
            features += ("funding",)
        return Needs(
            learns=params.features,
            features=features,
            tokens=params.tokens or params.statistics,
            kinds=(self.task.kind,),
            labels={_REALIZED_VOLATILITY_LABEL: _REALIZED_VOLATILITY_LABEL} if params.distillation else {},
        )

    def select_feature_columns(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Return the feature `names` that make up the network's `features` input."""
        return tuple(name for name in names if self.params.features or name == _FUNDING_FEATURE)

    def fit_preprocessing(self, fit: Examples) -> dict[str, Floats]:
        sample = self._build_unscaled_arrays(subsample_for_scaler(fit.inputs))
        state = {f"{name}_scaler": fit_scaler(values) for name, values in sample.items() if name != "volatility"}
        if not state:
            raise ModelError("The head's only input is `funding: true`, but the dataset has no `funding:`.")
        if self._uses_attention and fit.inputs.tokens:
            scale_count = len(fit.inputs.tokens.scales)
            (_, token_count, width) = fit.inputs.tokens[:1].load_tokens().shape
            state["token_shape"] = np.array([scale_count, token_count // scale_count, width], np.float64)
        state["unit"] = np.nanstd(fit.target, axis=0)
        target = fit.target / state["unit"]
        if self.params.scaling == "volatility":
            volatility = fit.inputs.feature(self.params.volatility)[:, None]
            # Centred only: a difference of log volatilities is the log of the factor to divide by.
            state["volatility_scaler"] = np.array([fit_scaler(volatility)[0], [1]], np.float32)
            target = target / np.exp(apply_scaler(volatility, state["volatility_scaler"]))
        if self.params.base == "vol-table":
            state |= fit_regime_table(
                fit.inputs.feature(self.params.volatility), target, self.task.levels, RegimeTableParams()
            )
        if not has_middle_median(self.task.levels):
            levels = np.array(self.task.levels)
            state["median_weights"] = interpolate_quantile_levels(np.eye(len(levels)), levels, np.array([0.5]))[:, 0]
        return state | {"marginal": compute_empirical_quantiles(target, self.task.levels)}

    def build_network(self) -> "TrainableNetwork":
        from purgeline.ml.networks.head import HeadNetwork

        return HeadNetwork(self.params, self.state, self.task.levels)

    def build_input_arrays(self, inputs: Inputs) -> dict[str, Floats]:
        return self._build_unscaled_arrays(inputs, pooled=not self._uses_attention)

    def build_batch_source(self, inputs: Inputs, arrays: dict[str, Floats], device: str) -> "BatchSource":
        from purgeline.ml.training.placement import TokenBatchSource

        source = super().build_batch_source(inputs, arrays, device)
        return (
            TokenBatchSource(source, inputs.tokens, device, self.params.place)
            if self._uses_attention and inputs.tokens
            else source
        )

    def build_targets(self, examples: Examples) -> dict[str, Floats]:
        targets = {"target": examples.target, "weight": compute_recency_weights(examples.inputs, self.params.half_life)}
        if self.params.distillation:
            targets["realized"] = examples.labels[_REALIZED_VOLATILITY_LABEL]
        return {name: values.astype(np.float32) for name, values in targets.items()}

    def predict(self, inputs: Inputs) -> Forecast:
        return Forecast(quantiles=self.compute_network_outputs(inputs))

    def _build_unscaled_arrays(self, inputs: Inputs, pooled: bool = True) -> dict[str, Floats]:
        """Return the unscaled input arrays. Pooled tokens are included only if `pooled` is true."""
        params = self.params
        arrays = {}
        if columns := self.select_feature_columns(inputs.names):
            arrays["features"] = inputs.features.take([inputs.names.index(name) for name in columns], axis=1)
        if self._uses_volatility:
            arrays["volatility"] = inputs.feature(params.volatility).copy()
        if params.statistics and inputs.tokens:
            mean, spread = inputs.tokens.statistics.transpose(2, 0, 1)
            spread = np.where(spread > 0, spread, np.nan)
            arrays["statistics"] = np.hstack([mean / spread, np.log(spread)])
        if params.tokens and inputs.tokens and pooled:
            readout = "mean" if params.readout == "attention" else params.readout
            arrays["tokens"] = inputs.tokens.load_readout(readout).reshape(len(inputs), -1)
        return arrays
