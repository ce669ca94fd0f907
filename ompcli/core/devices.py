"""Choosing a device, and the precision to use on it."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ompcli.core import distributed
from ompcli.core.errors import InputError, unknown

# torch 2.9.0 warns of the older TF32 switches, which `exact_float32` must set too.
warnings.filterwarnings("ignore", "Please use the new API settings to control TF32")

_HALVINGS = (0, 1, 2, 3, 5, 7)

with_gradients = torch.inference_mode(False)
"""Decorates a function. In its caller's inference mode, its tensors could not enter a gradient."""


def pick_device(name: str) -> torch.device:
    """Return the device, and make a GPU the current one. Under torchrun each rank has its own."""
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,2})?", name):
        raise unknown("--device", name, ["auto", "cpu", "cuda", "cuda:N", "mps"])
    if name == "mps":
        if not torch.backends.mps.is_available():
            raise InputError("--device mps needs an Apple GPU, and torch finds none: drop it")
        return torch.device("mps")
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if count == 0 and name in ("auto", "cpu"):
        return torch.device("cpu")
    if count == 0:
        raise InputError(f"--device {name} needs a GPU, and torch finds none: use --device cpu")
    index = int(name.partition(":")[2]) if ":" in name else distributed.local_rank()
    if index is None:
        return torch.device("cuda")
    if index >= count:
        raise InputError(f"there is no cuda:{index}: choose from cuda:0 to cuda:{count - 1}")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def device_name(device: torch.device) -> str:
    """Return what tells this device's arithmetic from another's."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple GPU"
    return f"CPU, {torch.backends.cpu.get_cpu_capability()}{', bfloat16' * has_bfloat16(device)}"


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulated, it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    has_mkldnn = device.type == "cpu" and torch.backends.mkldnn.is_available()
    return has_mkldnn and torch.cpu._is_avx512_bf16_supported()


def precise(values: torch.Tensor) -> torch.Tensor:
    """Return the values in float64, or in float32 on Apple's GPUs, which have nothing wider."""
    return values.float() if values.is_mps else values.double()


def mixed_precision(device: torch.device, enabled: bool) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


@contextmanager
def exact_float32() -> Iterator[None]:
    """Turn TF32 off: by default a GPU convolves float32 with a mantissa of 10 bits.

    torch has older and newer switches for it, and whatever reads them raises if they disagree.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn
    switches = (cudnn.conv, cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul)
    before = [switch.fp32_precision for switch in switches]
    matmul = {"tf32": "medium" if before[3] == "bf16" else "high"}.get(before[2], "highest")
    try:
        cudnn.allow_tf32 = False
        torch.set_float32_matmul_precision("highest")
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield
    finally:
        cudnn.allow_tf32 = before[0] == "tf32"
        torch.set_float32_matmul_precision(matmul)
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision


@contextmanager
def timed_kernels() -> Iterator[None]:
    """Let cuDNN time its kernels for each shape, which pays where a shape comes often."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def batch_size_for(device: torch.device, shape: tuple[int, ...], width: int | None = None) -> int:
    """Return a batch whose activations stay in a CPU's cache, or keep a GPU busy.

    `width` is the channels of the network's feature maps at full resolution, if that is known.
    """
    pixels = shape[-2] * shape[-1]
    if device.type == "cuda":
        fitting = 2**27 // (max(16, width or 16) * pixels)
        return min(4096, max(4, 2 ** fitting.bit_length() // 2))
    return max(4, 2**21 // ((width or 32) * pixels))


def padded_size(count: int, full: int) -> int:
    """Return the size that a GPU runs a batch at: a full batch, or one of five fractions of it.

    cuDNN plans each new shape for longer than it then computes, and a CUDA graph has one shape.
    """
    return min((size for size in (full >> n for n in _HALVINGS) if size >= count), default=count)
