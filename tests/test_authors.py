"""The OMP authors' checkpoints, held to the figures that their own networks give."""

import json
import runpy

import pytest
import torch

import ompcli
from helpers import SLOW
from ompcli.evaluation.clean import clean_accuracies
from ompcli.models.selection import select
from ompcli.store.resolve import resolve

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PLAIN = "CIFAR10-resnet20.pth"


def omp(position, adv, arch="resnet20"):
    return f"CIFAR10-OMP{position}-{arch}-lamb-0.1-path-10{'-adv' * adv}.pth"


OMP_FILES = [omp(p, adv) for p in "abc" for adv in (0, 1)] + [
    omp("c", adv, "resnet32") for adv in (0, 1)
]


def reference(authors, name):
    return json.loads((authors / "figures.json").read_text())["checkpoints"][name]


@pytest.mark.parametrize(
    ("name", "path"),
    [(omp("a", 1), 3), (omp("b", 0), 6), pytest.param(omp("c", 0, "resnet32"), 9, marks=SLOW)],
)
def test_one_path_of_each_layout(name, path, authors, cifar):
    target = select(resolve(authors / name).net, path, DEVICE).whole.model
    (found,) = clean_accuracies(target, cifar)
    assert 100 * found == pytest.approx(reference(authors, name)["clean"][path], abs=0.03)


@pytest.mark.parametrize("name", [PLAIN, *OMP_FILES])
@SLOW
def test_the_papers_figures(name, authors, cifar):
    expected, model = reference(authors, name), resolve(authors / name)
    attacks = {attack: "8/255" for attack in ("fgsm", "pgd") if attack in expected}
    rows = ompcli.attack(authors / name, path=0, protocol="paper", **attacks).results
    clean = [rows[0].clean_accuracy]
    if model.paths:
        clean = clean_accuracies(select(model.net, "all", DEVICE).whole.model, cifar)
    assert [100 * share for share in clean] == pytest.approx(expected["clean"], abs=0.03)
    for row in rows:
        tolerance = 0.2 if row.attack == "fgsm" else 0.6
        assert 100 * row.robust_accuracy == pytest.approx(expected[row.attack], abs=tolerance)


@pytest.mark.parametrize(
    "layout",
    ["vgg16", "OMPa-vgg16", "OMPb-vgg16", *(f"OMPc-vgg{depth}" for depth in (11, 13, 16, 19))],
)
def test_vgg_layouts(layout, authors, cifar):
    entry = json.loads((authors / "vgg.json").read_text())[layout]
    state = runpy.run_path(str(authors / "seeded.py"))["seeded_state"](entry["layout"])
    torch.save({"state_dict": state}, "any-name.pth")
    for path, logits in entry["logits"].items():
        found = ompcli.load("any-name.pth", path=int(path))(cifar[:2].images())
        torch.testing.assert_close(found, torch.tensor(logits), rtol=0, atol=1e-4)


def test_the_default_pgd_comes_close_to_autoattack(authors, cifar):
    verdict = json.loads((authors / "figures.json").read_text())["autoattack"]
    (row,) = ompcli.attack(authors / verdict["checkpoint"], path=0, limit=500).results
    assert round(500 * row.clean_accuracy) == verdict["clean_count"]
    assert 0 <= 500 * row.robust_accuracy - len(verdict["robust_indices"]) <= 12


@SLOW
@pytest.mark.parametrize(
    ("attack", "table"),
    [("fgsm", [32.66, 84.21, 31.88, 84.32]), ("pgd", [18.08, 86.19, 18.18, 86.41])],
)
def test_the_papers_transfer_tables(attack, table, authors, cifar):
    targets = [authors / omp(position, adv) for position in "cb" for adv in (0, 1)]
    result = ompcli.transfer(authors / PLAIN, *targets, protocol="paper", **{attack: "8/255"})
    assert [100 * s.robust_accuracy.mean for s in result.summary] == pytest.approx(table, abs=0.7)


@SLOW
def test_the_audit_is_within_half_a_point_of_autoattack(authors, cifar):
    verdict = json.loads((authors / "figures.json").read_text())["autoattack"]
    module, some = ompcli.load(authors / verdict["checkpoint"]), cifar[:500]
    standing = ompcli.audit(module, some.pixels, some.labels).scores.nonzero()[:, 0].tolist()
    assert len(set(standing) - set(verdict["robust_indices"])) <= 0.005 * len(some)


@SLOW
def test_recalibration_lifts_the_worst_path(authors, cifar, cli):
    result = cli("recalibrate --out even --json", authors / omp("a", 1)).json
    assert min(result["before"]) < 0.2
    assert min(result["after"]) > 0.82
    (row,) = ompcli.attack("even", path=3, fgsm=0, limit=2000).results
    assert row.clean_accuracy == pytest.approx(result["after"][3], abs=0.003)
    assert "no licence" in cli("zoo push even someone/even").err
    assert "use it as it is" in cli("recalibrate even --out again").err


@pytest.mark.parametrize(
    "save",
    [
        lambda state: state,
        lambda state: {"epoch": 3, "model": {f"module.{k}": v for k, v in state.items()}},
        lambda state: {f"_orig_mod.module.{k}": v for k, v in state.items()},
        lambda state: {k: v.half() if v.is_floating_point() else v for k, v in state.items()},
    ],
)
def test_checkpoints_as_people_save_them(save, authors, cifar):
    state = torch.load(authors / PLAIN, map_location="cpu", weights_only=True)["state_dict"]
    torch.save(save(state), "mine.pt")
    found, expected = (
        ompcli.load(file)(cifar[:4].images()) for file in ("mine.pt", authors / PLAIN)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0.1)
