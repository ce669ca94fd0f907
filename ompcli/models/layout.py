"""Keeps the backward pass of someone else's convolutional network in channels-last memory."""

import torch
from torch import Tensor

_LOSE_THE_LAYOUT = ("MeanBackward", "SumBackward", "SliceBackward")
"""Global pooling and subsampled shortcuts, whose gradients come in the default layout."""
_MOVE_AXES = ("PermuteBackward", "TransposeBackward")


def keep_channels_last(logits: Tensor) -> None:
    """Convert the gradient wherever it would leave channels-last. The module is not touched.

    An activation or a BatchNorm takes three times as long if its gradient and its features differ
    in layout. A network that moves its axes, as a transformer does, is left alone.
    """
    waiting, nodes = [logits.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    if not any(node.name().startswith(_MOVE_AXES) for node in nodes):
        for node in nodes:
            if node.name().startswith(_LOSE_THE_LAYOUT):
                node.register_hook(_converted)


def _converted(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
    return tuple(
        each if each is None or each.ndim != 4 else each.to(memory_format=torch.channels_last)
        for each in gradients
    )
