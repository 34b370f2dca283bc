import csv
import io
import re

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from purgeline.ml.scores.registry import find_metric
from purgeline.warehouse.report.formatting import collapse_to_one_line, render_csv_table, render_markdown_table
from purgeline.warehouse.report.latex import escape_latex, render_latex_macros, render_latex_table

TEXT_FRAGMENTS = [*"\\`*_[]()<>|!&~$#%^{}\"'=+-@:/. \n\ta", "http://", "www.", "&lt;", "<b>", r"\input", "^^5c"]
TEXTS = st.lists(st.sampled_from(TEXT_FRAGMENTS), max_size=12).map("".join)


@given(TEXTS)
def test_markdown_cell_renders_as_literal_text(text):
    tokens = (
        MarkdownIt("commonmark")
        .enable(["table", "strikethrough"])
        .parse(render_markdown_table(pl.DataFrame({"name": [text], "next": ["x"]}), find_metric))
    )
    _, _, cell, last = (token.children for token in tokens if token.type == "inline")
    assert {part.type for part in cell} <= {"text"}
    assert ("".join(part.content for part in cell), last[0].content) == (collapse_to_one_line(text), "x")


@given(TEXTS)
def test_latex_special_characters_are_all_escaped(text):
    harmless = r"\\text(backslash|asciicircum|asciitilde|less|greater|bar|asciigrave)\{\}|\\[{}$&#_%]|\{[][*\"]?\}"
    assert not set(re.sub(harmless, "", escape_latex(text))) & set("\\{}$&#_%^~[]\n")


def test_latex_table_has_true_minus_signs_and_an_interval():
    rows = pl.DataFrame({"model": ["a_b"], "skill": [-0.0381], "low": [-0.05], "high": [0.01]})
    expected = r"a\_b & \ensuremath{-}3.81\% & \ensuremath{-}5.00\% to +1.00\% \\"
    assert expected in render_latex_table(rows, "", "tab:x", find_metric).splitlines()


def test_latex_log_warning_has_special_characters_removed():
    warning = render_latex_macros({}, r"a}\input{b} 50%.csv").splitlines()[-1]
    assert warning == r"\PackageWarningNoLine{purgeline}{a  input b  50 .csv}"


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\n=1"])
@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
def test_csv_escapes_formula_text_and_keeps_negative_numbers(text, dtype):
    rows = pl.DataFrame({text: pl.Series([text], dtype=dtype), "value": [-1.5]})
    assert list(csv.reader(io.StringIO(render_csv_table(rows)))) == [[f"'{text}", "value"], [f"'{text}", "-1.5"]]
