"""The attacks, by the name of their flag. Listing them imports none, so that --help is instant."""

import functools
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any, NamedTuple

from ompcli.core.entry_points import load_entry_point


class Registered(NamedTuple):
    place: str
    """module:Class."""
    help: str


_RADII = "8/255, 0.031, a list (2,4,8/255), a range (1..12/255) or another norm (l2:0.5)"
_OURS = {
    "fgsm": Registered("ompcli.attacks.fgsm:Fgsm", "FGSM at these radii."),
    "pgd": Registered("ompcli.attacks.pgd:Pgd", f"PGD at {_RADII}. With no attack named: 8/255."),
    "apgd": Registered("ompcli.attacks.apgd:Apgd", "APGD: momentum, and a step that halves."),
    "audit": Registered("ompcli.attacks.audit:Audit", "The figure to trust, at these radii."),
    "autoattack": Registered("ompcli.attacks.autoattack:AutoAttack", "The reference AutoAttack."),
}
GROUP = "ompcli.attacks"


@functools.cache
def attacks() -> dict[str, Registered]:
    """Return ours, then those that installed packages have registered, in the order they run."""
    theirs = {
        point.name: Registered(point.value, f"An attack from {point.module}.")
        for point in entry_points(group=GROUP)
        if point.name not in _OURS
    }
    return _OURS | theirs


@functools.cache
def load_attack(name: str) -> Any:
    if name in _OURS:
        return resolve_name(_OURS[name].place)
    return load_entry_point(GROUP, "attack", name, _OURS)
