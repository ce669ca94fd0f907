"""ompcli.attack."""

from pathlib import Path
from typing import Unpack

import numpy as np

from ompcli.attacks.protocols import plan_attacks
from ompcli.devices import pick_device
from ompcli.errors import InputError
from ompcli.evaluation.evaluate import evaluate
from ompcli.evaluation.pictures import gallery
from ompcli.evaluation.scores import summarise
from ompcli.files import output_path, replacing
from ompcli.options import AttackOptions, command_line, complete
from ompcli.progress import Note, Progress, silent
from ompcli.radius import format_radius
from ompcli.report.outputs import Outputs
from ompcli.results import AttackResult, Row, path_suffix
from ompcli.store.resolve import resolve
from ompcli.targets.paths import parse_path, select


def attack(
    model: str | Path | None = None,
    *,
    save_adv: str | Path | None = None,
    report: str | Path | None = None,
    plot: str | Path | None = None,
    progress: Progress = silent,
    **options: Unpack[AttackOptions],
) -> AttackResult:
    """Measure a model's accuracy under FGSM and PGD.

    Args:
        model: A model folder, a zoo name or one of the OMP authors' .pth files. None is the last
            run started from the working folder, or the zoo's sample model if there is none.
        save_adv: An .npz file for the adversarial images. Several rows get a suffixed file each.
        report: An .html file for a self-contained report.
        plot: A .png, .svg or .pdf file for accuracy against radius.
        progress: Called with each `Note` and `Advance`.
        **options: The command's options, as `ompcli.options.AttackOptions` lists them, such as
            `pgd="8/255"`, `fgsm=[0.01, 0.02]`, `path="random"`, `protocol="paper"`, `limit=1000`.

    Returns:
        A row per attack, radius and path, and their spread over paths.

    Raises:
        InputError: An option, the model or the data cannot be used.
    """
    asked, options = options, complete(AttackOptions, options)
    device, seed = pick_device(options["device"]), options["seed"]
    outputs = Outputs(report, plot)
    file = None if save_adv is None else output_path(save_adv, ".npz")
    loaded = resolve(model)
    specs = plan_attacks(options, loaded.protocol)
    path = parse_path(options["path"], loaded)
    for data in (options["data"], loaded.own_data):
        if file and data and file.resolve() == Path(data).expanduser().resolve():
            raise InputError(f"--save-adv would overwrite the data in {file}: choose another name")
    split = loaded.load_data(options["data"], options["split"], options["limit"], seed)
    progress(Note(f"Model: {loaded.describe()}"))

    selection = select(loaded.net, path, device, options["batch_size"])
    several = len(specs) * len(selection.whole.paths) > 1
    rows, files = [], []
    for outcome in evaluate(
        loaded.name, selection, split, specs, seed, keep_images=bool(file), progress=progress
    ):
        rows.append(outcome.row)
        if file and outcome.images is not None:
            files.append(file.with_stem(file.stem + _suffix(outcome.row)) if several else file)
            images = outcome.images.contiguous().numpy()
            with replacing(files[-1]) as scratch, scratch.open("wb") as stream:
                np.savez(stream, x_adv=images, y=split.labels.numpy(), index=split.index.numpy())
    result = AttackResult(results=rows, summary=summarise(rows), files=files)
    aim = selection.aims[0]
    result.files += outputs.write(
        result,
        command_line("attack", [loaded.name], asked),
        lambda: [gallery(loaded.name, aim.target, aim, split, specs[-1], seed)],
    )
    return result


def _suffix(row: Row) -> str:
    return f"-{row.attack}-{format_radius(row.eps).replace('/', '_')}{path_suffix(row.path)}"
