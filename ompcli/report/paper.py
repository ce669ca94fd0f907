"""One table for a paper: a line per model, and columns for clean accuracy and each attack."""

from dataclasses import dataclass

from ompcli.core.results import CLEAN, AttackResult, Entry
from ompcli.core.specs import AttackSpec
from ompcli.report.wording import caveat, entry_names, images_scored, percent, stable_images


@dataclass(frozen=True)
class PaperTable:
    first_headers: list[str]
    attacks: list[AttackSpec]
    """The columns after those."""
    lines: list[list[str]]
    caption: str


def paper_table(result: AttackResult) -> PaperTable:
    names = entry_names(result)
    cells = {(entry.name, _column(entry)): entry for entry in result.entries}
    attacks = list(dict.fromkeys(spec for _, spec in cells if spec.attack != CLEAN))
    # Without labels, a clean figure is 100 by construction.
    has_clean = result.results[0].measure == "accuracy" or not attacks
    lines = []
    for name, entry in {entry.name: entry for entry in result.entries}.items():
        clean = [percent(entry.clean_accuracy)] if has_clean else []
        if not attacks:  # Then the clean figures are the ones that were tested.
            clean = [_cell(entry)]
        lines.append([names[name], *clean, *(_cell(cells.get((name, s))) for s in attacks)])
    headers = ["Model", "Clean"] if has_clean else ["Model"]
    return PaperTable(headers, attacks, lines, _caption(result, bool(attacks)))


def _column(entry: Entry) -> AttackSpec:
    """The same target has another number in a model whose classes are in another order."""
    return entry.attack.model_copy(update={"target": None})


def _cell(entry: Entry | None) -> str:
    if entry is None:
        return "n/a"
    gap = entry.difference
    remarks = [
        f"sd {percent(entry.over_seeds.std)}" if entry.over_seeds else "",
        _p_value(gap.p_value) if gap else "",
        caveat(entry.reliable, entry.black_box),
    ]
    said = ", ".join(filter(None, remarks))
    return percent(entry.robust_accuracy) + (f" ({said})" if said else "")


def _p_value(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {value:.3f}"


def _caption(result: AttackResult, is_attacked: bool) -> str:
    first = result.results[0]
    if first.measure == "stability":
        what = f"Stability (%): the share of {stable_images(first)}"
    else:
        what = f"Accuracy (%) on {images_scored(first)}"
    means = []
    if result.summary:
        means.append("paths")
    if any(entry.over_seeds for entry in result.entries):
        means.append("seeds")
    if any(row.noisy for row in result.results):
        means.append("noise")
    over = f", as a mean over a model's {' and '.join(means)}" if means else ""
    half = max(abs(end - e.robust_accuracy) for e in result.entries for end in e.interval)
    within = f"95% intervals are within {100 * half:.1f} points"
    if any(entry.difference for entry in result.entries):
        within += "; p is for the gap to the first model, with Holm's correction"
    if is_attacked:
        return f"{what}{over}. Figures under attack are upper bounds, and their {within}."
    return f"{what}{over}. The {within}."
