"""What inspect and recalibrate found, for a terminal."""

from rich.console import Group, RenderableType
from rich.text import Text

from ompcli.core.radius import format_radius
from ompcli.core.results import Inspection, Recalibration
from ompcli.report.terminal import measure_lines, new_table, render
from ompcli.report.wording import percent

_MOST_COLUMNS = 10


@render.register
def _inspection(result: Inspection) -> RenderableType:
    parts: list[RenderableType] = [""]
    if result.cosines:
        shown = range(min(_MOST_COLUMNS, len(result.cosines)))
        paths = new_table("path", "clean", *map(str, shown))
        for path, (clean, line) in enumerate(
            zip(result.clean_accuracy, result.cosines, strict=True)
        ):
            cosines = (f"{round(line[other], 2) + 0:.2f}" for other in shown)
            paths.add_row(str(path), percent(clean), *cosines)
        parts += [Text("Accuracy, and the cosine between two paths' weights", "bold"), paths, ""]
    else:
        parts.append(Text(f"Clean accuracy: {result.clean_accuracy[0]:.2%}"))
    layers = new_table("layer", "largest change", "largest feature", "ratio")
    for layer in result.layers:
        ratio = f"{layer.change / layer.size:.2f}" if layer.size else ""
        layers.add_row(layer.name, f"{layer.change:.3f}", f"{layer.size:.3f}", ratio)
    where = "" if result.path is None else f" of path {result.path}"
    note = (
        f"Means over {result.n:,} test images, free of noise. The attack is margin PGD-20, Linf "
        f"{format_radius(result.eps)}, on {result.source}. Logit scale: the logits' deviation."
    )
    parts += [*map(Text, measure_lines(result.measures)), ""]
    parts += [Text(f"The features{where} under attack", "bold"), layers, "", Text(note, "dim")]
    if result.file:
        parts.append(Text(f"Wrote {result.file}"))
    return Group(*parts)


@render.register
def _recalibration(result: Recalibration) -> RenderableType:
    table = new_table("path", "before", "after")
    for path, pair in enumerate(zip(result.before, result.after, strict=True)):
        table.add_row(str(path), *map(percent, pair))
    note = Text(f"Percent of {result.n:,} clean test images.", "dim")
    return Group("", table, "", note, Text(f"Wrote {result.folder}"))
