"""The significance asset: tests against each baseline, multiple-testing corrections and the model confidence set."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from pydantic import JsonValue

from purgeline.assets.engine.step import AssetCheck, BuildResult, Context, Step, StepSummary, make_contract_check
from purgeline.assets.model_io.data_loader import ModelDataLoader
from purgeline.assets.model_io.kinds.forecast_kind import (
    Scorer,
)
from purgeline.assets.model_io.kinds.kind_registry import get_study_kinds
from purgeline.assets.steps.evaluation.metrics import MetricsStep
from purgeline.assets.steps.evaluation.step_records import SignificanceArguments
from purgeline.assets.study.trading_days import make_day_bootstrap
from purgeline.ml.scores.registry import get_metric
from purgeline.ml.scores.scorers import get_candidate_losses
from purgeline.ml.scores.significance import (
    PairedComparison,
    adjust_p_values,
    compare_paired_losses,
    compute_mcs_p_values,
)
from purgeline.warehouse.arrays import Floats, to_epoch_microseconds
from purgeline.warehouse.contracts.evaluation import SIGNIFICANCE_CONTRACT
from purgeline.warehouse.contracts.paths import INDEPENDENT
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.report.leaderboard import is_leaky
from purgeline.warehouse.role import Role
from purgeline.warehouse.settings import look_up_name
from purgeline.warehouse.store.records import Block, BlockPlan, Manifest

_CONFIDENCE_SET_ALPHA = 0.1


@dataclass(frozen=True)
class Comparison:
    """A paired test of models `a` and `b` on the same validation rows.

    `skill` is `1 - loss_a / loss_b`, and `low` and `high` bound its 95% interval.
    """

    a: str
    b: str
    loss: str
    loss_a: float
    loss_b: float
    skill: float
    low: float | None
    high: float | None
    p_value: float
    rows: int
    caveat: str | None

    @property
    def winner(self) -> str | None:
        """The better model, or None if the interval is missing or contains zero, or if the split is a leaky control."""
        if self.low is None or self.high is None or is_leaky(self.caveat):
            return None
        return self.a if self.low > 0 else self.b if self.high < 0 else None


class SignificanceStep(Step):
    table = "significance"
    time_column_name = None
    kinds = ("scipy",)

    def __init__(self, metrics: MetricsStep) -> None:
        self.metrics = metrics
        self.study = metrics.study
        kind_losses = (loss for kind in get_study_kinds(self.study) for loss in kind.loss_names)
        metric = get_metric(self.study.settings.ranking.by)
        row_losses = get_candidate_losses(metric)
        # Stored hits are not losses, so a path study that is ranked by an accuracy is tested on CRPS.
        path_losses = [metric.path_loss.key] if metric.path_loss and not metric.path_loss.miss_name else []
        self._loss_names = tuple(dict.fromkeys([*path_losses, *kind_losses, *(loss.name for loss in row_losses)]))
        self._directional_loss_names = {loss.name for loss in row_losses if loss.is_directional}
        description = "Diebold-Mariano and bootstrap tests, with Holm and Benjamini-Hochberg, and the confidence set."
        settings = {**metrics.settings, "ranking": self.study.settings.ranking.by, "stride": self.study.stride}
        super().__init__(f"{self.study.name}/significance", description, metrics.parents, settings)

    def plan(self, context: Context) -> Iterator[BlockPlan]:
        predictions = self.metrics.predictions
        names = list(predictions.get_successful_fits(context))
        blocks = self.metrics.select_scoring_blocks(context, names)
        fingerprint_inputs = [names, predictions.get_role_digests(context, blocks, Role.VALIDATION)]
        yield self.make_plan(
            self.table, fingerprint_inputs, blocks, arguments=SignificanceArguments(models=list(names)).to_dict()
        )

    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        study = self.study
        loader = ModelDataLoader(self.metrics.tables, context, context.get_inputs_by_parent(plan, self))
        baseline_scorer = self._load_scorer(loader, study.baselines[0])
        loss = next(loss for loss in self._loss_names if baseline_scorer.get_row_losses(loss) is not None)
        losses = {}
        copula_tests = dict[tuple[str, str], PairedComparison]()
        for name in SignificanceArguments.from_plan(plan).models:
            if self._are_comparable(name, baseline_scorer.model.name, loss):
                scorer = baseline_scorer if name == baseline_scorer.model.name else self._load_scorer(loader, name)
                if (model_losses := scorer.get_row_losses(loss)) is not None:
                    losses[name] = model_losses
                copula_tests |= self._compare_with_independence(scorer)
        bootstrap = make_day_bootstrap(study, baseline_scorer.origins["origin"])
        p_values = compute_mcs_p_values(np.column_stack(list(losses.values())), bootstrap, study.settings.seed)
        set_p_values = {name: p_value for name, p_value in zip(losses, p_values, strict=True) if not np.isnan(p_value)}
        records: list[tuple[object, ...]] = []
        untested = dict(losses)
        for baseline in filter(losses.__contains__, study.baselines):
            del untested[baseline]
            tests = {
                (name, loss): self._run_paired_test(model_losses, losses[baseline], baseline_scorer)
                for name, model_losses in untested.items()
            }
            records += _iter_test_records(tests, baseline, set_p_values)
        records += _iter_test_records(copula_tests, INDEPENDENT, {})
        return BuildResult(
            {self.table: pl.DataFrame(records, schema=dict(SIGNIFICANCE_CONTRACT.columns), orient="row").fill_nan(None)}
        )

    def _compare_with_independence(self, scorer: Scorer) -> Iterator[tuple[tuple[str, str], PairedComparison]]:
        """Yield the paired tests of a copula against independent steps, keyed by model and loss."""
        for loss, independent_losses in scorer.get_independent_losses().items():
            if (model_losses := scorer.get_row_losses(loss)) is not None:
                yield (scorer.model.name, loss), self._run_paired_test(model_losses, independent_losses, scorer)

    def compare_models(self, context: Context, a: str, b: str) -> Comparison:
        """Compare models `a` and `b` on the first loss that both support and on which they differ.

        A copula ties with its parent on CRPS, for example. Raises `DataError` if they have no loss in common.
        """
        names = [look_up_name(name, self.study.models, "model").name for name in (a, b)]
        self.metrics.predictions.require_successful_fits(context, names)
        loader = ModelDataLoader(self.metrics.tables, context, self.metrics.select_scoring_blocks(context, names))
        scorer_a, scorer_b = (self._load_scorer(loader, name) for name in names)
        candidates = (
            (loss, scorer_a.get_row_losses(loss), scorer_b.get_row_losses(loss))
            for loss in self._loss_names
            if self._are_comparable(a, b, loss)
        )
        common = [
            (loss, losses_a, losses_b)
            for loss, losses_a, losses_b in candidates
            if losses_a is not None and losses_b is not None
        ]
        if not common:
            raise DataError(f"{a} and {b} forecast different things, so they have no loss in common.")
        loss, losses_a, losses_b = min(
            common, key=lambda candidate: np.array_equal(candidate[1], candidate[2], equal_nan=True)
        )
        test = self._run_paired_test(losses_a, losses_b, scorer_a)
        caveat = "; ".join(dict.fromkeys(self.metrics.get_fold_caveats(loader, names).values())) or None
        skill = test.skill
        low, high = test.skill.interval
        return Comparison(a, b, loss, *test.losses, skill.value, low, high, test.test.p_value, skill.n, caveat)

    def _are_comparable(self, name: str, other_name: str, loss: str) -> bool:
        tasks = self.study.models[name].task, self.study.models[other_name].task
        return tasks[0].target == tasks[1].target or (
            loss in self._directional_loss_names and tasks[0].horizons == tasks[1].horizons
        )

    def _load_scorer(self, loader: ModelDataLoader, name: str) -> Scorer:
        return self.metrics.load_scorer(loader, self.study.models[name], baselines=())

    def _run_paired_test(self, model_losses: Floats, other_losses: Floats, scorer: Scorer) -> PairedComparison:
        origins = scorer.origins["origin"]
        overlap = -(-self.study.horizons[-1] // self.study.stride) - 1
        return compare_paired_losses(
            model_losses, other_losses, to_epoch_microseconds(origins), make_day_bootstrap(self.study, origins), overlap
        )

    def get_checks(self) -> list[AssetCheck]:
        return [make_contract_check(self.table, lambda batch: SIGNIFICANCE_CONTRACT)]

    def build_summary(self, context: Context, manifest: Manifest) -> StepSummary:
        tests = context.scan_table(manifest.blocks, self.table).select(
            "model", "baseline", "skill", "low", "high", "p_holm"
        )
        return StepSummary(tables={"tests": tests.collect()})

    def get_notes(self, context: Context, blocks: Sequence[Block]) -> dict[str, JsonValue]:
        return self.metrics.get_notes(context, blocks)


def _iter_test_records(
    tests: Mapping[tuple[str, str], PairedComparison], baseline: str, set_p_values: Mapping[str, float]
) -> Iterator[tuple[object, ...]]:
    """Yield a row for each of `tests` against `baseline`, which are corrected as one family.

    `tests` is keyed by model and loss. `set_p_values` holds each model's p-value in the model confidence set.
    """
    corrected = adjust_p_values([test.test.p_value for test in tests.values()]) if tests else ((), ())
    for ((name, loss), test), holm, bh in zip(tests.items(), *corrected, strict=True):
        skill = test.skill
        p_values = (test.test.p_value, holm, bh, test.p_bootstrap, set_p_values.get(name))
        in_set = bool(set_p_values[name] >= _CONFIDENCE_SET_ALPHA) if name in set_p_values else None
        yield name, baseline, loss, skill.value, *skill.interval, test.test.statistic, *p_values, in_set, skill.n
