"""The sentences that say how a figure was made. Every kind of table carries them."""

from collections.abc import Sequence

from ompcli.radius import format_radius
from ompcli.results import Row

_NORMS = {"linf": "Linf", "l2": "L2"}
_LOSSES = {"margin": "the soft margin", "ce": "cross-entropy"}
_PAPERS = {"omp": "the OMP paper's"}


def percent(share: float) -> str:
    return f"{100 * share:.2f}"


def interval(bounds: tuple[float, float]) -> str:
    return f"{100 * bounds[0]:.1f} to {100 * bounds[1]:.1f}"


def attack_name(row: Row) -> str:
    return "FGSM" if row.attack == "fgsm" else f"PGD-{row.steps}"


def attack_title(row: Row) -> str:
    return f"{attack_name(row)} {_NORMS[row.norm]} {format_radius(row.eps)}"


def method(row: Row) -> str:
    """Return how a row's attack ran, its radius aside."""
    parts = [f"{attack_name(row)}: {_NORMS[row.norm]}, on {_LOSSES[row.loss]}"]
    if row.attack == "pgd":
        falling = "steps that fall along a cosine"
        parts.append(f"steps of {format_radius(row.step_size)}" if row.step_size else falling)
        parts += ["a random start"] * row.random_start
        parts += [f"{row.restarts} runs"] * (row.restarts > 1)
    parts.append(f"each image's {row.keep} iterate")
    if row.protocol == "default":
        return ", ".join(parts) + "."
    return (
        ", ".join(parts) + f". This is {_PAPERS[row.protocol]} protocol; the default is stronger."
    )


def notes(rows: Sequence[Row]) -> list[str]:
    """Return what a reader needs beside a table of these rows."""
    first = rows[0]
    lines = [method(row) for row in rows]
    lines.append(
        f"Percent of {first.n:,} {first.data} {first.split} images, seed {first.seed}. "
        "Intervals are over images."
    )
    if any(row.mode == "all" for row in rows):
        lines.append("One perturbation per image attacks all paths at once.")
    if any(row.path == "random" for row in rows):
        lines.append("random: the exact expectation over paths, drawn per query.")
    if first.unbalanced:
        lines.append(
            f"The classes are unbalanced: always naming the largest would score "
            f"{first.majority_share:.1%}. Balanced is the mean over classes, under attack."
        )
    if blind := max(row.zero_gradients for row in rows):
        lines.append(
            f"The gradient was zero or not finite on up to {blind:,} of the images: "
            "the attack was blind there, so its figure may be too high."
        )
    return list(dict.fromkeys(lines))
