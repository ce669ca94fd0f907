from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ompcli
from helpers import (
    NORMS,
    OMP,
    SLOW,
    WCA,
    Then,
    after,
    as_split,
    attack_module,
    linear_problem,
    sample,
)
from ompcli.attacks import masking
from ompcli.attacks.planning import as_black_box, plan_attacks
from ompcli.core.devices import exact_float32, has_bfloat16, pick_device
from ompcli.core.options import AttackOptions, complete
from ompcli.core.progress import Advance
from ompcli.evaluation.runner import evaluate
from ompcli.models.attacked import AttackedModel
from ompcli.models.modules import from_module
from ompcli.models.selection import alone


@NORMS
@pytest.mark.parametrize("classes", [2, 3, 10, 1000])
def test_a_linear_models_exact_verdict(classes, norm, eps, dual, device):
    module, split, margins, gaps = linear_problem(classes, 300)
    eps = eps / 4 if classes == 1000 else eps / 2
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
    standing = (margins > eps * gaps.norm(dual, dim=-1)).all(1)
    model = AttackedModel(module.to(device), torch.device(device), has_gradients=False)
    (spec,) = plan_attacks(complete(AttackOptions, {"audit": eps, "norm": norm, "effort": 0.2}))
    (outcome,) = evaluate("", alone(model), split, [as_black_box(spec)], 0)
    assert (list(outcome.row.stages), outcome.row.reliable) == (["Square"], False)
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
    found = ompcli.audit(rounded, split.pixels, labels, eps, device=device)
    assert 0.1 < standing.float().mean() < 0.9
    assert torch.equal(found.scores.bool(), standing)
    assert masking.ZERO_GRADIENT in found.signs
    assert found.stages["BPDA"] > 0.8 * (~standing).sum()


def test_misleading_gradients_are_found_out():
    module, split, margins, gaps = linear_problem(2, 60)
    # Its values are the linear model's, and its gradients point the other way.
    lying = Then(module, lambda logits: 2 * logits.detach() - logits)
    found = ompcli.audit(lying, split.pixels, split.labels, 0.02)
    assert masking.BPDA_WINS in found.signs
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
    assert not list(Path(".cache/results").iterdir())
    assert torch.equal(ompcli.audit(module, split.pixels, split.labels, 0.01).scores, whole.scores)


@pytest.mark.parametrize("model", [pytest.param("omp-c", marks=SLOW), "omp-a"])
def test_each_path_gets_its_own_audits_verdict(model, omp_a, device):
    model, options = (
        OMP if model == "omp-c" else omp_a,
        {"audit": "20/255", "limit": 24, "device": device},
    )
    rows = ompcli.attack(model, **options).results
    (alone,) = ompcli.attack(model, path=2, **options).results
    assert rows[2].robust_accuracy == alone.robust_accuracy < alone.clean_accuracy
    assert rows[2].stages["other paths"] > 0


@SLOW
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
    assert next(iter(outcome.row.stages)) == "APGD-CE"
    assert torch.equal(outcome.scores.bool(), standing)


def test_autoattack_takes_its_variant_for_a_random_model(device):
    module, split, _, _ = linear_problem(3, 12)
    convolved = nn.Sequential(nn.Conv2d(3, 1, 1).requires_grad_(False), module)
    colour = as_split(
        split.pixels.repeat(1, 3, 1, 1), convolved(split.pixels.repeat(1, 3, 1, 1)).argmax(1), 3
    )
    options = {"factor": 0.01 * torch.eye(3)[None], "autoattack": 0.5, "device": device}
    row = attack_module(convolved, colour, **options).row
    assert set(row.stages) <= {"APGD-CE", "APGD-DLR"}
    assert row.robust_accuracy < row.clean_accuracy - 0.5


def test_the_table_says_what_broke_and_that_it_is_no_proof(cli):
    said = " ".join(
        cli(f"attack {WCA} --audit 4/255 --pgd 4/255 --protocol paper --limit 10").out.split()
    )
    assert all(
        words in said for words in ("MultiTargeted", "No sign of masking", "upper bound", "PGD-10")
    )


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
    assert bfloat16 or row.stages["PGD"] <= 4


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


def test_autoattack_takes_a_random_model_as_low_as_it_can_go():
    module, split, margins, gaps = linear_problem(2, 100)
    factor = 0.1 * module[1].weight
    row = attack_module(module, split, factor=factor[None], autoattack=0.01, draws=400).row
    least = (margins - 0.01 * gaps.norm(1, dim=-1)) / (0.1 * gaps.norm(dim=-1))
    assert row.robust_accuracy == pytest.approx(torch.special.ndtr(least).mean().item(), abs=0.01)
    assert row.robust_accuracy < row.clean_accuracy - 0.05


def test_autoattack_runs_in_l1_reports_progress_and_is_set_against_the_audit():
    module, split, margins, gaps = linear_problem(3, 8, side=6)
    standing, events = (margins > 0.14 * gaps.abs().amax(-1)).all(1), []
    radii = {"audit": "l1:0.14", "autoattack": "l1:0.14", "fgsm": "l1:0.14"}
    model = alone(AttackedModel(module, torch.device("cpu")))
    specs = plan_attacks(complete(AttackOptions, radii))
    fgsm, ours, theirs = evaluate("", model, split, specs, 0, progress=events.append)
    assert 0 < standing.sum() < 8
    assert torch.equal(ours.scores.bool(), standing)
    assert theirs.scores[standing].all()
    assert ours.row.broken_alone == (theirs.scores - ours.scores).sum()
    assert (theirs.row.broken_alone, fgsm.row.broken_alone) == (0, None)
    assert len({event.done for event in events}) > 100


def test_a_loader_or_a_dataset_stands_for_the_tensors():
    module, split, _, _ = linear_problem(3, 50)
    expected = ompcli.audit(module, split.pixels, split.labels, 0.02).scores
    dataset = torch.utils.data.TensorDataset(split.pixels, split.labels)
    for data in (dataset, torch.utils.data.DataLoader(dataset, 7)):
        assert torch.equal(ompcli.audit(module, data, eps=0.02).scores, expected)
    with pytest.raises(ompcli.InputError, match="eps="):
        ompcli.audit(module, dataset, 0.02)


def test_the_audit_needs_no_cache(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("OMPCLI_CACHE", "file/cache")
    module, split, margins, gaps = linear_problem(2, 100)
    found = ompcli.audit(module, split.pixels, split.labels, 0.02, batch_size=2)
    assert torch.equal(found.scores.bool(), (margins > 0.02 * gaps.abs().sum(-1))[:, 0])


def test_an_audit_does_not_resume_once_the_models_file_has_changed():
    module, split, _, _ = linear_problem(3, 70)
    np.savez("data.npz", x_test=split.pixels, y_test=split.labels)
    torch.save(module.state_dict(), "weights.pt")
    source = """
import torch
from torch import nn

class Net(nn.Sequential):
    def forward(self, x):  # The change shows on no image but the fortieth.
        return super().forward(x) * torch.where(x[:, 0, 0, :1] == {pixel}, {sign}, 1)

def build():
    net = Net(nn.Flatten(), nn.Linear(16, 3))
    net.load_state_dict(torch.load("weights.pt"))
    return net
"""

    def audit(sign, progress):
        Path("net.py").write_text(source.format(pixel=split.pixels[39, 0, 0, 0].item(), sign=sign))
        options = {"data": "data.npz", "audit": 0.01, "batch_size": 2, "progress": progress}
        return ompcli.attack("net.py:build", **options).results[0]

    def interrupt(event):
        if isinstance(event, Advance) and event.done >= 64:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        audit("1", interrupt)
    assert audit("-1", lambda event: None).clean_accuracy == pytest.approx(69 / 70)


def test_a_model_that_depends_on_its_batch_is_scored_image_by_image():
    module, split, _, _ = linear_problem(3, 60)
    centred = after(lambda x: x - 0.5 * (x.mean(0) - 0.5), module)
    found = ompcli.audit(centred, split.pixels, split.labels, 0.02, effort=0.3)
    alone = torch.cat([centred(image[None]) for image in found.adversarial]).argmax(1)
    assert found.batch_dependent
    assert 0.1 < found.robust_accuracy < 0.9
    assert torch.equal(found.scores.bool(), alone == split.labels)
    unusable = nn.Sequential(module, nn.BatchNorm1d(3, track_running_stats=False))
    with pytest.raises(ompcli.InputError, match="depends on the rest of its batch"):
        ompcli.audit(unusable, split.pixels, split.labels, 0.02)


def test_a_module_may_use_torchs_own_precision_switches():
    def switching(images):
        with torch.backends.cudnn.flags(enabled=True):
            return images * (torch.get_float32_matmul_precision() == "highest")

    module, split, _, _ = linear_problem(2, 10)
    torch.set_float32_matmul_precision("high")
    try:
        with exact_float32():
            assert torch.equal(switching(split.pixels), split.pixels)
        assert torch.get_float32_matmul_precision() == "high"
        assert torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
    assert ompcli.audit(after(switching, module), split.pixels, split.labels, 0).clean_accuracy == 1


def test_the_easiest_class_is_found_however_far_its_logit_is():
    # The farther a class, the steeper it is, and only the last two are within reach.
    layer = nn.Linear(16, 32).requires_grad_(False)
    layer.weight.zero_()
    layer.bias.copy_(torch.cat([torch.zeros(1), -1 - 0.05 * torch.arange(31.0)]))
    layer.weight[1:] = torch.randn(31, 16).sign() * (-layer.bias[1:, None] / 16)
    layer.weight[1:] *= torch.linspace(6, 10.2, 31)[:, None]
    layer.bias -= 0.5 * layer.weight.sum(1)
    module, images = nn.Sequential(nn.Flatten(), layer), torch.full((1, 1, 4, 4), 0.5)
    found = ompcli.audit(module, images, torch.zeros(1).long(), 0.1)
    assert module(found.adversarial).argmax() >= 29
