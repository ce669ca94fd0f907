"""--labels and --classes, as every command that scores images takes them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ompcli.core.errors import InputError
from ompcli.core.options import LabelOptions
from ompcli.data import data_paths
from ompcli.data.class_files import read_classes
from ompcli.data.classes import is_unnamed
from ompcli.store.model import Model

AnyModel = TypeVar("AnyModel", bound=Model)


def with_classes(models: Sequence[AnyModel], options: LabelOptions) -> list[AnyModel]:
    """Return the models with --classes: those that name none, or else all."""
    if (file := options["classes"]) is None:
        return list(models)
    count = len(models[0].config.classes)
    classes, found = read_classes(Path(file).expanduser(), count), []
    some_unnamed = any(is_unnamed(model.config.classes) for model in models)
    for model in models:
        if len(classes) != len(model.config.classes):
            raise InputError(
                f"{file} names {len(classes)} classes and {model.name} has "
                f"{len(model.config.classes)}: write one a line, in the model's order"
            )
        if is_unnamed(model.config.classes) or not some_unnamed:
            model = replace(model, config=model.config.model_copy(update={"classes": classes}))
        found.append(model)
    return found


def input_files(
    models: Sequence[Model], data: str | Path | None, options: LabelOptions
) -> Iterator[Path]:
    """Yield what no output may replace: the models, the data, its labels and the class names."""
    labels = options["labels"]
    for model in models:
        yield from model.inputs(data)
    yield from (Path(file).expanduser() for file in (labels, options["classes"]) if file)
    if labels and (source := data or models[0].default_data):
        yield from data_paths(source, labels)
