"""LaTeX formatting of tables, text and numbers."""

import re
from collections.abc import Mapping

import polars as pl

from purgeline.warehouse.report.formatting import collapse_to_one_line, format_score_table
from purgeline.warehouse.report.metric_info import MetricFinder

_NAMED_ESCAPES = {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
}
_ESCAPES = str.maketrans(
    _NAMED_ESCAPES | {letter: f"\\{letter}" for letter in "{}$&#_%"} | {letter: f"{{{letter}}}" for letter in '[]*"'}
)
_WRAP_THRESHOLD = 45
_RESULT_MACRO = r"""\providecommand{\result}[1]{\ifcsname result/\detokenize{#1}\endcsname
  \csname result/\detokenize{#1}\endcsname\else\PackageError{purgeline}{No result \detokenize{#1}}{}\fi}"""


def escape_latex(text: str) -> str:
    """Return `text` on one line, with LaTeX's special characters and dash ligatures escaped."""
    return re.sub("-(?=-)", "-{}", collapse_to_one_line(text).translate(_ESCAPES))


def format_latex_number(text: str) -> str:
    """Escape the formatted number `text`, with true minus signs."""
    return escape_latex(text).replace("-", r"\ensuremath{-}")


def render_latex_table(rows: pl.DataFrame, caption: str, label: str, find_metric: MetricFinder) -> str:
    """Return `rows` as a table float that fits the text width. It requires `booktabs` and `graphicx`."""
    headings, cells, numeric = format_score_table(rows, find_metric)
    wrapped = [max(map(len, column)) > _WRAP_THRESHOLD for column in zip(*cells, strict=True)]
    columns = "".join(
        "r" if is_numeric else r"p{0.55\linewidth}" if wrap else "l"
        for is_numeric, wrap in zip(numeric, wrapped, strict=True)
    )
    body = [
        " & ".join(
            format_latex_number(cell) if is_numeric else escape_latex(cell)
            for cell, is_numeric in zip(line, numeric, strict=True)
        )
        for line in cells
    ]
    lines = [
        r"\begin{table}[htbp]",
        r"\centering\small",
        rf"\caption{{{escape_latex(caption)}}}",
        rf"\label{{{label}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        " & ".join(map(escape_latex, headings)) + r" \\",
        r"\midrule",
        *(rf"{line} \\" for line in body),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def render_latex_macros(values: Mapping[str, str], warning: str) -> str:
    r"""Define `\result{KEY}` for each of `values`, which are already LaTeX. An unknown key stops the compilation."""
    sanitized_warning = re.sub(r"[^A-Za-z0-9 .,:/_-]", " ", warning)
    lines = [_RESULT_MACRO]
    if warning:
        lines.append(rf"\PackageWarningNoLine{{purgeline}}{{{sanitized_warning}}}")
    lines += [
        rf"\expandafter\def\csname result/\detokenize{{{key}}}\endcsname{{{text}}}" for key, text in values.items()
    ]
    return "\n".join(lines) + "\n"
