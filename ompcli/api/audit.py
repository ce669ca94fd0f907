"""ompcli.audit: the audit of a torch module that the caller holds."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from pydantic import ConfigDict, Field
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ompcli.api.notes import chance_notes
from ompcli.attacks.planning import plan_attacks
from ompcli.core.devices import pick_device, with_gradients
from ompcli.core.draws import own_stream
from ompcli.core.errors import InputError
from ompcli.core.options import AttackOptions, complete
from ompcli.core.progress import Progress, silent
from ompcli.core.results import Row
from ompcli.core.specs import DRAWS
from ompcli.data.arrays import to_labels, to_pixels
from ompcli.data.classes import numbered_classes
from ompcli.data.split import Split, as_images
from ompcli.data.spool import Spool, collect
from ompcli.evaluation.runner import evaluate
from ompcli.models.modules import from_module
from ompcli.models.selection import alone

_READ_AT_ONCE = 64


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
    images: Tensor | np.ndarray | DataLoader[Any] | Dataset[Any],
    labels: Tensor | np.ndarray | None = None,
    eps: float | str = 8 / 255,
    *,
    norm: str = "linf",
    target: int | None = None,
    effort: float = 1.0,
    batch_size: int | None = None,
    device: str | torch.device = "auto",
    seed: int = 0,
    draws: int = DRAWS,
    progress: Progress = silent,
) -> Audit:
    """Return an upper bound on a module's robust accuracy. The module is left as it was.

    Args:
        module: Takes images [N, C, H, W] in 0 to 1, so any normalisation is inside it, and gives
            logits or probabilities [N, classes]. They may be in a tuple, a dict or `.logits`.
            It is attacked in evaluation mode.
        images: Floats in 0 to 1, or uint8. Or a DataLoader or a Dataset of images and labels,
            which is read once, and goes to disk if it is large.
        labels: Class numbers, or one-hot rows. None with a DataLoader or a Dataset.
        eps: The radius, in units where pixels span 1. As text it may name its norm: "l2:0.5".
        norm: "linf", "l2" or "l1".
        target: A class number. An image then falls only if it is given this class.
        effort: Scales what the audit may spend.
        batch_size: By default, one that suits the device and the images.
        device: auto, cpu, cuda, cuda:N, or mps (untested).
        seed: Fixes every random draw.
        draws: The fresh draws that each image is scored on, if the module is random.
        progress: Called with each `Note` and `Advance`.

    Raises:
        InputError: An argument cannot be used.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"audit takes a torch module: for {module!r:.40}, use ompcli.attack")
    is_loader = isinstance(images, DataLoader | Dataset)
    if is_loader == (labels is not None):
        raise InputError("give images and labels, or a DataLoader alone, and the radius as eps=...")
    given: dict[str, Any] = {"target": target, "effort": effort}
    given |= {"audit": eps, "norm": norm, "batch_size": batch_size, "seed": seed, "draws": draws}
    specs = plan_attacks(complete(AttackOptions, given))
    if len(specs) != 1:
        raise InputError("eps takes one radius, such as 8 / 255")
    pixels, wanted = _read(_batches(images) if is_loader else [(images, labels)])
    some = as_images(pixels[:8].to(torch.device("cpu")))
    model = from_module(module, some, pick_device(str(device)), batch_size)
    with own_stream(model.device, 0):
        classes = model.logits(some[:2].to(model.device)).shape[-1]
    if wanted.max() >= classes:
        raise InputError(f"labels reach {int(wanted.max())}, and the module has {classes} classes")
    index = torch.arange(len(wanted))
    split = Split("given", "test", numbered_classes(classes), pixels, wanted, index)
    name = type(module).__name__
    (found,) = evaluate(name, alone(model), split, specs, seed, keep_images=True, progress=progress)
    for note in chance_notes(name, found.row.balanced_clean_accuracy, split):
        progress(note)
    assert found.images is not None
    return Audit(**dict(found.row), scores=found.scores, adversarial=found.images)


def _batches(data: Any) -> Iterator[tuple[Any, Any]]:
    for batch in data if isinstance(data, DataLoader) else DataLoader(data, _READ_AT_ONCE):
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            raise InputError(f"each batch must be (images, labels), not {type(batch).__name__}")
        yield batch[0], batch[1]


def _read(batches: Iterable[tuple[Any, Any]]) -> tuple[Tensor | Spool, Tensor]:
    """Return the pixels and the labels of all batches."""
    labels: list[Tensor] = []

    def pixels() -> Iterator[Tensor]:
        shapes = set()
        for images, wanted in batches:
            found = to_pixels(_array(images), "images")
            labels.append(to_labels(_array(wanted), "labels"))
            if len(found) != len(labels[-1]):
                raise InputError(
                    f"there are {len(found)} images and {len(labels[-1])} labels: give one each"
                )
            shapes.add(found.shape[1:])
            if len(shapes) > 1:
                raise InputError("the batches' images differ in size: resize them to one")
            yield from as_images(found).split(_READ_AT_ONCE)
        if not labels:
            raise InputError("there are no images: give a DataLoader that yields some")

    return collect(pixels()), torch.cat(labels)


def _array(values: Tensor | np.ndarray) -> np.ndarray:
    if not isinstance(values, Tensor):
        return np.asarray(values)
    return (values.float() if values.is_floating_point() else values).numpy(force=True)
