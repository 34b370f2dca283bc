"""The pages for studies, their leaderboards and each model's scores."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import polars as pl
from starlette.responses import HTMLResponse, RedirectResponse, Response

from purgeline.explorer.rendering import LinkedTable, TableRow, build_linked_table, build_url
from purgeline.explorer.request_context import RequestContext
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.report.figures.skill import TERCILE_ORDER
from purgeline.warehouse.report.html_report import OUTLINE_FILE, REPORT_PAGE_FILE, ReportOutline, read_outline
from purgeline.warehouse.report.run_history import read_last_report_run
from purgeline.warehouse.role import Role
from purgeline.warehouse.settings import look_up_name

_LEADERBOARD_ROLES = {"validation_leaderboard": Role.VALIDATION, "holdout": Role.HOLDOUT, "forward": Role.FORWARD}
_FIGURES = ("by_horizon.png", "by_month.png")
_NON_METRIC_COLUMNS = ("target", "low", "rows", "caveat")
_REPORT_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
_ASSET_PAGES = {"forecasts": "live", "monitoring": "live", "promotions": "live", "refits": "live"} | dict.fromkeys(
    ("features", "labels", "market", "embeddings", "sequences"), "columns"
)
# Metrics that are points of a curve, which the report plots instead.
_CURVE_METRIC_PATTERN = r"^pit_\d|^step_"
_MAX_SYMBOL_SLICES = 600


def render_home_page(context: RequestContext) -> Response:
    cards = []
    for name in context.config.studies:
        run = read_last_report_run(context.store.root, name)
        leaderboard = run and build_linked_table(
            pl.DataFrame(run.board, infer_schema_length=None).head(5), partial(_get_leaderboard_cell_url, name, None)
        )
        cards.append((name, run, leaderboard))
    bars = {name: context.store.read_manifest(f"{name}/bars") for name in context.config.datasets}
    return context.render_page("home", cards=cards, bars=bars, workspace_name=context.root.name)


def render_study_page(context: RequestContext) -> Response:
    directory, outline = _load_published_report(context)
    leaderboards = [
        (
            part,
            build_linked_table(
                pl.read_ipc((directory / part.table).read_bytes()),
                partial(_get_leaderboard_cell_url, context.study, _LEADERBOARD_ROLES[part.name]),
            ),
        )
        for part in outline.parts
        if part.table and part.name in _LEADERBOARD_ROLES
    ]
    splits = context.store.read_manifest(f"{context.study}/splits")
    return context.render_page(
        "study",
        outline=outline,
        boards=leaderboards,
        figures=[part for part in outline.parts if part.picture in _FIGURES],
        outdated=context.get_stale_reason(),
        models=list(context.models),
        symbols=splits.symbols if splits else [],
    )


def get_report_html(context: RequestContext) -> Response:
    page = (_load_published_report(context)[0] / REPORT_PAGE_FILE).read_bytes()
    return HTMLResponse(page, headers={"Content-Security-Policy": _REPORT_CONTENT_SECURITY_POLICY})


def get_report_figure(context: RequestContext) -> Response:
    directory, outline = _load_published_report(context)
    figure_paths = {part.picture: directory / part.picture for part in outline.parts if part.picture}
    return Response(
        look_up_name(context.request.path_params["figure"], figure_paths, "figure").read_bytes(), media_type="image/png"
    )


def render_model_page(context: RequestContext) -> Response:
    study = context.study
    name = context.request.path_params["model"]
    role = context.get_optional_parameter("role") or Role.VALIDATION
    scores = context.read_scores(name)
    roles = {role_name: role_name for role_name in scores["role"].unique(maintain_order=True)}
    scores = scores.filter(pl.col("role") == look_up_name(role, roles, "role"))
    overall_scores = scores.filter(
        pl.col("fold").is_null(), pl.col("slice").is_null(), ~pl.col("metric").str.contains(_CURVE_METRIC_PATTERN)
    )
    horizons = overall_scores["horizon"].drop_nulls().unique().sort().to_list()
    grid = {
        key: {row["horizon"]: row for row in group.to_dicts()}
        for key, group in overall_scores.group_by("metric", "baseline", maintain_order=True)
    }
    run = read_last_report_run(context.store.root, study)
    ranking = scores.filter(pl.col("metric") == (run.ranked_by if run else overall_scores[0, "metric"]))
    return context.render_page(
        "model",
        model=name,
        role=role,
        roles=roles,
        grid=grid,
        horizons=[None, *horizons] if len(horizons) > 1 else [None],
        caveats=overall_scores["caveat"].drop_nulls().head(1),
        parts=list(_build_subgroup_tables(study, name, role, ranking)) if ranking.height else [],
    )


def redirect_to_asset_page(context: RequestContext) -> Response:
    """Redirect the URL in an asset's Dagster metadata to the page that shows the asset."""
    asset_group, name = (context.request.path_params[part] for part in ("study", "asset"))
    if asset_group in context.config.datasets:
        return RedirectResponse(build_url("datasets", asset_group))
    models = {f"models/{model_name.replace('-', '_')}": model_name for model_name in context.models}
    view = ["models", models[name]] if name in models else [_ASSET_PAGES[name]] if name in _ASSET_PAGES else []
    return RedirectResponse(build_url("studies", asset_group, *view))


def _load_published_report(context: RequestContext) -> tuple[Path, ReportOutline]:
    for block in context.get_blocks(f"{context.study}/report"):
        if OUTLINE_FILE in block.files:
            directory = context.store.get_block_directory(block.fingerprint)
            return directory, read_outline(directory)
    raise DataError(f"{context.study} has no report to show yet. Build it with `purgeline run {context.study}`.")


def _get_leaderboard_cell_url(study: str, role: str | None, row: TableRow, column: str) -> str | None:
    """Return the link target of the leaderboard cell at `row` and `column`, or None."""
    if column == "model":
        return build_url("studies", study, "models", row["model"], role=role)
    if column in _NON_METRIC_COLUMNS or row[column] is None:
        return None
    metric = column
    baseline = None
    if column.startswith("skill over "):
        metric = list(row)[list(row).index("low") - 1]
        baseline = column.removeprefix("skill over ")
    return build_url("studies", study, "metric", model=row["model"], metric=metric, role=role, baseline=baseline)


def _build_subgroup_tables(
    study: str, model: str, role: str, ranking: pl.DataFrame
) -> Iterator[tuple[str, LinkedTable]]:
    """Yield (slice type, table) of the ranking metric by fold and by slice, against the first baseline."""
    metric, baseline = ranking.select("metric", "baseline").row(0)
    scores = ranking.filter(pl.col("baseline").eq_missing(baseline), pl.col("horizon").is_null())
    part = pl.coalesce("slice", pl.format("fold={}", "fold")).str.splitn("=", 2).struct.rename_fields(["kind", "part"])
    scores = scores.select(part.struct.unnest(), pl.col("value").alias(metric), "low", "high", rows="n")

    def get_cell_url(kind: str, row: TableRow, column: str) -> str | None:
        subgroup_filter = {"fold": row["part"]} if kind == "fold" else {"slice": f"{kind}={row['part']}"}
        parameters = {"model": model, "metric": metric, "role": role, "baseline": baseline}
        return build_url("studies", study, "metric", **parameters, **subgroup_filter) if column == metric else None

    for (kind,), group in scores.drop_nulls("kind").group_by("kind", maintain_order=True):
        if group.height > 1:
            rows = (
                group.sort(metric).head(_MAX_SYMBOL_SLICES)
                if kind == "symbol"
                else group.sort(TERCILE_ORDER, maintain_order=True)
            )
            yield kind, build_linked_table(rows.drop("kind"), partial(get_cell_url, kind))
