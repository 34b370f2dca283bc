"""The evidence bundle: a report's tables, figures and numbers as files for inclusion in a paper."""

import hashlib
import json
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import polars as pl

from purgeline.warehouse.errors import DataError
from purgeline.warehouse.report.formatting import (
    escape_markdown,
    format_score,
    format_score_interval,
    get_column_format,
    render_csv_table,
    render_markdown_table,
)
from purgeline.warehouse.report.html_report import REPORT_PAGE_FILE, RESULTS_FILE, read_outline
from purgeline.warehouse.report.latex import escape_latex, format_latex_number, render_latex_macros, render_latex_table
from purgeline.warehouse.report.metric_info import MetricFinder
from purgeline.warehouse.report.run_history import ReportRun
from purgeline.warehouse.store.atomic import write_file
from purgeline.warehouse.timestamps import format_timestamp

BUNDLE_MANIFEST_FILE = "manifest.json"
_FORMAT_VERSION = 1
_PROTOCOL_SECTIONS = ("protocol", "the_split", "models", "features", "reads_of_the_holdout")


def write_bundle(
    report_directory: Path, run: ReportRun, outdated: str | None, output_directory: Path, find_metric: MetricFinder
) -> None:
    """Write the bundle of the report in `report_directory` to `output_directory`.

    It replaces a previous bundle of the same study and leaves other files untouched. `outdated` is the reason why the
    report is out of date, if it is. Raise `DataError` if the directory is neither empty nor such a bundle.
    """
    previous_files = _list_previous_files(output_directory, run.study)
    caveats = []
    if run.simulated:
        caveats.append("Simulated data.")
    if not run.leader:
        caveats.append("A leaky control.")
    if outdated:
        caveats.append(f"Out of date: {outdated}")
    status = " ".join(caveats)
    files = {
        name: content.encode() if isinstance(content, str) else content
        for name, content in _iter_bundle_files(report_directory, run, status, outdated, find_metric)
    }
    manifest = {
        "format": _FORMAT_VERSION,
        "purgeline": version("purgeline"),
        "outdated": outdated,
        **run.model_dump(mode="json"),
        "files": {name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
    }
    # The manifest is written first, so that an interrupted bundle is still recognised and its missing files can be
    # identified.
    write_file(output_directory / BUNDLE_MANIFEST_FILE, json.dumps(manifest, indent=1) + "\n")
    for name, content in files.items():
        write_file(output_directory / name, content)
    for path in set(previous_files) - {output_directory / name for name in files}:
        path.unlink()


def _list_previous_files(directory: Path, study: str) -> list[Path]:
    if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
        return []
    try:
        manifest = json.loads((directory / BUNDLE_MANIFEST_FILE).read_bytes())
        listed = set(manifest["files"]) if manifest["purgeline"] and manifest["study"] == study else None
    except OSError, ValueError, KeyError, TypeError:
        listed = None
    if listed is None:
        raise DataError(f"{directory} is neither empty nor a bundle of {study}. Name a new directory with --to.")
    return [
        path for path in directory.rglob("*") if path.is_file() and path.relative_to(directory).as_posix() in listed
    ]


def _iter_bundle_files(
    report_directory: Path, run: ReportRun, status: str, outdated: str | None, find_metric: MetricFinder
) -> Iterator[tuple[str, str | bytes]]:
    outline = read_outline(report_directory)
    results = json.loads((report_directory / RESULTS_FILE).read_bytes())
    scores = pl.DataFrame(results["metrics"], infer_schema_length=None).drop("protocol")
    warning = [f"**{escape_markdown(status)}**"] if status else []
    status_columns = [pl.lit(status).alias("status")] if status else []
    index = []
    protocol = [f"# Protocol of {escape_markdown(run.study)}", *warning]
    for section in outline.parts:
        names = []
        if section.picture:
            yield f"figures/{section.picture}", (report_directory / section.picture).read_bytes()
            names.append(f"figures/{section.picture}")
        if section.table:
            rows = pl.read_ipc((report_directory / section.table).read_bytes())
            stem = f"tables/{section.name}"
            text = [escape_markdown(section.note)] if section.note else []
            text.append(render_markdown_table(rows, find_metric))
            caption = f"{section.title}. {status} {section.note}"
            yield f"{stem}.csv", render_csv_table(rows.with_columns(status_columns))
            yield f"{stem}.md", _join_paragraphs(*warning, *text)
            yield f"{stem}.tex", render_latex_table(rows, caption, f"tab:{run.study}:{section.name}", find_metric)
            if section.name in _PROTOCOL_SECTIONS:
                protocol += [f"## {section.title}", *text]
            names.append(f"{stem}.md")
        index.append(f"- {section.title}: {', '.join(f'[`{name}`]({name})' for name in names)}")
    answers = [f"- **{question}** {escape_markdown(' '.join(answer))}" for question, answer in outline.verdict.items()]
    description = (
        f"Reported at {format_timestamp(run.at)} UTC. "
        f"`{BUNDLE_MANIFEST_FILE}` has the SHA-256 of each file here and of each source file, "
        "the settings, and the version of each table. Each table is also there as CSV and LaTeX."
    )
    title = f"# {escape_markdown(run.study)}"
    yield "README.md", _join_paragraphs(title, *warning, "\n".join(answers), description, "\n".join(index))
    yield "protocol.md", _join_paragraphs(*protocol)
    yield "tables/metrics.csv", render_csv_table(scores.with_columns(status_columns))
    yield (
        "numbers.tex",
        render_latex_macros(
            dict(_iter_latex_values(run, scores, status, find_metric)), status and f"{run.study}: {status}"
        ),
    )
    yield RESULTS_FILE, json.dumps(results | {"status": status}, indent=1)
    yield REPORT_PAGE_FILE, _read_page_with_warning(report_directory, f"Out of date: {outdated}" if outdated else "")


def _join_paragraphs(*texts: str) -> str:
    return "\n\n".join(texts) + "\n"


def _read_page_with_warning(report_directory: Path, warning: str) -> str:
    from markupsafe import escape

    banner = f'<p class="warning">{escape(warning)}</p>' if warning else ""
    return (report_directory / REPORT_PAGE_FILE).read_text(encoding="utf-8").replace("</h1>", f"</h1>{banner}", 1)


def _iter_latex_values(
    run: ReportRun, scores: pl.DataFrame, status: str, find_metric: MetricFinder
) -> Iterator[tuple[str, str]]:
    """Yield (key, LaTeX) pairs. A key is STUDY/ROLE/MODEL/METRIC[/BASELINE], and contains no LaTeX syntax."""
    yield f"{run.study}/status", escape_latex(status)
    if run.leader:
        yield f"{run.study}/leader", escape_latex(run.leader)
    for row in scores.filter(pl.col("horizon").is_null()).to_dicts():
        key = "/".join(filter(None, [run.study, row["role"], row["model"], row["metric"], row["baseline"]]))
        number_format = get_column_format(row["metric"], find_metric)
        yield key, format_latex_number(format_score(number_format, row["value"]))
        yield f"{key}/interval", format_latex_number(format_score_interval(number_format, row["low"], row["high"]))
        yield f"{key}/n", f"{row['n']:,}"
