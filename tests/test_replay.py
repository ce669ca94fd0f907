"""An attack's replayed passes, in CUDA graphs and in an imitation of them for the CPU."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ompcli.models import replay as replay_module
from ompcli.models.replay import Replay


class Graph(TorchDispatchMode):
    """Repeats the same operations on the same memory, and runs none of the Python around them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.calls.append((function, arguments, keywords or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for function, arguments, keywords, result in self.calls:
            fresh = function(*arguments, **keywords)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if old is not None and not function.is_view:
                    old.data.copy_(new)

    def pool(self):
        return None


def capture(work, pool=None):
    with Graph() as graph:
        return graph, work()


@pytest.fixture
def network(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(replay_module, "capture", capture)
        monkeypatch.setattr(replay_module, "rehearse", lambda work: (work(), False))
    layers = [nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(288, 5)]
    return nn.Sequential(*layers).to(device).requires_grad_(False)


def gradients(run, sizes, device):
    """All forward passes come first, and each has two backward passes."""
    torch.manual_seed(1)
    batches = [torch.rand(size, 3, 8, 8, device=device, requires_grad=True) for size in sizes]
    found = [run(batch, False) for batch in batches]
    return found + [
        torch.autograd.grad(logits[:, column].sum(), batch, retain_graph=True)[0]
        for batch, logits in zip(batches, found, strict=True)
        for column in (0, 1)
    ]


def test_replayed_passes_may_come_in_any_order(network, device):
    def plain(images, bfloat16):
        return network(images)

    replay, sizes = Replay(plain), [4, 16] * 8
    found, wanted = (gradients(run, sizes, device) for run in (replay, plain))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    for images in torch.rand(6, 4, 3, 8, 8, device=device):
        torch.testing.assert_close(replay(images, False), network(images), atol=1e-4, rtol=0)
    assert len(replay.recordings) == 3


@pytest.mark.parametrize("habit", ["counts", "detaches", "waits", "copies", "synchronises"])
def test_a_network_that_no_graph_can_hold_is_called(network, habit, device):
    if device == "cpu" and habit not in ("counts", "detaches"):
        pytest.skip("needs a GPU")
    calls = itertools.count()

    def run(images, bfloat16):
        if habit == "waits":
            images = images * (1 if images.mean() > 0.5 else 2)
        if habit == "copies":
            images = images * torch.tensor([2.0]).cuda()
        if habit == "synchronises":
            torch.cuda.synchronize()
        logits = network(images.detach() if habit == "detaches" else images)
        return logits + next(calls) if habit == "counts" else logits

    replay = Replay(run)
    for images in torch.rand(8, 4, 3, 8, 8, device=device, requires_grad=True):
        found, wanted = (each(images, False).softmax(1) for each in (replay, run))
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    assert not replay.recordings
    assert torch.rand(2, device=device).unique().numel() == 2  # The random stream still works.
