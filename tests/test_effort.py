"""What the audit says of itself at a low effort, and what one path's attack hands to the next."""

import pytest
import torch
from torch import nn

import ompcli
from helpers import Then, linear_problem
from ompcli.attacks.planning import default_pgd
from ompcli.evaluation.runner import evaluate
from ompcli.models.attacked import AttackedModel
from ompcli.models.folding import Branched
from ompcli.models.selection import Classifiers, Selection
from ompcli.report.wording import attack_title, notes


def behind_a_dead_unit(pixels):
    """At a radius of 0.1 the first pixels gain 0.8 of a margin near 1, and the dead unit 2 more."""
    change = pixels - 0.5
    lead = change[:, :8].sum(1) + 20 * (change[:, 8:].sum(1) - 0.7).relu()
    return torch.stack([torch.ones_like(lead), lead], 1)


@pytest.mark.parametrize("effort", [0.02, 0.3, 1])
def test_a_low_effort_finds_what_the_gradient_hides_or_is_not_reliable(effort):
    images = torch.full((200, 16), 0.5)
    images[:, 0] += torch.linspace(-0.3, 0.1, 200)
    module, labels = Then(nn.Flatten(), behind_a_dead_unit), torch.zeros(200).long()
    assert (module(images + 0.1).argmax(1) == 1).all()
    found = ompcli.audit(module, images.view(-1, 1, 4, 4), labels, 0.1, effort=effort)
    assert found.stages["PGD"] == found.masked == 0
    assert found.reliable == (found.robust_accuracy <= 0.02) == (effort > 0.1)
    assert ("NOT RELIABLE" in " ".join(notes([found]))) != found.reliable


def test_a_low_effort_is_exact_on_a_smooth_model_and_never_reads_as_a_full_audit():
    module, split, margins, gaps = linear_problem(3, 200)
    found = ompcli.audit(module, split.pixels, split.labels, 0.01, effort=0.05)
    assert torch.equal(found.scores.bool(), (margins > 0.01 * gaps.abs().sum(-1)).all(1))
    assert found.reliable
    assert attack_title(found).startswith("low-effort audit")
    said = " ".join(notes([found]))
    assert "use --effort 1" in said
    assert "broke no more" not in said
    assert "No sign of masking" not in said


@pytest.mark.parametrize(("spread", "most"), [(0.02, 3), (0.15, 11), (1.0, 11)])
def test_pgd_on_each_path_reaches_its_optimum_and_shares_the_work_of_like_paths(spread, most):
    module, split, _, _ = linear_problem(2, 300)
    heads, passes = [nn.Linear(16, 2).requires_grad_(False) for _ in range(10)], []
    for head in heads:
        change = spread * module[1].weight.std() * torch.randn(2, 16)
        head.weight.copy_(module[1].weight + change)
        head.bias.copy_(module[1].bias - 0.5 * change.sum(1))
    stem = Then(nn.Flatten(), lambda x: passes.append(len(x)) or x)

    def attack(paths):
        passes.clear()
        whole, *each = (
            Classifiers(
                AttackedModel(Branched(stem, [heads[p] for p in some]), torch.device("cpu")), some
            )
            for some in (paths, *((path,) for path in paths))
        )
        return evaluate("", Selection(whole, each), split, [default_pgd(0.01)], 0), sum(passes)

    (outcomes, together), (_, alone) = attack(tuple(range(10))), attack((0,))
    for head, outcome in zip(heads, outcomes, strict=True):
        margins = head(split.pixels.flatten(1)).diff()[:, 0] * (2 * split.labels - 1)
        assert torch.equal(outcome.scores.bool(), margins > 0.01 * head.weight.diff(dim=0).norm(1))
    assert together < most * alone
