"""Writes the docs' tables from the zoo's entries and the benchmarks' results.

python benchmarks/figures.py

A page holds a table between `<!-- figures: NAME -->` and `<!-- end -->`.
A test fails if one is stale.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from ompcli.core.entries import ZooEntry
from ompcli.core.radius import format_radius
from ompcli.store.zoo import zoo_show

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def results(benchmark: str) -> dict[str, dict]:
    return json.loads((ROOT / "benchmarks" / "results" / f"{benchmark}.json").read_text())


def table(headers: list[str], lines: Iterable[list[object]]) -> str:
    rows = [headers, ["---"] * len(headers), *lines]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in rows)


def radius(result: dict) -> str:
    return f"{result.get('norm', 'linf').capitalize()} {format_radius(result['eps'])}"


def path_0(entry: ZooEntry) -> list[str]:
    """Return clean accuracy, the paper's PGD and the audit. They lead the measured figures."""
    return [f"{100 * figure.accuracy:.1f}" for figure in entry.measured[:3]]


def zoo_lines(names: Iterable[str]) -> list[list[object]]:
    entries = [zoo_show(name) for name in names]
    return [[f"`{entry.name}`", *path_0(entry)] for entry in entries]


def headline() -> str:
    ours = ("omp-c-adv", "plain-adv", "omp-c", "wca-paper")
    names = ["authors-resnet20-omp-c-adv", *(f"cifar10-{name}" for name in ours)]
    return table(
        ["CIFAR-10, ResNet-20, Linf 8/255", "Clean", "Its paper's PGD", "Audit"], zoo_lines(names)
    )


def zoo() -> str:
    entries = [zoo_show(folder.name) for folder in sorted(ROOT.glob("zoo/cifar10-*"))]
    lines = []
    for entry in entries:
        epochs = re.search(r"--epochs (\d+)", entry.recipe)
        usual = 600 if "--recipe paper" in entry.recipe else 44
        images = f"{entry.measured[2].n:,}"
        lines.append([f"`{entry.name}`", epochs[1] if epochs else usual, images, *path_0(entry)])
    return table(["Model", "Epochs", "Images audited", "Clean", "The paper's PGD", "Audit"], lines)


def authors() -> str:
    names = [folder.name for folder in sorted(ROOT.glob("zoo/authors-resnet*"))]
    lines = zoo_lines(names)
    for name, line in zip(names, lines, strict=True):
        reported = {f.attack: f"{100 * f.accuracy:.2f}" for f in zoo_show(name).reported}
        line[1:1] = [reported.get("clean", ""), reported.get("pgd", "")]
    headers = ["Model", "Reported: clean", "PGD", "Measured: clean", "The paper's PGD", "Audit"]
    return table(headers, lines)


def audit() -> str:
    found, lines = results("audit").values(), []
    for each in found:
        standing, seconds = each["standing"], each["seconds"]
        ratio = (
            f"{seconds['AutoAttack'] / seconds['audit']:.0f}x" if "AutoAttack" in seconds else ""
        )
        name = f"`{each['network']}`{' (tuned on)' if each['tuned'] else ''}"
        counts = [each["images"], standing["audit"], standing["AutoAttack"]]
        lines.append([name, radius(each), *counts, ratio, each["autoattack_timed_on"] or ""])
    totals = [sum(line[column] for line in lines) for column in (2, 3, 4)]
    headers = ["Network", "Radius", "Images", "Robust: audit", "AutoAttack", "Speed-up", "Timed on"]
    return table(headers, [*lines, ["All", "", *totals, "", ""]])


def minimum_margin() -> str:
    lines = [
        [
            f"`{each['network']}`",
            radius(each),
            each["standing"]["quick"],
            "" if each.get("quick_reliable", True) else "not reliable",
            each["standing"]["Minimum-Margin"],
            f"{each['seconds']['Minimum-Margin'] / each['seconds']['quick']:.1f}x",
        ]
        for each in results("audit").values()
        if "quick" in each["standing"]
    ]
    totals = [sum(line[column] for line in lines) for column in (2, 4)]
    headers = ["Network", "Radius", "Robust: audit", "Marked", "Minimum-Margin", "Speed-up"]
    return table(headers, [*lines, ["All", "", totals[0], "", totals[1], ""]])


def published() -> str:
    lines = [
        [f"`{each['network']}`", f"{each['effort']:g}", f"{each['audit']:.2f}", each["autoattack"]]
        for each in results("published").values()
    ]
    return table(["Network", "`--effort`", "Audit", "AutoAttack, as published"], lines)


def masking() -> str:
    """A line for each bare network, and one of its own for a defence that the audit misses."""
    groups = defaultdict(dict)
    for name, each in results("masking").items():
        excess = round(100 * (each["audit"] - each["transfer"]), 1)
        bare = f"`{each['network']}`, {format_radius(each['eps'])}"
        groups[bare, name if excess > 0 else "", each["reliable"]][name] = excess
    lines = []
    for (bare, _, reliable), excesses in groups.items():
        span = dict.fromkeys(f"{end(excesses.values()):+g}" for end in (min, max))
        mark = "" if reliable else ", marked not reliable"
        lines.append([bare, ", ".join(excesses), " to ".join(span) + mark])
    return table(["Bare network and radius", "Defences", "Audit, less transfer"], lines)


def curves() -> str:
    lines = []
    for model, each in results("curves").items():
        gaps = [each["curve"][int(point) - 1] - alone for point, alone in each["alone"].items()]
        points = ", ".join(
            f"{gap:+d} at {point}" for gap, point in zip(gaps, each["alone"], strict=True)
        )
        lines.append([f"`{model}`", each["images"], f"{each['ratio']:.1f}x", points])
    return table(["Model", "Images", "Time", "Robust images, less those of its own audit"], lines)


def paths() -> str:
    lines = []
    for each in results("paths").values():
        gaps = [f"{each['together'][int(k)] - n:+d} on path {k}" for k, n in each["alone"].items()]
        facts = [f"`{each['model']}`", f"`--{each['attack']}`", each["images"]]
        lines.append([*facts, f"{each['ratio']:.1f}x", ", ".join(gaps)])
    headers = ["Model", "Attack", "Images", "Time", "Robust images, less those of its own attack"]
    return table(headers, lines)


def forms() -> str:
    lines = []
    for model, each in results("forms").items():
        source = each["forms"]["torch"]["seconds"]
        for name, form in each["forms"].items():
            time = f"{form['seconds'] / source:.1f}x"
            lines.append([f"`{model}`", name, f"{form['standing']} of {each['images']}", time])
    return table(["Model", "Form", "Robust", "Time"], lines)


def loading() -> str:
    found = results("loading")
    source = found["folder"]["seconds"]
    lines = [
        [name, f"{each['seconds'] / source:.2f}x", each["peak_mb"], each["peak_mb_at_10x"]]
        for name, each in found.items()
    ]
    return table(["Form", "Time", "Peak memory, MB", "With ten times the images"], lines)


def against_peers(work: str) -> list[tuple[list[object], dict, dict]]:
    """Return the first cells, our result and the fastest peer's, for each such piece of work."""
    found = [each for each in results("commands").values() if re.match(work, each["work"])]
    return [
        ([f"`{each['model']}`", each["work"], each["images"]], each, each["peers"][0])
        for each in found
        if each["peers"]
    ]


def attacks() -> str:
    lines = [
        [*cells, ours["standing"], f"{peer['standing']}, {peer['name']}", f"{peer['ratio']:.1f}x"]
        for cells, ours, peer in against_peers("pgd|fgsm")
    ]
    return table(["Model", "Attack", "Images", "Robust: ours", "Fastest peer", "Speed-up"], lines)


def epochs() -> str:
    lines = []
    for cells, ours, _ in against_peers("train"):
        ratios = {peer["name"]: f"{peer['ratio']:.1f}x" for peer in ours["peers"]}
        precision = "bfloat16" if "bfloat16" in ours["machine"] else "float32"
        lines.append([*cells, precision, ratios["plain loop"], ratios["channels-last loop"]])
    return table(
        ["Network of", "Work", "Images", "Ours in", "Plain loop", "In channels-last"], lines
    )


def training_pgd() -> str:
    (found,) = results("training-pgd").values()
    lines = [
        [name, f"{seconds / found['seconds']['ompcli']:.2f}", f"{found['loss'][name]:.3f}"]
        for name, seconds in found["seconds"].items()
    ]
    return table(["PGD", "Time, with ours as 1", "Final cross-entropy"], lines)


TABLES: dict[str, Callable[[], str]] = {
    make.__name__: make
    for make in (
        headline,
        zoo,
        authors,
        audit,
        minimum_margin,
        published,
        masking,
        curves,
        paths,
        forms,
        loading,
        attacks,
        epochs,
        training_pgd,
    )
}


def current(page: str) -> str:
    """Return the page with each of its tables made again."""
    pattern = r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda m: f"{m[1]}{TABLES[m[2]]()}\n{m[3]}", page, flags=re.DOTALL)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(current(page.read_text("utf-8")), "utf-8")
