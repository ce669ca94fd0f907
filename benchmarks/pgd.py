"""The default PGD-20 against torchattacks and foolbox, on one path of a model.

python benchmarks/pgd.py CIFAR10-OMPc-resnet20-lamb-0.1-path-10-adv.pth
"""

import argparse
from functools import partial

import foolbox
import torch
import torchattacks
from timing import race

from ompcli.attacks.protocols import default_pgd
from ompcli.data.split import Split
from ompcli.devices import device_name, pick_device
from ompcli.evaluation.evaluate import evaluate
from ompcli.store.resolve import resolve
from ompcli.targets.paths import select

EPS, STEP, STEPS = 8 / 255, 2 / 255, 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    device, model = pick_device(options.device), resolve(options.model)
    split = model.load_data(None, "test", options.images, 0).to(device)
    plain = (model.net.copy_stem() + model.net.copy_head(0)).eval().requires_grad_(False).to(device)
    wrapped = foolbox.PyTorchModel(plain, (0, 1), device)
    fool = foolbox.attacks.LinfPGD(abs_stepsize=STEP, steps=STEPS)
    peers = {
        "torchattacks": torchattacks.PGD(plain, EPS, STEP, STEPS),
        "foolbox": lambda images, labels: fool.run(wrapped, images, labels, epsilon=EPS),
    }
    standing: dict[str, int] = {}

    def ours(part: Split) -> None:
        (outcome,) = evaluate("", select(model.net, 0, device), part, [default_pgd(EPS)], 0)
        standing["ompcli"] = int(outcome.scores.sum())

    def peer(name: str, part: Split, size: int) -> None:
        standing[name] = 0
        for batch in part.chunks(size):
            attacked = peers[name](batch.images(), batch.labels)
            standing[name] += int((plain(attacked).argmax(1) == batch.labels).sum())

    # Each peer gets the batch size that suits it best here. This also warms everything up.
    sizes = (256, 1024) if device.type == "cuda" else (32, 64, 128)
    trial = split[: max(sizes)]
    ours(trial)
    work = {"ompcli": partial(ours, split)}
    for name in peers:
        tried = race({str(size): partial(peer, name, trial, size) for size in sizes}, 1)
        work[name] = partial(peer, name, split, int(min(tried, key=tried.__getitem__)))
    torch.manual_seed(0)
    seconds = race(work, options.rounds)
    print(f"{len(split)} images; {device_name(device)}; torch {torch.__version__}")
    for name, taken in seconds.items():
        ratio = taken / seconds["ompcli"]
        print(f"{name:13} {taken:6.1f} s  {ratio:4.1f}x  {standing[name]:5} images standing")


if __name__ == "__main__":
    main()
