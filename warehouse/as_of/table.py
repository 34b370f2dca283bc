"""The definition of an as-of table."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from purgeline.warehouse.contracts.contract import TableContract
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest.settings import Dataset

# The columns that every stored as-of table has. All others are its value columns.
COMMON_COLUMNS = ("symbol", "ts", "file", "row")
# An as-of table's name shares three namespaces: a dataset's assets, the tables of a lineage snapshot, and the entries
# of a feature's `reads`. Any other name in them is that of an as-of table.
_RESERVED_NAMES = frozenset(
    {"files", "bars", "coverage", "actions", "instruments"} | {"rows"} | {"market", "levels", "kept"}
)


@dataclass(frozen=True, eq=False)
class AsOfTable:
    """A point-in-time side table of a dataset, read from the files that match `file_patterns`.

    `read_file(root, file, dataset)` returns `symbol`, `file`, `row`, the `value_columns`, and the column named by
    `available_at`: the time from which a row is known. That column is stored as `ts`, so that everything downstream
    selects rows by availability alone. `contract` applies to the stored rows. `download(root, dataset, now)`, if
    given, updates the files and returns their relative paths.
    """

    name: str
    available_at: str
    value_columns: tuple[str, ...]
    description: str
    file_patterns: tuple[str, ...]
    read_file: Callable[[Path, str, Dataset], pl.DataFrame]
    contract: TableContract
    download: Callable[[Path, Dataset, int], list[str]] | None = None

    def __post_init__(self) -> None:
        if self.name in _RESERVED_NAMES:
            raise DataError(f"{self.name!r} is a reserved name. Give the as-of table another name.")

    def read_rows(self, root: Path, file: str, dataset: Dataset) -> pl.DataFrame:
        """Return the rows of `file` under `root` as they are stored: `symbol, ts`, the values, and `file, row`."""
        rows = self.read_file(root, file, dataset)
        return rows.select("symbol", pl.col(self.available_at).alias("ts"), *self.value_columns, "file", "row")


def select_as_of_table_names(names: Iterable[str]) -> list[str]:
    """Return the distinct as-of table names in `names`, which are a dataset's assets or a feature's `reads`."""
    return [name for name in dict.fromkeys(names) if name not in _RESERVED_NAMES]
