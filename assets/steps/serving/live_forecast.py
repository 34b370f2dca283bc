"""Issues a forecast from the latest complete bar, outside a Dagster run."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
import polars as pl

from purgeline.assets.engine.lifecycle import sort_topologically
from purgeline.assets.engine.preview_context import PreviewContext
from purgeline.assets.engine.step import Step
from purgeline.assets.model_io.data_loader import ModelDataLoader, ModelInputSteps
from purgeline.assets.model_io.replay import build_blocks_at_slot
from purgeline.assets.steps.dataset.files import get_current_timestamp
from purgeline.assets.steps.dataset.price_jumps import (
    describe_withheld_forecasts,
    list_unexplained_jumps,
    write_actions_draft,
)
from purgeline.assets.steps.inputs.origins import OriginStep
from purgeline.assets.steps.serving.forecast_issuance import (
    find_last_bar_times,
    group_origins_by_version,
    issue_forecasts,
)
from purgeline.assets.steps.serving.forward_origins import exclude_sealed_origins, get_forward_seals
from purgeline.assets.steps.serving.serving_model import ServingModel
from purgeline.assets.study.resolved_study import StudyModel
from purgeline.warehouse.arrays import to_epoch_microseconds, to_time_column
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.lineage.input_lineage import get_pinned_arguments
from purgeline.warehouse.serving_records.archive import ServingArchive
from purgeline.warehouse.serving_records.entries import ServedVersion
from purgeline.warehouse.store.records import Block
from purgeline.warehouse.timestamps import DAY, format_timestamp, to_datetime, to_microseconds

_KEYS = ["symbol", "origin"]
_MAX_LISTED_SYMBOLS = 5
_log = logging.getLogger("purgeline")


def issue_live_forecasts(
    context: PreviewContext, served: ServingModel, on_withheld: Callable[[str], object]
) -> pl.DataFrame:
    """Issue and return the rows of `<study>.forecasts` for each symbol's latest origin.

    The added column `stale` is true if a later bar has closed that is not in the source files. A symbol with an
    unexplained jump gets no forecast: `on_withheld` is called with the reason, and DataError is raised if none is left.
    """
    archive = served.get_archive(context.root)
    calendar = served.study.calendar
    with archive.open_for_writing() as promotions:
        model = served.study.models[served.resolve_champion(context, promotions).model]
    for step in sort_topologically(served.tables.get_input_steps(model)):
        if not isinstance(step, OriginStep):
            context.update_step(step)
    _log_dataset_warnings(context)
    last_bar_times = find_last_bar_times(context, served)
    origins = _select_latest_origins(context, served, last_bar_times)
    unsealed_symbols = set(origins["symbol"])
    origins = _withhold_symbols_with_jumps(context, served, origins, on_withheld)
    parts = []
    for version, version_origins in group_origins_by_version(served, promotions, origins):
        with archive.open_for_writing():
            if (
                new_origins := version_origins.join(
                    _read_issued(archive, version, version_origins), on=_KEYS, how="anti", maintain_order="left"
                )
            ).height:
                blocks = _build_input_blocks(
                    context, served.tables, model, {symbol: last_bar_times[symbol] for symbol in new_origins["symbol"]}
                )
                issue_forecasts(served, version, ModelDataLoader(served.tables, context, blocks), new_origins)
            parts.append(_read_issued(archive, version, version_origins))
    rows = pl.concat(parts, how="diagonal").sort(_KEYS, maintain_order=True)
    missing_bar_counts = {symbol: _count_bars_since(calendar, last_bar_times[symbol]) for symbol in origins["symbol"]}
    stale = {symbol: count for symbol, count in missing_bar_counts.items() if count}
    if stale:
        _log.warning(_format_stale_warning(calendar, stale, last_bar_times))
    if overrun_horizon := _find_horizon_past_close(calendar, rows):
        _log.warning(
            f"The session closes before the {overrun_horizon}-bar horizon ends. No such outcome is ever trained on or "
            "scored, so disregard that horizon and any longer one."
        )
    if sealed_symbols := sorted(set(served.get_split_plan(context).universe) - unsealed_symbols):
        _log.warning(
            f"No forecast for {_format_symbols(sealed_symbols)}: the last bar lies in or before a sealed holdout."
        )
    return rows.with_columns(stale=pl.col("symbol").is_in(list(stale)))


def _withhold_symbols_with_jumps(
    context: PreviewContext, served: ServingModel, origins: pl.DataFrame, on_withheld: Callable[[str], object]
) -> pl.DataFrame:
    """Return `origins` without the symbols that have an unexplained jump."""
    bars = context.get_current_manifest(served.tables.labels.bars)
    if not (jumps := list_unexplained_jumps(bars, set(origins["symbol"]))):
        return origins
    write_actions_draft(context.root, bars)
    on_withheld(message := describe_withheld_forecasts(bars, jumps))
    if (origins := origins.filter(~pl.col("symbol").is_in([jump.symbol for jump in jumps]))).is_empty():
        raise DataError(message)
    _log.warning(message)
    return origins


def _log_dataset_warnings(context: PreviewContext) -> None:
    """Log the failed checks of the steps that `context` updated, as a run does. Jumps have a warning of their own."""
    for manifest in context.unpublished.values():
        for name, result in manifest.verdicts.items():
            if not result.passed and name != "splits":
                _log.warning(f"{manifest.key}, check {name}: {result.message}")


def _read_issued(archive: ServingArchive, version: ServedVersion, origins: pl.DataFrame) -> pl.DataFrame:
    """Return the forecasts that `version` has issued for `origins`.

    A batch is never older than its origins, so only recent batches are read.
    """
    earliest = min(int(to_epoch_microseconds(origins["origin"]).min()), get_current_timestamp() - DAY)
    if (rows := archive.scan_forecasts(since=to_datetime(earliest))) is None:
        return origins.clear()
    version_rows = rows.filter(pl.col("version") == version.number)
    return version_rows.join(origins.lazy(), on=_KEYS, how="semi", maintain_order="left").collect()


def _select_latest_origins(
    context: PreviewContext, served: ServingModel, last_bar_times: Mapping[str, int]
) -> pl.DataFrame:
    """Return each symbol's latest unsealed origin, if its longest horizon ends after all pinned periods."""
    calendar = served.study.calendar
    anchor = to_microseconds(served.get_split_plan(context).refit_anchor)
    slots = calendar.get_slots(np.array(list(last_bar_times.values()), np.int64))
    latest = pl.DataFrame({"symbol": list(last_bar_times), "origin": to_time_column(calendar.get_close_times(slots))})
    latest = latest.filter(calendar.get_close_times(slots + served.study.horizons[-1]) >= anchor)
    if (origins := exclude_sealed_origins(served, latest, get_forward_seals(context, served))).is_empty():
        raise DataError("The latest bars lie in or before a sealed holdout, so nothing is forecast. Add newer bars.")
    return origins


def _build_input_blocks(
    context: PreviewContext, tables: ModelInputSteps, model: StudyModel, last_bar_times: Mapping[str, int]
) -> dict[Step, list[Block]]:
    pinned = {
        step.table: get_pinned_arguments(context.get_current_manifest(step).blocks[-1])
        for step in tables.get_lookbacks(model)
    }
    blocks = defaultdict[Step, list[Block]](list)
    for last_bar_time in sorted(set(last_bar_times.values())):
        symbols = [symbol for symbol in last_bar_times if last_bar_times[symbol] == last_bar_time]
        slot = tables.study.calendar.get_slots(np.array([last_bar_time]))
        for step, step_blocks in build_blocks_at_slot(context, tables, model, symbols, int(slot[0]), pinned).items():
            blocks[step] += step_blocks
    return blocks


def _find_horizon_past_close(calendar: Calendar, rows: pl.DataFrame) -> int | None:
    """Return the shortest horizon that extends past the session close from any origin in `rows`, or None."""
    slots = calendar.get_slots(to_epoch_microseconds(rows["origin"].unique()) - 1)
    return next(
        (
            horizon
            for horizon in rows["horizon"].unique().sort()
            if calendar.crosses_session_close(slots, horizon).any()
        ),
        None,
    )


def _count_bars_since(calendar: Calendar, last_bar_time: int) -> int:
    """Return the number of bars that have closed since the bar that opened at `last_bar_time`."""
    return max(
        0, len(calendar.get_slot_range(last_bar_time, calendar.get_first_unfinished_open(get_current_timestamp()))) - 1
    )


def _format_stale_warning(calendar: Calendar, stale: Mapping[str, int], last_bar_times: Mapping[str, int]) -> str:
    newest = min(stale, key=stale.__getitem__)
    close_time = format_timestamp(
        int(calendar.get_close_times(calendar.get_slots(np.array([last_bar_times[newest]])))[0])
    )
    return (
        f"The bars of {_format_symbols(list(stale))} are stale: the latest closed at {close_time} UTC, "
        f"and {stale[newest]:,} more have closed since. This forecast starts there, not now."
    )


def _format_symbols(symbols: list[str]) -> str:
    suffix = f" and {len(symbols) - _MAX_LISTED_SYMBOLS} more" if len(symbols) > _MAX_LISTED_SYMBOLS else ""
    return ", ".join(symbols[:_MAX_LISTED_SYMBOLS]) + suffix
