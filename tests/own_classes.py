"""Classifiers as people write them, for `train --arch own_classes.py:NAME`."""

import torch
from torch import nn
from torch.nn import functional


class Net(nn.Module):
    """Grey input of a fixed size, `view` and `len`, dropout, a frozen layer and log-softmax."""

    def __init__(self, num_classes=3):
        super().__init__()
        self.shift = nn.Parameter(torch.tensor(0.1), requires_grad=False)
        self.body = nn.Sequential(nn.Conv2d(1, 4, 5, 4), nn.BatchNorm2d(4), nn.ReLU())
        self.body[0].requires_grad_(False)
        self.fc = nn.Linear(4 * 6 * 6, num_classes)

    def features(self, x):
        x = self.body(x - self.shift)
        return functional.dropout(x.view(len(x), -1), 0.1, self.training)

    def forward(self, x):
        return functional.log_softmax(self.fc(self.features(x)), 1)


class Named(Net):
    classes = ("Red", "Blue")

    def __init__(self):
        super().__init__(2)


class Sigmoid(Net):
    def __init__(self):
        super().__init__(1)

    def forward(self, x):
        return self.fc(self.features(x)).sigmoid().squeeze()


class Auxiliary(Net):
    def __init__(self, num_classes=3):
        super().__init__(num_classes)
        self.aux = nn.Linear(4 * 6 * 6, num_classes)

    def forward(self, x):
        self.kept = features = self.features(x)
        outputs = {"features": features, "logits": self.fc(features)}
        return outputs | ({"aux": self.aux(features)} if self.training else {})


class Convolutional(Net):
    """It has no linear head, reads a layer's output before its BatchNorm, and gives a softmax."""

    def __init__(self, num_classes=3):
        super().__init__()
        self.fc = nn.Conv2d(4, num_classes, 1)

    def forward(self, x):
        early = self.body[0](x)
        x = functional.adaptive_avg_pool2d(self.fc(early + self.body[1:](early)), 1)
        return x.view(x.size(0), -1).softmax(1), early


class Tempered(Net):
    def forward(self, x):
        return self.fc(self.features(x)) / 3


class Rounding(Net):
    def features(self, x):
        return super().features((255 * x).round() / 255)


class Detached(Net):
    def features(self, x):
        with torch.no_grad():
            return super().features(x)


class Branching(Net):
    def features(self, x):
        return super().features(x / 255 if x.max() > 2 else x)


def pretrained():
    network = Net()
    network.load_state_dict(torch.load("first.pt")["model"])
    return network


def seeded():
    torch.manual_seed(0)
    return Net()


def quantised():
    return torch.ao.quantization.quantize_dynamic(Net(), {nn.Linear})
