"""Rule-based direction baselines: the majority class and short-term reversal."""

import numpy as np
from pydantic import Field

from purgeline.ml.arrays import Floats
from purgeline.ml.errors import ModelError
from purgeline.ml.models.contract import ArrayModel, Examples, Forecast, Inputs, Needs, Params
from purgeline.ml.models.direction.binary_labels import SIGNED_LABEL_KINDS, binarize_direction, compute_up_fraction
from purgeline.ml.models.per_symbol import PerSymbolModel

_MIN_EDGE = 1e-3


class Majority(PerSymbolModel):
    """Always predicts the direction that was more common in the symbol's training rows."""

    type_id = "purgeline.ml.models.direction.rules.Majority"

    def needs(self) -> Needs:
        return Needs(learns=False, kinds=SIGNED_LABEL_KINDS)

    def fit(self, fit: Examples, stop: Examples) -> None:
        up = binarize_direction(np.concatenate([fit.target, stop.target]))
        self.state = {"p_up": compute_up_fraction(up)}
        self.fit_symbol_constants("p_up", lambda outcomes: np.nanmean(outcomes, axis=0), up, fit, stop)

    def predict(self, inputs: Inputs) -> Forecast:
        return Forecast(p_up=self.get_constants("p_up", inputs.symbol))


class ReversalParams(Params):
    feature: str = Field("half-hour-return", description="The trailing return whose reversal is predicted")


class Reversal(ArrayModel):
    """Predicts the opposite sign of the trailing return, or the majority class where that is zero or missing.

    Its confidence is its hit rate in training, floored just above 0.5 so that it never becomes a momentum rule.
    """

    type_id = "purgeline.ml.models.direction.rules.Reversal"
    params_type = ReversalParams
    params: ReversalParams

    def needs(self) -> Needs:
        return Needs(learns=False, features=(self.params.feature,), kinds=SIGNED_LABEL_KINDS)

    def fit(self, fit: Examples, stop: Examples) -> None:
        up = binarize_direction(np.concatenate([fit.target, stop.target]))
        agreement = np.concatenate([self._compute_signal(fit.inputs), self._compute_signal(stop.inputs)]) * (2 * up - 1)
        edge = np.nansum(agreement, axis=0) / np.maximum(np.nansum(np.abs(agreement), axis=0), 1) / 2
        self.state = {"p_up": compute_up_fraction(up), "edge": np.maximum(edge, _MIN_EDGE)}

    def predict(self, inputs: Inputs) -> Forecast:
        signal = self._compute_signal(inputs)
        return Forecast(p_up=np.where(signal == 0, self.state["p_up"], 0.5 + signal * self.state["edge"]))

    def _compute_signal(self, inputs: Inputs) -> Floats:
        """Return the signal for each row, with shape (rows, 1): 1 for up, -1 for down and 0 for none."""
        if len(inputs.names) != 1:
            raise ModelError(
                f"The reversal rule reads one feature, but `feature: {self.params.feature}` has {len(inputs.names)}."
            )
        return -np.sign(np.nan_to_num(inputs.features))
