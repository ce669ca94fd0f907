"""Useful derivatives for operations whose own are zero, missing or misleading.

Each function takes the operation's arguments, and returns a tensor whose gradient is to stand in
for the operation's. Its values do not matter.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Derivative = Callable[..., Tensor]


def _identity(values: Tensor, *_: Any, **__: Any) -> Tensor:
    return values


def _flat(values: Tensor, *_: Any, **__: Any) -> Tensor:
    """A periodic function has a mean slope of 0."""
    return 0 * values


def _scale(values: Tensor) -> Tensor:
    """Return each image's root mean square."""
    squares = values.detach().float().square()
    over = tuple(range(1, values.ndim))
    return (squares.mean(over, keepdim=True) if over else squares).sqrt().clamp_min(1e-12)


def _step(values: Tensor, *_: Any, **__: Any) -> Tensor:
    return torch.tanh(values / _scale(values)) / 2


def _where(condition: Tensor, chosen: Tensor | float, other: Tensor | float) -> Tensor:
    return condition * chosen + (1 - 1.0 * condition) * other


def _named(names: str, derivative: Derivative) -> dict[str, Derivative]:
    return dict.fromkeys(names.split(), derivative)


STRAIGHT_THROUGH: dict[str, Derivative] = {
    **_named("round floor ceil trunc fix detach data requires_grad dequantize", _identity),
    **_named("to type type_as bool byte char short int long half bfloat16 float double", _identity),
    **_named("quantize_per_tensor quantize_per_tensor_dynamic quantize_per_channel", _identity),
    **_named("fake_quantize_per_tensor_affine fake_quantize_per_channel_affine", _identity),
    **_named("fused_moving_avg_obs_fake_quant", _identity),
    **_named("floordiv floor_divide", lambda values, divisor: values / divisor),
    **_named("div divide", lambda values, divisor, **_: values / divisor),
    **_named("sin cos frac remainder fmod mod", _flat),
    **_named("sign sgn", lambda values: 2 * _step(values)),
    **_named("heaviside", _step),
    **_named("gt ge greater greater_equal", lambda left, right: _step(left - right)),
    **_named("lt le less less_equal", lambda left, right: _step(right - left)),
    "where": _where,
}
"""Steps get their mean slope (Bengio et al., 2013), and whatever cuts the graph joins it again."""


def _widened(function: Callable[..., Tensor]) -> Derivative:
    """Return a saturating function at a temperature that leaves typical inputs on its slope."""

    def widened(values: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        return function(values / (_scale(values) / 2).clamp_min(1), *arguments, **keywords)

    return widened


def softened(softness: float = 10.0) -> dict[str, Derivative]:
    """Saturated and dead units pass a gradient too, so that an attack can wake them.

    A ReLU's slope becomes sigmoid(softness x input / the layer's root mean square).
    """

    def relu(values: Tensor, *_: Any, **__: Any) -> Tensor:
        return values * torch.sigmoid(values.detach() * (softness / _scale(values)))

    return STRAIGHT_THROUGH | {
        **_named("relu relu6", relu),
        "sigmoid": _widened(torch.sigmoid),
        "tanh": _widened(torch.tanh),
        "softmax": _widened(functional.softmax),
    }


def quantised(name: str, features: Any, *rest: Any) -> Tensor:
    """Return the float counterpart of one of torch's int8 operations."""
    if name.startswith("conv2d") and "add" not in name:
        packed = rest[0]
        weight, bias = packed.unpack()
        layout = (packed.stride(), packed.padding(), packed.dilation(), packed.groups())
        result = functional.conv2d(features, weight.dequantize(), bias, *layout)
    elif name.startswith("linear"):
        unpack = "linear_unpack_fp16" if "fp16" in name else "linear_unpack"
        weight, bias = getattr(torch.ops.quantized, unpack)(rest[0])
        result = functional.linear(features, weight.dequantize(), bias)
    elif name.startswith(("add", "mul")):
        result = features + rest[0] if name.startswith("add") else features * rest[0]
    elif name.startswith("cat"):
        result = torch.cat(features, rest[0])
    elif name.startswith("batch_norm"):
        weight, bias, mean, variance, eps = rest[:5]
        result = functional.batch_norm(features, mean, variance, weight, bias, eps=eps)
    else:
        result = functional.hardswish(features) if name == "hardswish" else features
    return result.relu() if "_relu" in name else result
