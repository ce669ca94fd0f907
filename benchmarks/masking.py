"""The audit on defences that only hide their gradients, beside the attack that should match it.

python benchmarks/masking.py authors-resnet20-omp-c-adv --images 100
"""

import argparse
import re
from collections.abc import Callable

import torch
from torch import Tensor, nn

import ompcli
from ompcli.attacks.planning import plan_attacks
from ompcli.core.devices import pick_device
from ompcli.core.options import AttackOptions, complete
from ompcli.evaluation.runner import evaluate
from ompcli.models.modules import from_module
from ompcli.models.selection import alone
from ompcli.store.resolve import resolve

# What comes before the network, what comes after it, and whether AutoAttack is run too.
DEFENCES = {
    "bare": (None, None, False),
    "logits x 1,000": (None, lambda logits: 1000 * logits, False),
    "softmax": (None, lambda logits: logits.softmax(-1), False),
    "input in 5 bits": (lambda images: (31 * images).round() / 31, None, True),
    "input noise of 0.03": (lambda images: images + 0.03 * torch.randn_like(images), None, True),
}


class Wrapped(nn.Module):
    def __init__(self, module: nn.Module, before: Callable | None, after: Callable | None) -> None:
        super().__init__()
        self.module, self.before, self.after = (
            module,
            before or nn.Identity(),
            after or nn.Identity(),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.after(self.module(self.before(images)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--only", default="", help="a pattern for the defences' names")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    device = pick_device(options.device)
    split = resolve(options.model).load_data(None, "test", options.images, 0)
    for name, (before, after, with_reference) in DEFENCES.items():
        if not re.search(options.only, name):
            continue
        module = Wrapped(ompcli.load(options.model), before, after)
        selection = alone(from_module(module, split[:4].images(), device, None))
        attacks = dict.fromkeys(["pgd", "audit", *["autoattack"] * with_reference], "8/255")
        for outcome in evaluate(
            name, selection, split, plan_attacks(complete(AttackOptions, attacks)), 0
        ):
            row = outcome.row
            figures = f"{row.clean_accuracy:6.1%} {row.robust_accuracy:6.1%} {row.seconds:6.1f} s"
            print(f"{name:20} {row.attack:10} {figures}", *row.signs, sep="; ", flush=True)


if __name__ == "__main__":
    main()
