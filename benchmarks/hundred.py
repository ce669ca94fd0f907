"""A small CIFAR-100 network for the audit's benchmark, and the brief training that made it.

python benchmarks/hundred.py cifar100-part.npz     # writes hundred.safetensors again
"""

import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

WEIGHTS = Path(__file__).with_suffix(".safetensors")
EPS, EPOCHS, BATCH = 2 / 255, 14, 100


def untrained() -> nn.Module:
    layers: list[nn.Module] = []
    for channels, width in ((3, 24), (24, 48), (48, 64)):
        layers += [nn.Conv2d(channels, width, 3, 2, 1), nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(256, 100))


def build() -> nn.Module:
    net = untrained()
    net.load_state_dict(load_file(WEIGHTS))
    return net.eval()


def train(data: str) -> None:
    """Adversarial training with one step from a random start."""
    torch.manual_seed(0)
    with np.load(data) as arrays:
        images = torch.from_numpy(arrays["x_train"]).permute(0, 3, 1, 2) / 255
        labels = torch.from_numpy(arrays["y_train"])
    net, steps = untrained(), EPOCHS * len(labels) // BATCH
    optimiser = torch.optim.AdamW(net.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, steps)
    for step in range(steps):
        rows = torch.randint(len(labels), (BATCH,))
        clean = images[rows].flip(3) if step % 2 else images[rows]
        points = (clean + EPS * (2 * torch.rand_like(clean) - 1)).requires_grad_()
        functional.cross_entropy(net(points), labels[rows]).backward()
        optimiser.zero_grad()
        attacked = (points + EPS * points.grad.sign()).clamp(0, 1).detach()
        functional.cross_entropy(net(attacked), labels[rows]).backward()
        optimiser.step()
        schedule.step()
    save_file({key: value.half() for key, value in net.state_dict().items()}, WEIGHTS)


if __name__ == "__main__":
    train(sys.argv[1])
