"""Zero-shot quantile forecasts of a frozen backbone, read from the embedding store."""

import numpy as np
from scipy.special import ndtri

from purgeline.ml.arrays import Floats
from purgeline.ml.backbones.tokens import Tokens
from purgeline.ml.errors import ModelError
from purgeline.ml.models.contract import ArrayModel, Examples, Forecast, Inputs, Needs
from purgeline.ml.models.quantile.marginal import compute_empirical_quantiles

_BPS = 1e4


class ZeroShot(ArrayModel):
    """The frozen backbone's own forecast, with no training.

    Quantiles of single steps cannot be summed. So each horizon uses the one-step forecast of the window with the
    nearest scale, times the square root of horizon / scale. A row with an empty window gets the pooled marginal.
    """

    type_id = "purgeline.ml.models.quantile.zero_shot.ZeroShot"

    def needs(self) -> Needs:
        return Needs(learns=False, tokens=True)

    def fit(self, fit: Examples, stop: Examples) -> None:
        if len(_get_tokens(fit.inputs[:1]).load_forecast()[0]) < 2:
            raise ModelError("The backbone outputs no forecast. Remove `zero-shot`, or choose a Chronos backbone.")
        target = np.concatenate([fit.target, stop.target])
        self.state = {"quantiles": compute_empirical_quantiles(target, self.task.levels)}

    def predict(self, inputs: Inputs) -> Forecast:
        tokens = _get_tokens(inputs)
        horizons = np.array(self.task.horizons)
        scales = np.array(tokens.scales)
        nearest = np.abs(np.log(horizons[:, None] / scales)).argmin(axis=1)
        levels, step_quantiles = tokens.load_forecast()
        quantiles = (
            interpolate_quantile_levels(np.sort(step_quantiles[:, nearest]), levels, np.array(self.task.levels)) / _BPS
        )
        quantiles *= np.sqrt(horizons / scales[nearest])[:, None]
        return Forecast(quantiles=np.where(tokens.statistics[:, nearest, 1:] > 0, quantiles, self.state["quantiles"]))


def _get_tokens(inputs: Inputs) -> Tokens:
    assert inputs.tokens is not None
    return inputs.tokens


def interpolate_quantile_levels(quantiles: Floats, source_levels: Floats, target_levels: Floats) -> Floats:
    """Interpolate `quantiles` from `source_levels` to `target_levels`, linearly in the normal score.

    It also extrapolates: Chronos-Bolt's levels span only 10% to 90%, and clamping would penalize it.
    """
    upper = np.clip(np.searchsorted(source_levels, target_levels), 1, len(source_levels) - 1)
    fraction = (ndtri(target_levels) - ndtri(source_levels[upper - 1])) / (
        ndtri(source_levels[upper]) - ndtri(source_levels[upper - 1])
    )
    return np.asarray(quantiles[..., upper - 1] + fraction * (quantiles[..., upper] - quantiles[..., upper - 1]))
