"""What an attack ascends. Each takes logits [members, batch, classes] and gives [batch]."""

from torch import Tensor
from torch.nn import functional

from ompcli.models.logits import of_class, split_logits, spread

_SPREAD = 3.0
"""The deviation that an image's logits are scaled to: about a trained network's own."""


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The papers' loss, averaged over members. Its gradient vanishes as the softmax saturates."""
    classes = labels.expand(len(logits), -1)
    return functional.cross_entropy(logits.transpose(1, 2), classes, reduction="none").mean(0)


def soft_margin(logits: Tensor, labels: Tensor, sharpness: Tensor, sign: float = 1.0) -> Tensor:
    """The log-sum-exp of the other logits less the true one, whatever the logits' scale.

    Members that are still right weigh most: the plain mean would spend the radius on making wrong
    ones more wrong. A `sign` of -1 gives the loss that draws every member towards `labels`.
    """
    true, others = split_logits(_rescaled(logits), labels)
    margins = sign * ((sharpness[:, None] * others).logsumexp(-1) / sharpness - true)
    if len(logits) == 1:
        return margins[0]
    weights = functional.logsigmoid(sign * (true - others.amax(-1))).detach().softmax(0)
    return (weights * margins).sum(0)


def pair_margin(logits: Tensor, labels: Tensor, targets: Tensor, nearest: bool) -> Tensor:
    """MultiTargeted's loss: the target class's logit less the true one.

    Of several members, all that are still right are pushed, or with `nearest` above all those
    that are about to fall (Dbouk and Shanbhag, 2022).
    """
    scaled = _rescaled(logits) if len(logits) > 1 else logits
    lead = of_class(scaled, targets) - of_class(scaled, labels)
    weights = functional.logsigmoid(-lead.detach())
    if nearest:
        weights = weights + functional.logsigmoid(lead.detach())
    return (weights.softmax(0) * lead).sum(0)


def _rescaled(logits: Tensor) -> Tensor:
    deviation = spread(logits.detach())
    return logits * (_SPREAD / deviation).where(deviation > 0, 1)
