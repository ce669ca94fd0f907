"""Image classifiers of the transformers library as MODEL. No code of a repository is run."""

import copy
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from ompcli.core.errors import InputError, OmpError, first_line, needing
from ompcli.core.specs import ModelConfig, Preprocessing
from ompcli.data.resize import fit_photo
from ompcli.store.forms import Given
from ompcli.store.hub import explained
from ompcli.store.libraries import (
    check_repository,
    files_in,
    library_model,
    load_timm_folder,
    no_classifier,
)
from ompcli.store.model import ForeignModel
from ompcli.store.origins import saved_origin

_PLAINLY = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": False}
"""A config could name code, or an attention kernel to fetch from the Hub."""
_RAMP = 1024
_MOST_LEVELS = 1.0
"""By which our pixels may differ from a processor's, on average."""


class _Network(nn.Module):
    def __init__(self, network: nn.Module, reverses_channels: bool) -> None:
        super().__init__()
        self.network, self.reverses_channels = network, reverses_channels

    def forward(self, images: Tensor) -> Tensor:
        images = images.flip(1) if self.reverses_channels else images
        return self.network(pixel_values=images, return_dict=True).logits


def load_transformers(
    reference: str, source: str, revision: str | None, image_size: int | None, given: Given
) -> ForeignModel:
    """Return a folder's or a repository's classifier, with its processor's settings and labels."""
    transformers, folder = needing("transformers", "transformers"), Path(source).expanduser()
    if not folder.is_dir():
        check_repository(source)
    place = str(folder) if folder.is_dir() else source
    safely = {"revision": revision, "trust_remote_code": False}
    with _quiet_and_explained(transformers, reference):
        config = transformers.AutoConfig.from_pretrained(place, **safely)
        if config.model_type == "timm_wrapper":
            return load_timm_folder(reference, source, revision, image_size, given)
        is_classifier = all("ImageClassification" in name for name in config.architectures or ())
        if not (is_classifier or given.to_train):
            raise no_classifier(reference)  # Before a download that would be in vain.
        processor = transformers.AutoImageProcessor.from_pretrained(place, **safely)
        classifiers = transformers.AutoModelForImageClassification
        if given.from_scratch:
            network, missing = classifiers.from_config(config, **_PLAINLY), []
        else:
            network, loading = classifiers.from_pretrained(
                place, output_loading_info=True, **_PLAINLY | safely
            )
            missing = sorted(loading["missing_keys"])
        body = f"{network.base_model_prefix}." if given.to_train else ""
        for key in (key for key in missing if key.startswith(body)):
            raise InputError(f"{reference} has no weights for {key}: save the whole classifier")
        channels = getattr(config, "num_channels", 3)
        inputs, reverses_channels = _measured(processor, channels)
        if given.to_train and image_size and (image_size,) * 2 != inputs.shape[1:]:
            network = _resized(network, image_size, inputs.height)
            _resize_processor(processor, image_size, inputs.height)
            inputs, _ = _measured(processor, channels)
    if image_size:
        inputs = inputs.model_copy(update={"height": image_size, "width": image_size})
    labels = [config.id2label[label] for label in range(config.num_labels)]
    names = () if all(re.fullmatch(r"LABEL_\d+", str(name)) for name in labels) else labels
    module = _Network(network, reverses_channels)
    more: dict[str, Any] = {}
    if given.to_train:
        more = {"library": "transformers", "save": partial(_save, processor)}
        more["has_trained_head"] = not (missing or given.from_scratch)
        more["origin"] = None if given.from_scratch else saved_origin(source, revision)
    return library_model(reference, module, inputs, names, files_in(folder), **more)


def _resized(network: Any, side: int, own_side: int) -> Any:
    """Return the network for images of another side, with interpolated position embeddings."""
    config = copy.deepcopy(network.config)
    vision = getattr(config, "vision_config", config)
    if not isinstance(getattr(vision, "image_size", None), int):
        return network
    vision.image_size = side
    resized, state = type(network)(config), network.state_dict()
    for key, wanted in resized.state_dict().items():
        held = state.get(key)
        if held is not None and held.shape == wanted.shape:
            continue
        if held is None or not re.search(r"position_embedding(s|\.weight)$", key):
            raise InputError(f"the network's {key} has a fixed size: give --image-size {own_side}")
        held = held.view(1, -1, held.shape[-1])
        old, new = math.isqrt(held.shape[1]), side // vision.patch_size
        tokens, grid = held[:, : -old * old], held[:, -old * old :].mT.unflatten(2, (old, old))
        grid = functional.interpolate(grid, (new, new), mode="bicubic", antialias=True)
        state[key] = torch.cat([tokens, grid.flatten(2).mT], 1).view_as(wanted)
    resized.load_state_dict(state)
    return resized


def _resize_processor(processor: Any, side: int, own_side: int) -> None:
    for name in ("size", "crop_size"):
        if sizes := getattr(processor, name, None):
            scaled = {key: round(n * side / own_side) for key, n in dict(sizes).items() if n}
            setattr(processor, name, type(sizes)(**scaled))


def _save(processor: Any, module: Any, config: ModelConfig, folder: Path) -> None:
    network = module.network
    # A head that gives one logit for two classes keeps its one label.
    if network.config.num_labels > 1 or len(config.classes) > 2:
        network.config.id2label = dict(enumerate(config.classes))
        network.config.label2id = {name: label for label, name in enumerate(config.classes)}
    with _quiet(needing("transformers", "transformers")):
        network.save_pretrained(folder)
        processor.save_pretrained(folder)


def _measured(processor: Any, channels: int) -> tuple[Preprocessing, bool]:
    """Return what a processor does to a photo, and whether it turns RGB into BGR.

    Each family of processors reads its settings in its own way, so they are measured on test
    images: the normalisation on plain colours, and the crop roughly on a ramp from black to white,
    and then exactly on a pattern.
    """

    def processed(image: Image.Image) -> np.ndarray:
        image = image.convert("L" if channels == 1 else "RGB")
        return processor(images=image, return_tensors="pt")["pixel_values"][0].double().numpy()

    size = (_RAMP, _RAMP)
    black, white, red = (processed(Image.new("RGB", size, c)) for c in ("black", "white", "red"))
    count, height, width = black.shape
    low, high, red = (each[:, height // 2, width // 2] for each in (black, white, red))
    reverses_channels = count == 3 and bool(np.isclose(red[2], high[2]))

    ramp = np.tile(np.linspace(0, 255, _RAMP).round().astype(np.uint8), (_RAMP, 1))
    row = (processed(Image.fromarray(ramp))[0, height // 2] - low[0]) / (high[0] - low[0])
    resized = round(1 / np.polyfit(np.arange(width), row, 1)[0])
    order = slice(None, None, -1 if reverses_channels else 1)
    method = Image.Resampling(getattr(processor, "resample", Image.Resampling.BILINEAR))
    usual = {
        "channels": count,
        "height": height,
        "width": width,
        "mean": (-low / (high - low))[order].round(6).tolist(),
        "std": (1 / (high - low))[order].round(6).tolist(),
        "interpolation": method.name.lower(),
        "resizes": True,
        "resize_first": True,
        "crop_rounds_down": True,
    }
    sides = range(max(width + 1, resized - 3), resized + 4)
    candidates = [
        Preprocessing.model_validate(usual | {"crop": crop, "crop_mode": mode})
        for crop in (1, *(width / (side + 1e-6) for side in sides))
        for mode in ("center", "squash")
    ]
    pattern = Image.fromarray(np.random.default_rng(0).integers(256, size=(24, 32), dtype=np.uint8))
    photo = pattern.resize((701, 480), Image.Resampling.BICUBIC)
    wanted = 255 * (processed(photo)[0] - low[0]) / (high[0] - low[0])
    errors = [abs(np.asarray(fit_photo(photo, each, 0)) - wanted).mean() for each in candidates]
    if min(errors) > _MOST_LEVELS:
        raise InputError(
            f"{type(processor).__name__} does more than resize, crop and normalise: return the "
            "network from a function, name that as file.py:function, and prepare the images"
        )
    return candidates[int(np.argmin(errors))], reverses_channels


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    logging = transformers.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def _quiet_and_explained(transformers: Any, reference: str) -> Iterator[None]:
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    try:
        with _quiet(transformers):
            yield
    except OmpError:
        raise
    except Exception as error:  # The library raises OSError and ValueError for most things.
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{reference} needs its own remote code, which ompcli never runs: if you trust it, "
                "load it in a function and name that as file.py:function"
            ) from None
        if isinstance(error.__cause__, HfHubHTTPError | LocalEntryNotFoundError):
            with explained(reference):
                raise error.__cause__ from None
        raise InputError(
            f"transformers cannot load {reference} ({first_line(error)}): name an image "
            "classifier that was saved with its processor"
        ) from None
