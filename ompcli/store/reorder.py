"""A model that gives its logits in another order of the same classes."""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn

from ompcli.archs.layers import alternatives
from ompcli.archs.network import Network
from ompcli.data.classes import class_order
from ompcli.store.model import ForeignModel, Model, OnnxModel, TorchModel


class _Reorder(nn.Module):
    def __init__(self, order: list[int]) -> None:
        super().__init__()
        self.order = order

    def forward(self, logits: Tensor) -> Tensor:
        return logits[:, self.order]


def reordered(model: Model, like: Model) -> Model:
    """Return the model with its classes in the order of `like`'s."""
    order = class_order(model.config.classes, like.config.classes)
    assert order is not None
    if order == sorted(order):
        return model
    classes = tuple(model.config.classes[place] for place in order)
    model = replace(model, config=model.config.model_copy(update={"classes": classes}))
    if isinstance(model, ForeignModel):
        return replace(model, module=nn.Sequential(model.module, _Reorder(order)))
    if isinstance(model, OnnxModel):
        return replace(model, after=(*model.after, _Reorder(order)))
    assert isinstance(model, TorchModel)
    return replace(model, net=reordered_network(model.net, order))


def reordered_network(net: Network, order: list[int]) -> Network:
    """Return a copy whose class k is the network's `order[k]`."""
    net = copy.deepcopy(net)
    with torch.no_grad():
        for classifier in alternatives(net.layers[-1]):
            for tensor in classifier.state_dict().values():
                if tensor.shape[:1] == (len(order),):
                    tensor.copy_(tensor[order])
    return net
