"""Training a library's network: the optimiser, other image sizes, and the checks before a run."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
import torch
from torch import nn

import ompcli
from helpers import NETWORK, SLOW, stop_after, weights, write_npz, write_photos
from ompcli.archs import ARCHS
from ompcli.archs.layers import Classifier
from ompcli.archs.libraries import Foreign, find_foreign
from ompcli.archs.network import Network
from ompcli.defences.base import Defence
from ompcli.training import validation
from ompcli.training.choices import canonical
from ompcli.training.optimisers import Optimisers
from ompcli.training.plan import make_plan
from ompcli.training.trainer import Trainer

VIT = "timm:test_vit"


@pytest.fixture
def untrained(monkeypatch):
    build = Foreign.build
    monkeypatch.setattr(Foreign, "build", lambda self, pretrained: build(self, False))


@pytest.fixture
def unchecked(monkeypatch):
    """Saves the seconds of a trial export, in tests of something else."""
    monkeypatch.setattr("ompcli.api.train.rehearse", lambda *_: None)


def recipe(**options):
    return make_plan(canonical({"data": "sample", "limit": 8, "arch": VIT} | options)).recipe


@pytest.mark.parametrize("scale", [0.01, 1, 300])
def test_a_step_is_relative_to_the_layers_norm(scale, device):
    normalised, other = nn.Conv2d(3, 8, 3), nn.Linear(8, 8)
    backbone = nn.Sequential(normalised, nn.BatchNorm2d(8), nn.Flatten(), other, nn.LayerNorm(8))
    net = Network({"backbone": backbone, "linear": Classifier(8, 2)}).to(device)
    before = [layer.weight.data.mul_(scale).clone() for layer in (normalised, other)]
    optimisers = Optimisers(net, Defence(), recipe(adv="nfgsm"), 100, False)
    net(torch.rand(4, 3, 3, 3, device=device)).square().sum().backward()
    optimisers.step()
    moved = [
        ((layer.weight - start).norm() / start.norm()).item()
        for layer, start in zip((normalised, other), before, strict=True)
    ]
    assert moved == pytest.approx([0.0125, 0.0025], rel=1e-3)


def test_the_radius_grows_over_half_of_the_run():
    made = recipe(adv="nfgsm", eps="5/255")
    radii = [255 * made.adversary.eps * made.radius_share(epoch) for epoch in range(10)]
    assert radii == pytest.approx([1, 2, 3, 4, 5, 5, 5, 5, 5, 5])
    assert recipe(adv="nfgsm", eps="5/255", epochs=1).radius_share(0) == 1


@pytest.mark.parametrize(("last", "kept"), [(0.75, 4), (0.2, 3)])
def test_only_a_collapse_brings_back_an_earlier_epoch(
    last, kept, untrained, unchecked, monkeypatch
):
    # The first epoch, at half the radius, is never kept.
    rows = iter(
        SimpleNamespace(robust_accuracy=s, balanced_robust_accuracy=s, balanced_clean_accuracy=1)
        for s in (1.0, 0.9, 0.9, last)
    )
    monkeypatch.setattr(validation, "evaluate", lambda *_: [SimpleNamespace(row=next(rows))])
    monkeypatch.setattr(Trainer, "epoch", lambda *_: 0.0)
    data = write_npz("data.npz", train=400, test=3)
    result = ompcli.train(arch=VIT, data=data, image_size=32, adv="nfgsm", epochs=4)
    assert result.kept_epoch == kept


def test_a_resumed_fine_tuning_is_the_unbroken_one(untrained, unchecked, tiny):
    options = {"arch": "timm:test_resnet", "data": tiny, "adv": "nfgsm", "epochs": 4, "limit": 8}
    with pytest.raises(KeyboardInterrupt):
        ompcli.train(out="broken", progress=stop_after(1), device="cpu", **options)
    ompcli.train(out="broken", resume=True, device="cpu")
    assert weights("broken") == weights(ompcli.train(device="cpu", **options).run)


@SLOW
def test_a_network_with_shared_tensors_and_a_fixed_size(untrained):
    photos = write_photos("photos", count=2)
    run = ompcli.train(arch="timm:coat_lite_tiny.in1k", data=photos, image_size=32, epochs=1).run
    assert ompcli.load(run)(torch.rand(3, 3, 32, 32)).shape == (3, 2)


@pytest.mark.parametrize(
    "name", [VIT, "timm:swin_tiny_patch4_window7_224", "torchvision:vit_b_32", "timm:test_resnet"]
)
def test_a_network_is_built_for_the_image_size(name):
    with torch.device("meta"):
        module = find_foreign(name, (96, 96)).build(pretrained=False)
        assert module(torch.zeros(2, 3, 96, 96)).shape == (2, 1000)


@NETWORK
def test_a_vits_pretrained_weights_are_resized(cli):
    name = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    own = timm.create_model(name, pretrained=True)
    small = find_foreign(f"timm:{name}", (112, 112)).build(pretrained=True)
    assert torch.equal(small.head.weight, own.head.weight)
    assert small.pos_embed.shape[1] == 1 + 7 * 7
    write_photos("photos", count=1)
    shutil.rmtree("photos/train")
    shutil.rmtree("photos/test/blue")
    Path("photos/test/red").rename("photos/test/n01443537")
    line = f"attack timm:{name} --data photos --image-size 112 --fgsm 1/255 --json"
    assert cli(line).json["results"][0]["n"] == 1


def test_a_network_without_weights():
    with pytest.raises(ompcli.InputError, match="timm has no weights for resnet200:"):
        find_foreign("timm:resnet200", (64, 64)).build(pretrained=True)


def test_init_at_a_size_that_the_weights_do_not_fit(untrained, unchecked, tiny):
    run = ompcli.train(
        arch="timm:vit_tiny_patch16_224", data=tiny, image_size=32, epochs=1, limit=3
    ).run
    with pytest.raises(ompcli.InputError, match="pos_embed is for images of another size"):
        ompcli.train(init=run, image_size=48)


class Unexportable(nn.Module):
    def forward(self, features):
        return features if features.sum().item() > 0 else -features


def with_layer(monkeypatch, layer):
    def layers(channels, classes):
        return {"flatten": nn.Flatten(), "odd": layer(), "linear": Classifier(28 * 28, classes)}

    monkeypatch.setitem(ARCHS, "odd", replace(ARCHS["resnet20"], layers=layers))
    monkeypatch.setattr("ompcli.api.preflight.is_built_in", lambda config: False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--arch timm:vit_giant_patch14_224", "GB of weights"),
        ("--arch torchvision:alexnet --image-size 28", "its own --image-size is 224"),
        ("--arch timm:test_resnet --batch-size 1", "raise --batch-size"),
        ("--arch odd", "cannot export this network"),
    ],
)
def test_what_would_fail_later_is_refused_at_once(
    options, message, untrained, tiny, cli, monkeypatch
):
    with_layer(monkeypatch, Unexportable)
    status, _, err = cli(f"train --data {tiny} {options}")
    assert status == 2
    assert message in err.splitlines()[-1]
    assert not Path("runs").exists()
    assert not Path(".ompcli-last-run").exists()


def test_a_disk_without_room_is_found_at_once(tiny, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(ompcli.InputError, match="needs at least 4 MB"):
        ompcli.train(data=tiny, out="run")
    assert not Path("run").exists()


def test_a_failure_before_the_first_checkpoint_leaves_no_run(tiny, monkeypatch):
    earlier = ompcli.train(data=tiny, epochs=1, limit=6).run

    def epoch(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Trainer, "epoch", epoch)
    with pytest.raises(torch.OutOfMemoryError):
        ompcli.train(data=tiny, epochs=1)
    assert list(Path("runs").iterdir()) == [earlier]
    assert Path(".ompcli-last-run").read_text().strip() == str(earlier)


def test_the_classes_are_printed_before_the_first_epoch(cli):
    said = cli("train --epochs 1 --data", write_photos("photos", count=2)).out
    assert "2 classes: blue, red\n" in said.partition("epoch 1")[0]


def test_a_run_of_format_2_fine_tunes_as_it_began(untrained, unchecked, tiny):
    options = {"arch": "timm:test_resnet", "data": tiny, "adv": "nfgsm", "epochs": 4, "limit": 8}
    options |= {"optimiser": "adam", "device": "cpu"}
    with pytest.raises(KeyboardInterrupt):
        ompcli.train(out="old", progress=stop_after(1), **options)
    record = json.loads(Path("old/run.json").read_text())
    del record["options"]["optimiser"], record["defences"]
    Path("old/run.json").write_text(json.dumps(record | {"format_version": 2}))
    ompcli.train(out="old", resume=True, device="cpu")
    assert weights("old") == weights(ompcli.train(**options).run)
    assert recipe(adv="nfgsm", optimiser="adam").adversary_in(0).eps == 8 / 255
