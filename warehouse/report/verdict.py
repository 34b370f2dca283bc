"""The report's verdict: conclusions generated from the scores, including what was not tested."""

from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from purgeline.warehouse.contracts.paths import INDEPENDENT
from purgeline.warehouse.report.controls import summarize_controls
from purgeline.warehouse.report.formatting import (
    format_metric_name,
    format_score,
    format_score_interval,
    get_column_format,
)
from purgeline.warehouse.report.leaderboard import select_metric_rows, select_pooled_scores
from purgeline.warehouse.report.report_inputs import ReportData
from purgeline.warehouse.role import Role

_SIGNIFICANCE_LEVEL = 0.05


def build_verdict(report_data: ReportData) -> dict[str, list[str]]:
    """Return the sentences that answer each question, keyed by question. Failed models are listed first."""
    failed = [
        f"{name} failed, and is left out: {reason.strip().partition(chr(10))[0]}"
        for name, reason in report_data.failed.items()
    ]
    return ({"Did every model run?": failed} if failed else {}) | _answer_questions(report_data)


def _answer_questions(report_data: ReportData) -> dict[str, list[str]]:
    if report_data.is_leaky_control:
        warning = (
            "This is a leaky control: its split is not purged, so its models are not ranked and its scores prove "
            "nothing."
        )
        return {"Is there skill?": [warning], "Validation or holdout?": report_data.ledger_summary.format_sentences()}
    if report_data.leader in report_data.probable_leaks:
        return {"Is there a leak?": list(_assess_leaks(report_data))}
    questions = {
        "Is there a leak?": _assess_leaks,
        "Is there skill?": _assess_skill,
        "Over which baseline?": _assess_baselines,
        "Scale or direction?": _assess_skill_source,
        "Is it calibrated?": _assess_calibration,
        "Does the copula help?": _assess_copula,
        "Does it survive costs?": _assess_costs,
        "Did the controls pass?": _describe_control_results,
        "Validation or holdout?": _assess_holdout,
    }
    return {question: sentences for question, assess in questions.items() if (sentences := list(assess(report_data)))}


def _format_estimate(report_data: ReportData, metric: str, row: Mapping[str, float]) -> str:
    number_format = get_column_format(metric, report_data.find_metric)
    interval = format_score_interval(number_format, row["low"], row["high"])
    return f"{format_metric_name(metric)} {format_score(number_format, row['value'])} ({interval})"


def _get_leader_scores(report_data: ReportData, metric: str) -> list[dict[str, float]]:
    leader_scores = select_pooled_scores(report_data.validation_scores).filter(pl.col("model") == report_data.leader)
    return select_metric_rows(leader_scores, metric, report_data.baselines[0]).to_dicts()


def _get_significance_tests(report_data: ReportData, model: str, baselines: Sequence[str]) -> pl.DataFrame:
    is_significant = pl.col("p_holm") < _SIGNIFICANCE_LEVEL
    tests = report_data.significance.filter(pl.col("baseline").is_in(baselines), model=model)
    claim = pl.when(is_significant, pl.col("low") > 0).then(pl.lit("beats")).when(is_significant, pl.col("high") < 0)
    return tests.with_columns(
        claim=claim.then(pl.lit("is worse than")).otherwise(pl.lit("does not differ significantly from"))
    )


def _assess_leaks(report_data: ReportData) -> Iterator[str]:
    for model, evidence in report_data.probable_leaks.items():
        yield f"{model} is a probable leak: {evidence}."
    if report_data.probable_leaks:
        yield "A probable leak is ranked last and cannot serve. Look for future data in its code and inputs."


def _assess_skill(report_data: ReportData) -> Iterator[str]:
    leader = report_data.leader
    metric = report_data.ranking_metric.name
    if report_data.validation_board[0, metric] is None:
        yield f"No model of the study's target gives {metric}, so none is ranked first."
    elif leader == report_data.baselines[0]:
        subject = "no model without a probable leak" if report_data.probable_leaks else "no model"
        yield f"On validation, {subject} beats {leader}, the baseline."
    else:
        test = _get_significance_tests(report_data, leader, report_data.baselines[:1]).drop_nulls("low")
        conclusion = "There is skill" if "beats" in test["claim"] else "No skill is shown"
        answer = conclusion if test.height else "Skill cannot be judged"
        for row in _get_leader_scores(report_data, metric):
            yield f"{answer}. On validation, {leader} leads with {_format_estimate(report_data, metric, row)}."
    held_out_scores = report_data.ranking_scores.filter(
        pl.col("horizon").is_null(), model=leader, slice="held_out=true"
    )
    for row in held_out_scores.to_dicts() if leader != report_data.baselines[0] else ():
        yield f"On the symbols held out of training, it has {_format_estimate(report_data, metric, row)}."
    if caveat := report_data.validation_board.row(0, named=True).get("caveat"):
        yield f"Caveat: {caveat}."


def _assess_baselines(report_data: ReportData) -> Iterator[str]:
    gain_rows = select_pooled_scores(report_data.validation_scores).filter(
        model=report_data.leader, metric="accuracy_gain"
    )
    gains = {row["baseline"]: row for row in gain_rows.to_dicts()}
    tests = _get_significance_tests(report_data, report_data.leader, report_data.baselines)
    if tests.is_empty():
        yield f"Skill is measured over {' and '.join(report_data.baselines)}."
    for test in tests.to_dicts():
        baseline = test["baseline"]
        if test["low"] is None:
            yield f"There are too few days to compare it with {baseline}."
            continue
        if test["loss"] == "wrong calls" and baseline in gains:
            gain = _format_estimate(report_data, "accuracy_gain", gains[baseline])
        else:
            gain = _format_estimate(report_data, "skill", test | {"value": test["skill"]})
        is_already_stated = baseline == report_data.baselines[0] and report_data.ranking_metric.is_relative
        p_value = f"Holm-adjusted p {format_score('p_value', test['p_holm'])}"
        statistics = p_value if is_already_stated else f"{gain}, {p_value}"
        yield f"It {test['claim']} {baseline}: {statistics}."


def _assess_skill_source(report_data: ReportData) -> Iterator[str]:
    # Accuracy is balanced because a constant up signal beats chance in a rising market.
    path_settings = ("qlike_skill", "balanced_accuracy"), 0.5
    metrics, chance = path_settings if report_data.is_path_study else (("scale_skill", "centre_skill"), 0)
    components = [row for metric in metrics for row in _get_leader_scores(report_data, metric)]
    if report_data.ranking_metric.is_directional:
        yield "The study ranks up or down signals, so any skill is in direction."
    elif report_data.leader == report_data.baselines[0]:
        yield "There is no skill to divide between the two."
    elif len(components) < 2:
        yield f"Not tested: that needs quantiles from both {report_data.leader} and {report_data.baselines[0]}."
    else:
        scale, location = components
        source = {
            (True, True): "Its skill is in both scale and direction",
            (True, False): "Its skill is in scale, not direction",
            (False, True): "Its skill is in direction, not scale",
            (False, False): "Neither differs significantly from zero",
        }[(scale["low"] or 0) > 0, (location["low"] or 0) > chance]
        has_no_signal = report_data.is_path_study and location["low"] == location["high"] == chance
        direction = _format_estimate(report_data, metrics[1], location)
        if has_no_signal:
            direction = "and it gives no directional signal"
        yield f"{source}: {_format_estimate(report_data, metrics[0], scale)}, {direction}."


def _assess_calibration(report_data: ReportData) -> Iterator[str]:
    for test in _get_leader_scores(report_data, "pit_ks_p"):
        for level in (80, 95):
            for row in _get_leader_scores(report_data, f"coverage_{level}"):
                yield f"On single steps, its {level}% interval has {_format_estimate(report_data, 'coverage', row)}."
        uniform = (
            "is not uniform" if test["value"] < _SIGNIFICANCE_LEVEL else "does not differ significantly from uniform"
        )
        yield f"Its PIT {uniform}: p {format_score('p_value', test['value'])}."


def _assess_copula(report_data: ReportData) -> Iterator[str]:
    for model in report_data.select_top_models(report_data.significance.filter(baseline=INDEPENDENT), 1)["model"].head(
        1
    ):
        for test in _get_significance_tests(report_data, model, [INDEPENDENT]).to_dicts():
            gain = _format_estimate(report_data, "skill", test | {"value": test["skill"]})
            yield f"In {test['loss']} score, {model} {test['claim']} independent sampling: {gain}."


def _assess_costs(report_data: ReportData) -> Iterator[str]:
    backtests = report_data.backtests
    if backtests.is_empty() or (leader_backtests := backtests.filter(pl.col("model") == report_data.leader)).is_empty():
        yield f"Not tested: {report_data.leader} has no backtest."
        return
    if leader_backtests["low"].is_null().all():
        yield "It trades on too few days to say whether its signals survive costs."
        return
    if (profitable := leader_backtests.filter(pl.col("low") > 0).sort("cost_bps", "net_bps")).is_empty():
        yield "Traded, its signals earn no significant net return, at any cost tried."
        return
    best = profitable.row(-1, named=True)
    max_cost = leader_backtests["cost_bps"].max()
    earnings = (
        f"{format_score('signed_bps', best['net_bps'])} bps on each of {best['trades']:,} trades at "
        f"{best['cost_bps']:g} bps of cost, {report_data.format_horizon(best['horizon'])} ahead"
    )
    suffix = "" if best["cost_bps"] == max_cost else ", and no significant net return at a higher cost"
    interval = format_score_interval("signed_bps", best["low"], best["high"])
    yield f"Traded, its signals earn {earnings} ({interval}){suffix}."
    if (horizon_count := leader_backtests["horizon"].n_unique()) > 1:
        yield f"That is the best of {horizon_count} horizons, and its interval is not adjusted for that selection."


def _describe_control_results(report_data: ReportData) -> Iterator[str]:
    if report_data.controls.height:
        for results in summarize_controls(report_data.controls).partition_by("model"):
            yield _describe_model_controls(results)
            if results[0, "model"] in report_data.probable_leaks and "failed" not in results["result"]:
                yield "That does not rule out its leak: no control detects a model that reads outcomes from a file."
    yield from report_data.skipped_controls


def _describe_model_controls(results: pl.DataFrame) -> str:
    failed, inconclusive = (
        results.filter(pl.col("result") == result)["control"] for result in ("failed", "too few days")
    )
    model = results[0, "model"]
    if len(failed):
        return f"Controls failed on {model}: {', '.join(failed)}."
    if len(inconclusive):
        return f"There are too few days to judge {', '.join(inconclusive)} on {model}."
    if passed := (results["result"] == "passed").sum():
        return f"All {passed} controls with a pass mark passed on {model}."
    return f"None of the controls run on {model} has a pass mark."


def _assess_holdout(report_data: ReportData) -> Iterator[str]:
    metric = report_data.ranking_metric.name
    yield "The figures above are from validation, where the leader was also chosen."
    scores = select_metric_rows(select_pooled_scores(report_data.metrics), metric, report_data.baselines[0])
    holdout_scores = scores.filter(pl.col("role") == Role.HOLDOUT, ~pl.col("model").is_in(report_data.baselines))
    for row in holdout_scores.to_dicts():
        yield f"On the holdout, {row['model']} has {_format_estimate(report_data, metric, row)}."
    yield " ".join(report_data.ledger_summary.format_sentences())
