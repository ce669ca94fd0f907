"""Other people's networks as MODEL: timm:NAME, torchvision:NAME and file.py:function."""

import importlib.util
import re
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

from ompcli.archs.layers import Normalise
from ompcli.archs.libraries import find_foreign
from ompcli.core.errors import InputError, OmpError, first_line, needing
from ompcli.core.specs import ModelConfig, Preprocessing
from ompcli.data import has_one_size, is_folder, natural_shape
from ompcli.data.classes import imagenet_classes, numbered_classes
from ompcli.store.model import ForeignModel

_SCRIPT = re.compile(r"(.+\.py)(?::(\w+))?")


def is_script(reference: str | Path) -> bool:
    return bool(_SCRIPT.fullmatch(str(reference))) and not Path(reference).is_dir()


def load_library_model(reference: str, image_size: int | None) -> ForeignModel:
    """Return a pretrained network with its own normalisation, so that radii stay in pixels."""
    foreign = find_foreign(reference, (image_size, image_size) if image_size else None)
    trained = _timm_classes(reference) if reference.startswith("timm:") else None
    if trained == 0:  # Before a download that would be in vain.
        raise _no_classifier(reference)
    inputs = foreign.preprocessing.model_copy(update={"resize_first": True})
    module = nn.Sequential(Normalise(inputs.mean, inputs.std), foreign.build(pretrained=True))
    count = count_classes(module.eval(), torch.zeros(1, *inputs.shape))
    if trained not in (None, count):  # timm then gives the network a fresh head.
        raise _no_classifier(reference)
    classes = imagenet_classes() if count == 1000 else numbered_classes(count)
    config = ModelConfig(arch=reference, classes=classes, preprocessing=inputs)
    return ForeignModel(name=reference, config=config, module=module)


def _timm_classes(reference: str) -> int:
    """Return the number of classes that the head in a timm checkpoint was trained for."""
    facts = needing("timm", "timm").get_pretrained_cfg(reference.removeprefix("timm:"))
    # The image tower of CLIP or PE ends in an embedding, whose width timm gives as its classes.
    is_tower = re.search("clip|_pe_", f"{reference}.{facts.tag}") and facts.num_classes % 128 == 0
    return 0 if is_tower else facts.num_classes - (facts.label_offset or 0)


def _no_classifier(reference: str) -> InputError:
    return InputError(
        f"{reference} has weights with no classifier, so it gives features and not classes: "
        f"choose fine-tuned weights, or train one with ompcli train --arch {reference}"
    )


def load_script_model(
    reference: str, data: str | Path | None, part: str, image_size: int | None
) -> ForeignModel:
    """Return the module that a function gives. It may state its `classes` and `input_size`."""
    module = _call(reference).to("cpu", torch.float32).eval()
    shape = getattr(module, "input_size", None)
    if not (isinstance(shape, tuple | list) and len(shape) == 3):
        if data is None:
            raise InputError(f"{reference} does not say what images it takes: give --data")
        if is_folder(data) and not image_size and not has_one_size(data, part):
            raise InputError(f"{data} has images of several sizes: give --image-size")
        shape = natural_shape(data, part)
    inputs = Preprocessing(
        channels=shape[0],
        height=image_size or shape[1],
        width=image_size or shape[2],
        resizes=bool(image_size),
    )
    count = count_classes(module, torch.full((2, *inputs.shape), 0.5))
    classes = tuple(map(str, getattr(module, "classes", numbered_classes(count))))
    if len(classes) != count:
        raise InputError(f"{reference} names {len(classes)} classes and gives {count} scores")
    config = ModelConfig(arch=type(module).__name__, classes=classes, preprocessing=inputs)
    script = Path(reference.rpartition(":")[0]).expanduser()
    return ForeignModel(name=reference, config=config, module=module, script=script)


def count_classes(module: nn.Module, images: Tensor) -> int:
    """Return the number of classes, or refuse a module that is no classifier of these images."""
    try:
        with torch.no_grad():
            output = module(images.clone(memory_format=torch.contiguous_format))
    except Exception as error:  # It is the user's own code.
        shape = "x".join(map(str, images.shape[1:]))
        raise InputError(f"the network cannot take {shape} images: {first_line(error)}") from None
    if not isinstance(output, Tensor) or output.ndim != 2 or output.shape[1] < 2:
        gave = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise InputError(
            f"the network must give N x classes scores, for 2 classes or more, and gave {gave}"
        )
    return output.shape[1]


def _call(reference: str) -> nn.Module:
    match = _SCRIPT.fullmatch(reference)
    assert match is not None
    file, function = Path(match[1]).expanduser(), match[2]
    if not file.is_file():
        raise InputError(f"there is no file at '{file}'")
    if not function:
        raise InputError(f"name the function that returns the network: {file}:function")
    spec = importlib.util.spec_from_file_location(f"_ompcli_model_{file.stem}", file)
    assert spec is not None
    assert spec.loader is not None
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, home := str(file.resolve().parent))  # As when it runs as a script.
    try:
        spec.loader.exec_module(script)
        if not callable(getattr(script, function, None)):
            raise InputError(f"{file} has no function '{function}'")
        module = getattr(script, function)()
    except OmpError:
        raise
    except Exception as error:  # It is the user's own code.
        raise InputError(
            f"{reference} raised {type(error).__name__}: {first_line(error)}"
        ) from None
    finally:
        sys.path.remove(home)
    if not isinstance(module, nn.Module):
        raise InputError(f"{reference} must return a torch module, not {type(module).__name__}")
    return module
