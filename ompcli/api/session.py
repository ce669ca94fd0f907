"""The opening and the closing that attack, transfer and compare share."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ompcli.core import distributed
from ompcli.core.devices import pick_device
from ompcli.core.options import AttackOptions, command_line, complete
from ompcli.core.outputs import Guard
from ompcli.core.progress import Note, Progress
from ompcli.core.results import AttackResult, Row
from ompcli.data.classes import class_order
from ompcli.data.split import Split
from ompcli.evaluation.scores import is_near_chance, summarise
from ompcli.report.outputs import Outputs
from ompcli.report.page import Gallery
from ompcli.store.model import Model, OnnxModel, naming_model
from ompcli.store.resolve import find_source

Result = TypeVar("Result", bound=AttackResult)


class Session:
    """One call of a command: its checked options, the images that it reads, the files it writes."""

    def __init__(
        self,
        command: str,
        options: Mapping[str, Any],
        report: str | Path | None,
        plot: str | Path | None,
        overwrite: bool,
        progress: Progress,
    ) -> None:
        self.options = complete(AttackOptions, options)
        pick_device(self.options["device"])
        self._command, self._asked, self._progress = command, options, progress
        self._outputs, self._overwrite = Outputs(report, plot), overwrite

    def guard(self, models: Sequence[Model], data: str | Path | None) -> Guard:
        """Check the report and the plot, and return the guard for any other output."""
        guard = Guard((path for model in models for path in model.inputs(data)), self._overwrite)
        self._outputs.check(guard)
        return guard

    def load(self, model: Model, data: str | Path | None, together: Sequence[Model] = ()) -> Split:
        """Return a model's images. Models that are scored `together` get the same files."""
        models, options = together or [model], self.options
        # A model whose classes are only numbered reads the data by another's names.
        names = naming_model(models).config.classes
        order = class_order(names, model.config.classes)
        assert order is not None
        return model.load_data(
            data,
            options["split"],
            options["limit"],
            options["seed"],
            options["pixel_max"],
            classes=tuple(names[place] for place in order),
            trained_on=(_with_history(each).training_files() for each in models),
        )

    def finish(
        self,
        kind: type[Result],
        rows: list[Row],
        split: Split,
        arguments: Sequence[str],
        galleries: Callable[[], list[Gallery]],
        **fields: Any,
    ) -> Result:
        """Return the result, once the report and the plot are written."""
        for name in dict.fromkeys(row.model for row in rows):
            own = [row for row in rows if row.model == name]
            best = max(own, key=lambda row: row.balanced_clean_accuracy)
            for note in chance_notes(name, best.balanced_clean_accuracy, split):
                self._progress(note)
        sizes = distributed.sizes(len(split))
        result = kind(results=rows, summary=summarise(rows), images_per_rank=sizes, **fields)
        if distributed.is_first():
            command = command_line(self._command, arguments, self._asked)
            result.files = self._outputs.write(result, command, galleries)
        return result


def chance_notes(name: str, accuracy: float, split: Split) -> list[Note]:
    """Return the warning that a model's clean accuracy, as a mean over classes, calls for."""
    if not is_near_chance(accuracy, len(split), len(split.classes)):
        return []
    return [
        Note(
            f"{name} is right on {accuracy:.1%} of a class's clean images on average, where chance "
            f"is {1 / len(split.classes):.1%}. That is nearly always a slip: weights that were not "
            "loaded or trained, a normalisation that is missing (the model gets pixels in 0 to 1), "
            "or labels that count from 1 or are in another order."
        )
    ]


def _with_history(model: Model) -> Model:
    """Return the model, or for an export without a record of its training files, its source."""
    if isinstance(model, OnnxModel) and not model.config.training_files.complete:
        return find_source(model) or model
    return model
