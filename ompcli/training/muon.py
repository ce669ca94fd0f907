"""Muon (Jordan et al., 2024) for convolutions that a BatchNorm follows.

torch's own takes matrices one at a time, at a rate that a CUDA graph cannot change.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_STEPS = 4
_TINY = 1e-20
_CPU_PART = 2**21
"""The weights that a CPU steps at once. Larger temporaries are mapped afresh, page by page."""


class Muon(torch.optim.Optimizer):
    """Rotates each weight by `lr` radians, at a constant norm, along orthogonalised momentum.

    BatchNorm makes the norm irrelevant, so fixing it takes the place of weight decay.
    """

    def __init__(
        self, weights: Sequence[nn.Parameter], lr: Tensor, momentum: float, bfloat16: bool
    ) -> None:
        by_shape = defaultdict(list)
        for weight in weights:
            by_shape[weight.shape].append(weight)
        super().__init__([{"params": alike} for alike in by_shape.values()], {"lr": lr})
        self._momentum, self._precision = momentum, torch.bfloat16 if bfloat16 else torch.float32

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike = group["params"]
            first, state = alike[0], self.state[alike[0]]
            if not state:
                state["momentum"] = first.new_zeros(len(alike), len(first), first[0].numel())
            size = max(1, _CPU_PART // first.numel()) if first.is_cpu else len(alike)
            for start in range(0, len(alike), size):
                part = slice(start, start + size)
                self._rotate(alike[part], state["momentum"][part], group["lr"])

    def _rotate(self, alike: Sequence[Tensor], momentum: Tensor, lr: Tensor) -> None:
        # Views in the order of channels-last memory, which are stacked and written at once.
        views = [weight.permute(0, 2, 3, 1) for weight in alike]
        weights = torch.stack(views).flatten(2)
        gradients = torch.stack([cast(Tensor, w.grad).permute(0, 2, 3, 1) for w in alike])
        gradients = gradients.flatten(2)
        momentum.lerp_(gradients, 1 - self._momentum)
        update = orthogonalised(gradients.lerp_(momentum, self._momentum), self._precision).float()
        length = _length(weights)
        weights.addcmul_(update, lr * length / _length(update), value=-1)
        weights *= length / _length(weights)
        torch._foreach_copy_(views, weights.view(-1, *views[0].shape).unbind())


def orthogonalised(matrices: Tensor, precision: torch.dtype) -> Tensor:
    """Return the matrices with their singular values brought near 1, by Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT, precision).mT
    x = (matrices / _length(matrices)).to(precision)
    # bfloat16 is too coarse to carry the Gram matrix through more than two steps.
    at_once = _STEPS if precision == torch.float32 else 2
    for _ in range(_STEPS // at_once):
        x = _product_of_steps(x @ x.mT, at_once) @ x
    return x


def _product_of_steps(gram: Tensor, steps: int) -> Tensor:
    """Return the product of the steps' factors, which are square: far less work than wide ones."""
    product = factor = _factor(gram)
    for _ in range(steps - 1):
        gram = factor @ gram @ factor
        factor = _factor(gram)
        product = factor @ product
    return product


def _factor(gram: Tensor) -> Tensor:
    factor = gram.baddbmm(gram, gram, beta=_CUBIC, alpha=_QUINTIC)
    factor.diagonal(dim1=1, dim2=2).add_(_LINEAR)
    return factor


def _length(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp_min(_TINY)
