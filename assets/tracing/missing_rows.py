"""Explanations of why an origin has no row, and the nearest origins that have one."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from purgeline.assets.tracing.study_reader import StudyReader
from purgeline.warehouse.arrays import Ints, to_epoch_microseconds
from purgeline.warehouse.store.records import Block
from purgeline.warehouse.timestamps import format_duration, format_timestamp, to_datetime


def explain_missing_origin(study: StudyReader, symbol: str, origin: int) -> str:
    """Return the reason why `symbol` has no feature or label row at `origin`."""
    calendar = study.snapshot.dataset.trading_calendar
    metadata = study.grid_metadata
    slot = calendar.get_slots(np.array([origin - 1]))
    open_time = int(calendar.get_open_times(slot)[0])
    close_time = int(calendar.get_close_times(slot)[0])
    if close_time != origin:
        return f"An origin is the close of a bar, and no {format_duration(metadata.interval)} bar closes then."
    if not study.snapshot.read_bars([symbol], open_time, open_time + 1).height:
        return explain_missing_bar(study, symbol, open_time)
    if not calendar.is_on_stride(slot, metadata.stride)[0]:
        return f"It is off the study's stride, which takes an origin every {metadata.stride} bars."
    return f"Its bar came after {study.name} was last run. Bring it up to date with `purgeline run {study.name}`."


def explain_missing_bar(study: StudyReader, symbol: str, open_time: int) -> str:
    """Return the reason why `symbol` has no bar that opens at `open_time`."""
    symbol_blocks = [
        block for block in study.store_reader.get_blocks(study.grid_metadata.bars) if symbol in block.symbols
    ]
    end = study.snapshot.dataset.trading_calendar.get_first_unfinished_open(open_time + study.grid_metadata.interval)
    predicates = (
        pl.col("symbol") == symbol,
        pl.col("ts").is_between(to_datetime(open_time), to_datetime(end), closed="left"),
    )
    blocks = (*study.store_reader.get_blocks(f"{study.snapshot.name}/files"), *symbol_blocks)
    if (rejects := study.store_reader.read_table(blocks, "rejects", *predicates)).height:
        file, row, reason = rejects.select("file", "row", "reason").row(0)
        return f"The bar that opens at {format_timestamp(open_time)} was left out: {file} row {row}, {reason}."
    bar_times = to_epoch_microseconds(
        study.store_reader.read_table([*symbol_blocks[:2], *symbol_blocks[-2:]], "bars", predicates[0])["ts"]
    )
    if len(bar_times) and not bar_times.min() < open_time < bar_times.max():
        return (
            f"The bars of {symbol} run from {format_timestamp(int(bar_times.min()))} "
            f"to {format_timestamp(int(bar_times.max()))}."
        )
    return f"No file has a row for the bar of {symbol} that opens at {format_timestamp(open_time)}."


def explain_excluded_symbol(study: StudyReader, symbol: str) -> str | None:
    """Return the reason why `symbol` is outside the universe of `study`, or None if it is inside."""
    split_plan = study.split_plan
    if symbol in split_plan.excluded:
        return (
            f"{symbol} is outside the study's universe: it has bars in {split_plan.excluded[symbol]:.0%} of its "
            f"training slots, and `min_coverage` is {split_plan.min_coverage:.0%}."
        )
    if symbol not in split_plan.universe:
        return (
            f"{symbol} is outside the study's universe, since it came after the split was pinned. "
            f"`purgeline repin {study.name}` adds it."
        )
    return None


def describe_nearest_rows(study: StudyReader, blocks: Sequence[Block], table: str, symbol: str, origin: int) -> str:
    """Return a sentence with the origins of `symbol` just before and after `origin` in `table` of `blocks`."""
    symbol_blocks = [block for block in blocks if symbol in block.symbols and block.rows]
    earlier = sorted(
        (block for block in symbol_blocks if (block.first or 0) < origin),
        key=lambda block: min(block.last or 0, origin),
    )
    later = sorted(
        (block for block in symbol_blocks if (block.last or 0) > origin),
        key=lambda block: max(block.first or 0, origin),
    )
    paths = study.store_reader.store.get_table_paths([*earlier[-2:], *later[:2]], table)
    if not paths:
        return ""
    scans = (pl.scan_parquet(path, glob=False).filter(pl.col("symbol") == symbol).select("origin") for path in paths)
    return describe_nearest_origins(to_epoch_microseconds(pl.concat(scans).collect()["origin"]), origin)


def describe_nearest_origins(origins: Ints, origin: int) -> str:
    """Return a sentence with the `origins` just before and after `origin`, or an empty string if there are none."""
    neighbors = [*np.sort(origins[origins < origin])[-1:], *np.sort(origins[origins > origin])[:1]]
    return f"Nearest origins with a row: {' and '.join(map(format_timestamp, neighbors))}." if neighbors else ""
