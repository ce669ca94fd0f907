"""An ONNX file as a module: its answers are onnxruntime's, and its gradients a conversion's."""

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from ompcli.core.devices import exact_float32
from ompcli.core.errors import OmpError, first_line
from ompcli.models.attacked import AttackedModel
from ompcli.models.logits import are_close
from ompcli.models.modules import backpropagates, faster
from ompcli.store.adapter import any_batch, freeze_in_place
from ompcli.store.model import OnnxModel
from ompcli.store.runtime import OnnxModule

_SAME, _NEAR, _NEAR_IN_LOW_PRECISION = 2e-4, 0.02, 0.5
"""Shares of the logits' spread, by which a conversion may differ from the file."""


class ConversionError(OmpError):
    """A graph has no torch counterpart that gives its logits."""


class WithGradients(nn.Module):
    """The conversion runs only for a gradient, or for BPDA. Every other answer is the file's."""

    def __init__(self, file: nn.Module, conversion: AttackedModel, is_exact: bool) -> None:
        super().__init__()
        self.file, self.conversion, self.is_exact = file, conversion.module, is_exact
        self._layout = torch.channels_last if conversion.channels_last else torch.contiguous_format

    def forward(self, images: Tensor) -> Tensor:
        if not (images.requires_grad or has_torch_function((images,))):
            return self.file(images)
        logits = self.conversion(images.contiguous(memory_format=self._layout))
        if self.is_exact:
            return logits
        # The file's values, so that an attack goes on until the file is wrong. Through NumPy, the
        # difference is a constant even to BPDA.
        difference = (self.file(images.detach()) - logits).numpy(force=True)
        return logits + torch.from_numpy(difference).to(logits.device)


def with_gradients(model: OnnxModel, file: nn.Module, images: Tensor) -> WithGradients:
    """Return the file's module with a conversion that agrees with it on and near these images.

    Raises:
        ConversionError: There is none.
    """
    noise = torch.rand(images.shape, generator=torch.Generator().manual_seed(0)).to(images)
    images = model.before(torch.cat([images, images.lerp(noise, 0.2), noise[:1]]))
    expected = file(images)
    if model.batch and model.layout.startswith("N"):
        try:
            return _converted(model, file, images, expected, free=True)
        except ConversionError:  # The size is in more than its Reshape nodes.
            pass
    return _converted(model, file, images, expected, free=False)


def _converted(
    model: OnnxModel, file: nn.Module, images: Tensor, expected: Tensor, free: bool
) -> WithGradients:
    from ompcli.models.conversion import Converted  # Slow to import.

    try:
        with torch.no_grad(), exact_float32():
            converted = Converted(model, model.batch if free else None).to(images.device)
            batch = len(images) if free else model.batch
            module = any_batch(freeze_in_place(converted), images, batch)
            found = module(images.clone())
    except Exception as error:  # The converter raises whatever its operators do.
        raise ConversionError(f"it cannot be converted to torch ({first_line(error)})") from None
    limit = _NEAR if converted.is_exact else _NEAR_IN_LOW_PRECISION
    if not _agree(expected, found, limit) and (
        converted.is_exact or not _agree(_without_saturation(model, images), found, limit)
    ):
        raise ConversionError("its conversion to torch does not give onnxruntime's logits")
    conversion = AttackedModel(module, images.device, channels_last=False)
    if not backpropagates(conversion, images[:2]):
        raise ConversionError("its conversion to torch fails in the backward pass")
    is_exact = converted.is_exact and _agree(expected, found, _SAME)
    return WithGradients(file, faster(conversion, images), is_exact)


def _agree(expected: Tensor, found: Tensor, share: float) -> bool:
    if found.shape[1] == 1:  # A logit's spread is its distance from 0.
        expected, found = (torch.cat([logit, 0 * logit], 1) for logit in (expected, found))
    return found.shape == expected.shape and are_close(expected, found, share)


def _without_saturation(model: OnnxModel, images: Tensor) -> Tensor:
    """Return the logits that an int8 graph defines, which this CPU's usual kernels may not give."""
    file = OnnxModule(
        model.graph, images.device, file=model.file, layout=model.layout, exact_int8=True
    )
    return any_batch(file, images, model.batch)(images)
