"""The audit of public networks on all of MNIST's test set, beside their published figures.

python benchmarks/published.py mnist-fast-fgsm mnist-trades --effort 1
"""

import argparse
import json

from networks import PUBLIC, Case
from records import record

import ompcli
from ompcli.core.devices import pick_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="+")
    parser.add_argument("--effort", type=float, default=1.0)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    device = pick_device(options.device)
    for network in options.networks:
        facts = json.loads((PUBLIC / network / "facts.json").read_text())
        case = Case(network, facts["dataset"], facts["norm"], facts["radius"], 10_000)
        data = case.images_and_labels()
        found = ompcli.audit(case.module(), *data, case.eps, effort=options.effort, device=device)
        result = {"network": network, "effort": options.effort, "reliable": found.reliable}
        result |= {"audit": round(100 * found.robust_accuracy, 2)}
        result |= {"autoattack": facts["published"]["autoattack"]}
        record("published", f"{network} {options.effort:g}", result, device)


if __name__ == "__main__":
    main()
