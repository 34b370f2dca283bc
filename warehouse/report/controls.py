"""The pass criterion of each control experiment, and the table of control results."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl

from purgeline.warehouse.report.formatting import format_score, format_score_interval


@dataclass(frozen=True)
class PassCriterion:
    """A control's expected result as a sentence, and whether it passes with skill or without it."""

    expectation: str
    needs_skill: bool


# A failed placebo stops a model from serving, so it takes far more evidence than a 95% interval: five standard errors,
# and a skill that rounding cannot explain.
_PLACEBO_INTERVAL_MULTIPLE = 5 / 1.96
_MIN_PLACEBO_SKILL = 0.001

PASS_CRITERIA = {
    "time_shift": PassCriterion("With its target moved in time, the finalist must lose its skill.", False),
    "independent": PassCriterion(
        "On a target that is independent of its inputs, the finalist must find no skill.", False
    ),
    "decodable": PassCriterion("On a target made of its inputs and noise, the finalist must find skill.", True),
    "volatility": PassCriterion("On realized volatility, which is predictable, the finalist must find skill.", True),
}


def summarize_controls(controls: pl.DataFrame) -> pl.DataFrame:
    """Return one row per control and model, pooled over horizons, with its `result`."""
    longest_horizon = controls.filter(pl.col("metric") == "r2", pl.col("horizon") == pl.col("horizon").max())
    needs_skill = pl.col("control").replace_strict(
        {name: criterion.needs_skill for name, criterion in PASS_CRITERIA.items()}, default=None
    )
    skill = pl.col("value")
    placebo_limit = (_PLACEBO_INTERVAL_MULTIPLE * (skill - pl.col("low"))).clip(lower_bound=_MIN_PLACEBO_SKILL)
    result = (
        pl.when(needs_skill.is_null())
        .then(pl.lit("no pass mark"))
        .when(pl.col("low").is_null())
        .then(pl.lit("too few days"))
        .when(pl.when(needs_skill).then(pl.col("low") > 0).otherwise(skill <= placebo_limit))
        .then(pl.lit("passed"))
        .otherwise(pl.lit("failed"))
    )
    rows = controls.filter(pl.col("metric") == "skill", pl.col("horizon").is_null())
    keys = ["control", "model"]
    rows = rows.join(longest_horizon.select(*keys, r2="value"), on=keys, how="left", maintain_order="left")
    return rows.select(
        "control",
        "model",
        pl.col("value").alias("skill"),
        "low",
        "high",
        pl.col("r2").alias("R², longest horizon"),
        result=result,
    )


def describe_control_result(row: Mapping[str, Any]) -> str:
    """Return the expectation and the measured skill for one `row` of `summarize_controls`."""
    return f"{PASS_CRITERIA[row['control']].expectation} {row['model']} has a skill of {_format_skill(row)}."


def find_failed_placebos(results: pl.DataFrame) -> dict[str, str]:
    """Return the evidence against each model that failed a placebo in `results`, a table of `summarize_controls`."""
    return {
        row["model"]: f"it has a skill of {_format_skill(row)} in the {row['control']} control, where none is possible"
        for row in results.filter(result="failed").to_dicts()
        if not PASS_CRITERIA[row["control"]].needs_skill
    }


def _format_skill(row: Mapping[str, Any]) -> str:
    interval = format_score_interval("signed_percent", row["low"], row["high"])
    return f"{format_score('signed_percent', row['skill'])} ({interval})"
