"""The asset checks that run before bars are published."""

from functools import partial

import polars as pl

from purgeline.assets.engine.step import AssetCheck, UnpublishedVersion, make_contract_check
from purgeline.assets.steps.dataset.files import FilesStep
from purgeline.assets.steps.dataset.history_check import check_history
from purgeline.assets.steps.dataset.lead_lag_check import build_lead_lag_checks
from purgeline.assets.steps.dataset.price_jumps import describe_jumps, list_unexplained_jumps
from purgeline.assets.steps.dataset.reject_check import check_rejects
from purgeline.warehouse.contracts.market import BARS_CONTRACT
from purgeline.warehouse.ingest.reference_tables import normalize_text
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.ingest.step_records import BarsManifestNotes
from purgeline.warehouse.store.records import CheckResult


def build_bar_checks(dataset: Dataset, files: FilesStep) -> list[AssetCheck]:
    """Return the checks of the bars of `dataset`. `files` provides the counts of rows read and rejected."""
    rejects_description = (
        f"At most {dataset.max_rejected:.0%} of the rows are invalid, no file mostly so, and none conflict."
    )
    return [
        make_contract_check("bars", lambda rows: BARS_CONTRACT),
        AssetCheck("rejects", rejects_description, partial(check_rejects, dataset, files)),
        AssetCheck("not_empty", "There is a bar, and one for each of `symbols`.", partial(_check_not_empty, dataset)),
        *build_lead_lag_checks(dataset),
        AssetCheck("every_row_kept", "No row was rejected.", _check_no_rejects, blocking=False),
        AssetCheck(
            "splits", "No jump may be an undeclared split or a bad price.", _check_undeclared_splits, blocking=False
        ),
        AssetCheck("symbols", "No two symbols differ only in spelling.", _check_symbol_spelling, blocking=False),
        AssetCheck("history", "The source files still hold every published bar.", partial(check_history, dataset)),
    ]


def _get_reject_counts(candidate: UnpublishedVersion) -> dict[str, int]:
    return BarsManifestNotes.from_manifest(candidate.manifest).reject_counts


def _format_reject_counts(candidate: UnpublishedVersion) -> str:
    return ", ".join(f"{reason}: {count:,}" for reason, count in _get_reject_counts(candidate).items())


def _check_not_empty(dataset: Dataset, candidate: UnpublishedVersion) -> CheckResult:
    manifest = candidate.manifest
    missing_symbols = [symbol for symbol in dataset.symbols if symbol not in manifest.symbols]
    if manifest.rows and not missing_symbols:
        return CheckResult(passed=True, message=f"{manifest.rows:,} bars.")
    if not missing_symbols and _get_reject_counts(candidate):
        remedy = "Check `calendar:` and `timezone:`"
        return CheckResult(
            passed=False, message=f"Every row was rejected ({_format_reject_counts(candidate)}). {remedy}."
        )
    detail = f" of {', '.join(missing_symbols[:5])}. Check `symbols:`," if missing_symbols else ". Check `files:`,"
    return CheckResult(passed=False, message=f"There is no bar{detail} `since:` and `until:`.")


def _check_no_rejects(candidate: UnpublishedVersion) -> CheckResult:
    if not (reasons := _format_reject_counts(candidate)):
        return CheckResult(passed=True, message="Every row became a bar, or duplicates one.")
    table = f"{candidate.manifest.key.partition('/')[0]}.rejects"
    return CheckResult(passed=False, message=f"Rows were rejected ({reasons}). They are listed in {table}.")


def _check_undeclared_splits(candidate: UnpublishedVersion) -> CheckResult:
    if jumps := list_unexplained_jumps(candidate.manifest):
        return CheckResult(passed=False, message=describe_jumps(candidate.manifest, jumps))
    return CheckResult(passed=True, message="No jump is unexplained.")


def _check_symbol_spelling(candidate: UnpublishedVersion) -> CheckResult:
    symbols = pl.DataFrame({"symbol": candidate.manifest.symbols})
    spelling_groups = symbols.group_by(normalize_text(pl.col("symbol")).alias("key"), maintain_order=True).agg(
        "symbol"
    )["symbol"]
    if duplicates := [spellings for spellings in spelling_groups.to_list() if len(spellings) > 1]:
        message = f"{' and '.join(duplicates[0])} count as different symbols. If they are the same, use one spelling."
        return CheckResult(passed=False, message=message)
    return CheckResult(passed=True, message=f"{symbols.height:,} symbols.")
