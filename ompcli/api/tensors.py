"""ompcli.audit: the audit of a torch module that the caller holds."""

import numpy as np
import torch
from pydantic import ConfigDict, Field
from torch import Tensor, nn

from ompcli.attacks.planning import plan_attacks
from ompcli.core.devices import pick_device, with_gradients
from ompcli.core.errors import InputError
from ompcli.core.options import AttackOptions, complete
from ompcli.core.progress import Progress, silent
from ompcli.core.results import Row
from ompcli.core.specs import DRAWS
from ompcli.data.arrays import to_labels, to_pixels
from ompcli.data.classes import numbered_classes
from ompcli.data.split import Split, as_images
from ompcli.evaluation.runner import evaluate
from ompcli.models.modules import from_module
from ompcli.models.selection import alone


class Audit(Row):
    """A row, with each image's part in it."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    scores: Tensor = Field(exclude=True, repr=False)
    """Each image's chance of a right answer under attack: 0 or 1, unless the module is random."""
    adversarial: Tensor = Field(exclude=True, repr=False)
    """Each image's worst candidate, [N, C, H, W] on the CPU."""


@with_gradients
def audit(
    module: nn.Module,
    images: Tensor | np.ndarray,
    labels: Tensor | np.ndarray,
    eps: float | str = 8 / 255,
    *,
    norm: str = "linf",
    batch_size: int | None = None,
    device: str | torch.device = "auto",
    seed: int = 0,
    draws: int = DRAWS,
    progress: Progress = silent,
) -> Audit:
    """Return an upper bound on a module's robust accuracy. The module is left as it was.

    Args:
        module: Takes images [N, C, H, W] in 0 to 1, so any normalisation is inside it, and gives
            logits or probabilities [N, classes]. A copy is attacked, in evaluation mode.
        images: Floats in 0 to 1, or uint8.
        labels: Class numbers, or one-hot rows.
        eps: The radius, in units where pixels span 1.
        norm: "linf" or "l2".
        batch_size: By default, one that suits the device and the images.
        device: auto, cpu, cuda or cuda:N.
        seed: Fixes every random draw.
        draws: The fresh draws that each image is scored on, if the module is random.
        progress: Called with each `Note` and `Advance`.

    Raises:
        InputError: An argument cannot be used.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"audit takes a torch module: for {module!r:.40}, use ompcli.attack")
    given = {"audit": eps, "norm": norm, "batch_size": batch_size, "seed": seed, "draws": draws}
    specs = plan_attacks(complete(AttackOptions, given))
    if len(specs) != 1:
        raise InputError("eps takes one radius, such as 8 / 255")
    pixels, wanted = to_pixels(_array(images), "images"), to_labels(_array(labels), "labels")
    if len(pixels) != len(wanted):
        raise InputError(f"there are {len(pixels)} images and {len(wanted)} labels: give one each")
    some = as_images(pixels[:8])
    target = from_module(module, some, pick_device(str(device)), batch_size)
    classes = target.logits(some.to(target.device)).shape[-1]
    if wanted.max() >= classes:
        raise InputError(f"labels reach {int(wanted.max())}, and the module has {classes} classes")
    index = torch.arange(len(wanted))
    split = Split("given", "test", numbered_classes(classes), pixels, wanted, index)
    name = type(module).__name__
    (found,) = evaluate(
        name, alone(target), split, specs, seed, keep_images=True, progress=progress
    )
    assert found.images is not None
    return Audit(**dict(found.row), scores=found.scores, adversarial=found.images)


def _array(values: Tensor | np.ndarray) -> np.ndarray:
    if not isinstance(values, Tensor):
        return np.asarray(values)
    return (values.float() if values.is_floating_point() else values).numpy(force=True)
