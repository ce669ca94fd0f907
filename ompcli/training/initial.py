"""The network that a run starts from: fresh, someone else's, or that of --init."""

import torch
from torch import Tensor, nn

from ompcli.archs.layers import BACKBONE, CLASSIFIER, alternatives
from ompcli.archs.network import Network
from ompcli.core.errors import InputError
from ompcli.defences import build_network
from ompcli.training.plan import Plan


def first_network(plan: Plan) -> Network:
    pretrained = not (plan.init or plan.options["from_scratch"])
    net = build_network(plan.config, pretrained, plan.start.layers if plan.start else None)
    if plan.init:
        inherit(net, plan.init.net, classifier=plan.init.config.classes == plan.config.classes)
    return net


@torch.no_grad()
def inherit(net: Network, source: Network, *, classifier: bool) -> None:
    """Copy, layer by layer and path by path, every tensor that both networks have.

    A path with no counterpart keeps its fresh weights: copies of one path would be parallel, and
    the orthogonality penalty could only shrink them.
    """
    theirs = dict(source.layers.named_children())
    for name, layer in net.layers.named_children():
        if name not in theirs or (name == CLASSIFIER and not classifier):
            continue
        for new, old in zip(alternatives(layer), alternatives(theirs[name]), strict=False):
            tensors, trained = _tensors(new), _tensors(old)
            for key in tensors.keys() & trained.keys():
                tensor, value = tensors[key], trained[key]
                if key.endswith(("running_mean", "running_var")) and tensor.shape != value.shape:
                    value = torch.atleast_2d(value)[0].expand_as(tensor)
                if tensor.shape == value.shape:
                    tensor.copy_(value)
                elif name == BACKBONE:
                    raise InputError(
                        f"the --init model's {key} is for images of another size: "
                        "give the --image-size that it was trained with"
                    )


def _tensors(layer: nn.Module) -> dict[str, Tensor]:
    # A layer with noise on its weights holds the plain one.
    return {key.replace("wrapped.", ""): value for key, value in layer.state_dict().items()}
