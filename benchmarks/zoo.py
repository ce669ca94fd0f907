"""Measures zoo entries, and writes their entry.json and cards.

python benchmarks/zoo.py cifar10-omp-c --run runs/cifar10-resnet20-omp-c --images 1000
python benchmarks/zoo.py authors-resnet20 --images 1000
"""

import argparse
import shutil
import statistics
from pathlib import Path

import safetensors.torch

import ompcli
from ompcli.core.entries import Measurement, ZooEntry
from ompcli.core.options import command_line
from ompcli.defences import defence_of
from ompcli.store.card import model_card
from ompcli.store.resolve import resolve
from ompcli.store.zoo import CARD, CONFIG, ENTRY, WEIGHTS

ZOO = Path(__file__).parents[1] / "zoo"
CHECKED = 32


def figures(name: str, **options: object) -> list[Measurement]:
    """Return the figure of one command, or with several paths, their mean and least."""
    rows = ompcli.attack(name, **options).results
    figure = Measurement.of(rows[0]).model_copy(
        update={"command": command_line("attack", [name], options)}
    )
    if figure.eps == 0:
        figure = figure.model_copy(update={"attack": "clean", "eps": None})
    if len(rows) == 1:
        return [figure]
    shares = [row.robust_accuracy for row in rows]
    spread = {"mean": statistics.fmean(shares), "least": min(shares), "most": max(shares)}
    return [figure.model_copy(update={"path": k, "accuracy": v}) for k, v in spread.items()]


def of_path_0(name: str, images: int | None) -> list[Measurement]:
    attacks = [{"fgsm": "0"}, {"pgd": "8/255", "protocol": "paper"}, {"audit": "8/255"}]
    return [f for attack in attacks for f in figures(name, path=0, limit=images, **attack)]


def halve_kernels(file: Path) -> None:
    """Store the convolutions' weights in float16. They are float32 again once loaded."""
    state = safetensors.torch.load(file.read_bytes())
    halved = {key: value.half() for key, value in state.items() if value.ndim == 4}
    file.write_bytes(safetensors.torch.save(state | halved))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--run", type=Path, help="take the weights from this run")
    parser.add_argument("--half", action="store_true", help="store its kernels in float16")
    parser.add_argument("--images", type=int, help="default: the whole test split")
    parser.add_argument("--unbundled", action="store_true", help="keep the figures alone")
    options = parser.parse_args()
    for name in options.names:
        folder = ZOO / name
        if options.run:
            folder.mkdir(exist_ok=True)
            for file in (CONFIG, WEIGHTS):
                shutil.copyfile(options.run / file, folder / file)
            if options.half:
                halve_kernels(folder / WEIGHTS)
            (folder / ENTRY).write_text(ZooEntry(arch="", defence="").model_dump_json())
        entry, model = ompcli.zoo_show(name), resolve(name)
        entry.measured = of_path_0(name, options.images)
        if entry.bundled:
            config = model.config
            entry.arch, entry.defence = config.arch, defence_of(config).label
            entry.paths, entry.data, entry.licence = model.paths, config.data, "MIT"
            entry.recipe, entry.bytes = (
                config.training["command"],
                (folder / WEIGHTS).stat().st_size,
            )
            if model.paths:
                entry.measured += figures(name, fgsm="0")
        if options.unbundled:
            (folder / CONFIG).unlink()
            (folder / WEIGHTS).unlink()
        elif entry.bundled:
            entry.checks = of_path_0(name, CHECKED)
            (folder / CARD).write_text(model_card(model.config, entry.measured, entry.licence))
        for figure in (*entry.measured, *entry.checks):
            figure.accuracy = round(figure.accuracy, 5)
        found = {"name", "bundled", "cached"}
        text = entry.model_dump_json(indent=2, exclude=found, exclude_defaults=True)
        (folder / ENTRY).write_text(text + "\n")
        print(
            name, *(f"{f.title()} {f.accuracy:.2%}" for f in entry.measured), sep="\n  ", flush=True
        )


if __name__ == "__main__":
    main()
