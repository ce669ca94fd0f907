"""The audit against AutoAttack and Minimum-Margin, in verdicts and in time.

python benchmarks/audit.py                       # every network, by AutoAttack's recorded verdicts
python benchmarks/audit.py --only mnist --time-autoattack 200 --minimum-margin 0.05

Results go into results/audit.json, from which the docs' table is made.
"""

import argparse
import re
from functools import partial

import torch
from minimum_margin import minimum_margin
from networks import CASES, Case
from records import record
from timing import race

import ompcli
from ompcli.core.devices import pick_device


def measure(case: Case, options: argparse.Namespace, device: torch.device) -> dict:
    images, labels = case.images_and_labels(min(case.images, options.images or case.images))
    module, images, labels = case.module().to(device), images.to(device), labels.to(device)
    standing: dict[str, torch.Tensor] = {}
    reliable: dict[str, bool] = {}

    def audit(name: str, effort: float, count: int = len(labels)) -> None:
        some = (images[:count], labels[:count], case.eps)
        found = ompcli.audit(module, *some, norm=case.norm, effort=effort, device=device)
        assert found.reliable or effort < 1, f"{case.name} is not masked, yet marked not reliable"
        standing[name], reliable[name] = found.scores.bool(), found.reliable

    def autoattack(count: int) -> None:
        standing["AutoAttack"] = case.autoattack(module, images[:count], labels[:count]).cpu()

    def rival() -> None:
        standing["Minimum-Margin"] = minimum_margin(module, images, labels, case).cpu()

    audit("audit", 0.1, 2)  # Loads the libraries.
    work = {"audit": partial(audit, "audit", 1.0)}
    if options.minimum_margin:
        work |= {"Minimum-Margin": rival, "quick": partial(audit, "quick", options.minimum_margin)}
    verdicts = case.verdicts()
    timed = len(labels) if verdicts is None else min(len(labels), options.time_autoattack)
    if timed:
        work["AutoAttack"] = partial(autoattack, timed)
    seconds = race(work, 1)
    if verdicts is None:
        verdicts = standing["AutoAttack"]
        if case in CASES:
            case.record(verdicts)
    verdicts = verdicts[: len(labels)]
    if timed:
        # Its time goes with the images that stand, since they alone meet all four attacks.
        seconds["AutoAttack"] *= int(verdicts.sum()) / max(1, int(standing["AutoAttack"].sum()))
    standing["AutoAttack"] = verdicts
    return {
        "network": case.network,
        "norm": case.norm,
        "eps": case.eps,
        "tuned": case.tuned,
        "images": len(labels),
        "standing": {name: int(each.sum()) for name, each in standing.items()},
        "missed": int((standing["audit"] & ~verdicts).sum()),
        "seconds": {name: round(each, 2) for name, each in seconds.items()},
        "autoattack_timed_on": timed,
        "quick_effort": options.minimum_margin,
        "quick_reliable": reliable.get("quick"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--only", default="", help="a pattern for the networks' names")
    add("--model", help="instead, this CIFAR-10 model at Linf 8/255, on --images")
    add("--images", type=int, help="default: all that AutoAttack has a verdict on")
    add("--time-autoattack", type=int, default=0, metavar="N", help="on N images, and scale it")
    add("--minimum-margin", type=float, metavar="EFFORT", help="beside the audit at this effort")
    add("--device", default="auto")
    options = parser.parse_args()
    device = pick_device(options.device)
    own = options.model and [Case(options.model, "cifar10", "linf", 8 / 255, options.images or 200)]
    for case in own or CASES:
        if re.search(options.only, case.name):
            record("audit", case.name, measure(case, options, device), device)


if __name__ == "__main__":
    main()
