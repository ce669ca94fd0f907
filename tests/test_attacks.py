import pytest
import torch
from ompcli.attacks.ascent import Ascent
from ompcli.threat import L2, Linf
from torch import nn

import ompcli
from helpers import OMP, Then, as_split, attack_module, linear, linear_problem, sample
from ompcli.attacks.planning import plan_attacks
from ompcli.core.options import AttackOptions, complete
from ompcli.evaluation.runner import evaluate
from ompcli.models.attacked import AttackedModel
from ompcli.models.selection import alone

NORMS = pytest.mark.parametrize(("norm", "eps", "dual"), [("linf", 0.02, 1), ("l2", 0.07, 2)])


@NORMS
@pytest.mark.parametrize("attack", ["fgsm", "pgd"])
def test_two_class_linear_optimum(attack, norm, eps, dual, device):
    module, split, margins, gaps = linear_problem(2)
    least = (margins - eps * gaps.norm(dual, dim=-1))[:, 0]
    outcome = attack_module(module, split, norm=norm, device=device, **{attack: eps})
    standing = least > 0
    assert 0.2 < standing.float().mean() < 0.8
    assert torch.equal(outcome.scores.bool(), standing)
    left = module.cpu()(outcome.images).diff()[:, 0].abs()
    torch.testing.assert_close(left[standing], least[standing], rtol=0, atol=1e-4)


@NORMS
def test_many_class_linear_optimum(norm, eps, dual):
    module, split, margins, gaps = linear_problem(10, 1000)
    standing = (margins > eps / 2 * gaps.norm(dual, dim=-1)).all(1)
    scores = attack_module(module, split, norm=norm, pgd=eps / 2).scores
    assert 0.2 < standing.float().mean() < 0.8
    assert scores[standing].all()
    assert scores.sum() - standing.sum() <= 5


def test_l2_optimum_against_the_edge_of_the_range():
    module = linear(2)
    images = torch.rand(50, 1, 4, 4).mul(2).sub(0.5).clamp(0, 1)
    labels = module(images).argmax(1)
    uphill = (module[1].weight[1 - labels] - module[1].weight[labels]).view_as(images)
    # The optimum is clip(x + t w) for the t that fills the ball.
    low, high = torch.zeros(50, 1, 1, 1), torch.full((50, 1, 1, 1), 10.0)
    for _ in range(40):
        middle = (low + high) / 2
        best = (images + middle * uphill).clamp(0, 1)
        fits = (best - images).square().sum((1, 2, 3), keepdim=True) <= 0.25
        low, high = torch.where(fits, middle, low), torch.where(fits, high, middle)
    split = as_split(images, labels, 2)
    found = attack_module(module, split, norm="l2", pgd=0.5, changes={"keep": "last"}).images
    gained, most = (((points - images) * uphill).sum((1, 2, 3)) for points in (found, best))
    torch.testing.assert_close(gained, most, rtol=1e-4, atol=0)


@pytest.mark.parametrize("kind", [Linf, L2])
@pytest.mark.parametrize("eps", [0, 1e-3, 0.3, 40])
def test_projections_land_inside_and_leave_the_inside_alone(kind, eps):
    threat, clean = kind(eps), torch.rand(64, 3, 8, 8).mul(1.4).sub(0.2).clamp(0, 1)
    points = clean + torch.randn_like(clean) * torch.logspace(-6, 1, 64).view(-1, 1, 1, 1)
    projected = threat.project(points, clean)
    assert (threat.distance(projected, clean) <= eps * 1.00001 + 1e-6).all()
    assert torch.equal(projected, projected.clamp(0, 1))
    torch.testing.assert_close(threat.project(projected, clean), projected)


def test_a_vanishing_gradient_still_gives_a_whole_l2_step():
    step = L2(1).direction(1e-30 * torch.randn(4, 1, 8, 8), torch.full((4, 1, 8, 8), 0.5))
    torch.testing.assert_close(step.flatten(1).norm(dim=1), torch.ones(4))


def test_scaling_the_logits_hides_nothing_from_the_default():
    module, split = ompcli.load(OMP), sample(100)
    loud = Then(module, lambda logits: 1000 * logits)
    bare, scaled = (attack_module(m, split, pgd="24/255").row for m in (module, loud))
    assert bare.robust_accuracy < bare.clean_accuracy - 0.15
    assert abs(scaled.robust_accuracy - bare.robust_accuracy) < 0.01
    masked = attack_module(loud, split, pgd="24/255", protocol="omp").row
    assert masked.robust_accuracy > bare.robust_accuracy + 0.1
    assert masked.zero_gradients > 50


def test_a_search_in_bfloat16_is_as_strong_and_is_judged_in_float32(monkeypatch):
    body = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 5, bias=False))
    module = nn.Sequential(Then(nn.Identity(), lambda x: 8 * x - 4), body).requires_grad_(False)
    images = torch.rand(1000, 1, 8, 8)
    split = as_split(images, module(images).argmax(1), 5)
    outcomes = []
    for native in (False, True):
        monkeypatch.setattr("ompcli.attacks.problem.has_bfloat16", lambda _, native=native: native)
        outcomes.append(attack_module(module, split, pgd="4/255"))
    exact, rough = outcomes
    assert not torch.equal(exact.images, rough.images)
    assert torch.equal(module(rough.images).argmax(1) == split.labels, rough.scores.bool())
    assert 0.2 < exact.row.robust_accuracy < 0.8
    assert abs(rough.row.robust_accuracy - exact.row.robust_accuracy) < 0.01


@pytest.mark.parametrize(
    "options", [{"restarts": 2}, {"protocol": "omp"}, {"norm": "l2", "restarts": 2}]
)
def test_the_batch_size_does_not_change_the_images(options):
    module, split, _, _ = linear_problem(5, 65)
    one, other = (attack_module(module, split, pgd=0.03, batch_size=n, **options) for n in (2, 64))
    assert torch.equal(one.scores, other.scores)
    if "protocol" in options:
        torch.testing.assert_close(one.images, other.images)


def test_the_papers_protocol_perturbs_even_a_misclassified_image():
    module, split, _, _ = linear_problem(2, 20)
    wrong = as_split(split.pixels, 1 - split.labels, 2)
    assert torch.equal(attack_module(module, wrong, pgd=0.03).images, split.pixels)
    moved = attack_module(module, wrong, pgd=0.03, protocol="omp").images - split.pixels
    torch.testing.assert_close(moved.abs(), torch.full_like(moved, 0.03))


@pytest.mark.parametrize("shift", [0.031, torch.nan])
def test_the_judge_refuses_a_candidate_outside_the_ball(shift, monkeypatch):
    module, split, _, _ = linear_problem(2, 8)
    blind = torch.zeros(8, dtype=torch.bool)
    monkeypatch.setattr(
        "ompcli.evaluation.attacker.pgd", lambda it, *rest: Ascent(it.clean + shift, blind, blind)
    )
    with pytest.raises(ompcli.OmpError, match="left its radius"):
        attack_module(module, split, pgd=0.03)


def test_an_output_of_nan_is_never_right():
    broken = Then(linear(2), lambda logits: logits * torch.nan)
    split = as_split(torch.rand(4, 1, 4, 4), torch.zeros(4, dtype=torch.long), 2)
    row = attack_module(broken, split, pgd=0.03).row
    assert row.clean_accuracy == row.robust_accuracy == 0


def test_the_attack_on_random_paths_moves_on_from_a_broken_one():
    # The mean loss is best raised by x0 going down, which only deepens the first path's defeat.
    def two_paths(x):
        margins = torch.stack([1 + 100 * x[:, 0] + 100 * x[:, 1], 1 - 30 * x[:, 0]])
        others = torch.full_like(margins, -8)
        return torch.stack([margins, torch.zeros_like(margins), others], -1)

    module = Then(nn.Flatten(), lambda pixels: two_paths(pixels - 0.5))
    split = as_split(torch.full((1, 1, 1, 2), 0.5), torch.zeros(1, dtype=torch.long), 3)
    split.pixels[..., 1] = 0.499
    ours = attack_module(module, split, paths=("random",), pgd=0.1).row
    expected_loss = attack_module(module, split, paths=("random",), pgd=0.1, loss="ce").row
    assert (ours.clean_accuracy, ours.robust_accuracy) == (1, 0)
    assert expected_loss.robust_accuracy == 0.5


def test_a_flat_spot_does_not_stop_the_default():
    def gated(pixels):
        lead = (pixels - 0.51).relu().sum(1) - 0.1
        return torch.stack([torch.zeros_like(lead), lead], 1)

    split = as_split(torch.full((5, 1, 4, 4), 0.5), torch.zeros(5, dtype=torch.long), 2)
    row = attack_module(Then(nn.Flatten(), gated), split, pgd=0.1).row
    assert (row.clean_accuracy, row.robust_accuracy, row.zero_gradients) == (1, 0, 0)


def test_a_nan_gradient_is_never_a_failed_attack():
    module, split, margins, gaps = linear_problem(2, 40)
    # Its value is untouched, and its gradient is 0 times infinity.
    poisoned = nn.Sequential(Then(nn.Identity(), lambda x: x + (0 * x).sqrt()), module)
    standing = (margins > 0.02 * gaps.norm(1, dim=-1))[:, 0]
    outcome = attack_module(poisoned, split, pgd=0.02)
    assert standing.sum() < 35
    assert torch.equal(outcome.scores.bool(), standing)


@pytest.mark.parametrize("attack", ["fgsm", "pgd", "audit", "autoattack"])
def test_radius_zero_no_right_image_and_one_image(attack):
    module, split, _, _ = linear_problem(3, 9)
    split.labels[:4] = (split.labels[:4] + 1) % 3
    row = attack_module(module, split, **{attack: 0}, batch_size=4).row
    assert row.robust_accuracy == row.clean_accuracy == pytest.approx(5 / 9)
    assert attack_module(module, split[:4], **{attack: 0.1}).row.robust_accuracy == 0
    one = attack_module(module, split[8:], **{attack: 0.5}).row
    assert (one.n, one.clean_accuracy, one.robust_accuracy) == (1, 1, 0)


@pytest.mark.parametrize("kind", [Linf, L2])
@pytest.mark.parametrize("seed", range(5))
def test_rounding_to_8_bits_stays_in_the_ball(kind, seed):
    torch.manual_seed(seed)
    threat, clean = kind(0.3 * torch.rand(()).item() ** 3), torch.randint(256, (16, 3, 8, 8)) / 255
    points = threat.project(clean + torch.randn_like(clean), clean)
    rounded = threat.to_8_bits(points, clean)
    assert torch.equal(rounded, (255 * rounded).round() / 255)
    assert (threat.distance(rounded, clean) <= threat.eps + 1e-6).all()
    assert (rounded - points).abs().max() < 1.01 / 255
    assert torch.equal(threat.to_8_bits(rounded, clean), rounded)


def test_running_out_of_memory_halves_the_batch():
    module, split, _, _ = linear_problem(4, 100)

    def small_device(images):
        if len(images) > 10:
            raise torch.OutOfMemoryError
        return images

    limited = attack_module(
        nn.Sequential(Then(nn.Identity(), small_device), module), split, pgd=0.02
    )
    assert torch.equal(limited.scores, attack_module(module, split, pgd=0.02).scores)


def test_a_callers_inference_mode_blinds_no_attack():
    options = {"pgd": "32/255", "path": 0, "limit": 20}
    (expected,) = ompcli.attack(OMP, **options).results
    assert expected.robust_accuracy < 0.5 * expected.clean_accuracy
    with torch.inference_mode():
        rows = [*ompcli.attack(OMP, **options).results, *ompcli.compare(OMP, **options).results]
        (moved,) = ompcli.transfer(OMP, OMP, **options).results
    assert [row.robust_accuracy for row in rows] == [expected.robust_accuracy] * 2
    assert moved.robust_accuracy < 0.5 * expected.clean_accuracy


@pytest.mark.parametrize("protocol", ["default", "omp"])
def test_every_radius_shares_one_pass_through_the_clean_images(protocol):
    module, split, margins, gaps = linear_problem(2, 40)
    passes, radii = [], [0.01, 0.02, 0.04]
    module.register_forward_hook(lambda _, inputs, __: passes.append(len(inputs[0])))
    specs = plan_attacks(complete(AttackOptions, {"fgsm": radii, "protocol": protocol}))
    outcomes = evaluate("", alone(AttackedModel(module, torch.device("cpu"))), split, specs, 0)
    assert passes == [40] * 4  # The judge has the other three.
    for eps, outcome in zip(radii, outcomes, strict=True):
        assert torch.equal(outcome.scores.bool(), (margins > eps * gaps.abs().sum(-1))[:, 0])
