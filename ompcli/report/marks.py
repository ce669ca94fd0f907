"""How ompcli knows its own plots and reports again."""

from pathlib import Path

from ompcli.core.outputs import file_ends

PLOT_MARK = "Plotted by ompcli"
"""In a plot's metadata, as the program that made it."""


def is_plot(file: Path) -> bool:
    return PLOT_MARK.encode() in file_ends(file)


def is_report(file: Path) -> bool:
    ends = file_ends(file)
    return ends.startswith(b"<!doctype html>") and b'<p class="note">Made with ompcli ' in ends
