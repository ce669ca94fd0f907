"""One self-contained HTML page."""

import base64
import io
from dataclasses import dataclass
from importlib.metadata import version
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from ompcli.core.results import AttackResult, CompareResult, TransferResult
from ompcli.core.text import printable_copy
from ompcli.report.answers import answer, main_entries
from ompcli.report.grids import sheet
from ompcli.report.paper import paper_table
from ompcli.report.wording import attack_title, caveat, entry_names, gate_line, percent

if TYPE_CHECKING:
    from ompcli.report.plots import Plot


@dataclass(frozen=True)
class Example:
    clean: np.ndarray
    """[C, H, W] in 0 to 1, as is `attacked`."""
    attacked: np.ndarray
    label: str
    """The class that the clean image has, and got."""
    prediction: str
    source: str
    """The file's name, or the image's place."""

    @property
    def largest_change(self) -> float:
        return max(float(np.abs(self.attacked - self.clean).max()), 1e-12)


@dataclass(frozen=True)
class Gallery:
    path: int | str | None
    examples: list[Example]


def html_page(
    result: AttackResult, command: str, plots: list["Plot"], galleries: list[Gallery]
) -> str:
    """Return the page. There is a gallery for each of `main_entries`."""
    import jinja2

    from ompcli.report.figures import save

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ompcli.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        # A macro's output is finished markup.
        finalize=lambda value: value if hasattr(value, "__html__") else printable_copy(value),
    )
    environment.filters |= {
        "picture": _picture,
        "change": _change,
        "percent": percent,
        "attack_title": attack_title,
    }
    first = result.results[0]
    titles = {CompareResult: "Comparison", TransferResult: f"Transfer from {first.source}"}
    drawn = []
    for plot in plots:
        save(plot.figure, png := io.BytesIO(), "png")
        drawn.append((plot, round(100 * plot.figure.get_figwidth()), _data_url(png)))
    names, main = entry_names(result), main_entries(result)
    subject = "Attack on" if any(row.eps for row in result.results) else f"Clean {first.measure} of"
    return environment.get_template("page.html").render(
        title=titles.get(type(result), f"{subject} {first.name or first.model}"),
        first=first,
        names=names,
        answers=[(names[entry.name], answer(entry, first)) for entry in main],
        gate=result.gate and gate_line(result.gate),
        has_paths=bool(result.summary),
        plots=drawn,
        table=paper_table(result),
        main=main,
        caveat=caveat,
        galleries=[pair for pair in zip(main, galleries, strict=True) if pair[0].attack.eps],
        is_random=any(row.noisy or row.path == "random" for row in result.results),
        sheet=sheet(result),
        rows=len(result.results),
        command=command,
        versions=", ".join(f"{name} {version(name)}" for name in ("ompcli", "torch")),
    )


def _picture(pixels: np.ndarray) -> str:
    shown = pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels.mean(0)
    stream = io.BytesIO()
    Image.fromarray((255 * shown).round().astype(np.uint8)).save(stream, "png")
    return _data_url(stream)


def _change(example: Example) -> np.ndarray:
    """Return the perturbation about mid-grey, magnified to fill the range."""
    return 0.5 + (example.attacked - example.clean) / (2 * example.largest_change)


def _data_url(png: io.BytesIO) -> str:
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
