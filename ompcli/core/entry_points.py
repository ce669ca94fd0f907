"""What other installed packages add to ompcli, through entry points."""

from collections.abc import Iterable
from importlib.metadata import entry_points

from ompcli.core.errors import InputError, first_line, unknown


def load_entry_point(group: str, kind: str, name: str, built_in: Iterable[str]) -> object:
    """Return what a package has registered under `name`.

    `kind` and `built_in`, the names that need no package, are for the error if none has.
    """
    points = entry_points(group=group)
    if name not in points.names:
        raise unknown(kind, name, [*built_in, *sorted(points.names)])
    try:
        return points[name].load()
    except Exception as error:  # It is the other package's code.
        raise InputError(
            f"the {kind} '{name}' cannot be imported from {points[name].value} "
            f"({first_line(error)}): mend that package, or install it again"
        ) from None
