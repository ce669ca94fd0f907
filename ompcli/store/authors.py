"""Reads the checkpoints that the OMP authors published, recognised from their keys."""

from pathlib import Path

from torch import Tensor

from ompcli.archs.network import Network
from ompcli.core.errors import InputError
from ompcli.core.specs import ModelConfig, Preprocessing
from ompcli.data.named import CIFAR10_CLASSES
from ompcli.defences.omp import Omp, omp_layer
from ompcli.store.folder import filled_network, outline
from ompcli.store.model import AUTHORS
from ompcli.store.weights import read_weights

# Their module names, in the order in which the modules run. Ours are matched by that order.
_ORDER = (
    "conv_1_3x3", "features_front", "convs", "bn_1", "bn", "features", "features_back",
    "stage_1", "stage_2", "stage_2_conv1", "stage_2_conv2", "stage_2_conv3", "stage_3",
    "classifier", "classifiers", "conv_a", "bn_a", "conv_b", "bn_b",
)  # fmt: skip
_ARCH_BY_NORMS = {8: "vgg11", 10: "vgg13", 13: "vgg16", 16: "vgg19", 19: "resnet20", 31: "resnet32"}


def load_checkpoint(file: Path) -> tuple[ModelConfig, Network]:
    state = read_weights(file)
    theirs = _modules(state)
    foreign = InputError(
        f"{file} is not one of the OMP authors' checkpoints, so name its network too: ompcli "
        f"attack net.py:Class --weights {file} --mean M --std S --data SET, or timm:NAME in place "
        "of the class"
    )
    if not all(part.isdecimal() or part in _ORDER for name in theirs for part in name.split(".")):
        raise foreign
    config = _recognise(state)
    if config is None:
        raise foreign
    ours = _modules(outline(config).state_dict())
    if len(ours) != len(theirs):
        raise foreign
    renamed = dict(zip(sorted(theirs, key=_running_order), ours, strict=True))
    parts = {key.rpartition("."): value for key, value in state.items()}
    state = {f"{renamed[module]}.{field}": value for (module, _, field), value in parts.items()}
    return config, filled_network(config, state, file)


def _modules(state: dict[str, Tensor]) -> list[str]:
    return list(dict.fromkeys(key.rpartition(".")[0] for key in state))


def _running_order(module: str) -> list[int]:
    return [int(part) if part.isdecimal() else _ORDER.index(part) for part in module.split(".")]


def _recognise(state: dict[str, Tensor]) -> ModelConfig | None:
    def members(group: str) -> int:
        return len({key.split(".")[1] for key in state if key.startswith(f"{group}.")})

    blocks = members("stage_2_conv2")
    # Each path of a ResNet's OMP-b brings two BatchNorms of its own.
    norms = sum(key.endswith(".running_mean") for key in state) - 2 * max(0, blocks - 1)
    if norms not in _ARCH_BY_NORMS:
        return None
    arch = _ARCH_BY_NORMS[norms]
    defences = {}
    if paths := members("classifiers") or members("convs") or blocks:
        middle = blocks or members("features_front")
        position = "c" if members("classifiers") else "b" if middle else "a"
        omp = Omp(layer=omp_layer(arch, position), paths=paths, shared_statistics=True)
        defences["omp"] = omp.model_dump()
    return ModelConfig(
        arch=arch,
        classes=CIFAR10_CLASSES,
        preprocessing=Preprocessing(channels=3, height=32, width=32),
        defences=defences,
        data="cifar10",
        training={"origin": AUTHORS},
    )
