"""ompcli.train."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import torch

from ompcli.api.closing import measure
from ompcli.api.preflight import check_size, rehearse
from ompcli.core import distributed
from ompcli.core.devices import pick_device, with_gradients
from ompcli.core.draws import own_stream
from ompcli.core.errors import InputError
from ompcli.core.files import write_text
from ompcli.core.options import TrainOptions, command_line, given
from ompcli.core.progress import Note, Progress, silent
from ompcli.core.results import TrainResult
from ompcli.defences import defence_of
from ompcli.store.card import model_card, run_figures
from ompcli.store.folder import save_folder
from ompcli.store.hand_back import hand_back
from ompcli.store.model import TorchModel
from ompcli.store.runs import RECORD, RESULT, is_finished, read_result, remember_run
from ompcli.store.trainable import check_named
from ompcli.training.choices import canonical
from ompcli.training.config_file import read_options
from ompcli.training.fit import fit
from ompcli.training.frozen import as_features, head_of
from ompcli.training.history import CHECKPOINT, History
from ompcli.training.initial import first_network
from ompcli.training.places import RUNS, check_unused, holding, new_folder, run_to_resume, starting
from ompcli.training.plan import Plan, default_name, make_plan
from ompcli.training.trainer import Trainer

_CLASSES_SHOWN = 20


def train(
    *,
    out: str | Path | None = None,
    config: str | Path | None = None,
    resume: bool = False,
    progress: Progress = silent,
    **options: Unpack[TrainOptions],
) -> TrainResult:
    """Train a classifier into a run folder, then measure it on clean and attacked test images.

    Args:
        out: The run's folder. By default a new one under runs/.
        config: A TOML file of options. Those given here override it.
        resume: Go on from the run's last finished epoch, or start afresh if there is none.
            Options that are left out are the run's own; others must agree with it.
        progress: Called with each `Note` and `Advance`.
        **options: The command's options, as `ompcli.core.options.TrainOptions` lists them, such as
            `arch="vgg16"`, `omp="c"`, `adv="nfgsm"`, `data="sample"`, `epochs=10`.

    Raises:
        InputError: An option or the data cannot be used, the folder holds another run, or the
            model could not be saved or exported.
        OmpError: The loss diverged.
    """
    file = Path(config).expanduser() if config else None
    merged = (read_options(file) if file else {}) | given(options)
    if file and (is_finished(file.parent) or (file.parent / RECORD).exists()):
        check_named(merged, given(options), file)  # A model folder may be a stranger's.
    in_file = merged.pop("out", None)
    out = out or in_file
    return run_training(Path(str(out)).expanduser() if out else None, resume, progress, merged)


@with_gradients
def run_training(
    out: Path | None,
    resume: bool,
    progress: Progress,
    options: Mapping[str, Any],
    *,
    remember: bool = True,
    attacked: int = 1000,
) -> TrainResult:
    """Train. With `remember` the run becomes the default MODEL. PGD sees `attacked` images."""
    chosen = canonical(options)
    device = pick_device(options.get("device") or "auto")
    earlier = distributed.from_first(lambda: run_to_resume(out, chosen)) if resume else None
    if earlier:
        check_named(earlier[1].options | earlier[1].settled, chosen, earlier[0])
        out, chosen = earlier[0], earlier[1].options
    elif out:
        distributed.from_first(partial(check_unused, out))
    plan = make_plan(chosen, earlier[1].settled if earlier else None)
    if earlier and earlier[1].data_digest != plan.record.data_digest:
        raise InputError(f"the training data has changed since {out} began: give a new --out")
    if earlier:
        plan = _with_defences(plan, earlier[1].defences)
    else:
        distributed.from_first(partial(check_size, plan, out or RUNS))

    with own_stream(device, plan.options["seed"], 0), ExitStack() as held:
        net = first_network(plan)
        if not earlier:
            distributed.from_first(partial(rehearse, plan, net, progress))

        def begin() -> tuple[Path, TrainResult | None]:
            folder = out or new_folder(default_name(chosen))
            held.enter_context(holding(folder))
            if not earlier:
                record = plan.record.model_copy(update={"defences": plan.config.defences})
                held.enter_context(starting(folder, record, plan.repeated))
            if remember:
                remember_run(folder)
            return folder, read_result(folder) if is_finished(folder) else None

        folder, finished = distributed.from_first(begin)
        model = TorchModel(name=str(folder), config=plan.config, net=net)
        progress(Note(f"Run: {model.describe()}"))
        if finished:
            progress(Note("It is already finished"))
            weights = finished.weights and folder / finished.weights.name
            return finished.model_copy(update={"run": folder, "weights": weights})
        history, trained = _fit(model, plan, folder, device, progress)
        result = measure(model, plan, history, device, attacked, progress)
        result.images_per_rank = trained
        if distributed.is_first():
            result.weights = hand_back(folder, plan.config, net, plan.start)
            write_text(folder / RESULT, result.model_dump_json(indent=2) + "\n")
            save_folder(folder, plan.config, net, model_card(plan.config, run_figures(result)))
            (folder / CHECKPOINT).unlink()
    return result


def _with_defences(plan: Plan, recorded: Mapping[str, Mapping[str, Any]]) -> Plan:
    """Return the plan with the defences' settings that its run began with."""
    defences = {
        name: {**now, **recorded.get(name, {})} for name, now in plan.config.defences.items()
    }
    return replace(plan, config=plan.config.model_copy(update={"defences": defences}))


def _fit(
    model: TorchModel, plan: Plan, folder: Path, device: torch.device, progress: Progress
) -> tuple[History, list[int]]:
    """Train, and return the history and each rank's share of the images."""
    recipe, seed = plan.recipe, plan.options["seed"]
    net, split, validation, extra = model.net, plan.fitted, plan.validation, plan.extra
    if recipe.freeze and recipe.augment == "none" and not recipe.adversary:
        split = as_features(split, net, device)
        validation, extra = (
            each and as_features(each, net, device) for each in (validation, extra)
        )
        net = head_of(net)
    trainer = Trainer(net, defence_of(plan.config), recipe, split, device, extra)
    if plan.options["adv"] == "auto" and plan.picks:
        steps = plan.options["adv_steps"] or 1
        flags = command_line("train", [], plan.picks).removeprefix("ompcli train ")
        progress(Note(f"--adv auto chose {'N-FGSM' if steps == 1 else 'PGD'}, with {flags}"))
    classes = plan.config.classes
    more = f" and {len(classes) - _CLASSES_SHOWN:,} more" if len(classes) > _CLASSES_SHOWN else ""
    progress(Note(f"{len(classes):,} classes: {', '.join(classes[:_CLASSES_SHOWN])}{more}"))
    progress(
        Note(
            f"Training on {len(split):,} {split.name} images, on {device} in "
            f"{'bfloat16' if trainer.bfloat16 else 'float32'}"
        )
    )
    if extra:
        share = f"{recipe.extra_share:.0%} of each batch"
        progress(Note(f"Extra data: {len(extra):,} {extra.name} images, as {share}"))
    for why, count in (*plan.train.left_out.items(), *(extra.left_out.items() if extra else ())):
        progress(Note(f"Left out {count:,} images that {why}"))
    return fit(trainer, validation, folder, seed, progress), distributed.sizes(len(split))
