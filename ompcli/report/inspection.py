"""What inspect and recalibrate found, for a terminal."""

from rich.console import Group, RenderableType
from rich.text import Text

from ompcli.core.radius import format_radius
from ompcli.core.results import Inspection, Recalibration
from ompcli.report.terminal import measure_lines, new_table, render
from ompcli.report.wording import percent

_MOST_COLUMNS = 10
_PATHS = (
    "A path is the network with one of the OMP block's parallel layers. Clean: its accuracy in "
    "percent. A cosine of 0 means orthogonal weights, and 1 parallel ones."
)
_MEANINGS = {
    "max_cosine": "the largest between two paths' weights, without its sign",
    "alignment": "the share of the noise's variance along a class's weights",
    "logit_noise": "the standard deviation that the noise gives a logit",
    "deciding_noise": "the same, without the part that all logits share",
    "mean_alpha": "the noise's size, as a multiple of the weights' deviation",
    "mean_deviation": "the standard deviation of the learned noise",
    "logit_scale": "the standard deviation of an image's logits",
}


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
        parts += [Text(_PATHS, "dim"), ""]
    else:
        parts.append(Text(f"Clean accuracy: {result.clean_accuracy[0]:.2%}"))
    layers = new_table("layer", "largest change", "largest feature", "ratio")
    for layer in result.layers:
        ratio = f"{layer.change / layer.size:.2f}" if layer.size else ""
        layers.add_row(layer.name, f"{layer.change:.3f}", f"{layer.size:.3f}", ratio)
    where = "" if result.path is None else f" of path {result.path}"
    meanings = [_MEANINGS.get(name) for name in result.measures]
    for figure, meaning in zip(measure_lines(result.measures), meanings, strict=True):
        parts.append(Text.assemble(figure, (f" ({meaning})" if meaning else "", "dim")))
    notes = [
        "Largest change: the most that the attack moves any one of a layer's outputs. Largest "
        "feature: the largest of those outputs on the clean image. Ratio: the first over the "
        "second. Where it grows, the layers amplify the attack.",
        f"Means over {result.n:,} test images, free of noise. The attack is margin PGD-20, Linf "
        f"{format_radius(result.eps)}, on {result.source}.",
    ]
    parts += ["", Text(f"The features{where} under attack", "bold"), layers, ""]
    parts += [Text(note, "dim") for note in notes]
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
