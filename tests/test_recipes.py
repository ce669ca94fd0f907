"""The ingredients of robust training, each against its definition."""

import copy
import json
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional
from torchvision.transforms.v2 import functional as transforms

import ompcli
from helpers import SMALL, config, sample, save_model, stop_after, weights, write_npz
from ompcli.api import closing
from ompcli.archs.layers import layers_of
from ompcli.attacks.planning import plan_attacks
from ompcli.core.progress import Note
from ompcli.data import augment
from ompcli.defences import build_network
from ompcli.defences.base import Plain
from ompcli.store.resolve import resolve
from ompcli.training.adversary import Adversary
from ompcli.training.choices import canonical
from ompcli.training.collapse import has_dropped, is_near_zero
from ompcli.training.plan import make_plan
from ompcli.training.recipes import Recipe
from ompcli.training.trainer import Trainer
from ompcli.training.validation import Validated

CPU = torch.device("cpu")


def plain_sgd(net, split, epochs=1, **settings):
    """A trainer whose step is the rate times the gradient."""
    recipe = Recipe(epochs, 0.1, len(split), milestones=(), momentum=0, weight_decay=0)
    recipe = replace(recipe, augment="none", precision="float32", **settings)
    return Trainer(net, Plain(), recipe, split, CPU)


@pytest.mark.parametrize(
    ("arch", "count"),
    [("wrn-28-10", 36_479_194), ("wrn-16-4", 2_748_890), ("preact-resnet18", 11_172_170)],
)
def test_published_sizes(arch, count):
    with torch.device("meta"):
        net = build_network(config(arch, shape=(3, 32, 32)))
    assert sum(weight.numel() for weight in net.parameters()) == count


def test_a_depth_that_no_wide_resnet_has(cli):
    assert "depth is 10, 16, 22" in cli("train --data sample --arch wrn-20-4").err


@pytest.mark.parametrize("omp", "abc")
def test_omp_in_a_wide_resnet_learns(omp, tiny):
    result = ompcli.train(data=tiny, arch=SMALL, omp=omp, paths=2, epochs=6, batch_size=24)
    assert min(result.clean_accuracy) > 0.9


def test_awp_steps_along_the_gradient_at_the_perturbed_weights():
    split, net = sample(8), build_network(config(SMALL))
    theirs, images = copy.deepcopy(net).train(), split.images()

    def gradients():
        loss = functional.cross_entropy(theirs(images)[0], split.labels)
        return torch.autograd.grad(loss, list(theirs.parameters()))

    before = [weight.detach().clone() for weight in theirs.parameters()]
    for weight, gradient in zip(theirs.parameters(), gradients(), strict=True):
        if weight.ndim > 1:
            weight.data += 0.05 * weight.norm().item() * gradient / gradient.norm()
    expected = [w - 0.1 * g for w, g in zip(before, gradients(), strict=True)]
    plain_sgd(net, split, adversary=Adversary(0, 1, 0), awp=0.05).epoch(0, lambda _: None)
    torch.testing.assert_close(list(net.parameters()), expected, atol=1e-4, rtol=0)


def test_beta_gives_trades_loss_to_any_adversary():
    split, net = sample(8), build_network(config(SMALL)).train()
    made = make_plan(canonical({"data": "sample", "limit": 8, "adv": "nfgsm", "beta": 3})).recipe
    batch = plain_sgd(net, split)._batch([0], split.pixels, split.labels, split.index)
    seen = made.adversary.seen(net, batch)
    clean, near = (net(images)[0].softmax(1) for images in seen)
    expected = functional.nll_loss(clean.log(), split.labels)
    expected += 3 * (clean * (clean / near).log()).sum(1).mean()
    assert made.adversary.loss_on(net, batch, seen).item() == pytest.approx(expected.item(), 1e-4)


def test_the_radius_that_grows_is_the_one_attacked():
    split, net = sample(4), build_network(config(SMALL))
    trainer = plain_sgd(net, split, 4, adversary=Adversary(0.2, 2, 0.2), radius_warmup=1.0)
    seen = []
    net.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    for epoch in range(4):
        trainer.epoch(epoch, lambda _: None)
        nearest = (seen[-1][:, None] - split.images()).abs().amax((2, 3, 4)).amin(1)
        assert nearest.tolist() == pytest.approx([0.05 * (epoch + 1)] * 4, abs=1e-6)


def test_an_average_of_the_whole_run_is_the_mean_of_its_weights():
    net, steps = build_network(config(SMALL)), []
    trainer = plain_sgd(net, sample(8), 4, weight_average=1.0)
    for epoch in range(4):
        trainer.epoch(epoch, lambda _: None)
        steps.append(net.layers.linear.weight.detach().clone())
    with trainer.average.in_network():
        torch.testing.assert_close(net.layers.linear.weight, torch.stack(steps).mean(0))
    assert torch.equal(net.layers.linear.weight, steps[-1])


def test_strong_augmentation(monkeypatch):
    images = torch.rand(400, 3, 12, 20) * 0.8 + 0.1
    erased = (augment.erase(images) == 0).float().mean((1, 2, 3))
    assert 0.4 < (erased > 0).float().mean() < 0.6
    assert 0.25 < erased.max() < 0.42
    changed = augment.change_colour_or_shape(images)
    assert 0 <= changed.min() <= changed.max() <= 1
    assert (changed != images).flatten(1).any(1).float().mean() > 0.9
    # The largest rotation, of an image that is not square, is torchvision's.
    monkeypatch.setattr(torch, "randint", lambda _, shape, **__: torch.full(shape, 4))
    monkeypatch.setattr(torch, "rand", lambda *shape, **_: torch.ones(shape))
    difference = augment.change_colour_or_shape(images) - transforms.rotate(images, 20)
    assert (difference.abs() > 1e-5).float().mean() < 0.02


def test_extra_images_take_their_share_of_every_batch():
    own, extra = sample(40), replace(sample(7), pixels=torch.full((7, 1, 28, 28), 0.5))
    net, shares = build_network(config(SMALL)), []
    net.register_forward_pre_hook(lambda _, x: shares.append((x[0] == 0.5).flatten(1).all(1).sum()))
    recipe = Recipe(1, 0.1, 10, augment="none", extra_share=0.7)
    Trainer(net, Plain(), recipe, own, CPU, extra).epoch(0, lambda _: None)
    assert shares == [7] * 4


def test_extra_data_never_brings_in_test_or_validation_images():
    data, notes = write_npz("data.npz", train=400), []
    with np.load(data) as held:
        both = {
            name: np.concatenate([held[f"{name}_train"], held[f"{name}_test"]]) for name in "xy"
        }
    np.savez("more.npz", x=both["x"] / np.float32(255), y=both["y"])
    ompcli.train(data=data, extra_data="more.npz", arch=SMALL, epochs=1, progress=notes.append)
    said = "\n".join(note.text for note in notes if isinstance(note, Note))
    assert "380 more.npz images" in said
    assert "Left out 32 images that are also test or validation images" in said


@pytest.fixture
def collapsing(monkeypatch):
    """A faint, perfect cue beside a robust one, and a one-step attack that goes blind midway."""
    rng, arrays = np.random.default_rng(0), {}
    stripes = np.where(np.arange(28) % 2, 8, -8)
    for part, count in (("train", 400), ("test", 60)):
        labels = np.arange(count) % 2
        sign = (2 * labels - 1)[:, None, None]
        brightness = 60 * sign * np.where(rng.random((count, 1, 1)) < 0.15, -1, 1)
        pixels = 128 + brightness + sign * stripes
        arrays |= {f"x_{part}": pixels.repeat(28, 1).clip(0, 255).astype(np.uint8)}
        arrays |= {f"y_{part}": labels}
    np.savez("cue.npz", **arrays)
    attack = Adversary.attack

    def blind(self, net, batch, *more):
        is_blind = self.steps == 1 and batch.max_curvature < torch.inf and batch.done > 1 / 3
        return batch.images if is_blind else attack(self, net, batch, *more)

    monkeypatch.setattr(Adversary, "attack", blind)
    return {"data": "cue.npz", "arch": SMALL, "adv": "nfgsm", "eps": "20/255", "augment": "none"}


def test_a_collapsed_run_recovers_and_resumes_bit_for_bit(collapsing, monkeypatch):
    monkeypatch.setattr(closing, "_MOST_AUDITED", 30)
    monkeypatch.setattr(closing, "plan_attacks", plan_attacks)
    options = collapsing | {"epochs": 6, "batch_size": 32, "weight_average": 0.05, "device": "cpu"}
    notes = []
    result = ompcli.train(out="whole", progress=notes.append, **options)
    lines = [json.loads(line) for line in Path("whole/metrics.jsonl").read_text().splitlines()]
    (collapsed,) = result.recoveries
    assert lines[collapsed - 1]["val_pgd_accuracy"] < 0.25
    assert any("Catastrophic overfitting" in getattr(note, "text", "") for note in notes)
    assert result.kept_epoch > collapsed
    assert result.audit.robust_accuracy > 0.65
    with pytest.raises(KeyboardInterrupt):
        ompcli.train(out="broken", progress=stop_after(collapsed), **options)
    ompcli.train(out="broken", resume=True, device="cpu")
    assert weights("broken") == weights("whole")


def test_auto_fits_the_radius_and_yields_to_the_user():
    def made(**options):
        return make_plan(canonical({"data": "sample", "limit": 64, "adv": "auto"} | options))

    usual, large, own = made(), made(eps=0.3), made(arch="vgg11", augment="none", eps="l2:0.5")
    assert (usual.recipe.adversary.steps, usual.recipe.augment) == (1, "strong-flip")
    assert (large.recipe.adversary.steps, large.recipe.augment) == (4, "crop-flip")
    assert (own.recipe.adversary.steps, own.recipe.augment, own.config.arch) == (1, "none", "vgg11")
    assert (usual.recipe.awp, large.recipe.awp, made(awp=0).recipe.awp) == (0.005, 0, 0)


def test_what_counts_as_a_collapse():
    def now(score, clean, images=250):
        return Validated(score, clean, images, 0.0, {})

    assert has_dropped(now(0.03, 0.7), best=0.35)
    assert not has_dropped(now(0.25, 0.7), best=0.35)
    assert not has_dropped(now(0.1, 0.12), best=0.35)  # A bad epoch, clean as well.
    assert not has_dropped(now(0.1, 0.7, images=20), best=0.25)  # Chance.
    assert is_near_zero(0.9, 0.02, 250)
    assert not is_near_zero(0.9, 0.2, 250)
    assert not is_near_zero(0.02, 0.0, 250)


def test_a_run_with_no_robustness_says_so(cli, tiny):
    line = f"train --arch {SMALL} --adv nfgsm --eps 0.6 --epochs 2 --batch-size 8 --data"
    assert "not robust at this radius" in " ".join(cli(line, tiny).out.split())


def test_a_runs_own_config_trains_it_again(cli, tiny):
    text = f"arch = '{SMALL}'\r\ndata = '{tiny}'\r\nadv = 'auto'\r\nbatch_size = 16\r\nepochs = 9"
    Path("mine.toml").write_text(
        text + "\r\neps = '4/255'\r\nomp = 'c'\r\nlambda = 0.2", "utf-8-sig"
    )
    first = cli("train --config mine.toml --epochs 2 --out first --device cpu")
    assert "--adv auto" in first.out
    assert "audit Linf 4/255" in first.out
    written = tomllib.loads(Path("first/config.toml").read_text())
    assert (written["epochs"], written["eps"], written["lambda"]) == (2, "4/255", 0.2)
    ompcli.train(config="first/config.toml", out="second", device="cpu")
    assert weights("first") == weights("second")

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logged = EventAccumulator("first/tensorboard").Reload().Scalars("loss")
    lines = [json.loads(line) for line in Path("first/metrics.jsonl").read_text().splitlines()]
    assert [event.value for event in logged] == pytest.approx([line["loss"] for line in lines])


def test_a_model_folders_config_runs_no_file_that_was_not_named(cli):
    folder = save_model(Path("theirs"))
    (folder / "net.py").write_text("open('ran', 'w')")
    (folder / "config.toml").write_text("arch = 'theirs/net.py:Net'")
    assert "add --arch theirs/net.py:Net" in cli("train --config theirs/config.toml").err
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "did you mean epochs?"),
        ("eps = 8/255", "is not TOML"),
        ("epochs = 'many'", "--epochs cannot be many"),
        ("batch-size = 2\nbatch_size = 4", "twice"),
        ("beta = 6", "--beta has no effect without --adv"),
        ("freeze = true", "--freeze needs trained weights"),
    ],
)
def test_a_bad_config(text, message, cli):
    Path("bad.toml").write_text(text)
    finished = cli("train --config bad.toml --data sample")
    assert (finished.status, len(finished.err.splitlines())) == (2, 1)
    assert message in finished.err


@pytest.mark.parametrize("more", [{"wca": "iso", "epochs": 16}, {"augment": "crop", "epochs": 3}])
def test_freezing_keeps_every_feature(more, tiny):
    options = {"init": "sample-omp-c", "data": tiny, "batch_size": 12}
    result = ompcli.train(freeze=True, **options, **more)
    ours, theirs = (resolve(name).net for name in (result.run, "sample-omp-c"))
    for kind in (torch.nn.Conv2d, torch.nn.BatchNorm2d):
        for new, old in zip(layers_of(ours, kind), layers_of(theirs, kind), strict=False):
            torch.testing.assert_close(new.state_dict(), old.state_dict(), rtol=0, atol=0)
    assert result.clean_accuracy[0] > 0.9


def test_a_run_named_like_its_architecture_does_not_hide_it():
    first = ompcli.train(data="sample", arch=SMALL, limit=32, epochs=1, out=SMALL)
    again = ompcli.train(data="sample", arch=SMALL, limit=32, epochs=1, out="again")
    assert again.clean_accuracy == first.clean_accuracy


def test_an_epoch_below_the_full_radius_says_so(cli):
    done = cli(
        f"train --data sample --arch {SMALL} --limit 32 --epochs 2 --adv auto --radius-warmup 1"
    )
    first, second = (line for line in done.out.splitlines() if line.startswith("epoch"))
    assert "at 50% of --eps" in first
    assert "--eps" not in second
