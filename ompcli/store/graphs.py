"""What an ONNX file says of itself."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from ompcli.core.errors import InputError
from ompcli.core.specs import ModelConfig, Preprocessing
from ompcli.data.classes import numbered_classes
from ompcli.data.named import NAMED
from ompcli.store.model import Model, OnnxModel, TorchModel
from ompcli.store.weights import check_not_text

IMAGES, NOISE, LOGITS = "images", "noise", "logits"
_PREFIX = "ompcli."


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


def read_graph(file: Path) -> OnnxModel:
    """Return the images that a graph takes. Only our exports name their classes and source."""
    import onnx  # Only this kind of model pays for the import.
    from google.protobuf.message import DecodeError

    check_not_text(file)
    try:
        model = onnx.load(file, load_external_data=False)
    except DecodeError:
        raise InputError(f"{file} is not a whole ONNX file: export or copy it again") from None
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights | {NOISE}]
    try:
        facts = {
            entry.key.removeprefix(_PREFIX): json.loads(entry.value)
            for entry in model.metadata_props
            if entry.key.startswith(_PREFIX)
        }
        (images,), logits = inputs, model.graph.output[0]
        _, channels, height, width = (d.dim_value for d in images.type.tensor_type.shape.dim)
        _, classes = (d.dim_value for d in logits.type.tensor_type.shape.dim)
        if images.type.tensor_type.elem_type != onnx.TensorProto.FLOAT:
            raise ValueError
        shape = {"channels": channels, "height": height, "width": width}
        config = ModelConfig(
            arch="onnx",
            classes=facts.get("classes") or numbered_classes(min(classes, 100_001)),
            preprocessing=Preprocessing.model_validate(facts.get("preprocessing", {}) | shape),
            data=facts.get("data") if facts.get("data") in NAMED else None,
            training_files=facts.get("training_files", {}),
        )
        source = facts.get("source", {})
        if source and "training_files" not in facts:
            config = config.with_format_2_defaults()
        name, digest = source.get("name", ""), source.get("sha256", "")
        known = re.fullmatch(r"[0-9a-f]{64}", digest) and Path(name).name == name
    except (ValueError, IndexError, TypeError, AttributeError):
        raise InputError(
            f"{file} must take float32 images N x C x H x W, of a fixed size, "
            "and give N x classes: export it that way"
        ) from None
    return OnnxModel(
        name=str(file),
        config=config,
        file=file,
        source_name=name,
        source_hash=digest if known else None,
        source_path=facts.get("path") or 0,
    )
