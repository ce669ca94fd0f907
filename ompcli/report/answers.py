"""What a report opens with: each model's figure under the strongest attack of each norm."""

from collections import defaultdict

from ompcli.core.results import AttackResult, Entry, Row
from ompcli.report.wording import attack_title, caveat, images_scored, interval, stable_images


def main_entries(result: AttackResult) -> list[Entry]:
    """Return each model's lowest figure at the largest radius, for each norm."""
    groups = defaultdict(list)
    for entry in result.entries:
        groups[entry.name, entry.attack.norm].append(entry)
    names = list(dict.fromkeys(entry.name for entry in result.entries))
    lowest = [
        min(group, key=lambda entry: (-entry.attack.eps, entry.robust_accuracy))
        for group in groups.values()
    ]
    return sorted(lowest, key=lambda entry: names.index(entry.name))


def answer(entry: Entry, first: Row) -> str:
    """Return the rest of a sentence that begins with the entry's name."""
    figure = f"{entry.robust_accuracy:.1%}"
    doubt = caveat(entry.reliable, entry.black_box)
    bounds = (
        f"{doubt}: it may be far lower" if doubt else f"95% interval {interval(entry.interval)}"
    )
    under = f" under {attack_title(entry.attack)}" if entry.attack.eps else ", with no attack"
    if entry.measure == "stability":
        return (
            f"has a stability of {figure}{under} ({bounds}): the share of {stable_images(first)}."
        )
    if not entry.attack.eps:
        return f"is right on {figure} of {images_scored(first)}{under} ({bounds})."
    return (
        f"is right on {entry.clean_accuracy:.1%} of {images_scored(first)}, and on "
        f"{figure}{under} ({bounds})."
    )
