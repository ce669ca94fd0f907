"""The figures with which a training run ends: clean accuracy, PGD and a small audit."""

from pathlib import Path

import torch

from ompcli.attacks.planning import default_pgd, plan_attacks
from ompcli.core.options import AttackOptions, complete
from ompcli.core.progress import Progress
from ompcli.core.results import Row, TrainResult
from ompcli.core.specs import DRAWS, AttackSpec
from ompcli.data.split import draw_across_classes
from ompcli.defences import defence_of
from ompcli.evaluation.clean import clean_accuracies
from ompcli.evaluation.runner import evaluate
from ompcli.models.selection import parse_path, select
from ompcli.store.model import TorchModel
from ompcli.threats import find_threat
from ompcli.training.collapse import has_no_robustness
from ompcli.training.history import History
from ompcli.training.plan import Plan

_MOST_AUDITED, _FEWEST_AUDITED = 200, 50
_AUDIT_COST = 160
"""Between those, one image is audited for so many trained on: about a quarter of the run's time."""
_RANDOM_COST = 20
"""How many times dearer the audit is where each draw of a model is a pass of its own."""


def measure(
    model: TorchModel,
    plan: Plan,
    history: History,
    device: torch.device,
    attacked: int,
    progress: Progress,
) -> TrainResult:
    """Return the run's result. PGD sees `attacked` test images."""
    net, test, adversary = model.net, plan.test, plan.recipe.adversary
    every_path = select(net, parse_path("all", model), device).whole.model
    seed, norm = plan.options["seed"], plan.options["norm"]
    draws, attacked = (4, min(attacked, 100)) if every_path.is_random else (DRAWS, attacked)
    clean = clean_accuracies(every_path, test, seed, progress, draws)
    eps = plan.record.options.get("eps", find_threat(norm).usual_radius)

    def row(spec: AttackSpec, count: int) -> Row:
        # The same images as `attack --limit` takes.
        rows = slice(count) if plan.config.data else draw_across_classes(test.labels, count, seed)
        first_path = select(net, 0, device)
        return evaluate(model.name, first_path, test[rows], [spec], seed, progress=progress)[0].row

    pgd, audit = row(default_pgd(eps, norm=norm), attacked), None
    affordable = plan.recipe.epochs * len(plan.train) // _AUDIT_COST
    affordable = affordable // _RANDOM_COST if every_path.is_random else affordable
    if affordable >= _FEWEST_AUDITED or not every_path.is_random:
        (spec,) = plan_attacks(complete(AttackOptions, {"audit": float(eps), "norm": norm}))
        audit = row(spec, min(_MOST_AUDITED, attacked, max(_FEWEST_AUDITED, affordable)))
    return TrainResult(
        run=Path(model.name),
        epochs=plan.recipe.epochs,
        kept_epoch=history.kept_epoch,
        adversarial=adversary is not None,
        n=len(test),
        clean_accuracy=clean,
        pgd=pgd,
        audit=audit,
        recoveries=history.recoveries,
        failed=adversary is not None and any(has_no_robustness(r) for r in (pgd, audit) if r),
        measures=defence_of(plan.config).measure(net),
        seconds=sum(line["seconds"] for line in history.metrics),
    )
