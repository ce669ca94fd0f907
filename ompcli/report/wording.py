"""The sentences that say how a figure was made. Every kind of table carries them."""

import os
from collections import defaultdict
from collections.abc import Sequence

from ompcli.core.radius import format_radius
from ompcli.core.results import Row
from ompcli.core.specs import AttackSpec

_NORMS = {"linf": "Linf", "l2": "L2"}
_LOSSES = {"margin": "the soft margin", "ce": "cross-entropy"}


def percent(share: float) -> str:
    return f"{100 * share:.2f}"


def interval(bounds: tuple[float, float]) -> str:
    return f"{100 * bounds[0]:.1f} to {100 * bounds[1]:.1f}"


def short_names(names: Sequence[str]) -> dict[str, str]:
    """Return each name without its folder, unless that would make two alike."""
    short = {name: name.rpartition(os.sep)[2] for name in names}
    return short if len(set(short.values())) == len(short) else {name: name for name in names}


def attack_name(spec: AttackSpec) -> str:
    names = {"fgsm": "FGSM", "pgd": f"PGD-{spec.steps}", "autoattack": "AutoAttack"}
    return names.get(spec.attack, spec.attack)


def attack_title(spec: AttackSpec, radius: bool = True) -> str:
    size = f" {format_radius(spec.eps)}" * radius
    return f"{attack_name(spec)} {_NORMS[spec.norm]}{size}{_paper(spec)}"


def _paper(spec: AttackSpec) -> str:
    return "" if spec.protocol == "default" else f", the {spec.protocol.upper()} paper's protocol"


def method(row: Row) -> str:
    """Return how a row's attack ran, its radius aside."""
    if row.is_thorough:
        return f"{attack_title(row, radius=False)}: {_schedule(row)}; each image's worst case."
    parts = [f"on {_LOSSES[row.loss]}"]
    if row.attack == "pgd":
        if row.step_size is None:
            parts.append("steps that fall from twice the radius")
        elif row.protocol == "wca" and row.step_size == row.eps / 10:
            parts.append("steps of a tenth of the radius")
        else:
            parts.append(f"steps of {format_radius(row.step_size)}")
        parts += ["a random start"] * row.random_start
        parts += [f"{row.restarts} runs"] * (row.restarts > 1)
    parts.append(f"each image's {row.keep} iterate")
    return f"{attack_title(row, radius=False)}: {', '.join(parts)}."


def _schedule(row: Row) -> str:
    if row.attack == "autoattack":
        random = row.noisy or row.mode == "all" or row.path == "random"
        variant = "variant for random models" if random else "standard variant"
        return f"the reference code, in its {variant}"
    if row.attack == "black-box" and not row.source:
        return "Square with 5,000 queries, which is far weaker than an attack with gradients"
    return "margin and targeted attacks in stages, and Square if gradients are masked"


def _findings(rows: Sequence[Row]) -> list[str]:
    """Return what each stage broke and the signs of masking, a line each per model and attack."""
    names, groups, lines = short_names([row.model for row in rows]), defaultdict(list), []
    for row in rows:
        if row.attack in ("audit", "black-box") and row.stages:
            groups[row.model, attack_title(row)].append(row)
    for (model, title), group in groups.items():
        stages: dict[str, float] = defaultdict(float)
        for stage, count in (item for row in group for item in row.stages.items()):
            stages[stage] += count / len(group)
        broke = ", ".join(f"{stage} {max(0, count):,.0f}" for stage, count in stages.items())
        signs = "; ".join(dict.fromkeys(sign for row in group for sign in row.signs))
        where = f" on {names[model]}" * (len(names) > 1) + " (mean of paths)" * (len(group) > 1)
        line = f"Images broken by each stage of {title}{where}: {broke}."
        if group[0].attack == "audit" or group[0].source:
            line += f" Signs of masking, acted on: {signs}." if signs else " No sign of masking."
        lines.append(line)
    if any(row.is_thorough for row in rows):
        lines.append("This is an upper bound on robust accuracy, not a proof of it.")
    return lines


def notes(rows: Sequence[Row]) -> list[str]:
    """Return what a reader needs beside a table of these rows."""
    first = rows[0]
    lines = [method(row) for row in rows]
    lines.append(
        f"Percent of {first.n:,} {first.data} {first.split} images, seed {first.seed}. "
        "Intervals are over images."
    )
    lines += [f"Left out {count:,} images that {why}." for why, count in first.left_out.items()]
    if first.source:
        paths = {row.source_path for row in rows} - {None}
        where = f", path {paths.pop()}" if len(paths) == 1 else ""
        lines.append(f"The images were made on {first.source}{where}.")
    if any(row.mode == "all" for row in rows):
        lines.append("One perturbation per image attacks all paths at once.")
    if any(row.path == "random" for row in rows):
        lines.append(
            "random: the exact expectation over paths drawn per query. An attacker who can try "
            "again leaves only the images that are right on every path."
        )
    lines += [_noise(row) for row in rows if row.noisy]
    if first.unbalanced:
        lines.append(
            "The classes are unbalanced: always naming the largest would score "
            f"{first.majority_share:.1%}. Balanced is the mean over classes, under attack."
        )
    lines += _blindness([row for row in rows if not row.is_thorough]) + _findings(rows)
    if first.eight_bit:
        lines.append("The images were rounded to 8 bits before they were scored.")
    if all(row.protocol != "default" for row in rows) and not first.source:
        lines.append("A paper's protocol can overstate robustness: drop --protocol to check.")
    return list(dict.fromkeys(lines))


def _noise(row: Row) -> str:
    scored = f"A random model's accuracy is its mean over {row.draws} fresh draws"
    if row.source or row.attack == "autoattack":
        return f"{scored}."
    if not row.gradient_draws:
        return f"{scored}; the attack aims at its noise-free logits."
    if row.protocol == "default":
        return f"{scored}; a gradient is the mean of {row.gradient_draws}."
    return (
        f"{scored}; under {row.protocol.upper()}'s protocol a gradient takes {row.gradient_draws}."
    )


def _blindness(rows: Sequence[Row]) -> list[str]:
    names = short_names([row.source or row.model for row in rows])
    most: dict[str, int] = {}
    for row in rows:
        where = f" on {names[row.source or row.model]}" * (len(names) > 1)
        key = attack_name(row) + where
        most[key] = max(most.get(key, 0), row.zero_gradients)
    return [
        f"{key} met zero gradients on {count:,} of {rows[0].n:,} images: it was blind there."
        for key, count in most.items()
        if count
    ]
