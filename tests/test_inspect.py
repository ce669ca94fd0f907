from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ompcli
from helpers import OMP, WCA, sample
from ompcli.store.resolve import resolve


def test_the_paths_and_the_features(cli, omp_a, device):
    found = cli(f"inspect --path 1 --limit 12 --plot maps.png --json --device {device}", omp_a).json
    net = resolve(omp_a).net
    cosine = torch.cosine_similarity(*(net.branch[p].weight.flatten() for p in (0, 2)), dim=0)
    assert found["cosines"][0][2] == pytest.approx(cosine.item(), abs=1e-5)
    rows = ompcli.attack(omp_a, fgsm=0, limit=12).results
    assert found["clean_accuracy"] == [row.clean_accuracy for row in rows]
    first, last = found["layers"][0], found["layers"][-1]
    assert first["change"] == pytest.approx(8 / 255 / net.layers.normalise.std.item(), rel=1e-3)
    logits = net(sample(12).images())[1]
    assert last["size"] == pytest.approx(logits.abs().amax(1).mean().item(), rel=1e-3)
    assert found["measures"]["logit_scale"] == pytest.approx(logits.std(1).mean().item(), rel=1e-3)
    assert Image.open("maps.png").width > 500


def test_another_networks_images_move_the_features_less(cli):
    own, other = (ompcli.inspect(WCA, source=source, limit=12) for source in (None, OMP))
    assert other.layers[-1].change < own.layers[-1].change
    assert 0 < own.measures["alignment"] <= 1
    assert "Alignment" in cli(f"inspect {WCA} --limit 2").out


@pytest.mark.parametrize("command", ["inspect", "study bound --pgd 2/255", "study noise"])
def test_a_table_of_labels_and_class_names_equals_the_arrays(cli, command, monkeypatch):
    monkeypatch.setattr("ompcli.api.study_noise._STEPS", 3)
    split = sample(24)
    np.savez("both.npz", x=split.pixels.numpy(), y=split.labels.numpy())
    np.save("x.npy", split.pixels.numpy())
    Path("names.txt").write_text("\n".join("jihgfedcba"))
    Path("y.txt").write_text("\n".join("jihgfedcba"[label] for label in split.labels))
    line = f"{command} {WCA} --limit 4 --json --data"
    assert cli(line, "x.npy", "--labels", "y.txt").status == 2
    apart = cli(line, "x.npy", "--labels", "y.txt", "--classes", "names.txt").json
    assert apart == cli(line, "both.npz").json
