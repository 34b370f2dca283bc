import json
import subprocess
import sys

import polars as pl
import pytest

from helpers.builders import build_assets, configure_workspace, create_simulated_workspace, run_cli
from purgeline.warehouse.simulation.market import Market, simulate

SPECIAL_SYMBOL = '=1+\'<img src="x">$a$ [b]/..'


@pytest.fixture(scope="module")
def special_workspace(tmp_path_factory):
    """A workspace whose path and symbol contain glob, shell, HTML, SQL and spreadsheet metacharacters."""
    root = tmp_path_factory.mktemp("cli") / "it's [a] test"
    (root / "data").mkdir(parents=True)
    bars = pl.concat(simulate(Market(days=60))).with_columns(pl.col("symbol").replace("SIM1", SPECIAL_SYMBOL))
    bars.write_parquet(root / "data" / "bars.parquet")
    workspace = create_simulated_workspace(root)
    build_assets(workspace)
    return workspace


def test_sql_prints_json_and_csv_with_formulas_escaped(special_workspace):
    query = "SELECT symbol, min(ts) AS first, -1.5 AS number FROM sim.bars GROUP BY ALL ORDER BY symbol LIMIT 1"
    (row,) = json.loads(run_cli("sql", query, "--format", "json", "--workspace", special_workspace.root).stdout)
    assert row == {"symbol": SPECIAL_SYMBOL, "first": "2024-01-01T00:00:00+00:00", "number": -1.5}
    output = run_cli("sql", query, "--format", "csv", PURGELINE_WORKSPACE=str(special_workspace.root)).stdout
    assert pl.read_csv(output.encode()).select("symbol", "number").row(0) == ("'" + SPECIAL_SYMBOL, -1.5)


def test_the_report_is_printed_and_labelled_simulated(special_workspace):
    output = run_cli("report", "lab", cwd=special_workspace.root)
    assert "(simulated data)" in output.stdout
    assert output.stdout.endswith(f"Report: {special_workspace.root}/.purgeline/reports/lab.html\n")
    page = special_workspace.report("lab").path.read_text()
    assert "Simulated data" in page
    assert "&lt;img src=" in page
    assert '<img src="x"' not in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sql", "FROM sim.bras"], "sim.bars"),
        (["sql", "DROP VIEW sim.bars"], "read-only"),
        (["run", "lab/split"], "Did you mean 'lab/splits'"),
        (["compare", "lab", "marginal", "vol_table"], "Did you mean 'vol-table'"),
        (["demo", "data"], "is not empty"),
    ],
)
def test_invalid_input_exits_with_a_message_and_no_traceback(special_workspace, arguments, message):
    process = run_cli(*arguments, cwd=special_workspace.root)
    assert (process.returncode, process.stdout) == (1, "")
    assert message in process.stderr
    assert "Traceback" not in process.stderr


@pytest.mark.slow
def test_a_missing_file_fails_only_its_dataset(tmp_path):
    next(simulate(Market(days=3))).write_csv(tmp_path / "good.csv")
    workspace = configure_workspace(
        tmp_path, datasets={name: {"files": f"{name}.csv", "interval": "15m"} for name in ("good", "gone")}
    )
    failed = run_cli("run", "--json", cwd=tmp_path)
    assert (failed.returncode, failed.stdout) == (1, "")
    assert "gone.csv" in failed.stderr.splitlines()[-1]
    assert "Traceback" not in failed.stderr
    assert {name.partition(".")[0] for name in workspace.tables()} == {"good"}
    assert json.loads(run_cli("run", "good/bars", "--json", cwd=tmp_path).stdout) == {
        "built": [],
        "reused": ["good/files", "good/bars"],
    }


@pytest.mark.slow
def test_an_unavailable_backbone_reports_the_remedy_and_writes_no_embeddings(tmp_path):
    workspace = create_simulated_workspace(tmp_path, models=["location-scale-tokens"], backbone="nobody/no-such-model")
    failed = run_cli("run", "lab/embeddings", cwd=tmp_path, HF_HUB_OFFLINE="1")
    assert failed.returncode == 1
    assert "set `backbone:` to a directory" in failed.stderr
    assert "Traceback" not in failed.stderr
    assert "lab.embeddings" not in workspace.tables()
    assert not (tmp_path / "purgeline.lock").exists()


@pytest.mark.parametrize(
    ("module", "excluded_modules"),
    [
        ("purgeline.cli", "numpy polars pydantic dagster"),
        ("purgeline.api", "dagster pandera torch mlflow"),
        ("purgeline.orchestration.launcher", "torch lightning lightgbm mlflow matplotlib statsmodels"),
    ],
)
def test_heavy_libraries_load_only_when_a_step_needs_them(module, excluded_modules):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert set(excluded_modules.split()) & set(loaded) == set()
