"""Each rival's own term against a closed form, and its way through the commands."""

import json
import math
from pathlib import Path

import pytest
import torch
from torch import distributions
from torch.nn import functional

import ompcli
from helpers import SMALL, config, linear, stop_after, warmed, weights
from ompcli.archs.layers import layers_of
from ompcli.archs.network import Network
from ompcli.defences import build_network, defence_of
from ompcli.defences.adv_bnn import Posterior
from ompcli.defences.base import CLEAN, Batch, Perturb
from ompcli.defences.l2p import Injection
from ompcli.defences.pni import Injected
from ompcli.training.iaat import Iaat
from ompcli.training.optimisers import Optimisers
from ompcli.training.recipes import Recipe
from ompcli.training.trades import Trades

RIVALS = [
    {"baseline": "pni"},
    {"baseline": "adv-bnn"},
    {"baseline": "l2p"},
    {"baseline": "se-snn"},
    {"adv": "iaat"},
    {"adv": "trades"},
]


def batch(shape=(1, 28, 28), **fields):
    return Batch(torch.rand(4, *shape), torch.arange(4) % 2, torch.arange(4), [0], **fields)


def linear_network():
    flatten, layer = linear(2)
    return Network({"flatten": flatten, "linear": layer}), layer


def test_pnis_noise_is_a_multiple_of_the_weights_deviation():
    layer = Injected(torch.nn.Linear(50, 3))
    features = torch.randn(50)
    drawn = torch.stack([layer(features) for _ in range(3000)])
    expected = 0.25 * layer.wrapped.weight.std() * features.norm()
    torch.testing.assert_close(drawn.std(0), expected.expand(3), rtol=0.05, atol=0)
    torch.testing.assert_close(drawn.mean(0), layer.noise_free()(features), rtol=0, atol=0.02)


def test_pni_weighs_the_clean_and_the_adversarial_loss_equally():
    class Fixed(Perturb):
        def loss(self, net, batch):
            return torch.tensor(7.0)

    model, data = config(pni={}), batch()
    net = warmed(model)
    for layer in layers_of(net, Injected):
        layer.alpha.data.zero_()
    (loss,) = defence_of(model).losses(net, data, Fixed())
    torch.testing.assert_close(
        loss, (7 + functional.cross_entropy(net(data.images)[0], data.labels)) / 2
    )


@pytest.mark.parametrize("name", ["pni", "l2p"])
def test_the_adversary_attacks_the_predicted_labels_and_the_loss_takes_the_true(name):
    attacked = []

    class Watching(Perturb):
        def __call__(self, net, batch):
            attacked.append(batch.labels)
            return batch.images

    (net, _), data = linear_network(), batch((1, 4, 4))
    logits = net(data.images)[0]
    data.labels.copy_(1 - logits.argmax(1))
    defence = defence_of(config(**{name: {}}))
    net.unused = Injection(torch.Size([1]))  # L2P's own step needs some noise to reward.
    *_, loss = defence.losses(net, data, Watching())
    assert torch.equal(*attacked, logits.argmax(1))
    torch.testing.assert_close(loss, functional.cross_entropy(logits, data.labels))


def test_adv_bnns_alpha():
    assert defence_of(config(**{"adv-bnn": {}})).alpha == 0.02


def test_adv_bnns_term_is_the_kl_divergence_over_the_training_set():
    model = config(**{"adv-bnn": {"prior": 0.2, "alpha": 0.5}})
    net, prior, total = build_network(model), distributions.Normal(0.0, 0.2), 0
    for layer in layers_of(net, Posterior):
        layer.log_deviation.data.normal_(-3, 0.5)
        posterior = distributions.Normal(layer.wrapped.weight, layer.log_deviation.exp())
        total += distributions.kl_divergence(posterior, prior).sum()
    torch.testing.assert_close(
        defence_of(model).penalty(net, batch(train_size=1000)), 0.5 * total / 1000
    )


def test_l2p_rewards_noise_over_the_harmonic_series_in_a_step_of_its_own():
    model = config(l2p={})
    net, defence = build_network(model).train(), defence_of(model)
    features = 4 * 16 * 28**2 + 3 * 32 * 14**2 + 3 * 64 * 7**2
    losses = defence.losses(net, batch(done=0.25, epochs=10), CLEAN)
    first = next(losses)
    assert first.item() == pytest.approx(-1e-4 * features * 0.5 / (1 + 1 / 2 + 1 / 3), rel=1e-4)
    optimisers = Optimisers(net, defence, Recipe(10, 0.2, 128, optimiser="muon"), 100, False)
    before = {name: value.clone() for name, value in net.named_parameters()}
    first.backward()
    optimisers.step()
    moved = {name for name, value in net.named_parameters() if not torch.equal(value, before[name])}
    assert moved == {name for name in before if name.endswith("excess")}
    # Nesterov SGD's first step, at 0.1, on the slope of gamma / H(3) * sqrt(deviation) at 0.25.
    step = 0.1 * 1.9 * 1e-4 / (1 + 1 / 2 + 1 / 3)
    assert defence.measure(net)["mean_deviation"] - 0.25 == pytest.approx(step, rel=0.02)
    assert len(list(losses)) == 1


def test_se_snns_term_is_the_entropy_that_is_lacking():
    model = config(**{"se-snn": {}})
    net = build_network(model).train()
    deviations = torch.linspace(0.5, 8, 64)
    net.layers.gaussian.spread.weight.data.zero_()
    net.layers.gaussian.spread.bias.data = deviations.expm1().log()
    net(batch().images)
    lacking = (
        distributions.Normal(0.0, 4.0).entropy() - distributions.Normal(0.0, deviations).entropy()
    )
    torch.testing.assert_close(defence_of(model).penalty(net, None), 0.1 * lacking.relu().mean())


def test_trades_on_a_linear_model():
    (net, layer), data, eps = linear_network(), batch((1, 4, 4)), 0.05
    data.images.mul_(0.2).add_(0.4)
    trades = Trades(eps, 10, eps / 4)
    torch.manual_seed(1)
    near = trades(net, data)
    # The divergence grows with any change of the margin, so the search ends in a corner.
    moved = (net(near) - net(data.images))[0].diff().abs()
    torch.testing.assert_close(moved, eps * layer.weight.diff(dim=0).abs().sum().expand(4, 1))
    clean, other = (distributions.Categorical(logits=net(x)[0]) for x in (data.images, near))
    expected = (
        -clean.log_prob(data.labels).mean() + 6 * distributions.kl_divergence(clean, other).mean()
    )
    torch.manual_seed(1)
    torch.testing.assert_close(trades.loss(net, data), expected)


def test_iaats_radii_settle_at_each_images_distance_to_the_boundary():
    (net, layer), eps = linear_network(), 0.01
    images = 0.35 + 0.3 * torch.rand(20, 1, 4, 4)
    logits, memory = net(images)[0], torch.zeros(20)
    labels = logits.argmax(1)
    labels[0] = 1 - labels[0]
    data = Batch(images, labels, torch.arange(20), [0], memory=memory)
    iaat = Iaat(eps, 10, eps / 4, smoothing=0.5)
    for _ in range(100):
        iaat.loss(net, data)
    distance = logits.diff()[:, 0].abs() / layer.weight.diff(dim=0).abs().sum()
    assert memory[0] == 0
    assert distance.max() > 3 * eps
    torch.testing.assert_close(memory[1:], distance[1:], rtol=0, atol=math.nextafter(eps, 0))


@pytest.mark.parametrize("rival", RIVALS, ids=lambda rival: next(iter(rival.values())))
def test_a_rival_learns_resumes_and_exports(rival, tiny, device, monkeypatch):
    monkeypatch.setattr("ompcli.models.random.RandomModel.eot_draws", 2)
    monkeypatch.setattr("ompcli.models.random._COMPARING_DRAWS", 2)
    options = rival | {
        "data": tiny,
        "arch": SMALL,
        "limit": 24,
        "epochs": 4,
        "batch_size": 6,
        "lr": 0.05,
        "device": device,
    }
    options |= {} if rival.get("baseline") == "se-snn" else {"adv_steps": 1}
    with pytest.raises(KeyboardInterrupt):
        ompcli.train(out="broken", progress=stop_after(2), **options)
    resumed = ompcli.train(out="broken", resume=True, device=device)
    assert resumed.clean_accuracy[0] > 0.6
    assert resumed.pgd.noisy == ("baseline" in rival)
    if device == "cpu":
        assert weights("broken") == weights(ompcli.train(**options).run)
    exported = ompcli.export("broken", device=device)
    assert exported.graph == ("noise-free" if "baseline" in rival else "deterministic")
    assert exported.clean_accuracy > 0.6


@pytest.mark.parametrize(
    ("name", "then"),
    [
        ("pni", {"attacked_labels": "true"}),
        ("adv-bnn", {"alpha": 0.01}),
        ("l2p", {"attacked_labels": "true", "noise_optimiser": "adam"}),
    ],
)
def test_a_run_of_format_2_resumes_with_the_settings_of_its_time(name, then, tiny, monkeypatch):
    def saved(model, plan, *_):
        raise KeyboardInterrupt(plan.config.defences[name])

    monkeypatch.setattr("ompcli.api.train._fit", saved)
    with pytest.raises(KeyboardInterrupt) as today:
        ompcli.train(baseline=name, data=tiny, out="old")
    record = json.loads(Path("old/run.json").read_text())
    assert record.pop("defences") == {name: today.value.args[0]}
    Path("old/run.json").write_text(json.dumps(record | {"format_version": 2}))
    with pytest.raises(KeyboardInterrupt) as resumed:
        ompcli.train(out="old", resume=True)
    assert resumed.value.args[0] == today.value.args[0] | then != today.value.args[0]
