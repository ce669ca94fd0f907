"""What is done with an ONNX file that cannot be converted to torch."""

from collections.abc import Sequence

from ompcli.attacks.planning import as_black_box
from ompcli.core.errors import InputError
from ompcli.core.progress import Note, Progress
from ompcli.core.specs import AttackSpec
from ompcli.models.selection import Classifiers, Selection, parse_path, select
from ompcli.store.model import OnnxModel, TorchModel


def feasible(
    specs: Sequence[AttackSpec],
    name: str,
    selection: Selection,
    progress: Progress,
    *,
    has_source: bool = False,
) -> list[AttackSpec]:
    """Return the attacks as they can be run. Without gradients, the audit is black-box."""
    if not selection.why_no_gradients:
        return list(specs)
    said = f"{name} has no gradients, since {selection.why_no_gradients}"
    if not has_source and any(spec.attack != "audit" and spec.eps for spec in specs):
        raise InputError(
            f"{said}: use --audit, which searches without them, or give it to transfer as a target"
        )
    mend = "Its source model is attacked in its place" if has_source else "Its audit is black-box"
    progress(Note(f"{said}. {mend}"))
    return [as_black_box(spec) if spec.attack == "audit" else spec for spec in specs]


def through_source(
    graph: OnnxModel, source: TorchModel, own: Selection
) -> tuple[str, Selection, dict[str, Classifiers]]:
    """Return the name and the selection of what to attack in a file's place, and what to score."""
    model, path = own.whole.model, parse_path(graph.source_path, source, ["ensemble"])
    attacked = select(source.net, path, model.device, model.batch_size, noise=model.is_noisy)
    return source.name, attacked, {graph.name: own.whole}
