"""What users would run in ompcli's place."""

import sys
from collections.abc import Callable
from functools import partial
from unittest import mock

import foolbox
import torch
import torchattacks
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from usual import in_default_layout

from ompcli.data.split import Split
from ompcli.defences import build_network, defence_of
from ompcli.defences.base import CLEAN, Batch
from ompcli.training.plan import Plan

sys.modules["visdom"] = mock.Mock()  # adv-lib imports this plotting client, and does not need it.
from adv_lib.attacks import pgd_linf  # noqa: E402


def attackers(
    module: nn.Module, attack: str, norm: str, eps: float, device, steps: int = 20
) -> dict[str, Callable]:
    """Return each library's FGSM or PGD, as a function of images and labels."""
    wrapped, kinds = foolbox.PyTorchModel(module, (0, 1), device), foolbox.attacks
    if attack == "fgsm":
        fool = kinds.FGSM() if norm == "linf" else kinds.FGM()
        found = {"torchattacks": torchattacks.FGSM(module, eps)} if norm == "linf" else {}
    elif norm == "linf":
        fool = kinds.LinfPGD(abs_stepsize=eps / 4, steps=steps)
        found = {
            "torchattacks": torchattacks.PGD(module, eps, eps / 4, steps),
            "adv-lib": lambda x, y: pgd_linf(
                module, x, y, eps, steps=steps, relative_step_size=0.25
            ),
        }
    else:
        fool = kinds.L2PGD(abs_stepsize=eps / 4, steps=steps)
        found = {"torchattacks": torchattacks.PGDL2(module, eps, eps / 4, steps)}
    return found | {"foolbox": partial(fool.run, wrapped, epsilon=eps)}


def standing(module: nn.Module, attack: Callable, split: Split, batch_size: int) -> int:
    right, device = 0, next(module.parameters()).device
    for batch in (part.to(device) for part in split.chunks(batch_size)):
        attacked = attack(batch.images().contiguous(), batch.labels)
        with torch.no_grad():
            right += int((module(attacked).argmax(1) == batch.labels).sum())
    return right


class _Augmented(torch.utils.data.Dataset):
    def __init__(self, split: Split) -> None:
        self.pixels, self.labels = split.pixels.to(split.labels.device), split.labels
        self.pixels = self.pixels.permute(0, 2, 3, 1).numpy()
        side = split.shape[-1]
        steps = [transforms.RandomCrop(side, side // 8), transforms.RandomHorizontalFlip()]
        self.transform = transforms.Compose([*steps, transforms.ToTensor()])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple:
        return self.transform(Image.fromarray(self.pixels[row].squeeze())), self.labels[row], row


def plain_epoch(plan: Plan, device: torch.device, channels_last: bool) -> Callable[[], None]:
    """Return an epoch of the usual loop: a DataLoader, float32, SGD, and the paths one by one."""
    net, defence = build_network(plan.config).to(device).train(), defence_of(plan.config)
    net = net.to(memory_format=torch.channels_last) if channels_last else in_default_layout(net)
    optimiser = torch.optim.SGD(net.parameters(), 1e-3, 0.9, weight_decay=5e-4)
    workers = {"num_workers": 8, "persistent_workers": True, "pin_memory": True}
    size = min(len(plan.train), plan.recipe.batch_size)
    memory = torch.zeros(len(plan.train), device=device)
    loader = DataLoader(
        _Augmented(plan.train),
        size,
        True,
        drop_last=True,
        **workers if device.type == "cuda" else {},
    )

    def epoch() -> None:
        for tensors in loader:
            tensors = [tensor.to(device, non_blocking=True) for tensor in tensors]
            batch = Batch(*tensors, range(net.paths), train_size=len(memory), memory=memory)
            for loss in defence.losses(net, batch, plan.recipe.adversary or CLEAN):
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()

    return epoch
