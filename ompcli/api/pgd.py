"""ompcli.pgd: adversarial images for the caller's own training loop."""

from contextlib import nullcontext
from weakref import WeakSet

import torch
from torch import Tensor, nn

from ompcli.attacks.criteria import criterion_for
from ompcli.attacks.engine import last_iterate
from ompcli.attacks.problem import BFLOAT16_FROM, radii
from ompcli.attacks.rules import Falling, Fixed
from ompcli.attacks.step import Evaluation, Runs
from ompcli.core.devices import has_bfloat16, mixed_precision, with_gradients
from ompcli.core.draws import StreamDraws
from ompcli.core.errors import InputError
from ompcli.core.options import AttackOptions, complete
from ompcli.core.specs import Loss
from ompcli.models.layout import keep_channels_last
from ompcli.store.adapter import frozen
from ompcli.store.logits import logits_in, two_logits
from ompcli.threats import find_threat, parse_threat

_PLAIN: WeakSet[nn.Module] = WeakSet()
"""The modules that have failed on channels-last images, or under autocast."""


@with_gradients
def pgd(
    module: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: float | str = 8 / 255,
    *,
    norm: str = "linf",
    steps: int = 10,
    step_size: float | None = None,
    loss: Loss = "ce",
    target: int | None = None,
    random_start: bool = True,
) -> Tensor:
    """Return the last iterate of PGD for every image, on the images' device.

    Every image gets every step. The module is neither copied nor probed. It runs in evaluation
    mode, and its mode, gradients and BatchNorm statistics are left as they were. For a figure to
    report, use `audit`.

    Args:
        module: Takes images [N, C, H, W] in 0 to 1, and gives logits [N, classes], or one for two
            classes. They may be in a tuple, a dict or `.logits`.
        images: Floats in 0 to 1, on the module's device.
        labels: Class numbers.
        eps: The radius, in units where pixels span 1. As text it may name its norm: "l2:0.5".
        norm: "linf", "l2" or "l1".
        steps: Each is one forward and one backward pass.
        step_size: A fixed step. By default, the step falls from twice the radius to 0.
        loss: "ce" for cross-entropy, or "margin".
        target: The class to attack towards, in place of any wrong one.
        random_start: Start at a random point of the ball, drawn from torch's stream.

    Raises:
        InputError: An argument cannot be used.
    """
    complete(AttackOptions, {"steps": steps, "loss": loss})
    norm, radius = parse_threat(eps, "eps", norm)
    clean, labels = _checked(images, labels)
    threat, criterion, sizes = find_threat(norm), criterion_for(target), radii(radius, clean)
    start = threat.random_point(clean, sizes, StreamDraws(clean), "") if random_start else clean
    rule = Falling(steps) if step_size is None else Fixed(steps, step_size)
    per_pixel = threat.per_pixel(clean[:1].cpu(), torch.tensor(radius))
    bfloat16 = has_bfloat16(clean.device) and bool(per_pixel >= BFLOAT16_FROM)

    def attempt(fast: bool) -> Tensor:
        layout = torch.channels_last if fast else torch.contiguous_format

        def objective(points: Tensor, runs: Runs) -> Evaluation:
            with mixed_precision(points.device, True) if fast and bfloat16 else nullcontext():
                output = module(points.to(images.dtype, memory_format=layout, copy=True))
            logits = logits_in(output, len(points), module).float()
            if fast:
                keep_channels_last(logits)
            # A sigmoid's output, read as a logit, has a gradient of the same direction.
            logits = two_logits(logits) if logits.shape[1] == 1 else logits
            return Evaluation(criterion.loss(loss, logits[None], labels, runs.sharpness))

        return last_iterate(Runs.starting(clean, sizes, start), objective, threat, rule).points

    with frozen(module):
        if module not in _PLAIN:
            try:
                return attempt(fast=True).to(images.dtype)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, TypeError):  # It takes a view, or mixes precisions.
                _PLAIN.add(module)
        return attempt(fast=False).to(images.dtype)


def _checked(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    if not (isinstance(images, Tensor) and images.ndim == 4 and images.is_floating_point()):
        raise InputError("images must be a tensor of floats, [N, C, H, W]")
    labels = torch.as_tensor(labels, device=images.device).clone()
    if labels.shape != images.shape[:1] or labels.is_floating_point() or len(labels) == 0:
        raise InputError(f"labels must be {len(images)} class numbers, one for each image")
    low, high = torch.stack(images.detach().aminmax()).tolist()
    if not -1e-4 <= low <= high <= 1 + 1e-4:
        raise InputError(
            f"images run from {low:g} to {high:g}: give them in 0 to 1, and normalise inside the "
            "module, since the radius is in those units"
        )
    return images.detach().float().clamp(0, 1), labels.long()
