"""The evidence bundle and Dagster's metadata, tested on the explorer's study with special characters."""

import csv
import hashlib
import json
import os
import re
import shutil
import subprocess

import dagster as dg
import pytest
from markdown_it import MarkdownIt

import purgeline
from helpers.special_characters import FILES, REASON, SYMBOLS
from purgeline.assets.engine.lifecycle import CheckedVersion
from purgeline.assets.metadata import build_dagster_metadata
from purgeline.warehouse.errors import DataError
from purgeline.workspace.graph import WorkspaceGraph


@pytest.fixture
def bundle(lab, tmp_path):
    return lab.bundle("lab", tmp_path / "bundle")


def read_csv_rows(path):
    with path.open(newline="") as lines:
        return list(csv.DictReader(lines))


def parse_markdown(markdown):
    """Return the text of `markdown` and the set of its inline token types."""
    lines = MarkdownIt("commonmark").enable("table").parse(markdown)
    parts = [part for line in lines for part in ([line] if line.type == "html_block" else line.children or ())]
    return "".join(part.content for part in parts), {part.type for part in parts}


def test_the_manifest_has_the_hash_of_every_file_and_source(lab, bundle):
    manifest = json.loads((bundle / "manifest.json").read_text())
    written = {path.relative_to(bundle).as_posix() for path in bundle.rglob("*.*")}
    assert written == {"manifest.json", *manifest["files"]}
    assert {f"data/{name}" for name in FILES} <= set(manifest["sources"])
    for directory, hashes in ((bundle, manifest["files"]), (lab.root, manifest["sources"])):
        assert hashes == {name: hashlib.sha256((directory / name).read_bytes()).hexdigest() for name in hashes}


def test_every_format_of_a_number_matches_the_metrics_table(lab, bundle):
    value = lab.sql("""
        SELECT value FROM lab.metrics WHERE model = 'table' AND role = 'holdout' AND metric = 'coverage_90'
        AND fold IS NULL AND horizon IS NULL AND slice IS NULL""").item()
    (row,) = (row for row in read_csv_rows(bundle / "tables" / "holdout.csv") if row["model"] == "table")
    assert float(row["coverage_90"]) == value
    assert f" {100 * value:.2f}% " in (bundle / "tables" / "holdout.md").read_text()
    assert rf" {100 * value:.2f}\% " in (bundle / "tables" / "holdout.tex").read_text()
    macros = (bundle / "numbers.tex").read_text()
    assert rf"{{lab/holdout/table/coverage_90}}\endcsname{{{100 * value:.2f}\%}}" in macros
    assert "holdout/other" not in macros


def test_a_simulated_and_stale_result_is_labelled_in_every_text_file(lab, tmp_path):
    root = shutil.copytree(lab.root, tmp_path / "copy")
    os.utime(root / "data" / FILES[0], (0, 0))
    bundle = purgeline.open(root).bundle("lab")
    assert bundle == root / "bundles" / "lab"
    for path in bundle.rglob("*.*"):
        if path.suffix != ".png" and path.name != "manifest.json":
            assert all(notice in path.read_text() for notice in ("Simulated data.", "Out of date: ")), path
    manifest = json.loads((bundle / "manifest.json").read_text())
    assert (manifest["simulated"], manifest["outdated"]) == (True, f"data/{FILES[0]} has changed since the last run.")
    assert "<x-evil" not in (bundle / "report.html").read_text()


def test_a_new_bundle_replaces_only_bundle_files(lab, bundle, tmp_path):
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["files"] |= {"tables/old.csv": "", "../paper.tex": ""}
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    paths = [bundle / "tables" / "old.csv", bundle / "notes.txt", tmp_path / "paper.tex"]
    for path in paths:
        path.write_text("mine")
    lab.bundle("lab", bundle)
    assert [path.exists() for path in paths] == [False, True, True]
    with pytest.raises(DataError, match="neither empty nor a bundle of lab"):
        lab.bundle("lab", tmp_path)


def test_user_text_is_escaped_in_csv_and_markdown(bundle):
    texts = [cell for path in bundle.rglob("*.csv") for row in read_csv_rows(path) for cell in row.values()]
    assert {f"'{SYMBOLS[1]}", f"'{REASON}", SYMBOLS[0]} <= set(texts)
    assert all(re.fullmatch(r"-[\d.e-]+", cell) for cell in texts if cell.startswith(tuple("=+-@")))
    pages = [parse_markdown(path.read_text()) for path in bundle.rglob("*.md") if path.name != "README.md"]
    assert {kind for _, kinds in pages for kind in kinds} == {"text", "strong_open", "strong_close"}
    assert all(any(supplied in text for text, _ in pages) for supplied in (*SYMBOLS, REASON))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_latex_compiles_every_table_and_stops_at_an_unknown_number(bundle):
    def compile_latex(body):
        preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\input{numbers}\begin{document}"
        (bundle / "paper.tex").write_text(rf"{preamble}{body}\end{{document}}")
        command = ["pdflatex", "-draftmode", "-halt-on-error", "-no-shell-escape", "paper"]
        return subprocess.run(command, cwd=bundle, capture_output=True, text=True, stdin=subprocess.DEVNULL)

    tables = "".join(rf"\input{{tables/{path.stem}}}\clearpage" for path in bundle.glob("tables/*.tex"))
    result = compile_latex(tables + r"\result{lab/validation/table/pinball_skill/marginal/interval}")
    assert result.returncode == 0, result.stdout
    assert "lab: Simulated data." in result.stdout
    assert "No result lab/typo" in compile_latex(r"\result{lab/typo}").stdout


def test_user_text_is_escaped_in_dagster_metadata(lab):
    graph = WorkspaceGraph(lab.root)
    shown = {}
    for step in graph.steps:
        manifest = graph.context.get_current_manifest(step)
        metadata = build_dagster_metadata(
            graph.context, step, CheckedVersion(manifest, [], 0, False), step.build_summary(graph.context, manifest)
        )
        for name, value in metadata.items():
            if isinstance(value, dg.MarkdownMetadataValue) and not value.value.startswith(f"![{name}](data:image/png;"):
                shown[step.key, name] = parse_markdown(value.value)
            elif isinstance(value, dg.TableSchemaMetadataValue):
                shown[step.key, name] = parse_markdown(
                    "\n\n".join(column.description or "a" for column in value.schema.columns)
                )
    assert {key: kinds for key, (_, kinds) in shown.items() if kinds - {"text"}} == {}
    assert all(symbol in shown["sim/coverage", "least_covered"][0] for symbol in SYMBOLS)
    assert "<x-evil" in shown["lab/features", "dagster/column_schema"][0]
    assert "Is there skill?" in shown["lab/report", "verdict"][0]
