import json
import os
import random
from pathlib import Path

import pytest
import torch

import ompcli
from helpers import OMP, config, save_model, stop_after, warmed, weights
from ompcli.defences import BASELINES
from ompcli.store.folder import load_folder, save_folder
from ompcli.store.resolve import resolve


def test_a_folder_round_trips():
    defences = {"omp": {"layer": "block2_2", "paths": 2}, "wca": {"noise": "aniso", "features": 5}}
    model = config(classes=("café", "=1+1"), **defences)
    net, images = warmed(model), torch.rand(2, 1, 28, 28)
    save_folder(Path("model"), model, net, "card")
    read, loaded = load_folder(Path("model"))
    assert read == model
    assert torch.equal(loaded(images), net(images))
    assert torch.equal(loaded.logit_noise(), net.logit_noise())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 4}, "upgrade"),
        ({"format_version": None}, "not an ompcli model"),
        ({"arch": "resnet32"}, "do not fit"),
        ({"classes": ["one"]}, "bad classes"),
        ({"defences": {"omp": {"layer": "linear", "paths": -1}}}, "bad paths"),
        (
            {"defences": {"omp": {"layer": "linear", "paths": 1000}}, "classes": ["a"] * 99_999},
            "do not fit",
        ),
        ({"arch": "timm:local-dir:/somewhere"}, "timm has no"),
        ({"training": {"notes": "x" * 2**23}}, "over 8 MB"),
        ({"defences": {"magic": {}}}, "unknown defence"),
    ],
)
def test_a_bad_config_is_named(change, message):
    file = save_model(Path("model")) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ompcli.InputError, match=message):
        resolve("model")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_truncated_file_is_named(name):
    file = save_model(Path("model")) / name
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(ompcli.InputError, match=f"{name} is .*damaged"):
        resolve("model")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_checkpoint_cannot_run_code():
    torch.save({"state_dict": MakesAFolder()}, "model.pth")
    with pytest.raises(ompcli.InputError, match="plain weights"):
        resolve("model.pth")
    assert not Path("ran").exists()


def test_another_networks_checkpoint_is_refused():
    torch.save(torch.nn.Sequential(torch.nn.Linear(2, 2)).state_dict(), "model.pth")
    with pytest.raises(ompcli.InputError, match="not one of the OMP authors'"):
        resolve("model.pth")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n<!DOCTYPE html><title>Sign in</title>", "an HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "a Git LFS pointer"),
        (b"", "truncated"),
    ],
)
@pytest.mark.parametrize("name", ["model/model.safetensors", "weights.pth"])
def test_what_stands_in_for_weights_is_named(name, content, message):
    save_model(Path("model"))
    Path(name).write_bytes(content)
    with pytest.raises(ompcli.InputError, match=message):
        resolve(name)


@pytest.mark.parametrize("seed", range(8))
def test_any_model_round_trips(seed):
    rng = random.Random(seed)
    layer = rng.choice(["conv1", "block1_2", "block3_1", "linear"])
    omp = {"omp": {"layer": layer, "paths": rng.randint(1, 4), "fixed": rng.random() < 0.5}}
    wca = {"wca": {"noise": rng.choice(["iso", "aniso"]), "features": rng.randint(1, 9)}}
    defences = [{}, omp, wca, omp | wca, *({name: {}} for name in BASELINES)][seed]
    shape = (rng.randint(1, 4), rng.randint(28, 40), rng.randint(28, 40))
    model = config(classes=rng.randint(2, 30), shape=shape, **defences)
    model = model.model_copy(update={"activation": rng.choice(["relu", "silu"])})
    net, images, logits = warmed(model), torch.rand(2, *shape), []
    save_folder(Path("model"), model, net, "")
    read, loaded = load_folder(Path("model"))
    for each in (net, loaded):
        torch.manual_seed(seed)
        logits.append(each(images))
    assert read == model
    assert torch.equal(*logits)


def test_a_run_of_format_1_opens_and_resumes_as_it_began(tiny):
    options = {"data": tiny, "omp": "c", "epochs": 2, "batch_size": 16, "device": "cpu"}
    options |= {"optimiser": "sgd", "activation": "relu"}
    whole = ompcli.train(**options)
    with pytest.raises(KeyboardInterrupt):
        ompcli.train(out="old", progress=stop_after(1), **options)
    record = json.loads(Path("old/run.json").read_text())
    adversarial = ("finish", "adv_steps", "adv_noise")
    for added in ("optimiser", "activation", "omp_fixed", "baseline", *adversarial):
        record["options"].pop(added, None)
        del record["settled"][added]
    Path("old/run.json").write_text(json.dumps(record | {"format_version": 1}))
    state = torch.load("old/checkpoint.pt")
    torch.save({key: state[key] for key in ("net", "optimiser", "history")}, "old/checkpoint.pt")
    assert weights(ompcli.train(out="old", resume=True, device="cpu").run) == weights(whole.run)


def test_a_model_folder_of_format_1_opens():
    model = resolve(OMP)
    assert (model.config.format_version, model.config.activation) == (1, "relu")
    assert ompcli.attack(OMP, fgsm=0, path=0, limit=200).results[0].clean_accuracy > 0.7
