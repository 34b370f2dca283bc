import sqlite3
from contextlib import closing

import pytest
from alembic import command
from mlflow.store.db.utils import _get_alembic_config
from mlflow.store.tracking.dbmodels.initial_models import Base
from sqlalchemy import create_engine

from purgeline.resources import mlflow_migration
from purgeline.resources.tracking import MlflowTracker, TrackingEntry
from purgeline.warehouse.errors import DataError


def run_sql(database, statement):
    with closing(sqlite3.connect(database)) as connection, connection:
        return connection.execute(statement).fetchall()


@pytest.fixture
def database(tmp_path):
    """A database that is five revisions behind the installed MLflow, with one experiment."""
    path = tmp_path / "mlflow.db"
    Base.metadata.create_all(create_engine(f"sqlite:///{path}"))
    command.upgrade(_get_alembic_config(f"sqlite:///{path}"), mlflow_migration._list_revisions()[5])
    run_sql(path, "INSERT INTO experiments (experiment_id, name, lifecycle_stage) VALUES (7, 'earlier', 'active')")
    return path


def test_an_outdated_database_is_backed_up_and_migrated_with_its_rows(database):
    ((revision,),) = run_sql(database, "SELECT version_num FROM alembic_version")
    tracking = MlflowTracker(database.parent, "http://localhost")
    run = tracking.record_run(TrackingEntry("lab/metrics", {}, {}, {"loss": 0.5}))
    assert tracking.create_client().get_run(run.id).data.metrics == {"loss": 0.5}
    assert tracking.create_client().get_experiment("7").name == "earlier"
    (backup,) = database.parent.glob("*.backup")
    assert run_sql(backup, "SELECT version_num FROM alembic_version") == [(revision,)]
    assert run_sql(backup, "SELECT name FROM experiments") == [("earlier",)]


def test_a_failed_migration_leaves_the_database_unchanged(database, monkeypatch):
    def drop_table_and_fail(url):
        run_sql(url.removeprefix("sqlite:///"), "DROP TABLE experiments")
        raise OSError("No space left on device")

    content = database.read_bytes()
    monkeypatch.setattr(mlflow_migration, "upgrade_schema", drop_table_and_fail)
    with pytest.raises(OSError, match="No space"):
        mlflow_migration.migrate_sqlite(database)
    assert database.read_bytes() == content


def test_a_database_of_a_newer_mlflow_is_refused(database):
    run_sql(database, "UPDATE alembic_version SET version_num = 'future'")
    with pytest.raises(DataError, match="Upgrade MLflow"):
        MlflowTracker(database.parent, "http://localhost").create_client()
