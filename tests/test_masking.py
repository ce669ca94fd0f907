"""Each sign of gradient masking, and the audit on defences that only hide a gradient."""

import numpy as np
import pytest
import torch
from masked import DEFENCES, Wrapped, accuracy, int8, transferred
from torch import nn
from torch.nn import functional

import ompcli
from helpers import Then, after, as_split, attack_module, linear_problem, problem_of
from ompcli.attacks import masking
from ompcli.attacks.bpda import Approximation, approximated
from ompcli.attacks.derivatives import STRAIGHT_THROUGH

EPS = 6 / 255


@pytest.fixture(scope="module")
def bare():
    """A small network that has learnt ten noisy colour patterns, with its worst examples."""
    torch.manual_seed(0)
    patterns, labels = torch.rand(10, 3, 4, 4), torch.arange(640) % 10
    coarse = 0.5 + 0.14 * (patterns[labels] - 0.5) + 0.02 * torch.randn(640, 3, 4, 4)
    images = (255 * functional.interpolate(coarse, 32, mode="bilinear")).round() / 255
    convolutions = [nn.Conv2d(3, 12, 4, 4), nn.ReLU(), nn.Conv2d(12, 12, 2, 2), nn.ReLU()]
    net = nn.Sequential(Centre(), *convolutions, nn.Flatten(), nn.Linear(192, 10))
    optimiser = torch.optim.Adam(net.parameters(), 0.003)
    for rows in torch.arange(640).repeat(10).split(64):
        optimiser.zero_grad()
        functional.cross_entropy(net(images[rows]), labels[rows]).backward()
        optimiser.step()
    order = labels[:40].argsort(stable=True)
    net, images, labels = net.eval().requires_grad_(False), images[order], labels[order]
    return net, images, labels, transferred(net, images, labels, EPS / 2)


class Centre(nn.Module):
    def forward(self, images):
        return 16 * images - 8


def rounded(values, levels):
    return (levels * values).round() / levels


MORE = {
    "one member": lambda net, x: 0.9 * net(rounded(x, 255)) + 0.1 * net(x.flip(3)),
    "one-hot": lambda net, x: functional.one_hot(net(x).argmax(1), 10).float(),
    "cold softmax": lambda net, x: (1000 * net(x)).softmax(1),
    "rounded logits": lambda net, x: rounded(net(x), 2),
}
CASES = DEFENCES | {name: lambda net, f=f: Wrapped(net, f) for name, f in MORE.items()}


@pytest.mark.parametrize("name", [name for name in CASES if name != "int8 kernels"])
def test_a_defence_that_only_hides_its_gradient(name, bare):
    net, images, labels, examples = bare
    defended = CASES[name](net)
    found = ompcli.audit(defended, images, labels, EPS / 2, effort=0.3, device="cpu")
    truth = accuracy(defended, examples, labels, 200)
    assert 0.1 < truth < found.clean_accuracy - 0.1
    assert found.reliable or name.startswith("compiled")
    assert found.robust_accuracy <= truth + 0.02 or not found.reliable


def test_a_random_model_is_found_out_behind_a_one_hot_output(bare):
    assert ompcli.audit(DEFENCES["noisy votes"](bare[0]), *bare[1:3], 0).noisy
    assert not ompcli.audit(DEFENCES["votes"](bare[0]), *bare[1:3], 0).noisy


def test_real_int8_kernels(bare):
    net, images, labels, examples = bare
    defended = int8(net, images)
    found = ompcli.audit(defended, images, labels, EPS / 2, effort=0.3, device="cpu")
    assert found.reliable
    assert found.robust_accuracy <= accuracy(defended, examples, labels) + 0.02


@pytest.mark.parametrize("eps", [1e-7, 1e-4, EPS / 2, 0.5])
def test_an_unmasked_network_shows_no_sign_at_any_radius(eps, bare):
    found = ompcli.audit(*bare[:3], eps)
    assert (found.signs, found.masked, found.reliable) == ([], 0, True)


def test_the_default_pgd_checks_its_gradient_and_acts_on_it(bare):
    net, images, labels, _ = bare
    split, defended = as_split(images, labels, 10), CASES["one member"](net)
    own, found = (attack_module(m, split, pgd=EPS / 2).row for m in (net, defended))
    assert found.signs == [masking.BPDA_WINS]
    assert found.robust_accuracy <= own.robust_accuracy + 0.05 < own.clean_accuracy


def opaque(module):
    """The module's answers as one-hot rows, from outside torch."""
    weight, bias = (tensor.numpy() for tensor in (module[1].weight, module[1].bias))

    def answer(images):
        logits = images.detach().flatten(1).numpy() @ weight.T + bias
        return torch.from_numpy(np.eye(len(bias), dtype=np.float32)[logits.argmax(1)])

    return Then(nn.Identity(), answer)


@pytest.mark.parametrize("attack", ["pgd", "audit"])
def test_a_model_that_cannot_be_seen_is_marked_not_reliable(attack, cli):
    module, split, _, _ = linear_problem(3, 30)
    options = {"audit": 0.02, "effort": 0.02} if attack == "audit" else {"pgd": 0.02}
    row = attack_module(opaque(module), split, **options).row
    assert (row.reliable, masking.ZERO_GRADIENT in row.signs) == (False, True)
    assert row.masked == round(30 * row.robust_accuracy)


def test_finite_differences_expose_a_wrong_gradient_and_clear_a_true_one():
    module, split, _, _ = linear_problem(4, 30)
    problem, _ = problem_of(module, split, 0.02)
    true = masking._gradient(problem, problem.clean)
    assert not masking.unpredictive(problem, problem.clean, true).any()
    assert masking.unpredictive(problem, problem.clean, -true).all()
    assert masking.unpredictive(problem, problem.clean, 0 * true).all()


def test_the_probes_are_survivors_of_every_class():
    module, split, _, _ = linear_problem(4, 200)
    split = split[split.labels.argsort()]
    problem, verifier = problem_of(module, split, 0.02)
    verifier.submit("pgd", torch.arange(200), ompcli.pgd(module, split.pixels, split.labels, 0.02))
    rows = masking.probe_rows(verifier, 6)
    assert torch.isin(rows, verifier.open_rows()).all()
    assert set(problem.labels[rows].tolist()) == set(problem.labels[verifier.open_rows()].tolist())


def test_an_audit_that_breaks_nothing_even_at_a_huge_radius_is_not_reliable():
    # Around each image the model is smooth and true to its gradient, which leads nowhere.
    def answer(pixels):
        cliff = (pixels[:, :1].detach() - 0.52).abs() < 1e-4
        return torch.cat([20 - 40.0 * cliff + pixels[:, 1:2], -pixels[:, 2:3]], 1)

    module, split = Then(nn.Flatten(), answer), linear_problem(2, 10)[1]
    found = ompcli.audit(module, split.pixels, 0 * split.labels, 0.01, effort=0.02)
    assert (found.signs, found.reliable) == ([masking.LARGE_RADIUS], False)


@pytest.mark.parametrize(
    "hide",
    [
        lambda x: (200 * x).floor() / 200,
        lambda x: (200 * x).to(torch.int32) / 200,
        lambda x: torch.div(200 * x, 1, rounding_mode="floor") / 200,
        lambda x: x.data,
        lambda x: torch.zeros(x.shape).copy_(x.detach()),
        lambda x: x.clone().mul_(200).round_().div_(200),
        lambda x: torch.quantize_per_tensor(x, 0.005, 0, torch.quint8).dequantize(),
        lambda x: torch.from_numpy(x.detach().numpy().copy()),
    ],
)
def test_bpda_gives_the_models_answers_and_the_bare_gradient(hide):
    module, split, _, _ = linear_problem(2, 5)
    problem, _ = problem_of(after(lambda x: hide(x.flatten(1)), module), split, 0.02)
    stand_in = approximated(problem.model, Approximation(STRAIGHT_THROUGH), problem.clean)
    points = problem.clean.clone().requires_grad_()
    logits = stand_in.forward(points)
    assert torch.equal(logits, problem.model.logits(problem.clean))
    (gradient,) = torch.autograd.grad(logits[0, :, 1].sum(), points)
    torch.testing.assert_close(gradient.flatten(1), module[1].weight[1].expand(5, -1))
