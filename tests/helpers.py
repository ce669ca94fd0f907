import itertools
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from ompcli.attacks.planning import plan_attacks
from ompcli.attacks.problem import Problem, radii
from ompcli.attacks.verifier import Verifier
from ompcli.core.options import AttackOptions, complete
from ompcli.core.progress import Note
from ompcli.core.specs import ModelConfig, Preprocessing
from ompcli.data import load_split
from ompcli.data.classes import numbered_classes
from ompcli.data.split import Split
from ompcli.defences import build_network
from ompcli.evaluation.runner import evaluate
from ompcli.models.attacked import AttackedModel
from ompcli.models.modules import from_module
from ompcli.models.noisy import NoisyModel
from ompcli.models.selection import Classifiers, Selection
from ompcli.store.folder import save_folder
from ompcli.threats import THREATS

OMP, WCA = "sample-omp-c", "sample-wca"
SMALL = "wrn-10-1-s2"
"""The quickest network to train, for tests that any network would serve."""
SLOW = pytest.mark.skipif(not os.environ.get("OMPCLI_SLOW"), reason="slow: set OMPCLI_SLOW=1")
NETWORK = pytest.mark.skipif(
    not os.environ.get("OMPCLI_NETWORK"), reason="needs the Hub: set OMPCLI_NETWORK=1"
)


def config(arch="resnet20", classes=10, shape=(1, 28, 28), **defences):
    channels, height, width = shape
    return ModelConfig(
        arch=arch,
        classes=numbered_classes(classes) if isinstance(classes, int) else classes,
        preprocessing=Preprocessing(channels=channels, height=height, width=width),
        defences=defences,
    )


def warmed(model):
    """A network whose BatchNorm statistics are not the initial ones, and differ between paths."""
    net = build_network(model).train()
    with torch.no_grad():
        for _ in range(3):
            net(torch.rand(4, *model.preprocessing.shape))
    return net.eval()


def save_model(folder, **kwargs):
    model = config(**kwargs)
    save_folder(folder, model, warmed(model), "")
    return folder


def write_npz(path, train=48, test=12, seed=0):
    rng, arrays = np.random.default_rng(seed), {}
    for part, count in (("train", train), ("test", test)):
        labels = np.arange(count) % 3
        pixels = rng.integers(0, 60, (count, 28, 28)) + 90 * labels[:, None, None]
        arrays |= {f"x_{part}": pixels.astype(np.uint8), f"y_{part}": labels}
    np.savez(path, **arrays)
    return path


def sample(count):
    return load_split("sample", "test", limit=count)


def as_split(images, labels, classes):
    index = torch.arange(len(labels))
    return Split("made", "test", numbered_classes(classes), images, labels, index)


def linear(classes, side=4):
    """A linear classifier that is undecided on mid-grey."""
    layer = nn.Linear(side * side, classes).requires_grad_(False)
    layer.weight.normal_()
    layer.bias.copy_(-0.5 * layer.weight.sum(1))
    return nn.Sequential(nn.Flatten(), layer)


class Then(nn.Module):
    """A module, and a function of its output."""

    def __init__(self, module, function):
        super().__init__()
        self.module, self.function = module, function

    def forward(self, images):
        return self.function(self.module(images))


def attack_module(module, split, *, factor=None, paths=(None,), changes=None, **options):
    """Return the first outcome of attacking a bare module, with its images."""
    options = complete(AttackOptions, {"device": "cpu"} | options)
    place = (module.to(options["device"]), torch.device(options["device"]), options["batch_size"])
    classifiers = Classifiers(
        AttackedModel(*place) if factor is None else NoisyModel(*place, factor=factor), paths
    )
    specs = [spec.model_copy(update=changes) for spec in plan_attacks(options)]
    selection = Selection(classifiers, [classifiers])
    return evaluate("module", selection, split, specs, options["seed"], keep_images=True)[0]


NORMS = pytest.mark.parametrize(
    ("norm", "eps", "dual"), [("linf", 0.02, 1), ("l2", 0.07, 2), ("l1", 0.14, torch.inf)]
)
"""A radius that leaves part of `linear_problem` standing, and the dual norm that decides which."""


def after(function, module):
    return nn.Sequential(Then(nn.Identity(), function), module)


def problem_of(module, split, eps, norm="linf"):
    """Return a bare module's problem, and a verifier of it."""
    model, images = from_module(module, split.images(), torch.device("cpu"), None), split.images()
    problem = Problem(model, images, split.labels, split.index, radii(eps, images), THREATS[norm])
    return problem, Verifier(problem, model.logits(images))


def linear_problem(classes, count=400, side=4):
    """A linear model, images away from 0 and 1, and for each rival class the margin and weights."""
    module, images = linear(classes, side), 0.3 + 0.4 * torch.rand(count, 1, side, side)
    logits = module(images)
    labels = logits.argmax(1)
    rivals = functional.one_hot(labels, classes) == 0
    margins = (logits.amax(1, keepdim=True) - logits)[rivals].view(count, -1)
    gaps = (module[1].weight[labels, None] - module[1].weight)[rivals].view(count, classes - 1, -1)
    return module, as_split(images, labels, classes), margins, gaps


def write_photos(root, count=30, side=40, parts=("train", "test")):
    """Class folders of JPEG files of mixed sizes: reddish ones and bluish ones."""
    rng = np.random.default_rng(0)
    for part, (name, tint), number in itertools.product(
        parts, [("red", (120, 0, 0)), ("blue", (0, 0, 120))], range(count)
    ):
        pixels = rng.integers(0, 120, (side + number % 5, side + number % 7, 3)) + tint
        (folder := Path(root, part, name)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.jpg")
    return Path(root)


def stop_after(epoch):
    def progress(event):
        if isinstance(event, Note) and event.text.startswith(f"epoch {epoch}"):
            raise KeyboardInterrupt

    return progress


def weights(run):
    return Path(run, "model.safetensors").read_bytes()
