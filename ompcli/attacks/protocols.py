"""Turns the attack options into attacks: ours, or the rules of a paper."""

from typing import Any

from ompcli.core.errors import InputError, needing
from ompcli.core.options import AttackOptions, complete, flag, given
from ompcli.core.radius import parse_radii
from ompcli.core.specs import AttackSpec

_USUAL_RADIUS = {"linf": "8/255", "l2": "0.5"}


def plan_attacks(
    options: AttackOptions, paper: str = "omp", usual: str = "pgd"
) -> list[AttackSpec]:
    """Return an attack per kind and radius. With none named, `usual` at the norm's usual radius.

    `paper` is the protocol that "paper" stands for. It governs FGSM and PGD alone.
    """
    norm = options["norm"]
    protocol = paper if options["protocol"] == "paper" else options["protocol"]
    if protocol != "default" and norm != "linf":
        raise InputError("the papers attack in Linf only: drop --protocol, or --norm l2")
    named = given({kind: dict(options)[kind] for kind in ("fgsm", "pgd", "audit", "autoattack")})
    radii = {k: parse_radii(r, norm) for k, r in (named or {usual: _USUAL_RADIUS[norm]}).items()}
    restarts = options["restarts"] if options["restarts"] > 1 else None
    tuning = given(
        {"steps": options["steps"], "step_size": _step_size(options), "restarts": restarts}
    )
    if tuning and "pgd" not in radii:
        raise InputError(f"{flag(next(iter(tuning)))} tunes PGD alone: add --pgd, or drop it")
    if not radii.keys() & {"fgsm", "pgd"} and (options["loss"] or protocol != "default"):
        name = "--loss" if options["loss"] else "--protocol"
        raise InputError(f"{name} is for FGSM and PGD: add --pgd, or drop it")
    if "autoattack" in radii:
        needing("pyautoattack", "autoattack")  # Now, and not after an hour of other attacks.

    def spec(attack: str, eps: float) -> AttackSpec:
        fields = {"attack": attack, "norm": norm, "eps": eps, "restarts": 1}
        fields["draws"] = options["draws"]
        if attack in ("audit", "autoattack"):
            return AttackSpec.model_validate(fields | _rules("default", eps, 0) | {"steps": 0})
        rules = _rules(protocol, eps, options["draws"]) | given({"loss": options["loss"]})
        one_step = {"steps": 1, "step_size": eps, "random_start": False}
        return AttackSpec.model_validate(fields | rules | (tuning if attack == "pgd" else one_step))

    return [spec(attack, eps) for attack, values in radii.items() for eps in values]


def default_pgd(eps: float, steps: int | None = None) -> AttackSpec:
    """Return the attack that `--pgd` is by default."""
    return plan_attacks(complete(AttackOptions, {"pgd": float(eps), "steps": steps}))[0]


def _rules(protocol: str, eps: float, draws: int) -> dict[str, Any]:
    ours = {"loss": "margin", "random_start": False, "keep": "worst"}
    theirs = {"loss": "ce", "random_start": True, "keep": "last"}
    return {"protocol": protocol} | {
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
