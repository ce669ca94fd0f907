"""train --arch with someone else's network: what the run holds, and what it gives back."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import yaml

import ompcli
import own_classes
from helpers import NETWORK, SLOW, stop_after, weights, write_photos
from ompcli.archs.libraries import Foreign
from ompcli.core.specs import Preprocessing
from ompcli.store.backbone import Backbone, example, replace_head
from ompcli.store.logits import logits_in
from ompcli.store.resolve import resolve, resolve_any
from ompcli.training.choices import canonical
from ompcli.training.initial import first_network
from ompcli.training.plan import make_plan

QUICK = {"epochs": 1, "limit": 12, "batch_size": 6, "device": "cpu", "precision": "float32"}
GREY = example(Preprocessing(channels=1, height=28, width=28))


@pytest.fixture
def file(tmp_path):
    return Path(shutil.copy(own_classes.__file__, tmp_path / "net.py"))


@pytest.fixture
def unchecked(monkeypatch):
    """Saves the seconds of a trial export, in tests of something else."""
    monkeypatch.setattr("ompcli.api.train.rehearse", lambda *_: None)


def saved(network):
    torch.save({"model": network.state_dict()}, "first.pt")
    return Path("first.pt").absolute()


def probabilities(network, images):
    scores = logits_in(network.eval()(images), len(images), network)
    if isinstance(network, own_classes.Sigmoid):
        return torch.cat([1 - scores, scores], 1)
    return scores if isinstance(network, own_classes.Convolutional) else scores.softmax(1)


def card_of(run):
    _, metadata, text = (run / "README.md").read_text().split("---\n", 2)
    return yaml.safe_load(metadata), text


def assert_no_path(run):
    for name in ("config.json", "README.md", "model.safetensors"):
        assert str(Path.cwd()).encode() not in (run / name).read_bytes()


def test_a_class_is_hardened_and_gets_its_weights_back(file, tiny, cli):
    first, arch = own_classes.Net(), f"{file}:Net"
    options = {"weights": saved(first), "mean": 100, "std": 50, "input_scale": 255}
    result = ompcli.train(arch=arch, data=tiny, adv="nfgsm", **options, **QUICK)
    trained, images = own_classes.Net().eval(), torch.rand(5, 1, 28, 28)
    state = torch.load(result.weights)
    trained.load_state_dict(state)
    assert list(state) == list(first.state_dict())
    assert not torch.equal(trained.body[0].weight, first.body[0].weight)
    assert torch.equal(trained.shift, first.shift)

    by_class = ompcli.attack(arch, data=tiny, pgd="8/255", **options | {"weights": result.run})
    file.unlink()
    wanted = trained((255 * images - 100) / 50)
    for count in (1, 5):
        found = ompcli.load(result.run)(images[:count]).log_softmax(1)
        torch.testing.assert_close(found, wanted[:count])
    by_run = ompcli.attack(result.run, pgd="8/255")
    assert by_run.results[0].robust_accuracy == by_class.results[0].robust_accuracy
    assert "net.py:Net, adversarially trained" in cli(f"attack {result.run} --clean").out
    assert_no_path(result.run)
    metadata, text = card_of(result.run)
    assert metadata["base_model_license"] == "unknown"
    assert "from `first.pt`, whose licence is unknown" in text
    assert "plain" not in f"{metadata}{text}"


@pytest.mark.parametrize("name", ["Net", "Sigmoid", "Auxiliary", "Convolutional", "Tempered"])
def test_the_layers_are_the_network_before_and_after_a_step(name):
    network = getattr(own_classes, name)().eval()
    before = probabilities(network, GREY)
    backbone = Backbone(network, GREY)
    assert backbone.head == ("" if name in ("Convolutional", "Tempered") else "fc")
    layers = torch.nn.Sequential(backbone, backbone.classifier())
    layers.to(memory_format=torch.channels_last)
    torch.testing.assert_close(layers(GREY).softmax(1), before)
    layers.train()(GREY).log_softmax(1)[:, 0].sum().backward()
    torch.optim.SGD(layers.parameters(), 0.01).step()
    again = getattr(own_classes, name)()
    again.load_state_dict(backbone.joined(layers[1]).state_dict())
    torch.testing.assert_close(probabilities(again, GREY), layers.eval()(GREY).softmax(1))
    assert not torch.allclose(probabilities(again, GREY), before)


@pytest.mark.parametrize("name", ["Net", "Auxiliary", "Convolutional"])
def test_a_new_head_fits_the_class_with_that_many_outputs(name):
    network = getattr(own_classes, name)(10).eval()
    replace_head(network, GREY, 5)
    getattr(own_classes, name)(5).load_state_dict(network.state_dict())


@pytest.mark.parametrize("arguments", [[], ["num_classes=10"]])
def test_a_checkpoint_for_other_classes_gives_its_backbone(arguments, file, tiny):
    first = own_classes.Net(10)
    options = {"arch": f"{file}:Net", "data": tiny, "weights": saved(first), "model_arg": arguments}
    plan = make_plan(canonical(options))
    assert "fc" in " ".join(plan.start.notes)
    assert torch.equal(plan.start.backbone.network.body[0].weight, first.body[0].weight)
    assert first_network(plan)(GREY).shape == (1, 2, 3)


@pytest.mark.parametrize("name", ["pretrained", "seeded", "Net"])
def test_a_function_may_load_its_own_weights(name, file, tiny):
    saved(own_classes.Net())
    plan = make_plan(canonical({"arch": f"{file}:{name}", "data": tiny}))
    assert plan.start.keeps_head == ("base_model" in plan.config.training) == (name == "pretrained")


def test_a_head_keeps_the_order_of_its_classes(file):
    first, photos = own_classes.Named(), write_photos("photos", count=2)
    options = {"arch": f"{file}:Named", "data": photos, "weights": saved(first), "image_size": 28}
    plan = make_plan(canonical(options))
    assert plan.config.classes == ("red", "blue")
    for split in (plan.train, plan.test):  # In grey, red is the brighter.
        assert split.images()[split.labels == 0].mean() > split.images()[split.labels == 1].mean()
    found = first_network(plan).eval()(GREY)[0].softmax(1)
    torch.testing.assert_close(found, probabilities(first, GREY))


def test_a_run_resumes_only_with_its_file_named(file, tiny, unchecked):
    options = {"arch": "net.py:Net", "data": tiny, "omp": "c", "paths": 2, **QUICK, "epochs": 2}
    options |= {"mean": [0.5], "model_arg": {"num_classes": 3}}
    with pytest.raises(KeyboardInterrupt):
        ompcli.train(out="broken", progress=stop_after(1), **options)
    file.write_text(file.read_text() + "open('ran', 'w').close()\n")
    with pytest.raises(ompcli.InputError, match=r"add --arch .*net\.py:Net"):
        ompcli.train(out="broken", resume=True)
    assert not Path("ran").exists()
    result = ompcli.train(out="broken", resume=True, **options)
    assert weights("broken") == weights(ompcli.train(**options).run)
    trained = own_classes.Net()
    trained.load_state_dict(torch.load(result.weights))
    found = ompcli.load("broken", path=0)(GREY).softmax(1)
    torch.testing.assert_close(found, probabilities(trained, GREY - 0.5))

    state = safetensors.torch.load_file("broken/model.safetensors")
    for name in ("from_file.default", "save.default", "_print.default", "resize_.default", "call"):
        graph = json.dumps({"steps": [["x", name, ["ran"], [], []]], "output": "x"})
        Path("broken/model.safetensors").unlink()
        safetensors.torch.save_file(state, "broken/model.safetensors", {"ompcli.backbone": graph})
        with pytest.raises(ompcli.InputError, match="a model folder cannot hold"):
            resolve("broken")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--arch net.py:Tempered --omp c", "does not end in a linear layer"),
        ("--arch net.py:Detached --adv nfgsm", "no gradient reaches the images"),
        ("--arch net.py:Branching", "cannot export this network"),
        ("--arch net.py:quantised", "is quantised"),
        ("--arch net.py:Net --baseline pni", "another --arch"),
        ("--arch net.py:Net --weights first.pt --from-scratch", "takes no --weights"),
        ("--arch model.onnx", "cannot be trained"),
        ("--arch torchscript:first.pt", "cannot be trained"),
        ("--arch first.pt", "holds no class"),
        ("--arch resnet20 --mean 0.5", "--mean is for --arch file.py:Class"),
    ],
)
def test_what_cannot_be_trained_is_refused(options, message, file, tiny, cli):
    saved(own_classes.Net())
    Path("model.onnx").touch()
    status, _, err = cli(f"train --data {tiny} {options}")
    assert status == 2
    assert message in err.splitlines()[-1]
    assert not Path("runs").exists()


def test_a_timm_network_names_its_base_model(tiny, unchecked, monkeypatch):
    asked, build = [], Foreign.build
    monkeypatch.setattr(
        Foreign, "build", lambda self, pretrained: asked.append(pretrained) or build(self, False)
    )
    fresh = ompcli.train(arch="timm:test_resnet", from_scratch=True, data=tiny, **QUICK)
    assert not any(asked)
    assert "fine-tuned" not in card_of(fresh.run)[1]
    result = ompcli.train(arch="timm:test_resnet", data=tiny, **QUICK)
    metadata, text = card_of(result.run)
    assert metadata["base_model"] == "timm/test_resnet.r160_in1k"
    assert metadata["base_model_license"] == "apache-2.0"
    assert "`timm/test_resnet.r160_in1k`, whose licence is apache-2.0" in text
    network = timm.create_model("test_resnet", num_classes=3).eval()
    network.load_state_dict(torch.load(result.weights))
    wanted = network((GREY.expand(-1, 3, -1, -1) - 0.5) / 0.5)
    torch.testing.assert_close(ompcli.load(result.run)(GREY), wanted)


def test_a_vit_of_transformers_at_another_size(unchecked):
    import transformers
    from PIL import Image

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=64, intermediate_size=8, num_labels=5, **sizes)
    first = transformers.ViTForImageClassification(config)
    first.vit.embeddings.position_embeddings.data[0, 1:] = torch.arange(16.0)[:, None] // 4
    first.save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 64, "width": 64}).save_pretrained("vit")
    Path("vit/README.md").write_text("---\nlicense: mit\n---\n")
    photos = write_photos("photos", count=3)
    result = ompcli.train(arch="vit", data=photos, image_size=32, **QUICK)

    trained = transformers.AutoModelForImageClassification.from_pretrained(result.weights)
    assert trained.config.id2label == {0: "blue", 1: "red"}
    rows = trained.vit.embeddings.position_embeddings[0, 1:].mean(1)
    assert rows.tolist() == pytest.approx([0.6, 0.6, 2.4, 2.4], abs=0.15)
    photo = Image.open(photos / "test/red/1.jpg")
    inputs = transformers.AutoImageProcessor.from_pretrained(result.weights)(
        photo, return_tensors="pt"
    )
    pixels = np.asarray(photo.resize((32, 32), Image.Resampling.BILINEAR)) / np.float32(255)
    found = ompcli.load(result.run)(torch.from_numpy(pixels).permute(2, 0, 1)[None])
    torch.testing.assert_close(found, trained(**inputs).logits, atol=1e-3, rtol=0)
    assert "from `vit`, whose licence is mit" in card_of(result.run)[1]
    metadata, _ = card_of(result.weights)
    assert (metadata["library_name"], metadata["base_model_license"]) == ("transformers", "mit")
    assert_no_path(result.run)


@SLOW
@pytest.mark.parametrize("form", ["folder", "checkpoint"])
def test_what_timm_saved_is_trained_and_given_back(form):
    first = timm.create_model("test_vit", num_classes=2)
    timm.models.save_for_hf(
        first, "saved", {"label_names": ["red", "blue"]}, safe_serialization=True
    )
    arch = {"arch": "timm:saved", "image_size": 32}
    if form == "checkpoint":
        arch = {"arch": "timm:test_vit", "weights": saved(first)}
    result = ompcli.train(data=write_photos("photos", count=3), **arch, **QUICK)
    if form == "folder":
        network = timm.create_model(f"local-dir:{result.weights}", pretrained=True)
        assert network.pretrained_cfg["label_names"] == ["red", "blue"]
    else:
        (network := first).load_state_dict(torch.load(result.weights))
    images = torch.rand(3, *resolve(result.run).config.preprocessing.shape)
    torch.testing.assert_close(ompcli.load(result.run)(images), network.eval()(2 * images - 1))
    assert ompcli.export(result.run).max_difference < 1e-4


@SLOW
@NETWORK
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "facebook/dinov2-small"])
def test_a_network_of_the_hub(name):
    photos = write_photos("photos", count=3)
    result = ompcli.train(arch=f"hf://{name}", data=photos, image_size=64, **QUICK)
    metadata, _ = card_of(result.run)
    assert (metadata["base_model"], metadata["base_model_license"]) == (name, "apache-2.0")
    given_back, images = resolve_any(result.weights), torch.rand(2, 3, 64, 64)
    assert given_back.config.classes == ("blue", "red")
    wanted = given_back.module(images)
    torch.testing.assert_close(ompcli.load(result.run)(images), wanted, atol=1e-4, rtol=1e-4)
