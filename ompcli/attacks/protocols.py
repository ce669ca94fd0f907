"""Turns the attack options into attacks: ours, or the rules of a paper."""

from typing import Any

from ompcli.errors import InputError
from ompcli.options import AttackOptions, complete, flag, given
from ompcli.radius import parse_radii
from ompcli.specs import AttackSpec

_USUAL_RADIUS = {"linf": "8/255", "l2": "0.5"}


def plan_attacks(options: AttackOptions, paper: str = "omp") -> list[AttackSpec]:
    """Return an attack per kind and radius. With none named, PGD at the norm's usual radius.

    `paper` is the protocol that "paper" stands for.
    """
    norm = options["norm"]
    protocol = paper if options["protocol"] == "paper" else options["protocol"]
    if protocol != "default" and norm != "linf":
        raise InputError("the papers attack in Linf only: drop --protocol, or --norm l2")
    fgsm, pgd = (
        [] if r is None else parse_radii(r, norm) for r in (options["fgsm"], options["pgd"])
    )
    if not fgsm and not pgd:
        pgd = parse_radii(_USUAL_RADIUS[norm], norm)
    restarts = options["restarts"] if options["restarts"] > 1 else None
    tuning = given(
        {"steps": options["steps"], "step_size": _step_size(options), "restarts": restarts}
    )
    if tuning and not pgd:
        raise InputError(f"{flag(next(iter(tuning)))} has no effect on FGSM: add --pgd, or drop it")

    def spec(attack: str, eps: float, changes: dict[str, Any]) -> AttackSpec:
        common = {"attack": attack, "norm": norm, "eps": eps, "protocol": protocol, "restarts": 1}
        rules = _rules(protocol, eps, options["draws"]) | given({"loss": options["loss"]})
        return AttackSpec.model_validate(common | {"draws": options["draws"]} | rules | changes)

    return [
        *(spec("fgsm", eps, {"steps": 1, "step_size": eps, "random_start": False}) for eps in fgsm),
        *(spec("pgd", eps, tuning) for eps in pgd),
    ]


def default_pgd(eps: float, steps: int | None = None) -> AttackSpec:
    """Return the attack that `--pgd` is by default."""
    return plan_attacks(complete(AttackOptions, {"pgd": float(eps), "steps": steps}))[0]


def _rules(protocol: str, eps: float, draws: int) -> dict[str, Any]:
    ours = {"loss": "margin", "random_start": False, "keep": "worst"}
    theirs = {"loss": "ce", "random_start": True, "keep": "last"}
    return {
        "default": ours | {"steps": 20, "step_size": None, "gradient_draws": 0},
        "omp": theirs | {"steps": 7, "step_size": 0.01, "gradient_draws": 1},
        "wca": theirs | {"steps": 10, "step_size": eps / 10, "gradient_draws": draws},
    }[protocol]


def _step_size(options: AttackOptions) -> float | None:
    if options["step_size"] is None:
        return None
    sizes = parse_radii(options["step_size"], options["norm"])
    if len(sizes) != 1 or sizes[0] == 0:
        raise InputError("--step-size takes one value above 0, such as 2/255")
    return sizes[0]
