"""--fail-under: whether a result may pass in CI."""

from collections.abc import Sequence

from ompcli.core.errors import InputError
from ompcli.core.results import Gate, Row
from ompcli.report.wording import row_title


def parse_percent(value: float | str) -> float:
    try:
        percent = float(str(value).strip().removesuffix("%"))
    except ValueError:
        percent = -1
    if not 0 <= percent <= 100:
        raise InputError(f"--fail-under cannot be {value}: give a percentage from 0 to 100")
    return percent


def gate(rows: Sequence[Row], percent: float) -> Gate:
    """Return the verdict. A figure that may be far too high fails, whatever its size."""
    failures = []
    for row in sorted(rows, key=lambda row: row.robust_accuracy):
        # 29 of 100 is 28.999999999999996 percent in floating point.
        if (figure := round(100 * row.robust_accuracy, 9)) < percent:
            failures.append(f"{row_title(row)} has {figure:.6g}%")
        elif row.is_black_box:
            failures.append(f"{row_title(row)} is black-box")
        elif not row.reliable:
            failures.append(f"{row_title(row)} is not reliable")
    return Gate(fail_under=percent, passed=not failures, failures=failures)
