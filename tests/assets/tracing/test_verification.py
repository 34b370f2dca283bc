import json

import numpy as np
import polars as pl
import pytest

from helpers.builders import build_assets, run_cli
from helpers.irregular_csv import NEW_FILE, OLD_FILE, SYMBOL, copy_workspace, get_hour_timestamp
from purgeline.assets.model_io.data_loader import ModelDataLoader
from purgeline.assets.steps.training.predictions import predict_tables
from purgeline.assets.tracing.verification import TraceVerifier
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.timestamps import to_microseconds
from purgeline.workspace.graph import WorkspaceGraph

PRICES = ["open", "high", "low", "close"]


@pytest.mark.slow
def test_200_random_predictions_of_every_recipe_and_model_verify(recipe_workspace):
    graph = WorkspaceGraph(recipe_workspace.root)
    tracer = recipe_workspace.tracer
    models = [(study, model) for study, steps in graph.studies.items() for model in steps.study.models]
    verifiers = {study: TraceVerifier(graph.context, steps.predictions) for study, steps in graph.studies.items()}
    rows = {
        study: recipe_workspace.table(f"{study}.predictions").filter(target=pl.col("target").first().over("model"))
        for study in verifiers
    }
    rng = np.random.default_rng(0)
    for study, model in (models[index % len(models)] for index in range(200)):
        model_rows = rows[study].filter(model=model)
        row = model_rows.row(int(rng.integers(model_rows.height)), named=True)
        verification = verifiers[study].verify_row(tracer.find_row(study, row["symbol"], row["origin"], model))
        assert [check for check in verification.checks if not check.agrees] == [], (study, model, row["origin"])
        assert verification.files
        assert not verification.retained
        forecast = next(row[name] for name in ("q50", "p_up", "point") if row.get(name) is not None)
        assert forecast in [check.stored for check in verification.checks]


def forecast_from_files(workspace, trace):
    """Forecast the row of `trace` with its stored fit, after a normal run of the input steps on the current files."""
    steps = (graph := WorkspaceGraph(workspace.root)).get_study_steps(trace.study)
    fit = steps.predictions.fits[trace.model.name]
    context = graph.context
    origin_time = to_microseconds(trace.origin)
    input_steps = list(steps.tables.get_lookbacks(fit.model))
    build_assets(workspace, *(step.key for step in input_steps))
    manifests = {step: context.get_current_manifest(step) for step in input_steps}
    blocks = steps.tables.select_prediction_blocks(
        manifests, fit.model, [trace.symbol], *steps.study.calendar.get_origin_bar_span(origin_time, origin_time + 1)
    )
    origins = pl.DataFrame({"role": "validation", "symbol": trace.symbol, "origin": [trace.origin]})
    model = fit.load_model(context, context.store.read_block(trace.model.version))
    predictions = predict_tables(ModelDataLoader(steps.tables, context, blocks), fit.model, model, origins, trace.fold)[
        0
    ]["predictions"]
    rows_by_key = {(row["target"], row["horizon"]): row for row in predictions.to_dicts()}
    return [
        rows_by_key[forecast.target, forecast.horizon][name] for forecast in trace.forecasts for name in forecast.values
    ]


def perturb_bars(workspace, directory, predicate):
    rng = np.random.default_rng(0)
    for path in (workspace.root / directory).iterdir():
        rows = pl.read_parquet(path)
        factor = pl.when(predicate).then(pl.Series(rng.uniform(1.01, 1.03, rows.height))).otherwise(1)
        rows.with_columns(pl.col(*PRICES, "volume") * factor).write_parquet(path)


@pytest.mark.parametrize(
    ("study", "model", "directory"),
    [
        ("lab", "best", "quarters"),
        ("lab", "location-scale-tokens", "quarters"),
        ("ceiling", "logistic", "minutes"),
        ("paths", "mrpt", "sessions"),
    ],
)
def test_only_bars_inside_the_trace_change_the_forecast(recipe_workspace, tmp_path, study, model, directory):
    workspace = copy_workspace(recipe_workspace, tmp_path)
    row = (
        recipe_workspace.table(f"{study}.predictions").filter(model=model).sort("origin", "symbol").row(-50, named=True)
    )
    trace = workspace.trace(study, model=model, symbol=row["symbol"], origin=row["origin"])
    stored = [value for forecast in trace.forecasts for value in forecast.values.values()]
    row_number = pl.int_range(1, pl.len() + 1)
    in_trace = [
        (pl.col("symbol") == source.symbol) & row_number.is_between(source.first_row, source.last_row)
        for source in trace.sources
    ]
    perturb_bars(workspace, directory, ~pl.any_horizontal(in_trace))
    np.testing.assert_allclose(forecast_from_files(workspace, trace), stored, rtol=1e-5, atol=1e-10)
    # If the model reads other symbols, the last source range belongs to one of them.
    last = trace.sources[-1]
    perturb_bars(workspace, directory, (pl.col("symbol") == last.symbol) & (row_number == last.last_row))
    assert not np.allclose(forecast_from_files(workspace, trace), stored, rtol=1e-5, atol=1e-10)


def test_irregular_rows_verify_without_modifying_the_workspace(irregular_workspace):
    def snapshot_files():
        files = sorted(path for path in irregular_workspace.root.rglob("*") if "__pycache__" not in path.parts)
        return [(path, path.stat().st_mtime_ns) for path in files]

    before = snapshot_files()
    for table, hour_index in (
        ("predictions", 812),
        ("predictions", 793),
        ("features", 3),
        ("labels", 803),
        ("splits", 719),
    ):
        trace = irregular_workspace.trace(
            "lab", model="ridge", symbol=SYMBOL, origin=get_hour_timestamp(hour_index), table=table, verify=True
        )
        assert trace.verification.agrees, str(trace)
        assert set(trace.verification.files) == {source.file for source in (*trace.sources, *trace.outcome.sources)}
    assert snapshot_files() == before


def test_changed_or_missing_file_is_reported_and_its_stored_rows_are_used(irregular_workspace, tmp_path):
    workspace = copy_workspace(irregular_workspace, tmp_path)
    pl.read_csv(workspace.root / NEW_FILE, glob=False).with_columns(pl.col(PRICES) * 2).write_csv(
        workspace.root / NEW_FILE
    )
    (workspace.root / "actions.csv").unlink()
    trace = workspace.trace("lab", model="ridge", symbol=SYMBOL, origin=get_hour_timestamp(812), verify=True)
    assert (trace.verification.agrees, trace.verification.files) == (True, (OLD_FILE,))
    assert trace.verification.retained == ("actions.csv", NEW_FILE)
    assert "actions.csv has changed or is missing" in str(trace)


def test_verification_reads_source_files_rather_than_stored_blocks(irregular_workspace, tmp_path):
    workspace = copy_workspace(irregular_workspace, tmp_path)
    for name in ("source_rows", "bars"):
        for path in workspace.root.glob(f".purgeline/blocks/*/*/{name}.parquet"):
            corrupted = path.read_bytes()
            for close in pl.read_parquet(path).filter(symbol=SYMBOL, ts=get_hour_timestamp(811))["close"]:
                corrupted = corrupted.replace(np.float64(close).tobytes(), np.float64(close * 1.1).tobytes())
            assert len(corrupted) == path.write_bytes(corrupted)
    trace = workspace.trace("lab", model="ridge", symbol=SYMBOL, origin=get_hour_timestamp(812), verify=True)
    assert trace.verification.agrees
    original_close = irregular_workspace.tracer.candles(trace, before=1)[0, "close"]
    assert workspace.tracer.candles(trace, before=1)[0, "close"] == original_close * 1.1


def test_code_edit_leaves_trace_unchanged_and_fails_verification_with_the_cause(irregular_workspace, tmp_path):
    workspace = copy_workspace(irregular_workspace, tmp_path)
    plugin = workspace.root / "mine.py"
    plugin.write_text(plugin.read_text().replace("rolling_mean", "rolling_max").replace("mean close", "top close"))
    build_assets(workspace, "lab/features")
    query = {"model": "ridge", "symbol": SYMBOL, "origin": get_hour_timestamp(812)}
    assert workspace.trace("lab", **query).inputs == irregular_workspace.trace("lab", **query).inputs
    assert workspace.trace("lab", table="features", **query).inputs[0].definition == "The top close of the last day."
    process = run_cli(
        "trace",
        "lab",
        *(f"--{name}={value}" for name, value in query.items()),
        "--verify",
        "--json",
        cwd=workspace.root,
    )
    verification = json.loads(process.stdout)["verification"]
    mismatches = {check["name"] for check in verification["checks"] if not check["agrees"]}
    assert (process.returncode, verification["agrees"]) == (1, False)
    assert mismatches == {"level", "return horizon 1 point", "return horizon 4 point"}
    assert "lab/features" in verification["notes"][0]

    settings = workspace.root / "purgeline.yaml"
    settings.write_text(settings.read_text().replace("- interest\n", "- level\n"))
    with pytest.raises(DataError, match="features, horizons or params of ridge have changed"):
        workspace.trace("lab", verify=True, **query)
