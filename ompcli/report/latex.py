"""The table for a paper in LaTeX. It needs booktabs alone, and any name compiles in pdflatex."""

import itertools
import re
import unicodedata

from ompcli.core.radius import format_radius
from ompcli.core.results import AttackResult
from ompcli.core.specs import AttackSpec
from ompcli.report.paper import paper_table
from ompcli.report.wording import attack_name, attack_terms

_SIGNS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a line, these would be read as arguments of the \\ before.
    "[": "{[}",
    "*": "{*}",
    "\N{INFINITY}": r"$\infty$",
    "\N{SCRIPT SMALL L}": r"$\ell$",
    "\N{LESS-THAN OR EQUAL TO}": r"$\leq$",
    "\N{GREATER-THAN OR EQUAL TO}": r"$\geq$",
    "\N{MINUS SIGN}": "$-$",
    "\N{GREEK SMALL LETTER LAMDA}": r"$\lambda$",
    "\N{GREEK SMALL LETTER OMICRON}": "o",
} | {sign: f"\\{sign}" for sign in "&%$#_{}"}
_BUILT_IN = re.compile(
    "[ -~\xb0-\xb3\xb5\xb7\xc0-\xcf\xd1-\xdd\xdf-\xef\xf1-\xfd\xff\u0106\u0107\u010c\u010d\u0141"
    "\u0142\u0152\u0153\u015a-\u0161\u0179-\u017e\u2013\u2014\u2018\u2019\u201c\u201d\u2020\u2192]"
)
"""What pdflatex sets in its default fonts."""
_FITS_A_PAGE = 7
"""Columns of figures."""


def latex(result: AttackResult) -> str:
    table = paper_table(result)
    lead = len(table.first_headers)
    titles, rules, start = [""] * lead, [], lead + 1
    for title, group in itertools.groupby(table.attacks, _title):
        width = len(list(group))
        titles.append(rf"\multicolumn{{{width}}}{{c}}{{{title}}}")
        rules.append(rf"\cmidrule(lr){{{start}-{start + width - 1}}}")
        start += width
    headers = [*table.first_headers, *(format_radius(spec.eps) for spec in table.attacks)]
    is_wide = len(headers) - 1 > _FITS_A_PAGE
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering",
        *([r"\scriptsize\setlength{\tabcolsep}{2pt}"] if is_wide else []),
        rf"\begin{{tabular}}{{l{'r' * (len(headers) - 1)}}}",
        r"\toprule",
        *([_line(titles), " ".join(rules)] if rules else []),
        _line(headers),
        r"\midrule",
        *(_line([_escaped(cell) for cell in cells]) for cells in table.lines),
        r"\bottomrule",
        r"\end{tabular}",
        rf"\caption{{{_escaped(table.caption)}}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _line(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _title(spec: AttackSpec) -> str:
    """Return an attack's name over its norm, which keeps a column narrow."""
    norm = {"linf": r"$\ell_\infty$", "l2": r"$\ell_2$", "l1": r"$\ell_1$"}.get(spec.norm)
    terms = [_escaped(term) for term in attack_terms(spec).split(", ") if term]
    parts = [_escaped(attack_name(spec)), *terms, norm or _escaped(spec.norm)]
    return r"\shortstack{" + r"\\".join(parts) + "}"


def _escaped(text: str) -> str:
    return "".join(map(_character, " ".join(unicodedata.normalize("NFC", text).split())))


def _character(sign: str) -> str:
    if sign in _SIGNS or _BUILT_IN.match(sign):
        return _SIGNS.get(sign, sign)
    if greek := re.fullmatch(r"GREEK SMALL LETTER (\w+)", unicodedata.name(sign, "")):
        return f"$\\{greek[1].lower()}$" if "\u03b1" <= sign <= "\u03c9" else f"U+{ord(sign):04X}"
    base = unicodedata.normalize("NFKD", sign)[0]
    return _character(base) if base != sign else f"U+{ord(sign):04X}"
