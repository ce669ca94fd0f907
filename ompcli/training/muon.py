"""Muon (Jordan et al., 2024) for convolutions that a BatchNorm follows.

torch's own takes matrices one at a time, at a rate that a CUDA graph cannot change.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_STEPS = 4
_TINY = 1e-20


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
            # Views in the order of channels-last memory, which are stacked and written at once.
            views = [weight.permute(0, 2, 3, 1) for weight in group["params"]]
            weights = torch.stack(views).flatten(2)
            gradients = torch.stack([w.grad.permute(0, 2, 3, 1) for w in group["params"]]).flatten(
                2
            )
            state = self.state[group["params"][0]]
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            state["momentum"].lerp_(gradients, 1 - self._momentum)
            ahead = gradients.lerp_(state["momentum"], self._momentum)
            update = orthogonalised(ahead, self._precision).float()
            length = _length(weights)
            weights.addcmul_(update, group["lr"] * length / _length(update), value=-1)
            weights *= length / _length(weights)
            torch._foreach_copy_(views, weights.view(-1, *views[0].shape).unbind())


def orthogonalised(matrices: Tensor, precision: torch.dtype) -> Tensor:
    """Return the matrices with their singular values brought near 1, by Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT, precision).mT
    x = (matrices / _length(matrices)).to(precision)
    if precision == torch.float32:
        return _all_steps(x @ x.mT) @ x
    for _ in range(_STEPS):  # bfloat16 is too coarse to carry the Gram matrix from step to step.
        x = x.baddbmm(_higher_terms(x @ x.mT), x, beta=_LINEAR)
    return x


def _all_steps(gram: Tensor) -> Tensor:
    """Return the product of the steps' factors, which are square: far less work than wide ones."""
    product = factor = _factor(gram)
    for _ in range(_STEPS - 1):
        gram = factor @ gram @ factor
        factor = _factor(gram)
        product = factor @ product
    return product


def _factor(gram: Tensor) -> Tensor:
    return _higher_terms(gram) + _LINEAR * torch.eye(gram.shape[1], device=gram.device)


def _higher_terms(gram: Tensor) -> Tensor:
    return gram.baddbmm(gram, gram, beta=_CUBIC, alpha=_QUINTIC)


def _length(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp_min(_TINY)
