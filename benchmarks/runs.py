"""Scores finished runs on CIFAR-10 at Linf 8/255, and keeps the figures with their command.

python benchmarks/runs.py runs/omp runs/wca --audited 1000

Results go into results/runs.json.
"""

import argparse
from pathlib import Path

from records import record

import ompcli
from ompcli.core.devices import pick_device
from ompcli.store.resolve import resolve
from ompcli.store.runs import read_result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--images", type=int, help="for the paper's attacks. Default: all")
    parser.add_argument("--audited", type=int, default=1000)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    common = {"path": 0, "device": options.device}
    for run in options.runs:
        theirs = {"fgsm": "8/255", "pgd": "8/255", "protocol": "paper", "limit": options.images}
        rows = ompcli.attack(run, **theirs, **common).results
        rows += ompcli.attack(run, audit="8/255", limit=options.audited, **common).results
        result = read_result(run)
        figures = {
            "command": resolve(run).config.training["command"],
            "epochs": result.epochs,
            "seconds": round(result.seconds, 1),
            "clean": rows[0].clean_accuracy,
            "robust": {row.attack: row.robust_accuracy for row in rows},
            "images": {row.attack: row.n for row in rows},
            "zero_gradients": {row.attack: row.zero_gradients for row in rows},
            "reliable": rows[-1].reliable,
        }
        record("runs", run.name, figures, pick_device(options.device))


if __name__ == "__main__":
    main()
