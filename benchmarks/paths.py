"""An attack on every path in turn, which hands examples on, against each path's own attack.

python benchmarks/paths.py cifar10-omp-c-adv --images 500 --attack pgd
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
    parser.add_argument("--images", type=int, default=500)
    parser.add_argument("--attack", choices=["audit", "pgd"], default="audit")
    parser.add_argument("--paths", type=int, nargs="+", help="to attack alone. Default: all")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    attack = partial(ompcli.attack, options.model, device=options.device)
    every = range(len(attack(fgsm=0, limit=1).results))  # Also loads the libraries.
    paths, standing = options.paths or every, {}

    def run(path: int | str) -> None:
        rows = attack(**{options.attack: "8/255"}, path=path, limit=options.images).results
        standing[path] = [round(row.n * row.robust_accuracy) for row in rows]

    seconds = race({path: partial(run, path) for path in ("each", *paths)}, 1)
    together, alone = seconds.pop("each"), sum(seconds.values()) / len(paths)
    result = {"model": options.model, "attack": options.attack, "images": options.images}
    result |= {"ratio": round(together / alone, 2), "together": standing["each"]}
    result |= {"alone": {path: standing[path][0] for path in paths}}
    record("paths", f"{options.model} {options.attack}", result, pick_device(options.device))


if __name__ == "__main__":
    main()
