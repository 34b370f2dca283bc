"""The metadata that Dagster and MLflow record for a materialization."""

from base64 import b64encode
from dataclasses import replace
from typing import Any

import dagster as dg
import polars as pl
from pydantic_core import to_jsonable_python

from purgeline.assets.engine.lifecycle import CheckedVersion
from purgeline.assets.engine.step import Context, Step, StepSummary
from purgeline.assets.steps.inputs.step_records import ColumnsManifestNotes
from purgeline.ml.scores.registry import find_metric
from purgeline.resources.tracking import TrackingEntry
from purgeline.warehouse.report.figures.rendering import render_cached_png
from purgeline.warehouse.report.formatting import escape_markdown, render_markdown_table
from purgeline.warehouse.report.run_history import flatten_settings
from purgeline.warehouse.store.records import Manifest
from purgeline.warehouse.timestamps import format_timestamp

# Each image is embedded in Dagster's event log at every materialization.
_MAX_EMBEDDED_IMAGES = 2
_COLUMN_DESCRIPTIONS = {
    "ts": "UTC. For a bar, its open",
    "origin": "The decision time, UTC: the close of the last bar that the row may use",
    "horizon": "In bars. Among scores, null means all of them",
    "ends_at": "When the outcome is known",
    "target": "The label's name",
    "fold": "From 0. Among scores, null means all of them",
    "role": "fit, stop, validation, holdout, forward or purged",
    "period": "The role before purging",
    "slice": "The subgroup; null means all rows",
    "baseline": "The benchmark model against which skill is measured",
    "caveat": "A limitation that applies to this value",
}


def render_summary(context: Context, step: Step, manifest: Manifest) -> StepSummary:
    """Return the summary of `step` for `manifest`, with its figures rendered and prepended to its artifacts."""
    summary = step.build_summary(context, manifest)
    image_paths = [render_cached_png(make_figure(), context.store.root) for make_figure in summary.figures]
    return replace(summary, artifacts=[*image_paths, *summary.artifacts])


def build_dagster_metadata(
    context: Context, step: Step, outcome: CheckedVersion, summary: StepSummary
) -> dict[str, dg.MetadataValue[Any]]:
    """Return the metadata of the materialization of `step`: tables, images, schema, counts and notes."""
    manifest = outcome.manifest
    value = dg.MetadataValue
    metadata: dict[str, dg.MetadataValue[Any]] = {
        name: value.md(render_markdown_table(rows, find_metric)) for name, rows in summary.tables.items()
    }
    for path in [path for path in summary.artifacts if path.suffix == ".png"][:_MAX_EMBEDDED_IMAGES]:
        metadata[path.stem] = value.md(f"![{path.stem}](data:image/png;base64,{b64encode(path.read_bytes()).decode()})")
    metadata |= {name: value.path(path) for name, path in summary.paths.items()}
    if files := context.store.get_table_paths(manifest.blocks, step.table):
        definitions = _COLUMN_DESCRIPTIONS | ColumnsManifestNotes.from_manifest(manifest).columns
        first, last = (pl.scan_parquet(path, glob=False).collect_schema() for path in (files[0], files[-1]))
        schema = {**first, **last}
        columns = [
            dg.TableColumn(name, str(dtype.base_type()), escape_markdown(str(definitions.get(name, ""))) or None)
            for name, dtype in schema.items()
        ]
        metadata["dagster/table_name"] = value.text(f"{step.key.partition('/')[0]}.{step.table}")
        metadata["dagster/row_count"] = value.int(manifest.rows)
        metadata["dagster/column_schema"] = value.table_schema(dg.TableSchema(columns))
    if span := manifest.span:
        metadata["time_span"] = value.text(f"{format_timestamp(span[0])} to {format_timestamp(span[1])} UTC")
    if symbols := manifest.symbols:
        metadata["symbols"] = value.int(len(symbols))
    if counts := manifest.counts:
        metadata["counts"] = value.json(counts)
    for name, note in manifest.notes.items():
        if name != "columns":
            metadata[name] = value.json(note) if isinstance(note, dict | list) else value.text(str(note))
    return metadata | {
        "changed": value.bool(outcome.has_changed),
        "blocks_built": value.int(outcome.built_count),
        "blocks_reused": value.int(len(manifest.blocks) - outcome.built_count),
    }


def make_explorer_link(explorer_url: str, step: Step) -> dg.MetadataValue[str]:
    """Return a link under `explorer_url` that redirects to the explorer's view of `step`."""
    return dg.MetadataValue.url(f"{explorer_url}/assets/{step.key}")


def build_mlflow_entry(
    step: Step, run_id: str, outcome: CheckedVersion | None, summary: StepSummary, failure: str | None = None
) -> TrackingEntry:
    """Return the MLflow run for `step`. `outcome` is None if the step failed with the message `failure`.

    Artifacts and curves are logged only by the run that changed the asset. A run that reused it has the same data
    version tag.
    """
    params = dict(flatten_settings(to_jsonable_python(step.settings)))
    tags = {"asset": step.key, "dagster_run_id": run_id, "code_version": step.code_version}
    if outcome is None:
        return TrackingEntry(step.key, params, tags, failure=failure)
    manifest = outcome.manifest
    tags |= {"data_version": manifest.version, "outcome": "built" if outcome.has_changed else "reused"}
    tags |= {f"input/{key}": version for key, version in manifest.upstream.items()}
    tags |= {f"check/{name}": "passed" if result.passed else "failed" for name, result in manifest.verdicts.items()}
    tags |= dict(
        flatten_settings({name: note for name, note in manifest.notes.items() if not isinstance(note, dict | list)})
    )
    sizes = {"rows": manifest.rows, "blocks": len(manifest.blocks), "blocks_built": outcome.built_count}
    metrics = {**sizes, **manifest.counts, **summary.metrics}
    if not outcome.has_changed:
        return TrackingEntry(step.key, params, tags, metrics)
    sources = {source.file: source.sha256 for block in manifest.blocks for source in block.sources}
    document = {
        "settings": to_jsonable_python(step.settings),
        "inputs": manifest.upstream,
        "sources": sources,
        **manifest.notes,
    }
    return TrackingEntry(step.key, params, tags, metrics, summary.curves, summary.artifacts, document)
