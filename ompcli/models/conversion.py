"""An ONNX graph as a torch module, by onnx2pytorch."""

import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import torch
from onnx import GraphProto, ModelProto, numpy_helper
from onnx2pytorch import ConvertModel
from onnx2pytorch.operations import Clip
from torch import Tensor, nn

from ompcli.archs.layers import replace_layers
from ompcli.models.dequantising import expand_quantised, is_float32, skip_rounding, widen_floats
from ompcli.store.model import OnnxModel
from ompcli.store.nodes import constants, replace_all
from ompcli.store.runtime import NOISE, laid_out, simplify

# onnx2pytorch slices with a list, which is nothing that a user could mend.
warnings.filterwarnings("ignore", "Using a non-tuple sequence for multidimensional indexing")


class Converted(nn.Module):
    def __init__(self, model: OnnxModel, batch: int | None) -> None:
        """With `batch`, the size that the file is fixed at is taken out of its Reshape nodes."""
        super().__init__()
        proto, self._layout = onnx.load_from_string(model.graph), model.layout
        onnx.load_external_data_for_model(proto, str(model.file.parent))
        _keep_the_images_alone(proto)
        graph = proto.graph
        self.is_exact = is_float32(graph)
        del graph.value_info[:]
        graph.output[0].ClearField("type")
        widen_floats(graph)
        expand_quantised(graph)
        if batch:
            _free_batch(graph, batch)
        with TemporaryDirectory() as scratch:
            simplify(proto.SerializeToString(), file := Path(scratch, "simple.onnx"))
            proto = onnx.load(file)
        skip_rounding(proto.graph)
        for node in proto.graph.node:  # onnx2pytorch does not know this one, which is 0 by default.
            usual = [a for a in node.attribute if a.name != "training_mode" or a.i]
            replace_all(node.attribute, usual)
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            self.graph = ConvertModel(proto)
        if not self.is_exact:
            replace_layers(self.graph, Clip, _faster_clip)
        # Its account of which tensors to free is copied at every call, and autograd holds them.
        self.graph.needed_by = {}
        del proto.graph.initializer[:]

    def forward(self, images: Tensor) -> Tensor:
        return self.graph(laid_out(images, self._layout))


def _faster_clip(clip: Clip) -> nn.Module:
    """Hardtanh's backward pass is one kernel where clamp's is four, and int8 clips every tensor."""
    is_range = clip.min is not None and clip.max is not None and clip.min < clip.max
    return nn.Hardtanh(clip.min, clip.max) if is_range else clip


def _keep_the_images_alone(proto: ModelProto) -> None:
    """Leave one input. Old graphs list their weights too, which then count as variables."""
    graph, proto.ir_version = proto.graph, max(proto.ir_version, 4)
    for noise in (value for value in graph.input if value.name == NOISE):
        zeros = np.zeros((1, noise.type.tensor_type.shape.dim[1].dim_value), np.float32)
        graph.initializer.append(numpy_helper.from_array(zeros, NOISE))
    weights = {tensor.name for tensor in graph.initializer}
    replace_all(graph.input, (value for value in graph.input if value.name not in weights))


def _free_batch(graph: GraphProto, batch: int) -> None:
    """Take each Reshape to `batch` rows for one that keeps the batch. The result is checked."""
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    held = constants(graph)
    for place, node in enumerate(graph.node):
        if node.op_type == "Reshape" and node.input[0] not in held and node.input[-1] in held:
            shape = numpy_helper.to_array(held[node.input[1]]).copy()
            if shape[:1].tolist() == [batch]:
                shape[0] = 0 if -1 in shape else -1
                node.input[1] = f"ompcli_batch{place}"
                del node.attribute[:]  # Without allowzero, a 0 copies the input's size.
                graph.initializer.append(numpy_helper.from_array(shape, node.input[1]))
