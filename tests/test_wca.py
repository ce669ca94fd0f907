import math
from functools import partial
from pathlib import Path

import pytest
import torch
from PIL import Image

import ompcli
from helpers import SLOW, WCA, as_split, attack_module, config, linear, sample, save_model, warmed
from ompcli.api.study_bound import bound_point
from ompcli.archs import ARCHS
from ompcli.defences import build_network, defence_of
from ompcli.models.noisy import NoisyModel
from ompcli.models.selection import select
from ompcli.store.folder import save_folder
from ompcli.store.resolve import resolve

CPU = torch.device("cpu")
PHI = torch.special.ndtr


def wca(noise="aniso", **options):
    return {"noise": noise, "features": 6} | options


def covariance(net):
    return (net.noise.factor() @ net.noise.factor().T).detach()


@pytest.mark.parametrize("arch", ARCHS)
def test_noise_is_drawn_per_image_and_only_in_training(arch):
    net = build_network(config(arch, wca=wca(), omp={"layer": "linear", "paths": 2}))
    twins = torch.rand(1, 1, 28, 28).expand(2, -1, -1, -1)
    with torch.no_grad():
        assert not torch.allclose(*net.train()(twins)[1], atol=1e-2)
        torch.testing.assert_close(*net.eval()(twins)[1])


@pytest.mark.parametrize("noise", ["aniso", "iso"])
def test_logit_space_draws_have_the_law_of_the_layers_own(noise):
    net = warmed(config(classes=4, wca=wca(noise)))
    target = select(net, 0, CPU).whole.model
    with torch.no_grad():
        layer = net.layers.linear(net.noise.train()(torch.zeros(100_000, 6)))
    ours = target.sample(torch.zeros(1, 100, 4), torch.randn(100, 1000, target.root.shape[-1]))
    expected = layer.diff().T.cov()
    found = ours.reshape(-1, 4).diff().T.cov()
    torch.testing.assert_close(found, expected, rtol=0, atol=0.03 * expected.max().item())
    assert (covariance(net).tril(-1) == 0).all() == (noise == "iso")


@pytest.mark.parametrize("form", ["slides", "code"])
def test_the_forms_of_the_loss(form):
    model = config(wca=wca(loss=form))
    net = build_network(model)
    weights = net.layers.linear.weight
    variances = torch.stack([w @ covariance(net) @ w for w in weights])
    alignment = variances.sum().log() if form == "code" else variances.log().sum()
    decayed = (weights, net.layers.linear.bias, net.noise.root)
    decay = 1e-4 / 2 * sum(parameter.square().sum() for parameter in decayed)
    torch.testing.assert_close(defence_of(model).penalty(net, None), decay - alignment)


def test_the_fast_recipes_decay_balances_at_the_chosen_trace():
    model = config(wca=wca(trace=12.0))
    net = build_network(model)
    optimiser = torch.optim.SGD(net.noise.parameters(), 0.1)
    net.noise.root.data *= 3
    for _ in range(300):
        optimiser.zero_grad()
        defence_of(model).penalty(net, None).backward()
        optimiser.step()
    assert covariance(net).trace().item() == pytest.approx(12, rel=0.01)


@pytest.fixture
def two_classes():
    """A noisy linear model, with each image's margin, the noise's deviation and the 1-norm of w."""
    module, images = linear(2), 0.3 + 0.4 * torch.rand(500, 1, 4, 4)
    factor = module[1].weight @ (0.05 * torch.rand(16, 16).tril())
    logits = module(images)
    return (
        (module, as_split(images, logits.argmax(1), 2), factor[None]),
        logits.diff()[:, 0].abs(),
        (factor[0] - factor[1]).norm(),
        module[1].weight.diff(dim=0).abs().sum(),
    )


@pytest.mark.parametrize("protocol", ["default", "omp"])
def test_expected_accuracy_has_its_closed_form(two_classes, protocol, device):
    (module, split, factor), margins, deviation, norm = two_classes
    options = {"pgd": 0.03, "protocol": protocol, "draws": 400, "device": device}
    row = attack_module(module, split, factor=factor, **options).row
    assert row.clean_accuracy == pytest.approx(PHI(margins / deviation).mean().item(), abs=0.005)
    assert row.robust_accuracy == pytest.approx(
        PHI((margins - 0.03 * norm) / deviation).mean().item(), abs=0.005
    )


def test_an_image_is_dropped_only_when_it_is_all_but_never_right(two_classes):
    (module, _, factor), _, deviation, _ = two_classes
    logits = torch.tensor([[[0, 0.1], [0, 3.0], [0, 3.2], [torch.nan, 0]]]) * deviation
    settled = NoisyModel(module, CPU, factor=factor).never_gives(logits, torch.zeros(4).long())
    assert settled.tolist() == [False, False, True, True]


@pytest.mark.parametrize("eps", [0.001, 0.005, 0.05])
def test_the_bound_on_a_linear_model(two_classes, eps):
    (module, split, factor), margins, deviation, norm = two_classes
    point = bound_point(NoisyModel(module, CPU, factor=factor), split, eps, 0)
    gap = PHI(margins / deviation) - PHI((margins - eps * norm) / deviation)
    bound = eps * norm / (math.sqrt(2 * math.pi) * deviation)  # Eq. 2
    assert point.gap == pytest.approx(gap.mean().item(), abs=0.002)
    assert point.bound == pytest.approx(min(1, bound.item()), rel=1e-3)
    assert 0 < point.gap < point.bound


@pytest.fixture(scope="module")
def on_sample():
    """Attacks the bundled model. Comes with what 100 steps on every image leave."""
    factor = resolve(WCA).net.logit_noise().detach()
    attack = partial(attack_module, ompcli.load(WCA), sample(64), factor=factor)
    return attack, attack(steps=100, changes={"keep": "last"}).row


@pytest.mark.xfail(strict=True, reason="20 steps leave this model more: see docs/wca.md")
def test_the_default_ends_near_a_hundred_full_steps(on_sample):
    attack, full = on_sample
    assert attack().row.robust_accuracy < full.robust_accuracy + 0.01


def test_the_audit_ends_near_a_hundred_full_steps(on_sample):
    attack, full = on_sample
    assert attack(audit="8/255").row.robust_accuracy < full.robust_accuracy + 0.01


def test_dropping_images_loses_nothing(on_sample):
    attack, full = on_sample
    row = attack(steps=100).row
    assert row.robust_accuracy < row.clean_accuracy - 0.3
    assert row.robust_accuracy < full.robust_accuracy + 0.01


def test_the_papers_protocol_is_wcas_and_says_where_it_was_blind(cli):
    model = resolve(WCA)
    model.net.layers.linear.weight.data *= 1000
    model.net.layers.linear.bias.data *= 1000
    save_folder(Path("loud"), model.config, model.net, "")
    (row,) = cli("attack loud --protocol paper --limit 40 --json").json["results"]
    assert (row["protocol"], row["steps"], row["gradient_draws"]) == ("wca", 10, 50)
    assert row["step_size"] == pytest.approx(0.8 / 255)
    assert row["zero_gradients"] > 10
    said = cli("attack loud --protocol paper --limit 40").out
    assert f"zero gradients on {row['zero_gradients']} of 40 images" in said
    (honest,) = ompcli.attack("loud", limit=40).results
    assert honest.robust_accuracy < row["robust_accuracy"] - 0.1


def test_a_random_models_figure_follows_the_seed_and_not_the_batch():
    options = {"fgsm": "2/255", "protocol": "paper", "limit": 40, "data": "sample"}
    model = save_model(Path("model"), wca=wca())
    first, rebatched, reseeded = (
        ompcli.attack(model, **options | change).results[0].robust_accuracy
        for change in ({}, {"batch_size": 1}, {"seed": 1})
    )
    assert first == pytest.approx(rebatched, abs=1e-3)
    assert first != reseeded


@SLOW
def test_the_studies_draw_their_pictures(cli):
    points = cli(f"study bound {WCA} --pgd 0,4/255 --limit 20 --json").json["points"]
    assert points[0] == {"eps": 0, "gap": 0, "bound": 0}
    assert 0 < points[1]["gap"] < points[1]["bound"]
    panels = cli(f"study noise {WCA} --limit 500 --json").json["panels"]
    assert [panel["noise"] for panel in panels] == ["iso", "aniso"]
    assert all(panel["clean_accuracy"] > 0.3 for panel in panels)
    assert all(Image.open(name).width > 500 for name in ("bound.png", "noise.png"))
    assert not Path("runs").exists()


def test_candidates_far_from_the_noise_are_still_ranked(two_classes):
    (module, _, factor), _, deviation, _ = two_classes
    leads = torch.tensor([-500.0, -100, -1, 0, 1, 100, 500]) * deviation
    logits = torch.stack([torch.zeros(7), leads], 1)[None]
    assert (
        NoisyModel(module, CPU, factor=factor).score(logits, torch.zeros(7).long()).diff() > 0
    ).all()
