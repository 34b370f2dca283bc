"""A forecast kind that is defined here and added with one registry entry runs through a study."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest

from helpers.builders import build_assets, create_plugin_workspace
from purgeline.assets.model_io.forecast_tables import forecast_to_rows, validate_shape
from purgeline.assets.model_io.kinds.forecast_kind import ForecastKind, Scorer
from purgeline.assets.model_io.kinds.kind_registry import FORECAST_KINDS
from purgeline.assets.study.trading_days import make_day_bootstrap
from purgeline.ml.models.contract import Forecast
from purgeline.ml.scores.bootstrap import Score
from purgeline.warehouse.arrays import TIME
from purgeline.warehouse.contracts.contract import TableContract
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.simulation.market import Market
from purgeline.warehouse.store.code_version import find_imported_modules
from purgeline.workspace.graph import WorkspaceGraph

PLUGIN = """
from types import SimpleNamespace

@purgeline.model("bound")
class Bound(purgeline.Model):
    def needs(self): return purgeline.Needs(learns=False, kinds=("high_excursion",))
    def fit(self, fit, stop): pass
    def save(self, directory): pass
    def load(self, directory): pass
    def predict(self, inputs): return SimpleNamespace(upper=np.tile({bounds}, (len(inputs), 1)))
"""


@dataclass(frozen=True)
class BoundForecast(Forecast):
    upper: np.ndarray | None = None


@dataclass(frozen=True)
class BoundScorer(Scorer):
    breaches: np.ndarray

    def compute_scores(self, row_indices, brief):
        bootstrap = make_day_bootstrap(self.study, self.origins["origin"].gather(row_indices))
        for index, horizon in enumerate(self.model.task.horizons):
            breaches = self.breaches[row_indices, index]
            is_known = np.isfinite(breaches)
            rate = bootstrap.compute_sum(breaches) / bootstrap.compute_sum(is_known.astype(float))
            yield self.model.task.target, horizon, Score("breach_rate", index, rate, int(is_known.sum()))

    def get_row_losses(self, loss):
        return None


class BoundKind(ForecastKind):
    """An upper bound at each horizon."""

    table = "bounds"
    index_column = "horizon"

    def validate(self, forecast, row_count, model):
        shape = {"rows": row_count, "horizons": len(model.task.horizons)}
        return BoundForecast(upper=validate_shape(forecast.upper, shape, model.name, "upper"))

    def to_table(self, loader, model, origins, forecast):
        rows = forecast_to_rows(origins, Forecast(point=forecast.upper), model.task, model.name)[0]
        return {"predictions": rows, self.table: rows.drop("target").rename({"point": "upper"})}, 0

    def from_table(self, rows, model, keys):
        rows = rows.sort(*keys, "horizon")
        horizon_count = len(model.task.horizons)
        upper = rows["upper"].to_numpy().reshape(-1, horizon_count)
        return rows.select(keys).gather_every(horizon_count), BoundForecast(upper=upper)

    def contract(self, study, rows, roles):
        columns = {"model": pl.String, "fold": pl.Int32, "role": pl.String, "symbol": pl.String, "origin": TIME}
        return TableContract(
            columns | {"horizon": pl.Int32, "upper": pl.Float64},
            keys=["model", "symbol", "origin", "horizon"],
            rules={"a bound is positive": pl.col("upper") > 0},
        )

    def score(self, loader, origins, forecasts, target_stds):
        study = loader.tables.study
        scorers = {}
        for name in target_stds:
            model = study.models[name]
            truth = loader.load_outcomes(origins, model.task.target)
            breaches = np.where(np.isnan(truth), np.nan, truth > forecasts[name].upper)
            scorers[name] = BoundScorer(study, model, origins, breaches)
        return scorers


def create_bound_workspace(root, monkeypatch, bounds):
    monkeypatch.setitem(FORECAST_KINDS, "high_excursion", BoundKind())
    return create_plugin_workspace(
        root,
        PLUGIN.format(bounds=bounds),
        market=Market(days=60, symbols=1),
        horizons=[1, 4],
        labels={"high_excursion": {}},
        models=[{"name": "bound", "type": "bound", "target": "high_excursion"}],
    )


def test_a_registered_kind_is_stored_and_scored_on_validation_and_holdout_rows(tmp_path, monkeypatch):
    workspace = create_bound_workspace(tmp_path, monkeypatch, [0.002, 0.004])
    build_assets(workspace, "lab/metrics")
    graph = WorkspaceGraph(tmp_path)
    graph.get_study_steps("lab").evaluation.holdout.open_holdout(graph.context, "bound", "a test", again=False)
    build_assets(workspace, "lab/holdout")
    assert workspace.sql("SELECT DISTINCT horizon, upper FROM lab.bounds ORDER BY 1").rows() == [(1, 0.002), (4, 0.004)]
    actual = workspace.sql("""
        SELECT role, horizon, value FROM lab.metrics
        WHERE model = 'bound' AND metric = 'breach_rate' AND fold IS NULL AND slice IS NULL ORDER BY 1, 2""")
    assert actual["role"].to_list() == ["holdout", "holdout", "validation", "validation"]
    expected = workspace.sql("""
        SELECT avg((value > upper)::INT) AS rate FROM lab.bounds JOIN lab.labels USING (symbol, origin, horizon)
        WHERE target = 'high_excursion' AND role = 'validation' GROUP BY horizon ORDER BY horizon""")["rate"]
    assert expected.is_between(0, 1, closed="none").all()
    assert actual.filter(role="validation")["value"].to_list() == pytest.approx(expected.to_list())


def test_the_contract_of_a_registered_kind_is_enforced(tmp_path, monkeypatch):
    workspace = create_bound_workspace(tmp_path, monkeypatch, [-0.002, 0.004])
    with pytest.raises(DataError, match="a bound is positive"):
        build_assets(workspace, "lab/predictions")


def test_kinds_count_in_the_code_version_of_predictions_but_not_of_fits():
    path_kind = "purgeline.assets.model_io.kinds.path"
    assert path_kind in find_imported_modules("purgeline.assets.steps.training.predictions")
    assert path_kind not in find_imported_modules("purgeline.assets.steps.training.fits")
