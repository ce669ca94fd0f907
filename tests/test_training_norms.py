"""Adversarial training in other norms, and what a GPU needs of a training step."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import ompcli
from helpers import SMALL, config, warmed
from ompcli.core import cuda_graphs
from ompcli.core.cuda_graphs import CudaGraphs
from ompcli.defences import build_network, defence_of
from ompcli.defences.base import Batch
from ompcli.threats import THREATS
from ompcli.training.choices import canonical
from ompcli.training.plan import make_plan
from ompcli.training.trainer import Setting, Trainer


def plan(**options):
    return make_plan(canonical({"data": "sample", "limit": 8} | options))


@pytest.mark.parametrize("adv", ["pgd", "trades"])
@pytest.mark.parametrize(
    ("options", "norm", "eps"), [({"eps": "l2:0.7"}, "l2", 0.7), ({"norm": "l1"}, "l1", 12)]
)
def test_the_adversary_fills_the_ball_of_its_norm(adv, options, norm, eps):
    images = torch.full((4, 1, 28, 28), 0.5)
    batch = Batch(images, torch.arange(4), torch.arange(4), [0])
    moved = plan(adv=adv, **options).recipe.adversary(warmed(config()), batch) - images
    assert THREATS[norm].norm(moved).max().item() == pytest.approx(eps, rel=1e-3)


def test_a_run_in_l2_is_measured_and_described_in_l2(tiny):
    result = ompcli.train(
        data=tiny, arch=SMALL, adv="nfgsm", eps="l2:1", epochs=6, batch_size=8, lr=0.02
    )
    assert (result.pgd.norm, result.pgd.eps) == ("l2", 1)
    assert result.pgd.robust_accuracy > 0.8
    assert "L2 1.0" in (result.run / "README.md").read_text()


@pytest.mark.parametrize(
    "options", [{"arch": "vgg11", "omp": "c", "adv": "pgd"}, {"arch": "resnet18", "wca": "aniso"}]
)
def test_the_papers_headline_steps_never_wait_for_the_device(options):
    made = plan(recipe="paper", precision="bfloat16", **options)
    net, cpu = build_network(made.config), torch.device("cpu")
    trainer = Trainer(net, defence_of(made.config), made.recipe, made.train, cpu)
    assert (trainer.capturable, trainer.bfloat16) == (True, True)
    # The meta device has no values, so anything that reads one raises. It has no autocast either.
    net.to("meta")
    tensors = [tensor.to("meta") for tensor in trainer._read(torch.arange(4))]
    setting = Setting(made.recipe.adversary, tuple(range(net.paths)))
    with mock.patch("ompcli.defences.base.mixed_precision", return_value=nullcontext()):
        batch = trainer._batch(setting.paths, *tensors)
        losses = list(trainer._losses(batch, setting.adversary))
    assert [loss.is_meta for loss in losses] == [True] * (1 + ("adv" in options))


def test_a_step_that_cannot_be_captured_goes_on_in_plain_calls(monkeypatch):
    failure = RuntimeError("operation not permitted when stream is capturing")
    monkeypatch.setattr(cuda_graphs, "rehearse", lambda work: (work(), False))
    monkeypatch.setattr(cuda_graphs, "capture", mock.Mock(side_effect=failure))
    resets = []
    run = CudaGraphs(lambda setting, x: setting * x, lambda: resets.append(1))
    assert [run(2, torch.tensor(float(n))).item() for n in range(8)] == list(range(0, 16, 2))
    assert resets == [1]
