from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ompcli
from helpers import OMP, WCA, Then, as_split, attack_module, linear_problem, sample
from ompcli.attacks import masking
from ompcli.core.devices import has_bfloat16, pick_device
from ompcli.core.progress import Advance
from ompcli.models.attacked import AttackedModel
from ompcli.models.modules import from_module

NORMS = pytest.mark.parametrize(("norm", "eps", "dual"), [("linf", 0.01, 1), ("l2", 0.035, 2)])


def after(function, module):
    return nn.Sequential(Then(nn.Identity(), function), module)


@NORMS
@pytest.mark.parametrize("classes", [2, 3, 10, 1000])
def test_a_linear_models_exact_verdict(classes, norm, eps, dual, device):
    module, split, margins, gaps = linear_problem(classes, 300)
    eps = eps / 2 if classes == 1000 else eps
    standing = (margins > eps * gaps.norm(dual, dim=-1)).all(1)
    found = ompcli.audit(module, split.pixels, split.labels, eps, norm=norm, device=device)
    assert 0.1 < standing.float().mean() < 0.9
    assert torch.equal(found.scores.bool(), standing)
    assert sum(found.stages.values()) == (~standing).sum()
    assert found.signs == []
    assert torch.equal(module(found.adversarial).argmax(1) == split.labels, standing)


@NORMS
def test_square_alone_comes_near_a_linear_optimum(norm, eps, dual, device):
    module, split, margins, gaps = linear_problem(3, 100)
    standing = (margins > 2 * eps * gaps.norm(dual, dim=-1)).all(1)
    options = {"audit": 2 * eps, "norm": norm, "changes": {"attack": "black-box"}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ompcli.attacks.square.square.__defaults__", (1000,))
        patch.setattr(
            "helpers.AttackedModel", lambda *place: AttackedModel(*place, has_gradients=False)
        )
        outcome = attack_module(module, split, device=device, **options)
    assert list(outcome.row.stages) == ["square"]
    assert outcome.scores[standing].all()
    assert 100 - outcome.scores.sum() >= (0.99 if norm == "linf" else 0.7) * (~standing).sum()


@pytest.fixture(scope="module")
def bare():
    module, split = ompcli.load(WCA), sample(40)

    def audit(wrapped):
        return ompcli.audit(wrapped, split.pixels, split.labels, "4/255")

    return module, audit, audit(module)


@pytest.mark.parametrize(
    ("function", "signs"),
    [(lambda z: 1000 * z, []), (lambda z: z.softmax(-1), [masking.PROBABILITIES])],
)
def test_a_changed_output_hides_nothing(bare, function, signs):
    module, audit, expected = bare
    found = audit(Then(module, function))
    assert 0.1 < expected.robust_accuracy < expected.clean_accuracy - 0.1
    assert (found.robust_accuracy, found.signs) == (expected.robust_accuracy, signs)


@pytest.mark.parametrize(
    "cut", [lambda x: (31 * x).round() / 31, lambda x: (31 * x + 0.5).byte() / 31]
)
def test_rounded_input_is_seen_through(cut, device):
    module, split, _, _ = linear_problem(5, 100)
    rounded, eps = after(cut, module), 0.02
    labels = rounded(split.pixels).argmax(1)
    # Each pixel can take the levels of its two extremes, so the best case is still linear.
    low, high = (cut(split.pixels + side * eps).flatten(1)[:, None] for side in (-1, 1))
    uphill = module[1].weight - module[1].weight[labels, None]
    bias = module[1].bias - module[1].bias[labels, None]
    standing = (torch.maximum(uphill * low, uphill * high).sum(-1) + bias <= 0).all(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ompcli.attacks.square.square.__defaults__", (100,))
        found = ompcli.audit(rounded, split.pixels, labels, eps, device=device)
    assert 0.1 < standing.float().mean() < 0.9
    assert torch.equal(found.scores.bool(), standing)
    assert masking.BLIND in found.signs
    assert found.stages["bypass"] > 0.8 * (~standing).sum()


def test_misleading_gradients_are_found_out():
    module, split, margins, gaps = linear_problem(2, 60)
    # Its values are the linear model's, and its gradients point the other way.
    lying = Then(module, lambda logits: 2 * logits.detach() - logits)
    found = ompcli.audit(lying, split.pixels, split.labels, 0.02)
    assert "Square beats PGD" in found.signs
    assert torch.equal(found.scores.bool(), (margins > 0.02 * gaps.norm(1, dim=-1))[:, 0])


def test_noise_on_the_input_is_detected_and_has_its_closed_form(device):
    module, split, margins, gaps = linear_problem(2, 200)
    noisy = after(lambda x: x + 0.05 * torch.randn_like(x), module)
    options = {"draws": 200, "device": device}
    found, again = (ompcli.audit(noisy, split.pixels, split.labels, 0.02, **options) for _ in "12")
    left = (margins - 0.02 * gaps.norm(1, dim=-1)) / (0.05 * gaps.norm(dim=-1))
    assert (found.noisy, found.gradient_draws, found.signs) == (True, 8, [])
    assert found.robust_accuracy == pytest.approx(torch.special.ndtr(left).mean().item(), abs=0.01)
    assert torch.equal(found.scores, again.scores)


def test_the_callers_module_is_left_as_it_was():
    module = nn.Sequential(
        nn.Conv2d(1, 4, 3),
        nn.BatchNorm2d(4),
        nn.Dropout(),
        Then(nn.ReLU(), lambda x: x.view(len(x), -1)),
        nn.Linear(144, 3),
    )
    images = torch.rand(20, 1, 8, 8)
    labels = module.eval()(images).argmax(1)
    state, stream = (
        {k: v.clone() for k, v in module.train().state_dict().items()},
        torch.get_rng_state(),
    )
    with torch.inference_mode():
        found = ompcli.audit(module, images, labels, 0.1)
    assert (found.clean_accuracy, found.noisy, found.zero_gradients) == (1, False, 0)
    assert found.robust_accuracy < 0.5
    assert all(layer.training for layer in module.modules())
    assert all(
        p.requires_grad and p.grad is None and p.is_contiguous() for p in module.parameters()
    )
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), stream)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": torch.randn(4, 1, 4, 4)}, "before any normalisation"),
        ({"images": torch.rand(4, 1, 5, 5)}, "cannot take 1x5x5"),
        ({"labels": torch.tensor([0, 1, 2, 3])}, "labels reach 3"),
        ({"labels": torch.tensor([0])}, "4 images and 1 labels"),
        ({"eps": 8}, "did you mean"),
    ],
)
def test_bad_arguments(change, message):
    module, split, _, _ = linear_problem(3, 4)
    with pytest.raises(ompcli.InputError, match=message):
        ompcli.audit(**{"module": module, "images": split.pixels, "labels": split.labels} | change)


def test_an_interrupted_audit_resumes_to_the_same_result():
    module, split, _, _ = linear_problem(6, 100)
    seen = []
    counted = Then(module, lambda logits: seen.append(len(logits)) or logits)

    def audit(progress=lambda event: None):
        seen.clear()
        options = {"batch_size": 2, "device": "cpu", "progress": progress}
        return ompcli.audit(counted, split.pixels, split.labels, 0.01, **options), sum(seen)

    def interrupt(event):
        if isinstance(event, Advance) and event.done > 70:
            raise KeyboardInterrupt

    whole, cost = audit()
    with pytest.raises(KeyboardInterrupt):
        audit(interrupt)
    resumed, rest = audit()
    assert rest < cost / 2
    assert resumed.stages == whole.stages
    assert torch.equal(resumed.adversarial, whole.adversarial)
    assert not list(Path(".cache/unfinished").iterdir())
    assert torch.equal(ompcli.audit(module, split.pixels, split.labels, 0.01).scores, whole.scores)


@pytest.mark.parametrize("model", ["omp-c", "omp-a"])
def test_each_path_gets_its_own_audits_verdict(model, omp_a, device):
    model, options = (
        OMP if model == "omp-c" else omp_a,
        {"audit": "20/255", "limit": 24, "device": device},
    )
    rows = ompcli.attack(model, **options).results
    (alone,) = ompcli.attack(model, path=2, **options).results
    assert rows[2].robust_accuracy == alone.robust_accuracy < alone.clean_accuracy
    assert rows[2].stages["other paths"] > 0


def test_on_random_paths_it_beats_long_pgd_on_the_expected_loss(omp_a, device):
    options = {"path": "random", "limit": 24, "device": device}
    (audited,) = ompcli.attack(omp_a, audit="8/255", **options).results
    (expected,) = ompcli.attack(omp_a, pgd="8/255", loss="ce", steps=50, **options).results
    assert audited.robust_accuracy <= expected.robust_accuracy


@pytest.mark.parametrize("classes", [2, 3, 5])
def test_autoattack_on_a_linear_model(classes):
    module, split, margins, gaps = linear_problem(classes, 12)
    standing = (margins > 0.02 * gaps.norm(1, dim=-1)).all(1)
    outcome = attack_module(module, split, autoattack=0.02)
    assert list(outcome.row.stages) == ["standard"]
    assert torch.equal(outcome.scores.bool(), standing)


def test_autoattack_takes_its_variant_for_a_random_model(device):
    module, split, _, _ = linear_problem(3, 12)
    convolved = nn.Sequential(nn.Conv2d(3, 1, 1).requires_grad_(False), module)
    colour = as_split(
        split.pixels.repeat(1, 3, 1, 1), convolved(split.pixels.repeat(1, 3, 1, 1)).argmax(1), 3
    )
    options = {"factor": 0.01 * torch.eye(3)[None], "autoattack": 0.5, "device": device}
    row = attack_module(convolved, colour, **options).row
    assert list(row.stages) == ["rand"]
    assert row.robust_accuracy < row.clean_accuracy - 0.5


def test_the_table_says_what_broke_and_that_it_is_no_proof(cli):
    said = " ".join(
        cli(f"attack {WCA} --audit 4/255 --pgd 4/255 --protocol paper --limit 10").out.split()
    )
    assert all(words in said for words in ("margin", "No sign of masking", "upper bound", "PGD-10"))


@pytest.mark.parametrize("bfloat16", [False, True])
def test_images_on_a_plateau_fall_as_they_do_to_autoattack(cifar, monkeypatch, bfloat16):
    # Label smoothing leaves these standing after 10 steps in float32, where bfloat16's rounding
    # shakes some loose. AutoAttack's APGD breaks all eight.
    if bfloat16 and not has_bfloat16(pick_device("auto")):
        pytest.skip("needs native bfloat16")
    monkeypatch.setattr("ompcli.attacks.problem.has_bfloat16", lambda device: bfloat16)
    some = cifar[torch.tensor([75, 291, 391, 1665, 1920, 2189, 2445, 2513])]
    np.savez("hard.npz", x_test=some.pixels, y_test=some.labels)
    (row,) = ompcli.attack("cifar10-wca-aniso", data="hard.npz", audit="8/255").results
    assert row.robust_accuracy < 0.13
    assert bfloat16 or row.stages["long runs"] >= 4


def in_a_float32_buffer(logits):
    return torch.zeros(logits.shape).index_put((torch.arange(len(logits)),), logits)


@pytest.mark.parametrize(
    ("then", "offset", "rounded"),
    [(torch.clone, 0, True), (in_a_float32_buffer, 0, False), (torch.clone, 1000, False)],
)
def test_only_a_module_that_bears_bfloat16_is_searched_in_it(monkeypatch, then, offset, rounded):
    for owner in ("attacks.problem", "models.modules"):
        monkeypatch.setattr(f"ompcli.{owner}.has_bfloat16", lambda device: True)
    module, split, margins, gaps = linear_problem(2, 100)
    module[1].bias += offset
    module, images, eps = Then(module, then), split.images(), 4 / 255
    assert from_module(module, images, torch.device("cpu"), None).autocast == rounded
    found = ompcli.audit(module, images, split.labels, eps=eps, device="cpu")
    assert found.scores.bool().tolist() == (margins > eps * gaps.abs().sum(-1)).all(1).tolist()


def test_a_module_that_normalises_its_input_in_place():
    module, split, margins, gaps = linear_problem(2, 100)
    module[1].bias += 0.5 * module[1].weight.sum(1)
    module.register_forward_pre_hook(lambda _, inputs: inputs[0].sub_(0.5))
    found = ompcli.audit(module, split.pixels, split.labels, 0.02)
    assert found.clean_accuracy == 1
    assert torch.equal(found.scores.bool(), (margins > 0.02 * gaps.abs().sum(-1))[:, 0])
