"""The files that --report and --plot ask for."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ompcli.core.files import output_path, replacing, write_text
from ompcli.core.outputs import Guard
from ompcli.core.results import AttackResult, Entry
from ompcli.core.text import printable_copy
from ompcli.report.answers import main_entries
from ompcli.report.marks import is_plot, is_report
from ompcli.report.page import Gallery, html_page

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOT_KINDS = (".png", ".svg", ".pdf")


class Outputs:
    """Checks the names before any work is done, and writes the files after it."""

    def __init__(self, report: str | Path | None, plot: str | Path | None) -> None:
        self.report = None if report is None else output_path(report, ".html")
        self.plot = None if plot is None else output_path(plot, *PLOT_KINDS)

    def check(self, guard: Guard) -> None:
        if self.report:
            guard.check_file(self.report, "--report", is_report)
        if self.plot:
            guard.check_file(self.plot, "--plot", is_plot)

    def write(
        self, result: AttackResult, command: str, gallery: Callable[[Entry], Gallery]
    ) -> list[Path]:
        if not (self.report or self.plot):
            return []
        from ompcli.report.plots import result_plots  # matplotlib is slow to import.

        galleries = [gallery(entry) for entry in main_entries(result)] if self.report else []
        result = printable_copy(result)
        plots = result_plots(result)
        if self.plot:
            write_figure(plots[0].figure, self.plot)
        if self.report:
            write_text(self.report, html_page(result, command, plots, galleries))
        return [file for file in (self.report, self.plot) if file]


def write_figure(figure: "Figure", file: Path) -> None:
    from ompcli.report.figures import save

    with replacing(file) as scratch, scratch.open("wb") as stream:
        save(figure, stream, file.suffix[1:].lower())
