from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ompcli
from helpers import OMP, WCA, linear, sample, save_model


def test_targets_are_scored_on_the_sources_images(omp_a, device):
    options = {"pgd": "16/255", "protocol": "omp", "limit": 40, "device": device}
    ompcli.attack(OMP, path=2, save_adv="adv.npz", **options)
    rows = ompcli.transfer(OMP, omp_a, source_path=2, **options).results
    saved = np.load("adv.npz")
    assert [(row.source, row.source_path, row.path) for row in rows] == [
        (OMP, 2, p) for p in range(3)
    ]
    for row in rows:
        answers = ompcli.load(omp_a, path=row.path)(torch.from_numpy(saved["x_adv"])).argmax(1)
        assert row.robust_accuracy == (answers.numpy() == saved["y"]).mean()


def test_every_image_gets_every_step(monkeypatch):
    from ompcli.attacks.criteria import soft_margin

    def counted(logits, labels, sharpness):
        seen.append(len(labels))
        return soft_margin(logits, labels, sharpness)

    seen = []
    monkeypatch.setattr("ompcli.attacks.criteria.soft_margin", counted)
    (row,) = ompcli.transfer(WCA, WCA, pgd="64/255", steps=6, limit=10).results
    assert row.robust_accuracy == 0
    assert seen == [10] * 6


def test_paths_against_paths(cli, omp_a):
    line = "transfer --pgd 8/255 --steps 5 --limit 40"
    rows = cli(f"{line} --plot heat.png --json", omp_a).json["results"]
    assert [(row["source_path"], row["path"]) for row in rows] == list(np.ndindex(3, 3))
    matrix = np.reshape([row["robust_accuracy"] for row in rows], (3, 3))
    assert matrix.diagonal().mean() < matrix.mean()
    assert Image.open("heat.png").width > 500
    printed = [text.split() for text in cli(line, omp_a).out.splitlines()]
    assert ["1", *(f"{100 * share:.1f}" for share in matrix[1])] in printed


def test_figure_4(omp_a):
    result = ompcli.transfer(omp_a, source_path=1, fgsm="1..3/255", limit=10, plot="figure.svg")
    assert len(result.results) == 9
    assert "path 1 (attacked)" in Path("figure.svg").read_text()


def test_a_foreign_graph_with_a_fixed_batch_is_a_target():
    module = linear(10, 28).eval()
    torch.onnx.export(
        module, (torch.zeros(4, 1, 28, 28),), "theirs.onnx", dynamo=True, verbose=False
    )
    (row,) = ompcli.transfer(OMP, "theirs.onnx", fgsm=0, limit=99).results
    split = sample(99)
    assert row.path is None
    assert row.clean_accuracy == (module(split.images()).argmax(1) == split.labels).double().mean()


@pytest.mark.parametrize("job", [ompcli.transfer, ompcli.compare])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"shape": (3, 32, 32)}, "takes 1x28x28 images and other takes 3x32x32"),
        ({"classes": 4}, "has 10 classes and other has 4"),
        ({"classes": tuple("abcdefghij")}, "has the class 't-shirt' where other has 'a'"),
    ],
)
def test_models_that_do_not_match_are_refused_before_any_work(job, other, message):
    events = []
    with pytest.raises(ompcli.InputError, match=f"{OMP} {message}"):
        job(OMP, save_model(Path("other"), **other), progress=events.append)
    assert events == []
