"""What a jump that the data does not explain leads to: a file to confirm, a stopped study, a withheld forecast."""

import math
from collections.abc import Collection, Sequence
from fractions import Fraction
from pathlib import Path

import polars as pl

from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest.step_records import BarsNotes
from purgeline.warehouse.prices.jumps import UnexplainedJump
from purgeline.warehouse.store.atomic import write_file
from purgeline.warehouse.store.records import Manifest
from purgeline.warehouse.store.store import STATE_DIRECTORY_NAME
from purgeline.warehouse.timestamps import DAY, format_timestamp

_MAX_LISTED_JUMPS = 5


def list_unexplained_jumps(bars: Manifest, symbols: Collection[str] | None = None) -> list[UnexplainedJump]:
    """Return the unexplained jumps in `bars` of `symbols`, or of every symbol, sorted by symbol and time."""
    jumps = [jump for block in bars.blocks for jump in BarsNotes.from_block(block).unexplained_jumps]
    return sorted(
        (jump for jump in jumps if symbols is None or jump.symbol in symbols), key=lambda jump: (jump.symbol, jump.ts)
    )


def require_explained_jumps(bars: Manifest, symbols: Collection[str], end: int) -> None:
    """Raise DataError if one of `symbols` has a possible split in `bars` before `end`, in microseconds."""
    if jumps := [jump for jump in list_unexplained_jumps(bars, symbols) if jump.split and jump.ts < end]:
        raise DataError(f"Rows to fit or score would be wrong either way. {describe_jumps(bars, jumps)}")


def exclude_origins_after_jumps(origins: pl.DataFrame, jumps: Sequence[UnexplainedJump]) -> pl.DataFrame:
    """Return `origins` without those that follow one of `jumps` of their symbol. `jumps` are in time order."""
    first_jump_times = {jump.symbol: jump.ts for jump in reversed(jumps)}
    jump_time = pl.col("symbol").replace_strict(first_jump_times, default=None, return_dtype=pl.Int64)
    return origins.filter((pl.col("origin").to_physical() <= jump_time).fill_null(True)) if jumps else origins


def describe_withheld_forecasts(bars: Manifest, jumps: Sequence[UnexplainedJump]) -> str:
    """Return the warning that the symbols of `jumps` in `bars` get no forecast."""
    symbol_count = len({jump.symbol for jump in jumps})
    subject = jumps[0].symbol if symbol_count == 1 else f"{symbol_count:,} symbols"
    return f"The forecasts of {subject} are withheld. {describe_jumps(bars, jumps)}"


def describe_jumps(bars: Manifest, jumps: Sequence[UnexplainedJump]) -> str:
    """Return a message that lists `jumps` of `bars`, and says how to confirm them."""
    descriptions = [
        f"{jump.symbol} at {format_timestamp(jump.ts)} UTC ({math.expm1(jump.move):+.0%}, "
        + (f"like a {_format_split(jump.split)} split)" if jump.split else "with no later bar to confirm it)")
        for jump in jumps[:_MAX_LISTED_JUMPS]
    ]
    suffix = f" and {len(jumps) - _MAX_LISTED_JUMPS:,} more" if len(jumps) > _MAX_LISTED_JUMPS else ""
    return (
        f"The bars do not show whether a jump is a real move: {', '.join(descriptions)}{suffix}. "
        f"Copy {_get_draft_path(bars).as_posix()} into the workspace, check each `split` (1 declares a real move), "
        "and list the copy under `actions:`."
    )


def write_actions_draft(root: Path, bars: Manifest) -> None:
    """Write an `actions:` file with a row for each unexplained jump in `bars`, or remove it if there is none."""
    path = root / _get_draft_path(bars)
    if not (jumps := list_unexplained_jumps(bars)):
        path.unlink(missing_ok=True)
        return
    rows = [(jump.symbol, format_timestamp(jump.day * DAY)[:10], _format_split(jump.split), None) for jump in jumps]
    table = pl.DataFrame(rows, dict.fromkeys(("symbol", "date", "split", "dividend"), pl.String), orient="row")
    write_file(path, table.write_csv())


def _get_draft_path(bars: Manifest) -> Path:
    return Path(STATE_DIRECTORY_NAME, "actions", f"{bars.key.partition('/')[0]}.csv")


def _format_split(split: float | None) -> str:
    if split is None:
        return "1"
    if split < 1:
        return ":".join(reversed(_format_split(1 / split).split(":")))
    ratio = Fraction(split).limit_denominator(4)
    return f"{ratio.numerator}:{ratio.denominator}"
