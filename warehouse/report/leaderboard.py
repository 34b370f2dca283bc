"""The leaderboard: one row per model, pooled over folds and horizons."""

from collections.abc import Collection, Sequence

import polars as pl

from purgeline.warehouse.report.metric_info import MetricInfo
from purgeline.warehouse.role import Role

LEAKY_CAVEAT = "leaky: unpurged control"
PROBABLE_LEAK_CAVEAT = "probable leak"


def select_pooled_scores(metrics: pl.DataFrame) -> pl.DataFrame:
    """Return the rows of `metrics` that are pooled over all folds, horizons and slices."""
    return metrics.filter(pl.col("fold", "horizon", "slice").is_null().pipe(pl.all_horizontal))


def select_metric_rows(metrics: pl.DataFrame, metric: str, baseline: str) -> pl.DataFrame:
    """Return the rows of `metric`. For a skill, only those relative to `baseline` are returned."""
    return metrics.filter(pl.col("metric") == metric, pl.col("baseline").is_null() | (pl.col("baseline") == baseline))


def build_leaderboard(
    metrics: pl.DataFrame,
    ranking_metric: MetricInfo,
    extra_metrics: Sequence[str],
    baselines: Sequence[str],
    role: str = Role.VALIDATION,
) -> pl.DataFrame:
    """Return one row per model for `role`, best first by `ranking_metric`.

    The columns are `model`, `ranking_metric` with its `low` and `high`, its value over each of the other `baselines`,
    `extra_metrics`, and `rows`. A model whose forecast kind lacks the metric comes last. A leaky control is not sorted.
    """
    scores = select_pooled_scores(metrics).filter(pl.col("role") == role)
    columns = [
        select_metric_rows(scores, ranking_metric.name, baselines[0]).select(
            "model", pl.col("value").alias(ranking_metric.name), "low", "high"
        )
    ]
    for benchmark in baselines[1:]:
        benchmark_scores = scores.filter(pl.col("metric") == ranking_metric.name, pl.col("baseline") == benchmark)
        if benchmark_scores.height:
            columns.append(benchmark_scores.select("model", pl.col("value").alias(f"skill over {benchmark}")))
    for metric in extra_metrics:
        metric_scores = select_metric_rows(scores, metric, baselines[0])
        if metric_scores.height and metric != ranking_metric.name:
            columns.append(metric_scores.select("model", pl.col("value").alias(metric)))
    board = scores.group_by("model", maintain_order=True).agg(
        rows=pl.col("n").filter(pl.col("metric") == ranking_metric.name).max().fill_null(pl.col("n").max()),
        caveat=pl.col("caveat").first(),
    )
    if scores["target"].n_unique() > 1:
        columns.insert(0, scores.select("model", "target").unique("model"))
    for column in columns:
        board = board.join(column, on="model", how="left", maintain_order="left")
    trailing_columns = ["rows", "caveat"] if board["caveat"].is_not_null().any() else ["rows"]
    board = board.select(pl.exclude("rows", "caveat"), *trailing_columns)
    if is_leaky(board):
        return board
    # Direction metrics score the signals of every target against the same outcome. Other metrics are comparable only
    # within a target.
    group_by_target = "target" in board.columns and not ranking_metric.is_directional
    target_order = (
        {target: index for index, target in enumerate(board["target"].unique(maintain_order=True))}
        if group_by_target
        else {}
    )
    keys = [pl.col("target").replace_strict(target_order)] if group_by_target else []
    score = pl.col(ranking_metric.name)
    return board.sort(*keys, -score if ranking_metric.higher_is_better else score, nulls_last=True, maintain_order=True)


def demote_probable_leaks(board: pl.DataFrame, leaking_models: Collection[str]) -> pl.DataFrame:
    """Return `board` with `leaking_models` last, and marked in `caveat`. A leaky control is returned unchanged."""
    is_leaking = pl.col("model").is_in(list(leaking_models))
    if not leaking_models or is_leaky(board) or board.filter(is_leaking).is_empty():
        return board
    caveat = pl.col("caveat") if "caveat" in board.columns else pl.lit(None, pl.String)
    marked = pl.when(is_leaking).then(pl.lit(PROBABLE_LEAK_CAVEAT)).otherwise(caveat)
    return board.with_columns(caveat=marked).sort(is_leaking, maintain_order=True)


def list_eligible_models(board: pl.DataFrame) -> list[str]:
    """Return the models of `board` that are not a probable leak, best first."""
    return [row["model"] for row in board.to_dicts() if row.get("caveat") != PROBABLE_LEAK_CAVEAT]


def is_leaky(scores: pl.DataFrame | str | None) -> bool:
    """Return whether `scores`, which is a score table or a single caveat, comes from the unpurged split."""
    caveats = scores.get_column("caveat", default=[]) if isinstance(scores, pl.DataFrame) else [scores]
    return any(caveat.startswith(LEAKY_CAVEAT) for caveat in set(caveats) if caveat)
