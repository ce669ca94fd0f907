"""The sentences that say how a figure was made. Every kind of table carries them."""

import os
import statistics
from collections import defaultdict
from collections.abc import Sequence

from ompcli.core.radius import format_radius
from ompcli.core.results import CLEAN, AttackResult, Gate, Row
from ompcli.core.specs import AttackSpec

_PROTOCOLS = {"default": "", "madry": ", Madry et al.'s protocol"}


def percent(share: float) -> str:
    return f"{100 * share:.2f}"


def interval(bounds: tuple[float, float]) -> str:
    return f"{100 * bounds[0]:.1f} to {100 * bounds[1]:.1f}"


def short_names(names: Sequence[str]) -> dict[str, str]:
    """Return each name without its folder, unless that would make two alike."""
    short = {name: name.rpartition(os.sep)[2] for name in names}
    return short if len(set(short.values())) == len(short) else {name: name for name in names}


def model_names(rows: Sequence[Row]) -> dict[str, str]:
    """Return what tables call each model: its --name, or a short one."""
    chosen = {row.model: row.name for row in rows if row.name}
    return short_names([row.model for row in rows]) | chosen


def entry_names(result: AttackResult) -> dict[str, str]:
    names = [entry.name for entry in result.entries]
    return {name: name for name in names} if result.results[0].name else short_names(names)


def images_scored(row: Row) -> str:
    noun = "image" if row.n == 1 else "images"
    if row.measure == "stability":
        return f"{row.n:,} unlabelled {noun} of {row.data}"
    return f"{row.n:,} {row.data} {row.split} {noun}"


def stable_images(row: Row) -> str:
    """Return the images that stability counts, as what follows "the share of"."""
    if row.target_name is None:
        return f"{images_scored(row)} that keep their clean answer"
    return f"{images_scored(row)} whose answer is not changed to {row.target_name}"


def caveat(reliable: bool, black_box: bool) -> str:
    """Return what a cell must say of a figure that may be far too high, or nothing."""
    if not reliable:
        return "not reliable"
    return "black-box" if black_box else ""


def row_title(row: Row) -> str:
    path = "" if row.path is None else f", path {row.path}"
    return f"{row.name or row.model}{path} ({attack_title(row)})"


def gate_line(gate: Gate) -> str:
    if gate.passed:
        return f"Passed --fail-under: every row is at {gate.fail_under:g}% or more."
    more = f", and {len(gate.failures) - 1} more failed" if len(gate.failures) > 1 else ""
    return f"Failed --fail-under {gate.fail_under:g}: {gate.failures[0]}{more}."


def attack_name(spec: AttackSpec) -> str:
    # Results of formats 1 and 2 have no title. Of those, only a run's PGD is ever shown.
    return spec.title or f"margin PGD-{spec.steps}"


def attack_title(spec: AttackSpec, radius: bool = True) -> str:
    if spec.attack == CLEAN:
        return CLEAN
    size = f" {format_radius(spec.eps)}" if radius else ""
    return f"{attack_name(spec)} {spec.norm.capitalize()}{size}{attack_terms(spec)}"


def attack_terms(spec: AttackSpec) -> str:
    """Return what follows an attack's name and radius: its target and its protocol."""
    target = "" if spec.target_name is None else f", towards {spec.target_name}"
    return target + _PROTOCOLS.get(spec.protocol, f", the {spec.protocol.upper()} paper's protocol")


def _findings(rows: Sequence[Row]) -> list[str]:
    """Return what each figure is worth: a few sentences for each model and attack."""
    names, groups, lines = model_names(rows), defaultdict(list), []
    for row in rows:
        groups[row.model, attack_title(row, radius=False)].append(row)
    for (model, title), group in groups.items():
        title += f" on {names[model]}" if len(names) > 1 else ""
        # Of a curve, the largest radius has the most to tell.
        largest = [row for row in group if row.eps == max(each.eps for each in group)]
        sentences = [*_stages(title, largest, len(largest) < len(group)), *_masking(title, group)]
        if sentences:
            lines.append(" ".join(sentences))
    return lines + _each_alone(rows, names)


def _stages(title: str, rows: Sequence[Row], on_curve: bool) -> list[str]:
    stages: dict[str, float] = defaultdict(float)
    for stage, count in (item for row in rows for item in row.stages.items()):
        stages[stage] += count / len(rows)
    if not stages:
        return []
    broke = [f"{stage} {count:,.0f}" for stage, count in stages.items() if round(count) > 0]
    title += f" up to {format_radius(rows[0].eps)}" if on_curve else ""
    title += " (mean of paths)" if len(rows) > 1 else ""
    sentences = [f"Images broken by each stage of {title}: {', '.join(broke) or 'none'}."]
    if rows[0].attack == "audit" and rows[0].effort < 1:
        sentences.append("Its last stages were cut short: for a figure to report, use --effort 1.")
    elif rows[0].attack == "audit" and all(row.reliable for row in rows):
        late = round(statistics.fmean(row.broken_late for row in rows))
        sentences.append(
            f"The last stages still broke {late:,}, so a higher --effort may find more."
            if late > 0
            else "The last stages broke no more."
        )
    return sentences


def _masking(title: str, rows: Sequence[Row]) -> list[str]:
    signs = "; ".join(dict.fromkeys(sign for row in rows for sign in row.signs))
    sentences = [f"Signs of gradient masking under {title}: {signs}."] if signs else []
    if not all(row.reliable for row in rows):
        why = "stopped while longer attacks were still gaining on the images left standing"
        if masked := max(row.masked for row in rows):
            why = f"had no useful gradient on {masked:,} of the images left standing"
        sentences.append(f"NOT RELIABLE: {title} {why}, so the true figure may be far lower.")
    elif signs and any(row.masked for row in rows):
        sentences.append(f"It still hid {max(row.masked for row in rows):,} of the images.")
    elif signs and any(row.robust_accuracy for row in rows):
        sentences.append(
            "The images left standing were attacked with a gradient that passed the checks."
        )
    elif not signs and rows[0].attack == "audit" and rows[0].stages and rows[0].effort >= 1:
        sentences.append("No sign of masking.")
    return sentences


def _each_alone(rows: Sequence[Row], names: dict[str, str]) -> list[str]:
    groups: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row.broken_alone is not None:
            where = f" on {names[row.model]}" if len(names) > 1 else ""
            setting = f"{row.norm.capitalize()} {format_radius(row.eps)}{where}"
            groups[setting][row.attack].append(row.broken_alone)
    return [
        f"At {setting}, the audit alone broke {round(statistics.fmean(counts['audit']), 1):g} "
        f"images, and AutoAttack alone {round(statistics.fmean(counts['autoattack']), 1):g}."
        for setting, counts in groups.items()
    ]


def notes(rows: Sequence[Row]) -> list[str]:
    """Return what a reader needs beside a table of these rows."""
    first = rows[0]
    lines = [
        f"{attack_title(row, radius=False)}: {row.method}." for row in rows if row.attack != CLEAN
    ]
    if first.measure == "stability":
        lines.append(
            f"Stability: the share of {stable_images(first)}. A stable answer may be a wrong one."
        )
    lines.append(
        f"Percent of {images_scored(first)}, seed {first.seed}. Intervals are over images."
    )
    lines += [f"Left out {count:,} images that {why}." for why, count in first.left_out.items()]
    if first.source and first.attack != CLEAN:
        paths = {row.source_path for row in rows} - {None}
        where = f", path {paths.pop()}" if len(paths) == 1 else ""
        lines.append(f"The images were made on {first.source}{where}.")
    if any(row.mode == "all" and row.eps for row in rows):
        lines.append("One perturbation per image attacks all paths at once.")
    if any(row.path == "random" for row in rows):
        lines.append(
            "random: the exact expectation over paths drawn per query. An attacker who can try "
            "again leaves only the images that are right on every path."
        )
    lines += [_noise(row) for row in rows if row.noisy]
    if first.target_name is not None:
        lines.append(
            f"Targeted: an image that was right falls only if it is given {first.target_name}. "
            "Images of that class cannot fall."
        )
    if any(row.batch_dependent for row in rows):
        lines.append("The answers depend on the rest of the batch, so each image was scored alone.")
    if first.unbalanced:
        lines.append(
            "The classes are unbalanced: always naming the largest would score "
            f"{first.majority_share:.1%}. Balanced is the mean over classes, under attack."
        )
    lines += _zero_gradients([row for row in rows if not row.is_thorough]) + _findings(rows)
    if first.eight_bit:
        lines.append("The images were rounded to 8 bits before they were scored.")
    if any(row.eps > 0 for row in rows):
        what = "robust accuracy" if first.measure == "accuracy" else "stability"
        lines.append(f"This is an upper bound on {what}, not a proof of it.")
    if all(row.protocol != "default" for row in rows) and not first.source:
        lines.append("A paper's protocol can overstate robustness: drop --protocol to check.")
    return list(dict.fromkeys(lines))


def _noise(row: Row) -> str:
    scored = f"A random model's {row.measure} is its mean over {row.draws} fresh draws"
    if row.source or row.attack in ("autoattack", CLEAN):
        return f"{scored}."
    if not row.gradient_draws:
        return f"{scored}; the attack aimed at its noise-free logits."
    if row.protocol == "default":
        return f"{scored}; a gradient is the mean of {row.gradient_draws} (EOT)."
    return f"{scored}; under the paper's protocol, EOT takes {row.gradient_draws}."


def _zero_gradients(rows: Sequence[Row]) -> list[str]:
    names = short_names([row.source or row.model for row in rows])
    names |= {row.model: row.name for row in rows if row.name and not row.source}
    most: dict[str, int] = {}
    for row in rows:
        where = f" on {names[row.source or row.model]}" if len(names) > 1 else ""
        key = attack_name(row) + where
        most[key] = max(most.get(key, 0), row.zero_gradients)
    return [
        f"{key} met zero gradients on {count:,} of {rows[0].n:,} images, and could not move them."
        for key, count in most.items()
        if count
    ]
