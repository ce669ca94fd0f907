"""A GPU's speed-ups give what plain calls give, and step aside where they cannot."""

import pytest
import torch

import ompcli
from helpers import SMALL, sample
from ompcli.defences import build_network, defence_of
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


def test_the_audit_gives_the_cpus_verdicts():
    module, split = ompcli.load("sample-omp-c"), sample(24)
    cpu, cuda = (
        ompcli.audit(module, split.images(), split.labels, "4/255", device=device).scores
        for device in ("cpu", "cuda")
    )
    assert 0 < cpu.sum() < 24
    assert torch.equal(cpu, cuda.cpu())
