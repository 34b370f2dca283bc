"""The Python API of a workspace, which the CLI wraps."""

import json
from dataclasses import dataclass
from datetime import datetime
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from purgeline.assets.steps.reporting.step_records import ReportArguments
from purgeline.resources import mlflow_paths
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.role import Role
from purgeline.warehouse.settings import look_up_name
from purgeline.warehouse.store.store import BlockStore
from purgeline.workspace.config import CONFIG_FILENAME, read_workspace_config, resolve_workspace_root

if TYPE_CHECKING:
    from purgeline.assets.steps.evaluation.significance import Comparison
    from purgeline.assets.tracing.trace_results import Trace
    from purgeline.assets.tracing.tracer import Tracer
    from purgeline.maintenance.garbage_collection import GarbageCollectionResult
    from purgeline.maintenance.integrity_check import IntegrityReport
    from purgeline.orchestration.run_result import RunResult
    from purgeline.planning.dry_run import PlannedChange
    from purgeline.planning.forced_rebuild import RebuildDates
    from purgeline.workspace.graph import WorkspaceGraph


@dataclass(frozen=True)
class StudyReport:
    """A study's published report.

    `all_runs` ranks every configuration ever scored on the same validation rows. `outdated` is the reason why the
    report is stale, or None if it is current.
    """

    leaderboard: pl.DataFrame
    all_runs: pl.DataFrame
    verdict: list[str]
    path: Path
    simulated: bool
    outdated: str | None


class Workspace:
    """A workspace directory and the operations on it.

    Every call reloads `purgeline.yaml`. Invalid input raises a `ValueError` whose message gives the remedy.
    """

    def __init__(self, folder: str | PathLike[str] | None = None) -> None:
        self.root = resolve_workspace_root(folder)
        read_workspace_config(self.root)
        mlflow_paths.relocate_artifact_paths(self.root / mlflow_paths.MLFLOW_DIRECTORY)

    def __repr__(self) -> str:
        return f"Workspace({str(self.root)!r})"

    @property
    def studies(self) -> list[str]:
        return list(read_workspace_config(self.root).studies)

    def run(self, *names: str, rebuild: RebuildDates | None = None) -> RunResult:
        """Materialize the datasets, studies or asset keys in `names`, and their upstream assets.

        With no `names`, all assets are materialized. The blocks between the two dates of `rebuild` are rebuilt even if
        they are up to date.
        """
        from purgeline.orchestration.runner import run_steps

        graph = self._load_graph()
        return run_steps(graph, graph.select_steps(names), rebuild)

    def dry_run(self, *names: str, rebuild: RebuildDates | None = None) -> list[PlannedChange]:
        """Return what `run` would do to each asset, and why, without modifying the workspace."""
        from purgeline.planning.dry_run import plan_dry_run

        graph = self._load_graph()
        return plan_dry_run(graph, graph.select_steps(names), rebuild)

    def verify(self) -> IntegrityReport:
        """Check the stored files against their hashes. The next run rebuilds each block listed in `faults`."""
        from purgeline.maintenance.integrity_check import check_store_integrity

        return check_store_integrity(self.root, self._list_asset_groups())

    def recover(self, reason: str | None = None) -> list[str]:
        """Restore a lost lock, ledger or promotion log from its replica, and return messages on what was done.

        A loss that no replica repairs is accepted only with a `reason`, which is recorded in the ledger.
        """
        from purgeline.maintenance.recovery import recover_records

        return recover_records(self.root, reason)

    def gc(self, dry_run: bool = False, grace: str | None = None) -> GarbageCollectionResult:
        """Delete unreferenced data. `grace`, a duration such as `10m`, overrides `retention.grace`."""
        from purgeline.maintenance.garbage_collection import collect_store_garbage

        return collect_store_garbage(self._load_graph(), dry_run, grace)

    def sql(self, text: str) -> pl.DataFrame:
        """Run the DuckDB query `text` on the published tables."""
        from purgeline.warehouse.sql import run_query

        return run_query(BlockStore(self.root), self._list_asset_groups(), text)

    def tables(self) -> list[str]:
        """Return the sorted names of the published tables."""
        return sorted(self._list_table_files())

    def table(self, name: str) -> pl.DataFrame:
        """Load all rows of the table `name`, such as `lab.metrics`."""
        from purgeline.warehouse.sql import require_complete_records

        files = look_up_name(name, self._list_table_files(), "table")
        require_complete_records(BlockStore(self.root), files)
        return pl.concat([pl.scan_parquet(file, glob=False) for file in files], how="diagonal").collect()

    def report(self, study: str) -> StudyReport:
        """Return the last published report of `study`, with the reason if it is stale."""
        from purgeline.warehouse.report.html_report import RESULTS_FILE

        graph = self._load_graph()
        step = graph.get_study_steps(study).report
        context = graph.context
        if not (manifest := context.store.read_manifest(step.key)):
            raise DataError(f"{study} has no report yet. Build it with `purgeline run {study}`.")
        (block,) = manifest.blocks
        outdated = graph.get_stale_reason(step)
        standing = ReportArguments.from_plan(block).ledger_summary
        if not outdated and (current_standing := step.read_ledger_status(context)) != standing:
            outdated = (
                f"{' '.join(current_standing.format_sentences())} Bring it up to date with `purgeline run {study}`."
            )
        return StudyReport(
            leaderboard=context.scan_table([block], step.table).collect(),
            all_runs=standing.to_results_frame(step.study.settings.ranking.by),
            verdict=json.loads((context.store.get_block_directory(block.fingerprint) / RESULTS_FILE).read_bytes())[
                "verdict"
            ],
            path=step.get_report_path(context),
            simulated=step.study.dataset.simulated,
            outdated=outdated,
        )

    def bundle(self, study: str, to: str | PathLike[str] | None = None) -> Path:
        """Export the last published report of `study` for a paper, into `to` (default: `bundles/<study>`)."""
        graph = self._load_graph()
        output_directory = Path(to) if to else self.root / "bundles" / study
        graph.get_study_steps(study).report.export_bundle(graph.context, self.report(study).outdated, output_directory)
        return output_directory

    def compare(self, study: str, a: str, b: str) -> Comparison:
        """Test whether model `a` beats model `b` on the same validation rows. A stale `study` is run first."""
        graph = self._load_graph()
        steps = graph.get_study_steps(study)
        for name in (a, b):
            look_up_name(name, steps.study.models, "model")
        if graph.get_stale_reason(steps.predictions):
            self.run(study)
        return steps.evaluation.significance.compare_models(graph.context, a, b)

    def holdout(self, study: str, model: str, reason: str, again: bool = False) -> pl.DataFrame:
        """Evaluate `model` on the holdout of `study`, and return the leaderboard of it and the baselines.

        The access and its `reason` are recorded in the ledger before any score is computed. A second or modified model
        requires `again`.
        """
        from purgeline.ml.scores.registry import get_metric
        from purgeline.orchestration.launcher import materialize_steps
        from purgeline.warehouse.report.leaderboard import build_leaderboard

        graph = self._load_graph()
        steps = graph.get_study_steps(study)
        context = graph.context
        step = steps.evaluation.holdout
        ranking = steps.study.settings.ranking
        step.validate_open_request(model, reason)
        materialize_steps(graph, steps.all_steps)
        reports = [other.report for other in graph.studies.values() if not graph.get_stale_reason(other.report)]
        step.open_holdout(context, model, reason, again)
        materialize_steps(graph, graph.steps, only=[step, *reports])
        scores = context.scan_table(context.get_current_manifest(step).blocks, step.table).collect()
        holdout_leaderboard = build_leaderboard(
            scores, get_metric(ranking.by), ranking.beside, steps.study.baselines, Role.HOLDOUT
        )
        return holdout_leaderboard.filter(pl.col("model").is_in([model, *steps.study.baselines]))

    def forecast(self, study: str) -> pl.DataFrame:
        """Issue a forecast from each symbol's latest complete bar. Stale bars are logged and flagged."""
        from purgeline.assets.engine.preview_context import PreviewContext
        from purgeline.assets.steps.serving.live_forecast import issue_live_forecasts
        from purgeline.orchestration.alerts import AlertEvent, FailedCheck, send_alert

        graph = self._load_graph()
        context = PreviewContext(graph.root, "", graph.context.hub, graph.config.device)

        def send_withheld_alert(message: str) -> None:
            check = FailedCheck(f"{study}/forecasts", "withheld", blocking=False, message=message)
            send_alert(graph.config.alerts, graph.root, AlertEvent([], [check]))

        return issue_live_forecasts(context, graph.get_serving_model(study), send_withheld_alert)

    def refit(self, study: str) -> pl.DataFrame:
        """Fit and evaluate each forward fold of `study` that is due, and return its `folds` table."""
        from purgeline.orchestration.launcher import materialize_steps

        graph = self._load_graph()
        archive = graph.get_serving_model(study).get_archive(self.root)
        serving = graph.serving.get(study)
        if not serving or not serving.promotions:
            raise DataError(f"No refit interval is configured. Set `schedule: {{refit: 7d}}` in {CONFIG_FILENAME}.")
        materialize_steps(graph, graph.select_steps([serving.promotions.key]))
        return archive.read_promotions().to_table()

    def rollback(self, study: str, version: int | None = None) -> pl.DataFrame:
        """Serve the earlier `version` of `study` (default: the previous one), and return its `folds` table."""
        from purgeline.orchestration.launcher import create_tracker
        from purgeline.resources.model_registry import publish_versions

        graph = self._load_graph()
        served = graph.get_serving_model(study)
        served.roll_back(graph.context, version)
        publish_versions(create_tracker(graph), served.get_archive(self.root))
        return served.get_archive(self.root).read_promotions().to_table()

    def trace(
        self,
        study: str,
        *,
        origin: datetime | str,
        symbol: str | None = None,
        model: str | None = None,
        table: str = "predictions",
        fold: int | None = None,
        horizon: int | None = None,
        as_of: datetime | str | None = None,
        verify: bool = False,
    ) -> Trace:
        """Trace one row of `table` back to its source rows. With `verify`, also recompute it from those rows."""
        from purgeline.workspace.tracing import trace_workspace_row

        return trace_workspace_row(self.root, study, symbol, origin, model, table, fold, horizon, as_of, verify)

    @property
    def tracer(self) -> Tracer:
        """The other lineage queries: `metric`, `bar`, `columns`, `candles` and `source_rows`."""
        from purgeline.workspace.tracing import create_tracer

        return create_tracer(self.root)

    def export(self, study: str, model: str, to: str | PathLike[str]) -> list[Path]:
        """Export the fitted `model` into the new directory `to`, for a runtime without Python, and return its files."""
        from purgeline.assets.steps.training.export import export_model

        graph = self._load_graph()
        return export_model(
            graph.context, look_up_name(model, graph.get_study_steps(study).predictions.fits, "--model"), Path(to)
        )

    def repin(self, study: str) -> list[str]:
        """Re-pin the split of `study` from the current settings and bars, and return messages on the rows exposed."""
        from purgeline.assets.steps.inputs.repin import repin_split
        from purgeline.orchestration.launcher import materialize_steps

        graph = self._load_graph()
        splits = graph.get_study_steps(study).tables.splits
        materialize_steps(graph, graph.select_steps(parent.key for parent in splits.parents))
        return repin_split(graph.context, splits)

    def ui(self) -> None:
        """Serve Dagster, MLflow and the explorer until interrupted."""
        from purgeline.services.supervisor import supervise_services

        supervise_services(self._load_graph())

    def _list_table_files(self) -> dict[str, list[str]]:
        from purgeline.warehouse.sql import list_table_files

        return {
            ".".join(key): files
            for key, files in list_table_files(BlockStore(self.root), self._list_asset_groups()).items()
        }

    def _list_asset_groups(self) -> list[str]:
        config = read_workspace_config(self.root)
        return [*config.datasets, *config.studies]

    def _load_graph(self) -> WorkspaceGraph:
        from purgeline.workspace.graph import WorkspaceGraph

        return WorkspaceGraph(self.root)
