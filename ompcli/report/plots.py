"""Accuracy against radius, and the transfer matrix."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ompcli.core.results import AttackResult, Row
from ompcli.report.figures import label_radii, panels, plain
from ompcli.report.grids import by_attack, is_matrix, matrix
from ompcli.report.wording import attack_title, entry_names

Lines = dict[str, dict[float, list[float]]]
"""Each line's accuracies at each radius. Several at one radius make a band."""

_ATTACKED = " (attacked)"
_MOST_BARS = 20


@dataclass(frozen=True)
class Plot:
    heading: str
    figure: Figure
    caption: str
    """It describes only what this figure shows."""


def result_plots(result: AttackResult) -> list[Plot]:
    """Return the plots, the main one first."""
    rows = result.results
    if not any(row.eps for row in rows):
        return [bars(result)]
    if is_matrix(rows):
        caption = "Each cell's images were made on its row's path, and scored on its column's."
        return [Plot("Transfer matrix", heat_maps(rows), caption), curves(result)]
    return [curves(result)]


def bars(result: AttackResult) -> Plot:
    """Draw the clean figures: of one model's worst classes, or of several models."""
    measure, names = result.results[0].measure, entry_names(result)
    shares = [(names[entry.name], entry.clean_accuracy) for entry in result.entries]
    heading = f"Clean {measure}"
    if len(names) == 1:
        classes = result.entries[0].per_class
        shares = [(each.name, each.clean_accuracy) for each in classes[:_MOST_BARS]]
        heading += " per class" if len(classes) <= _MOST_BARS else " of the worst classes"
    figure, (axes,) = panels(1, 6.4, 1 + 0.3 * len(shares))
    places = range(len(shares))
    drawn = axes.barh(places, [100 * share for _, share in shares])
    axes.bar_label(drawn, fmt="%.1f", padding=3)
    axes.set_yticks(places, [plain(name[:40]) for name, _ in shares])
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    axes.set(xlabel=f"{measure}, %", xlim=(0, 100))
    return Plot(heading, figure, "")


def curves(result: AttackResult) -> Plot:
    """Draw a line per path for one model, and a band over paths and seeds for several."""
    shown, measure = entry_names(result), result.results[0].measure
    names = {model: shown[entry.name] for entry in result.entries for model in entry.models}
    in_turn = is_matrix(result.results)
    attacks = defaultdict(list)
    for row in result.results:
        attacks[attack_title(row, radius=False)].append(row)
    figure, grid = panels(len(attacks), 5.6, 4)
    drawn: dict[str, Line2D] = {}
    has_band = False
    for axes, (title, rows) in zip(grid, attacks.items(), strict=True):
        lines: Lines = defaultdict(lambda: defaultdict(list))
        for row in rows:
            several = len(names) > 1 or row.path is None
            name = names[row.model] if several else _path_name(row, in_turn)
            lines[name][row.eps].append(100 * row.robust_accuracy)
            lines[name][0].append(100 * row.clean_accuracy)
        has_band |= any(min(v) < max(v) for points in lines.values() for v in points.values())
        _draw_lines(axes, lines, drawn)
        label_radii(axes, [row.eps for row in rows])
        axes.set(title=plain(textwrap.fill(title, 50)), ylabel=f"{measure}, %", ylim=(0, 100))
    for axes, rows in zip(grid, attacks.values(), strict=True):
        if doubted := [(row.eps, 100 * row.robust_accuracy) for row in rows if not row.reliable]:
            (drawn["not reliable"],) = axes.plot(*zip(*doubted, strict=True), "kx", clip_on=False)
    # Handles are paired with names here, since matplotlib hides a label that begins with _.
    figure.legend(
        drawn.values(),
        map(plain, drawn),
        loc="outside lower center",
        ncols=max(1, min(5, 72 // (6 + max(map(len, drawn))))),
        frameon=False,
    )
    caption = "Dots are measured, and radius 0 is the clean images."
    if has_band:
        spans = ["paths"] if result.summary else []
        if any(entry.over_seeds for entry in result.entries):
            spans.append("seeds")
        caption += f" A band runs from the least to the most over {' and '.join(spans) or 'paths'}."
    return Plot(f"{measure.capitalize()} against radius", figure, caption)


def heat_maps(rows: Sequence[Row]) -> Figure:
    groups = by_attack(rows)
    figure, grid = panels(len(groups), 6, 5.2)
    for axes, group in zip(grid, groups, strict=True):
        sources, targets, shares = matrix(group)
        values = 100 * np.array(shares)
        # A scale of at least 20 points shows the pattern, and does not make one out of noise.
        low = min(80, 10 * (values.min() // 10))
        high = max(low + 20, values.max())
        title = attack_title(group[0])
        if not all(row.reliable for row in group):
            title += " (not reliable)"
        image = axes.imshow(values, vmin=low, vmax=high, cmap="viridis", aspect="auto")
        axes.set(title=plain(title), xlabel="scored on", ylabel="made on path")
        upright = max(map(len, targets)) > 3
        axes.set_xticks(range(len(targets)), map(plain, targets), rotation=90 if upright else 0)
        axes.set_yticks(range(len(sources)), sources)
        axes.grid(False)
        for (line, column), value in np.ndenumerate(values if len(targets) <= 16 else values[:0]):
            colour = "white" if value < (low + high) / 2 else "black"
            axes.text(column, line, f"{value:.0f}", ha="center", va="center", color=colour, size=9)
        figure.colorbar(image, ax=axes, label=f"{rows[0].measure}, %")
    return figure


def _path_name(row: Row, in_turn: bool) -> str:
    attacked = row.source == row.model and row.source_path == row.path
    if in_turn:
        return f"own path{_ATTACKED}" if attacked else "other paths"
    name = f"path {row.path}" if isinstance(row.path, int) else str(row.path)
    return name + _ATTACKED if attacked else name


def _draw_lines(axes: Axes, lines: Lines, drawn: dict[str, Line2D]) -> None:
    """Draw a panel, and add its lines to those `drawn`. A name has one colour in all panels."""
    for name, points in lines.items():
        radii = sorted(points)
        mean, low, high = ([f(points[r]) for r in radii] for f in (np.mean, np.min, np.max))
        colour = drawn[name].get_color() if name in drawn else f"C{len(drawn)}"
        style = "--" if name.endswith(_ATTACKED) else "-"
        (drawn[name],) = axes.plot(
            radii, mean, style, color=colour, marker="o", markersize=3, clip_on=False
        )
        axes.fill_between(radii, low, high, color=colour, alpha=0.2, linewidth=0)
