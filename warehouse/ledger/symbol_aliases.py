"""Detection of symbols that name the same bars, so that another `symbol:` does not evade a seal or the ledger.

Pinning a split stores a sample of its symbols' daily closes. Those depend neither on the file nor on the bar interval.
"""

from collections.abc import Iterable
from pathlib import Path

import polars as pl

from purgeline.warehouse.errors import DataError
from purgeline.warehouse.splits.split_plan import SplitPlan
from purgeline.warehouse.store.atomic import write_file
from purgeline.warehouse.store.hashing import compute_digest

_SAMPLES_DIRECTORY = "records/symbols"
_SAMPLED_DAY_COUNT = 16
# Distinct values, because pegged prices coincide on many days.
_MIN_EQUAL_CLOSES = 3
# Below 1, because a dataset's last day may be incomplete, and a bar may have been corrected.
_MIN_EQUAL_FRACTION = 0.75


def compute_daily_closes(bars: pl.LazyFrame) -> pl.DataFrame:
    """Return the last `close` of each `symbol` and UTC `day` in `bars`, whose rows are in time order per symbol."""
    days = bars.group_by("symbol", day=pl.col("ts").dt.date()).agg(pl.col("close").last().cast(pl.Float32))
    return days.sort("symbol", "day").collect()


def get_sample_path(workspace: Path, split_plan: SplitPlan) -> Path:
    """Return the path of the sample of the bars that `split_plan` was pinned on."""
    name = compute_digest(split_plan.dataset, split_plan.universe, split_plan.refit_anchor.isoformat())
    return workspace / _SAMPLES_DIRECTORY / f"{name}.arrow"


def save_sample(workspace: Path, split_plan: SplitPlan, daily_closes: pl.DataFrame) -> None:
    """Store each symbol's last `daily_closes`, and as many that are spread over its history."""
    index = pl.int_range(pl.len())
    is_sampled = (index >= pl.len().cast(pl.Int64) - _SAMPLED_DAY_COUNT) | (
        index % (pl.len() // _SAMPLED_DAY_COUNT + 1) == 0
    )
    pinned_closes = daily_closes.filter(
        pl.col("symbol").is_in(split_plan.universe), pl.col("day") <= split_plan.refit_anchor.date()
    )
    sample = pinned_closes.filter(is_sampled.over("symbol"))
    write_file(get_sample_path(workspace, split_plan), sample.write_ipc(None, compression="zstd").getvalue())


def find_aliases(workspace: Path, daily_closes: pl.DataFrame) -> set[tuple[str, str]]:
    """Return each pair of a symbol in `daily_closes` and another name that a stored sample has for its bars."""
    aliases = set[tuple[str, str]]()
    for sample in _read_samples(workspace):
        sample = sample.rename({"symbol": "alias"})
        matches = daily_closes.join(sample, on=["day", "close"]).filter(
            pl.col("symbol").str.to_uppercase() != pl.col("alias").str.to_uppercase()
        )
        candidates = (
            matches.group_by("symbol", "alias")
            .agg(equal_count=pl.len(), distinct_count=pl.col("close").n_unique())
            .filter(pl.col("distinct_count") >= _MIN_EQUAL_CLOSES)
        )
        common_days = candidates.join(sample, on="alias").join(daily_closes, on=["symbol", "day"], how="semi")
        is_alias = pl.col("equal_count") >= _MIN_EQUAL_FRACTION * pl.len().over("symbol", "alias")
        aliases.update(common_days.filter(is_alias).select("symbol", "alias").rows())
    return aliases


def _read_samples(workspace: Path) -> Iterable[pl.DataFrame]:
    for path in sorted((workspace / _SAMPLES_DIRECTORY).glob("[!.]*.arrow")):
        try:
            yield pl.read_ipc(path.read_bytes())
        except (OSError, pl.exceptions.PolarsError) as error:
            raise DataError(f"{path} is corrupt. Restore it, or delete it and run its study again.") from error
