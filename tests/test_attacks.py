import pytest
import torch
from scipy.optimize import linprog
from torch import nn

import ompcli
from helpers import (
    NORMS,
    OMP,
    Then,
    after,
    as_split,
    attack_module,
    linear,
    linear_problem,
    problem_of,
    sample,
)
from ompcli.attacks.planning import plan_attacks
from ompcli.core.options import AttackOptions, complete
from ompcli.evaluation.runner import evaluate
from ompcli.models.attacked import AttackedModel
from ompcli.models.selection import alone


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
    assert scores.sum() - standing.sum() <= (10 if norm == "l1" else 5)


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


def test_scaling_the_logits_hides_nothing_from_the_default():
    module, split = ompcli.load(OMP), sample(100)
    loud = Then(module, lambda logits: 1000 * logits)
    bare, scaled = (attack_module(m, split, pgd="24/255").row for m in (module, loud))
    assert bare.robust_accuracy < bare.clean_accuracy - 0.15
    assert abs(scaled.robust_accuracy - bare.robust_accuracy) < 0.01
    masked = attack_module(loud, split, pgd="24/255", protocol="omp").row
    assert masked.robust_accuracy > bare.robust_accuracy + 0.1
    assert masked.zero_gradients > 50


def test_a_search_in_bfloat16_is_as_strong_and_is_scored_in_float32(monkeypatch):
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
def test_the_verifier_refuses_a_candidate_outside_the_ball(shift):
    module, split, _, _ = linear_problem(2, 8)
    problem, verifier = problem_of(module, split, 0.03)
    with pytest.raises(ompcli.OmpError, match="left its radius"):
        verifier.submit("faulty", torch.arange(8), problem.clean + shift)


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


@pytest.mark.parametrize("attack", ["fgsm", "pgd", "apgd", "audit", "autoattack"])
def test_radius_zero_no_right_image_and_one_image(attack):
    module, split, _, _ = linear_problem(3, 9)
    split.labels[:4] = (split.labels[:4] + 1) % 3
    row = attack_module(module, split, **{attack: 0}, batch_size=4).row
    assert row.robust_accuracy == row.clean_accuracy == pytest.approx(5 / 9)
    assert attack_module(module, split[:4], **{attack: 0.1}).row.robust_accuracy == 0
    one = attack_module(module, split[8:], **{attack: 0.5}).row
    assert (one.n, one.clean_accuracy, one.robust_accuracy) == (1, 1, 0)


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
    # The verifier has the other three. Under our rules, it is spared the images that have fallen.
    standing = [40, *(int(outcome.scores.sum()) for outcome in outcomes[:2])]
    assert passes == [40, *(standing if protocol == "default" else [40] * 3)]
    for eps, outcome in zip(radii, outcomes, strict=True):
        assert torch.equal(outcome.scores.bool(), (margins > eps * gaps.abs().sum(-1))[:, 0])


@pytest.mark.parametrize("mask", [-torch.inf, -1e4, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("count", [1, 90])
def test_masked_classes_change_nothing(mask, count):
    module, split = ompcli.load(OMP), sample(40)
    masked = Then(module, lambda logits: nn.functional.pad(logits, (0, count), value=mask))
    bare, found = (attack_module(m, split, pgd="20/255", steps=5) for m in (module, masked))
    assert 0.1 < bare.row.robust_accuracy < bare.row.clean_accuracy - 0.1
    assert found.row.clean_accuracy == bare.row.clean_accuracy
    assert torch.equal(found.scores, bare.scores)


def test_the_literatures_pgd_is_the_plain_loop(cli):
    module, split = nn.Sequential(linear(20, 28), nn.Tanh(), nn.Linear(20, 10)), sample(10)
    module[0][1].weight.mul_(0.05), module[0][1].bias.mul_(0.05)
    outcome = attack_module(
        module, split, pgd=0.1, protocol="madry", changes={"random_start": False}
    )
    points = clean = split.images()
    for _ in range(20):
        loss = nn.functional.cross_entropy(module(points.requires_grad_()), split.labels)
        points = points.detach() + 0.025 * torch.autograd.grad(loss, points)[0].sign()
        points = points.clamp(clean - 0.1, clean + 0.1).clamp(0, 1)
    assert ((outcome.images - points).abs() < 1e-6).float().mean() > 0.99
    line = f"attack {OMP} --path 0 --limit 2 --pgd 8/255"
    assert "\nPGD-20 " in cli(f"{line} --protocol madry").out
    assert "PGD-20" not in cli(line).out.replace("margin PGD-20", "")


def test_apgd_is_as_strong_as_the_reference_code():
    from pyautoattack.autopgd_base import APGDAttack

    module = nn.Sequential(
        nn.Flatten(),
        nn.Linear(64, 64),
        nn.ReLU(),
        nn.Linear(64, 64),
        nn.ReLU(),
        nn.Linear(64, 10, bias=False),
    )
    module = after(lambda x: 40 * x - 20, module).requires_grad_(False)
    images = torch.rand(500, 1, 8, 8)
    labels = module(images).argmax(1)
    ours = attack_module(module, as_split(images, labels, 10), apgd=0.01)
    theirs = module(APGDAttack(module, eps=0.01, device="cpu").perturb(images, labels))
    standing = (theirs.argmax(1) == labels).float().mean().item()
    assert 0.2 < standing < 0.8
    assert ours.row.robust_accuracy == pytest.approx(standing, abs=0.005)


def reachable_lead(module, image, target, eps):
    """The most that a linear model's target class can lead by in Linf, as a linear programme."""
    weight, logits = module[1].weight.double(), module(image[None])[0].double()
    others = [place for place in range(len(logits)) if place != target]
    rows = torch.cat([weight[others] - weight[target], torch.ones(len(others), 1)], 1)
    lead = logits[target] - logits[others]
    bounds = [(-eps, eps)] * weight.shape[1] + [(None, None)]
    return -linprog([0] * weight.shape[1] + [-1], rows.numpy(), lead.numpy(), bounds=bounds).fun


@pytest.mark.parametrize("attack", ["pgd", "apgd", "audit"])
def test_a_targeted_attack_reaches_a_linear_models_optimum(attack):
    module, split, _, _ = linear_problem(5, 150)
    leads = torch.tensor([reachable_lead(module, image, 2, 0.04) for image in split.pixels])
    standing = (leads < 0) | (split.labels == 2)
    loss = {} if attack == "audit" else {"loss": "margin"}
    outcome = attack_module(module, split, target=2, **{attack: 0.04}, **loss)
    assert 0.3 < standing.float().mean() < 0.8
    # With four classes to pass at once, one run can stop just short. The audit does not.
    decided = leads.abs() > (0 if attack == "audit" else 0.05)
    assert decided.float().mean() > 0.9
    assert torch.equal(outcome.scores.bool()[decided], standing[decided])
    assert (module(outcome.images)[outcome.scores == 0].argmax(1) == 2).all()
    assert attack_module(module, split, pgd=0.04).scores.sum() < standing.sum() - 10


def test_a_target_is_named_or_numbered_and_never_ignored(cli):
    line = "attack sample-wca --limit 20 --pgd 32/255 --steps 5"
    by_name, by_number = (cli(f"{line} --json --target {t}").json["results"][0] for t in ("Bag", 8))
    assert (by_name["target"], by_name["target_name"]) == (8, "bag")
    assert by_name["robust_accuracy"] == by_number["robust_accuracy"] < by_name["clean_accuracy"]
    assert "unknown --target 'bags'" in cli(f"{line} --target bags").err
    assert "no effect on --autoattack" in cli(f"{line} --target bag --autoattack 8/255").err


def test_a_radius_names_its_norm(cli):
    line = f"attack {OMP} --path 0 --limit 4 --fgsm 8/255 --fgsm l2:0.25,0.5,L1:12"
    found = [(row["norm"], row["eps"]) for row in cli(f"{line} --json").json["results"]]
    assert found == [("linf", 8 / 255), ("l2", 0.25), ("l2", 0.5), ("l1", 12)]
    assert ["margin", "FGSM", "L1", "12"] in [
        text.split()[:4] for text in cli(line).out.splitlines()
    ]
    assert "unknown norm 'l0'" in cli("attack --pgd l0:3").err


@pytest.mark.parametrize("line", ["--steps 1000000000", "--restarts 1000000000", "--effort 1e9"])
def test_an_endless_attack_is_refused_at_once(cli, line):
    assert f"{line.split()[0]} cannot be" in cli(f"attack --pgd 8/255 --audit 8/255 {line}").err
