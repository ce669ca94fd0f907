"""The zoo's results, for a terminal."""

from rich.console import Group, RenderableType
from rich.text import Text

from ompcli.core.entries import Pulled, Pushed, ZooEntry, ZooList
from ompcli.report.terminal import new_table, render
from ompcli.report.wording import percent

_PLACES = ("bundled", "cached", "to pull", "to train")
_EPS = 8 / 255


@render.register
def _list(result: ZooList) -> RenderableType:
    figures = (figure for entry in result.models for figure in entry.measured)
    papers = sorted({f.protocol for f in figures if f.attack == "pgd"} & {"omp", "wca"})
    columns = {"clean": ("clean", "default"), "audit": ("audit", "default")}
    columns |= {f"{paper.upper()}'s PGD": ("pgd", paper) for paper in papers}
    table = new_table("name", *columns, "weights")
    for place in _PLACES:
        for entry in (entry for entry in result.models if _place(entry) == place):
            cells = [_cell(entry, *column) for column in columns.values()]
            table.add_row(Text(entry.name), *cells, place)
        table.add_section()
    notes = [
        "Bundled and cached models are ready to use: ompcli attack NAME.",
        "Accuracy in percent, as we measured it, at Linf 8/255 on path 0. Judge robustness by the "
        "audit: each paper's own PGD is weaker, and the two differ.",
        "ompcli zoo show NAME gives each figure's images and command, and what a paper reported.",
    ]
    return Group(table, "", *(Text(note, "dim") for note in notes))


def _cell(entry: ZooEntry, attack: str, protocol: str) -> str:
    found = [
        figure.accuracy
        for figure in entry.measured
        if (figure.attack, figure.protocol) == (attack, protocol)
        and figure.path in (None, 0)
        and (figure.eps is None or (figure.norm == "linf" and abs(figure.eps - _EPS) < 1e-4))
    ]
    return f"{100 * found[0]:.1f}" if found else ""


def _place(entry: ZooEntry) -> str:
    if entry.bundled or entry.cached:
        return "bundled" if entry.bundled else "cached"
    return "to pull" if entry.source else "to train"


@render.register
def _show(entry: ZooEntry) -> RenderableType:
    source = entry.source
    paths = f", {entry.paths} paths" if entry.paths else ""
    facts = {
        "Network": f"{entry.arch}, {entry.defence}{paths}",
        "Data": entry.data,
        "Recipe": entry.recipe,
        "Size": entry.bytes and f"{entry.bytes / 1e6:.1f} MB",
        "Licence": entry.licence,
        "Weights": _place(entry),
        "Source": source and (source.hub or source.url),
    }
    lines = [Text(entry.name, "bold"), *(Text(f"{k}: {v}") for k, v in facts.items() if v)]
    for heading, figures in (
        ("Reported by the paper", entry.reported),
        ("Measured", entry.measured),
    ):
        if figures:
            lines += [Text(""), Text(heading, "bold")]
        for figure in figures:
            images = f", {figure.n:,} images" if figure.n else ""
            lines.append(Text(f"{percent(figure.accuracy):>6}%  {figure.title()}{images}"))
            if figure.command:
                lines.append(Text(f"         {figure.command}", "dim"))
    return Group(*lines)


@render.register
def _pulled(result: Pulled) -> RenderableType:
    return Text(f"{result.name} is in {result.folder}")


@render.register
def _pushed(result: Pushed) -> RenderableType:
    return Group(*(Text(f"Pushed {name} ({seen})") for name, seen in result.visibility.items()))
