import pytest

from purgeline.resources import connections
from purgeline.warehouse.errors import DataError


def test_a_postgres_url_gets_the_driver_and_the_mlflow_url_the_schema(monkeypatch):
    monkeypatch.setenv(connections.POSTGRES_URL_ENV_VAR, "postgres://me:a%40b@db/study?sslmode=require")
    assert connections.get_postgres_url() == "postgresql+psycopg2://me:a%40b@db/study?sslmode=require"
    assert connections.get_mlflow_database_url() == connections.get_postgres_url() + "&options=-csearch_path%3Dmlflow"


@pytest.mark.parametrize(
    ("variable", "get_url", "value"),
    [
        (connections.REDIS_URL_ENV_VAR, connections.get_redis_url, ""),
        (connections.REDIS_URL_ENV_VAR, connections.get_redis_url, "amqp://:s3cret@host"),
        (connections.REDIS_URL_ENV_VAR, connections.get_redis_url, "redis://:s3cret/x@host/0"),
        (connections.POSTGRES_URL_ENV_VAR, connections.get_postgres_url, "postgresql://me:12#s3cret@host/db"),
        (connections.POSTGRES_URL_ENV_VAR, connections.get_postgres_url, "postgresql://me:a@s3cret@host/db"),
        (connections.MLFLOW_URL_ENV_VAR, connections.get_mlflow_url, "https://me:s3cret@host"),
    ],
)
def test_an_invalid_url_is_rejected_without_revealing_its_value(monkeypatch, variable, get_url, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(DataError, match=variable) as raised:
        get_url()
    assert "s3cret" not in str(raised.value)
