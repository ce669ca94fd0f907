"""The work that run.py times on one model and one number of images."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import peers
import torch
from meter import Cost, measure, measure_command, timed
from PIL import Image
from usual import unfolded

import ompcli
from ompcli.core.devices import batch_size_for, pick_device
from ompcli.data import load_split
from ompcli.data.split import Split
from ompcli.defences import build_network, defence_of
from ompcli.store.model import TorchModel
from ompcli.store.resolve import resolve_any
from ompcli.store.runtime import OnnxModule
from ompcli.training.choices import canonical
from ompcli.training.plan import make_plan
from ompcli.training.trainer import Trainer

TRAININGS = {
    "plain": {},
    **{f"omp-{position}": {"omp": position} for position in "abc"},
    "wca": {"wca": "aniso"},
    **{name: {"baseline": name} for name in ("pni", "adv-bnn", "l2p", "se-snn")},
    **{name: {"adv": name} for name in ("nfgsm", "pgd", "trades", "iaat")},
}
RADII = {"linf": 8 / 255, "l2": 0.5}
ATTACKS = ("fgsm", "pgd", "audit")
MODES = ("each", "all", "random", "ensemble")

Costs = tuple[Cost, dict[str, Cost]]
"""Ours, and each peer's."""


class Bench:
    def __init__(self, name: str, images: int, peer_images: int, device: str, scratch: Path):
        self.name, self.images, self.peer_images, self.scratch = name, images, peer_images, scratch
        self.device, self.model = pick_device(device), resolve_any(name)
        self.own = isinstance(self.model, TorchModel)
        module = unfolded(self.model.net) if self.own else self.model.module
        self.module = module.to(self.device).eval().requires_grad_(False)
        self.batch_size = batch_size_for(self.device, self.model.config.preprocessing.shape)
        self.common = {"data": self.model.config.data or self._photos(), "device": device}
        self.split = self.model.load_data(self.common["data"], "test", images, 0)
        self._attacks: dict[tuple[str, str], dict[str, Cost]] = {}

    def cases(self) -> Iterator[tuple[str, Callable[[], Costs]]]:
        for norm, attack in itertools.product(RADII, ATTACKS):
            yield f"{attack} {norm}", partial(self.attack, attack, norm, 0)
        yield "fgsm, 12 radii", self.curve
        for attack, mode in itertools.product(ATTACKS, MODES if self.model.paths else ()):
            yield f"{attack} --path {mode}", partial(self.attack, attack, "linf", mode)
        yield "transfer", partial(self.like_pgd, "transfer", self.name, path=0)
        yield "compare", partial(self.like_pgd, "compare", path=0, fresh=True)
        if self.own:
            yield "inspect", lambda: (self.call("inspect"), {})
        file = self.scratch / "model.onnx"
        yield "export", lambda: (self.call("export", out=file), {})
        yield "onnx inference", partial(self.inference, file)
        for name, options in TRAININGS.items():
            yield f"train {name}", partial(self.train, options)
        for kind in ("named", "npz", "png", "jpg")[not self.model.config.data :]:
            yield f"load {kind}", partial(self.load, kind)
        yield "cli --help", lambda: (measure_command("--help"), {})
        yield "cli zoo list", lambda: (measure_command("zoo", "list"), {})
        yield "cli start-up", lambda: (self._one_image, {})
        commands = {
            "attack": [self.name, "--path", 0],
            "transfer": [self.name, self.name, "--path", 0],
            "compare": [self.name, "--path", 0, "--fresh"],
            **({"inspect": [self.name]} if self.own else {}),
            "export": [self.name, "--out", file],
        }
        for name, words in commands.items():
            yield f"cli {name}", lambda n=name, w=words: (self.command(n, *w), {})

    @property
    def start_up(self) -> float:
        return self._one_image.seconds

    def call(self, command: str, *more: object, **options: object) -> Cost:
        function = partial(getattr(ompcli, command), self.name, *more, **self.common | options)

        def work() -> int | None:
            rows = getattr(function(limit=self.images), "results", [])
            return round(rows[0].n * rows[0].robust_accuracy) if len(rows) == 1 else None

        if "audit" not in options:
            function(limit=1)  # Imports what the command needs.
        return measure(work, self.device)

    def command(self, *words: object, limit: int | None = None) -> Cost:
        flags = [word for key, value in self.common.items() for word in (f"--{key}", value)]
        return measure_command(*words, *flags, "--limit", limit or self.images)

    def attack(self, attack: str, norm: str, path: int | str) -> Costs:
        ours = self.call("attack", path=path, norm=norm, **{attack: RADII[norm]})
        # audit.py has the audit's peer. No library attacks several paths at once.
        if attack == "audit" or path not in (0, "each"):
            return ours, {}
        times = self.model.paths if path == "each" else 1
        return ours, {n: cost.scaled(times) for n, cost in self._peers(attack, norm).items()}

    def curve(self) -> Costs:
        theirs = {name: cost.scaled(12) for name, cost in self._peers("fgsm", "linf").items()}
        return self.call("attack", path=0, fgsm="1..12/255"), theirs

    def like_pgd(self, command: str, *more: object, **options: object) -> Costs:
        return self.call(command, *more, **options), self._peers("pgd", "linf")

    def train(self, options: dict) -> Costs:
        """An epoch. A pretrained network is fine-tuned on CIFAR-10 at its own size."""
        setting = {"arch": self.model.config.arch, "data": self.model.config.data or "cifar10"}
        if not self.own:
            setting["image_size"] = self.split.shape[-1]
        plan = make_plan(canonical(options | setting | {"limit": self.images}))
        net = build_network(plan.config)
        trainer = Trainer(net, defence_of(plan.config), plan.recipe, plan.train, self.device)
        size = min(self.images, plan.recipe.batch_size)
        steps, theirs = self.images // size, max(1, min(self.images, self.peer_images) // size)
        plan = replace(plan, train=plan.train[: theirs * size])
        return measure(lambda: trainer.epoch(0, lambda share: None) and None, self.device), {
            name: timed(peers.plain_epoch(plan, self.device, last)).scaled(steps / theirs)
            for name, last in (("plain loop", False), ("channels-last loop", True))
        }

    def inference(self, file: Path) -> Costs:
        ompcli.export(self.name, out=file, limit=1, **self.common)

        def run(module: torch.nn.Module, split: Split) -> None:
            for batch in split.chunks(self.batch_size):
                module(batch.to(self.device).images())

        ours = measure(
            partial(run, OnnxModule(file.read_bytes(), self.device), self.split), self.device
        )
        return ours, {"torch": self._on_some(partial(run, self.module))}

    def load(self, kind: str) -> Costs:
        data, config, labels = self.common["data"], self.model.config, self.split.labels
        pixels = self.split.pixels.to(labels.device)
        if kind == "npz":
            np.savez(data := self.scratch / "data.npz", x_test=pixels, y_test=labels)
        elif kind != "named":
            names = [config.classes[label] for label in labels]
            data = _write_folder(self.scratch / kind, pixels, names, kind)
        work = partial(load_split, data, "test", limit=len(labels), model=config)
        return measure(lambda: work() and None, self.device), {}

    @cached_property
    def _one_image(self) -> Cost:
        return self.command("attack", self.name, "--path", 0, "--fgsm", 0, limit=1)

    def _peers(self, attack: str, norm: str) -> dict[str, Cost]:
        if (attack, norm) not in self._attacks:
            found = peers.attackers(self.module, attack, norm, RADII[norm], self.device)
            score = partial(peers.standing, self.module, batch_size=self._peers_batch_size)
            self._attacks[attack, norm] = {
                name: self._on_some(partial(score, peer)) for name, peer in found.items()
            }
        return self._attacks[attack, norm]

    @cached_property
    def _peers_batch_size(self) -> int:
        """The peers get the size at which a step is quickest."""
        step = peers.attackers(self.module, "fgsm", "linf", 0.01, self.device)["torchattacks"]
        run = partial(peers.standing, self.module, step, self.split[: 2 * self.batch_size])
        sizes = (self.batch_size * halves // 2 for halves in (1, 2, 4))
        return min(sizes, key=lambda size: timed(partial(run, batch_size=size)).seconds)

    def _on_some(self, work: Callable[[Split], int | None]) -> Cost:
        """A peer does the same work for every image, so a part of them gives its time."""
        some = self.split[: self.peer_images]
        return timed(partial(work, some)).scaled(len(self.split) / len(some))

    def _photos(self) -> Path:
        """Return CIFAR's images for an ImageNet network, each labelled with its own answer."""
        inputs = self.model.config.preprocessing
        split = load_split("cifar10", "test", limit=self.images, inputs=inputs)
        parts = split.chunks(self.batch_size)
        answers = torch.cat([self.module(p.to(self.device).images()).argmax(1) for p in parts])
        file = self.scratch / "photos.npz"
        np.savez(file, x_test=split.pixels.to(split.labels.device), y_test=answers.cpu())
        return file


def _write_folder(root: Path, pixels: torch.Tensor, names: list[str], kind: str) -> Path:
    for number, (image, name) in enumerate(zip(pixels, names, strict=True)):
        (folder := root / "test" / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()).save(folder / f"{number}.{kind}")
    return root
