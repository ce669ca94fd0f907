"""BPDA (Athalye, Carlini and Wagner, 2018): a model's own answers, with a gradient put in by us.

The module runs untouched. Beside it, each operation on the image is repeated on a differentiable
twin of its inputs, with the derivatives of `derivatives`. Rounding, int8, `detach`, `no_grad` and a
custom backward pass then hide nothing, wherever in the network they are.
"""

import copy
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ompcli.attacks import derivatives
from ompcli.attacks.derivatives import Derivative, quantised
from ompcli.models.attacked import AttackedModel
from ompcli.models.logits import LARGEST, spread

_WITH_WEIGHTS = ("conv2d", "linear", "matmul", "addmm", "mm")
_IN_PLACE = re.compile(r"[a-z]\w*_")
_SOFTNESS = (10.0, 4.0, 20.0)
_NOISY_COPIES = 4
_AGREEMENT = 0.7
"""An inner tensor holds logits if it gives the model's answer on this share of the images."""


@dataclass(frozen=True)
class Approximation:
    """Where the backward pass departs from the model's."""

    derivatives: Mapping[str, Derivative]
    skip_input: bool = False
    """Whatever is done to an image before a layer with weights has slope 1."""
    inner_logits: bool = False
    """Logits inside the network are attacked, and not the one-hot row or the votes made of them."""
    input_noise: float = 0.0
    """The gradient is instead the model's own, averaged over copies with this much noise."""


def approximated(model: AttackedModel, how: Approximation, images: Tensor) -> AttackedModel | None:
    """Return the model with this backward pass, or None if it has no inner logits to offer.

    `images` should be of several classes.
    """
    module = _Approximated(model.module, how)
    if not how.inner_logits:
        return replace(model, module=module)
    layout = torch.channels_last if model.channels_last else torch.contiguous_format
    found = module.find_logits(images.clone(memory_format=layout))
    return replace(model, module=module, probabilities=False) if found else None


def softened(model: AttackedModel, variant: int) -> AttackedModel:
    """Return a model, or its approximation, with one of a few degrees of softened activations."""
    soft = derivatives.softened(_SOFTNESS[variant % len(_SOFTNESS)])
    if not isinstance(model.module, _Approximated):
        return replace(model, module=_Approximated(model.module, Approximation(soft)))
    module = copy.copy(model.module)
    module.how = replace(module.how, derivatives=soft)
    return replace(model, module=module)


def can_soften(model: AttackedModel, images: Tensor) -> bool:
    """Whether `softened` gives the model a gradient. A compiled one hides its operations."""
    with suppress(Exception), torch.enable_grad():  # It is the user's own code.
        points = images.clone().requires_grad_()
        torch.autograd.grad(softened(model, 0).query(points).sum(), points)
        return True
    return False


class _Approximated(nn.Module):
    def __init__(self, module: nn.Module, how: Approximation) -> None:
        super().__init__()
        self.module, self.how = module, how
        self._classes = 0
        self._logits: list[int] = []
        """Which of the class-sized tensors are logits, counted in the order in which they arise."""

    def find_logits(self, images: Tensor) -> bool:
        with torch.no_grad():
            output = self.module(images.clone())
        self._classes = output.shape[-1]
        output, twins = self._run(images)
        self._logits = [
            place
            for place, logits in enumerate(twins.class_sized)
            if output.ndim == 2
            and (logits.argmax(1) == output.argmax(1)).float().mean() >= _AGREEMENT
        ]
        return bool(self._logits)

    def forward(self, images: Tensor) -> Tensor:
        if not (images.requires_grad or self._logits):
            return self.module(images)
        if noise := self.how.input_noise:
            copies = (images + noise * torch.randn_like(images) for _ in range(_NOISY_COPIES))
            mean = torch.stack([self.module(each.clamp(0, 1)) for each in copies]).mean(0)
            return _pinned(mean, self.module(images.detach()))
        output, twins = self._run(images)
        inner = [z for place, z in enumerate(twins.class_sized) if place in self._logits]
        if inner:
            return _with_answers(torch.stack(inner).float().mean(0), output.argmax(1))
        twin = twins.of(output)
        return output if twin is None else _pinned(twin, output)

    def _run(self, images: Tensor) -> tuple[Tensor, "_Twins"]:
        real = images.detach().clone()
        twins = _Twins(real, images, self.how, self._classes)
        with torch.no_grad(), twins:
            return self.module(real), twins


class _Twins(TorchFunctionMode):
    """Keeps a differentiable float twin of every tensor that is computed from the images."""

    def __init__(self, real: Tensor, images: Tensor, how: Approximation, classes: int) -> None:
        super().__init__()
        self._images, self._how, self._classes = images, how, classes
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}
        """By the real tensor's id. That tensor is held too, so that its id is not used again."""
        self.class_sized: list[Tensor] = []
        """The twins [batch, classes] that are not just functions of others of that shape."""
        self._latest: dict[torch.Size, Tensor] = {}
        self._keep(real, images.clone())

    def of(self, real: Tensor) -> Tensor | None:
        return self._twins.get(id(real), (None, None))[1]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = _name(func), kwargs or {}
        if name.startswith(_WITH_WEIGHTS) and args and isinstance(args[0], Tensor):
            self._reconnect(args[0])
        inputs = [x for x in _tensors([args, [*kwargs.values()]]) if id(x) in self._twins]
        if not inputs or name.endswith("_like"):
            return func(*args, **kwargs)
        in_place = name == "setitem" or _IN_PLACE.fullmatch(getattr(func, "__name__", ""))
        if in_place and id(args[0]) not in self._twins:
            self._keep(args[0], args[0].to(torch.float32, copy=True))
        result = func(*args, **kwargs)
        if (outputs := _tensors(result)) or name == "setitem":
            with torch.enable_grad():
                twins = _tensors(self._repeat(func, name, args, kwargs, result))
            for real, twin in zip(outputs, twins, strict=False):
                if twin.is_floating_point():
                    self._keep(real, twin)
                    self._watch(name, inputs, twin)
        return result

    def _repeat(self, func: Any, name: str, args: Any, kwargs: Any, result: Any) -> Any:
        """Return the operation's result on the twins, or None if it has no differentiable form."""

        def twin(value: Any, indices: bool = True) -> Any:
            if type(value) in (list, tuple):
                return type(value)(twin(each, indices) for each in value)
            if not isinstance(value, Tensor):
                return value
            if value.is_quantized:
                return self._twins.get(id(value), (None, value.dequantize()))[1]
            is_taken = indices or value.is_floating_point()
            return self._twins.get(id(value), (None, value))[1] if is_taken else value

        with suppress(RuntimeError, TypeError, IndexError):
            every, keywords = twin(args), {key: twin(value) for key, value in kwargs.items()}
            if getattr(func, "_qualified_op_name", "").startswith("quantized::"):
                return _pinned(quantised(name, *every, *keywords.values()), result)
            if name in self._how.derivatives:
                return _pinned(self._how.derivatives[name](*every, **keywords), result)
            return func(*every, **keywords)
        with suppress(RuntimeError, TypeError, IndexError):  # An index or a mask must stay one.
            return func(*twin(args, False), **{k: twin(v, False) for k, v in kwargs.items()})
        return None

    def _reconnect(self, features: Tensor) -> None:
        """Join a layer's input to the images, or across a gap such as NumPy or a look-up table."""
        images = self._images
        with torch.enable_grad():
            if self._how.skip_input and features.shape in (images.shape, images.flatten(1).shape):
                self._keep(features, _pinned(images.reshape(features.shape), features))
            elif id(features) not in self._twins and features.shape in self._latest:
                self._keep(features, _pinned(self._latest[features.shape], features))

    def _keep(self, real: Tensor, twin: Tensor) -> None:
        self._twins[id(real)], self._latest[twin.shape] = (real, twin), twin

    def _watch(self, name: str, inputs: list[Tensor], twin: Tensor) -> None:
        shape = (len(self._images), self._classes)
        is_new = name.startswith(_WITH_WEIGHTS) or all(x.shape != shape for x in inputs)
        if twin.shape == shape and is_new:
            with torch.enable_grad():
                self.class_sized.append(twin.clone())


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, Tensor) else []


def _name(func: Any) -> str:
    """Return one name for an operation's function, method, operator and in-place forms."""
    name = getattr(func, "__name__", "")
    return (func.__self__.__name__ if name == "__get__" else name).strip("_")


def _pinned(twin: Tensor, real: Tensor) -> Tensor:
    """Return the real values, with the twin's gradient."""
    values = real.dequantize() if real.is_quantized else real
    values = values if values.is_floating_point() else values.float()
    return values + (twin - twin.detach()).to(values.dtype).nan_to_num()


def _with_answers(logits: Tensor, answers: Tensor) -> Tensor:
    """Lift the model's own answer just above the other logits, wherever it is not the largest."""
    fixed = logits.detach().clamp(-LARGEST, LARGEST)
    behind = fixed.amax(1, keepdim=True) - fixed.gather(1, answers[:, None])
    scale = spread(fixed).clamp_min(1e-12)
    lift = (behind + 1e-3 * scale / (1 + behind / scale)) * (behind > 0)
    return logits.scatter_add(1, answers[:, None], lift)
