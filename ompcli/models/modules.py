"""Someone else's module as an attacked model. What kind it is, is found by running it."""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn

from ompcli.core.devices import has_bfloat16
from ompcli.core.draws import own_stream
from ompcli.core.errors import InputError, first_line
from ompcli.models.attacked import AttackedModel
from ompcli.models.folding import fold, observed_pairs
from ompcli.models.logits import are_close
from ompcli.models.random import RandomModel
from ompcli.store.external import count_classes

_REPEATS = 12
"""A model that picks one of two networks for each batch shows it in all but 1 case in 2,000."""
_ROUNDING, _SLIGHT = 5e-5, 0.15
"""Shares of the logits' spread: float32's error, and an error that an attack can bear."""


def from_module(
    module: nn.Module, images: Tensor, device: torch.device, batch_size: int | None
) -> AttackedModel:
    """Return a frozen copy of the module, to be attacked. `images` are some that it will see."""
    plain = copy.deepcopy(module).to(device, torch.float32).eval().requires_grad_(False)
    images = _few(images).to(device)
    with own_stream(device, 0):
        count_classes(plain, images.expand(max(2, len(images)), -1, -1, -1))
    model = AttackedModel(plain, device, batch_size, channels_last=False, users_code=True)
    model = observed(_faster(model, _with_companion(images)), images)
    model.autocast = has_bfloat16(device) and _bears_bfloat16(model, images)
    return model


def observed(model: AttackedModel, images: Tensor) -> AttackedModel:
    """Return the model as it shows itself: random, ending in a softmax, dependent on its batch."""
    images = _few(images).to(model.device)
    _check_batches(model, images)
    with own_stream(model.device, 0):
        logits = model.logits(images)
        random = not all(
            are_close(logits, model.logits(images), _ROUNDING) for _ in range(_REPEATS)
        )
    sums = logits.sum(-1)
    softmax = bool((logits >= 0).all() and torch.allclose(sums, torch.ones_like(sums), atol=1e-3))
    model.probabilities = softmax
    return RandomModel(**vars(model)) if random else model


def _few(images: Tensor) -> Tensor:
    """Return the few that are run some twenty times: four small images, or one large one."""
    return images[: max(1, min(4, 2**15 // images[0, 0].numel()))]


def _with_companion(images: Tensor) -> Tensor:
    return images if len(images) > 1 else torch.cat([images, images.flip(-1)])


def _seeded(model: AttackedModel, images: Tensor) -> Tensor:
    """Return the logits of one batch, with the same draws of any noise at every call."""
    with own_stream(model.device, 0), torch.no_grad():
        return model.query(images)


def _check_batches(model: AttackedModel, images: Tensor) -> None:
    """Note if an image's logits change with the other images of its batch.

    Dynamic quantisation and BatchNorm without running statistics do that. Only a figure for each
    image alone repeats. Where the change is large, the attacks too take one image at a time.
    """
    first, others = images[:1], _with_companion(images)[1:]
    usual, again, *changed = (
        _seeded(model, torch.cat([first, companions]))[:, :1]
        for companions in (others, others, (others < 0.5).float(), 0.3 * others)
    )
    if not are_close(usual, again, _ROUNDING):  # Its noise does not come from torch's stream.
        return
    if all(are_close(usual, logits, _ROUNDING) for logits in changed):
        return
    model.batch_dependent = True
    try:
        alone = _seeded(model, first)
    except Exception as error:  # It is the user's own code.
        raise InputError(
            "the network's answer on an image depends on the rest of its batch, and it cannot take "
            f"one image alone ({first_line(error)}): give its BatchNorm running statistics"
        ) from None
    if not all(are_close(alone, logits, _SLIGHT) for logits in (usual, *changed)):
        model.batch_size = 1


def _faster(model: AttackedModel, images: Tensor) -> AttackedModel:
    """Return the model folded and channels-last, as far as that leaves its answers unchanged."""
    expected = _seeded(model, images)
    for folded, channels_last in ((True, True), (False, True), (True, False)):
        module = copy.deepcopy(model.module)
        candidate = replace(model, module=module, channels_last=channels_last)
        try:
            if folded:
                with own_stream(model.device, 0):
                    fold(module, observed_pairs(module, images))
            if channels_last:
                module.to(memory_format=torch.channels_last)
            if are_close(expected, _seeded(candidate, images), _ROUNDING):
                return candidate
        except Exception:  # It takes a view, reads the BatchNorm's fields, or is compiled.
            continue
    return model


def _bears_bfloat16(model: AttackedModel, images: Tensor) -> bool:
    """Whether both passes run under autocast, to logits that are near enough to attack."""
    try:
        with own_stream(model.device, 0), torch.enable_grad():
            logits = AttackedModel.forward(model, images.clone().requires_grad_(), bfloat16=True)
            if logits.requires_grad:
                logits.sum().backward()
    except (RuntimeError, TypeError):  # It mixes precisions, or hands a tensor to NumPy.
        return False
    with own_stream(model.device, 0), torch.no_grad():
        return are_close(AttackedModel.forward(model, images), logits.detach(), _SLIGHT)
