"""The networks and images that the audit is held to, and AutoAttack's verdict on each image.

OMPCLI_PUBLIC is the folder of the public networks: NAME/model.py with a function `build`,
mnist.npz, and AutoAttack's verdicts in verdicts.json. OMPCLI_DATA holds CIFAR-10, and CIFAR-100 as
cifar100-part.npz.
"""

import json
import logging
import os
import runpy
from dataclasses import dataclass
from pathlib import Path

import hundred
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from usual import unfolded

from ompcli.data import load_split
from ompcli.store.resolve import resolve, resolve_any

VERDICTS = Path(__file__).with_name("autoattack.json")
PUBLIC = Path(os.environ.get("OMPCLI_PUBLIC", "public"))


@dataclass(frozen=True)
class Case:
    network: str
    data: str
    norm: str
    eps: float
    images: int
    tuned: bool = False
    """Whether the audit's constants were chosen with this network in view."""

    @property
    def name(self) -> str:
        return f"{self.network} {self.norm} {self.eps:.4g}"

    def module(self) -> nn.Module:
        """Return the network as its user would hold it, with none of ompcli's speed-ups."""
        if self.network == "hundred":
            module = hundred.build()
        elif self.network.startswith("timm:"):
            module = resolve_any(self.network).module
        elif (file := PUBLIC / self.network / "model.py").is_file():
            module = runpy.run_path(str(file))["build"]()
        else:
            module = unfolded(resolve(self.network).net)
        return module.eval().requires_grad_(False)

    def images_and_labels(self, count: int | None = None) -> tuple[Tensor, Tensor]:
        """Return the first test images."""
        count = count or self.images
        if self.data in ("mnist", "cifar100"):
            root = Path(os.environ.get("OMPCLI_DATA", ""))
            file = PUBLIC / "mnist.npz" if self.data == "mnist" else root / "cifar100-part.npz"
            with np.load(file) as arrays:
                pixels, labels = (torch.from_numpy(arrays[k][:count]) for k in ("x_test", "y_test"))
            pixels = pixels[:, None] if pixels.ndim == 3 else pixels.permute(0, 3, 1, 2)
            return pixels.contiguous() / 255, labels.long()
        split = load_split(self.data.removeprefix("self-labelled "), "test", limit=count)
        if not self.data.startswith("self-labelled"):
            return split.images().contiguous(), split.labels
        images = functional.interpolate(split.images(), 64, mode="bilinear").contiguous()
        return images, self.module()(images).argmax(1)

    def verdicts(self) -> Tensor | None:
        """Return the images that AutoAttack left standing, if they are on record."""
        digits = json.loads(VERDICTS.read_text()).get(self.name)
        if digits is None and (file := PUBLIC / "verdicts.json").is_file():
            theirs = json.loads(file.read_text()).get(self.network, {})
            if (theirs.get("norm"), theirs.get("eps")) == (self.norm, self.eps):
                digits = theirs["standing"]
        return None if digits is None else torch.tensor([digit == "1" for digit in digits])

    def record(self, standing: Tensor) -> None:
        verdicts = json.loads(VERDICTS.read_text())
        verdicts[self.name] = "".join(map(str, standing.int().tolist()))
        VERDICTS.write_text(json.dumps(verdicts, indent=1) + "\n")

    def peers_batch_size(self, images: Tensor) -> int:
        """On a CPU, a network is quickest in batches that just fit the cache."""
        is_tiny = self.data == "mnist" or self.network in ("hundred", "cifar10-wong-l2")
        return len(images) if images.is_cuda else 250 if is_tiny else 64

    def autoattack(self, module: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """Return the images that the reference code leaves standing."""
        from pyautoattack import AutoAttack

        logging.getLogger("auto-attack").setLevel(logging.ERROR)
        norm, device = self.norm.capitalize(), images.device
        attack = AutoAttack(module, norm=norm, eps=self.eps, seed=0, device=device)
        size = self.peers_batch_size(images)
        attacked, _ = attack.run_standard_evaluation(images, labels, batch_size=size)
        return module(attacked).argmax(1) == labels


CASES = [
    Case("mnist-fast-fgsm", "mnist", "linf", 0.3, 1000, tuned=True),
    Case("mnist-madry-tiny", "mnist", "linf", 0.3, 1000, tuned=True),
    Case("cifar10-resnet4b", "cifar10", "linf", 2 / 255, 1000, tuned=True),
    Case("cifar10-wong-l2", "cifar10", "l2", 36 / 255, 500),
    Case("cifar10-resnet4b", "cifar10", "l2", 0.4, 200, tuned=True),
    Case("mnist-madry-tiny", "mnist", "l2", 1.5, 200, tuned=True),
    Case("cifar10-wong-l2", "cifar10", "l1", 12.0, 200),
    Case("hundred", "cifar100", "linf", 2 / 255, 200),
    Case("timm:resnet18.a1_in1k", "self-labelled cifar10", "linf", 0.05 / 255, 20),
    Case("cifar10-omp-c-adv", "cifar10", "linf", 8 / 255, 1000, tuned=True),
    Case("cifar10-omp-b-adv", "cifar10", "linf", 8 / 255, 1000),
    Case("authors-resnet20-omp-b-adv", "cifar10", "linf", 8 / 255, 500, tuned=True),
    Case("authors-resnet20-omp-c-adv", "cifar10", "linf", 8 / 255, 500, tuned=True),
    Case("authors-resnet20-omp-a-adv", "cifar10", "l2", 0.5, 500),
]
