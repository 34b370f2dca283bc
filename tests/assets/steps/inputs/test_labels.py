from typing import Literal

import numpy as np
import polars as pl
import pytest

from helpers.builders import build_assets, create_simulated_workspace
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.labels.label import Label
from purgeline.warehouse.labels.registry import LABEL_TYPES
from purgeline.warehouse.labels.returns import ReturnLabel
from purgeline.warehouse.simulation.market import Market


class PriceReturn(ReturnLabel):
    """The log return from the origin's close to `price` of the horizon's last bar."""

    kind = "price_return"
    price: Literal["high", "low"] = "high"

    def compute_outcomes(self, bar_series, indices, horizon):
        return np.log(bar_series[self.price][indices + horizon] / bar_series["close"][indices]), indices + horizon


class ShiftedReturn(Label):
    """A return that ends one bar after the end that it reports."""

    kind = "shifted_return"
    unit = "log return"

    def compute_outcomes(self, bar_series, indices, horizon):
        next_closes = np.append(bar_series["close"][1:], np.nan)
        return np.log(next_closes[indices + horizon] / bar_series["close"][indices]), indices + horizon


class OverrunningReturn(Label):
    """A return that indexes one bar past the horizon."""

    kind = "overrunning_return"
    unit = "log return"

    def compute_outcomes(self, bar_series, indices, horizon):
        return bar_series.compute_log_returns(indices, indices + horizon + 1), indices + horizon


def create_workspace_with_label(root, monkeypatch, label_type):
    monkeypatch.setitem(LABEL_TYPES, label_type.kind, label_type)
    study = {"labels": {"mine": {"kind": label_type.kind}}, "target": "mine", "horizons": [4], "models": ["marginal"]}
    return create_simulated_workspace(root, Market(symbols=1, days=60), **study)


def test_registered_label_is_built_and_forecast(tmp_path, monkeypatch):
    workspace = create_workspace_with_label(tmp_path, monkeypatch, PriceReturn)
    build_assets(workspace, "lab/predictions")
    rows = workspace.sql("""
        SELECT value, ln(last.high / first.close) AS expected FROM lab.labels
        JOIN sim.bars first ON first.ts = origin - INTERVAL 15 MINUTE
        JOIN sim.bars last ON last.ts = origin + INTERVAL 45 MINUTE WHERE target = 'mine'
    """)
    assert rows.height > 1000
    assert rows["value"].to_numpy() == pytest.approx(rows["expected"].to_numpy())
    labels = workspace.table("lab.labels").filter(target="mine")
    forecasts = workspace.table("lab.predictions").filter(model="marginal").join(labels, ["symbol", "origin"])
    assert forecasts.select((pl.col("value") < pl.col("q50")).mean()).item() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("label_type", [ShiftedReturn, OverrunningReturn])
def test_label_that_reads_past_its_horizon_is_refused_by_name(tmp_path, monkeypatch, label_type):
    workspace = create_workspace_with_label(tmp_path, monkeypatch, label_type)
    with pytest.raises(DataError, match="label mine reads past its"):
        build_assets(workspace, "lab/labels")
