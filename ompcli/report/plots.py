"""Accuracy against radius, and the transfer matrix."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ompcli.core.results import AttackResult, CompareResult, Row
from ompcli.report.figures import label_radii, panels, plain
from ompcli.report.grids import by_attack, is_matrix, matrix
from ompcli.report.wording import attack_title, short_names

Lines = dict[str, dict[float, list[float]]]
"""Each line's accuracies at each radius. Several at one radius make a band."""

_ATTACKED = " (attacked)"


def result_figures(result: AttackResult) -> dict[str, Figure]:
    """Return the plots by their headings, the main one first."""
    figures = {"Transfer matrix": heat_maps(result.results)} if is_matrix(result.results) else {}
    return figures | {"Accuracy against radius": curves(result)}


def curves(result: AttackResult) -> Figure:
    """Draw a line per path for one model, and a band over paths and seeds for several."""
    names = {row.model: row.model for row in result.results}
    if isinstance(result, CompareResult):
        names = {model: entry.name for entry in result.entries for model in entry.models}
    short = short_names(list(names.values()))
    in_turn = is_matrix(result.results)
    attacks = defaultdict(list)
    for row in result.results:
        attacks[attack_title(row, radius=False)].append(row)
    figure, grid = panels(len(attacks), 5.6, 4)
    for axes, (title, rows) in zip(grid, attacks.items(), strict=True):
        lines: Lines = defaultdict(lambda: defaultdict(list))
        for row in rows:
            several = len(names) > 1 or row.path is None
            name = short[names[row.model]] if several else _path_name(row, in_turn)
            lines[name][row.eps].append(100 * row.robust_accuracy)
            lines[name][0].append(100 * row.clean_accuracy)
        _draw_lines(axes, lines)
        label_radii(axes, [row.eps for row in rows])
        axes.set(title=title, ylabel="accuracy, %", ylim=(0, 100))
    # Handles are paired with names here, since matplotlib hides a label that begins with _.
    figure.legend(
        grid[-1].lines,
        map(plain, lines),
        loc="outside lower center",
        ncols=_columns(lines),
        frameon=False,
    )
    return figure


def heat_maps(rows: Sequence[Row]) -> Figure:
    groups = by_attack(rows)
    figure, grid = panels(len(groups), 6, 5.2)
    for axes, group in zip(grid, groups, strict=True):
        sources, targets, shares = matrix(group)
        values = 100 * np.array(shares)
        # A scale of at least 20 points shows the pattern, and does not make one out of noise.
        low = min(80, 10 * (values.min() // 10))
        high = max(low + 20, values.max())
        image = axes.imshow(values, vmin=low, vmax=high, cmap="viridis", aspect="auto")
        axes.set(title=attack_title(group[0]), xlabel="scored on", ylabel="made on path")
        upright = max(map(len, targets)) > 3
        axes.set_xticks(range(len(targets)), map(plain, targets), rotation=90 * upright)
        axes.set_yticks(range(len(sources)), sources)
        axes.grid(False)
        for (line, column), value in np.ndenumerate(values if len(targets) <= 16 else values[:0]):
            colour = "white" if value < (low + high) / 2 else "black"
            axes.text(column, line, f"{value:.0f}", ha="center", va="center", color=colour, size=9)
        figure.colorbar(image, ax=axes, label="accuracy, %")
    return figure


def _path_name(row: Row, in_turn: bool) -> str:
    attacked = row.source == row.model and row.source_path == row.path
    if in_turn:
        return f"own path{_ATTACKED}" if attacked else "other paths"
    name = f"path {row.path}" if isinstance(row.path, int) else str(row.path)
    return name + _ATTACKED * attacked


def _draw_lines(axes: Axes, lines: Lines) -> None:
    for name, points in lines.items():
        radii = sorted(points)
        mean, low, high = ([f(points[r]) for r in radii] for f in (np.mean, np.min, np.max))
        style = "--" if name.endswith(_ATTACKED) else "-"
        (line,) = axes.plot(radii, mean, style, marker="o", markersize=3, clip_on=False)
        axes.fill_between(radii, low, high, color=line.get_color(), alpha=0.2, linewidth=0)


def _columns(lines: Lines) -> int:
    return max(1, min(5, 72 // (6 + max(map(len, lines)))))
