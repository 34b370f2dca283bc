"""Migrating MLflow's database to the schema of the installed MLflow, after a backup."""

import logging
import sqlite3
from contextlib import closing
from functools import cache
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from purgeline.resources.mlflow_paths import build_sqlite_url
from purgeline.warehouse.errors import DataError

if TYPE_CHECKING:
    from sqlalchemy import Connection

_logger = logging.getLogger("purgeline")


def migrate_sqlite(database: Path) -> None:
    """Migrate `database` if its schema is outdated, and keep the original as `<database>.<revision>.backup`.

    A copy is migrated and then written back in one transaction, so an interrupted migration changes nothing.
    """
    from sqlalchemy import NullPool, create_engine

    with create_engine(build_sqlite_url(database), poolclass=NullPool).connect() as connection:
        revision = _get_outdated_revision(connection)
    if not revision:
        return
    backup = database.with_name(f"{database.name}.{revision}.backup")
    _copy_sqlite(database, backup)
    with TemporaryDirectory(prefix=".", dir=database.parent) as directory:
        draft = Path(directory, database.name)
        _copy_sqlite(backup, draft)
        upgrade_schema(build_sqlite_url(draft))
        _copy_sqlite(draft, database)
    _logger.info(f"Migrated MLflow's database to the installed version's schema. The original is in {backup}.")


def migrate_postgres(url: str, schema: str) -> None:
    """Migrate the database at `url` if it is outdated, and keep its rows in the schema `<schema>_backup_<revision>`."""
    from sqlalchemy import NullPool, create_engine, inspect

    with create_engine(url, poolclass=NullPool).begin() as connection:
        if not (revision := _get_outdated_revision(connection)):
            return
        quote = connection.dialect.identifier_preparer.quote
        backup = quote(f"{schema}_backup_{revision}")
        connection.exec_driver_sql(f"DROP SCHEMA IF EXISTS {backup} CASCADE")
        connection.exec_driver_sql(f"CREATE SCHEMA {backup}")
        for table in map(quote, inspect(connection).get_table_names(schema)):
            connection.exec_driver_sql(f"CREATE TABLE {backup}.{table} AS TABLE {quote(schema)}.{table}")
    upgrade_schema(url)
    _logger.info(f"Migrated MLflow's database to the installed version's schema. The original rows are in {backup}.")


def upgrade_schema(url: str) -> None:
    """Run `mlflow db upgrade`, which also creates the tables of an empty database."""
    from mlflow.db import commands

    # In this process, since other users of the machine could read a password in the arguments of another.
    commands.main(["upgrade", url], standalone_mode=False)


def _get_outdated_revision(connection: Connection) -> str | None:
    """Return the database's revision if the installed MLflow has a later one. Raise if it does not know it."""
    from alembic.runtime.migration import MigrationContext

    revision = MigrationContext.configure(connection).get_current_revision()
    latest, *earlier = _list_revisions()
    if revision in (None, latest):
        return None
    if revision not in earlier:
        raise DataError(f"A newer MLflow wrote this workspace's database (revision {revision}). Upgrade MLflow.")
    return revision


@cache
def _list_revisions() -> list[str]:
    """Return the installed MLflow's schema revisions, newest first."""
    from alembic.script import ScriptDirectory

    scripts = ScriptDirectory(str(files("mlflow.store") / "db_migrations"))
    return [script.revision for script in scripts.walk_revisions()]


def _copy_sqlite(source: Path, target: Path) -> None:
    with closing(sqlite3.connect(source)) as reader, closing(sqlite3.connect(target)) as writer:
        reader.backup(writer)
