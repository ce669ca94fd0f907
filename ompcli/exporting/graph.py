"""A frozen module as an ONNX graph."""

import io
import logging
import shutil
import warnings
from collections.abc import Sequence
from contextlib import redirect_stderr
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from ompcli.core.errors import InputError, OmpError, first_line
from ompcli.store.graphs import IMAGES, LOGITS
from ompcli.store.runtime import NOISE

OPSET = 20
_LARGEST = onnx.checker.MAXIMUM_PROTOBUF - 2**24
"""The bytes of weights that fit in one file, beside the nodes and the metadata."""


class WithNoise(nn.Module):
    """A noise-free classifier, and what a standard normal draw adds to its logits."""

    factor: Tensor

    def __init__(self, classifier: nn.Module, factor: Tensor) -> None:
        super().__init__()
        self.classifier = classifier
        self.register_buffer("factor", factor.T.contiguous())

    def forward(self, images: Tensor, noise: Tensor) -> Tensor:
        return self.classifier(images) + noise @ self.factor


def check_size(module: nn.Module, name: str, file: Path) -> None:
    """Refuse a module whose graph would fit neither in one ONNX file nor on the disk."""
    size = sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
    if size > _LARGEST:
        raise InputError(
            f"{name} has {size / 2**30:.2f} GB of weights, and an ONNX file holds 2 GB: export a "
            "smaller network, or one path and not the ensemble"
        )
    folder = next(place for place in file.absolute().parents if place.exists())
    if size > shutil.disk_usage(folder).free:
        raise OmpError(f"there is no room for the {size / 1e6:.1f} MB of {file}: free some space")


def to_onnx(module: nn.Module, inputs: Sequence[Tensor]) -> onnx.ModelProto:
    """Return one self-contained graph that takes any number of images, and their noise if given."""
    # A batch of 1 would be baked in.
    example = tuple(torch.zeros(2, *values.shape[1:]) for values in inputs)
    # The exporter warns of its own internals. The result is checked against torch instead.
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            program = torch.onnx.export(
                module.eval(),
                example,
                input_names=[IMAGES, NOISE][: len(inputs)],
                output_names=[LOGITS],
                opset_version=OPSET,
                dynamic_shapes=tuple({0: "batch"} for _ in inputs),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(
            f"torch cannot export this network ({first_line(error.__cause__ or error)}): write "
            "that step with tensor operations that ONNX has"
        ) from None
    finally:
        logging.disable(before)
    assert program is not None
    model = program.model_proto
    graph = model.graph
    # The exporter records stack traces, and with them the paths of this machine.
    for part in (
        graph,
        *graph.node,
        *graph.input,
        *graph.output,
        *graph.value_info,
        *graph.initializer,
    ):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    return model


def with_metadata(model: onnx.ModelProto, metadata: dict[str, str]) -> bytes:
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()
