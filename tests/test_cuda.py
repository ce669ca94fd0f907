"""A GPU's speed-ups give what plain calls give, and step aside where they cannot."""

import itertools

import pytest
import torch
from torch import nn

import ompcli
from helpers import SMALL, sample
from ompcli.defences import build_network, defence_of
from ompcli.models.replay import Replay
from ompcli.training import trainer as trainer_module
from ompcli.training.choices import canonical
from ompcli.training.plan import make_plan
from ompcli.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def losses_of(options, change=lambda trainer: None):
    short = {"data": "sample", "limit": 512, "batch_size": 32, "epochs": 4, "lr": 0.002}
    plan = make_plan(canonical(short | options))
    torch.manual_seed(0)
    net, defence = build_network(plan.config), defence_of(plan.config)
    trainer = Trainer(net, defence, plan.recipe, plan.train, torch.device("cuda"))
    change(trainer)
    return [trainer.epoch(epoch, lambda share: None) for epoch in range(4)], trainer


def in_plain_calls(trainer):
    trainer._run = trainer._step


@pytest.mark.parametrize(
    "options",
    [
        {"omp": "a", "paths": 2},
        {"optimiser": "adam"},
        {"omp": "c", "adv": "pgd", "adv_steps": 2, "recipe": "paper"},
        {"arch": SMALL, "adv": "auto", "beta": 6, "radius_warmup": 0},
    ],
)
def test_replayed_steps_are_the_steps_themselves(options):
    replayed, trainer = losses_of(options)
    assert trainer._run._graphs
    assert replayed == pytest.approx(losses_of(options, in_plain_calls)[0], rel=0.03)
    assert replayed[-1] < replayed[0]


def test_a_long_run_is_compiled_and_learns_the_same(monkeypatch):
    options = {"arch": SMALL, "omp": "c", "adv": "nfgsm", "awp": 0.005}
    usual, short = losses_of(options)
    monkeypatch.setattr(trainer_module, "_WORTH_COMPILING", 0)
    compiled, long = losses_of(options)
    assert not short._compiled
    assert long._compiled
    assert long._run._graphs
    assert compiled == pytest.approx(usual, rel=0.03)


def test_a_run_that_cannot_be_compiled_goes_on(monkeypatch):
    usual, _ = losses_of({"arch": SMALL})
    monkeypatch.setattr(trainer_module, "_WORTH_COMPILING", 0)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda *_: 1 / 0)
    assert losses_of({"arch": SMALL})[0] == pytest.approx(usual, rel=0.03)


@pytest.fixture
def network():
    layers = [nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(288, 5)]
    return nn.Sequential(*layers).cuda().requires_grad_(False)


def gradients(run, sizes):
    """All forward passes come first, and each has two backward passes."""
    torch.manual_seed(1)
    batches = [torch.rand(size, 3, 8, 8, device="cuda", requires_grad=True) for size in sizes]
    found = [run(batch, False) for batch in batches]
    return found + [
        torch.autograd.grad(logits[:, column].sum(), batch, retain_graph=True)[0]
        for batch, logits in zip(batches, found, strict=True)
        for column in (0, 1)
    ]


def test_replayed_passes_may_come_in_any_order(network):
    def plain(images, bfloat16):
        return network(images)

    replay, sizes = Replay(plain), [4, 16] * 8
    torch.testing.assert_close(gradients(replay, sizes), gradients(plain, sizes), atol=1e-4, rtol=0)
    assert len(replay.recordings) == 2


@pytest.mark.parametrize("habit", ["waits", "copies", "counts", "synchronises"])
def test_a_network_that_no_graph_can_hold_is_called(network, habit):
    def make():
        calls = itertools.count()

        def run(images, bfloat16):
            if habit == "waits":
                images = images * (1 if images.mean() > 0.5 else 2)
            if habit == "copies":
                images = images * torch.tensor([2.0]).cuda()
            if habit == "synchronises":
                torch.cuda.synchronize()
            return network(images) + (next(calls) if habit == "counts" else 0)

        return run

    replay = Replay(make())
    found, wanted = (gradients(run, [4] * 8)[8:] for run in (replay, make()))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    assert not replay.recordings
    assert torch.rand(2, device="cuda").unique().numel() == 2  # The random stream still works.


def test_the_audit_gives_the_cpus_verdicts():
    module, split = ompcli.load("sample-omp-c"), sample(24)
    cpu, cuda = (
        ompcli.audit(module, split.images(), split.labels, "4/255", device=device).scores
        for device in ("cpu", "cuda")
    )
    assert 0 < cpu.sum() < 24
    assert torch.equal(cpu, cuda.cpu())
