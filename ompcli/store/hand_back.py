"""A run's weights in the form that the network's own class or library loads."""

import shutil
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import torch
from torch import nn

from ompcli.archs.layers import BACKBONE
from ompcli.archs.libraries import find_foreign, is_foreign
from ompcli.archs.network import Network
from ompcli.core.files import write_bytes, write_text
from ompcli.core.specs import ModelConfig
from ompcli.store.backbone import Backbone, example
from ompcli.store.card import library_card
from ompcli.store.checkpoints import STATE_DICT
from ompcli.store.trainable import Trainable
from ompcli.store.zoo import CARD


def hand_back(
    folder: Path, config: ModelConfig, net: Network, start: Trainable | None
) -> Path | None:
    """Write path 0 as its own network, and return the file or folder. None: it has no such form."""
    if not is_foreign(config.arch) or config.defences.keys() - {"omp"}:
        return None
    backbone, classifier = net.layers.get_submodule(BACKBONE), net.branch[0]
    network: nn.Module | None = None
    if isinstance(backbone, Backbone):
        network = backbone.joined(classifier)
    else:
        foreign = find_foreign(config.arch, config.preprocessing.shape[1:])
        with suppress(RuntimeError, AttributeError):  # Its head has more than a linear layer.
            network = foreign.joined(backbone, classifier, example(config.preprocessing))
    if network is None:
        return None
    if start and start.original.save:
        place = folder / start.original.library
        shutil.rmtree(place, ignore_errors=True)  # What an interrupted run left.
        start.original.save(network, config, place)
        write_text(place / CARD, library_card(config, start.original.library))
        return place
    torch.save(network.state_dict(), content := BytesIO())
    write_bytes(folder / STATE_DICT, content.getbuffer())
    return folder / STATE_DICT
