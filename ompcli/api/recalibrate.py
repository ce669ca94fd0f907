"""ompcli.recalibrate."""

from pathlib import Path
from typing import Unpack

from ompcli.core.devices import pick_device, with_gradients
from ompcli.core.draws import own_stream
from ompcli.core.entries import Measurement
from ompcli.core.errors import InputError
from ompcli.core.files import check_new_folder
from ompcli.core.options import CommonOptions, complete
from ompcli.core.progress import Note, Progress, silent
from ompcli.core.results import Recalibration
from ompcli.data.holdout import record_files, split_digests
from ompcli.defences.base import Plain
from ompcli.evaluation.clean import clean_accuracies
from ompcli.models.selection import select
from ompcli.store.card import model_card
from ompcli.store.folder import fresh_network, save_folder
from ompcli.store.resolve import resolve
from ompcli.training.initial import inherit
from ompcli.training.places import RUNS
from ompcli.training.recipes import Recipe
from ompcli.training.trainer import Trainer

_IMAGES = 2048


@with_gradients
def recalibrate(
    model: str | Path,
    *,
    out: str | Path | None = None,
    progress: Progress = silent,
    **options: Unpack[CommonOptions],
) -> Recalibration:
    """Give each path of an OMP-a or -b model its own BatchNorm statistics, in a new model folder.

    Args:
        model: A model whose paths share their statistics: an import, or a `--recipe paper` run.
        out: The new folder. By default runs/NAME-recalibrated.
        progress: Called with each `Note` and `Advance`.
        **options: `data`, `batch_size`, `device`, `seed`, and `limit` for the test images that the
            paths are scored on before and after (2,000 by default).
    """
    options = complete(CommonOptions, options)
    device, seed, old = pick_device(options["device"]), options["seed"], resolve(model)
    omp = old.config.defences.get("omp", {})
    if not (old.net.has_tail and omp.get("shared_statistics")):
        raise InputError(
            f"{old.name} has no paths that share BatchNorm statistics: use it as it is"
        )
    folder = Path(out).expanduser() if out else RUNS / f"{old.stem}-recalibrated"
    check_new_folder(folder, "--out")
    data, limit, pixel_max = options["data"], options["limit"] or 2000, options["pixel_max"]
    train = old.load_data(data, "train", _IMAGES, seed, pixel_max)
    seen = record_files(split_digests(train), old.training_files())
    test = old.load_data(data, "test", limit, seed, pixel_max, trained_on=[seen])
    progress(Note(f"Model: {old.describe()}"))

    config = old.config.model_copy(
        update={
            "defences": old.config.defences | {"omp": omp | {"shared_statistics": False}},
            "training_files": seen,
            # Without its options, compare does not take it for another seed of the same run.
            "training": {
                key: value for key, value in old.config.training.items() if key != "options"
            },
        }
    )
    net = fresh_network(config)
    inherit(net, old.net, classifier=True)
    recipe = Recipe(1, 1.0, options["batch_size"] or 128, augment="none", as_published=True)
    with own_stream(device, seed):
        Trainer(net, Plain(), recipe, train, device).recalibrate(range(net.paths), _IMAGES, 0)
    before, after = (
        clean_accuracies(select(each.eval(), "all", device).whole.model, test, seed, progress)
        for each in (old.net, net)
    )
    clean = Measurement(attack="clean", accuracy=sum(after) / len(after), n=len(test), path="mean")
    save_folder(folder, config, net, model_card(config, [clean]))
    return Recalibration(model=old.name, folder=folder, n=len(test), before=before, after=after)
