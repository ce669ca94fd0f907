"""Results for a terminal of 80 columns."""

import statistics
from functools import singledispatch

from rich import box, filesize
from rich.console import Group, JustifyMethod, RenderableType
from rich.table import Table
from rich.text import Text

from ompcli.core.radius import format_radius
from ompcli.core.results import (
    AttackResult,
    BoundStudy,
    DemoResult,
    ExportResult,
    NoiseStudy,
    TrainResult,
)
from ompcli.report.grids import Grid, sheet
from ompcli.report.wording import attack_title, caveat, interval, percent

_GRAPHS = {
    "deterministic": [],
    "noise-free": [
        "This is the noise-free graph. For WCA, --noise writes one that takes the draw."
    ],
    "noise-input": ["This graph takes a second input, noise: a standard normal draw per image."],
}


@singledispatch
def render(result: object) -> RenderableType:
    raise TypeError(f"no rendering for {type(result).__name__}")


def new_table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for place, header in enumerate(headers):
        # Only the first column, of names, gives way when the terminal is narrow.
        justify: JustifyMethod = "right" if place else "left"
        table.add_column(Text(header), justify=justify, overflow="fold", no_wrap=place > 0)
    return table


def measure_lines(measures: dict[str, float]) -> list[str]:
    return [f"{k.replace('_', ' ').capitalize()}: {value:.3g}" for k, value in measures.items()]


def _left_out(counts: dict[str, int]) -> list[str]:
    return [f"Left out {count:,} images that {why}" for why, count in counts.items()]


def _table(grid: Grid) -> Table:
    table = new_table(*grid.headers)
    if grid.heat:
        table.padding = (0, 0, 0, 1)
    for section in grid.sections:
        for label, *cells in section:
            shaded = [Text(cell, _shade(float(cell)) if grid.heat else "") for cell in cells]
            table.add_row(Text(label), *shaded)
        table.add_section()
    return table


def _shade(percent: float) -> str:
    return ("red", "yellow", "default", "green")[min(3, int(percent // 25))]


@render.register
def _attack(result: AttackResult) -> RenderableType:
    page = sheet(result)
    parts: list[RenderableType] = []
    for grid in page.grids:
        parts += ["", Text(grid.title, "bold")] if grid.title else [""]
        parts.append(_table(grid))
    written = [Text(f"Wrote {file}") for file in result.files]
    return Group(*parts, "", *(Text(line, "dim") for line in page.notes), *written)


@render.register
def _bound(result: BoundStudy) -> RenderableType:
    table = new_table("radius", "measured gap", "bound")
    for point in result.points:
        table.add_row(format_radius(point.eps), percent(point.gap), percent(point.bound))
    note = Text(
        f"Points of accuracy lost to margin PGD-20 in Linf, on {result.n:,} test images.", "dim"
    )
    return Group("", table, "", note, Text(f"Wrote {result.file}"))


@render.register
def _noise(result: NoiseStudy) -> RenderableType:
    table = new_table("noise", "clean", "alignment")
    for panel in result.panels:
        table.add_row(panel.noise, percent(panel.clean_accuracy), f"{panel.alignment:.2f}")
    note = Text("Alignment: the share of the noise's variance along a class's weights.", "dim")
    return Group("", table, "", note, Text(f"Wrote {result.file}"))


@render.register
def _train(result: TrainResult) -> RenderableType:
    clean, pgd = result.clean_accuracy, result.pgd
    table = new_table("test accuracy", "percent", "images", "")
    if len(clean) > 1:
        span = f"paths span {percent(min(clean))} to {percent(max(clean))}"
        table.add_row(
            "clean, mean of paths", percent(statistics.fmean(clean)), f"{result.n:,}", span
        )
    else:
        table.add_row("clean", percent(clean[0]), f"{result.n:,}", "")
    for row in filter(None, (pgd, result.audit)):
        table.add_row(
            attack_title(row) + (", path 0" if len(clean) > 1 else ""),
            percent(row.robust_accuracy),
            f"{row.n:,}",
            caveat(row.reliable, row.is_black_box) or f"95% interval {interval(row.interval)}",
        )
    lines = measure_lines(result.measures)
    if (audit := result.audit) and audit.n < pgd.n:
        lines.append(
            f"On the {audit.n} audited images, clean accuracy is {audit.clean_accuracy:.1%}. "
            "ompcli attack --audit takes them all."
        )
    if pgd.unbalanced:
        lines.append(
            f"The classes are unbalanced: the largest holds {pgd.majority_share:.1%}. Balanced "
            f"accuracy is {pgd.balanced_clean_accuracy:.1%}, "
            f"and {pgd.balanced_robust_accuracy:.1%} under PGD."
        )
    if not result.adversarial:
        lines.append("It saw only clean images. For a robust model, train with --adv auto.")
    if result.failed:
        lines.append(
            "Training failed: the model is not robust at this radius. Try a smaller --eps, more "
            "--epochs, or --adv pgd --radius-warmup 0.5."
        )
    if result.recoveries:
        epochs = " and ".join(map(str, result.recoveries))
        lines.append(f"It collapsed, and went on with a stronger adversary after epoch {epochs}.")
    lines.append(f"Kept epoch {result.kept_epoch} of {result.epochs} in {result.run}")
    if result.weights:
        lines.append(f"The network's own class loads {result.weights}")
    return Group("", table, "", *map(Text, lines))


@render.register
def _export(result: ExportResult) -> RenderableType:
    images = f"{result.data} test images" if result.data else "images of seeded noise"
    lines = [
        f"Wrote {result.file} ({filesize.decimal(result.bytes)})",
        *_GRAPHS[result.graph],
        f"Checked on {result.provider} with {result.n:,} {images}",
        *_left_out(result.left_out),
        f"Largest difference from torch: {result.max_difference:.1e} of the largest logit",
        f"Speed: {result.images_per_second:,.0f} images a second",
    ]
    if result.clean_accuracy is None or result.torch_clean_accuracy is None:
        lines.append("The model's data could not be had, so accuracy was not measured")
    else:
        lines.append(
            f"Clean accuracy: {result.clean_accuracy:.2%} "
            f"(torch: {result.torch_clean_accuracy:.2%})"
        )
    if result.robust_accuracy is not None:
        radius = format_radius(result.eps or 0)
        lines.append(
            f"Under margin PGD-20, Linf {radius}, made on the model: {result.robust_accuracy:.2%}"
        )
    return Group(*map(Text, lines))


@render.register
def _demo(result: DemoResult) -> RenderableType:
    after = Text("Next, on CIFAR-10: ompcli train --omp c --adv auto")
    return Group(
        "\n2. Attack", render(result.attack), "\n3. Export", render(result.export), "", after
    )
