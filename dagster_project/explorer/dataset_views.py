"""The dataset page, which lists source files, and the page of a source file's parsed rows."""

import polars as pl
from starlette.responses import Response

from purgeline.explorer.rendering import TableRow, build_linked_table, build_url
from purgeline.explorer.request_context import RequestContext
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.lineage.store_reader import StoreReader
from purgeline.warehouse.quality.coverage import summarize_coverage_by_symbol

_PAGE_SIZE = 100
_MAX_TABLE_ROWS = 25
_CONTEXT_ROWS = 6


def render_dataset_page(context: RequestContext) -> Response:
    name = context.resolve_name("dataset", context.request.path_params["dataset"])
    page = context.get_integer_parameter("page", 1) or 1
    if not (files := context.get_blocks(f"{name}/files")):
        raise DataError(f"{name} has not been read yet. Read it with `purgeline run {name}`.")

    def get_cell_url(row: TableRow, column: str) -> str | None:
        return build_url("datasets", name, "source", file=row["file"], row=row["row"]) if column == "row" else None

    assets = ("files", "bars", "coverage", *StoreReader(context.store).list_as_of_tables(name))
    manifests = [context.store.read_manifest(f"{name}/{asset}") for asset in assets]
    coverage = context.read_rows("coverage", context.get_blocks(f"{name}/coverage"))
    rejects = context.read_rows(
        "rejects", context.get_blocks(f"{name}/files", f"{name}/bars"), pl.int_range(pl.len()) < _MAX_TABLE_ROWS
    )
    return context.render_page(
        "dataset",
        dataset=name,
        bars=manifests[1],
        warnings=[
            result.message
            for manifest in manifests
            if manifest
            for result in manifest.verdicts.values()
            if not result.passed
        ],
        coverage=build_linked_table(summarize_coverage_by_symbol(coverage).head(_MAX_TABLE_ROWS))
        if coverage.height
        else None,
        rejects=build_linked_table(rejects, get_cell_url),
        files=files[(page - 1) * _PAGE_SIZE : page * _PAGE_SIZE],
        page=page,
        pages=-(-len(files) // _PAGE_SIZE),
    )


def render_source_page(context: RequestContext) -> Response:
    name = context.resolve_name("dataset", context.request.path_params["dataset"])
    row = context.get_integer_parameter("row")
    if row is None:
        raise DataError("The URL lacks the parameter `row`. Follow a link from a trace, or add it.")
    rows = context.tracer.source_rows(
        name,
        context.get_required_parameter("file"),
        row,
        around=_CONTEXT_ROWS,
        sha256=context.get_optional_parameter("sha256"),
    )
    if not rows:
        raise DataError(f"{context.get_required_parameter('file')} has no row {row:,}.")
    study_names = [study for study, settings in context.config.studies.items() if settings.get("dataset") == name]
    return context.render_page("source", dataset=name, rows=rows, row=row, readers=study_names)
