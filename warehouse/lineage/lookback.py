"""The lookback of a row: how many slots it reads from each input."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from purgeline.warehouse.as_of.table import select_as_of_table_names
from purgeline.warehouse.lineage.fit_metadata import ModelMetadata
from purgeline.warehouse.lineage.table_metadata import ColumnMetadata, TableMetadata


@dataclass(frozen=True)
class Lookback:
    """Slot counts, up to and including the origin's slot, for each kind of input.

    `bars` applies to the row's symbol, `market` to other symbols, `as_of_tables` to each as-of table that is read, and
    `extra_columns` to the columns in `keep_columns`. With `reads_levels`, prices are adjusted for every corporate
    action since the symbol's first bar.
    """

    bars: int = 1
    market: int = 0
    as_of_tables: Mapping[str, int] = field(default_factory=dict)
    extra_columns: int = 0
    reads_levels: bool = False


def compute_lookback(columns: Iterable[tuple[ColumnMetadata, int]]) -> Lookback:
    """Return the combined lookback of `columns`.

    Each column is paired with the number of slots before the origin at which it is first read.
    """
    columns = list(columns)

    def find_longest(kind: str | None) -> int:
        return max(
            (column.lookback + offset for column, offset in columns if not kind or kind in column.reads), default=0
        )

    as_of_table_names = select_as_of_table_names(name for column, _ in columns for name in column.reads)
    return Lookback(
        max(1, find_longest(None)),
        find_longest("market"),
        {name: find_longest(name) for name in as_of_table_names},
        find_longest("kept"),
        bool(find_longest("levels")),
    )


def iter_input_columns(
    model: ModelMetadata, table_metadata: Mapping[str, TableMetadata]
) -> Iterator[tuple[str, ColumnMetadata]]:
    """Yield (table name, column) for each column that `model` reads to forecast.

    Labels are included only if the model reads past outcomes.
    """
    needs = model.needs
    names_by_table = {"features": model.features, "sequences": needs.sequences}
    if needs.history:
        names_by_table["labels"] = (model.task.target,)
    for table, metadata in table_metadata.items():
        for column in metadata.columns:
            if column.name in names_by_table.get(table, ()) or (table == "embeddings" and needs.tokens):
                yield table, column


def compute_model_lookback(family: Iterable[ModelMetadata], table_metadata: Mapping[str, TableMetadata]) -> Lookback:
    """Return the combined lookback of the models in `family`.

    A model that reads past outcomes also reads the inputs of each of those earlier origins.
    """
    return compute_lookback(
        (column, model.needs.history) for model in family for _, column in iter_input_columns(model, table_metadata)
    )
