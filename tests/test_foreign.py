"""Other people's networks: as MODEL, and as --arch."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision import models

import ompcli
from helpers import OMP, SLOW, write_photos
from ompcli.archs.libraries import Foreign
from ompcli.data import load_split
from ompcli.models.modules import from_module
from ompcli.store.resolve import resolve, resolve_any

SCRIPT = f"""
import ompcli
from beside import NAMES

def unnamed():
    return ompcli.load("{OMP}").train()

def named():
    module = unnamed()
    module.classes, module.input_size = NAMES, (1, 28, 28)
    return module

def broken():
    return 1 / 0
"""


@pytest.fixture
def untrained(monkeypatch):
    """No download: the libraries' networks come with seeded weights."""
    build = Foreign.build

    def seeded(self, pretrained):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return build(self, False)

    monkeypatch.setattr(Foreign, "build", seeded)


def test_a_function_in_a_file(cli):
    Path("nets").mkdir()
    Path("nets/mine.py").write_text(SCRIPT)
    Path("nets/beside.py").write_text(f"NAMES = {resolve(OMP).config.classes}")
    options = {"pgd": "24/255", "limit": 20}
    (own,) = ompcli.attack(OMP, path=0, save_png="photos", **options).results
    (theirs,) = ompcli.attack("nets/mine.py:unnamed", data="sample", **options).results
    assert theirs.robust_accuracy == pytest.approx(own.robust_accuracy, abs=0.051)
    (named,) = ompcli.attack("nets/mine.py:named", data="photos", fgsm=0).results
    assert named.clean_accuracy == own.robust_accuracy
    entries = ompcli.compare(OMP, "nets/mine.py:named", path=0, **options).entries
    assert entries[0].clean_accuracy == entries[1].clean_accuracy
    for line, message in (
        ("unnamed", "give --data"),
        ("unnamed --data cifar10", "cannot take 3x32x32"),
        ("broken --data sample", "raised ZeroDivisionError"),
        ("absent --data sample", "no class or function 'absent'"),
    ):
        finished = cli(f"attack nets/mine.py:{line}")
        assert finished.status == 2
        assert message in finished.err


@pytest.mark.parametrize("name", ["timm:resnet18.a1_in1k", "torchvision:resnet18"])
def test_a_librarys_network_gets_its_own_preprocessing(name, untrained):
    Path("photos/test/n01443537").mkdir(parents=True)
    photo = Image.radial_gradient("L").resize((400, 300))
    photo = Image.merge(
        "RGB", [photo, photo.rotate(30), Image.linear_gradient("L").resize((400, 300))]
    )
    photo.save("photos/test/n01443537/fish.png")
    model = resolve_any(name)
    if name.startswith("timm"):
        theirs = timm.data.create_transform(
            **timm.data.resolve_model_data_config(model.module[1].module)
        )
    else:
        theirs = models.ResNet18_Weights.DEFAULT.transforms()
    split = load_split("photos", "test", model=model.config)
    assert (split.labels.tolist(), model.config.classes[1]) == ([1], "goldfish")
    assert (model.module[0](split.images())[0] - theirs(photo)).abs().mean() < 0.02
    (row,) = ompcli.attack(name, data="photos", audit="2/255", image_size=64).results
    assert (row.attack, row.n, row.path) == ("audit", 1, None)


@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv3_small_050"])
def test_folding_leaves_a_foreign_networks_answers(name, device):
    module, images = timm.create_model(name), torch.rand(4, 3, 32, 32)
    module(images)
    target = from_module(module, images, torch.device(device), None)
    torch.testing.assert_close(
        target.logits(images.to(device))[0].cpu(), module.eval()(images), atol=1e-4, rtol=1e-3
    )
    if name == "resnet10t":
        assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in target.module.modules())


@pytest.mark.parametrize(
    ("arch", "options"),
    [
        ("timm:test_efficientnet", {"omp": "c", "paths": 2, "adv": "nfgsm"}),
        pytest.param("torchvision:shufflenet_v2_x0_5", {"wca": "aniso"}, marks=SLOW),
    ],
)
def test_fine_tuning_on_photos(arch, options, untrained, device):
    photos = write_photos("photos", count=16)
    result = ompcli.train(
        arch=arch,
        data=photos,
        image_size=32,
        epochs=12,
        batch_size=8,
        lr=0.005,
        device=device,
        **options,
    )
    assert min(result.clean_accuracy) > 0.9
    config = json.loads((result.run / "config.json").read_text())
    assert config["classes"] == ["blue", "red"]
    assert config["training"]["options"]["augment"] == "crop"
    assert ompcli.export(result.run, device=device).clean_accuracy > 0.9


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("crop", [0.875, 1.0])
def test_photos_get_the_pixels_of_timms_own_transform(mode, crop, untrained, monkeypatch):
    facts = replace(timm.get_pretrained_cfg("test_resnet"), crop_mode=mode, crop_pct=crop)
    monkeypatch.setattr(timm, "get_pretrained_cfg", lambda name: facts)
    settings = timm.data.resolve_data_config(pretrained_cfg=facts.to_dict())
    theirs = timm.data.create_transform(**settings, normalize=False)
    config = resolve_any("timm:test_resnet").config
    Path("photos/0").mkdir(parents=True)
    for size in ((301, 200), (97, 250), (190, 190)):
        photo = Image.fromarray(torch.randint(256, (9, 9, 3), dtype=torch.uint8).numpy())
        (photo := photo.resize(size)).save("photos/0/photo.png")
        assert torch.equal(load_split("photos", "test", model=config).pixels[0], theirs(photo))
        np.savez("photo.npz", x_test=np.asarray(photo)[None], y_test=[0])
        array = load_split("photo.npz", "test", model=config).pixels[0]
        assert (array.float() - theirs(photo)).abs().mean() < 3


@pytest.mark.parametrize(
    "name", ["vit_small_patch16_224.dino", "resnet50_clip.openai", "vitamin_small_224"]
)
def test_weights_with_no_classifier_are_refused_before_a_download(name, monkeypatch):
    monkeypatch.setattr(Foreign, "build", None)
    with pytest.raises(ompcli.InputError, match="no classifier"):
        ompcli.attack(f"timm:{name}", data="sample")


def test_a_head_that_is_not_the_checkpoints_is_refused(untrained, monkeypatch):
    facts = replace(timm.get_pretrained_cfg("test_resnet"), num_classes=21843)
    monkeypatch.setattr(timm, "get_pretrained_cfg", lambda name: facts)
    with pytest.raises(ompcli.InputError, match="no classifier"):
        resolve_any("timm:test_resnet")


def test_grey_arrays_on_a_colour_backbone(untrained, tiny):
    run = ompcli.train(arch="timm:test_resnet", data=tiny, epochs=1).run
    assert ompcli.load(run)(torch.rand(2, 1, 28, 28)).shape == (2, 3)
