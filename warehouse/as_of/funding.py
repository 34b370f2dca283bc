"""The as-of table of a perpetual's funding rates."""

from pathlib import Path

from purgeline.warehouse.as_of.table import AsOfTable
from purgeline.warehouse.contracts.market import FUNDING_CONTRACT
from purgeline.warehouse.ingest.reference_tables import read_funding
from purgeline.warehouse.ingest.settings import Dataset

FUNDING_TABLE = "funding"


def declare_funding_tables(dataset: Dataset) -> list[AsOfTable]:
    """Return the funding table of `dataset`, or no table if it has no `funding:`. A rate is known once it settles."""
    if not dataset.funding:
        return []
    return [
        AsOfTable(
            FUNDING_TABLE,
            available_at="ts",
            value_columns=("funding_rate",),
            description="Funding rates, timestamped at their settlement.",
            file_patterns=dataset.funding,
            read_file=read_funding,
            contract=FUNDING_CONTRACT,
            download=_download_files if dataset.has_downloaded_funding else None,
        )
    ]


def _download_files(root: Path, dataset: Dataset, now: int) -> list[str]:
    from purgeline.warehouse.downloads.binance import download_funding

    return download_funding(root, dataset, now)
