import json
import os
from pathlib import Path

import pytest
import torch

import ompcli
from helpers import config, save_model, warmed
from ompcli.store.folder import load_folder, save_folder
from ompcli.store.resolve import resolve
from ompcli.store.zoo import zoo_entries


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
        ({"format_version": 2}, "upgrade"),
        ({"format_version": None}, "not an ompcli model"),
        ({"arch": "resnet32"}, "do not fit"),
        ({"classes": ["one"]}, "bad classes"),
        ({"defences": {"omp": {"layer": "linear", "paths": -1}}}, "bad paths"),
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
    with pytest.raises(ompcli.InputError, match=f"{name} is damaged"):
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


@pytest.mark.parametrize("name", zoo_entries())
def test_a_zoo_model_has_the_accuracy_on_its_card(name):
    rows = ompcli.attack(name, fgsm=0, path="all", device="cpu").results
    clean = sum(row.clean_accuracy for row in rows) / len(rows)
    line = next(
        x for x in (zoo_entries()[name] / "README.md").read_text().splitlines() if "| Clean" in x
    )
    assert 100 * clean == pytest.approx(float(line.split("|")[3].strip(" %")), abs=0.1)
