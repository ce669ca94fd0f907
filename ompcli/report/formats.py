"""A result as Markdown, LaTeX or CSV. Whatever a name holds, it stays text."""

import csv
import io
import re
from collections.abc import Callable

from ompcli.core.results import AttackResult
from ompcli.report.latex import latex
from ompcli.report.paper import paper_table
from ompcli.report.wording import attack_title

_LAST = {"target", "target_name", "effort", "title"}
"""Of an attack's settings, the CSV's last columns."""


def markdown(result: AttackResult) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", _one_line(text))

    table = paper_table(result)
    headers = [*table.first_headers, *map(attack_title, table.attacks)]
    head, *body = (f"| {' | '.join(map(escape, cells))} |" for cells in (headers, *table.lines))
    rule = "|:--|" + "--:|" * (len(headers) - 1)
    return "\n".join([head, rule, *body, "", escape(table.caption), ""])


def comma_separated(result: AttackResult) -> str:
    """Return a line per entry and attack, with accuracies as fractions."""
    setting = result.results[0].model_dump(include={"data", "split", "n", "seed"})
    records = []
    for entry in result.entries:
        gap = entry.difference
        record = (
            {"model": entry.name, "runs": len(entry.models)}
            | entry.attack.model_dump(exclude=_LAST)
            | setting
        )
        record |= entry.model_dump(
            include={"clean_accuracy", "robust_accuracy", "balanced_robust_accuracy"}
        )
        record |= {
            "interval_low": entry.interval[0],
            "interval_high": entry.interval[1],
            "seeds_std": entry.over_seeds and entry.over_seeds.std,
            "difference": gap and gap.mean,
            "p_value": gap and gap.p_value,
            "reliable": entry.reliable,
        }
        record |= entry.attack.model_dump(include=_LAST)
        record |= {"measure": entry.measure, "black_box": entry.black_box}
        records.append({k: inert(v) if isinstance(v, str) else v for k, v in record.items()})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


FORMATS: dict[str, Callable[[AttackResult], str]] = {
    "markdown": markdown,
    "latex": latex,
    "csv": comma_separated,
}


def _one_line(text: str) -> str:
    return " ".join(text.split())


def inert(text: str) -> str:
    """Keep a spreadsheet from running a name as a formula, also where it splits at semicolons."""
    return re.sub(r"(^|;)(?=\s*[=+\-@])", r"\1'", text)
