"""Someone else's module as an attacked model. What kind it is, is found by running it."""

import copy
import pickle
from contextlib import suppress
from dataclasses import replace
from random import getstate

import numpy as np
import torch
from torch import Tensor, nn

from ompcli.core.devices import exact_float32, has_bfloat16
from ompcli.core.draws import own_stream
from ompcli.core.errors import InputError
from ompcli.models.attacked import AttackedModel
from ompcli.models.folding import fold, observed_pairs
from ompcli.models.logits import are_close
from ompcli.models.random import RandomModel
from ompcli.store.adapter import Adapter, adapted, freeze_in_place, frozen, unwrapped

_REPEATS = 12
"""A model that picks one of two networks for each batch shows it in all but 1 case in 2,000."""
_ROUNDING, _SLIGHT = 5e-5, 0.15
"""Shares of the logits' spread: float32's error, and an error that an attack can bear."""


class _Borrowed(nn.Module):
    """The caller's own module, which is frozen only while it runs."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: Tensor) -> object:
        with frozen(self.module):
            return self.module(images)


class _Detached(nn.Module):
    """A module that fails if it is asked for a gradient, as one does that calls NumPy."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            return self.module(images.detach() if images.requires_grad else images)


class _Faster(nn.Module):
    """A faster copy of a module, which gives way to that if it ever fails."""

    def __init__(self, module: nn.Module, plain: nn.Module) -> None:
        super().__init__()
        self.module, self._plain, self._has_failed = module, (plain,), False

    def forward(self, images: Tensor) -> Tensor:
        if not self._has_failed:
            try:
                return self.module(images.clone())
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # It takes a view, on a branch or a batch that no probe reached.
                pass
        logits = self._plain[0](images.clone(memory_format=torch.contiguous_format))
        self._has_failed = True
        return logits


def from_module(
    module: nn.Module, images: Tensor, device: torch.device, batch_size: int | None
) -> AttackedModel:
    """Return the module, to be attacked and left as it was. `images` are some that it will see."""
    images = few(images).to(device)
    plain, is_copy = standalone(module, images)
    model = AttackedModel(plain, device, batch_size, channels_last=False, users_code=True)
    if not backpropagates(model, _with_companion(images)):
        model.module = _Detached(plain)
    model = observed(faster(model, images) if is_copy else model, images)
    model.autocast = has_bfloat16(device) and bears_bfloat16(model, images)
    model.replays = is_copy and not model.is_random
    return model


def standalone(module: nn.Module, images: Tensor) -> tuple[nn.Module, bool]:
    """Return a frozen classifier for the images' device, and whether it is a copy.

    It is a copy, in float32 if that runs, unless none can be made that answers as the module does.
    """
    module = unwrapped(module)
    borrowed, _ = adapted(_Borrowed(module), images)
    others = _with_companion(images).flip(-1, -2)
    for dtype in (torch.float32, None):
        with suppress(Exception), torch.no_grad():  # It holds a lock, casts its input, or is int8.
            # A copy's hooks may write to the original. What it keeps is then of other images.
            with own_stream(images.device, 0):
                borrowed(images.clone())
            own = copy.deepcopy(module).to(images.device, dtype)
            for name, layer in reversed(list(own.named_modules())):
                if unwrapped(layer) is not layer:
                    own.set_submodule(name, unwrapped(layer))
            own, _ = adapted(freeze_in_place(own), images)
            with own_stream(images.device, 0), exact_float32():
                found, wanted, again = (m(others.clone()) for m in (own, borrowed, borrowed))
            halved = any(tensor.element_size() == 2 for tensor in module.parameters())
            is_random = not are_close(wanted, again, _ROUNDING)
            if is_random or are_close(wanted, found, _SLIGHT if halved else 20 * _ROUNDING):
                return own, True
    return borrowed, False


def observed(model: AttackedModel, images: Tensor) -> AttackedModel:
    """Return the model as it shows itself: random, ending in a softmax, dependent on its batch."""
    images = few(images).to(model.device)
    _check_batches(model, images)
    with own_stream(model.device, 0):
        streams = _random_streams(model.device)
        logits = model.logits(images)
        # One-hot rows and votes repeat on all but a few images, however random the model is.
        is_discrete = bool(
            (logits.sort().values.diff() == 0).any(-1).all() or (logits == logits.round()).all()
        )
        random = (is_discrete and streams != _random_streams(model.device)) or not all(
            are_close(logits, model.logits(images), _ROUNDING) for _ in range(_REPEATS)
        )
    sums = logits.sum(-1)
    softmax = bool((logits >= 0).all() and torch.allclose(sums, torch.ones_like(sums), atol=1e-3))
    model.probabilities = softmax
    return RandomModel(**vars(model)) if random else model


def _random_streams(device: torch.device) -> bytes:
    """Return the state of each global stream that a module may draw from."""
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return pickle.dumps([getstate(), np.random.get_state(), *(s.numpy() for s in states)])


def few(images: Tensor) -> Tensor:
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
    alone = _seeded(model, first)
    if all(are_close(alone, logits, _SLIGHT) for logits in (usual, *changed)):
        return
    if any(isinstance(each, Adapter) and each.has_failed_on_one for each in model.module.modules()):
        raise InputError(
            "the network's answer on an image depends on the rest of its batch, and it cannot take "
            "one image alone: give its BatchNorm running statistics"
        )
    model.batch_size = 1


def faster(model: AttackedModel, images: Tensor) -> AttackedModel:
    """Return the model folded and channels-last, as far as that leaves its answers unchanged."""
    images = _with_companion(few(images))
    expected = _seeded(model, images)
    for folded, channels_last in ((True, True), (False, True), (True, False)):
        try:
            module = copy.deepcopy(model.module)
            candidate = replace(model, module=module, channels_last=channels_last)
            if folded:
                with own_stream(model.device, 0):
                    fold(module, observed_pairs(module, images))
            if channels_last:
                module.to(memory_format=torch.channels_last)
            same = are_close(expected, _seeded(candidate, images), _ROUNDING)
            if same and backpropagates(candidate, images):
                return replace(candidate, module=_Faster(module, model.module))
        except Exception:  # It takes a view, reads the BatchNorm's fields, or is compiled.
            continue
    return model


def backpropagates(model: AttackedModel, images: Tensor, bfloat16: bool = False) -> bool:
    """Whether asking for a gradient raises nothing. There may still be none."""
    with suppress(Exception), own_stream(model.device, 0), torch.enable_grad():
        points = images.clone().requires_grad_()
        logits = AttackedModel.forward(model, points, bfloat16)
        if logits.requires_grad:
            torch.autograd.grad(logits.sum(), points, allow_unused=True)
        return True
    return False


def bears_bfloat16(model: AttackedModel, images: Tensor) -> bool:
    """Whether both passes run under autocast, to logits that are near enough to attack."""
    if not backpropagates(model, images, bfloat16=True):  # It mixes precisions, or calls NumPy.
        return False
    logits = []
    for bfloat16 in (False, True):
        with own_stream(model.device, 0), torch.enable_grad():
            points = images.clone().requires_grad_()
            logits.append(AttackedModel.forward(model, points, bfloat16).detach())
    return are_close(logits[0], logits[1], _SLIGHT)
