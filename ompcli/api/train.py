"""ompcli.train."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import torch

from ompcli.api.preflight import check_size, rehearse
from ompcli.attacks.planning import default_pgd
from ompcli.core import distributed
from ompcli.core.devices import pick_device, with_gradients
from ompcli.core.draws import own_stream
from ompcli.core.errors import InputError
from ompcli.core.files import write_text
from ompcli.core.options import TrainOptions
from ompcli.core.progress import Note, Progress, silent
from ompcli.core.results import TrainResult
from ompcli.core.specs import DRAWS
from ompcli.data.split import draw_across_classes
from ompcli.defences import defence_of
from ompcli.evaluation.clean import clean_accuracies
from ompcli.evaluation.runner import evaluate
from ompcli.models.selection import parse_path, select
from ompcli.store.card import model_card, run_figures
from ompcli.store.folder import save_folder
from ompcli.store.hand_back import hand_back
from ompcli.store.model import TorchModel
from ompcli.store.runs import RESULT, is_finished, read_result, remember_run
from ompcli.store.trainable import check_named
from ompcli.threats import find_threat
from ompcli.training.fit import CHECKPOINT, History, fit
from ompcli.training.initial import first_network
from ompcli.training.places import RUNS, check_unused, holding, new_folder, run_to_resume, starting
from ompcli.training.plan import Plan, canonical, default_name, make_plan
from ompcli.training.trainer import Trainer
from ompcli.training.validation import hold_out

_CLASSES_SHOWN = 20


def train(
    *,
    out: str | Path | None = None,
    resume: bool = False,
    progress: Progress = silent,
    **options: Unpack[TrainOptions],
) -> TrainResult:
    """Train a classifier into a run folder, then measure it on clean and attacked test images.

    Args:
        out: The run's folder. By default a new one under runs/.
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
    return run_training(Path(out).expanduser() if out else None, resume, progress, options)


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
                held.enter_context(starting(folder, record))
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
        result = _measure(model, plan, history, device, attacked, progress)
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
    split, validation = (plan.train, None) if recipe.as_published else hold_out(plan.train, seed)
    trainer = Trainer(model.net, defence_of(plan.config), recipe, split, device)
    classes = plan.config.classes
    more = f" and {len(classes) - _CLASSES_SHOWN:,} more" if len(classes) > _CLASSES_SHOWN else ""
    progress(Note(f"{len(classes):,} classes: {', '.join(classes[:_CLASSES_SHOWN])}{more}"))
    progress(
        Note(
            f"Training on {len(split):,} {split.name} images, on {device} in "
            f"{'bfloat16' if trainer.bfloat16 else 'float32'}"
        )
    )
    for why, count in plan.train.left_out.items():
        progress(Note(f"Left out {count:,} images that {why}"))
    return fit(trainer, validation, folder, seed, progress), distributed.sizes(len(split))


def _measure(
    model: TorchModel,
    plan: Plan,
    history: History,
    device: torch.device,
    attacked: int,
    progress: Progress,
) -> TrainResult:
    net, test, adversary = model.net, plan.test, plan.recipe.adversary
    every_path = select(net, parse_path("all", model), device).whole.model
    seed = plan.options["seed"]
    # Each draw of a random model is a pass of its own.
    draws, attacked = (4, min(attacked, 100)) if every_path.is_random else (DRAWS, attacked)
    clean = clean_accuracies(every_path, test, seed, progress, draws)
    # The same images as `attack --limit` takes.
    some = test[
        slice(attacked) if plan.config.data else draw_across_classes(test.labels, attacked, seed)
    ]
    norm = plan.options["norm"]
    spec = default_pgd(plan.record.options.get("eps", find_threat(norm).usual_radius), norm=norm)
    (outcome,) = evaluate(model.name, select(net, 0, device), some, [spec], seed, progress=progress)
    return TrainResult(
        run=Path(model.name),
        epochs=plan.recipe.epochs,
        kept_epoch=history.kept_epoch,
        adversarial=adversary is not None,
        n=len(test),
        clean_accuracy=clean,
        pgd=outcome.row,
        measures=defence_of(plan.config).measure(net),
        seconds=sum(line["seconds"] for line in history.metrics),
    )
