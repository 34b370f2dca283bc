"""The export bundle of a model: its files, fitted arrays, usage instructions and a test batch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from purgeline.ml.arrays import Floats
from purgeline.ml.errors import ModelError
from purgeline.ml.models.contract import ArrayModel, Inputs, Model
from purgeline.ml.models.direction.rules import Majority
from purgeline.ml.models.neural import WEIGHT_KEY_PREFIX, NeuralModel
from purgeline.ml.models.quantile.adaptive import AdaptiveHead
from purgeline.ml.models.quantile.boosted import BoostedQuantiles
from purgeline.ml.models.quantile.head import QuantileHeadModel
from purgeline.ml.models.quantile.marginal import Marginal
from purgeline.ml.models.quantile.probes import MlpProbe, RidgeProbe
from purgeline.ml.models.quantile.regime_table import RegimeTable
from purgeline.ml.models.quantile.zero_shot import ZeroShot
from purgeline.ml.models.scaling import CLIP_LIMIT

ONNX_FILE_NAME = "model.onnx"
_SCALING_USAGE = (
    f"A scaler's rows are a centre and a spread: clip (value - centre) / spread to ±{CLIP_LIMIT:g}; missing gives 0."
)
_HEAD_USAGE = (
    f"Run {ONNX_FILE_NAME} on raw values, NaN where missing. It scales them itself, "
    "and gives the quantiles as (rows, horizons, "
    "levels). `statistics` are each window's mean over its standard deviation, then the log of that deviation in bps."
)
_COLUMNS_USAGE = "`columns` are the features, then each readout of each scale."
_SYMBOL_USAGE = (
    "If `state` has `symbol_<name>`, use its entry at the symbol's index in `symbols` instead of `<name>`, "
    "which is pooled over all symbols."
)
_USAGE_BY_MODEL: dict[type[Model], str] = {
    Majority: f"`p_up` is (horizons,), whatever the inputs. {_SYMBOL_USAGE}",
    Marginal: f"`quantiles` is (horizons, levels), whatever the inputs. {_SYMBOL_USAGE}",
    RegimeTable: (
        "Round the feature to float32, and count the `edges` at or below it. That row of `table` holds the quantiles "
        "as (horizons, levels). A missing feature takes the last row."
    ),
    QuantileHeadModel: _HEAD_USAGE,
    AdaptiveHead: (
        f"{_HEAD_USAGE} The graph leaves out the conformal recalibration, which needs the outcomes of "
        "the last `conformal_days`: these are the quantiles before it."
    ),
    RidgeProbe: f"{_COLUMNS_USAGE} Scale them, append a 1, multiply by `weights` and add `centre`. {_SCALING_USAGE}",
    MlpProbe: (
        f"{_COLUMNS_USAGE} Run {ONNX_FILE_NAME} on them raw, NaN where missing. "
        "It gives the forecast as (rows, horizons)."
    ),
    BoostedQuantiles: "Each file is a LightGBM model of one horizon and level, and forecasts in basis points.",
}


@dataclass(frozen=True)
class ExportBundle:
    """`outputs` are expected for `inputs`. `forecast` is the full model's output, of which a graph may be a part."""

    usage: str
    state: Mapping[str, Floats]
    inputs: Mapping[str, Floats]
    outputs: Mapping[str, Floats]
    features: Floats
    forecast: Mapping[str, Floats]


def write_export_bundle(model: Model, inputs: Inputs, output_directory: Path) -> ExportBundle:
    """Export `model` to `output_directory`, and return its bundle with `inputs` as the test batch.

    A network is written as ONNX, and a model that is not plain arrays in its native format. Every feature of the last
    row is set to NaN, because runtimes most often differ on missing values. Raises `ModelError` for a zero-shot model.
    """
    if isinstance(model, ZeroShot):
        raise ModelError("A zero-shot model uses the backbone's native forecast, so there is nothing to export.")
    features = inputs.features.copy()
    features[-1] = np.nan
    inputs = replace(inputs, features=features)
    forecast = {name: values for name, values in vars(model.predict(inputs)).items() if isinstance(values, np.ndarray)}
    example_inputs = {"features": features}
    outputs = forecast
    state = model.state if isinstance(model, ArrayModel) else {}
    usage = f"`state` holds all that {type(model).__name__} fitted. {_SCALING_USAGE}"
    if isinstance(model, NeuralModel):
        from purgeline.ml.export.graph import ONNX_OUTPUT_NAME, write_onnx_graph

        example_inputs, output = write_onnx_graph(model, inputs, output_directory / ONNX_FILE_NAME)
        outputs = {ONNX_OUTPUT_NAME: output}
        state = {name: array for name, array in state.items() if not name.startswith(WEIGHT_KEY_PREFIX)}
        usage = (
            f"{ONNX_FILE_NAME} is the network alone, and `state` holds what comes before and after it. {_SCALING_USAGE}"
        )
    elif isinstance(model, RidgeProbe):
        example_inputs = {"columns": model.params.build_input_matrix(inputs)}
    elif not isinstance(model, ArrayModel):
        model.save(output_directory)
        usage = "The other files are the model in its own format."
    return ExportBundle(_USAGE_BY_MODEL.get(type(model), usage), state, example_inputs, outputs, features, forecast)
