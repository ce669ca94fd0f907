"""What attack, transfer and compare share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from ompcli.api.entries import entries
from ompcli.api.gallery import gallery
from ompcli.api.gate import gate, parse_percent
from ompcli.api.labels import AnyModel, input_files, with_classes
from ompcli.api.notes import chance_notes, data_notes
from ompcli.api.per_image import write_per_image
from ompcli.attacks.planning import plan_attacks
from ompcli.core import distributed, registry
from ompcli.core.devices import pick_device
from ompcli.core.errors import InputError
from ompcli.core.files import output_path
from ompcli.core.options import AttackOptions, command_line, complete, flag
from ompcli.core.outputs import Guard, is_per_image_table
from ompcli.core.progress import Progress
from ompcli.core.results import CLEAN, AttackResult, CompareResult
from ompcli.core.specs import AttackSpec
from ompcli.data.classes import class_order
from ompcli.data.split import Split
from ompcli.evaluation.runner import Outcome, evaluate
from ompcli.evaluation.scores import summarise
from ompcli.evaluation.stability import Scored, by_own_answers
from ompcli.models.selection import Selection
from ompcli.report.outputs import Outputs
from ompcli.store.model import Model, OnnxModel, naming_model
from ompcli.store.resolve import find_source

Result = TypeVar("Result", bound=AttackResult)

_ATTACKS_ALONE = ("target", "protocol", "effort", "steps", "step_size", "restarts", "loss")


class Session:
    """One call of a command: its checked options, the images that it reads, the files it writes."""

    def __init__(
        self,
        command: str,
        options: Mapping[str, Any],
        progress: Progress,
        *,
        name: str | Sequence[str] | None,
        per_image: str | Path | None,
        fail_under: float | str | None,
        report: str | Path | None,
        plot: str | Path | None,
        overwrite: bool,
    ) -> None:
        self.options = complete(AttackOptions, options)
        pick_device(self.options["device"])
        self._command, self._progress = command, progress
        self._names = [name] if isinstance(name, str) else list(name or ())
        self._asked = {**options, "name": self._names}
        self._outputs, self._overwrite = Outputs(report, plot), overwrite
        self._per_image = None if per_image is None else output_path(per_image, ".csv")
        self._fail_under = None if fail_under is None else parse_percent(fail_under)
        self._models: dict[str, Model] = {}
        self._data: str | Path | None = None
        self._said: set[str] = set()
        self.names: dict[str, str] = {}
        """The names that --name gave, by model."""

    def set_names(self, models: Sequence[Model]) -> None:
        """Give each model that has rows its --name."""
        if self._names and len(self._names) != len(models):
            raise InputError(
                f"--name was given {len(self._names)} times for {len(models)} different models: "
                "give one for each, in their order"
            )
        if not all(name.strip() for name in self._names):
            raise InputError("--name is empty: give the text that tables should show")
        self.names = dict(zip((model.name for model in models), self._names, strict=False))

    def with_classes(self, models: Sequence[AnyModel]) -> list[AnyModel]:
        """Return the models with --classes: those that name none, or else all."""
        return with_classes(models, self.options)

    def plan(self, paper: str, usual: str = "pgd") -> list[AttackSpec]:
        """Return the attacks, as `plan_attacks` does. --clean is one of radius 0."""
        options = self.options
        if not options["clean"]:
            return plan_attacks(options, paper, usual)
        defaults = dict(complete(AttackOptions, {}))
        for name in (*registry.attacks(), *_ATTACKS_ALONE):
            if dict(options)[name] != defaults[name]:
                raise InputError(f"--clean runs no attack: drop it, or drop {flag(name)}")
        return plan_attacks(options | {"fgsm": 0})

    def guard(self, models: Sequence[Model], data: str | Path | None) -> Guard:
        """Check the outputs that the commands share, and return the guard for any other."""
        guard = Guard(input_files(models, data, self.options), self._overwrite)
        self._outputs.check(guard)
        if self._per_image:
            guard.check_file(self._per_image, "--per-image", is_per_image_table)
        return guard

    def load(self, model: Model, data: str | Path | None, together: Sequence[Model] = ()) -> Split:
        """Return a model's images. Models that are scored `together` get the same files."""
        models, options = together or [model], self.options
        self._models |= {each.name: each for each in (model, *models)}
        self._data = data or model.default_data
        # A model whose classes are only numbered reads the data by another's names.
        names = naming_model(models).config.classes
        order = class_order(names, model.config.classes)
        assert order is not None
        own_labels = (each.own_labels() for each in models if each.own_data == self._data)
        split = model.load_data(
            data,
            options["split"],
            options["limit"],
            options["seed"],
            options["pixel_max"],
            classes=tuple(names[place] for place in order),
            trained_on=(_with_history(each).training_files() for each in models),
            labels=options["labels"] or next(filter(None, own_labels), None),
            unlabelled=True,
        )
        lists_answers = self._per_image is not None and self._fail_under is None
        if options["clean"] and not (split.is_labelled or lists_answers):
            raise InputError(
                f"{split.name} has no labels, so --clean has no accuracy to measure: add --labels, "
                "or list the answers with --per-image alone"
            )
        return split

    def evaluate(
        self,
        name: str,
        selection: Selection,
        split: Split,
        specs: Sequence[AttackSpec],
        *,
        scored: Scored = None,
        keep_images: bool = False,
        cache: Literal["resume", "keep", "renew"] = "resume",
    ) -> list[Outcome]:
        """Return what `evaluate` does, under the names of --name, and with labels or without."""
        seed, progress = self.options["seed"], self._progress
        models = [self._models[each] for each in scored or [name]]
        for note in data_notes(models, split, self._data):
            if note.text not in self._said:
                self._said.add(note.text)
                progress(note)

        def run(selection: Selection, split: Split, scored: Scored) -> list[Outcome]:
            return evaluate(
                name,
                selection,
                split,
                specs,
                seed,
                scored=scored,
                keep_images=keep_images,
                cache=cache,
                progress=progress,
            )

        if split.is_labelled:
            outcomes = run(selection, split, scored)
        else:
            outcomes = by_own_answers(run, selection, split, scored, seed)
        return [self._as_shown(outcome) for outcome in outcomes]

    def _as_shown(self, outcome: Outcome) -> Outcome:
        row = outcome.row.model_copy(update={"name": self.names.get(outcome.row.model)})
        if not self.options["clean"]:
            return replace(outcome, row=row)
        clean = {"attack": CLEAN, "title": CLEAN}
        row = row.model_copy(update=clean | {"method": "no attack"})
        return replace(outcome, row=row, spec=outcome.spec.model_copy(update=clean))

    def finish(
        self,
        kind: type[Result],
        outcomes: Sequence[Outcome],
        arguments: Sequence[str],
        groups: Sequence[Sequence[str]] = (),
    ) -> Result:
        """Return the result, once its files are written. Each of the `groups` is one entry."""
        rows, split = [outcome.row for outcome in outcomes], outcomes[0].split
        models = list(dict.fromkeys(row.model for row in rows))
        for name in models if split.is_labelled else ():
            best = max(row.balanced_clean_accuracy for row in rows if row.model == name)
            for note in chance_notes(name, best, split):
                self._progress(note)
        result = kind(
            results=rows,
            summary=summarise(rows),
            entries=entries(outcomes, groups or [[name] for name in models], kind is CompareResult),
            gate=None if self._fail_under is None else gate(rows, self._fail_under),
            images_per_rank=distributed.sizes(len(split)),
        )
        if distributed.is_first():
            command = command_line(self._command, arguments, self._asked)
            result.files = self._outputs.write(result, command, lambda it: gallery(it, outcomes))
            if self._per_image:
                write_per_image(self._per_image, outcomes)
                result.files.append(self._per_image)
        return result


def _with_history(model: Model) -> Model:
    """Return the model, or for an export without a record of its training files, its source."""
    if isinstance(model, OnnxModel) and not model.config.training_files.complete:
        return find_source(model) or model
    return model
