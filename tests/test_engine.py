"""The step, the engine around it, and ompcli.pgd."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional

import ompcli
from helpers import Then, as_split, attack_module, linear, linear_problem
from ompcli.attacks.apgd import Halving
from ompcli.attacks.criteria import Criterion, Targeted
from ompcli.attacks.engine import Pace, best_iterate
from ompcli.attacks.problem import Problem, _Objective, radii
from ompcli.attacks.rules import Falling, Fixed
from ompcli.attacks.step import Evaluation, Runs, evaluate, move, step
from ompcli.models.attacked import AttackedModel
from ompcli.threats import THREATS

LINF = THREATS["linf"]


@pytest.mark.parametrize("threat", THREATS.values(), ids=THREATS)
@pytest.mark.parametrize("rule", [Falling(10), Halving(10)])
@pytest.mark.parametrize("criterion", [Criterion(), Targeted(1)])
def test_the_step_never_waits_for_the_device(threat, rule, criterion):
    # The meta device has no values, so anything that reads one raises.
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5))
    clean = torch.empty(6, 3, 8, 8, device="meta")
    labels = torch.empty(6, dtype=torch.long, device="meta")
    model = AttackedModel(module.to("meta"), torch.device("cpu"))
    problem = Problem(model, clean, labels, labels, radii(0.1, clean), threat, 0, criterion, True)
    objective, runs = _Objective(problem, "margin", False), Runs.starting(clean, problem.eps, clean)
    runs = rule.begin(replace(runs, best=clean, best_score=runs.sharpness.double()))
    runs = evaluate(runs, objective)
    for number in range(3):
        runs = step(rule.prepare(runs, number), objective, threat)
    assert (runs.best.shape, runs.done.shape, runs.best.is_meta) == (clean.shape, (6,), True)
    with pytest.raises((RuntimeError, NotImplementedError)):
        bool(runs.done.any())


def grey(count):
    clean = torch.full((count, 1, 1, 1), 0.5)
    return Runs.starting(clean, radii(0.4, clean), clean)


def test_each_row_has_its_own_step_size_and_momentum():
    runs = grey(2)
    runs = replace(
        runs,
        gradient=torch.ones_like(runs.clean),
        step_size=torch.tensor([0.1, 0.2]).view(2, 1, 1, 1),
        momentum=torch.tensor([0.0, 0.25]).view(2, 1, 1, 1),
        previous=runs.clean + 0.1,
    )
    # x + 0.75 (z - x) + 0.25 (x - previous), as in APGD's Algorithm 1.
    assert move(runs, LINF).points.flatten().tolist() == pytest.approx([0.6, 0.625])


def test_apgds_checkpoints_are_the_papers():
    assert list(Halving(100).checkpoints()) == [22, 41, 57, 70, 80, 87, 93, 99]


def test_apgd_halves_its_step_until_it_finds_a_peak_inside_the_ball():
    def objective(points, runs):
        loss = -(points.flatten() - 0.637).abs()
        return Evaluation(loss, loss.detach(), runs.done)

    found = best_iterate(grey(1), objective, LINF, Halving(100), 1, Pace(1, False))
    assert found.points.item() == pytest.approx(0.637, abs=2e-3)


def rising(thresholds, seen):
    """Each run is done once its pixel passes its threshold."""

    def objective(points, runs):
        seen.append(runs.row.tolist())
        pixel = points.flatten()
        return Evaluation(pixel, pixel.detach(), pixel.detach() > thresholds[runs.row])

    return objective


def test_a_run_that_is_done_is_dropped_with_its_images_other_runs():
    seen, thresholds = [], torch.tensor([0.55, 0.75, 2, 2])
    arguments = (grey(4), rising(thresholds, seen), LINF, Fixed(4, 0.1), 8, Pace(1, False))
    found = best_iterate(*arguments, images=torch.tensor([0, 1, 1, 2]))
    assert found.points.flatten().tolist() == pytest.approx([0.6, 0.8, 0.8, 0.9])
    assert seen == [[0, 1, 2, 3]] * 2 + [[1, 2, 3]] * 2 + [[3]]


def test_a_run_that_float32_does_not_confirm_goes_on():
    arguments = (grey(1), rising(torch.tensor([0.55]), []), LINF, Fixed(4, 0.1), 8, Pace(1, False))
    found = best_iterate(*arguments, confirm=lambda runs: runs.best.flatten() > 0.75)
    assert found.points.item() == pytest.approx(0.8)


@pytest.mark.parametrize("attack", ["pgd", "audit"])
def test_a_gpus_pace_gives_the_cpus_verdicts_at_a_few_sizes(attack, monkeypatch):
    module, sizes = nn.Sequential(linear(30), nn.ReLU(), nn.Linear(30, 10)), set()
    images = torch.rand(60, 1, 4, 4)
    split, options = (
        as_split(images, module(images).argmax(1), 10),
        {attack: 0.02, "batch_size": 16},
    )
    expected = attack_module(module, split, **options)

    def watched(runs, *rest, **keywords):
        sizes.add(len(runs))
        return step(runs, *rest, **keywords)

    monkeypatch.setattr(Pace, "of", lambda device: Pace(4, True))
    monkeypatch.setattr("ompcli.attacks.engine.step", watched)
    found = attack_module(module, split, **options)
    assert 10 < expected.scores.sum() < 50
    assert torch.equal(found.scores, expected.scores)
    assert {16} <= sizes <= {2, 4, 8, 16}


@pytest.mark.parametrize(("eps", "dual"), [("linf:0.02", 1), ("l2:0.07", 2)])
def test_pgd_on_tensors_reaches_the_optimum_of_every_image(eps, dual, device):
    module, split, margins, gaps = linear_problem(2, 50)
    module, split = module.to(device), split.to(device)
    found = ompcli.pgd(module, split.pixels, split.labels, eps)
    left = module(found).diff()[:, 0] * (2 * split.labels - 1)
    least = margins - float(eps.partition(":")[2]) * gaps.norm(dual, dim=-1)
    assert (least < 0).any()
    assert (found.device.type, found.requires_grad) == (device, False)
    torch.testing.assert_close(left.cpu(), least[:, 0], rtol=0, atol=0.02)


def test_pgd_leaves_a_training_module_as_it_was():
    viewing = Then(nn.ReLU(), lambda x: x.view(len(x), -1))  # It fails on channels-last images.
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), viewing, nn.Linear(144, 3))
    images, labels, passes = torch.rand(8, 3, 8, 8), torch.arange(8) % 3, []
    module(images).sum().backward()
    module[0].eval().bias.requires_grad_(False)
    state = {key: value.clone() for key, value in module.state_dict().items()}
    gradients = [parameter.grad.clone() for parameter in module.parameters()]
    module.register_forward_hook(lambda *call: passes.append(len(call[2])))
    with torch.inference_mode():
        found = ompcli.pgd(module, images, labels, 0.1, steps=7)
    assert passes == [8] * 7
    assert [layer.training for layer in module] == [False, True, True, True]
    assert [p.requires_grad for p in module.parameters()] == [True, False, True, True, True, True]
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    torch.testing.assert_close([p.grad for p in module.parameters()], gradients, rtol=0, atol=0)
    before, after = (functional.cross_entropy(module.eval()(x), labels) for x in (images, found))
    assert after > before + 0.1


def test_pgd_keeps_the_gradient_channels_last_behind_pooling_and_slices():
    layouts = []

    def watched(features):
        features.register_hook(lambda gradient: layouts.append(gradient.stride(1)))
        return features

    module = nn.Sequential(
        Then(nn.Conv2d(3, 4, 3), watched),
        Then(nn.Identity(), lambda x: watched(x[:, :, ::2, ::2].clone())),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )
    ompcli.pgd(module, torch.rand(2, 3, 8, 8), torch.zeros(2).long(), steps=1)
    assert layouts == [1, 1]


def test_pgd_within_the_callers_autocast_leaves_the_weights_trainable():
    module, images = nn.Sequential(nn.Flatten(), nn.Linear(16, 3)), torch.rand(4, 1, 4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        module(ompcli.pgd(module, images, torch.zeros(4).long())).sum().backward()
    assert module[1].weight.grad.abs().sum() > 0


def test_pgd_refuses_normalised_images():
    with pytest.raises(ompcli.InputError, match="normalise inside the module"):
        ompcli.pgd(nn.Flatten(), torch.randn(4, 1, 2, 2), torch.zeros(4).long())
