"""`ompcli.pgd` on one training batch, beside each library's PGD with as many steps.

python benchmarks/training_pgd.py
"""

import argparse
from functools import partial

import peers
import torch
from networks import Case
from records import record
from timing import race
from torch.nn import functional

import ompcli
from ompcli.core.devices import pick_device

STEPS, EPS = 10, 8 / 255


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="cifar10-plain-adv")
    parser.add_argument("--images", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    device, case = (
        pick_device(options.device),
        Case(options.model, "cifar10", "linf", EPS, options.images),
    )
    module = case.module().to(device).requires_grad_()  # As in a training loop.
    images, labels = (each.to(device) for each in case.images_and_labels())
    attacks = peers.attackers(module, "pgd", "linf", EPS, device, STEPS)
    attacks["ompcli"] = partial(ompcli.pgd, module, eps=EPS, steps=STEPS)
    found = {}

    def run(name: str) -> None:
        found[name] = attacks[name](images, labels)

    seconds = race({name: partial(run, name) for name in attacks}, options.rounds)
    with torch.no_grad():
        losses = {
            n: round(functional.cross_entropy(module(x), labels).item(), 4)
            for n, x in found.items()
        }
    result = {"images": len(labels), "steps": STEPS, "loss": losses}
    result["seconds"] = {name: round(each, 3) for name, each in seconds.items()}
    record("training-pgd", options.model, result, device)


if __name__ == "__main__":
    main()
