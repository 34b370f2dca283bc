"""The check of a dataset's rejected rows: unreadable files, the share of invalid rows, and unresolved conflicts."""

from collections.abc import Sequence

import polars as pl

from purgeline.assets.engine.step import UnpublishedVersion
from purgeline.assets.steps.dataset.files import FilesStep
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.ingest.step_records import FileSummaryNotes
from purgeline.warehouse.quality.rows import (
    BAD_PRICE,
    CONFLICTING_DUPLICATE,
    INVALID_TIMESTAMP,
    NON_FINITE_VALUE,
    NOT_A_BAR,
    REMEDY_BY_ERROR_REASON,
)
from purgeline.warehouse.store.records import Block, CheckResult
from purgeline.warehouse.timestamps import format_timestamp


def check_rejects(dataset: Dataset, files: FilesStep, candidate: UnpublishedVersion) -> CheckResult:
    """Fail if too many rows of `files` are invalid, overall or in one file, or conflict without `on_conflict`."""
    blocks = candidate.context.get_current_manifest(files).blocks
    limit = dataset.max_rejected
    invalid_count = sum(map(_count_invalid_rows, blocks))
    row_count = sum(block.counts["rows read"] for block in blocks)
    outlier_count = candidate.manifest.counts.get(BAD_PRICE, 0)
    unusable_blocks = [block for block in blocks if _is_unusable(block, limit)]
    if invalid_count > limit * row_count:
        error = _describe_invalid_rows(candidate, blocks, blocks, limit)
    elif unusable_blocks:
        error = _describe_invalid_rows(candidate, unusable_blocks[:1], blocks, limit)
    elif invalid_count + outlier_count > limit * row_count:
        error = _describe_outliers(candidate, invalid_count + outlier_count, row_count, limit)
    elif not dataset.on_conflict and candidate.manifest.counts.get(CONFLICTING_DUPLICATE):
        error = _describe_conflict(candidate)
    else:
        return CheckResult(passed=True, message=f"{invalid_count + outlier_count:,} of {row_count:,} rows are invalid.")
    return CheckResult(passed=False, message=f"{error} The rows are in {files.key.partition('/')[0]}.rejects.")


def _count_invalid_rows(block: Block) -> int:
    return sum(block.counts.get(reason, 0) for reason in REMEDY_BY_ERROR_REASON)


def _is_unusable(block: Block, limit: float) -> bool:
    """Return whether the file of `block` is mostly invalid or, if it is short, has no readable timestamp."""
    row_count = block.counts["rows read"]
    if _count_invalid_rows(block) > max(10, max(0.5, limit) * row_count):
        return True
    return limit < 1 and 0 < block.counts.get(INVALID_TIMESTAMP, 0) == row_count - block.counts.get(NOT_A_BAR, 0)


def _describe_invalid_rows(
    candidate: UnpublishedVersion, suspect_blocks: Sequence[Block], blocks: Sequence[Block], limit: float
) -> str:
    """Describe the most frequent reason among the files of `suspect_blocks`, which are some or all of `blocks`."""
    reason = max(REMEDY_BY_ERROR_REASON, key=lambda name: sum(block.counts.get(name, 0) for block in suspect_blocks))
    worst_block = max(suspect_blocks, key=lambda block: block.counts.get(reason, 0))
    rejects = candidate.context.scan_table([worst_block], "rejects")
    row = rejects.filter(reason=reason).select(pl.col("row").min()).collect().item()
    notes = FileSummaryNotes.from_block(worst_block)
    column = notes.invalid_columns.get(reason, "")
    location = f"{worst_block.name} row {row}"
    if column in notes.headers:
        location += f", column {notes.headers[column]!r}"
    remedy = REMEDY_BY_ERROR_REASON[reason]
    if (reason, column) == (NON_FINITE_VALUE, "volume"):
        remedy += " If the market has no volume, set `columns: {volume: none}`."
    if any(
        block.counts["rows read"] and _count_invalid_rows(block) <= limit * block.counts["rows read"]
        for block in blocks
    ):
        remedy = f"Other files are valid, so replace this one or list it under `exclude:`. Otherwise: {remedy}"
    scope = f" of {worst_block.name}" if len(suspect_blocks) < len(blocks) else ""
    return (
        f"{sum(map(_count_invalid_rows, suspect_blocks)):,} of "
        f"{sum(block.counts['rows read'] for block in suspect_blocks):,} rows{scope} are invalid, which exceeds "
        f"`max_rejected: {limit:g}`. The most frequent reason is “{reason}”, as in {location}. {remedy}"
    )


def _describe_outliers(candidate: UnpublishedVersion, invalid_count: int, row_count: int, limit: float) -> str:
    """Describe the price outliers, which are found when the bars are assembled and not when a file is read."""
    outliers = candidate.context.scan_table(candidate.manifest.blocks, "rejects").filter(reason=BAD_PRICE)
    file, row = outliers.select("file", "row").head(1).collect().row(0)
    return (
        f"{invalid_count:,} of {row_count:,} rows are invalid, which exceeds `max_rejected: {limit:g}`. "
        f"One reason is “{BAD_PRICE}”, as in {file} row {row}. {REMEDY_BY_ERROR_REASON[BAD_PRICE]}"
    )


def _describe_conflict(candidate: UnpublishedVersion) -> str:
    rejects = candidate.context.scan_table(candidate.manifest.blocks, "rejects").filter(reason=CONFLICTING_DUPLICATE)
    rows = rejects.sort("symbol", "ts", "file", "row").collect()
    first = rows.row(0, named=True)
    # The rows of another interval have other timestamps.
    second = rows[1:].filter((pl.col("ts") == first["ts"]) | (pl.col("file") != first["file"])).row(0, named=True)
    return (
        f"{first['file']} row {first['row']} and {second['file']} row {second['row']} disagree on {first['symbol']} at "
        f"{format_timestamp(first['ts'])} UTC; {rows.height:,} rows conflict in all. Remove the wrong rows, or set "
        "`on_conflict:` to `last-file` or `first-file` (by path, then row) or to `more-volume`. "
        "If the files hold different markets, narrow `files:`."
    )
