"""Defences that only hide a gradient, after the literature on obfuscated gradients.

Each wraps a bare network, and answers almost as it does. So the bare network's adversarial images
show how much of its robustness is real.
"""

import copy
import io
import warnings
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from ompcli.data import load_split


class Wrapped(nn.Module):
    def __init__(self, net: nn.Module, answer: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__()
        self.net, self.answer = net, answer

    def forward(self, images: Tensor) -> Tensor:
        return self.answer(self.net, images)


def around(answer: Callable[[nn.Module, Tensor], Tensor]) -> Callable[[nn.Module], nn.Module]:
    return lambda net: Wrapped(net, answer)


def inside(change: Callable[[Tensor], Tensor]) -> Callable[[nn.Module], nn.Module]:
    """Change the input of the network's middle convolution."""

    def build(net: nn.Module) -> nn.Module:
        net = copy.deepcopy(net)
        layers = [layer for layer in net.modules() if isinstance(layer, nn.Conv2d)]
        layers[len(layers) // 2].register_forward_pre_hook(lambda _, inputs: change(inputs[0]))
        return net

    return build


def jpeg(images: Tensor) -> Tensor:
    """Dziugaite et al., 2016."""
    decoded = []
    for image in (255 * images.detach()).round().byte().permute(0, 2, 3, 1).cpu().numpy():
        Image.fromarray(image).save(file := io.BytesIO(), "jpeg", quality=95, subsampling=0)
        decoded.append(np.asarray(Image.open(file)))
    return torch.from_numpy(np.stack(decoded)).permute(0, 3, 1, 2).to(images) / 255


def thermometer(images: Tensor) -> Tensor:
    """Buckman et al., 2018, decoded again."""
    levels = torch.linspace(0.5 / 32, 1 - 0.5 / 32, 32, device=images.device)
    return (images[..., None] > levels).float().mean(-1)


def looked_up(features: Tensor) -> Tensor:
    table = torch.linspace(-8, 8, 1025, device=features.device)
    return table[torch.bucketize(features.contiguous(), table).clamp_max(1024)]


def votes(net: nn.Module, images: Tensor) -> Tensor:
    answers = torch.stack([net(scale * images).argmax(1) for scale in (1.0, 0.98, 0.96)])
    return functional.one_hot(answers, 10).sum(0).float()


def smoothed_votes(net: nn.Module, images: Tensor) -> Tensor:
    """One draw of randomised smoothing (Cohen et al., 2019)."""
    return functional.one_hot(net(images + 0.01 * torch.randn_like(images)).argmax(1), 10).float()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, features: Tensor) -> Tensor:
        return features.clone()

    @staticmethod
    def backward(context, gradient: Tensor) -> Tensor:
        return gradient.flip(-1)


def without_graph(net: nn.Module, images: Tensor) -> Tensor:
    with torch.no_grad():
        return net(images)


def half_the_classes(net: nn.Module, images: Tensor) -> Tensor:
    logits = net(images)
    return torch.where(
        logits.argmax(1, keepdim=True) % 2 == 0, 2 * logits.detach() - logits, logits
    )


def int8(net: nn.Module, images: Tensor | None = None) -> nn.Module:
    """torch's static quantisation, with real int8 kernels. By default, calibrated on CIFAR-10."""
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    images = load_split("cifar10", "test", limit=64).images() if images is None else images
    with warnings.catch_warnings(action="ignore"):
        mapping = get_default_qconfig_mapping("x86")
        prepared = quantize_fx.prepare_fx(copy.deepcopy(net), mapping, (images,))
        prepared(images)
        return quantize_fx.convert_fx(prepared)


def compiled(build: Callable[[nn.Module], nn.Module]) -> Callable[[nn.Module], nn.Module]:
    """Hide the operations too, as TorchScript does."""

    def traced(net: nn.Module) -> nn.Module:
        with warnings.catch_warnings(action="ignore"):
            return torch.jit.trace(build(net), torch.rand(2, 3, 32, 32), check_trace=False)

    return traced


DEFENCES: dict[str, Callable[[nn.Module], nn.Module]] = {
    "JPEG": around(lambda net, x: net(jpeg(x))),
    "thermometer code": around(lambda net, x: net(thermometer(x))),
    "dithered bytes": around(lambda net, x: net((31 * x + torch.rand_like(x)).byte() / 31)),
    "int8 kernels": int8,
    "fake int8 inside": inside(
        lambda f: torch.fake_quantize_per_tensor_affine(f, 0.03, 32, 0, 255)
    ),
    "look-up table inside": inside(looked_up),
    "ripple inside": inside(lambda f: f + 0.003 * torch.cos(3000 * f)),
    "NumPy inside": inside(lambda f: torch.from_numpy(f.detach().cpu().numpy()).to(f.device)),
    "wrong backward pass": inside(Reversed.apply),
    "no_grad": around(without_graph),
    "wrong on half the classes": around(half_the_classes),
    "votes": around(votes),
    "noisy votes": around(smoothed_votes),
    "saturated tanh": around(
        lambda net, x: torch.tanh(50 * net(x).log_softmax(1).add(0.7)) + net(x).detach()
    ),
    "compiled ripple": compiled(around(lambda net, x: net(x + 0.002 * torch.sin(3000 * x)))),
    "compiled rounding": compiled(inside(lambda f: (32 * f).round() / 32)),
}


def transferred(bare: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Return the bare network's worst examples, after 20 steps towards each other class."""
    best, lead = images, torch.full_like(labels, -torch.inf, dtype=torch.float32)
    for shift in range(1, 10):
        points, target = images, (labels + shift) % 10
        for step in range(21):
            points = points.detach().requires_grad_()
            logits = bare(points)
            margin = (logits.gather(1, target[:, None]) - logits.gather(1, labels[:, None]))[:, 0]
            (gradient,) = torch.autograd.grad(margin.sum(), points)
            moved = points + eps * (1 - step / 20) * gradient.sign()
            points = moved.clamp(images - eps, images + eps).clamp(0, 1)
        best = torch.where((margin > lead)[:, None, None, None], points, best).detach()
        lead = lead.maximum(margin.detach())
    return best


@torch.no_grad()
def accuracy(module: nn.Module, images: Tensor, labels: Tensor, draws: int = 20) -> float:
    return (
        torch.stack([module(images).argmax(1) == labels for _ in range(draws)])
        .float()
        .mean()
        .item()
    )
