"""Winograd's convolution F(4x4, 3x3) (Lavin and Gray, 2016), for a CPU in float32.

A 4x4 tile of the output is A^T [(G g G^T) * (B^T d B)] A, for the kernel g and the 6x6 tile d of
the input: 36 products where the direct sum takes 144. cuDNN has this algorithm, but torch's CPU
kernels do not. Here every step is a matrix product, so autograd gives the backward pass too.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ompcli.core.devices import with_gradients

_POINTS = (0, 1, -1, 0.5, -2)
"""Where the polynomials are evaluated, beside infinity. These round less than 0, ±1 and ±2."""
_TILE, _PATCH = 4, 6
_LONGEST_SIDE = 32


def faster_convolutions(device: torch.device, bfloat16: bool) -> AbstractContextManager[Any]:
    """Within this, any module's convolutions take Winograd's form where that is quicker.

    Shapes alone decide, never a timing, so that a run repeats bit for bit. The gain is measured on
    AVX2 only: elsewhere torch's matrix products may not keep up with its convolutions.
    """
    is_avx2 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2"
    return Winograd() if is_avx2 and not bfloat16 else nullcontext()


class Winograd(TorchFunctionMode):
    """Takes over the calls of `conv2d` with stride 1, padding 1, no dilation and one group."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_usual = func is torch.conv2d and args[3:] == ((1, 1), (1, 1), (1, 1), 1)
        if is_usual and _is_alike(*args[:2]) and _pays(*args[:2]):
            return convolve(*args[:3])
        return func(*args, **kwargs or {})


def _is_alike(features: Tensor, kernels: Tensor) -> bool:
    """Whether the calling module could not tell `convolve` from `conv2d`."""
    # Gradient checkpointing repeats a pass outside this mode, and expects the same operations.
    is_checkpointed = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    return (
        kernels.shape[2:] == (3, 3)
        and features.dtype == kernels.dtype == torch.float32
        and features.is_contiguous(memory_format=torch.channels_last)
        and not (is_checkpointed or torch.is_autocast_enabled("cpu"))
    )


def _pays(features: Tensor, kernels: Tensor) -> bool:
    """Whether the products that are saved outweigh the transforms of features and kernels."""
    count, _, height, width = features.shape
    side, channels = max(height, width), min(kernels.shape[:2])
    return (
        min(height, width) >= _TILE
        and side <= _LONGEST_SIDE
        and channels >= max(48, 4 * side)
        and count * width >= 32 * _TILE
    )


def convolve(features: Tensor, kernels: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return conv2d(features, kernels, bias, padding=1) for 3x3 kernels, in channels-last."""
    (count, channels, height, width), filters = features.shape, len(kernels)
    (rows_in, rows_out, of_kernels), (columns_in, columns_out, _) = map(_matrices, (height, width))
    weights = (of_kernels @ kernels.permute(2, 3, 0, 1).reshape(9, -1)).view(-1, filters, channels)

    if (features := features.view_as(features)).requires_grad:
        features.register_hook(_channels_last)  # In any other layout, BatchNorm's backward crawls.
    patches = rows_in @ features.permute(2, 3, 0, 1).reshape(height, -1)
    patches = _each(columns_in, patches.view(len(rows_in), width, -1))
    products = torch.bmm(patches.view(len(weights), -1, channels), weights.mT)
    tiles = _each(columns_out, products.view(len(rows_in), len(columns_in), -1))
    output = (rows_out @ tiles.flatten(1)).view(height, width, count, filters)

    output = output if bias is None else output + bias
    return _channels_last(output.permute(2, 3, 0, 1))


def _channels_last(features: Tensor) -> Tensor:
    return features.contiguous(memory_format=torch.channels_last)


def _each(matrix: Tensor, stack: Tensor) -> Tensor:
    """Return matrix @ stack. `matmul` would copy the stack, transposed, into one matrix."""
    return torch.bmm(matrix.expand(len(stack), -1, -1), stack)


@cache
@with_gradients
def _matrices(side: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return B^T and A^T for all the tiles along a side, and G ⊗ G for each row of tiles.

    B^T leaves out the columns that would meet the zero padding.
    """
    tiles = -(-side // _TILE)
    inward = torch.zeros(_PATCH, tiles, _TILE * tiles + 2, device="cpu")
    outward = torch.zeros(_TILE * tiles, _PATCH, tiles, device="cpu")
    for tile in range(tiles):
        start = _TILE * tile
        inward[:, tile, start : start + _PATCH] = _powers(_PATCH).inverse().T
        outward[start : start + _TILE, :, tile] = _powers(_TILE).T
    both = torch.kron(_powers(3), _powers(3)).float().view(_PATCH, 1, _PATCH, 9)
    return (
        inward[..., 1 : side + 1].flatten(0, 1).contiguous(),
        outward[:side].flatten(1),
        both.expand(-1, tiles, -1, -1).reshape(-1, 9),
    )


def _powers(terms: int) -> Tensor:
    """Return the matrix that evaluates a polynomial of so many terms at each point."""
    finite = [[point**power for power in range(terms)] for point in _POINTS]
    return torch.tensor([*finite, [0] * (terms - 1) + [1]], dtype=torch.float64, device="cpu")
