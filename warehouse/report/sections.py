"""The report's sections, in page order. A section is omitted if the study has no data for it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import polars as pl

from purgeline.warehouse.contracts.evaluation import ALWAYS_LONG
from purgeline.warehouse.quality.coverage import summarize_coverage_by_symbol
from purgeline.warehouse.quality.coverage_figure import build_coverage_figure
from purgeline.warehouse.report.controls import summarize_controls
from purgeline.warehouse.report.figures.backtest import iter_cost_figures
from purgeline.warehouse.report.figures.calibration import iter_quantile_calibration_figures, iter_reliability_figures
from purgeline.warehouse.report.figures.fan_charts import iter_fan_figures
from purgeline.warehouse.report.figures.path_diagnostics import (
    iter_copula_figures,
    iter_interval_coverage_figures,
    iter_pit_figures,
    iter_step_skill_figures,
)
from purgeline.warehouse.report.figures.skill import iter_horizon_figures, iter_monthly_figures, iter_slice_figures
from purgeline.warehouse.report.figures.style import FigureSpec
from purgeline.warehouse.report.figures.timeline import build_timeline_figure
from purgeline.warehouse.report.figures.training import iter_importance_figures, iter_training_figures
from purgeline.warehouse.report.formatting import format_metric_name, format_score_interval
from purgeline.warehouse.report.leaderboard import select_pooled_scores
from purgeline.warehouse.report.report_inputs import ReportData
from purgeline.warehouse.role import Role
from purgeline.warehouse.timestamps import format_timestamp

_MAX_SYMBOLS = 20
_SIGNIFICANCE_COLUMNS = ("skill", "low", "high", "p_holm", "p_bh", "p_bootstrap", "in_confidence_set")
_PATH_METRICS = ("log_score", "wis_skill", "qlike_skill", "tail_brier_skill", "variogram_skill", "accuracy", "pit_ks_p")
_LOCATION_SCALE_METRICS = (
    "scale_skill",
    "centre_skill",
    "median_dispersion",
    "centre_correlation",
    "centre_size",
    "median_clears_5bps",
)
_DIRECTION_METRICS = (
    "accuracy",
    "accuracy_all_rows",
    "balanced_accuracy",
    "auc",
    "mcc",
    "brier",
    "accuracy_top_50",
    "accuracy_top_20",
    "accuracy_top_5",
    "accuracy_confident",
    "confident_coverage",
)


@dataclass(frozen=True)
class ReportSection:
    """A titled part of the report, with a note and an optional table and figure."""

    title: str
    note: str
    table: pl.DataFrame = field(default_factory=pl.DataFrame)
    picture: FigureSpec | None = None

    @property
    def name(self) -> str:
        """The slug that names the section's anchor and its table files."""
        return re.sub(r"\W+", "_", self.title.lower())


def build_report_sections(report_data: ReportData) -> list[ReportSection]:
    """Return the sections that have a table or a figure, in page order."""
    builders = (
        _iter_leaderboard_sections,
        _iter_skill_sections,
        _iter_diagnostic_sections,
        _iter_robustness_sections,
        _iter_training_sections,
        _iter_quality_sections,
        _iter_protocol_sections,
    )
    candidates = (section for builder in builders for section in builder(report_data))
    return [section for section in candidates if section.table.height or section.picture]


def _iter_figure_sections(
    figure_specs: Iterator[FigureSpec], table: pl.DataFrame | None = None
) -> Iterator[ReportSection]:
    for figure_spec in figure_specs:
        yield ReportSection(
            figure_spec.title, figure_spec.caption, pl.DataFrame() if table is None else table, figure_spec
        )


def _iter_leaderboard_sections(report_data: ReportData) -> Iterator[ReportSection]:
    pooled = "single steps" if report_data.is_path_study else "horizons"
    note = (
        f"Over all folds and {pooled}. Skill is 1 - model / baseline on "
        f"the same rows, over {report_data.baselines[0]} unless another is named. The leader was chosen on these rows, "
        "so its score has a selection bias."
    )
    yield ReportSection("Validation leaderboard", note, report_data.validation_board)
    yield ReportSection(
        "Holdout", "Only its first read is a clean test.", report_data.boards.get(Role.HOLDOUT, pl.DataFrame())
    )
    reads = pl.DataFrame({"read": report_data.ledger_summary.reads or []})
    yield ReportSection("Reads of the holdout", "Each is listed here, whichever study made it.", reads)
    yield ReportSection(
        "Forward", "Origins that came after the split was pinned.", report_data.boards.get(Role.FORWARD, pl.DataFrame())
    )


def _iter_skill_sections(report_data: ReportData) -> Iterator[ReportSection]:
    if report_data.significance.height:
        losses = report_data.significance["loss"].unique(maintain_order=True)
        note = (
            f"Skill is in {' or '.join(map(format_metric_name, losses))}. The p-values are two-sided: "
            "Diebold-Mariano's "
            "adjusted by Holm and by Benjamini-Hochberg, and the day bootstrap's. The 90% model confidence set "
            "holds the models that may be best."
        )
        loss_columns = ["loss"] if len(losses) > 1 else []
        tests = report_data.significance.select("model", "baseline", *loss_columns, *_SIGNIFICANCE_COLUMNS)
        # A leaking model would exclude every other from the confidence set.
        has_leak = report_data.is_leaky_control or report_data.probable_leaks
        yield ReportSection("Significance", note, tests.drop("in_confidence_set") if has_leak else tests)
    if (
        runs := report_data.ledger_summary.to_results_frame(report_data.ranking_metric.name)
    ).height > report_data.validation_board.height:
        yield ReportSection(
            "Across runs", f"The best of all {runs.height} configurations ever scored on these rows.", runs.head(25)
        )
    yield from _iter_figure_sections(iter([build_timeline_figure(report_data.periods)]), report_data.periods)
    for iter_figures in (
        iter_horizon_figures,
        iter_step_skill_figures,
        iter_copula_figures,
        iter_monthly_figures,
        iter_slice_figures,
    ):
        yield from _iter_figure_sections(iter_figures(report_data))


def _iter_diagnostic_sections(report_data: ReportData) -> Iterator[ReportSection]:
    note = (
        "Scale skill is the skill that remains when a model's median is moved to the baseline's; centre skill "
        "(location skill) is the rest. Dispersion is the median's spread in training standard deviations, and size "
        "its shift relative to the baseline's interquartile range."
    )
    yield ReportSection("Centre and scale", note, report_data.pivot_pooled_scores(_LOCATION_SCALE_METRICS))
    if report_data.is_path_study:
        note = "The log score is of single steps, and lower is better. A small p-value rejects a uniform PIT."
        yield ReportSection("Path scores", note, report_data.pivot_pooled_scores(_PATH_METRICS))
    filtered = "filter" in report_data.protocol
    scope = f"rows with {report_data.protocol['filter'].partition(',')[0]}" if filtered else "rows that moved"
    note = f"Up or down signals, on {scope} unless it says all rows. “Top 5” is the most confident 5% of signals."
    for row in (
        select_pooled_scores(report_data.validation_scores)
        .filter(model=report_data.leader, metric="accuracy_binomial")
        .to_dicts()
    ):
        interval = format_score_interval("percent", row["low"], row["high"])
        note += f" If rows were independent, the interval of {report_data.leader} would be {interval}."
    if "accuracy" in select_pooled_scores(report_data.validation_scores)["metric"] and not report_data.is_path_study:
        yield ReportSection(
            "Direction",
            note,
            report_data.pivot_pooled_scores(
                [name for name in _DIRECTION_METRICS if filtered or name != "accuracy_all_rows"]
            ),
        )
    for iter_figures in (
        iter_quantile_calibration_figures,
        iter_reliability_figures,
        iter_pit_figures,
        iter_interval_coverage_figures,
        iter_fan_figures,
    ):
        yield from _iter_figure_sections(iter_figures(report_data))


def _iter_robustness_sections(report_data: ReportData) -> Iterator[ReportSection]:
    if report_data.backtests.height:
        backtests = report_data.backtests.filter(pl.col("model").is_in([report_data.leader, ALWAYS_LONG]))
        horizon_label = pl.col("horizon").replace_strict(
            {horizon: report_data.format_horizon(horizon) for horizon in backtests["horizon"]}
        )
        columns = (
            "cost_bps",
            "trades",
            "unpriced",
            "turnover",
            "funding_bps",
            "break_even_bps",
            "net_bps",
            "low",
            "high",
        )
        yield from _iter_figure_sections(
            iter_cost_figures(report_data), backtests.select("model", horizon_label, *columns)
        )
    if report_data.controls.height:
        note = (
            "The finalist, refitted on a sample of the last fold with its target or tokens altered, against the best "
            "constant forecast. It should lose its skill on a shifted or independent target, and find it on a "
            "decodable one and on volatility."
        )
        note = " ".join([note, *report_data.skipped_controls])
        yield ReportSection("Controls", note, summarize_controls(report_data.controls))


def _iter_training_sections(report_data: ReportData) -> Iterator[ReportSection]:
    for iter_figures in (iter_importance_figures, iter_training_figures):
        yield from _iter_figure_sections(iter_figures(report_data))


def _iter_quality_sections(report_data: ReportData) -> Iterator[ReportSection]:
    checks = report_data.checks
    split_plan = report_data.split_plan
    rejections = ", ".join(f"{reason}: {count:,}" for reason, count in checks.left_out.items())
    note = f"{checks.rows_read:,} rows were read, and gave {checks.bars:,} bars. Left out: {rejections or 'none'}."
    note += "" if checks.warnings else f" All {checks.passed} checks on the data and the models passed."
    predicates = pl.col("symbol").is_in(split_plan.universe), pl.col("day") < split_plan.refit_anchor.date()
    if (days := report_data.coverage.filter(*predicates)).height:
        note += " Below are the study's least covered symbols, up to the day on which its split was pinned."
        figure_spec = build_coverage_figure(days, report_data.study)
        yield ReportSection("Data quality", note, summarize_coverage_by_symbol(days).head(_MAX_SYMBOLS), figure_spec)
    yield ReportSection(
        "Warnings",
        f"Of the checks on this study's data and models, {checks.passed} passed and these did not.",
        pl.DataFrame(checks.warnings, ["asset", "check", "finding"], orient="row"),
    )


def _iter_protocol_sections(report_data: ReportData) -> Iterator[ReportSection]:
    note = f"Pinned on bars up to {format_timestamp(report_data.split_plan.refit_anchor)} UTC."
    if report_data.split_plan.min_coverage:
        note += (
            f" The universe is the symbols with bars in {report_data.split_plan.min_coverage:.0%} of their "
            "training slots. It has a survivorship bias: symbols that were delisted before the files were made, or "
            "that traded thinly, are not in it."
        )
    yield ReportSection(
        "Protocol", note, pl.DataFrame(list(report_data.protocol.items()), ["item", "value"], orient="row")
    )
    models = [(name, *details) for name, details in report_data.models.items()]
    yield ReportSection("Models", "", pl.DataFrame(models, ["model", "what it is", "features"], orient="row"))
    features = [(feature.name, feature.definition, feature.unit, feature.lookback) for feature in report_data.features]
    yield ReportSection(
        "Features", "", pl.DataFrame(features, ["feature", "definition", "unit", "lookback, bars"], orient="row")
    )
