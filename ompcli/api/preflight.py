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
from ompcli.core.devices import has_bfloat16, mixed_precision
from ompcli.core.errors import InputError, OmpError, first_line
from ompcli.core.progress import Advance, Note, Progress
from ompcli.data.split import draw_across_classes
from ompcli.defences import is_built_in
from ompcli.models.folding import classifier
from ompcli.store.folder import load_folder, outline, save_folder
from ompcli.store.hand_back import hand_back
from ompcli.store.runtime import OnnxModule
from ompcli.training.plan import Plan

_LARGEST_EXPORT = 2**31
"""The bytes that protobuf, and so a single ONNX file, can hold."""
_COPIES_ON_DISK = 4
"""A checkpoint holds the weights, the best ones and the momentum; the model is written beside."""
_SCORED = 64
"""The images on which a head that is kept is tried."""
_TOLERANCE = 1e-3
"""Of the largest logit. Looser than an export's, as an untrained classifier's logits are small."""


def check_size(plan: Plan, place: Path) -> None:
    """Refuse a model that is too large to export, or to save under `place`. Nothing is fetched."""
    config = plan.config
    with _refused(f"{config.arch} cannot be built", "choose another --arch"):
        net = outline(config, plan.start.layers if plan.start else None)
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
    if plan.start:
        mend = "change that step of its forward pass"
        for note in (*plan.start.notes, *_head_notes(plan, net)):
            progress(Note(note))
    elif is_foreign(config.arch):
        mend = f"its own --image-size is {find_foreign(config.arch).pretrained_side}"
    if plan.recipe.batch_size == 1:
        mend = "raise --batch-size"
    with torch.random.fork_rng(devices=[]):
        with _refused(f"{config.arch} cannot train on {size} images", mend):
            copy.deepcopy(net).train()(images[: plan.recipe.batch_size]).sum().backward()
        if is_built_in(config):
            return
        if plan.start:
            _check_gradients(plan, net, images, progress)
        progress(Advance("checking that it saves and exports", 0, 1))
        mend = (
            "choose another --arch"
            if is_foreign(config.arch) and not plan.start
            else "change that layer"
        )
        with _refused(f"this {config.arch} could not be saved", mend), TemporaryDirectory() as temp:
            save_folder(Path(temp), config, net, "")
            _, loaded = load_folder(Path(temp))
            if plan.start:
                hand_back(Path(temp), config, net, plan.start)
                _check_same(classifier(net, 0), classifier(loaded, 0), images)
        with _refused(f"this {config.arch} could not be exported", mend):
            _export(classifier(loaded, 0), images)


def _head_notes(plan: Plan, net: Network) -> list[str]:
    """Say how well a kept head does, which shows a wrong normalisation or order of classes."""
    assert plan.start is not None
    if "wca" in plan.config.defences:
        return ["WCA adds layers that its class lacks, so the run gives back no weights for that"]
    if net.has_paths:
        return ["The paths replace its head, and the run gives back path 0 in its place"]
    if not plan.start.keeps_head:
        return []
    some, module = (
        plan.train[draw_across_classes(plan.train.labels, _SCORED, 0)],
        classifier(net, 0),
    )
    answers = torch.cat([module(part.images()).argmax(1) for part in some.chunks(8)])
    right = (answers == some.labels).float().mean().item()
    note = f"Its head is kept, and is right on {right:.0%} of {len(some)} training images"
    if right < (1 + 1 / len(some.classes)) / 2:
        note += ": if it should do better, check --mean, --std and the order of the classes"
    return [note]


def _check_gradients(plan: Plan, net: Network, images: Tensor, progress: Progress) -> None:
    """Run someone else's code as the trainer will: channels-last, and perhaps in bfloat16."""
    net = copy.deepcopy(net).to(memory_format=torch.channels_last).train()
    points, name = images.clone().requires_grad_(), plan.config.arch
    in_bfloat16 = plan.recipe.precision == "bfloat16" or (
        plan.recipe.precision is None and has_bfloat16(images.device)
    )
    mend = "give --precision float32" if in_bfloat16 else "write that step with reshape"
    with _refused(
        f"{name} cannot be trained in {'bfloat16' if in_bfloat16 else 'channels-last'}", mend
    ):
        with mixed_precision(images.device, in_bfloat16):
            logits = net(points)
        logits[..., 0].sum().backward()
    if plan.recipe.adversary and points.grad is None:
        raise InputError(
            f"no gradient reaches the images of {name}, so --adv cannot attack it: take no_grad, "
            "detach and any threshold out of its forward pass"
        )
    if plan.recipe.adversary and points.grad is not None and not points.grad.any():
        progress(
            Note("Its gradient is zero, so --adv may find no attack: does it round its input?")
        )


def _check_same(module: nn.Module, loaded: nn.Module, images: Tensor) -> None:
    if not _are_close(loaded(images), module(images)):
        raise ValueError("its graph gives other logits: it may be random in evaluation mode")


def _are_close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).abs().max() <= _TOLERANCE * expected.abs().max().clamp_min(1))


def _export(module: nn.Module, images: Tensor) -> None:
    from ompcli.exporting.graph import to_onnx  # onnx is slow to import.

    graph = to_onnx(module, [images]).SerializeToString()
    runtime = OnnxModule(graph, torch.device("cpu"))
    expected = module(images)
    for count in (1, len(images)):  # A batch size can get baked into a graph.
        if not _are_close(runtime(images[:count]), expected[:count]):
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
