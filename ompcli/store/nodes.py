"""Walks over the nodes of an ONNX graph."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto


def attributes(node: "NodeProto") -> dict[str, Any]:
    from onnx.helper import get_attribute_value  # onnx is slow to import.

    return {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}


def constants(graph: "GraphProto") -> dict[str, Any]:
    """Return the TensorProto of each initializer and Constant node, by name."""
    nodes = [node for node in graph.node if node.op_type == "Constant"]
    held = {n.output[0]: a.t for n in nodes for a in n.attribute if a.name == "value"}
    return held | {tensor.name: tensor for tensor in graph.initializer}


def replace_all(field: Any, values: Iterable[Any]) -> None:
    """Set a repeated field of a message."""
    values = list(values)
    del field[:]
    field.extend(values)


def prune(graph: "GraphProto") -> None:
    """Remove the nodes that no output depends on."""
    needed, kept = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(_reads(node))
            kept.append(node)
    replace_all(graph.node, reversed(kept))


def _reads(node: "NodeProto") -> Iterator[str]:
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)
