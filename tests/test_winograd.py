"""Winograd's convolution, against torch's own in float64."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ompcli.core.winograd import Winograd, convolve


def features(*shape):
    drawn = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return drawn.contiguous(memory_format=torch.channels_last).requires_grad_()


@pytest.mark.parametrize("size", [(4, 4), (7, 7), (16, 16), (5, 14), (13, 4), (1, 2)])
def test_the_output_and_every_gradient_are_the_direct_sums(size):
    torch.manual_seed(0)
    layer, images = nn.Conv2d(24, 10, 3), features(3, 24, *size)
    inputs = (images, layer.weight, layer.bias)
    ours, exact = convolve(*inputs), torch.conv2d(*(x.double() for x in inputs), padding=1)
    upstream = torch.randn_like(ours)
    found = [ours, *torch.autograd.grad(ours, inputs, upstream)]
    expected = [exact, *torch.autograd.grad(exact, inputs, upstream.double())]
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() < 1e-5 * other.norm()
    assert all(each.is_contiguous(memory_format=torch.channels_last) for each in found[:2])


@pytest.mark.parametrize(
    "change",
    [
        {"stride": 2},
        {"padding": 0},
        {"dilation": 2},
        {"groups": 2},
        {"kernel_size": (3, 1)},
        {"padding_mode": "reflect"},
        {"out_channels": 8},
    ],
    ids=str,
)
def test_only_the_usual_wide_convolution_is_taken_over(change):
    usual = {"in_channels": 128, "out_channels": 128, "kernel_size": 3, "padding": 1}
    layer, other, images = nn.Conv2d(**usual), nn.Conv2d(**usual | change), features(16, 128, 8, 8)
    with Winograd():
        taken, left = layer(images), other(images)
    assert torch.equal(taken, convolve(images, layer.weight, layer.bias))
    assert torch.equal(left, other(images))


def test_a_module_keeps_its_layout_its_autocast_and_its_checkpointing():
    layer, images = nn.Conv2d(64, 64, 3, padding=1), features(16, 64, 8, 8)
    with Winograd():
        contiguous = layer(images.contiguous())
        checkpointed = checkpoint(layer, images, use_reentrant=False)
        with torch.autocast("cpu"):
            halved = layer(images)
    assert contiguous.is_contiguous()
    assert halved.dtype == torch.bfloat16
    (found,), (expected,) = (
        torch.autograd.grad(output.sum(), images) for output in (checkpointed, layer(images))
    )
    assert torch.equal(found, expected)
