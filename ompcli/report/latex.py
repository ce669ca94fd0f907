"""The table for a paper in LaTeX. It needs booktabs alone, and any name compiles in pdflatex."""

import itertools
import math
import re
import unicodedata
from dataclasses import replace

from ompcli.core.radius import format_radius
from ompcli.core.results import AttackResult
from ompcli.core.specs import AttackSpec
from ompcli.report.paper import PaperTable, paper_table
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
_SMALL = r"\scriptsize\setlength{\tabcolsep}{2pt}"
_ROOM = {"": (65, 2.4), _SMALL: (84, 1.0)}
"""By font size, in widths of a digit: an article's line, and the space around a column."""


def latex(result: AttackResult) -> str:
    """Return one table. If it is too wide even in a small font, its columns go in several parts."""
    table = paper_table(result)
    columns = list(range(1, len(table.first_headers) + len(table.attacks)))
    size = "" if _fits(table, columns, "") else _SMALL
    for count in range(1, len(columns) + 1):
        most = math.ceil(len(columns) / count)
        parts = [columns[start : start + most] for start in range(0, len(columns), most)]
        if all(_fits(table, part, size) for part in parts):
            break
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering",
        *([size] if size else []),
        "\n\\par\\medskip\n".join(_tabular(_part(table, part)) for part in parts),
        rf"\caption{{{_escaped(table.caption)}}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _part(table: PaperTable, columns: list[int]) -> PaperTable:
    """Return the names of the models, and these columns."""
    lead, columns = len(table.first_headers), [0, *columns]
    return replace(
        table,
        first_headers=[table.first_headers[n] for n in columns if n < lead],
        attacks=[table.attacks[n - lead] for n in columns if n >= lead],
        lines=[[cells[n] for n in columns] for cells in table.lines],
    )


def _headers(table: PaperTable) -> list[str]:
    return [*table.first_headers, *(format_radius(spec.eps) for spec in table.attacks)]


def _fits(table: PaperTable, columns: list[int], size: str) -> bool:
    part, (room, space) = _part(table, columns), _ROOM[size]
    cells = zip(_headers(part), *part.lines, strict=True)
    widths = iter([max(map(_width, column)) + space for column in cells])
    total = sum(itertools.islice(widths, len(part.first_headers)))
    for _, group in itertools.groupby(part.attacks, _title):
        specs = list(group)
        title = max(map(_width, _title_lines(specs[0]))) + space
        total += max(title, sum(itertools.islice(widths, len(specs))))
    return total <= room


def _width(text: str) -> float:
    """Estimate it from above, in widths of a digit."""
    wide = sum(sign.isupper() or sign in "mw<=%&" for sign in text)
    narrow = sum(sign in " .,il" for sign in text)
    return 1.03 * len(text) + 0.55 * wide - 0.35 * narrow


def _tabular(table: PaperTable) -> str:
    lead, headers = len(table.first_headers), _headers(table)
    titles, rules, start = [""] * lead, [], lead + 1
    for title, group in itertools.groupby(table.attacks, _title):
        width = len(list(group))
        titles.append(rf"\multicolumn{{{width}}}{{c}}{{{title}}}")
        rules.append(rf"\cmidrule(lr){{{start}-{start + width - 1}}}")
        start += width
    lines = [
        rf"\begin{{tabular}}{{l{'r' * (len(headers) - 1)}}}",
        r"\toprule",
        *([_line(titles), " ".join(rules)] if rules else []),
        _line(headers),
        r"\midrule",
        *(_line([_escaped(cell) for cell in cells]) for cells in table.lines),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines)


def _line(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _title(spec: AttackSpec) -> str:
    """Return an attack's name over its norm, which keeps a column narrow."""
    norm = {"linf": r"$\ell_\infty$", "l2": r"$\ell_2$", "l1": r"$\ell_1$"}.get(spec.norm)
    parts = [*map(_escaped, _title_lines(spec)), norm or _escaped(spec.norm)]
    return r"\shortstack{" + r"\\".join(parts) + "}"


def _title_lines(spec: AttackSpec) -> list[str]:
    return [attack_name(spec), *filter(None, attack_terms(spec).split(", "))]


def _escaped(text: str) -> str:
    return "".join(map(_character, " ".join(unicodedata.normalize("NFC", text).split())))


def _character(sign: str) -> str:
    if sign in _SIGNS or _BUILT_IN.match(sign):
        return _SIGNS.get(sign, sign)
    if greek := re.fullmatch(r"GREEK SMALL LETTER (\w+)", unicodedata.name(sign, "")):
        return f"$\\{greek[1].lower()}$" if "\u03b1" <= sign <= "\u03c9" else f"U+{ord(sign):04X}"
    base = unicodedata.normalize("NFKD", sign)[0]
    return _character(base) if base != sign else f"U+{ord(sign):04X}"
