"""The audit on defences that only hide their gradients, beside the figure that it should reach.

python benchmarks/masking.py --images 100

Results go into results/masking.json. If OMPCLI_PUBLIC has a masked.py with more `CASES`, each a
bundled model's name and a function of that model and the images, they are run too.
"""

import argparse
import functools
import re
import runpy
import time

from masked import DEFENCES, accuracy, around, transferred
from networks import PUBLIC, Case
from records import record

import ompcli
from ompcli.core.devices import pick_device


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--network", default="cifar10-resnet4b", help="the bare network of our own defences")
    add("--levels", type=float, default=4, help="their radius, in 255ths")
    add("--images", type=int, default=100)
    add("--only", default="", help="a pattern for the defences' names")
    add("--device", default="auto")
    options = parser.parse_args()
    device = pick_device(options.device)
    cases = {name: (options.network, options.levels, build) for name, build in DEFENCES.items()}
    if (file := PUBLIC / "masked.py").is_file():
        more = runpy.run_path(str(file))["CASES"]
        cases |= {name: (base, 8, around(answer)) for name, (base, answer) in more.items()}

    @functools.cache
    def bare(network: str, eps: float) -> tuple:
        case = Case(network, "cifar10", "linf", eps, options.images)
        images, labels = (each.to(device) for each in case.images_and_labels())
        order = labels.argsort(stable=True)  # As a folder of photos has them.
        module, images, labels = case.module().to(device), images[order], labels[order]
        return module, images, labels, transferred(module, images, labels, eps)

    for name, (network, levels, build) in cases.items():
        if re.search(options.only, name):
            module, images, labels, examples = bare(network, levels / 255)
            defended, started = build(module), time.perf_counter()
            found = ompcli.audit(defended, images, labels, levels / 255, device=device)
            print(f"{time.perf_counter() - started:.0f} s", end=" ")
            result = {"network": network, "eps": levels / 255, "images": len(labels)}
            result |= {"transfer": round(accuracy(defended, examples, labels), 4)}
            result |= {"audit": round(found.robust_accuracy, 4), "reliable": found.reliable}
            record("masking", name, result | {"signs": found.signs}, device)


if __name__ == "__main__":
    main()
