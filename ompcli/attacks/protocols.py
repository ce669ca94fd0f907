"""Turns the attack options into attacks: ours, or the rules of a paper."""

from typing import Any

from ompcli.errors import InputError
from ompcli.options import AttackOptions, complete, flag, given
from ompcli.radius import parse_radii
from ompcli.specs import AttackSpec

DEFAULT_RADIUS = {"linf": "8/255", "l2": "0.5"}

_PGD: dict[str, dict[str, Any]] = {
    "default": {
        "loss": "margin",
        "steps": 20,
        "step_size": None,
        "random_start": False,
        "keep": "worst",
    },
    "omp": {"loss": "ce", "steps": 7, "step_size": 0.01, "random_start": True, "keep": "last"},
}


def plan_attacks(options: AttackOptions) -> list[AttackSpec]:
    """Return an attack per kind and radius. With none named, PGD at the norm's usual radius."""
    norm = options["norm"]
    protocol = "omp" if options["protocol"] == "paper" else options["protocol"]
    if protocol != "default" and norm != "linf":
        raise InputError("the papers attack in Linf only: drop --protocol, or --norm l2")
    radii = {name: parse_radii(value, norm) for name, value in _named(options).items()}
    if not any(radii.values()):
        radii = {"pgd": parse_radii(DEFAULT_RADIUS[norm], norm)}
    tuning = given({"steps": options["steps"], "step_size": _step_size(options)})
    if options["restarts"] > 1:
        tuning["restarts"] = options["restarts"]
    if tuning and not radii.get("pgd"):
        raise InputError(f"{flag(next(iter(tuning)))} has no effect on FGSM: add --pgd, or drop it")
    rules: dict[str, Any] = {"norm": norm, "protocol": protocol, "restarts": 1} | _PGD[protocol]
    rules |= given({"loss": options["loss"]})
    one_step = {"steps": 1, "random_start": False}
    return [
        AttackSpec(attack="fgsm", eps=eps, **rules | one_step | {"step_size": eps})
        for eps in radii.get("fgsm", [])
    ] + [AttackSpec(attack="pgd", eps=eps, **rules | tuning) for eps in radii.get("pgd", [])]


def default_pgd(eps: float, steps: int | None = None) -> AttackSpec:
    """Return the attack that `--pgd` is by default."""
    return plan_attacks(complete(AttackOptions, {"pgd": float(eps), "steps": steps}))[0]


def _named(options: AttackOptions) -> dict[str, Any]:
    return given({"fgsm": options["fgsm"], "pgd": options["pgd"]})


def _step_size(options: AttackOptions) -> float | None:
    if options["step_size"] is None:
        return None
    sizes = parse_radii(options["step_size"], options["norm"])
    if len(sizes) != 1 or sizes[0] == 0:
        raise InputError("--step-size takes one value above 0, such as 2/255")
    return sizes[0]
