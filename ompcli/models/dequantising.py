"""Rewrites a quantised or half-precision ONNX graph in float32, where it has gradients.

The weights keep their quantised values, and the activations their ranges. Only rounding is lost.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from ompcli.store.nodes import attributes, constants, prune, replace_all

_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_INTEGER_OPERATORS = ("ConvInteger", "MatMulInteger", "DynamicQuantizeLinear", "QGemm")
_BEFORE_RELU = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "BatchNormalization")


def is_float32(graph: GraphProto) -> bool:
    """Whether nothing is lost when the graph is rewritten."""
    kinds = {tensor.data_type for tensor in constants(graph).values()}
    kinds |= {attributes(node)["to"] for node in graph.node if node.op_type == "Cast"}
    return (
        not kinds & {TensorProto.FLOAT16, TensorProto.BFLOAT16}
        and not any("Quantize" in n.op_type or _is_quantised(n) for n in graph.node)
        and graph.input[0].type.tensor_type.elem_type in (TensorProto.FLOAT, TensorProto.DOUBLE)
    )


def widen_floats(graph: GraphProto) -> None:
    """Put every float tensor in float32."""
    held = [a.t for node in graph.node for a in node.attribute if a.HasField("t")]
    for tensor in (*graph.initializer, *held):
        if tensor.data_type in _OTHER_FLOATS:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for attribute in (a for node in graph.node if node.op_type == "Cast" for a in node.attribute):
        if attribute.name == "to" and attribute.i in _OTHER_FLOATS:
            attribute.i = TensorProto.FLOAT
    if graph.input[0].type.tensor_type.elem_type in _OTHER_FLOATS:
        graph.input[0].type.tensor_type.elem_type = TensorProto.FLOAT


def expand_quantised(graph: GraphProto) -> None:
    """Write each integer operator as a float one, between DequantizeLinear and QuantizeLinear."""
    new = _Nodes(graph)
    for node in graph.node:
        if _is_quantised(node):
            _expand(node, new)
        else:
            new.nodes.append(node)
    replace_all(graph.node, new.nodes)


def skip_rounding(graph: GraphProto) -> None:
    """Replace the quantisation of activations by its clipping. Weights must be folded first."""
    new, held = _Nodes(graph), constants(graph)
    sources: dict[tuple[str, float, float], tuple[str, float, float]] = {}
    sums = {node.output[0] for node in graph.node if node.op_type in _BEFORE_RELU}
    for node in graph.node:
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            new.nodes.append(node)
            continue
        (values, *rest), (out,) = filter(None, node.input), node.output
        step, point, *_ = *(numpy_helper.to_array(held[name]) for name in rest), np.uint8(0)
        scale, zero = float(step.item()), float(point.item())
        if node.op_type == "QuantizeLinear":
            low, high = float(np.iinfo(point.dtype).min), float(np.iinfo(point.dtype).max)
            if low == zero and values in sums:  # A quantiser folds a ReLU into such a range.
                values = new.add("Relu", values)
            # Saturation starts half a step beyond the last level. A clip at the level itself would
            # leave black and white pixels without a gradient.
            low, high = low - 0.5, high + 0.5
            levels = new.add("Add", new.add("Div", values, new.number(scale)), new.number(zero))
            new.add("Clip", levels, out=out, min=low, max=high)
            sources[out, scale, zero] = values, (low - zero) * scale, (high - zero) * scale
        elif (values, scale, zero) in sources:
            source, low, high = sources[values, scale, zero]
            new.add("Clip", source, out=out, min=low, max=high)
        else:
            new.add("Mul", new.add("Sub", values, new.number(zero)), new.number(scale), out=out)
    replace_all(graph.node, new.nodes)
    prune(graph)


class _Nodes:
    """The nodes that will replace a graph's."""

    def __init__(self, graph: GraphProto) -> None:
        self.nodes: list[NodeProto] = []
        self._graph, self._stem = graph, f"ompcli{len(graph.node)}_{len(graph.initializer)}"

    def add(self, operator: str, *inputs: str, out: str = "", **settings: Any) -> str:
        out = out or f"{self._stem}_node{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [out], **settings))
        return out

    def number(self, value: float) -> str:
        name = f"{self._stem}_number{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.array(value, np.float32), name))
        return name

    def floats(self, values: str) -> str:
        return self.add("Cast", values, to=TensorProto.FLOAT)

    def real(self, inputs: Sequence[str]) -> str:
        """Return the floats that some integers, their scale and their zero point stand for."""
        return self.add("DequantizeLinear", *filter(None, inputs))

    def weights(self, values: str, scale: str, zero: str, shape: Sequence[int]) -> str:
        """Return the same of constants, whose scale and zero point broadcast in this shape."""
        name = f"{self._stem}_shape{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.array(shape, np.int64), name))
        values = self.floats(values)
        if zero:
            values = self.add("Sub", values, self.add("Reshape", self.floats(zero), name))
        return self.add("Mul", values, self.add("Reshape", scale, name)) if scale else values


def _is_quantised(node: NodeProto) -> bool:
    return node.op_type.startswith("QLinear") or node.op_type in _INTEGER_OPERATORS


def _expand(node: NodeProto, new: _Nodes) -> None:
    inputs, out = [*node.input, *[""] * 9], node.output[0]
    settings = {k: v for k, v in attributes(node).items() if k not in ("channels_last", "opset")}
    operator = node.op_type.removeprefix("QLinear").removeprefix("Q").removesuffix("Integer")
    by_row = [-1, 1] if settings.get("transB") else [-1]
    shape = [-1, 1, 1, 1] if operator == "Conv" else by_row
    if operator == "DynamicQuantizeLinear":
        for source, name in zip(
            (inputs[0], new.number(1), new.number(0)), node.output, strict=True
        ):
            new.add("Identity", source, out=name)
        return
    if node.op_type.endswith("Integer"):
        left = new.weights(inputs[0], "", inputs[2], [])
        new.add(operator, left, new.weights(inputs[1], "", inputs[3], shape), out=out, **settings)
        return
    if operator in ("Conv", "Gemm", "MatMul"):
        operands = [new.real(inputs[:3]), new.weights(inputs[3], inputs[4], inputs[5], shape)]
        bias, output = (inputs[6], inputs[7:9]) if operator == "Gemm" else (inputs[8], inputs[6:8])
        if bias:
            operands.append(new.weights(bias, new.add("Mul", inputs[1], inputs[4]), "", [-1]))
    else:
        count = len(node.input)
        first = 2 if operator == "Concat" else 0
        operands = [new.real(inputs[n : n + 3]) for n in range(first, count - 2, 3)]
        output = inputs[:2] if first else inputs[3 * len(operands) :][:2]
    result = new.add(operator, *operands, **settings)
    new.add("QuantizeLinear" if output[0] else "Identity", result, *filter(None, output), out=out)
