"""Rendering of the HTML report and its companion files. Values are escaped and figures are inlined."""

import shutil
from base64 import b64encode
from functools import partial
from importlib.resources import files
from pathlib import Path

import polars as pl
from pydantic import BaseModel
from pydantic_core import to_json

from purgeline.warehouse.report.figures.rendering import render_cached_png
from purgeline.warehouse.report.formatting import format_score_table
from purgeline.warehouse.report.report_inputs import ReportData
from purgeline.warehouse.report.sections import build_report_sections
from purgeline.warehouse.report.verdict import build_verdict
from purgeline.warehouse.store.hashing import compute_digest

REPORT_PAGE_FILE = "report.html"
RESULTS_FILE = "results.json"
OUTLINE_FILE = "outline.json"
STYLESHEET_FILE = "style.css"
_DEFINING_PROTOCOL_KEYS = ("dataset", "target", "filter", "stride", "split", "validation", "purge")
# Together with the limits on figures, this bounds the page size for any study.
_MAX_TABLE_ROWS = 500


class SectionEntry(BaseModel):
    """A report section, with the file names of its table and its figure."""

    name: str
    title: str
    note: str
    table: str | None
    picture: str | None


class ReportOutline(BaseModel):
    """The contents of `outline.json`: the verdict's answers by question, and the sections in order."""

    verdict: dict[str, list[str]]
    parts: list[SectionEntry]


def read_outline(directory: Path) -> ReportOutline:
    """Read the outline of the report in `directory`."""
    return ReportOutline.model_validate_json((directory / OUTLINE_FILE).read_bytes())


def read_report_template(name: str) -> str:
    return (files("purgeline.warehouse.report") / "templates" / name).read_text(encoding="utf-8")


def compute_template_version() -> str:
    """Return a hash of the page template and the stylesheet."""
    return compute_digest(read_report_template(REPORT_PAGE_FILE), read_report_template(STYLESHEET_FILE))


def write_report(report_data: ReportData, directory: Path, state_directory: Path) -> None:
    """Write the page, its figures and tables, its outline and the JSON results to `directory`.

    Rendered figures are cached under `state_directory`.
    """
    from jinja2 import StrictUndefined, Template

    report_sections = build_report_sections(report_data)
    answers = build_verdict(report_data)
    entries = []
    encoded_figures = {}
    for section in report_sections:
        table_file = figure_file = None
        if section.table.height:
            # Arrow IPC, because every Parquet file is exposed as a table of the study.
            section.table.write_ipc(directory / (table_file := f"{section.name}.arrow"))
        if section.picture:
            path = render_cached_png(section.picture, state_directory, report_data.simulated)
            shutil.copyfile(path, directory / (figure_file := path.name))
            encoded_figures[section.name] = b64encode(path.read_bytes()).decode()
        entries.append(
            SectionEntry(
                name=section.name, title=section.title, note=section.note, table=table_file, picture=figure_file
            )
        )
    page = Template(
        read_report_template(REPORT_PAGE_FILE),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    values = {"report": report_data, "verdict": answers, "sections": report_sections, "figures": encoded_figures}
    text = page.render(
        values,
        style=read_report_template(STYLESHEET_FILE),
        format_table=partial(format_score_table, find_metric=report_data.find_metric),
        max_rows=_MAX_TABLE_ROWS,
    )
    (directory / REPORT_PAGE_FILE).write_text(text, encoding="utf-8")
    (directory / OUTLINE_FILE).write_text(
        ReportOutline(verdict=answers, parts=entries).model_dump_json(), encoding="utf-8"
    )
    (directory / RESULTS_FILE).write_bytes(to_json(_build_results(report_data, answers), indent=1, inf_nan_mode="null"))


def _build_results(report_data: ReportData, answers: dict[str, list[str]]) -> dict[str, object]:
    """Return the contents of `results.json`. Each metric includes its protocol, so that it is not quoted without it."""
    scores = report_data.metrics.filter(pl.col("fold").is_null(), pl.col("slice").is_null()).drop("fold", "slice")
    defining_protocol = {name: text for name, text in report_data.protocol.items() if name in _DEFINING_PROTOCOL_KEYS}
    return {
        "study": report_data.study,
        "simulated": report_data.simulated,
        "verdict": [sentence for answer in answers.values() for sentence in answer],
        "protocol": report_data.protocol,
        "periods": report_data.periods.to_dicts(),
        "metrics": [row | {"protocol": defining_protocol} for row in scores.to_dicts()],
        **{
            name: getattr(report_data, name).to_dicts()
            for name in ("significance", "backtests", "controls", "importances")
        },
    }
