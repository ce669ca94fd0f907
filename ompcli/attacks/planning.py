"""Turns the options into attacks, and a spec into the attack that it names."""

from typing import Any

from ompcli.attacks.audit import BlackBox
from ompcli.attacks.base import Attack
from ompcli.core import registry
from ompcli.core.errors import InputError, unknown
from ompcli.core.options import AttackOptions, complete, flag, given
from ompcli.core.specs import AttackSpec
from ompcli.threats import find_threat, parse_threats

_TUNING = ("protocol", "loss", "steps", "step_size", "restarts", "target", "effort")


def plan_attacks(
    options: AttackOptions, paper: str = "omp", usual: str = "pgd"
) -> list[AttackSpec]:
    """Return a spec for each attack, norm and radius that the options name.

    Args:
        paper: The protocol that "paper" stands for.
        usual: The attack, at the norm's usual radius, if none is named.
    """
    if options["protocol"] == "paper":
        options = complete(AttackOptions, {**options, "protocol": paper})
    radii: dict[str, Any] = given({name: dict(options)[name] for name in registry.attacks()})
    radii = radii or {usual: find_threat(options["norm"]).usual_radius}
    _check_tuning(options, list(radii))
    target = None if options["target"] is None else str(options["target"]).strip()
    specs = [
        AttackSpec.model_validate(
            {"attack": name, "norm": norm, "eps": eps, "draws": options["draws"]}
            | {"target_name": target}
            | find_attack(name).settings(options | {"norm": norm}, eps)
        )
        for name, value in radii.items()
        for norm, eps in parse_threats(value, options["norm"])
    ]
    if any(spec.protocol in ("omp", "wca") and spec.norm != "linf" for spec in specs):
        raise InputError("the papers attack in Linf only: drop --protocol, or use --protocol madry")
    return specs


def default_pgd(eps: float, steps: int | None = None, norm: str = "linf") -> AttackSpec:
    """Return the attack that `--pgd` is by default."""
    options = complete(AttackOptions, {"pgd": float(eps), "steps": steps, "norm": norm})
    return plan_attacks(options)[0]


def as_black_box(spec: AttackSpec) -> AttackSpec:
    """Return what stands for an audit on a model that has no gradients."""
    return spec.model_copy(update={"attack": BlackBox.title, "title": BlackBox.title})


def find_attack(name: str) -> type[Attack]:
    return BlackBox if name == BlackBox.title else registry.load_attack(name)


def _check_tuning(options: AttackOptions, chosen: list[str]) -> None:
    """Refuse an option that would be ignored. An ignored --target would change a row's meaning."""
    defaults = dict(complete(AttackOptions, {}))
    for option in (name for name in _TUNING if dict(options)[name] != defaults[name]):
        deaf = [name for name in chosen if option not in find_attack(name).options]
        if deaf == chosen or (deaf and option == "target"):
            readers = [flag(n) for n in registry.attacks() if option in find_attack(n).options]
            raise InputError(
                f"{flag(option)} has no effect on {flag(deaf[0])}: it is for "
                f"{' and '.join(readers).replace(' and ', ', ', len(readers) - 2)}"
            )


def with_target(spec: AttackSpec, classes: tuple[str, ...]) -> AttackSpec:
    """Return the spec with the number and the name of the class that --target means."""
    if spec.target_name is None:
        return spec
    target = _class_of(spec.target_name, classes)
    return spec.model_copy(update={"target": target, "target_name": classes[target]})


def _class_of(text: str, classes: tuple[str, ...]) -> int:
    """Return the class of this name, or else of this number."""
    for spelling in (str, str.casefold):
        found = [place for place, name in enumerate(classes) if spelling(name) == spelling(text)]
        if len(found) == 1:
            return found[0]
    if text.isdecimal() and int(text) < len(classes):
        return int(text)
    if found:
        raise InputError(f"{len(found)} classes are called '{text}': give its number, of {found}")
    hint = unknown("--target", text, classes) if len(classes) <= 20 else None
    raise hint or InputError(
        f"unknown --target '{text}': give a class's name, or a number below {len(classes)}"
    )
