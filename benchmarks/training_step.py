"""The cost of a training step with each defence, over the plain network's, in the fast recipe.

python benchmarks/training_step.py --arch resnet20
"""

import argparse
from functools import partial

from timing import race

from ompcli.defences import build_network, defence_of
from ompcli.devices import device_name, pick_device
from ompcli.training.plan import canonical, make_plan
from ompcli.training.trainer import Trainer

DEFENCES = {
    "plain": {},
    "OMP-a": {"omp": "a"},
    "OMP-b": {"omp": "b"},
    "OMP-c": {"omp": "c"},
    "WCA": {"wca": "aniso"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="resnet20")
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    device = pick_device(options.device)
    common = {"arch": options.arch, "data": options.data, "limit": 128 * options.steps}
    work = {}
    for name, defence in DEFENCES.items():
        plan = make_plan(canonical(common | defence))
        net, split = build_network(plan.config), plan.train.to(device)
        trainer = Trainer(net, defence_of(plan.config), plan.recipe, split)
        work[name] = partial(trainer.epoch, 0, lambda share: None)
    race(work, 1)
    seconds = race(work, options.rounds)
    print(f"{options.arch}, batches of 128; {device_name(device)}")
    for name, taken in seconds.items():
        print(f"{name:6} {1000 * taken / options.steps:6.0f} ms  {taken / seconds['plain']:.2f}x")


if __name__ == "__main__":
    main()
