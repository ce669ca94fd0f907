"""The broken images that a report shows."""

from collections.abc import Sequence

from ompcli.core.results import Entry
from ompcli.evaluation.runner import Outcome
from ompcli.report.page import Example, Gallery


def gallery(entry: Entry, outcomes: Sequence[Outcome]) -> Gallery:
    """Return what the attack broke on the first of an entry's runs and paths where it broke any."""
    own = [
        outcome
        for outcome in outcomes
        if outcome.row.model in entry.models
        and outcome.spec.model_copy(update={"target": entry.attack.target}) == entry.attack
    ]
    outcome = next((each for each in own if each.examples), own[0])
    split = outcome.split
    files = dict(zip(split.index.tolist(), split.file_names(), strict=True))
    examples = [
        Example(
            each["clean"].numpy(),
            each["adversarial"].numpy(),
            split.classes[each["label"]],
            split.classes[each["prediction"]],
            files[each["index"]] or f"image {each['index']}",
        )
        for each in sorted(outcome.examples, key=lambda each: each["label"])
    ]
    return Gallery(outcome.row.path, examples)
