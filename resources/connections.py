"""The URLs of a cluster's services. They contain passwords, so they come from the environment and are never logged."""

import os
from importlib.util import find_spec
from urllib.parse import urlsplit

from purgeline.warehouse.errors import DataError

POSTGRES_URL_ENV_VAR = "PURGELINE_POSTGRES_URL"
REDIS_URL_ENV_VAR = "PURGELINE_REDIS_URL"
MLFLOW_URL_ENV_VAR = "PURGELINE_MLFLOW_URL"
# Some of MLflow's tables have the same names as Dagster's.
MLFLOW_SCHEMA = "mlflow"
_CONNECT_TIMEOUT_SECONDS = 20


def get_postgres_url() -> str:
    """Return the PostgreSQL URL, with the psycopg2 driver that `dagster-postgres` requires."""
    url = _read_url(
        POSTGRES_URL_ENV_VAR, "postgresql://USER:PASSWORD@HOST:5432/DATABASE", "postgresql+psycopg2", "postgres"
    )
    return f"postgresql+psycopg2://{url.partition('://')[2]}"


def get_mlflow_database_url() -> str:
    url = get_postgres_url()
    return f"{url}{'&' if urlsplit(url).query else '?'}options=-csearch_path%3D{MLFLOW_SCHEMA}"


def get_redis_url() -> str:
    return _read_url(REDIS_URL_ENV_VAR, "redis://:PASSWORD@HOST:6379/0", "rediss")


def get_mlflow_url() -> str:
    url = _read_url(MLFLOW_URL_ENV_VAR, "http://HOST:5050", "https")
    if urlsplit(url).password:
        raise DataError(
            f"MLflow would print the password in {MLFLOW_URL_ENV_VAR}. "
            "Set it in MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD instead."
        )
    return url.rstrip("/")


def prepare_postgres() -> None:
    """Create MLflow's schema, and export the normalized PostgreSQL URL for Dagster and for child processes."""
    from sqlalchemy import NullPool, create_engine
    from sqlalchemy.exc import DBAPIError

    require_cluster_extra()
    os.environ[POSTGRES_URL_ENV_VAR] = get_postgres_url()
    engine = create_engine(
        get_postgres_url(), poolclass=NullPool, connect_args={"connect_timeout": _CONNECT_TIMEOUT_SECONDS}
    )
    try:
        with engine.begin() as connection:
            # Services start concurrently, and the second of two concurrent CREATE SCHEMA statements fails.
            connection.exec_driver_sql("SELECT pg_advisory_xact_lock(hashtext('purgeline'))")
            if not engine.dialect.has_schema(connection, MLFLOW_SCHEMA):
                connection.exec_driver_sql(f"CREATE SCHEMA {MLFLOW_SCHEMA}")
    except DBAPIError as error:
        raise _create_connection_error(POSTGRES_URL_ENV_VAR, error.orig) from None


def require_redis() -> None:
    require_cluster_extra()
    from redis import Redis, RedisError

    try:
        with Redis.from_url(get_redis_url(), socket_connect_timeout=_CONNECT_TIMEOUT_SECONDS) as client:
            client.ping()
    except RedisError as error:
        raise _create_connection_error(REDIS_URL_ENV_VAR, error) from None


def require_cluster_extra() -> None:
    if not all(map(find_spec, ("dagster_postgres", "dagster_celery", "redis"))):
        raise DataError("`executor: celery` needs Purgeline's `cluster` extra. Install it: pip install '.[cluster]'")


def _create_connection_error(variable: str, reason: object) -> DataError:
    """Return an error that quotes the first line of `reason`. Client errors omit the password."""
    return DataError(f"The service in {variable} cannot be used: {str(reason).strip().splitlines()[0]}")


def _read_url(variable: str, example: str, *other_schemes: str) -> str:
    """Return the URL in the environment `variable`. Its scheme must be that of `example` or in `other_schemes`."""
    if not (url := os.environ.get(variable, "").strip()):
        raise DataError(f"`executor: celery` needs {variable} in the environment, like {example}.")
    try:
        parts = urlsplit(url)
        # An unescaped / or # truncates a password, whose prefix is then parsed as the port.
        is_valid = parts.scheme in (example.partition(":")[0], *other_schemes) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or url.count("@") > 1 or "@" in parts.path + parts.query + parts.fragment:
        raise DataError(f"{variable} must look like {example}, with any of @ : / ? # % in a password %-encoded.")
    return url
