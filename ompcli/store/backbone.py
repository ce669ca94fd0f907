"""Someone else's classifier as the layers that ompcli trains: a backbone, then a linear layer."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ompcli.archs.layers import Classifier, Normalise
from ompcli.core.errors import InputError
from ompcli.core.specs import Preprocessing
from ompcli.store.adapter import adapted
from ompcli.store.logits import logits_in

_HEADS = (nn.Linear, nn.Conv1d, nn.Conv2d)
_SMALLEST_PROBABILITY = 1e-30


class _AnyLayout(TorchFunctionMode):
    """Lets `view` copy a tensor that channels-last memory keeps it from viewing."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.view and not kwargs and not isinstance(args[-1], torch.dtype):
            func = Tensor.reshape
        return func(*args, **(kwargs or {}))


class Backbone(nn.Module):
    """Gives the input of a network's linear head, or the logits of a network that has none."""

    def __init__(self, network: nn.Module, images: Tensor) -> None:
        """Take a network in evaluation mode, and some images as it takes them."""
        super().__init__()
        classifier, self.classes = adapted(network, images)
        with torch.no_grad():
            self.head = _linear_head(network, images)
            """The name of the head in the network."""
            scores = classifier(images.clone())
        self._takes_log = bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-4).all())
        self.module = network if self.head else classifier
        self._network = (network,)
        if self.head:
            network.get_submodule(self.head).requires_grad_(False)

    @property
    def network(self) -> nn.Module:
        return self._network[0]

    def forward(self, images: Tensor) -> Tensor:
        # A `squeeze` would take the axis of a batch of one.
        if not torch.compiler.is_exporting() and len(images) == 1:
            return self(torch.cat([images, images]))[:1]
        images = images.clone()  # The network may change its input.
        if not self.head:
            with _AnyLayout():
                scores = self.module(images)
            return scores.clamp_min(_SMALLEST_PROBABILITY).log() if self._takes_log else scores
        taken: list[Tensor] = []
        head = self.module.get_submodule(self.head)
        with head.register_forward_pre_hook(lambda _, x: taken.append(x[0])), _AnyLayout():
            self.module(images)
        if not taken:
            raise InputError(f"in training, the network does not call {self.head}: make it do so")
        return taken[-1].reshape(images.shape[0], -1)

    def classifier(self) -> Classifier:
        """Return the layer after which the features are the network's logits."""
        if not self.head:
            identity = Classifier(self.classes, self.classes, bias=False).requires_grad_(False)
            nn.init.eye_(identity.weight)
            return identity
        head: Any = self.network.get_submodule(self.head)
        classifier = Classifier(head.in_features, self.classes, bias=head.bias is not None)
        with torch.no_grad():
            for name, own in classifier.named_parameters():
                value = head.get_parameter(name)
                own.copy_(torch.cat([-value, value]) / 2 if len(value) == 1 else value)
        return classifier

    @torch.no_grad()
    def joined(self, classifier: nn.Module) -> nn.Module:
        """Return a copy of the network, on the CPU, with the classifier's weights in its head."""
        network = self.plain_copy().network
        trained = dict(classifier.named_parameters())
        for name, own in network.get_submodule(self.head).named_parameters() if self.head else ():
            value = trained.get(name, torch.zeros(self.classes))  # A path has no bias.
            own.copy_(value[1:] - value[:1] if len(own) == 1 else value)
        return network

    def plain_copy(self) -> Self:
        """Return a copy on the CPU, in evaluation mode and in torch's usual layout."""
        own = copy.deepcopy(self).cpu().eval()
        for tensor in (*own.parameters(), *own.buffers()):
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
        return own

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # A network may keep an activation, which torch copies only if it is a leaf.
        for layer in self.modules():
            for value in vars(layer).values():
                items = value.values() if isinstance(value, dict) else value
                for item in items if isinstance(value, dict | list | tuple) else [value]:
                    if isinstance(item, Tensor) and not item.is_leaf:
                        memo[id(item)] = item.detach().clone()
        own = memo[id(self)] = type(self).__new__(type(self))
        own.__setstate__(copy.deepcopy(vars(self), memo))
        return own


def example(inputs: Preprocessing) -> Tensor:
    """Return two images of noise as a backbone gets them."""
    images = torch.rand(2, *inputs.shape, generator=torch.Generator().manual_seed(0))
    return Normalise(inputs.mean, inputs.std)(images) if inputs.mean else images


def replace_head(network: nn.Module, images: Tensor, classes: int) -> list[str]:
    """Give a network fresh output layers for this many classes, in place. Return their names."""
    with torch.no_grad():
        calls, width = _calls(network, images)
        layers = {name: each for name, each in network.named_modules() if isinstance(each, _HEADS)}
        wide = [name for name, layer in layers.items() if len(layer.weight) == width]
        last = [name for name in calls if name in wide][-1:]
        # Auxiliary and distillation heads are as wide as the last, and so may a hidden layer be.
        is_hidden = width == 1 or any(layer.weight.shape[1] == width for layer in layers.values())
        names = [
            name
            for name in wide
            if name in last or name not in calls or (not is_hidden and layers[name].weight.ndim < 3)
        ]
        with suppress(Exception):  # It is the user's own code.
            for name in names:
                _widen(layers[name], classes)
            if _calls(network, images)[1] == classes:
                return names
    raise InputError(
        f"the network gives {width} scores, the data has {classes} classes, and its head cannot "
        f"be replaced: build it for {classes} classes, as with --model-arg num_classes={classes}"
    )


def _widen(layer: Any, outputs: int) -> None:
    setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", outputs)
    layer.weight = nn.Parameter(layer.weight.new_empty(outputs, *layer.weight.shape[1:]))
    if layer.bias is not None:
        layer.bias = nn.Parameter(layer.bias.new_empty(outputs))
    layer.reset_parameters()


def _calls(network: nn.Module, images: Tensor) -> tuple[list[str], int]:
    """Return the names of the layers that could be a head, as they are called, and its width."""
    names = {layer: name for name, layer in network.named_modules() if isinstance(layer, _HEADS)}
    calls: list[str] = []
    hooks = [layer.register_forward_hook(lambda it, *_: calls.append(names[it])) for layer in names]
    try:
        return calls, _scores(network, images).shape[1]
    finally:
        for hook in hooks:
            hook.remove()


def _linear_head(network: nn.Module, images: Tensor) -> str:
    """Return the name of the linear layer that gives the network's logits, or an empty one."""
    calls, width = _calls(network, images)
    for name in reversed(calls):
        layer = network.get_submodule(name)
        is_plain = isinstance(layer, nn.Linear) and layer.state_dict().keys() <= {"weight", "bias"}
        is_candidate = is_plain and layer.out_features == width and calls.count(name) == 1
        if is_candidate and _gives_logits(layer, network, images):
            return name
    return ""


def _gives_logits(layer: Any, network: nn.Module, images: Tensor) -> bool:
    """Whether any output of a layer is the network's, or is so after a softmax or a sigmoid."""
    size = len(images), layer.out_features
    logits = 3 * torch.randn(size, generator=torch.Generator().manual_seed(0))

    def put_in(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not torch.allclose(output, functional.linear(inputs[0], layer.weight, layer.bias)):
            raise ValueError("it is a subclass that does more")
        return logits.clone().view_as(output)

    with suppress(Exception), layer.register_forward_hook(put_in):  # It is the user's own code.
        found = _scores(network, images)
        ends = [logits.sigmoid()] if size[1] == 1 else [logits.softmax(1), logits.log_softmax(1)]
        return any(torch.allclose(found, end, atol=1e-5) for end in (logits, *ends))
    return False


def _scores(network: nn.Module, images: Tensor) -> Tensor:
    return logits_in(network(images.clone()), len(images), network)
