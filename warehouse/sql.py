"""Read-only SQL queries over the published tables. DuckDB stores no data, so a reader never blocks a run."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

import duckdb
import polars as pl

from purgeline.warehouse.errors import DataError
from purgeline.warehouse.serving_records.archive import ServingArchive, require_complete_tables
from purgeline.warehouse.store.store import BlockStore

_READ_ONLY_STATEMENTS = (duckdb.StatementType.SELECT, duckdb.StatementType.EXPLAIN)


def list_table_files(store: BlockStore, owners: Collection[str]) -> dict[tuple[str, str], list[str]]:
    """Return the Parquet paths of each `(owner, table)`, where `owners` are dataset and study names.

    Every Parquet file in a block is a partition of the table that it is named after. If an asset's latest version
    failed its checks, `rejects` comes from that version, and the other tables from the published one.
    """
    files_by_table = defaultdict(list)
    rejected_manifests = {manifest.key: manifest for manifest in store.read_rejected_manifests()}
    for manifest in store.iter_manifests():
        if (owner := manifest.key.partition("/")[0]) in owners:
            for block in manifest.blocks:
                for name in block.files:
                    if name.endswith(".parquet") and not (
                        name == "rejects.parquet" and manifest.key in rejected_manifests
                    ):
                        files_by_table[owner, name.removesuffix(".parquet")].append(
                            str(store.get_block_directory(block.fingerprint) / name)
                        )
    for key, manifest in rejected_manifests.items():
        if (owner := key.partition("/")[0]) in owners:
            for path in filter(Path.exists, store.get_table_paths(manifest.blocks, "rejects")):
                files_by_table[owner, "rejects"].append(str(path))
    for owner in owners:
        for table, files in ServingArchive(store.root.parent, owner).list_table_paths().items():
            files_by_table[owner, table] += map(str, files)
    return files_by_table


def require_complete_records(store: BlockStore, files: Iterable[str]) -> None:
    """Raise `DataError` if one of a table's `files` is in `records/`, and is missing or truncated."""
    require_complete_tables(Path(file) for file in files if not file.startswith(str(store.root)))


def run_query(store: BlockStore, owners: Collection[str], sql: str) -> pl.DataFrame:
    """Run `sql` over the tables of `owners`. Raise DataError if it fails or is not read-only."""
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.execute("SET TimeZone = 'UTC'")
    files_by_table = list_table_files(store, owners)
    for (owner, table), files in files_by_table.items():
        # Binding a view reads every file's footer, so create only the views that the query may reference.
        if table.lower() in sql.lower() or not any(name.lower() in sql.lower() for name in owners):
            require_complete_records(store, files)
            connection.execute(f"CREATE SCHEMA IF NOT EXISTS {_quote_identifier(owner)}")
            paths = ", ".join(str(duckdb.ConstantExpression(_escape_glob(file))) for file in files)
            scan = f"read_parquet([{paths}], union_by_name = true, hive_partitioning = false)"
            connection.execute(f"CREATE VIEW {_quote_identifier(owner)}.{_quote_identifier(table)} AS FROM {scan}")
    try:
        if any(statement.type not in _READ_ONLY_STATEMENTS for statement in connection.extract_statements(sql)):
            raise DataError("The tables are read-only. Use SELECT, FROM, DESCRIBE, SUMMARIZE or SHOW.")
        return connection.sql(sql).pl() if sql.strip("; \n") else pl.DataFrame()
    except duckdb.CatalogException as error:
        names = ", ".join(sorted(map(".".join, files_by_table))) or "none yet. Build them with `purgeline run`"
        raise DataError(f"{str(error).splitlines()[0]}\nTables: {names}.") from error
    except duckdb.Error as error:
        raise DataError(str(error)) from error


def _quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _escape_glob(path: str) -> str:
    """Escape the glob characters in `path`, because DuckDB treats every path as a glob pattern."""
    return "".join(f"[{character}]" if character in "*?[" else character for character in path)
