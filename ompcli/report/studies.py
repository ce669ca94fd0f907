"""The pictures of the papers' studies."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from ompcli.core.results import BoundPoint
from ompcli.report.figures import label_radii, panels, plain


@dataclass(frozen=True)
class Bottleneck:
    title: str
    classes: Sequence[str]
    features: np.ndarray
    """[images, 2], free of noise."""
    labels: np.ndarray
    weights: np.ndarray
    """[classes, 2]."""
    factor: np.ndarray
    """The noise's covariance is this times its transpose."""


def noise_figure(bottlenecks: Sequence[Bottleneck]) -> Figure:
    figure, grid = panels(len(bottlenecks), 5.4, 5.8)
    angles = np.linspace(0, 2 * np.pi, 200)
    for axes, shown in zip(grid, bottlenecks, strict=True):
        centre = shown.features.mean(0)
        reach = np.abs(shown.features - centre).max() / np.linalg.norm(shown.weights, axis=1).max()
        handles: list[Artist] = []
        for label, weight in enumerate(shown.weights):
            points, colour = shown.features[shown.labels == label], f"C{label % 10}"
            handles.append(
                axes.scatter(points[:, 0], points[:, 1], s=8, color=colour, alpha=0.6, linewidths=0)
            )
            axes.quiver(
                *centre,
                *(reach * weight),
                color=colour,
                angles="xy",
                scale_units="xy",
                scale=1,
                width=0.005,
            )
            axes.update_datalim([centre + reach * weight])
        ellipse = centre[:, None] + 2 * shown.factor @ np.stack([np.cos(angles), np.sin(angles)])
        handles += axes.plot(*ellipse, color="black")
        axes.set(title=shown.title, xlabel="feature 1", ylabel="feature 2")
        axes.set_aspect("equal", adjustable="datalim")
    names = [*map(plain, bottlenecks[-1].classes), "noise, at 2 deviations"]
    if len(names) <= 21:
        figure.legend(
            handles,
            names,
            loc="outside lower center",
            ncols=3 * min(2, len(grid)),
            frameon=False,
            markerscale=2,
        )
    figure.suptitle("Test images' features, with each class's weights as an arrow")
    return figure


def bound_figure(name: str, points: Sequence[BoundPoint]) -> Figure:
    figure, (axes,) = panels(1, 5.6, 4)
    radii = [point.eps for point in points]
    axes.plot(
        radii, [100 * p.bound for p in points], "--o", markersize=3, label="the slides' bound"
    )
    axes.plot(
        radii, [100 * p.gap for p in points], "-o", markersize=3, label="measured, by margin PGD-20"
    )
    label_radii(axes, radii)
    axes.set(title=plain(name), ylabel="accuracy lost to the attack, points", ylim=(0, 103))
    axes.legend(frameon=False)
    return figure


def feature_figure(images: Sequence[np.ndarray], maps: Sequence[np.ndarray]) -> Figure:
    """Draw each image and its liveliest feature maps: clean, and beneath it attacked."""
    channels = np.argsort(-maps[0].std((0, 2, 3)))[:7]
    lines, columns = 2 * len(images[0]), 1 + len(channels)
    figure = Figure((1.15 * columns, 1.15 * lines + 0.3), layout="constrained")
    for line, grid in enumerate(figure.subplots(lines, columns, squeeze=False)):
        image, attacked = divmod(line, 2)
        pixels = images[attacked][image]
        shown = pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels.mean(0)
        grid[0].imshow(shown, cmap="gray", vmin=0, vmax=1)
        grid[0].set_ylabel("attacked" if attacked else "clean")
        for axes, channel in zip(grid[1:], channels, strict=True):
            # One scale for both lines, so that a change is seen as one.
            both = np.stack([each[image, channel] for each in maps])
            axes.imshow(both[attacked], vmin=both.min(), vmax=both.max())
            axes.set_title(f"channel {channel}" if line == 0 else "", size=9)
        for axes in grid:
            axes.set(xticks=[], yticks=[])
    return figure
