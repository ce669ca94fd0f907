"""An audit of twelve radii at once, against each radius's own audit.

python benchmarks/curves.py cifar10-omp-c-adv --images 1000 --points 2 8 12
"""

import argparse
from functools import partial

from records import record
from timing import race

import ompcli
from ompcli.core.devices import pick_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--points", type=int, nargs="+", default=range(1, 13), help="in 255ths")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    attack = partial(ompcli.attack, options.model, data="cifar10", path=0, device=options.device)
    attack(audit="8/255", limit=2)  # Loads the libraries.
    standing = {}

    def audit(radii: str) -> None:
        rows = attack(audit=f"{radii}/255", limit=options.images).results
        standing[radii] = [round(row.n * row.robust_accuracy) for row in rows]

    points = [str(point) for point in sorted({8, *options.points})]
    seconds = race({radii: partial(audit, radii) for radii in ("1..12", *points)}, 1)
    result = {
        "images": options.images,
        "curve": standing["1..12"],
        "alone": {point: standing[point][0] for point in points},
        "ratio": round(seconds["1..12"] / seconds["8"], 2),
    }
    record("curves", options.model, result, pick_device(options.device))


if __name__ == "__main__":
    main()
