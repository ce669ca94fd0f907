"""A small trained network for the tests of MODEL's forms, and its figures by plain means."""

import functools
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import ompcli
from helpers import sample

EPS, EFFORT, MEAN, STD = 8 / 255, 0.2, 0.3, 0.35
SOURCE = """
from torch import nn

class Net(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, width, 5, 3), nn.BatchNorm2d(width)
        self.pool, self.head = nn.MaxPool2d(2), nn.Linear(16 * width, 10)

    def features(self, images):
        features = self.pool(self.norm(self.conv(images)).relu())
        return features.view(features.size(0), -1)

    def forward(self, images):
        return self.head(self.features(images))
"""
exec(SOURCE, _names := {})
Net = _names["Net"]


class Around(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, images):
        return self.call(self.inner, images)


@functools.cache
def _weights():
    split = sample(None)
    images, labels = (split.images()[100:] - MEAN) / STD, split.labels[100:]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = Net()
        optimiser = torch.optim.Adam(net.parameters(), 1e-2)
        for batch in torch.randint(len(images), (120, 48)):
            optimiser.zero_grad()
            functional.cross_entropy(net(images[batch]), labels[batch]).backward()
            optimiser.step()
    return net.state_dict()


def trained():
    """Takes normalised images."""
    net = Net().eval()
    net.load_state_dict(_weights())
    return net


def normalising(net=None):
    return Around(net or trained(), lambda net, x: net((x - MEAN) / STD)).eval()


@functools.cache
def held_out():
    split = sample(None)[:40]
    return split.images(), split.labels


@functools.cache
def reference():
    """The audit of the plain module, whose every claim is checked by running that."""
    (images, labels), net = held_out(), normalising()
    found = ompcli.audit(net, images, labels, EPS, effort=EFFORT, device="cpu")
    assert found.clean_accuracy == (net(images).argmax(1) == labels).double().mean()
    assert found.robust_accuracy == (net(found.adversarial).argmax(1) == labels).double().mean()
    assert 0.2 < found.robust_accuracy < found.clean_accuracy - 0.1
    return found


def write_data():
    images, labels = held_out()
    np.savez("data.npz", x_test=(255 * images[:, 0]).round().byte(), y_test=labels)
    Path("net.py").write_text(SOURCE)


def audited(model, **options):
    write_data()
    options = {"data": "data.npz", "audit": EPS, "effort": EFFORT, "device": "cpu"} | options
    (row,) = ompcli.attack(model, **options).results
    return row


def figures(row):
    return row.attack, row.reliable, row.clean_accuracy, row.robust_accuracy
