"""The check that a change to the source files removes no published bar."""

import polars as pl

from purgeline.assets.engine.step import UnpublishedVersion
from purgeline.warehouse.ingest.files import matches_any_pattern
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.ingest.step_records import ReaderArguments
from purgeline.warehouse.store.records import Block, CheckResult
from purgeline.warehouse.timestamps import format_timestamp, to_microseconds

_BAR_KEYS = ["symbol", "ts"]
# Bars that were read with other values of these settings have other keys, so they cannot be compared.
_KEY_SETTINGS = ("interval", "calendar", "timezone", "stamp", "date_order", "symbol", "symbol_path")


def check_history(dataset: Dataset, candidate: UnpublishedVersion) -> CheckResult:
    """Fail if `candidate` lacks a published bar that the settings of `dataset` still select, unless `allow_shrink`."""
    lost_bars = _find_lost_bars(dataset, candidate)
    if lost_bars.is_empty():
        return CheckResult(passed=True, message="The source files still hold every published bar.")
    symbol = lost_bars[0, "symbol"]
    timestamps = lost_bars.filter(symbol=symbol)["ts"].to_physical()
    summary = (
        f"The source files have lost {lost_bars.height:,} of the published bars, such as those of {symbol} "
        f"from {format_timestamp(timestamps[0])} to {format_timestamp(timestamps[-1])} UTC."
    )
    if dataset.allow_shrink:
        return CheckResult(passed=True, message=summary)
    return CheckResult(
        passed=False,
        message=f"{summary} Restore the rows; a file of their own will do. To continue without them, "
        "narrow `since:`, `until:` or `symbols:`, or set `allow_shrink: true`.",
    )


def _find_lost_bars(dataset: Dataset, candidate: UnpublishedVersion) -> pl.DataFrame:
    """Return the sorted keys of the selected, published bars that `candidate` lacks because a file has changed."""
    context = candidate.context
    manifest = candidate.manifest
    published = context.store.read_manifest(manifest.key)
    if not published or not manifest.blocks:
        return pl.DataFrame()
    current_hashes = {source.sha256 for block in manifest.blocks for source in block.sources}
    current_blocks = {block.name: block for block in manifest.blocks}
    key_settings = _get_key_settings(manifest.blocks[0])
    lost_frames = []
    for block in published.blocks:
        replaced_files = [source.file for source in block.sources if source.sha256 not in current_hashes]
        if (
            not replaced_files
            or not block.rows
            or any(_is_deselected(file, dataset) for file in replaced_files)
            or _get_key_settings(block) != key_settings
            or not context.store.has_block(block.fingerprint)
        ):
            continue
        keys = context.scan_table([block], "bars").select(_BAR_KEYS).filter(_build_selection(dataset))
        if current_block := current_blocks.get(block.name):
            keys = keys.join(context.scan_table([current_block], "bars").select(_BAR_KEYS), _BAR_KEYS, "anti")
        lost_frames.append(keys.collect())
    return pl.concat(lost_frames).sort(_BAR_KEYS) if lost_frames else pl.DataFrame()


def _get_key_settings(block: Block) -> list[object]:
    reader_settings = ReaderArguments.from_plan(block).reader_settings
    return [reader_settings.get(name) for name in _KEY_SETTINGS]


def _is_deselected(file: str, dataset: Dataset) -> bool:
    """Return whether the user has taken `file` out of `dataset`, through `exclude` or `files`."""
    is_listed = bool(dataset.source) or matches_any_pattern(file, (*dataset.files, *dataset.actions))
    return not is_listed or matches_any_pattern(file, dataset.exclude)


def _build_selection(dataset: Dataset) -> pl.Expr:
    is_selected = pl.lit(True)
    if dataset.symbols:
        is_selected &= pl.col("symbol").is_in(dataset.symbols)
    if dataset.since:
        is_selected &= pl.col("ts").to_physical() >= to_microseconds(dataset.since)
    if dataset.until:
        is_selected &= pl.col("ts").to_physical() < to_microseconds(dataset.until)
    return is_selected
