"""The column lineage graph: from file columns through bars, inputs and labels to models and predictions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import polars as pl

from purgeline.assets.tracing.query_results import ColumnLayer, ColumnNode
from purgeline.assets.tracing.row_losses import get_forecast_value_columns
from purgeline.assets.tracing.study_reader import MODEL_INPUT_TABLES, StudyReader
from purgeline.warehouse.as_of.table import COMMON_COLUMNS
from purgeline.warehouse.features.market import MARKET_COLUMNS
from purgeline.warehouse.ingest.step_records import FileSummaryNotes
from purgeline.warehouse.ingest.vendors import PRICE_COLUMNS
from purgeline.warehouse.lineage.lookback import iter_input_columns
from purgeline.warehouse.lineage.table_metadata import ColumnMetadata

# The columns that Purgeline adds to the bars, each with its definition and the file columns that it derives from.
_DERIVED_COLUMNS = {
    "price_factor": ("Adjusts prices for a split, a distribution or a roll", ("close", "split", "dividend")),
    "volume_factor": ("Adjusts volumes for a split", ("split",)),
    "suspect": ("1 where a jump may be an undeclared split", (*PRICE_COLUMNS, "volume")),
}


class ColumnGraphBuilder:
    """Builds the column graph of a study. Node ids are `file/<name>`, `bars/<name>`, `features/<name>` and so on."""

    def __init__(self, study: StudyReader) -> None:
        self.study = study
        self.dataset_name = study.snapshot.name
        last_blocks = {
            table: study.store_reader.get_blocks(study.get_asset_key(table))[-1:] for table in MODEL_INPUT_TABLES
        }
        self.table_metadata = {
            table: study.store_reader.read_table_metadata(blocks[0]) for table, blocks in last_blocks.items() if blocks
        }
        (path, *_) = study.store_reader.store.get_table_paths(
            study.store_reader.require_manifest(study.grid_metadata.bars).blocks, "bars"
        )
        self.bar_columns = [
            name for name in pl.scan_parquet(path, glob=False).collect_schema() if name not in ("symbol", "ts")
        ]
        self.as_of_columns = {
            table: self._read_value_columns(table) for table in study.store_reader.list_as_of_tables(self.dataset_name)
        }

    def _read_value_columns(self, as_of_table: str) -> list[str]:
        store_reader = self.study.store_reader
        blocks = store_reader.get_blocks(f"{self.dataset_name}/{as_of_table}")[:1]
        return [name for name in store_reader.read_table(blocks, as_of_table).columns if name not in COMMON_COLUMNS]

    def build_nodes(self) -> list[ColumnNode]:
        """Return the nodes in topological order, omitting edges from columns that the dataset lacks."""
        columns = [
            *self._iter_file_nodes(),
            *self._iter_bar_nodes(),
            *self._iter_computed_nodes(),
            *self._iter_model_nodes(),
        ]
        ids = {column.id for column in columns}
        return [
            column.model_copy(update={"parents": tuple(parent for parent in column.parents if parent in ids)})
            for column in columns
        ]

    def _iter_file_nodes(self) -> Iterator[ColumnNode]:
        store_reader = self.study.store_reader
        headers = defaultdict[str, dict[str, None]](dict)
        for block in store_reader.get_blocks(f"{self.dataset_name}/files"):
            for name, header in FileSummaryNotes.from_block(block).headers.items():
                headers[name][header] = None
        for name in (name for name in self.bar_columns if name not in _DERIVED_COLUMNS):
            yield _create_node(
                "file",
                f"{self.dataset_name}.files",
                name,
                "file",
                "In the files: " + ", ".join(headers[name] or [name]),
            )
        for table, names in (*self.as_of_columns.items(), ("actions", ["split", "dividend"])):
            for name in names if store_reader.get_manifest(f"{self.dataset_name}/{table}") else ():
                yield _create_node("file", f"{self.dataset_name}.{table}", name, "file", f"In the files of `{table}:`")

    def _iter_bar_nodes(self) -> Iterator[ColumnNode]:
        for name in self.bar_columns:
            definition, parents = _DERIVED_COLUMNS.get(name, ("", (name,)))
            yield _create_node(
                "bar", f"{self.dataset_name}.bars", name, "bars", definition, (f"file/{parent}" for parent in parents)
            )
        for table, names in self.as_of_columns.items():
            for name in names:
                yield _create_node("bar", f"{self.dataset_name}.{table}", name, table, "", [f"file/{name}"])
        for name in MARKET_COLUMNS if self.study.store_reader.get_manifest(self.study.get_asset_key("market")) else ():
            yield _create_node(
                "bar", f"{self.study.name}.market", name, "bars", "From all symbols' closes", ["bars/close"]
            )

    def _iter_computed_nodes(self) -> Iterator[ColumnNode]:
        for table, metadata in self.table_metadata.items():
            for column in metadata.columns:
                layer: ColumnLayer = "label" if table == "labels" else "input"
                yield _create_node(
                    layer,
                    f"{self.study.name}.{table}",
                    column.name,
                    table,
                    column.definition,
                    self._iter_parent_ids(column),
                )

    def _iter_parent_ids(self, column: ColumnMetadata) -> Iterator[str]:
        all_names = [name for name in self.bar_columns if name not in _DERIVED_COLUMNS]
        if "market" in column.reads:
            all_names += MARKET_COLUMNS
        names = set(all_names if column.bars is None else column.bars)
        yield from (f"bars/{name}" for name in sorted(names))
        if names.intersection(PRICE_COLUMNS):
            yield "bars/price_factor"
        if "volume" in names:
            yield "bars/volume_factor"
        if "close" in names:
            yield "bars/suspect"
        for table in column.reads:
            yield from (f"{table}/{name}" for name in self.as_of_columns.get(table, ()))

    def _iter_model_nodes(self) -> Iterator[ColumnNode]:
        study = self.study
        for name, blocks in (
            study.prediction_blocks.items()
            if study.store_reader.get_manifest(study.get_asset_key("predictions"))
            else ()
        ):
            model = study.read_fit(
                study.store_reader.get_input_blocks(blocks[:1], study.get_fit_key(name))[0]
            ).model_metadata
            parents = [f"{table}/{column.name}" for table, column in iter_input_columns(model, self.table_metadata)]
            parents += (f"labels/{label}" for label in (model.task.target, *model.needs.labels))
            parents += (f"models/{parent}" for parent in model.needs.parents)
            yield _create_node("model", f"{study.name}.fits", name, "models", model.description, parents)
            for table in ("predictions", "steps"):
                for path in study.store_reader.store.get_table_paths(blocks, table)[:1]:
                    row = pl.scan_parquet(path, glob=False).head(1).collect()
                    names = ", ".join(
                        get_forecast_value_columns(row) if table == "predictions" else ["mu", "scale", "df"]
                    )
                    yield _create_node("prediction", f"{study.name}.{table}", name, table, names, [f"models/{name}"])


def _create_node(
    layer: ColumnLayer, table: str, name: str, prefix: str, definition: str, parents: Iterable[str] = ()
) -> ColumnNode:
    return ColumnNode(
        id=f"{prefix}/{name}",
        layer=layer,
        table=table,
        name=name,
        definition=definition,
        parents=tuple(dict.fromkeys(parents)),
    )
