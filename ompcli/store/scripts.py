"""Networks that are the user's own code: file.py:NAME, torchscript:FILE and pt2:FILE."""

import importlib.machinery
import importlib.util
import inspect
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ompcli.archs.layers import Normalise
from ompcli.core.draws import own_stream
from ompcli.core.errors import InputError, OmpError, first_line
from ompcli.core.specs import ModelConfig, Preprocessing
from ompcli.data.classes import numbered_classes
from ompcli.store.adapter import adapted, freeze_in_place, frozen_parameters, unwrapped
from ompcli.store.checkpoints import Checkpoint
from ompcli.store.forms import SCRIPT, Given
from ompcli.store.inputs import Images
from ompcli.store.model import ForeignModel, Original
from ompcli.store.origins import origin
from ompcli.store.weights import check_not_text, program_form

_ANY_SHAPE = (0, 0, 0)
_PACKAGE = "_ompcli_model"
_NEIGHBOURS: set[str] = set()
"""The modules that the last file imported from beside it. The next may have others so named."""


def load_script(reference: str, images: Images, given: Given) -> ForeignModel:
    """Return the module of a class or a function. It may have `classes` and `input_size`."""
    match = SCRIPT.fullmatch(reference)
    assert match is not None
    file, name = _existing(match[1]), match[2]
    if not name:
        raise InputError(f"name the network's class, or a function that returns it: {file}:NAME")
    checkpoint = Checkpoint(given.weights) if given.weights else None
    saved = checkpoint.settings("hyper_parameters") if checkpoint else {}
    with _as_script(file, reference):
        build = partial(_build, _import(file), file, name, saved, given.model_arg)
        module = build()
        loaded = _loaded_weights(build) if given.to_train and not checkpoint else []
        facts = [checkpoint.fill(module, given.to_train)] if checkpoint else []
        shape = getattr(module, "input_size", None)
        stated = shape if isinstance(shape, tuple | list) and len(shape) == 3 else _ANY_SHAPE
        files = [file, checkpoint.file] if checkpoint else [file]
        frozen = frozen_parameters(module)
        model = _model(reference, module, stated, None, images, given, files, facts)
    inputs = model.config.preprocessing
    if given.normalises:
        mean, std = given.normalisation(inputs.channels)
        inputs = inputs.model_copy(update={"mean": mean, "std": std})
    if checkpoint:
        base, has_head = origin(checkpoint.file.name), not checkpoint.new_head
    elif 2 * sum(loaded) > len(loaded):
        base, has_head = origin(f"{file.name}:{name}"), all(loaded)
    else:
        base, has_head = None, False
    if base and given.from_scratch:
        raise InputError(f"{reference} loads weights of its own: drop --from-scratch")
    return replace(model, original=Original(module, frozen, inputs, base, has_head))


def load_program(reference: str, images: Images, given: Given) -> ForeignModel:
    """Return the module in a TorchScript or torch.export file."""
    form, _, name = reference.partition(":")
    file, given = _existing(name), given.only(reference, "mean", "std", "input_scale")
    check_not_text(file)
    if (found := program_form(file)) != form:
        mend = f"{found}:{name}" if found else f"net.py:Class --weights {name}, if it holds weights"
        raise InputError(f"{file} is no {form} file: name it as {mend}")
    batch, *shape = 0, *_ANY_SHAPE
    try:
        with warnings.catch_warnings(action="ignore"):
            if form == "torchscript":
                module = torch.jit.load(file, map_location="cpu")
            else:
                module, (batch, *shape) = _exported(file)
    except Exception as error:  # Each part of the archive has a reader with errors of its own.
        raise InputError(f"torch cannot load {file} ({first_line(error)}): save it again") from None
    return _model(reference, module, shape, batch or None, images, given, [file], [])


def _exported(file: Path) -> tuple[nn.Module, list[int]]:
    """Return a program's module, and the shape of its input with 0 for any size."""
    from torch.export.passes import move_to_device_pass  # Slow to import.

    logging.getLogger("torch.export").setLevel(logging.ERROR)
    with file.open("rb") as stream:  # By name, it insists on the suffix .pt2.
        program = move_to_device_pass(torch.export.load(stream), "cpu")
    name = program.graph_signature.user_inputs[0]
    example = next(node for node in program.graph.nodes if node.name == name).meta["val"]
    batch, channels, height, width = (n if isinstance(n, int) else 0 for n in example.shape)
    module = program.module()
    for method in ("train", "eval"):  # These raise, and with them the methods of any parent.
        vars(module).pop(method, None)
    return module, [batch, channels, height, width]


def _model(
    reference: str,
    module: nn.Module,
    stated: Sequence[int],
    batch: int | None,
    images: Images,
    given: Given,
    files: list[Path],
    facts: list[str],
) -> ForeignModel:
    freeze_in_place(module)

    def attempt(inputs: Preprocessing) -> tuple[Preprocessing, nn.Module, int]:
        before = Normalise(*given.normalisation(inputs.channels)) if given.normalises else None
        grey = torch.full((2, *inputs.shape), 0.5)
        classifier, count = adapted(module, before(grey) if before else grey, batch)
        return inputs, nn.Sequential(before, classifier) if before else classifier, count

    inputs, classifier, count = images.fitting(reference, stated, attempt)
    names = getattr(module, "classes", None)
    is_named = hasattr(names, "__len__")  # It may also be their number.
    classes = tuple(map(str, names)) if names is not None and is_named else numbered_classes(count)
    if len(classes) != count:
        raise InputError(f"{reference} names {len(classes)} classes and gives {count} scores")
    return ForeignModel(
        name=reference,
        config=ModelConfig(arch=type(module).__name__, classes=classes, preprocessing=inputs),
        module=classifier,
        sources=tuple(files),
        facts=(*facts, *given.describe()),
    )


def _loaded_weights(build: Callable[[], nn.Module]) -> list[bool]:
    """Return, for each matrix and kernel, whether the user's code loads it and does not draw it."""
    built, streams = [], []
    for seed in (1, 2):
        with own_stream(torch.device("cpu"), seed):
            built.append(build())
            streams.append(torch.rand(4))
    if built[0] is built[1] or torch.equal(*streams):  # It sets the seed itself.
        return []
    pairs = zip(built[0].parameters(), built[1].parameters(), strict=False)
    return [torch.equal(a, b) for a, b in pairs if not nn.parameter.is_lazy(a) and a.ndim > 1]


def _existing(name: str) -> Path:
    if not (file := Path(name).expanduser()).is_file():
        raise InputError(f"there is no file at '{file}'")
    return file


def _build(
    script: Any, file: Path, name: str, saved: dict[str, Any], arguments: dict[str, Any]
) -> nn.Module:
    """Call a class or a function, with those of the `saved` arguments that it names."""
    build: Any = script
    for part in name.split("."):
        build = getattr(build, part, None)
    if isinstance(build, nn.Module):
        return unwrapped(build)
    if not callable(build):
        own = [n for n, v in vars(script).items() if getattr(v, "__module__", 0) == script.__name__]
        raise InputError(f"{file} has no class or function '{name}': it has {', '.join(own)}")
    signature = inspect.signature(build)
    arguments = {key: saved[key] for key in signature.parameters if key in saved} | arguments
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"{name}{signature} cannot be called ({error}): give its arguments with "
            "--model-arg NAME=VALUE"
        ) from None
    module = build(**arguments)
    if not isinstance(module, nn.Module):
        raise InputError(f"{file}:{name} must return a torch module, not {type(module).__name__}")
    return unwrapped(module)


def _import(file: Path) -> Any:
    """Run a file as a member of a package, so that its relative imports work too."""
    file = file.resolve()
    root = _package_root(file)
    package = f"{_PACKAGE}_{abs(hash(root))}"
    spec = importlib.machinery.ModuleSpec(package, None, is_package=True)
    spec.submodule_search_locations = [str(root)]
    sys.modules[package] = importlib.util.module_from_spec(spec)
    name = ".".join([package, *file.parent.relative_to(root).parts, file.stem.replace(".", "_")])
    found = importlib.util.spec_from_file_location(name, file)
    assert found is not None
    assert found.loader is not None
    script = sys.modules[name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(script)
    return script


def _package_root(file: Path) -> Path:
    """Return the nearest folder above a file that is not itself a package."""
    return next(folder for folder in file.parents if not (folder / "__init__.py").is_file())


@contextmanager
def _as_script(file: Path, reference: str) -> Iterator[None]:
    """Let a file import its neighbours and its project, see no arguments, and print to stderr."""
    file = file.resolve()
    homes = list(dict.fromkeys(map(str, (file.parent, _package_root(file), Path.cwd()))))
    while _NEIGHBOURS:
        sys.modules.pop(_NEIGHBOURS.pop(), None)
    before, arguments = set(sys.modules), sys.argv
    sys.path[:0], sys.argv = homes, [str(file)]
    importlib.invalidate_caches()
    try:
        with redirect_stdout(sys.stderr):
            yield
    except OmpError:
        raise
    except (Exception, SystemExit) as error:  # It is the user's own code.
        raise InputError(
            f"{reference} raised {type(error).__name__}: {first_line(error)}"
        ) from None
    finally:
        sys.argv = arguments
        for home in homes:
            with suppress(ValueError):
                sys.path.remove(home)
        _NEIGHBOURS.update(_neighbours(set(sys.modules) - before, homes))


def _neighbours(imported: set[str], homes: list[str]) -> set[str]:
    """Return those of the newly imported modules that were found in these folders."""
    own = {
        name
        for name in imported
        if any(Path(home, name + suffix).exists() for home in homes for suffix in ("", ".py"))
        and "site-packages" not in str(getattr(sys.modules[name], "__file__", ""))
    }
    return {name for name in imported if name.partition(".")[0] in own or name.startswith(_PACKAGE)}
