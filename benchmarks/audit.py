"""The audit against AutoAttack on the plain module, in time and in verdicts.

python benchmarks/audit.py cifar10-omp-c-adv authors-resnet20-omp-b-adv --images 500

AutoAttack's verdicts are kept in autoattack.json, so --kept can judge a changed audit without it.
"""

import argparse
import json
import logging
from pathlib import Path

import torch
from pyautoattack import AutoAttack
from timing import race
from usual import unfolded

import ompcli
from ompcli.core.devices import device_name, pick_device
from ompcli.store.resolve import resolve

VERDICTS = Path(__file__).with_name("autoattack.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--first", type=int, default=0, help="the first test image")
    parser.add_argument("--images", type=int, default=500)
    parser.add_argument("--norm", default="linf", choices=["linf", "l2"])
    parser.add_argument("--kept", action="store_true")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    device, kept = pick_device(options.device), json.loads(VERDICTS.read_text())
    logging.getLogger("auto-attack").setLevel(logging.ERROR)
    print(f"{options.images} images each; {device_name(device)}; torch {torch.__version__}")
    print(f"{'':30} {'standing':>15} {'only':>13} {'seconds':>15}")
    print(f"{'':30} {'audit':>7} {'AA':>7} {'audit':>7} {'AA':>5} {'audit':>7} {'AA':>7} ratio")
    lines = [measure(name, options, device, kept) for name in options.models]
    show("pooled", [sum(column) for column in zip(*lines, strict=True)])
    VERDICTS.write_text(json.dumps(kept, indent=1) + "\n")


def measure(name: str, options: argparse.Namespace, device: torch.device, kept: dict) -> list:
    model, last = resolve(name), options.first + options.images
    split = model.load_data(None, "test", last, 0)[options.first :].to(device)
    images, labels, module = split.images(), split.labels, unfolded(model.net).to(device)
    eps = 8 / 255 if options.norm == "linf" else 0.5
    key = f"{name} {model.weights_hash()[:12]} {options.norm} {options.first}:{last}"
    found = {}

    def ours(count: int = len(split)) -> None:
        some = (images[:count], labels[:count])
        found["ours"] = ompcli.audit(module, *some, eps, norm=options.norm, device=device).scores

    def theirs() -> None:
        attack = AutoAttack(module, norm=options.norm.capitalize(), eps=eps, seed=0, device=device)
        size = len(split) if device.type == "cuda" else 64
        attacked, _ = attack.run_standard_evaluation(images, labels, batch_size=size)
        right = module(attacked).argmax(1) == labels
        kept[key] = "".join(map(str, right.int().tolist()))

    ours(8)  # Loads the libraries, for both.
    seconds = race({"ours": ours} | ({} if options.kept else {"theirs": theirs}), 1)
    mine, other = found["ours"].bool(), torch.tensor([digit == "1" for digit in kept[key]])
    counts = [int(each.sum()) for each in (mine, other, mine & ~other, other & ~mine)]
    show(name, line := [*counts, seconds["ours"], seconds.get("theirs", float("nan"))])
    return line


def show(name: str, line: list) -> None:
    ours, theirs, missed, gained, fast, slow = line
    figures = f"{ours:7} {theirs:7} {missed:7} {gained:5} {fast:7.2f} {slow:7.1f}"
    print(f"{name:30} {figures} {slow / fast:4.0f}x", flush=True)


if __name__ == "__main__":
    main()
