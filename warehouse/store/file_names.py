"""The names of stored tables and files that a step writes and tracing reads."""

FORECASTS_TABLE = "forecasts"
SOURCE_ROWS_TABLE = "source_rows"
# Arrow IPC, because the store exposes every Parquet file as a table.
PERCENTILES_FILE = "percentiles.arrow"
SLICES_FILE = "slices.arrow"
