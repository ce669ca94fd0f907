"""What all plots share."""

import math
import warnings
from collections.abc import Sequence
from typing import IO

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MultipleLocator

from ompcli.core.radius import format_radius
from ompcli.core.text import printable
from ompcli.report.marks import PLOT_MARK


def panels(count: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    """Return a figure of `count` panels of this size in inches, two to a line."""
    columns, lines = min(count, 2), math.ceil(count / 2)
    figure = Figure((width * columns, height * lines), layout="constrained")
    grid = [figure.add_subplot(lines, columns, place + 1) for place in range(count)]
    for axes in grid:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, grid


def label_radii(axes: Axes, radii: Sequence[float]) -> None:
    """Mark the radius axis, in 255ths if the radii were given so."""
    axes.set_xlabel("radius")
    axes.set_xlim(left=0)
    if max(radii) > 0 and all("/" in format_radius(radius) for radius in radii if radius):
        axes.xaxis.set_major_locator(MultipleLocator(math.ceil(255 * max(radii) / 12 - 1e-9) / 255))
        axes.xaxis.set_major_formatter(lambda radius, _: f"{255 * radius:.0f}")
        axes.set_xlabel("radius, in 255ths")


def plain(text: str) -> str:
    """Keep matplotlib from reading a user's name as mathematics."""
    return printable(text).replace("$", r"\$")


def save(figure: Figure, stream: IO[bytes], kind: str) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        mark = {"Software" if kind == "png" else "Creator": PLOT_MARK}
        figure.savefig(stream, format=kind, dpi=150, metadata=mark)
