"""Lineage queries on a workspace. The configuration supplies only the UI URLs and, for verification, the code."""

from pathlib import Path

from purgeline.assets.tracing.trace_builder import build_trace
from purgeline.assets.tracing.trace_results import Trace
from purgeline.assets.tracing.traced_row import TracedRow
from purgeline.assets.tracing.tracer import TimestampLike, Tracer
from purgeline.workspace.config import LOOPBACK_HOST, read_workspace_config
from purgeline.workspace.record_loss import require_intact_records


def create_tracer(root: Path) -> Tracer:
    ports = read_workspace_config(root).ports
    require_intact_records(root)
    return Tracer(
        root, dagster=f"http://{LOOPBACK_HOST}:{ports.dagster}", mlflow=f"http://{LOOPBACK_HOST}:{ports.mlflow}"
    )


def _trace_and_verify(root: Path, subject: TracedRow) -> Trace:
    from purgeline.assets.tracing.verification import TraceVerifier
    from purgeline.workspace.graph import WorkspaceGraph

    graph = WorkspaceGraph(root)
    verification = TraceVerifier(graph.context, graph.get_study_steps(subject.study).predictions).verify_row(subject)
    return build_trace(subject).model_copy(update={"verification": verification})


def trace_workspace_row(
    root: Path,
    study: str,
    symbol: str | None,
    origin: TimestampLike | None,
    model: str | None,
    table: str,
    fold: int | None,
    horizon: int | None,
    as_of: TimestampLike | None,
    verify: bool,
) -> Trace:
    """Trace one row of `table` back to its source rows. With `verify`, also recompute it from those rows."""
    subject = create_tracer(root).find_row(study, symbol, origin, model, table, fold, horizon, as_of)
    return _trace_and_verify(root, subject) if verify else build_trace(subject)
