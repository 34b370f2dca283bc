import pytest
from alembic import command
from mlflow import MlflowClient
from mlflow.store.db.utils import _get_alembic_config
from mlflow.store.tracking.dbmodels.initial_models import Base
from sqlalchemy import create_engine

from helpers.service_processes import allocate_free_ports, run_postgres
from purgeline.resources import connections, mlflow_migration

pytestmark = pytest.mark.slow


def test_an_outdated_postgres_schema_is_backed_up_and_migrated_with_its_rows(monkeypatch):
    port, revision = allocate_free_ports("postgres")["postgres"], mlflow_migration._list_revisions()[5]
    monkeypatch.setenv(connections.POSTGRES_URL_ENV_VAR, f"postgresql://purgeline:secret@127.0.0.1:{port}/purgeline")
    with run_postgres(port, "secret"):
        connections.prepare_postgres()
        url = connections.get_mlflow_database_url()
        engine = create_engine(url)
        Base.metadata.create_all(engine)
        command.upgrade(_get_alembic_config(url), revision)
        with engine.begin() as connection:
            connection.exec_driver_sql(
                "INSERT INTO experiments (experiment_id, name, lifecycle_stage) VALUES (7, 'earlier', 'active')"
            )

        mlflow_migration.migrate_postgres(url, connections.MLFLOW_SCHEMA)
        assert MlflowClient(url).get_experiment("7").name == "earlier"
        with engine.connect() as connection:
            assert (
                connection.exec_driver_sql(f"SELECT name FROM mlflow_backup_{revision}.experiments").scalar()
                == "earlier"
            )
