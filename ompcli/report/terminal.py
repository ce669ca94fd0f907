"""Results for a terminal of 80 columns."""

import itertools
import statistics
from collections.abc import Callable
from functools import singledispatch

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ompcli.radius import format_radius
from ompcli.report.wording import attack_name, attack_title, interval, notes, percent
from ompcli.results import AttackResult, DemoResult, ExportResult, Row, TrainResult

_SPREAD = {"mean": "mean", "std": "deviation", "min": "least", "max": "most"}


@singledispatch
def render(result: object) -> RenderableType:
    raise TypeError(f"no rendering for {type(result).__name__}")


def new_table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=False)
    for place, header in enumerate(headers):
        table.add_column(header, justify="right" if place else "left", overflow="fold")
    return table


@render.register
def _attack(result: AttackResult) -> RenderableType:
    rows = result.results
    columns: dict[str, Callable[[Row], str]] = {
        "attack": attack_name,
        "radius": lambda row: format_radius(row.eps),
    }
    if rows[0].path is not None:
        columns["path"] = lambda row: str(row.path)
    columns["clean"] = lambda row: percent(row.clean_accuracy)
    columns["robust"] = lambda row: percent(row.robust_accuracy)
    columns["95% interval"] = lambda row: interval(row.interval)
    if rows[0].every_path_accuracy is not None:
        columns["on every path"] = lambda row: percent(row.every_path_accuracy or 0)
    if rows[0].unbalanced:
        columns["balanced"] = lambda row: percent(row.balanced_robust_accuracy)

    table = new_table(*columns)
    summaries = {(summary.attack, summary.eps): summary for summary in result.summary}
    for key, group in itertools.groupby(rows, lambda row: (row.attack, row.eps)):
        for row in group:
            table.add_row(*(cell(row) for cell in columns.values()))
        if summary := summaries.get(key):
            for field, label in _SPREAD.items():
                spreads = (summary.clean_accuracy, summary.robust_accuracy)
                cells = (percent(getattr(spread, field)) for spread in spreads)
                table.add_row("", "", label, *cells, style="bold" if field == "mean" else None)
            table.add_section()
    lines = notes(rows) + ["Mean, deviation, least and most are over paths."] * bool(summaries)
    written = [Text(f"Wrote {file}") for file in result.files]
    return Group(table, *(Text(line, "dim") for line in lines), *written)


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
    table.add_row(
        attack_title(pgd) + ", path 0" * (len(clean) > 1),
        percent(pgd.robust_accuracy),
        f"{pgd.n:,}",
        f"95% interval {interval(pgd.interval)}",
    )
    lines = [
        f"{name.replace('_', ' ').capitalize()}: {value:.2g}"
        for name, value in result.measures.items()
    ]
    if pgd.unbalanced:
        lines.append(
            f"The classes are unbalanced: the largest holds {pgd.majority_share:.1%}. Balanced "
            f"accuracy is {pgd.balanced_clean_accuracy:.1%}, "
            f"and {pgd.balanced_robust_accuracy:.1%} under PGD."
        )
    if not result.adversarial:
        lines.append("It saw only clean images. For a robust model, train with --adv nfgsm.")
    lines.append(f"Kept epoch {result.kept_epoch} of {result.epochs} in {result.run}")
    return Group(table, *map(Text, lines))


@render.register
def _export(result: ExportResult) -> RenderableType:
    images = f"{result.data} test images" if result.data else "images of seeded noise"
    lines = [
        f"Wrote {result.file} ({result.bytes / 1e6:.1f} MB)",
        f"Checked on {result.provider} with {result.n:,} {images}",
        f"Largest difference from torch: {result.max_difference:.1e} of the largest logit",
    ]
    if result.clean_accuracy is None or result.torch_clean_accuracy is None:
        lines.append("The model's data could not be had, so accuracy was not measured")
    else:
        lines.append(
            f"Clean accuracy: {result.clean_accuracy:.2%} "
            f"(torch: {result.torch_clean_accuracy:.2%})"
        )
    return Group(*map(Text, lines))


@render.register
def _demo(result: DemoResult) -> RenderableType:
    after = Text("Next, on CIFAR-10: ompcli train --arch resnet20 --omp c --adv nfgsm")
    return Group(
        "\n2. Attack", render(result.attack), "\n3. Export", render(result.export), "", after
    )
