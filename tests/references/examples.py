"""Examples with a known distribution, for testing the quantile models."""

from dataclasses import replace

import numpy as np

from purgeline.ml.backbones.tokens import Tokens, write_tokens
from purgeline.ml.models.contract import Examples, Inputs, Task

LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
TASK = Task("return", "return", (1, 4), LEVELS, device="cpu")
QUARTER_HOUR = 900_000_000


def make_heteroskedastic_examples(row_count, seed, names=("volatility_96", "noise")):
    """Return normal returns whose standard deviation is exp(first feature), doubled at the second horizon."""
    rng = np.random.default_rng(seed)
    features = np.column_stack([rng.normal(-6, 0.6, row_count), rng.standard_normal(row_count)]).astype(np.float32)
    deviation = np.exp(features[:, :1]) * [1, 2]
    inputs = Inputs(
        ("A",), np.zeros(row_count, int), QUARTER_HOUR * np.arange(row_count), names, features[:, : len(names)]
    )
    realized = np.log(deviation) + 0.2 * rng.standard_normal((row_count, 2))
    return Examples(inputs, deviation * rng.standard_normal((row_count, 2)), {"log_realized_volatility": realized})


def write_token_store(directory, tokens, windows, forecast=None, levels=()):
    """Write `tokens` (windows, patches, width) to `directory`, and return a view of the (rows, 3) `windows`."""
    directory.mkdir(parents=True, exist_ok=True)
    forecast = np.zeros((len(tokens), 0)) if forecast is None else forecast
    write_tokens(directory, len(tokens), levels, [(tokens.astype(np.float16), forecast.astype(np.float32))])
    statistics = np.ones((len(windows), 3, 2), np.float32)
    return Tokens((directory,), np.zeros(len(windows), int), windows, windows, statistics, (1, 4, 16))


def move_signal_to_tokens(examples, directory, patch_index=-1):
    """Return `examples` with no features, and with the volatility encoded in one patch of the finest scale."""
    row_count = len(examples)
    tokens = np.random.default_rng(row_count).standard_normal((row_count + 2, 6, 4))
    tokens[:row_count, patch_index, 0] = 3 * (examples.inputs.features[:, 0] + 6)
    windows = np.column_stack([np.arange(row_count), np.full(row_count, row_count), np.full(row_count, row_count + 1)])
    empty = np.zeros((row_count, 0), np.float32)
    inputs = replace(examples.inputs, names=(), features=empty, tokens=write_token_store(directory, tokens, windows))
    return replace(examples, inputs=inputs)


def fit_example_model(model_class, fit, stop, task=TASK, **params):
    model = model_class(model_class.params_type(**params), task)
    model.fit(fit, stop)
    return model
