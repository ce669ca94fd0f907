"""What an ONNX file says of itself."""

import json
from pathlib import Path

from ompcli.data.split import numbered_classes
from ompcli.errors import InputError
from ompcli.specs import ModelConfig, Preprocessing

IMAGES, NOISE, LOGITS = "images", "noise", "logits"


def graph_metadata(config: ModelConfig, path: int | str | None) -> dict[str, str]:
    """Return the facts that an export carries, each as JSON."""
    facts = {
        "arch": config.arch,
        "classes": config.classes,
        "data": config.data,
        "path": path,
        "preprocessing": config.preprocessing.model_dump(exclude={"mean", "std"}),
    }
    return {f"ompcli.{name}": json.dumps(fact) for name, fact in facts.items()}


def read_graph_config(file: Path) -> ModelConfig:
    """Return the images that a graph takes and its classes, which only our exports name."""
    import onnx  # Only this kind of model pays for the import.
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(file, load_external_data=False)
    except DecodeError:
        raise InputError(f"{file} is not a whole ONNX file: export or copy it again") from None
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights | {NOISE}]
    facts = {entry.key: entry.value for entry in model.metadata_props}
    try:
        (images,), logits = inputs, model.graph.output[0]
        _, channels, height, width = (d.dim_value for d in images.type.tensor_type.shape.dim)
        _, classes = (d.dim_value for d in logits.type.tensor_type.shape.dim)
        if images.type.tensor_type.elem_type != onnx.TensorProto.FLOAT:
            raise ValueError
        return ModelConfig(
            arch="onnx",
            classes=json.loads(facts.get("ompcli.classes", "null")) or numbered_classes(classes),
            preprocessing=Preprocessing(channels=channels, height=height, width=width),
            data=json.loads(facts.get("ompcli.data", "null")),
        )
    except (ValueError, IndexError):
        raise InputError(
            f"{file} must take float32 images N x C x H x W, of a fixed size of 28 pixels or more, "
            "and give N x classes: export it that way"
        ) from None
