"""Tests of the verdict, the figure cache and the page size."""

from dataclasses import replace

import polars as pl
import pytest

from helpers.bar_feed import SimulatedFeed
from helpers.builders import build_assets
from purgeline.warehouse.report.figures import rendering
from purgeline.warehouse.report.html_report import REPORT_PAGE_FILE, write_report
from purgeline.warehouse.report.leaderboard import build_leaderboard, select_pooled_scores
from purgeline.warehouse.report.verdict import build_verdict
from purgeline.workspace.graph import WorkspaceGraph


@pytest.fixture(scope="module")
def feed(tmp_path_factory):
    feed = SimulatedFeed(
        tmp_path_factory.mktemp("report"), days=90, horizons=[1, 4], stride=2, split={"validation": 0.4}
    )
    build_assets(feed.workspace, "lab/report")
    return feed


@pytest.fixture(scope="module")
def report_data(feed):
    graph = WorkspaceGraph(feed.workspace.root)
    step = graph.get_study_steps("lab").report
    return step.load_report_data(graph.context, graph.context.get_current_manifest(step).blocks[0])


def get_answer(report_data, question, **changes):
    return " ".join(build_verdict(replace(report_data, **changes))[question])


def test_six_questions_are_answered_even_when_nothing_was_tested(report_data):
    answers = build_verdict(report_data)
    assert len(answers) == 6
    assert answers["Does it survive costs?"] == ["Not tested: vol-table has no backtest."]
    assert answers["Did the controls pass?"] == ["Skipped because `controls:` omits them: independent, time_shift."]
    assert answers["Validation or holdout?"][-1].endswith("The holdout is sealed: 0 reads.")


@pytest.mark.parametrize(
    ("low", "high", "p_holm", "skill", "claim"),
    [
        (0.01, 0.03, 0.01, "There is skill.", "It beats marginal"),
        (0.01, 0.03, 0.06, "No skill is shown.", "It does not differ significantly from marginal"),
        (-0.01, 0.03, 0.01, "No skill is shown.", "It does not differ significantly from marginal"),
        (-0.03, -0.01, 0.01, "No skill is shown.", "It is worse than marginal"),
        (None, None, 0.01, "Skill cannot be judged.", "There are too few days"),
    ],
)
def test_skill_is_claimed_only_if_the_interval_and_the_test_agree(report_data, low, high, p_holm, skill, claim):
    statistics = {"low": low, "high": high, "p_holm": p_holm}
    tests = report_data.significance.with_columns(
        **{name: pl.lit(value, pl.Float64) for name, value in statistics.items()}
    )
    assert get_answer(report_data, "Is there skill?", significance=tests).startswith(skill)
    assert get_answer(report_data, "Over which baseline?", significance=tests).startswith(claim)


@pytest.mark.parametrize(
    ("scale", "centre", "expected"),
    [(1, -1, "scale, not direction"), (-1, 1, "direction, not scale"), (1, 1, "both"), (-1, -1, "Neither")],
)
def test_verdict_attributes_skill_to_scale_or_direction(report_data, scale, centre, expected):
    low = pl.col("metric").replace_strict({"scale_skill": scale / 100, "centre_skill": centre / 100}, default=0.0)
    assert expected in get_answer(report_data, "Scale or direction?", metrics=report_data.metrics.with_columns(low=low))


def test_path_study_verdict_adds_calibration_and_copula(report_data):
    template_row = select_pooled_scores(report_data.validation_scores).filter(model="vol-table", metric="pinball")
    scores = {"crps": 0.1, "pit_ks_p": 0.01, "coverage_80": 0.75, "qlike_skill": 0.2, "balanced_accuracy": 0.5}
    added = [
        template_row.with_columns(metric=pl.lit(name), value=value, low=value, high=value)
        for name, value in scores.items()
    ]
    joint = report_data.significance.with_columns(
        baseline=pl.lit("independent"), loss=pl.lit("energy"), skill=0.02, low=0.01, high=0.03, p_holm=0.01
    )
    metrics = pl.concat([report_data.metrics.filter(pl.col("metric") != "balanced_accuracy"), *added])
    answers = build_verdict(
        replace(report_data, metrics=metrics, significance=pl.concat([report_data.significance, joint]))
    )
    assert answers["Is it calibrated?"] == [
        "On single steps, its 80% interval has coverage 75.00% (75.00% to 75.00%).",
        "Its PIT is not uniform: p 0.010.",
    ]
    assert answers["Does the copula help?"] == [
        "In energy score, vol-table beats independent sampling: skill +2.00% (+1.00% to +3.00%)."
    ]
    assert answers["Scale or direction?"][0].startswith("Its skill is in scale, not direction: QLIKE skill +20.00%")
    assert answers["Over which baseline?"] == build_verdict(report_data)["Over which baseline?"]


def test_failed_model_is_listed_first(report_data):
    answers = build_verdict(replace(report_data, failed={"mine": "It diverged.\nTraceback"}))
    assert next(iter(answers.values())) == ["mine failed, and is left out: It diverged."]


def test_the_fan_pairs_each_forecast_with_its_own_outcome(feed, report_data):
    expected = feed.workspace.sql("""
        SELECT origin, horizon, q95, value FROM lab.predictions JOIN lab.labels USING (symbol, origin, target, horizon)
        WHERE model = 'vol-table' AND role = 'validation' AND symbol = 'SIM1' ORDER BY ALL""")
    assert report_data.scored("vol-table", True).select(expected.columns).equals(expected)


def test_the_page_stays_small_with_40_models_and_500_symbols(report_data, tmp_path):
    names = pl.DataFrame({"name": ["vol-table", *(f"model-{number}" for number in range(38))]})
    symbols = [f"SYMBOL{number}" for number in range(500)]

    def replicate_models(rows):
        replicas = rows.filter(model="vol-table").join(names, how="cross").with_columns(model="name").drop("name")
        return pl.concat([replicas, rows.filter(model="marginal")])

    ranking = report_data.ranking_scores.filter(pl.col("horizon").is_null(), slice="symbol=SIM1").drop("slice")
    sliced = ranking.join(pl.DataFrame({"slice": [f"symbol={symbol}" for symbol in symbols]}), how="cross")
    metrics = replicate_models(pl.concat([report_data.metrics, sliced], how="diagonal"))
    large = replace(
        report_data,
        metrics=metrics,
        boards={"validation": build_leaderboard(metrics, report_data.ranking_metric, [], report_data.baselines)},
        significance=replicate_models(report_data.significance),
        split_plan=report_data.split_plan.model_copy(update={"universe": tuple(symbols)}),
        coverage=report_data.coverage.filter(symbol="SIM1")
        .drop("symbol")
        .join(pl.DataFrame({"symbol": symbols}), how="cross"),
    )
    write_report(large, tmp_path, tmp_path)
    assert "the best and the worst 20 of 502 symbols" in (tmp_path / REPORT_PAGE_FILE).read_text()
    assert (tmp_path / REPORT_PAGE_FILE).stat().st_size < 2e6


def test_new_bars_render_no_figure_and_a_model_change_renders_only_affected_ones(feed, report_data, monkeypatch):
    rendered = []
    monkeypatch.setattr(
        rendering, "render_png", lambda figure_spec, simulated: rendered.append(figure_spec.name) or b""
    )
    feed.advance_to_day(95)
    assert "lab/report" in build_assets(feed.workspace, "lab/report")
    assert 'id="forward"' in feed.workspace.report("lab").path.read_text()
    assert rendered == []
    feed.update_study(models=[{"name": "vol-table", "params": {"buckets": 3}}])
    build_assets(feed.workspace, "lab/report")
    assert {"by_horizon", "calibration", "fans"} <= set(rendered)
    assert not {"timeline", "coverage"} & set(rendered)
