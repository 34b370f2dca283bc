"""Locating, parsing and validating the workspace configuration file, `purgeline.yaml`."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from purgeline.supported_systems import require_supported_system
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.formats import require_supported_format
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.settings import Names, Settings, validate_settings
from purgeline.warehouse.yaml_parser import SETTINGS_LIMITS, StrictYamlLoader, parse_yaml, read_yaml_bytes
from purgeline.workspace.automation_settings import AlertSettings, ScheduleSettings
from purgeline.workspace.retention_settings import RetentionSettings

CONFIG_FILENAME = "purgeline.yaml"
WORKSPACE_ENV_VAR = "PURGELINE_WORKSPACE"
LOOPBACK_HOST = "127.0.0.1"
_MAX_ENTRY_COUNT = 500
# The names of DuckDB's built-in schemas and catalogs.
_RESERVED_NAMES = ("memory", "system", "temp", "information_schema", "pg_catalog")


class PortSettings(Settings):
    dagster: int = Field(3000, ge=1, le=65535)
    mlflow: int = Field(5050, ge=1, le=65535)
    explorer: int = Field(8050, ge=1, le=65535)


class WorkspaceConfig(Settings):
    """The contents of `purgeline.yaml`. `studies` stay raw mappings until their recipes are applied."""

    plugins: Names = ()
    datasets: dict[str, Dataset] = Field(min_length=1, max_length=_MAX_ENTRY_COUNT)
    studies: dict[str, dict[str, Any]] = Field(default_factory=dict, max_length=_MAX_ENTRY_COUNT)
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    model_cache: str | None = None
    ports: PortSettings = PortSettings()
    schedule: ScheduleSettings | None = None
    retention: RetentionSettings = RetentionSettings()
    alerts: AlertSettings | None = None
    executor: Literal["in-process", "celery"] = "in-process"

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        names = [name.lower() for name in (*self.datasets, *self.studies)]
        for name in names:
            if not re.fullmatch(r"[a-z](_?[a-z0-9]){0,60}", name) or name in _RESERVED_NAMES:
                raise ValueError(
                    f"{name!r} is not a valid dataset or study name. Use a letter, then letters, digits or single _"
                )
            if names.count(name) > 1:
                raise ValueError(f"{name!r} is the name of two datasets or studies. Rename one")
        return self


def resolve_workspace_root(directory: str | os.PathLike[str] | None) -> Path:
    """Return the absolute path of `directory`, which defaults to `PURGELINE_WORKSPACE`, then to the current one."""
    require_supported_system()
    return Path(directory or os.environ.get(WORKSPACE_ENV_VAR) or ".").expanduser().resolve()


def read_workspace_config(root: Path) -> WorkspaceConfig:
    """Parse and validate `purgeline.yaml` in `root`. Raise `DataError` if it is missing or invalid."""
    if not (root / CONFIG_FILENAME).is_file():
        raise DataError(
            f"There is no {CONFIG_FILENAME} in {root}. Create one with `purgeline init`, "
            "or pass its directory with --workspace."
        )
    require_supported_format(root)
    with add_error_context():
        content = parse_yaml(
            read_yaml_bytes(root / CONFIG_FILENAME, SETTINGS_LIMITS), StrictYamlLoader, SETTINGS_LIMITS
        )
        return validate_settings(WorkspaceConfig, content or {})


@contextmanager
def add_error_context(section: str = "") -> Iterator[None]:
    """Prefix any `DataError` with the name of the configuration file and the `section` that caused it."""
    try:
        yield
    except DataError as error:
        raise DataError(f"In {CONFIG_FILENAME}{section and f', {section}'}:\n{error}") from error
