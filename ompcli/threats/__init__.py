"""The threat models, by the name that --norm gives them. No other package asks which it holds."""

from ompcli.core.errors import InputError, unknown
from ompcli.core.radius import Radii, parse_radii
from ompcli.threats.base import Threat
from ompcli.threats.l1 import L1
from ompcli.threats.l2 import L2
from ompcli.threats.linf import Linf

THREATS: dict[str, Threat] = {"linf": Linf(), "l2": L2(), "l1": L1()}


def find_threat(norm: str) -> Threat:
    if norm not in THREATS:
        raise unknown("norm", norm, THREATS)
    return THREATS[norm]


def parse_threats(value: Radii, norm: str = "linf") -> list[tuple[str, float]]:
    """Return the distinct norms and radii that `value` names, such as 8/255 or l2:0.25,0.5.

    A prefix holds up to the next one. `norm` is for the radii that have none.
    """
    found = []
    for text in [value] if isinstance(value, str | int | float) else value:
        lists: list[tuple[str, list[str]]] = []
        for item in str(text).split(","):
            prefix, colon, radius = item.rpartition(":")
            if colon or not lists:
                lists.append((prefix.strip().lower() if colon else norm, []))
            lists[-1][1].append(radius)
        for name, items in lists:
            radii = parse_radii(",".join(items), per_pixel=find_threat(name).bounds_each_pixel)
            found += [(name, radius) for radius in radii]
    return list(dict.fromkeys(found))


def parse_threat(value: Radii, flag: str, norm: str = "linf") -> tuple[str, float]:
    """Return the one norm and radius that an option takes."""
    found = parse_threats(value, norm)
    if len(found) != 1:
        raise InputError(f"{flag} takes one radius here, such as 8/255")
    return found[0]
