"""Someone else's module as a target. What it is, is found by running it."""

import copy
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from ompcli.core.devices import has_bfloat16
from ompcli.core.draws import own_stream
from ompcli.models.attacked import AttackedModel
from ompcli.models.random import RandomModel
from ompcli.store.external import count_classes

_REPEATS = 12
"""A model that picks one of two networks for each batch shows it in all but 1 case in 2,000."""


def foreign_target(
    module: nn.Module, images: Tensor, device: torch.device, batch_size: int | None
) -> AttackedModel:
    """Return a frozen copy of the module as a target. `images` are some that it will see."""
    plain = copy.deepcopy(module).to(device, torch.float32).eval().requires_grad_(False)
    images = _probe(images).to(device)
    with own_stream(device, 0):
        count_classes(plain, images)
    target = AttackedModel(plain, device, batch_size, channels_last=False)
    target = observed(_faster(target, images), images)
    target.autocast = has_bfloat16(device) and _bears_bfloat16(target, images)
    return target


def observed(target: AttackedModel, images: Tensor) -> AttackedModel:
    """Return the target as it shows itself to be: random or not, ending in a softmax or not."""
    images = _probe(images).to(target.device)
    with own_stream(target.device, 0):
        logits = target.logits(images)
        random = not all(_same(target.logits(images), logits) for _ in range(_REPEATS))
    sums = logits.sum(-1)
    softmax = bool((logits >= 0).all() and torch.allclose(sums, torch.ones_like(sums), atol=1e-3))
    kind = RandomModel if random else AttackedModel
    return kind(target.module, target.device, target.batch_size, softmax, target.channels_last)


def _probe(images: Tensor) -> Tensor:
    """Return the few that are run some twenty times: four small images, or one large one."""
    return images[: max(1, min(4, 2**15 // images[0, 0].numel()))]


def _faster(target: AttackedModel, images: Tensor) -> AttackedModel:
    """Return the target folded and channels-last, as far as that leaves its answers unchanged."""

    def answers(candidate: AttackedModel) -> Tensor:
        with own_stream(target.device, 0):
            return candidate.logits(images)

    expected = answers(target)
    for fold, channels_last in ((True, True), (False, True), (True, False)):
        module = _folded(target.module, images) if fold else copy.deepcopy(target.module)
        candidate = AttackedModel(module, target.device, target.batch_size, False, channels_last)
        try:
            if channels_last:
                module.to(memory_format=torch.channels_last)
            if _same(answers(candidate), expected):
                return candidate
        except (RuntimeError, AttributeError):  # It takes a view, or reads the BatchNorm's fields.
            continue
    return target


def _bears_bfloat16(target: AttackedModel, images: Tensor) -> bool:
    """Whether both passes run under autocast, to logits within a twentieth of their range."""
    with own_stream(target.device, 0):
        expected = target.logits(images)
    try:
        with own_stream(target.device, 0), torch.enable_grad():
            logits = AttackedModel.search(target, images.clone().requires_grad_(), bfloat16=True)
            if logits.requires_grad:
                logits.sum().backward()
    except (RuntimeError, TypeError):  # It mixes precisions, or hands a tensor to NumPy.
        return False
    spread = expected.amax(-1) - expected.amin(-1)
    return bool((logits - expected).abs().max() <= spread.max() / 20)


def _folded(source: nn.Module, images: Tensor) -> nn.Module:
    """Return a copy in which each BatchNorm that directly follows a convolution is folded away."""
    module = copy.deepcopy(source)
    names = {layer: name for name, layer in module.named_modules()}
    calls: Counter[nn.Module] = Counter()
    last: list[Any] = [None, None]
    pairs: list[tuple[Any, Any]] = []

    def watch(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[layer] += 1
        if type(layer) is nn.Conv2d:
            last[:] = layer, output
        elif inputs[0] is last[1] and layer.running_mean is not None:
            pairs.append((last[0], layer))

    # Exact types: a subclass may do more, such as apply an activation.
    watched = [layer for layer in names if type(layer) in (nn.Conv2d, nn.BatchNorm2d)]
    hooks = [layer.register_forward_hook(watch) for layer in watched]
    with torch.no_grad(), own_stream(images.device, 0):
        module(images.clone(memory_format=torch.contiguous_format))
    for hook in hooks:
        hook.remove()
    for conv, norm in pairs:
        if calls[conv] == calls[norm] == 1:
            module.set_submodule(names[conv], fuse_conv_bn_eval(conv, norm))
            module.set_submodule(names[norm], nn.Identity())
    return module.requires_grad_(False)


def _same(one: Tensor, other: Tensor) -> bool:
    scale = one.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(one, other, rtol=0, atol=2e-5 * scale, equal_nan=True)
