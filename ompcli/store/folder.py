"""The model folder: config.json, model.safetensors and a card."""

import json
import math
from pathlib import Path

import safetensors.torch
import torch
from pydantic import ValidationError
from torch import Tensor

from ompcli.archs import ARCHS, Own
from ompcli.archs.layers import BACKBONE, CLASSIFIER, Classifier, Layers
from ompcli.archs.network import Network
from ompcli.core.errors import InputError, first_line
from ompcli.core.files import write_bytes, write_text
from ompcli.core.specs import FORMAT_VERSION, ModelConfig
from ompcli.defences import build_network
from ompcli.store.backbone import Backbone, example
from ompcli.store.traced import Traced, trace
from ompcli.store.weights import read_weights
from ompcli.store.zoo import CARD, CONFIG, WEIGHTS

_LARGEST_CONFIG = 8 * 2**20
_GRAPH, _IN_BACKBONE = "ompcli.backbone", f"layers.{BACKBONE}."
"""Where a file of weights holds the graph of a traced backbone, and its tensors."""


class OtherConfigError(InputError):
    """A folder's config.json is not ompcli's."""

    def __init__(self, name: object, fields: dict[str, object]) -> None:
        super().__init__(f"{name} is not an ompcli model: its {CONFIG} has no format_version")
        self.library = library_of(fields)


def library_of(fields: dict[str, object]) -> str | None:
    """Return the library whose config.json has these fields."""
    if "architecture" in fields:
        return "timm"
    return "transformers" if "model_type" in fields else None


def save_folder(folder: Path, config: ModelConfig, net: Network, card: str) -> None:
    state, backbone = net.state_dict(), getattr(net.layers, BACKBONE, None)
    if isinstance(backbone, Backbone):
        backbone = trace(backbone.plain_copy(), example(config.preprocessing))
        state = {key: value for key, value in state.items() if not key.startswith(_IN_BACKBONE)}
        state |= backbone.state_dict(prefix=_IN_BACKBONE)
    # Copies, since safetensors refuses the tensors that two layers share.
    state = {key: value.cpu().contiguous().clone() for key, value in state.items()}
    metadata = {_GRAPH: backbone.graph} if isinstance(backbone, Traced) else None
    write_bytes(folder / WEIGHTS, safetensors.torch.save(state, metadata))
    write_text(folder / CARD, card)
    # Last: a folder that has a config is whole.
    current = config.model_copy(update={"format_version": FORMAT_VERSION})
    write_text(folder / CONFIG, current.model_dump_json(indent=2) + "\n")


def load_folder(folder: Path, name: object = None) -> tuple[ModelConfig, Network]:
    """Return a folder's model. Messages call the folder `name`."""
    name = name or folder
    config = read_config(folder, name)
    if not (folder / WEIGHTS).is_file():
        raise InputError(f"{name} has no {WEIGHTS}: name a folder that ompcli train wrote")
    state = read_weights(folder / WEIGHTS)
    with safetensors.safe_open(folder / WEIGHTS, "pt") as file:
        graph = (file.metadata() or {}).get(_GRAPH)
    own = _traced_layers(graph, config, state, name) if graph else None
    try:
        return config, filled_network(config, state, name, own)
    except ValidationError as error:
        raise _bad_config(error, name) from None


def _traced_layers(graph: str, config: ModelConfig, state: dict[str, Tensor], name: object) -> Own:
    inside = {
        k.removeprefix(_IN_BACKBONE): v for k, v in state.items() if k.startswith(_IN_BACKBONE)
    }
    try:
        backbone = Traced(graph, inside)
        _, features = backbone(example(config.preprocessing)).shape
    except Exception as error:  # Each operator checks its arguments in its own way.
        reason = first_line(error)
        raise InputError(f"{name} has a graph that cannot run ({reason}): copy it again") from None
    has_bias = f"layers.{CLASSIFIER}.bias" in state

    def layers() -> Layers:
        return {BACKBONE: backbone, CLASSIFIER: Classifier(features, len(config.classes), has_bias)}

    return layers


def read_config(folder: Path, name: object) -> ModelConfig:
    file = folder / CONFIG
    if not file.is_file():
        raise InputError(f"{name} has no {CONFIG}: name a folder that ompcli train wrote")
    if file.stat().st_size > _LARGEST_CONFIG:
        raise InputError(f"{name} has a {CONFIG} of over {_LARGEST_CONFIG >> 20} MB: no model does")
    try:
        fields = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        reason = first_line(error)
        raise InputError(f"{name}/{CONFIG} is damaged ({reason}): copy it again") from None
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if not isinstance(version, int):
        raise OtherConfigError(name, fields if isinstance(fields, dict) else {})
    check_version(version, name)
    try:
        config = ModelConfig.model_validate(fields)
    except ValidationError as error:
        raise _bad_config(error, name) from None
    return config.with_format_2_defaults() if version <= 2 else config


def check_version(version: int, name: object) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{name} has format {version} and this ompcli reads {FORMAT_VERSION}: upgrade it"
        )


def outline(config: ModelConfig, own: Own | None = None) -> Network:
    """Return a config's network. One that could be huge has shapes alone, and takes no memory."""
    omp, inputs = config.defences.get("omp", {}), config.preprocessing
    modest = (
        config.arch in ARCHS and len(config.classes) <= 1000 and omp.get("paths", 1) in range(33)
    )
    # The meta device costs over a second at first use.
    if modest and math.prod(inputs.shape) <= 2**18:
        return fresh_network(config, own)
    with torch.device("meta"):
        return fresh_network(config, own)


def filled_network(
    config: ModelConfig, state: dict[str, Tensor], source: object, own: Own | None = None
) -> Network:
    """Return the network with these weights, once it is known to have their size."""
    net = outline(config, own)
    wanted = net.state_dict()
    for key in sorted(wanted.keys() | state.keys()):
        shapes = [tuple(d[key].shape) if key in d else "missing" for d in (state, wanted)]
        if shapes[0] != shapes[1]:
            raise InputError(
                f"the weights in {source} do not fit its architecture: "
                f"{key} is {shapes[0]} in the file and {shapes[1]} in the network"
            )
    if next(net.parameters()).is_meta:
        net = fresh_network(config, own)
    net.load_state_dict(state)
    return net


def fresh_network(config: ModelConfig, own: Own | None = None) -> Network:
    """Return a network to load weights into, leaving the caller's random stream as it was."""
    with torch.random.fork_rng(devices=[]):
        return build_network(config, own=own).eval()


def _bad_config(error: ValidationError, name: object) -> InputError:
    fault = error.errors()[0]
    return InputError(
        f"{name}/{CONFIG} has a bad {'.'.join(map(str, fault['loc']))}: {fault['msg']}"
    )
