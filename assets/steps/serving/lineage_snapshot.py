"""Archiving of the inputs that the trace and the verification of a forecast batch need."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from purgeline.assets.engine.lifecycle import sort_topologically
from purgeline.assets.model_io.data_loader import ModelDataLoader
from purgeline.assets.steps.inputs.joins import ORIGIN_KEYS
from purgeline.assets.steps.inputs.origins import OriginStep
from purgeline.warehouse.arrays import is_in_time_range, to_epoch_microseconds
from purgeline.warehouse.lineage.archived_lineage import (
    FEATURES_FILE,
    LINEAGE_FILE,
    ArchivedLineage,
    split_into_aligned_chunks,
)
from purgeline.warehouse.lineage.dataset_extract import DatasetExtract
from purgeline.warehouse.lineage.fit_metadata import StoredFit
from purgeline.warehouse.lineage.input_lineage import InputLineage, read_input_lineage
from purgeline.warehouse.lineage.lookback import compute_model_lookback
from purgeline.warehouse.lineage.store_reader import StoreReader
from purgeline.warehouse.serving_records.archive import ServingArchive
from purgeline.warehouse.store.atomic import write_file
from purgeline.warehouse.store.hashing import compute_frame_digest


def write_lineage_snapshot(
    loader: ModelDataLoader, fit_directory: Path, origins: pl.DataFrame, directory: Path
) -> None:
    """Write the lineage and the features of the forecasts at `origins` to the batch's `directory`.

    The fit in `fit_directory` made the forecasts from the blocks of `loader`, which need not be published.
    """
    context = loader.context
    study = loader.tables.study
    stored_fit = StoredFit(fit_directory, fit_directory.name, {})
    input_steps = [step for step in loader.blocks if isinstance(step, OriginStep)]
    store_reader = StoreReader(
        context.store,
        [context.get_current_manifest(step) for step in sort_topologically(input_steps) if step not in input_steps],
    )
    input_lineage = read_input_lineage(
        store_reader, study.name, {step.table: loader.blocks[step] for step in input_steps}
    )
    archive = ServingArchive(context.root, study.name)
    chunk_names = defaultdict(list)
    sources = dict[str, str]()
    for table, chunk in _iter_chunks(input_lineage, list(_iter_extracts(input_lineage, stored_fit, origins))):
        if "sha256" in chunk.columns:
            sources |= dict(chunk.select("file", "sha256").unique().sort("file").rows())
            chunk = chunk.drop("sha256")
        if chunk.height:
            chunk_names[table].append(name := compute_frame_digest(chunk))
            archive.save_segment(name, chunk.clone)
    archived = ArchivedLineage(
        dataset=input_lineage.snapshot.name,
        reading=input_lineage.snapshot.reader_settings,
        meanings=dict(input_lineage.table_metadata),
        pinned=dict(input_lineage.pinned_arguments),
        market=input_lineage.market_symbols,
        factors=tuple(
            factor
            for symbol in origins["symbol"].unique().sort()
            for factor in input_lineage.snapshot.get_adjustment_factors(symbol)
        ),
        sources=sources,
        pieces={table: tuple(dict.fromkeys(names)) for table, names in chunk_names.items()},
    )
    features = loader.scan_step(loader.tables.features).select(*ORIGIN_KEYS, *stored_fit.features)
    features = features.join(origins.lazy(), ORIGIN_KEYS, how="semi", maintain_order="left")
    write_file(directory / FEATURES_FILE, features.collect().write_ipc(None, compression="zstd").getvalue())
    write_file(directory / LINEAGE_FILE, archived.to_gzip_bytes())


def _iter_extracts(
    input_lineage: InputLineage, stored_fit: StoredFit, origins: pl.DataFrame
) -> Iterator[DatasetExtract]:
    lookback = compute_model_lookback(stored_fit.metadata.family.values(), input_lineage.table_metadata)
    for (symbol,), symbol_origins in origins.group_by("symbol", maintain_order=True):
        slots = input_lineage.snapshot.dataset.trading_calendar.get_slots(
            to_epoch_microseconds(symbol_origins["origin"]) - 1
        )
        yield DatasetExtract(
            input_lineage.snapshot,
            symbol,
            int(slots.min()),
            int(slots.max()) + 1,
            lookback,
            input_lineage.market_symbols,
        )


def _iter_chunks(input_lineage: InputLineage, extracts: list[DatasetExtract]) -> Iterator[tuple[str, pl.DataFrame]]:
    """Yield (table name, chunk) pairs. Symbols with the same window share its chunks."""
    snapshot = input_lineage.snapshot
    calendar = input_lineage.snapshot.dataset.trading_calendar
    windows = defaultdict[range, set[str]](set)
    for symbols, slots in (window for extract in extracts for window in extract.windows):
        windows[slots].update(symbols)
    for slots, window_symbols in windows.items():
        chunk_ranges = list(split_into_aligned_chunks(slots))
        query = sorted(window_symbols), *calendar.get_time_span(range(chunk_ranges[0].start, slots.stop))
        for table, rows in (("bars", snapshot.read_bars(*query)), ("rows", snapshot.read_source_rows(*query))):
            yield from (
                (table, rows.filter(is_in_time_range("ts", *calendar.get_time_span(chunk_range))))
                for chunk_range in chunk_ranges
                if rows.height
            )
    for name in extracts[0].as_of_tables:
        yield name, pl.concat([extract.as_of_tables[name] for extract in extracts], how="diagonal")
    yield "actions", pl.concat([extract.actions for extract in extracts], how="diagonal")
