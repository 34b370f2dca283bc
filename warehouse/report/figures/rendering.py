"""Rendering of figures to PNG, with a file cache keyed by their data and code."""

from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import polars as pl

from purgeline.warehouse.report.figures.style import GREY, FigureSpec, apply_figure_style
from purgeline.warehouse.store.atomic import write_file
from purgeline.warehouse.store.code_version import compute_code_version
from purgeline.warehouse.store.hashing import compute_digest, compute_frame_digest


@dataclass(frozen=True)
class DeferredFrame:
    """Rows that are read only if their figure must be rendered. `version` changes whenever they do."""

    version: str
    read: Callable[[], pl.DataFrame]


def render_cached_png(figure_spec: FigureSpec, state_directory: Path, simulated: bool = False) -> Path:
    """Return the path of the PNG for `figure_spec`, rendering it under `state_directory` if it is not cached."""
    data = [_get_cache_key(argument) for argument in figure_spec.draw.args]
    key = compute_digest(
        compute_code_version(figure_spec.draw.func, render_cached_png), figure_spec.draw.func.__name__, data, simulated
    )
    if not (path := state_directory / "pictures" / key / f"{figure_spec.name}.png").exists():
        write_file(path, render_png(figure_spec, simulated))
    return path


def render_png(figure_spec: FigureSpec, simulated: bool = False) -> bytes:
    """Return `figure_spec` as PNG bytes. With `simulated`, the image itself is labelled as simulated data."""
    content = BytesIO()
    with apply_figure_style():
        figure = figure_spec.draw()
        if simulated:
            figure.suptitle("simulated data", x=0.995, ha="right", color=GREY, size=7.5)
        figure.savefig(content, format="png", metadata={"Software": None})
    return content.getvalue()


def _get_cache_key(data: object) -> object:
    if isinstance(data, pl.DataFrame):
        return compute_frame_digest(data)
    return data.version if isinstance(data, DeferredFrame) else data
