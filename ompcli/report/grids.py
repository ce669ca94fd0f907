"""Results as tables of plain text, which each format then lays out and escapes in its own way."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from ompcli.core.radius import format_radius
from ompcli.core.results import (
    CLEAN,
    AttackResult,
    CompareResult,
    Entry,
    Row,
    Summary,
    TransferResult,
)
from ompcli.report.wording import (
    attack_name,
    attack_title,
    caveat,
    entry_names,
    interval,
    model_names,
    notes,
    percent,
)

_SPREAD = {"mean": "mean", "std": "deviation", "min": "least", "max": "most"}
_OVER_PATHS = "Mean, deviation, least and most are over paths."


@dataclass
class Grid:
    title: str
    headers: list[str]
    sections: list[list[list[str]]]
    """Groups of lines of cells."""
    heat: bool = False
    """Whether the cells after the first column are percentages to shade."""


@dataclass
class Sheet:
    grids: list[Grid]
    notes: list[str] = field(default_factory=list)


def sheet(result: AttackResult) -> Sheet:
    rows = result.results
    if isinstance(result, CompareResult):
        columns = itertools.groupby(result.entries, lambda entry: entry.attack)
        names = entry_names(result)
        grids = [_comparison(list(entries), names, rows[0].unbalanced) for _, entries in columns]
        return Sheet(grids, notes(rows) + _comparison_notes(result))
    # The cells of a matrix have no room to say that they are not reliable.
    if isinstance(result, TransferResult) and is_matrix(rows) and all(r.reliable for r in rows):
        return Sheet([_matrix(group) for group in by_attack(rows)], notes(rows))
    grids = []
    for title, group in _grouped(rows, lambda row: _heading(row, is_matrix(rows))).items():
        key = (group[0].model, group[0].source_path)
        summaries = [each for each in result.summary if (each.model, each.source_path) == key]
        grids.append(_rows(title, group, summaries))
    return Sheet(grids, [*notes(rows), _OVER_PATHS] if result.summary else notes(rows))


def _heading(row: Row, in_turn: bool) -> str:
    if not row.source:
        return row.name or ""
    return f"Target: {row.name or row.model}" + (
        f", from path {row.source_path}" if in_turn else ""
    )


def is_matrix(rows: Sequence[Row]) -> bool:
    """Whether several of the source's paths were attacked in turn."""
    return len({row.source_path for row in rows}) > 1


def by_attack(rows: Sequence[Row]) -> list[list[Row]]:
    return list(_grouped(rows, attack_title).values())


def matrix(rows: Sequence[Row]) -> tuple[list[str], list[str], list[list[float]]]:
    """Return the sources, the targets and the accuracies of one attack's transfer rows."""
    lines = _grouped(rows, lambda row: str(row.source_path))
    names = model_names(rows)

    def target(row: Row) -> str:
        if row.path is None:
            return names[row.model]
        return f"{names[row.model]} {row.path}" if len(names) > 1 else str(row.path)

    targets = [target(row) for row in next(iter(lines.values()))]
    return list(lines), targets, [[row.robust_accuracy for row in line] for line in lines.values()]


def _grouped(rows: Sequence[Row], key: Callable[[Row], str]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def _matrix(rows: list[Row]) -> Grid:
    sources, targets, shares = matrix(rows)
    lines = [
        [s, *(f"{100 * x:.1f}" for x in line)] for s, line in zip(sources, shares, strict=True)
    ]
    clean = ["clean", *(f"{100 * row.clean_accuracy:.1f}" for row in rows[: len(targets)])]
    title = f"{attack_title(rows[0])}: made on the row's path, scored on the column's"
    return Grid(title, ["", *targets], [lines, [clean]], heat=True)


def _rows(title: str, rows: list[Row], summaries: list[Summary]) -> Grid:
    first = rows[0]
    columns: dict[str, Callable[[Row], str]] = {"attack": attack_name}
    if len({row.norm for row in rows}) > 1:
        columns["norm"] = lambda row: row.norm.capitalize()
    if first.attack == CLEAN:
        columns["attack"] = lambda row: "none"
    else:
        columns["radius"] = lambda row: format_radius(row.eps)
    if first.path is not None:
        columns["path"] = lambda row: str(row.path)
    figures = _figures(first.attack, first.measure, [row.clean_accuracy for row in rows])
    columns |= {header: partial(_figure, name) for header, name in figures.items()}
    columns["95% interval"] = lambda row: _interval(row.interval, row.reliable, row.is_black_box)
    if first.every_path_accuracy is not None:
        columns["every path"] = lambda row: percent(row.every_path_accuracy or 0)
    if first.unbalanced:
        columns["balanced"] = lambda row: percent(row.balanced_robust_accuracy)

    def lines(group: list[Row]) -> list[list[str]]:
        return [[cell(row) for cell in columns.values()] for row in group]

    sections = []
    for group, summary in zip(by_attack(rows), summaries, strict=False):
        sections.append(lines(group))
        for name, label in _SPREAD.items():
            cells = [percent(getattr(getattr(summary, each), name)) for each in figures.values()]
            cells.append(caveat(all(row.reliable for row in group), False))
            line = [*[""] * list(columns).index("path"), label, *cells]
            sections[-1].append(line + [""] * (len(columns) - len(line)))
    return Grid(title, list(columns), sections or [lines(rows)])


def _comparison(entries: list[Entry], names: dict[str, str], unbalanced: bool) -> Grid:
    columns: dict[str, Callable[[Entry], str]] = {
        "model": lambda entry: names[entry.name],
    }
    first = entries[0]
    figures = _figures(first.attack.attack, first.measure, [e.clean_accuracy for e in entries])
    columns |= {header: partial(_figure, name) for header, name in figures.items()}
    columns["95% interval"] = lambda entry: _interval(
        entry.interval, entry.reliable, entry.black_box
    )
    if any(entry.over_seeds for entry in entries):
        columns["seeds sd"] = lambda entry: (
            percent(entry.over_seeds.std) if entry.over_seeds else ""
        )
    if unbalanced:
        columns["balanced"] = lambda entry: percent(entry.balanced_robust_accuracy)
    if any(entry.difference for entry in entries):
        columns["vs first"] = lambda e: f"{100 * e.difference.mean:+.2f}" if e.difference else ""
        columns["p"] = _significance
    lines = [[cell(entry) for cell in columns.values()] for entry in entries]
    return Grid(attack_title(entries[0].attack), list(columns), [lines])


def _figures(attack: str, measure: str, clean: list[float]) -> dict[str, str]:
    """Return the headers of the main columns, and the fields that they show."""
    if attack == CLEAN:
        return {"clean" if measure == "accuracy" else "stability": "robust_accuracy"}
    if measure == "accuracy":
        return {"clean": "clean_accuracy", "robust": "robust_accuracy"}
    # Only noise, or another path, can disagree with a clean answer.
    return ({"clean": "clean_accuracy"} if min(clean) < 1 else {}) | {
        "stability": "robust_accuracy"
    }


def _figure(name: str, of: Row | Entry) -> str:
    return percent(getattr(of, name))


def _interval(bounds: tuple[float, float], reliable: bool, black_box: bool) -> str:
    """An interval would lend weight to a figure that the attack does not vouch for."""
    return caveat(reliable, black_box) or interval(bounds)


def _significance(entry: Entry) -> str:
    if entry.difference is None:
        return ""
    p_value = entry.difference.p_value
    shown = "<0.001" if p_value < 0.001 else f"{p_value:.3f}"
    return f"{shown} {'real' if entry.difference.significant else 'noise'}"


def _comparison_notes(result: CompareResult) -> list[str]:
    lines = []
    if result.summary:
        lines.append("A model with several paths has their mean.")
    if any(entry.over_seeds for entry in result.entries):
        lines.append("Runs that differ only in seed have their mean; seeds sd is over those runs.")
    if tests := sorted({e.difference.test for e in result.entries if e.difference}):
        lines.append(
            f"p tests the gap to the first model on the same images ({'; '.join(tests)}), with "
            "Holm's correction. real: p < 0.05. noise: chance could explain the gap."
        )
    if kept := sum(row.kept for row in result.results):
        lines.append(f"{kept} of {len(result.results)} rows were kept from earlier runs (--fresh).")
    return lines
