"""transformers and timm models, against their own libraries' answers."""

import argparse
import json
import sys
from pathlib import Path

import matplotlib.cbook
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image

import ompcli
from helpers import NETWORK, SLOW
from ompcli.store.resolve import resolve_any

pytestmark = pytest.mark.filterwarnings("ignore")


def write_photos(label):
    """Cuts of a real photo, whose sides leave odd and even margins."""
    photo = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    boxes = [(0, 0, 512, 600), (10, 300, 505, 597), (130, 20, 391, 577), (0, 90, 490, 401)]
    photos = [photo.crop(box) for box in boxes]
    Path("photos", label).mkdir(parents=True)
    for number, each in enumerate(photos):
        each.save(f"photos/{label}/{number}.png")
    return photos


def ours(reference, **options):
    model = resolve_any(reference, options=options)
    split = model.load_data("photos", "test", None, 0)
    return model, split, model.module(split.images())


def save_transformers(processor):
    labels = {0: "dog", 1: "cat", 2: "bird"}
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], id2label=labels
    )
    network = transformers.ResNetForImageClassification(config).eval()
    network.save_pretrained("saved")
    processor.save_pretrained("saved")
    return network


SQUARE = {"height": 48, "width": 48}
PROCESSORS = {
    "ConvNext": {"size": {"shortest_edge": 48}, "crop_pct": 0.875, "resample": 3},
    "ViT": {"size": {"height": 40, "width": 56}},
    "DeiT": {"size": {"height": 55, "width": 55}, "crop_size": SQUARE},
    "Bit": {"size": {"shortest_edge": 48}, "crop_size": SQUARE},
    "MobileViT": {"size": {"shortest_edge": 53}, "crop_size": SQUARE},
    "EfficientNet": {"size": SQUARE, "resample": 0},
}


@pytest.mark.parametrize("family", PROCESSORS)
def test_a_transformers_folder_gets_its_processors_pixels_and_its_labels(family):
    # Between two equally near pixels, Pillow and torchvision choose differently.
    backend = "Pil" if family == "EfficientNet" else ""
    processor = getattr(transformers, f"{family}ImageProcessor{backend}")(**PROCESSORS[family])
    network, photos = save_transformers(processor), write_photos("cat")
    model, split, logits = ours("saved")
    inputs = processor(images=photos, return_tensors="pt")
    pixels = model.module[0](split.images())
    pixels = pixels.flip(1) if family == "MobileViT" else pixels
    levels = (pixels - inputs.pixel_values).abs() * 255 * model.module[0].std
    assert levels.mean() < 0.1
    torch.testing.assert_close(logits, network(**inputs).logits, atol=2e-3, rtol=2e-3)
    assert (model.config.classes, split.labels.tolist()) == (("dog", "cat", "bird"), [1] * 4)


def test_no_remote_code_runs_and_a_missing_library_is_named(cli, monkeypatch):
    save_transformers(transformers.ViTImageProcessor(size=SQUARE))
    write_photos("cat")
    assert cli("attack transformers:saved --data photos --fgsm 2/255 --json").json["results"]
    Path("saved/own.py").write_text("open('ran', 'w')")
    config = json.loads(Path("saved/config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    Path("saved/config.json").write_text(json.dumps(config))
    assert "remote code" in cli("attack saved --data photos").err
    assert not Path("ran").exists()
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install transformers" in cli("attack saved --data photos").err


def timm_logits(network, photos, **settings):
    settings = timm.data.resolve_data_config(settings, model=network)
    return network(torch.stack([timm.data.create_transform(**settings)(p) for p in photos]))


@pytest.mark.parametrize("reference", ["saved", "timm:saved"])
def test_a_folder_that_timm_saved(reference):
    network, photos = timm.create_model("test_resnet", num_classes=2).eval(), write_photos("cat")
    timm.models._hub.save_for_hf(network, "saved", {"label_names": ["dog", "cat"]})
    _, split, logits = ours(reference)
    torch.testing.assert_close(logits, timm_logits(network, photos))
    assert split.labels.tolist() == [1] * 4


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_checkpoint_of_timms_training_script(name):
    sized = {"img_size": 64} if name == "test_vit" else {}
    last, averaged = (timm.create_model(name, num_classes=3, **sized).eval() for _ in range(2))
    args = {"img_size": 64, "mean": [0.4, 0.5, 0.6], "std": [0.2], "interpolation": "", "lr": 0.1}
    states = {"state_dict": last.state_dict(), "state_dict_ema": averaged.state_dict()}
    torch.save(states | {"args": argparse.Namespace(**args)}, "last.pth.tar")
    photos = write_photos("1")
    for weights, network in (("last.pth.tar", averaged), ("last.pth.tar:state_dict", last)):
        logits = ours(f"timm:{name}", weights=weights)[2]
        torch.testing.assert_close(logits, timm_logits(network, photos, **args))


def test_a_checkpoint_of_a_torchvision_network():
    network = torchvision.models.shufflenet_v2_x0_5(num_classes=3).eval()
    torch.save({"model": network.state_dict()}, "net.pt")
    transform = torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT.transforms()
    wanted = network(torch.stack([transform(photo) for photo in write_photos("2")]))
    torch.testing.assert_close(ours("torchvision:shufflenet_v2_x0_5", weights="net.pt")[2], wanted)


@NETWORK
@SLOW
@pytest.mark.parametrize(
    "reference",
    [
        "hf://microsoft/resnet-50",
        "transformers:google/vit-base-patch16-224",
        "hf://timm/resnet18.a1_in1k",
    ],
)
def test_a_model_of_the_hub_answers_as_the_pipeline_does(reference):
    photos = write_photos("n03763968")
    model, split, logits = ours(reference)
    pipeline = transformers.pipeline("image-classification", reference.split(":")[1].lstrip("/"))
    for photo, chances in zip(photos, logits.softmax(1), strict=True):
        (top,) = pipeline(photo, top_k=1)
        assert top["label"].startswith(model.config.classes[chances.argmax()])
        assert "timm" in reference or top["label"] == model.config.classes[chances.argmax()]
        assert chances.max().item() == pytest.approx(top["score"], abs=0.01)
    assert model.config.classes[split.labels[0]] == "military uniform"


@NETWORK
@SLOW
def test_a_backbone_of_the_hub_is_refused():
    with pytest.raises(ompcli.InputError, match="no classifier"):
        resolve_any("transformers:facebook/dinov2-small")
