"""The clean and adversarial images that a report shows."""

from ompcli.core.specs import AttackSpec
from ompcli.data.split import Split
from ompcli.evaluation.runner import attack_once
from ompcli.models.attacked import AttackedModel
from ompcli.models.selection import Classifiers
from ompcli.report.page import Example, Gallery
from ompcli.report.wording import attack_title

_SHOWN = 8


def gallery(
    name: str, source: AttackedModel, scored: Classifiers, split: Split, spec: AttackSpec, seed: int
) -> Gallery:
    """Attack a few evenly spaced images on `source`, and show what `scored` answers."""
    some = split[:: max(1, len(split) // _SHOWN)][:_SHOWN].to(source.device)
    pairs = (some.images(), attack_once(source, some, spec, seed).images)
    before, after = (scored.model.logits(images)[0].argmax(-1).tolist() for images in pairs)
    clean, attacked = (images.cpu().numpy() for images in pairs)
    labels = some.labels.tolist()
    examples = [
        Example(clean[i], attacked[i], *(split.classes[row[i]] for row in (labels, before, after)))
        for i in range(len(some))
    ]
    path = 0 if scored.paths[0] == "random" else scored.paths[0]
    return Gallery(
        f"{name}{'' if path is None else f', path {path}'}: {attack_title(spec)}", examples
    )
