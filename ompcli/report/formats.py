"""A comparison as Markdown, LaTeX or CSV. Whatever a name holds, it stays text."""

import csv
import io
import re
from collections.abc import Callable

from ompcli.core.results import CompareResult
from ompcli.report.grids import sheet

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a line, these would be read as arguments of the \\ before.
    "[": "{[}",
    "*": "{*}",
} | {sign: f"\\{sign}" for sign in "&%$#_{}"}
_LAST = {"target", "target_name", "effort", "title"}
"""Of an attack's settings, the CSV's last columns."""


def markdown(result: CompareResult) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", _one_line(text))

    page, blocks = sheet(result), []
    for grid in page.grids:
        head, *body = (
            f"| {' | '.join(map(escape, cells))} |" for cells in (grid.headers, *grid.sections[0])
        )
        rule = "|:--|" + "--:|" * (len(grid.headers) - 1)
        blocks += [f"**{escape(grid.title)}**", "\n".join([head, rule, *body])]
    return "\n\n".join([*blocks, "\n".join(map(escape, page.notes))]) + "\n"


def latex(result: CompareResult) -> str:
    """Return a table for each attack, with the notes in its caption. It needs booktabs."""

    def escape(text: str) -> str:
        return "".join(_LATEX.get(sign, sign) for sign in _one_line(text))

    page, lines = sheet(result), [r"% Needs \usepackage{booktabs}."]
    for grid in page.grids:
        head, *body = (
            " & ".join(map(escape, cells)) + r" \\" for cells in (grid.headers, *grid.sections[0])
        )
        lines += [
            r"\begin{table}",
            r"\centering",
            rf"\begin{{tabular}}{{l{'r' * (len(grid.headers) - 1)}}}",
            *(r"\toprule", head, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}",
            rf"\caption{{{escape(' '.join([f'{grid.title}.', *page.notes]))}}}",
            r"\end{table}",
        ]
    return "\n".join(lines) + "\n"


def comma_separated(result: CompareResult) -> str:
    """Return a line per entry and attack, with accuracies as fractions."""
    setting = result.results[0].model_dump(include={"data", "split", "n", "seed"})
    records = []
    for entry in result.entries:
        gap = entry.difference
        record = (
            {"model": entry.name, "runs": len(entry.models)}
            | entry.attack.model_dump(exclude=_LAST)
            | setting
        )
        record |= entry.model_dump(
            include={"clean_accuracy", "robust_accuracy", "balanced_robust_accuracy"}
        )
        record |= {
            "interval_low": entry.interval[0],
            "interval_high": entry.interval[1],
            "seeds_std": entry.over_seeds and entry.over_seeds.std,
            "difference": gap and gap.mean,
            "p_value": gap and gap.p_value,
            "reliable": entry.reliable,
        }
        record |= entry.attack.model_dump(include=_LAST)
        records.append({name: _inert(value) for name, value in record.items()})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


FORMATS: dict[str, Callable[[CompareResult], str]] = {
    "markdown": markdown,
    "latex": latex,
    "csv": comma_separated,
}


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _inert(value: object) -> object:
    """Keep a spreadsheet from running a name as a formula, also where it splits at semicolons."""
    if not isinstance(value, str):
        return value
    return re.sub(r"(^|;) ?(?=[=+\-@])", r"\1'", _one_line(value))
