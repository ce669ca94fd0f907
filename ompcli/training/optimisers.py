"""Which optimiser trains which parameter."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, Optimizer

from ompcli.archs.layers import BACKBONE, layers_of
from ompcli.archs.network import Network
from ompcli.defences.base import Defence
from ompcli.training.lamb import Lamb
from ompcli.training.muon import Muon
from ompcli.training.recipes import Recipe

_OWN_RATES = {"adam": 0.01, "sgd": 0.1}
"""The peak rate for a defence's own parameters. SGD's is that of Learn2Perturb's authors."""


class Optimisers:
    """All of a run's optimisers. Their rates are tensors, so that a replayed step sees them."""

    def __init__(
        self, net: Network, defence: Defence, recipe: Recipe, steps: int, bfloat16: bool
    ) -> None:
        device = next(net.parameters()).device
        own = defence.own_parameters(net)
        relative: list[nn.Parameter] = []
        if recipe.optimiser == "muon":
            relative = _hidden_convolutions(net)
        elif recipe.optimiser == "lamb":
            relative = _hidden_weights(net, own)
        apart = {*own, *relative}
        rest = [p for p in net.parameters() if p.requires_grad and p not in apart]
        peaks = [recipe.lr, recipe.relative_rate(steps), _OWN_RATES[defence.own_optimiser]]
        self._peaks = torch.tensor(peaks, device=device)
        self._rates = self._peaks.clone()
        rate, relative_rate, own_rate = self._rates
        fused = device.type == "cuda"
        adam: dict[str, Any] = {"fused": fused, "capturable": fused}
        self.each: dict[str, Optimizer] = {}
        if recipe.optimiser in ("adam", "lamb"):
            decay = {"weight_decay": recipe.weight_decay, "decoupled_weight_decay": True}
            self.each["optimiser"] = Adam(rest, rate, **adam, **decay)  # type: ignore[arg-type]
        else:
            self.each["optimiser"] = SGD(
                rest,
                rate,
                recipe.momentum,
                weight_decay=recipe.weight_decay,
                nesterov=recipe.nesterov,
                fused=fused,
            )
        if relative and recipe.optimiser == "muon":
            self.each["muon"] = Muon(relative, relative_rate, recipe.momentum, bfloat16)
        elif relative:
            self.each["lamb"] = Lamb(relative, relative_rate, _before_batch_norm(net))
        if own and defence.own_optimiser == "adam":
            self.each["own"] = Adam(own, own_rate, **adam)
        elif own:
            self.each["own"] = SGD(own, own_rate, 0.9, nesterov=True, fused=fused)

    def set_rates(self, share: Tensor) -> None:
        """Set each rate to this share of its peak."""
        torch.mul(self._peaks, share, out=self._rates)

    def step(self) -> None:
        """Step the optimisers that the last loss reached, and clear the gradients."""
        for optimiser in self.each.values():
            parameters = [p for group in optimiser.param_groups for p in group["params"]]
            if all(parameter.grad is None for parameter in parameters):
                continue
            for parameter in parameters:
                # A path that sits a step out must still move by its momentum.
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
            optimiser.step()
            optimiser.zero_grad()

    def forget(self) -> None:
        """Clear the momentum, in place: a CUDA graph holds on to these tensors."""
        for optimiser in self.each.values():
            for state in optimiser.state.values():
                for value in state.values():
                    value.zero_()

    def state(self) -> dict[str, Any]:
        return {name: {"state": each.state_dict()["state"]} for name, each in self.each.items()}

    def restore(self, saved: dict[str, Any]) -> None:
        for name, optimiser in self.each.items():
            groups = optimiser.param_groups
            optimiser.load_state_dict(optimiser.state_dict() | {"state": saved[name]["state"]})
            optimiser.param_groups = groups  # Loading copies them, and with them the rate.


def _hidden_convolutions(net: Network) -> list[nn.Parameter]:
    """Return Muon's weights: every convolution but the first and the paths.

    The paths stay with SGD, since Muon would normalise their penalty's gradient, however small.
    """
    in_paths = {p for path in net.branch for p in path.parameters()}
    weights = [layer.get_parameter("weight") for layer in layers_of(net, nn.Conv2d)[1:]]
    return [weight for weight in weights if weight.requires_grad and weight not in in_paths]


def _hidden_weights(net: Network, own: list[nn.Parameter]) -> list[nn.Parameter]:
    """Return LAMB's weights: the matrices, kernels and embeddings before the classifier.

    A head that a defence puts on a backbone is fresh, and stays with AdamW as the classifier does.
    """
    hidden = getattr(net.layers, BACKBONE, net.layers[:-1])
    apart = {*own, *(p for path in net.branch for p in path.parameters())}
    return [
        weight
        for weight in hidden.parameters()
        if weight.requires_grad
        and weight not in apart
        and weight.squeeze().ndim > 1
        and weight.any()
    ]


def _before_batch_norm(net: Network) -> set[nn.Parameter]:
    """Return the parameters of each layer after which the next one to have any is a BatchNorm."""
    layers = [layer for layer in net.modules() if list(layer.parameters(recurse=False))]
    return {
        parameter
        for layer, after in itertools.pairwise(layers)
        if isinstance(after, nn.BatchNorm1d | nn.BatchNorm2d)
        for parameter in layer.parameters(recurse=False)
    }
