"""A frozen module as an ONNX graph."""

import json
import logging
import warnings

import onnx
import torch
from torch import nn

from ompcli.specs import ModelConfig

INPUT, OUTPUT = "images", "logits"
OPSET = 20


def to_onnx(module: nn.Module, config: ModelConfig, path: int | str | None) -> bytes:
    """Return one self-contained graph that takes any number of images."""
    example = torch.zeros(2, *config.preprocessing.shape)  # A batch of 1 would be baked in.
    # The exporter warns of its own internals. The result is checked against torch instead.
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                (example,),
                input_names=[INPUT],
                output_names=[OUTPUT],
                opset_version=OPSET,
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                dynamo=True,
                verbose=False,
            )
    finally:
        logging.disable(before)
    assert program is not None
    model = program.model_proto
    graph = model.graph
    # The exporter records stack traces, and with them the paths of this machine.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    facts = {
        "arch": config.arch,
        "classes": config.classes,
        "path": path,
        "preprocessing": config.preprocessing.model_dump(exclude={"mean", "std"}),
    }
    onnx.helper.set_model_props(model, {name: json.dumps(fact) for name, fact in facts.items()})
    return model.SerializeToString()
