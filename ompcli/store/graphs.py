"""What an ONNX file says of itself."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ompcli.archs.layers import Normalise
from ompcli.core.errors import InputError
from ompcli.core.specs import ModelConfig, Preprocessing
from ompcli.data.classes import numbered_classes
from ompcli.data.named import NAMED
from ompcli.store.adapter import any_batch, gives_probability
from ompcli.store.forms import Given
from ompcli.store.inputs import Images
from ompcli.store.logits import choose_output
from ompcli.store.model import Model, OnnxModel, TorchModel
from ompcli.store.nodes import attributes, constants, prune, replace_all
from ompcli.store.runtime import NOISE, OnnxModule
from ompcli.store.weights import check_not_text

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, ValueInfoProto

IMAGES, LOGITS = "images", "logits"
_PREFIX = "ompcli."
_AFTER_LOGITS = ("Softmax", "Sigmoid", "ArgMax", "TopK", "ZipMap")
"""Operators that keep the order of the classes, and hide how near the next one is."""
_RESHAPING = ("Identity", "Cast", "Squeeze", "Unsqueeze", "Reshape", "Flatten")


def graph_metadata(
    model: Model, path: int | str | None, figures: Mapping[str, object]
) -> dict[str, str]:
    """Return the facts that an export carries, each as JSON. The graph normalises by itself."""
    config = model.config
    facts = {
        "arch": config.arch,
        "classes": config.classes,
        "data": config.data,
        "path": path,
        "preprocessing": config.preprocessing.before_the_network(),
        "training_files": model.training_files().model_dump(),
        "figures": figures,
    }
    if isinstance(model, TorchModel):
        facts["source"] = {"name": model.stem, "sha256": model.weights_hash()}
    return {_PREFIX + name: json.dumps(fact) for name, fact in facts.items()}


def is_export(file: Path) -> bool:
    """Whether ompcli wrote this graph. One that a tool made from it has that tool as producer."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(file, load_external_data=False)
    except DecodeError:
        return False
    keys = {entry.key for entry in model.metadata_props}
    return model.producer_name == "pytorch" and f"{_PREFIX}figures" in keys


def read_graph(file: Path, images: Images, given: Given) -> OnnxModel:
    """Return a file's classifier. Only our exports name their classes and source."""
    import onnx  # Only this kind of model pays for the import.
    from google.protobuf.message import DecodeError

    check_not_text(file)
    try:
        model = onnx.load(file, load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output:
        raise InputError(f"{file} is not a whole ONNX file: export or copy it again")
    value, facts = _image_input(model.graph, file), _facts(model, file)
    layout, batch, stated = _layout(value, model.producer_name, file)
    given = given.only(file, *(() if facts else ("mean", "std", "input_scale")))
    if images.size and all(stated[1:]) and stated[1:] != [images.size] * 2:
        raise InputError(f"{file} takes {stated[1]}-pixel images: drop --image-size")
    if not facts:
        given = _with_own_scale(given, model.graph, value)
    passed = _keep_logits(model.graph, file)
    graph = model.SerializeToString()
    runtime = OnnxModule(graph, torch.device("cpu"), file=file, layout=layout)

    def attempt(inputs: Preprocessing) -> tuple[Preprocessing, nn.Module, int, bool]:
        before = Normalise(*given.normalisation(inputs.channels)) if given.normalises else None
        grey = (before or nn.Identity())(torch.full((2, *inputs.shape), 0.5))
        module = any_batch(runtime, grey, batch)
        may_be = module.width == 1 and "Sigmoid" not in passed
        return (
            inputs,
            before or nn.Identity(),
            module.width,
            may_be and gives_probability(module, grey),
        )

    inputs, before, width, probability = images.fitting(file, stated, attempt)
    labels = passed.get("ZipMap", {}).get("classlabels_strings", ())
    try:
        own = facts.get("preprocessing", {}) | inputs.model_dump(
            exclude={"resizes"}, exclude_unset=True
        )
        config = ModelConfig(
            arch="onnx",
            classes=facts.get("classes") or labels or numbered_classes(min(max(2, width), 100_001)),
            preprocessing=Preprocessing.model_validate({"resizes": inputs.resizes} | own),
            data=facts.get("data") if facts.get("data") in NAMED else None,
            training_files=facts.get("training_files", {}),
        )
        source = facts.get("source", {})
        if source and "training_files" not in facts:
            config = config.with_format_2_defaults()
        name, digest = source.get("name", ""), source.get("sha256", "")
        known = re.fullmatch(r"[0-9a-f]{64}", digest) and Path(name).name == name
    except (ValueError, TypeError, AttributeError):
        raise _bad_facts(file) from None
    tensors = model.graph.initializer
    beside = {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}
    return OnnxModel(
        name=str(file),
        config=config,
        file=file,
        weight_files=tuple(file.parent / name for name in beside),
        graph=graph,
        layout=layout,
        batch=batch,
        before=before,
        one_output="probability" if probability else "logit" if width == 1 else None,
        facts=(*[layout] * (layout != "NCHW"), *given.describe()),
        source_name=name,
        source_hash=digest if known else None,
        source_path=facts.get("path") or 0,
    )


def _facts(model: "ModelProto", file: Path) -> dict[str, Any]:
    ours = [entry for entry in model.metadata_props if entry.key.startswith(_PREFIX)]
    try:
        return {entry.key.removeprefix(_PREFIX): json.loads(entry.value) for entry in ours}
    except ValueError:
        raise _bad_facts(file) from None


def _bad_facts(file: Path) -> InputError:
    return InputError(f"{file} has damaged metadata, or over 100,000 classes: export it again")


def _image_input(graph: "GraphProto", file: Path) -> "ValueInfoProto":
    from onnx import TensorProto

    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights | {NOISE}]
    if len(inputs) != 1:
        names = ", ".join(value.name for value in inputs)
        raise InputError(
            f"{file} has {len(inputs)} inputs ({names}): export it with one, the images"
        )
    kind = TensorProto.DataType.Name(inputs[0].type.tensor_type.elem_type).lower()
    if kind not in ("float", "float16", "double", "uint8", "int8", "int32", "int64"):
        raise InputError(f"{file} takes {kind} values: export it to take float32 images")
    return inputs[0]


def _layout(
    value: "ValueInfoProto", producer: str, file: Path
) -> tuple[str, int | None, list[int]]:
    """Return the input's axes, its fixed size of batch, and its channels, height and width or 0."""
    sizes = [max(0, axis.dim_value) for axis in value.type.tensor_type.shape.dim]
    match sizes:
        case [_, first, middle, last] if 0 < last != middle and (last < first or first == 0):
            layout = "NCHW" if first == 3 else "NHWC"
        case [_, _, _, _]:
            layout = "NCHW"
        case [first, _, last]:
            layout = "HWC" if last in (1, 3) else "CHW" if first == 3 else "NHW"
        case [_, _]:
            layout = "N(CHW)" if producer == "pytorch" else "N(HWC)"
        case _:
            raise InputError(f"{file} takes {len(sizes)} axes: export it to take N x C x H x W")
    if "(" in layout:
        counts = [n for n in (1, 3) if n * math.isqrt(sizes[1] // n) ** 2 == sizes[1] > 0]
        shape = [counts[0], *[math.isqrt(sizes[1] // counts[0])] * 2] if counts else [0, 0, 0]
        return layout, sizes[0] or None, shape
    axes = {"N": 1, "C": 1} | dict(zip(layout, sizes, strict=True))
    return layout, axes["N"] or None, [axes[axis] for axis in "CHW"]


def _with_own_scale(given: Given, graph: "GraphProto", value: "ValueInfoProto") -> Given:
    """Take pixels in 0 to 255 for a graph that takes integers, or whose first step shows that."""
    from onnx import TensorProto, numpy_helper

    kind = value.type.tensor_type.elem_type
    if kind == TensorProto.INT8 and not given.normalises:
        return replace(given, input_scale=255, mean=(128,))
    if kind not in (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE):
        if max(given.std, default=1) < 1 and not given.input_scale:
            raise InputError("a graph that takes integers normalises them itself: drop --std")
        return replace(given, input_scale=given.input_scale or 255)
    held, name = constants(graph), value.name
    for node in () if given.normalises else graph.node:
        if name not in node.input:
            continue
        if node.op_type in (*_RESHAPING, "Transpose", "Resize"):
            name = node.output[0]
            continue
        others = [held[each] for each in node.input if each in held]
        if node.op_type in ("Mul", "Div", "Sub", "Add") and others and not others[0].external_data:
            size = float(abs(numpy_helper.to_array(others[0])).max())
            if (0 < size < 1 / 50) if node.op_type == "Mul" else (50 < size <= 256):
                return replace(given, input_scale=255)
        if node.op_type != "Shape":
            break
    return given


def _keep_logits(graph: "GraphProto", file: Path) -> dict[str, dict[str, Any]]:
    """Make the logits the graph's one output. Return the operators that came after them."""
    from onnx import TensorProto, helper

    makers = {name: node for node in graph.node for name in node.output}
    outputs = []
    for value in graph.output:
        name = logits = value.name
        passed = {}
        while (node := makers.get(name)) and node.op_type in (*_AFTER_LOGITS, *_RESHAPING):
            settings, name = attributes(node), node.input[0]
            if node.op_type == "Softmax" and settings.get("axis") == 0:
                break
            if node.op_type in _AFTER_LOGITS and settings.get("largest", 1):
                logits, passed[node.op_type] = name, settings
        kind = value.type.tensor_type
        if passed or kind.elem_type not in (
            TensorProto.INT64,
            TensorProto.STRING,
            TensorProto.BOOL,
        ):
            width = max([1, *(axis.dim_value for axis in kind.shape.dim[1:])])
            outputs.append(
                (f"{value.name} {LOGITS}" if passed else value.name, width, logits, passed)
            )
    if not outputs:
        raise InputError(f"{file} gives labels and no scores: export it with its logits")
    held = constants(graph)
    features = {
        held[node.input[1]].dims[attributes(node).get("transB", 0)]
        for node in graph.node
        if node.op_type in ("Gemm", "MatMul") and node.input[1] in held
    }
    logits = outputs[choose_output([each[:2] for each in outputs], lambda: features)][2]
    kept = [value for value in graph.output if value.name == logits]
    replace_all(graph.output, kept or [helper.make_empty_tensor_value_info(logits)])
    prune(graph)
    return {k: v for *_, name, passed in outputs if name == logits for k, v in passed.items()}
