"""A model that gives its logits in another order of the same classes."""

import copy
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor, nn

from ompcli.archs.layers import alternatives
from ompcli.archs.network import Network
from ompcli.data.classes import class_order
from ompcli.store.model import ForeignModel, Model, OnnxModel, TorchModel


class _Reordered(nn.Module):
    def __init__(self, module: nn.Module, order: list[int]) -> None:
        super().__init__()
        self.module, self.order = module, order

    def forward(self, images: Tensor) -> Tensor:
        return self.module(images)[:, self.order]


def reordered(model: Model, like: Model, scratch: Path) -> Model:
    """Return the model with its classes in the order of `like`'s. A graph goes into `scratch`."""
    order = class_order(model.config.classes, like.config.classes)
    assert order is not None
    if order == sorted(order):
        return model
    classes = tuple(model.config.classes[place] for place in order)
    model = replace(model, config=model.config.model_copy(update={"classes": classes}))
    if isinstance(model, ForeignModel):
        return replace(model, module=_Reordered(model.module, order).eval())
    if isinstance(model, OnnxModel):
        return replace(model, file=_reordered_graph(model.file, order, scratch))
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


def _reordered_graph(file: Path, order: list[int], scratch: Path) -> Path:
    import onnx  # Only this kind of model pays for the import.

    model, name = onnx.load(file), uuid4().hex
    graph, logits = model.graph, model.graph.output[0]
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(order), f"{name}-order"))
    graph.node.append(
        onnx.helper.make_node("Gather", [logits.name, f"{name}-order"], [name], axis=1)
    )
    logits.name = name
    onnx.save(model, scratch / f"{name}.onnx")
    return scratch / f"{name}.onnx"
