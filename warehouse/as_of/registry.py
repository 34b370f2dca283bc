"""The registry of the functions that declare a dataset's as-of tables."""

from collections.abc import Callable, Iterable

from purgeline.warehouse.as_of.funding import declare_funding_tables
from purgeline.warehouse.as_of.table import AsOfTable
from purgeline.warehouse.ingest.settings import Dataset

AS_OF_TABLE_DECLARATIONS: list[Callable[[Dataset], Iterable[AsOfTable]]] = [declare_funding_tables]


def resolve_as_of_tables(dataset: Dataset) -> dict[str, AsOfTable]:
    """Return the as-of tables that the settings of `dataset` declare, keyed by name."""
    return {table.name: table for declare_tables in AS_OF_TABLE_DECLARATIONS for table in declare_tables(dataset)}
