import numpy as np
import pytest
import torch

import ompcli
from helpers import WCA, Then, linear_problem
from ompcli.attacks.planning import plan_attacks
from ompcli.core.options import AttackOptions, complete
from ompcli.evaluation.runner import evaluate
from ompcli.models.attacked import AttackedModel
from ompcli.models.selection import alone


def curve(module, split, **options):
    specs = plan_attacks(complete(AttackOptions, options))
    model = alone(AttackedModel(module, torch.device("cpu")))
    return evaluate("", model, split, specs, 0, keep_images=True)


@pytest.mark.parametrize(
    ("attack", "classes"), [("audit", 6), ("pgd", 2), ("fgsm", 2), ("apgd", 2)]
)
def test_each_point_is_a_linear_models_exact_verdict(attack, classes):
    module, split, margins, gaps = linear_problem(classes, 200)
    radii = [0.02, 0.0, 0.005, 0.04, 0.01]
    for eps, found in zip(radii, curve(module, split, **{attack: radii}), strict=True):
        standing = (margins > eps * gaps.abs().sum(-1)).all(1)
        assert (found.row.eps, found.scores.bool().tolist()) == (eps, standing.tolist())
        assert (found.images - split.pixels).abs().max() <= eps + 1e-6
        assert torch.equal(module(found.images).argmax(1) == split.labels, standing)
        assert attack != "audit" or sum(found.row.stages.values()) == (~standing).sum()


def test_an_image_that_stands_is_not_attacked_at_smaller_radii():
    module, split, _, _ = linear_problem(6, 200)
    passes = []
    counted = Then(module, lambda logits: passes.append(len(logits)) or logits)
    curve(counted, split, audit="2/2000")
    one, _ = sum(passes), passes.clear()
    curve(counted, split, audit="1..12/8000")
    assert sum(passes) < 1.5 * one


def test_what_fell_stays_fallen_where_a_longer_step_overshoots():
    def band(pixels):  # Only pixels between 0.52 and 0.58 are misclassified.
        return torch.cat([(pixels - 0.55).abs(), torch.full_like(pixels, 0.03)], 1)

    module, split, _, _ = linear_problem(2, 1)
    split.pixels.fill_(0.5), split.labels.zero_()
    module = Then(torch.nn.Flatten(), lambda pixels: band(pixels[:, :1]))
    assert [o.row.robust_accuracy for o in curve(module, split, fgsm=[0.05, 0.2])] == [0, 0]
    assert [o.row.robust_accuracy for o in curve(module, split, fgsm=0.2)] == [1]


def test_a_random_models_curve_never_rises():
    rows = ompcli.attack(WCA, pgd="1..6/255", steps=2, limit=20, draws=5).results
    assert (np.diff([row.robust_accuracy for row in rows]) <= 0).all()
    assert rows[-1].robust_accuracy < rows[0].clean_accuracy
