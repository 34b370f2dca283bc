import csv
import hashlib
import json
import shutil
import subprocess
import sys
from datetime import datetime

import polars as pl
import pytest
import yaml
from typer.testing import CliRunner

from helpers.builders import build_assets, configure_workspace, run_cli
from helpers.irregular_csv import (
    CONFLICT_HOUR,
    DIVIDEND_HOUR,
    HOUR_COUNT,
    INVALID_OHLC_HOUR,
    NEW_FILE,
    OLD_FILE,
    SPLIT_HOUR,
    SYMBOL,
    copy_workspace,
    get_hour_timestamp,
)
from purgeline.cli import app
from purgeline.warehouse.errors import DataError
from purgeline.workspace.graph import WorkspaceGraph


def trace_hour(workspace, hour_index, **query):
    return workspace.trace(
        "lab", **({"model": "ridge", "symbol": SYMBOL, "origin": get_hour_timestamp(hour_index)} | query)
    )


def read_csv_line(workspace, file, row):
    with (workspace.root / file).open(newline="") as lines:
        return list(csv.DictReader(lines))[row - 2]


def test_prediction_trace_matches_table_rows_and_source_file_lines(irregular_workspace):
    trace = trace_hour(irregular_workspace, 812)
    row_key = {"symbol": SYMBOL, "origin": get_hour_timestamp(812)}
    stored = irregular_workspace.table("lab.predictions").filter(model="ridge", **row_key)
    outcomes = irregular_workspace.table("lab.labels").filter(target="return", **row_key)["value"]
    assert [(forecast.values["point"], forecast.outcome) for forecast in trace.forecasts] == list(
        zip(stored["point"], outcomes, strict=True)
    )
    assert trace.forecasts[1].losses == {"squared error": pytest.approx((outcomes[1] - stored[1, "point"]) ** 2)}
    assert trace.features == irregular_workspace.table("lab.features").filter(**row_key).drop(row_key).row(
        0, named=True
    )
    level = trace.inputs[0]
    assert (level.definition, level.unit) == ("The mean close of the last day.", "price")
    assert (level.first, level.last) == (get_hour_timestamp(788), get_hour_timestamp(811))
    assert (trace.fold, trace.role, trace.model.training[1].end) == (0, "validation", get_hour_timestamp(720))

    # The delayed column extends the lookback beyond every window, and the dividend adds the close before it.
    assert [(read.table, read.first, read.last, read.missing) for read in trace.reads] == [
        ("raw.bars", get_hour_timestamp(758), get_hour_timestamp(811), 1),
        ("raw.bars", get_hour_timestamp(DIVIDEND_HOUR - 1), get_hour_timestamp(DIVIDEND_HOUR - 1), 0),
        ("raw.actions", get_hour_timestamp(DIVIDEND_HOUR), get_hour_timestamp(SPLIT_HOUR), 0),
    ]
    source_bounds = []
    for source in trace.sources:
        assert source.sha256 == hashlib.sha256((irregular_workspace.root / source.file).read_bytes()).hexdigest()
        lines = (read_csv_line(irregular_workspace, source.file, row) for row in (source.first_row, source.last_row))
        source_bounds.append(
            (source.file, *(datetime.fromisoformat(line.get("ts") or f"{line['date']}T00Z") for line in lines))
        )
    assert source_bounds == [
        (OLD_FILE, get_hour_timestamp(758), get_hour_timestamp(CONFLICT_HOUR)),
        (NEW_FILE, get_hour_timestamp(811), get_hour_timestamp(790)),
        (OLD_FILE, get_hour_timestamp(DIVIDEND_HOUR - 1), get_hour_timestamp(DIVIDEND_HOUR - 1)),
        ("actions.csv", get_hour_timestamp(DIVIDEND_HOUR), get_hour_timestamp(SPLIT_HOUR)),
    ]
    assert {(rejected.file, rejected.reason, rejected.rows) for rejected in trace.left_out} == {
        (OLD_FILE, "duplicate of another row", 9),
        (NEW_FILE, "disagrees with another row", 1),
        (NEW_FILE, "impossible OHLC", 1),
    }
    assert [(read.first, read.last) for read in trace.outcome.reads] == [
        (get_hour_timestamp(811), get_hour_timestamp(815))
    ]


def test_percentile_ranks_the_value_among_fit_rows(irregular_workspace):
    roles = irregular_workspace.table("lab.splits").filter(pl.col("origin").dt.hour() % 2 == 0, role="fit")
    fit_values = irregular_workspace.table("lab.features").join(roles, ["symbol", "origin"])["change"].drop_nulls()
    _, interest, change = trace_hour(irregular_workspace, 812).inputs
    assert change.percentile == pytest.approx(100 * (fit_values < change.value).mean(), abs=1)
    assert (interest.percentile, interest.beyond, change.beyond) == (100, True, False)


def test_trace_lists_windows_of_tokens_past_outcomes_sequences_and_funding(recipe_workspace):
    def trace_sample_row(study, model):
        row = recipe_workspace.table(f"{study}.predictions").filter(model=model, symbol="SIM1").row(3, named=True)
        return recipe_workspace.trace(study, model=model, symbol="SIM1", origin=row["origin"])

    tokens = trace_sample_row("lab", "location-scale-tokens")
    path = trace_sample_row("paths", "mrpt")
    for window, hours in zip(tokens.windows, (0.25, 1, 4), strict=True):
        close_time = window.last.timestamp() + 900
        assert close_time == tokens.origin.timestamp() // (3600 * hours) * 3600 * hours
        assert (window.last - window.first).total_seconds() >= 480 * 3600 * hours
    (past,) = trace_sample_row("lab", "best").windows
    assert (past.last - past.first).days == 3
    assert [(read.table, read.rows) for read in trace_sample_row("lab", "lightgbm").reads][1:] in (
        [("quarters.funding", row_count)] for row_count in (3, 4)
    )
    assert {window.name for window in path.windows} == {"fine", "medium", "coarse"}
    steps = recipe_workspace.table("paths.steps").filter(model="mrpt", origin=path.origin)
    assert [step.scale for step in path.steps] == steps["scale"].to_list()
    (parent,) = path.model.parents
    assert (parent.name, parent.version) == ("seasonal-har", trace_sample_row("paths", "seasonal-har").model.version)


@pytest.mark.parametrize(
    ("hour_index", "role", "expected_reason"),
    [
        (100, "fit", "models learn from it"),
        (101, "fit", "dropped from fitting, since it is off the fit_stride of 2 bars"),
        (714, "purged", "the embargo of 6h lasts until 2024-01-31 00:00, which reaches the end of the stop period"),
        (719, "purged", "its longest horizon, 4 bars, ends at 2024-01-31 03:00"),
        (900, "holdout", "sealed until"),
    ],
)
def test_split_trace_explains_the_role(irregular_workspace, hour_index, role, expected_reason):
    (assignment,) = trace_hour(irregular_workspace, hour_index, table="splits").roles
    assert assignment.role == role
    assert expected_reason in assignment.why


def test_null_feature_or_label_has_a_reason(irregular_workspace):
    assert (
        trace_hour(irregular_workspace, INVALID_OHLC_HOUR + 2, table="features").inputs[2].why_null
        == "the bar at 2024-02-03 13:00 is missing"
    )
    assert "21 of its 24 bars are missing" in trace_hour(irregular_workspace, 3, table="features").inputs[0].why_null
    assert [
        label.note
        for label in trace_hour(irregular_workspace, INVALID_OHLC_HOUR, table="labels", horizon=1).labels
        if label.target == "return"
    ] == ["the bar at 2024-02-03 13:00 is missing"]
    assert "not known yet" in trace_hour(irregular_workspace, HOUR_COUNT, table="labels").labels[0].note


@pytest.mark.parametrize(
    ("query", "expected_message"),
    [
        (
            {"origin": get_hour_timestamp(INVALID_OHLC_HOUR + 1)},
            rf"row {HOUR_COUNT - INVALID_OHLC_HOUR + 1}, impossible OHLC.*13:00 and 2024-02-03 15:00",
        ),
        ({"origin": "2024-02-03T13:20+01:00"}, "no 1h bar closes then.*12:00 and 2024-02-03 13:00"),
        ({"origin": get_hour_timestamp(100)}, "its role is fit.*--table splits.*2024-01-31 00:00"),
        ({"origin": "2031-01-01"}, "run from 2024-01-01 00:00 to 2024-02-09 23:00"),
        ({"symbol": "THIN"}, "outside the study's universe: it has bars in 34%"),
        ({"symbol": "thin"}, "Try 'THIN'"),
        ({"symbol": None}, "Say which with --symbol"),
        ({"model": "rigde"}, "Did you mean 'ridge'"),
        ({"origin": "noon"}, "'noon' is not a time"),
        ({"horizon": 2}, "--horizon: '2' is unknown. Choose from: 1, 4"),
        ({"fold": 3}, "--fold: '3' is unknown"),
        ({"table": "feature"}, "Did you mean 'features'"),
        ({"as_of": "2024-03-01"}, "No forecast has been issued"),
    ],
)
def test_missing_row_raises_with_the_cause(irregular_workspace, query, expected_message):
    with pytest.raises(DataError, match=expected_message):
        trace_hour(irregular_workspace, 812, **query)


def test_off_stride_origin_raises_with_nearest_origins(recipe_workspace):
    with pytest.raises(DataError, match=r"off the study's stride.*2024-01-10 00:00 and 2024-01-10 01:00"):
        recipe_workspace.trace("lab", symbol="SIM1", origin="2024-01-10 00:15", table="features")


def test_holdout_is_traceable_only_for_the_model_that_opened_it(irregular_workspace, tmp_path):
    workspace = copy_workspace(irregular_workspace, tmp_path)

    def assert_sealed_for(model):
        with pytest.raises(DataError, match="sealed"):
            trace_hour(workspace, 900, model=model, verify=True)
        with pytest.raises(DataError, match="sealed"):
            workspace.tracer.metric("lab", model, "r2", role="holdout")
        assert "holdout" not in {
            group.role for group in workspace.tracer.bar("lab", SYMBOL, get_hour_timestamp(900), model).readers
        }
        assert not trace_hour(workspace, 900, model=model, table="features").forecasts

    assert_sealed_for("marginal")
    graph = WorkspaceGraph(workspace.root)
    graph.get_study_steps("lab").evaluation.holdout.open_holdout(graph.context, "marginal", "the end", again=False)
    build_assets(workspace, "lab/holdout")
    assert_sealed_for("ridge")
    trace = trace_hour(workspace, 900, model="marginal", verify=True)
    assert (trace.role, trace.runs[0].asset, trace.verification.agrees) == ("holdout", "lab/holdout", True)
    metric_trace = workspace.tracer.metric("lab", "marginal", "pinball", role="holdout")
    assert metric_trace.mean_loss == pytest.approx(metric_trace.value)


def test_walk_forward_holdout_verifies_with_its_own_refit(irregular_workspace, tmp_path):
    workspace = copy_workspace(irregular_workspace, tmp_path)
    settings = yaml.safe_load((workspace.root / "purgeline.yaml").read_text())
    settings["studies"] = {
        "lab": settings["studies"]["lab"] | {"split": {"scheme": "walk-forward", "folds": 2, "holdout": 0.2}}
    }
    (workspace.root / "purgeline.lock").unlink()
    for name in ("records", ".purgeline"):
        shutil.rmtree(workspace.root / name)
    build_assets(configure_workspace(workspace.root, **settings), "lab/predictions")
    graph = WorkspaceGraph(workspace.root)
    graph.get_study_steps("lab").evaluation.holdout.open_holdout(graph.context, "ridge", "the end", again=False)
    build_assets(workspace, "lab/holdout")
    trace = trace_hour(workspace, 940, verify=True)
    assert (trace.role, trace.verification.agrees) == ("holdout", True)
    assert trace.model.training[1].end > trace_hour(workspace, 700).model.training[1].end


def test_candles_and_source_rows_match_the_source_files(irregular_workspace):
    tracer = irregular_workspace.tracer
    candles = tracer.candles(trace_hour(irregular_workspace, 812), before=10, after=2)
    assert candles["ts"].to_list() == [
        get_hour_timestamp(hour_index) for hour_index in range(802, 818) if hour_index != INVALID_OHLC_HOUR
    ]
    last = candles.row(-1, named=True)
    assert float(read_csv_line(irregular_workspace, last["file"], last["row"])["close"]) == last["close"]
    rows = tracer.source_rows("raw", NEW_FILE, HOUR_COUNT - INVALID_OHLC_HOUR + 1, around=1)
    assert [row.left_out for row in rows] == [None, "impossible OHLC", None]
    assert rows[0].values["open"] == float(read_csv_line(irregular_workspace, NEW_FILE, rows[0].row)["open"])
    assert tracer.source_rows("raw", "actions.csv", 3)[0].values == {"split": 4}
    for dataset, file, sha256 in (
        ("raw", "mine.py", None),
        ("raw", NEW_FILE, "0" * 64),
        ("../manifests/raw", NEW_FILE, None),
    ):
        with pytest.raises(DataError, match="has no stored row 5"):
            tracer.source_rows(dataset, file, 5, sha256=sha256)


def invoke_trace_command(workspace, *arguments):
    return CliRunner().invoke(app, ["trace", "lab", "-w", str(workspace.root), "--model", "ridge", *arguments])


def test_trace_command_escapes_control_characters_in_user_text(irregular_workspace):
    for arguments in (
        ["--origin", str(get_hour_timestamp(812)), "--symbol", SYMBOL],
        ["--bar", str(get_hour_timestamp(795)), "--symbol", SYMBOL],
        ["--metric", "r2"],
    ):
        tree = invoke_trace_command(irregular_workspace, *arguments).stdout
        assert "<b>A/B'" in tree
        assert "[red]\\x1b[2J" in tree
        assert "\x1b" not in tree + invoke_trace_command(irregular_workspace, *arguments, "--json").stdout
    failed_process = run_cli(
        "trace",
        "lab",
        "--table",
        "labels",
        "--origin",
        get_hour_timestamp(INVALID_OHLC_HOUR + 1),
        "--symbol",
        SYMBOL,
        cwd=irregular_workspace.root,
    )
    assert (
        failed_process.returncode,
        "b\\x1b[31mnew.csv" in failed_process.stderr,
        "\x1b" in failed_process.stderr,
    ) == (1, True, False)
    assert "--verify cannot be combined with --metric" in str(
        invoke_trace_command(irregular_workspace, "--metric", "r2", "--verify").exception
    )
    assert "Say which row with --origin" in str(invoke_trace_command(irregular_workspace).exception)


def test_json_output_has_documented_keys_and_imports_no_slow_modules(irregular_workspace):
    script = "import sys, atexit; atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
    script += "from purgeline.cli import main; main()"
    arguments = ["trace", "lab", "--model", "ridge", "--symbol", SYMBOL, "--origin", "2024-02-03T20:00", "--json"]
    process = subprocess.run(
        [sys.executable, "-c", script, *arguments], cwd=irregular_workspace.root, capture_output=True, text=True
    )
    output = json.loads(process.stdout)
    assert output["features"] == trace_hour(irregular_workspace, 812).features
    assert (
        output["reads"][0].items()
        >= {"table": "raw.bars", "symbol": SYMBOL, "last": "2024-02-03T19:00:00+00:00"}.items()
    )
    assert output["sources"][0].keys() >= {"file", "sha256", "first_row", "last_row"}
    assert output["dagster_run_id"] in output["runs"][0]["dagster_url"]
    assert "mlflow_run_id" in output
    slow_modules = {
        "purgeline.workspace.graph",
        "dagster",
        "mlflow",
        "pandera",
        "torch",
        "duckdb",
        "scipy",
        "pandas",
        "numba",
    }
    assert not slow_modules.intersection(process.stderr.split())
