"""The context of one request: its parameters, and the workspace as currently published.

Request values are only looked up among recorded names or compared with data, never used as paths or code.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from threading import Lock

import polars as pl
from starlette.requests import Request
from starlette.responses import HTMLResponse

from purgeline.api import Workspace
from purgeline.assets.steps.training.step_records import ModelArguments
from purgeline.assets.tracing.tracer import Tracer
from purgeline.explorer.rendering import render_page_template
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.settings import look_up_name
from purgeline.warehouse.store.hashing import compute_digest
from purgeline.warehouse.store.records import Block
from purgeline.warehouse.store.store import BlockStore
from purgeline.workspace.config import LOOPBACK_HOST, WorkspaceConfig, read_workspace_config

_MAX_INTEGER_PARAMETER = 10**9
# Loading a workspace executes its plugins as modules of this process, so loads must not overlap.
_WORKSPACE_LOAD_LOCK = Lock()


class RequestContext:
    def __init__(self, root: Path, request: Request) -> None:
        self.root = root
        self.request = request
        self.store = BlockStore(root)
        self.version = self._compute_version()

    @cached_property
    def config(self) -> WorkspaceConfig:
        return read_workspace_config(self.root)

    @cached_property
    def study(self) -> str:
        return self.resolve_name("study", self.request.path_params["study"])

    def resolve_name(self, kind: str, name: str) -> str:
        """Return `name` if the workspace has a `kind` (`study` or `dataset`) of that name, else raise `DataError`."""
        return look_up_name(
            name,
            {
                known_name: known_name
                for known_name in (self.config.studies if kind == "study" else self.config.datasets)
            },
            kind,
        )

    @property
    def server_urls(self) -> dict[str, str]:
        return {name: f"http://{LOOPBACK_HOST}:{getattr(self.config.ports, name)}" for name in ("dagster", "mlflow")}

    @cached_property
    def tracer(self) -> Tracer:
        return Tracer(self.root, **self.server_urls)

    def get_optional_parameter(self, name: str) -> str | None:
        return self.request.query_params.get(name) or None

    def get_required_parameter(self, name: str) -> str:
        if not (value := self.get_optional_parameter(name)):
            raise DataError(f"The URL lacks the parameter `{name}`. Follow a link from the study's page, or add it.")
        return value

    def get_integer_parameter(self, name: str, minimum: int = 0) -> int | None:
        """Return the query parameter `name` as an integer of at least `minimum`, or None if it is absent."""
        if (value := self.get_optional_parameter(name)) is None:
            return None
        with suppress(ValueError):
            if minimum <= int(value) <= _MAX_INTEGER_PARAMETER:
                return int(value)
        raise DataError(f"`{name}` must be an integer from {minimum} to {_MAX_INTEGER_PARAMETER:,}, got {value!r}.")

    def get_blocks(self, *keys: str) -> list[Block]:
        return [block for key in keys if (manifest := self.store.read_manifest(key)) for block in manifest.blocks]

    @cached_property
    def models(self) -> dict[str, list[Block]]:
        """The metric blocks of each scored model of the study."""
        blocks_by_model: dict[str, list[Block]] = {}
        for block in self.get_blocks(f"{self.study}/metrics"):
            blocks_by_model.setdefault(ModelArguments.from_plan(block).model, []).append(block)
        return blocks_by_model

    def read_scores(self, model: str) -> pl.DataFrame:
        """Return the metrics of `model` in every role in which it has been scored."""
        blocks = [*look_up_name(model, self.models, "model"), *self.get_blocks(f"{self.study}/holdout")]
        return self.read_rows("metrics", blocks, pl.col("model") == model)

    def read_rows(self, table: str, blocks: Iterable[Block], predicate: pl.Expr | bool = True) -> pl.DataFrame:
        """Return the rows of `table` in `blocks` that match `predicate`; an empty frame if no block has the table."""
        scans = [pl.scan_parquet(path, glob=False) for path in self.store.get_table_paths(blocks, table)]
        return pl.concat(scans, how="diagonal").filter(predicate).collect() if scans else pl.DataFrame()

    def get_stale_reason(self) -> str | None:
        """Return why the study's report is stale, or None if it is current."""
        try:
            with _WORKSPACE_LOAD_LOCK:
                return Workspace(self.root).report(self.study).outdated
        except DataError as error:
            return str(error)

    def render_page(self, name: str, status: int = 200, /, **values: object) -> HTMLResponse:
        """Render the template `name` with `values` and the variables that the base layout needs."""
        layout_values: dict[str, object] = {
            "study": None,
            "studies": [],
            "datasets": [],
            "servers": {},
            "simulated": False,
        }
        # An error page must still render when the configuration is invalid or the study is unknown.
        with suppress(DataError):
            layout_values |= {
                "studies": self.config.studies,
                "datasets": self.config.datasets,
                "servers": self.server_urls,
            }
            dataset = self.request.path_params.get("dataset")
            if "study" in self.request.path_params:
                layout_values["study"] = self.study
                dataset = self.config.studies[self.study].get("dataset")
            layout_values["simulated"] = any(
                settings.simulated for name, settings in self.config.datasets.items() if name == dataset
            )
        request_values = {
            "query": dict(self.request.query_params),
            "path": self.request.url.path,
            "version": self.version,
        }
        return HTMLResponse(render_page_template(name, layout_values | request_values | values), status)

    def render_error_page(self, status: int, title: str, message: str) -> HTMLResponse:
        return self.render_page("problem", status, title=title, message=message)

    def _compute_version(self) -> str:
        """Return a digest that changes whenever a report or a forecast is published."""
        directories = [*self.store.root.glob("runs/*"), *self.root.glob("records/forecasts/*/[0-9]*")]
        with suppress(FileNotFoundError):
            return compute_digest(sorted(directory.stat().st_mtime_ns for directory in directories))
        return ""
