"""A rehearsal of what could fail during or after training, before a run's folder is made."""

import copy
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from ompcli.archs.libraries import find_foreign, is_foreign
from ompcli.archs.network import Network
from ompcli.core.errors import InputError, OmpError, first_line
from ompcli.core.progress import Advance, Progress
from ompcli.core.specs import ModelConfig
from ompcli.defences import is_built_in
from ompcli.models.folding import classifier
from ompcli.store.folder import load_folder, outline, save_folder
from ompcli.store.runtime import OnnxModule
from ompcli.training.plan import Plan

_LARGEST_EXPORT = 2**31
"""The bytes that protobuf, and so a single ONNX file, can hold."""
_COPIES_ON_DISK = 4
"""A checkpoint holds the weights, the best ones and the momentum; the model is written beside."""
_TOLERANCE = 1e-3
"""Of the largest logit. Looser than an export's, as an untrained classifier's logits are small."""


def check_size(config: ModelConfig, place: Path) -> None:
    """Refuse a model that is too large to export, or to save under `place`. Nothing is fetched."""
    with _refused(f"{config.arch} cannot be built", "choose another --arch"):
        net = outline(config)
    whole = _bytes(net)
    one_path = whole - sum(_bytes(path) for path in net.branch[1:])
    if one_path >= _LARGEST_EXPORT:
        raise InputError(
            f"{config.arch} has {one_path / 2**30:.1f} GB of weights, and an ONNX file holds 2: "
            "choose a smaller --arch"
        )
    nearest = next(folder for folder in (place, *place.absolute().parents) if folder.exists())
    if (free := shutil.disk_usage(nearest).free) < _COPIES_ON_DISK * whole:
        raise InputError(
            f"the run needs at least {_COPIES_ON_DISK * whole >> 20:,} MB, and {nearest} has "
            f"{free >> 20:,} free: make room, or give another --out"
        )


def rehearse(plan: Plan, net: Network, progress: Progress) -> None:
    """Run a copy of the network backwards; save, load and export it unless it is all our own."""
    config, images = plan.config, plan.train[:3].images()
    size = "x".join(map(str, images.shape[2:]))
    mend = "try another --image-size"
    if is_foreign(config.arch):
        mend = f"its own --image-size is {find_foreign(config.arch).pretrained_side}"
    if plan.recipe.batch_size == 1:
        mend = "raise --batch-size"
    with torch.random.fork_rng(devices=[]):
        with _refused(f"{config.arch} cannot train on {size} images", mend):
            copy.deepcopy(net).train()(images[: plan.recipe.batch_size]).sum().backward()
        if is_built_in(config):
            return
        progress(Advance("checking that it saves and exports", 0, 1))
        mend = "choose another --arch" if is_foreign(config.arch) else "change that layer"
        with _refused(f"this {config.arch} could not be saved", mend), TemporaryDirectory() as temp:
            save_folder(Path(temp), config, net, "")
            _, loaded = load_folder(Path(temp))
        with _refused(f"this {config.arch} could not be exported", mend):
            _export(classifier(loaded, 0), images)


def _export(module: nn.Module, images: Tensor) -> None:
    from ompcli.exporting.graph import to_onnx  # onnx is slow to import.

    graph = to_onnx(module, [images]).SerializeToString()
    runtime = OnnxModule(graph, torch.device("cpu"))
    expected = module(images)
    for count in (1, len(images)):  # A batch size can get baked into a graph.
        gap = (runtime(images[:count]) - expected[:count]).abs().max()
        if not gap <= _TOLERANCE * expected.abs().max().clamp_min(1):
            raise ValueError("the graph does not give torch's logits")


@contextmanager
def _refused(what: str, mend: str) -> Iterator[None]:
    try:
        yield
    except OmpError:
        raise
    except Exception as error:  # It is a library's or a plug-in's code.
        reason = first_line(error.__cause__ or error)
        raise InputError(f"{what} ({reason}): {mend}") from None


def _bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
