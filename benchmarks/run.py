"""Times every command, each beside its peers. Results go into results/commands.json.

python benchmarks/run.py cifar10-omp-c-adv runs/cifar10-vgg16-omp-c timm:resnet18.a1_in1k
python benchmarks/run.py authors-resnet20-omp-b-adv --images 500 --only '^(pgd|fgsm) linf'
"""

import argparse
import re
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch
from cases import Bench
from records import record

from ompcli import InputError
from ompcli.core.devices import device_name, pick_device

HEADER = f"{'work':22} {'seconds':>7} {'peak MB':>7} {'network':>7}  ratio to each peer (standing)"


def lines_of(model: str, options: argparse.Namespace) -> Iterator[dict]:
    per_image: dict[str, float] = {}
    for images in sorted(options.images):
        print(f"\n{model}, {images:,} images\n{HEADER}")
        with tempfile.TemporaryDirectory() as scratch:
            bench = Bench(model, images, options.peer_images, options.device, Path(scratch))
            for work, run in bench.cases():
                if not re.search(options.only, work):
                    continue
                if per_image.get(work, 0) * images > options.longest:
                    print(f"{work:22} left out: it would pass --longest")
                    continue
                try:
                    ours, peers = run()
                except InputError as error:
                    print(f"{work:22} does not apply: {error}"[:100])
                    continue
                fixed = bench.start_up if work.startswith("cli") else 0
                per_image[work] = (ours.seconds - fixed) / images
                peers = sorted(peers.items(), key=lambda peer: peer[1].seconds)
                yield (
                    {"model": model, "images": images, "work": work}
                    | asdict(ours)
                    | {
                        "peers": [
                            {"name": name, "ratio": peer.seconds / ours.seconds} | asdict(peer)
                            for name, peer in peers
                        ]
                    }
                )


def show(line: dict) -> None:
    def standing(of: dict) -> str:
        return "" if of["standing"] is None else f" ({of['standing']})"

    share = f"{line['in_network']:.0%}" if line["in_network"] else ""
    cells = f"{line['seconds']:7.2f} {line['peak_mb'] or '':>7} {share:>7}"
    peers = [f"{peer['ratio']:.1f}x {peer['name']}{standing(peer)}" for peer in line["peers"]]
    ours = [f"ours{standing(line)}"] if standing(line) else []
    print(f"{line['work']:22} {cells}  {', '.join(peers + ours)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="+")
    add("--images", type=int, nargs="+", default=[100, 10_000])
    add("--only", default="", help="a pattern for the names of the work")
    add("--peer-images", type=int, default=10_000, help="past this, a peer's time is scaled up")
    add("--longest", type=float, default=600, help="seconds of one row, judged from fewer images")
    add("--device", default="auto")
    options = parser.parse_args()
    device = pick_device(options.device)
    print(f"{device_name(device)}; torch {torch.__version__}")
    for model in options.models:
        for line in lines_of(model, options):
            show(line)
            name = f"{line['model']}, {line['work']}, {line['images']}"
            record("commands", name, line | {"peer_images": options.peer_images}, device)


if __name__ == "__main__":
    main()
