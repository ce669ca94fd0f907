"""Radii as people write them: 8/255, 0.031, 2,4,8/255 and 1..12/255."""

import math
import re
from collections.abc import Sequence

from ompcli.core.errors import InputError

Radii = str | float | Sequence[str | float]

_LONGEST_RANGE = 1000
_FORMS = "write 8/255, 0.031, a list such as 2,4,8/255 or a range such as 1..12/255"


def parse_radii(value: Radii, *, per_pixel: bool = True) -> list[float]:
    """Return the distinct radii that `value` names, in its order, in units where pixels span 1.

    A radius `per_pixel`, as in Linf, cannot pass 1.
    """
    parts = [value] if isinstance(value, str | int | float) else value
    radii = [radius for part in parts for radius in _parse_list(str(part), per_pixel)]
    return list(dict.fromkeys(radii))


def parse_radius(value: Radii, flag: str) -> float:
    """Return the one Linf radius that an option takes."""
    radii = parse_radii(value)
    if len(radii) != 1:
        raise InputError(f"{flag} takes one radius here, such as 8/255")
    return radii[0]


def format_radius(radius: float) -> str:
    """Return a radius in 255ths where that is exact, and as a decimal otherwise."""
    levels = round(radius * 255)
    if 0 < levels < 255 and math.isclose(radius * 255, levels):
        return f"{levels}/255"
    if 0 < radius * 255 < 1 and math.isclose(radius * 255, round(radius * 255, 2)):
        return f"{radius * 255:g}/255"
    return "1.0" if radius == 1 else f"{radius:g}"


def _parse_list(text: str, per_pixel: bool) -> list[float]:
    compact = "".join(text.split())
    if re.fullmatch(r"0,0\d+", compact):
        raise InputError(f"radius '{text}' has a decimal comma: did you mean 0.{compact[2:]}?")
    radii: list[float] = []
    # Each fraction ends a group, whose bare numbers may share its denominator.
    for group in re.sub(r"(/[^,]*),", r"\1 ", compact).split(" "):
        *bare, last = items = group.split(",")
        _, slash, bottom = last.partition("/")
        shared = [*(f"{item}/{bottom}" for item in bare), last]
        decimals = [item for item in bare if not re.fullmatch(r"\d+(\.\.\d+)?", item)]
        if slash and (not decimals or any(item != "0" for item in set(bare) - set(decimals))):
            items = shared
        found = [radius for item in items for radius in _parse_item(item, per_pixel)]
        if slash and items != shared and found != sorted(found):
            raise InputError(
                f"in '{group}' it is unclear whether {decimals[0]} is over {bottom}: write "
                f"{','.join(shared)}, or give the radii in rising order"
            )
        radii += found
    return radii


def _parse_item(item: str, per_pixel: bool) -> list[float]:
    top, slash, bottom = item.partition("/")
    first, dots, last = top.partition("..")
    try:
        tops = range(int(first), int(last) + 1)[: _LONGEST_RANGE + 1] if dots else [float(top)]
        radii = [number / (float(bottom) if slash else 1) for number in tops]
    except (ValueError, ZeroDivisionError, OverflowError):
        raise InputError(f"cannot read the radius '{item}': {_FORMS}") from None
    if not 0 < len(radii) <= _LONGEST_RANGE:
        raise InputError(f"the range '{item}' must rise, in at most {_LONGEST_RANGE} steps")
    if not all(0 <= radius < math.inf for radius in radii):
        raise InputError(f"the radius '{item}' must be finite and at least 0: {_FORMS}")
    # A bare 1 is far more often a slip for 1/255 than the whole range, which is written 1.0.
    if per_pixel and (max(radii) > 1 or item in ("1", "0..1")):
        hint = _FORMS if slash else f"did you mean {item}/255?"
        raise InputError(f"a radius of {item} covers every image, as pixels span 0 to 1: {hint}")
    return radii
