"""The backtests asset: the validation profit of each model's signals, net of costs and funding."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import polars as pl
from pydantic import JsonValue

from purgeline.assets.engine.step import AssetCheck, BuildResult, Context, Step, StepSummary, make_contract_check
from purgeline.assets.model_io.data_loader import ModelDataLoader
from purgeline.assets.model_io.kinds.kind_registry import get_forecast_kind
from purgeline.assets.steps.dataset.as_of_tables import AsOfTableStep
from purgeline.assets.steps.evaluation.metrics import MetricsStep
from purgeline.assets.steps.evaluation.step_records import BacktestArguments
from purgeline.assets.study.trading_days import make_day_bootstrap
from purgeline.ml.scores.accounting import compound_returns, compute_funding_paid
from purgeline.ml.scores.backtest import TradeCandidates
from purgeline.ml.scores.bootstrap import Score
from purgeline.ml.scores.losses import compute_signal
from purgeline.warehouse.arrays import Floats, Ints, to_epoch_microseconds, to_time_column
from purgeline.warehouse.as_of.funding import FUNDING_TABLE
from purgeline.warehouse.contracts.evaluation import ALWAYS_LONG, BACKTESTS_CONTRACT, TRADES_CONTRACT
from purgeline.warehouse.labels.returns import TradedReturn
from purgeline.warehouse.role import Role
from purgeline.warehouse.store.records import Block, BlockPlan, Manifest
from purgeline.warehouse.timestamps import to_datetime

_TUNING_FRACTION = 1 / 3
# Rare trades cluster in a few volatile days, which are too small a sample for a confidence interval.
_MIN_TRADING_DAYS = 30


class BacktestsStep(Step):
    """Tunes thresholds on the first third of validation, and trades and reports only the remainder.

    Every origin is tradable. Label filters do not apply, because their result is unknown at the origin.
    """

    table = "backtests"
    time_column_name = None

    def __init__(self, metrics: MetricsStep, as_of_tables: Mapping[str, AsOfTableStep]) -> None:
        self.metrics = metrics
        self.funding = as_of_tables.get(FUNDING_TABLE)
        self.study = metrics.study
        self.costs = np.array(self.study.settings.costs_bps)
        description = "Each model's signals traded one position at a time from the next open, beside always-long."
        super().__init__(
            f"{self.study.name}/backtests",
            description,
            [*metrics.parents, self.funding],
            {"costs": self.study.settings.costs_bps},
        )

    def plan(self, context: Context) -> Iterator[BlockPlan]:
        study = self.study
        models = (fit.model for fit in self.metrics.predictions.get_successful_fits(context).values())
        signal_sources = {
            model.name: model.name
            for model in models
            if get_forecast_kind(model.task.kind).has_signal(study, model.task.target)
        }
        for name, source in (signal_sources | {ALWAYS_LONG: study.baselines[0]}).items():
            blocks = dict(self.metrics.select_forecast_blocks(context, [source], self.metrics.tables.labels))
            if self.funding:
                blocks[self.funding] = context.get_current_manifest(self.funding).blocks
            fingerprint_inputs = self.metrics.predictions.get_role_digests(context, blocks, Role.VALIDATION)
            yield self.make_plan(name, fingerprint_inputs, blocks, arguments=BacktestArguments(source=source).to_dict())

    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        study = self.study
        calendar = self.study.calendar
        loader = ModelDataLoader(self.metrics.tables, context, context.get_inputs_by_parent(plan, self))
        origins, forecast = self.metrics.load_forecast(loader, BacktestArguments.from_plan(plan).source)
        order = origins.with_row_index().sort("symbol", "origin")["index"].to_numpy()
        origin_times = to_epoch_microseconds(origins["origin"])[order]
        origins = origins[order]
        gross = loader.load_outcomes(origins, TradedReturn.kind)
        entry_gap = loader.load_outcomes(origins, "return")[:, 0] - gross[:, 0]
        signals = (
            np.ones_like(gross) if plan.name == ALWAYS_LONG else compute_signal(forecast[order], study.settings.levels)
        )
        slots = calendar.get_slots(origin_times - 1)
        start_keys = (origins["symbol"].rle_id().to_numpy().astype(np.int64) << 40) + slots
        tuning_end = int(origin_times.min() + _TUNING_FRACTION * np.ptp(origin_times))
        summaries = []
        trades = []
        for column, horizon in enumerate(study.horizons):
            open_times = calendar.get_open_times(slots + 1)
            close_times = calendar.get_close_times(slots + horizon)
            is_tradable = ~calendar.crosses_session_close(slots, horizon)
            candidates = TradeCandidates(
                start_keys,
                start_keys + horizon,
                signals[:, column],
                gross[:, column],
                self._compute_funding_paid(loader, origins, open_times, close_times),
                np.where(is_tradable, entry_gap, np.nan),
            )
            thresholds = candidates.tune_thresholds(is_tradable & (close_times < tuning_end), self.costs / 1e4)
            for threshold in np.unique(thresholds):
                trade_indices = candidates.select_trades(is_tradable & (origin_times >= tuning_end), threshold)
                keys = {"model": plan.name, "horizon": horizon, "threshold": float(threshold)}
                table = _build_trades_table(
                    origins[trade_indices], candidates, trade_indices, open_times, close_times
                ).with_columns(**{name: pl.lit(value) for name, value in keys.items()})
                trades.append(table.select(list(TRADES_CONTRACT.columns)).cast(dict(TRADES_CONTRACT.columns)))  # type: ignore[arg-type]
                for cost in self.costs[thresholds == threshold]:
                    summaries.append(
                        keys
                        | {"cost_bps": cost, "start": to_datetime(tuning_end)}
                        | self._summarize_trades(table, cost)
                    )
        backtests = pl.DataFrame(summaries, schema=dict(BACKTESTS_CONTRACT.columns)).sort("horizon", "cost_bps")
        return BuildResult({self.table: backtests, "trades": pl.concat(trades)})

    def _compute_funding_paid(
        self, loader: ModelDataLoader, origins: pl.DataFrame, open_times: Ints, close_times: Ints
    ) -> Floats:
        if not self.funding:
            return np.zeros(origins.height)
        paid = np.full(origins.height, np.nan)
        for (symbol,), rates in loader.scan_step(self.funding).sort("ts").collect().group_by("symbol"):
            is_symbol = (origins["symbol"] == symbol).to_numpy()
            paid[is_symbol] = compute_funding_paid(
                to_epoch_microseconds(rates["ts"]),
                rates["funding_rate"].to_numpy(),
                open_times[is_symbol],
                close_times[is_symbol],
            )
        return paid

    def _summarize_trades(self, trades: pl.DataFrame, cost_bps: float) -> dict[str, object]:
        priced = trades.drop_nulls(["gross_bps", "funding_bps"])
        counts: dict[str, object] = {"trades": priced.height, "unpriced": trades.height - priced.height}
        if priced.is_empty():
            return counts
        profit = pl.col("gross_bps") + pl.col("gap_bps") - pl.col("funding_bps")
        priced = priced.with_columns(profit_bps=profit, net_bps=profit - pl.col("turnover") * cost_bps)
        bootstrap = make_day_bootstrap(self.study, priced["origin"])
        draws = bootstrap.compute_mean(priced["net_bps"].to_numpy())
        net = Score(
            "net", None, draws if bootstrap.day_indices.max() >= _MIN_TRADING_DAYS - 1 else draws[:1], priced.height
        )
        means = priced.select(pl.col("gross_bps", "gap_bps", "funding_bps", "turnover").mean()).row(0, named=True)
        totals = [compound_returns(rows["net_bps"].to_numpy() / 1e4) for rows in priced.partition_by("symbol")]
        return {
            **counts,
            **means,
            "net_bps": net.value,
            "low": net.interval[0],
            "high": net.interval[1],
            "break_even_bps": priced["profit_bps"].to_numpy().mean() / means["turnover"] if means["turnover"] else None,
            "total_bps": 1e4 * np.mean(totals),
        }

    def get_notes(self, context: Context, blocks: Sequence[Block]) -> dict[str, JsonValue]:
        return self.metrics.get_notes(context, blocks)

    def get_checks(self) -> list[AssetCheck]:
        return [
            make_contract_check(self.table, lambda batch: BACKTESTS_CONTRACT),
            make_contract_check("trades", lambda batch: TRADES_CONTRACT, "trades_contract"),
        ]

    def build_summary(self, context: Context, manifest: Manifest) -> StepSummary:
        backtests = (
            context.scan_table(manifest.blocks, self.table)
            .filter(pl.col("horizon") == self.study.horizons[-1])
            .collect()
        )
        return StepSummary(
            tables={
                "longest horizon": backtests.select("model", "cost_bps", "trades", "net_bps", "low", "high").head(40)
            }
        )


def _build_trades_table(
    origins: pl.DataFrame, candidates: TradeCandidates, trade_indices: Ints, open_times: Ints, close_times: Ints
) -> pl.DataFrame:
    results = candidates.compute_results(trade_indices)
    return origins.select(
        "symbol",
        "origin",
        opened_at=to_time_column(open_times[trade_indices]),
        closed_at=to_time_column(close_times[trade_indices]),
        side=pl.Series(results.side),
        gross_bps=pl.Series(1e4 * results.gross, nan_to_null=True),
        gap_bps=pl.Series(1e4 * results.gap, nan_to_null=True),
        funding_bps=pl.Series(1e4 * results.funding, nan_to_null=True),
        turnover=pl.Series(results.turnover),
    )
