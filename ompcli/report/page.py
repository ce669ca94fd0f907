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
from ompcli.report.grids import sheet

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Example:
    clean: np.ndarray
    """[C, H, W] in 0 to 1, as is `attacked`."""
    attacked: np.ndarray
    label: str
    before: str
    """The answer on the clean image."""
    after: str


@dataclass(frozen=True)
class Gallery:
    title: str
    examples: list[Example]


def html_page(
    result: AttackResult, command: str, figures: dict[str, "Figure"], galleries: list[Gallery]
) -> str:
    import jinja2

    from ompcli.report.figures import save

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ompcli.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=printable_copy,
    )
    environment.filters |= {"picture": _picture, "change": _change}
    first = result.results[0]
    titles = {CompareResult: "Comparison", TransferResult: f"Transfer from {first.source}"}
    plots = []
    for heading, figure in figures.items():
        save(figure, png := io.BytesIO(), "png")
        plots.append((heading, round(100 * figure.get_figwidth()), _data_url(png)))
    return environment.get_template("page.html").render(
        title=titles.get(type(result), f"Attack on {first.model}"),
        sheet=sheet(result),
        plots=plots,
        galleries=galleries,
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
    change = example.attacked - example.clean
    return 0.5 + change / (2 * max(np.abs(change).max(), 1e-12))


def _data_url(png: io.BytesIO) -> str:
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
