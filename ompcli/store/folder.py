"""The model folder: config.json, model.safetensors and a card."""

import json
from pathlib import Path

import safetensors.torch
import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from torch import Tensor

from ompcli.archs.network import Network
from ompcli.defences import build_network
from ompcli.errors import InputError, first_line
from ompcli.files import replacing, write_text
from ompcli.specs import FORMAT_VERSION, ModelConfig

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
CARD = "README.md"


def save_folder(folder: Path, config: ModelConfig, net: Network, card: str) -> None:
    state = {key: value.cpu().contiguous() for key, value in net.state_dict().items()}
    with replacing(folder / WEIGHTS) as scratch:
        scratch.write_bytes(safetensors.torch.save(state))
    write_text(folder / CARD, card)
    # Last: a folder that has a config is whole.
    write_text(folder / CONFIG, config.model_dump_json(indent=2) + "\n")


def load_folder(folder: Path) -> tuple[ModelConfig, Network]:
    for name in (CONFIG, WEIGHTS):
        if not (folder / name).is_file():
            raise InputError(f"{folder} has no {name}: name a folder that ompcli train wrote")
    try:
        fields = json.loads((folder / CONFIG).read_bytes())
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if not isinstance(version, int):
            raise InputError(f"{folder} is not an ompcli model: {CONFIG} has no format_version")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{folder} has format {version} and this ompcli reads {FORMAT_VERSION}: upgrade it"
            )
        config = ModelConfig.model_validate(fields)
        net = empty_network(config)
        fill_network(net, safetensors.torch.load_file(folder / WEIGHTS), folder)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise InputError(f"{folder / CONFIG} has a bad {where}: {fault['msg']}") from None
    except (json.JSONDecodeError, UnicodeDecodeError, SafetensorError) as error:
        name = WEIGHTS if isinstance(error, SafetensorError) else CONFIG
        reason = first_line(error)
        raise InputError(f"{folder / name} is damaged ({reason}): copy it again") from None
    return config, net


def empty_network(config: ModelConfig) -> Network:
    """Return a network to load weights into, leaving the caller's random stream as it was."""
    with torch.random.fork_rng(devices=[]):
        return build_network(config).eval()


def fill_network(net: Network, state: dict[str, Tensor], source: Path) -> None:
    try:
        net.load_state_dict(state)
    except RuntimeError as error:
        reason = str(error).splitlines()[-1].strip()[:160]
        raise InputError(f"the weights in {source} do not fit its architecture: {reason}") from None
