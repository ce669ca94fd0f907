"""A model in memory."""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from torch import nn

from ompcli.archs.layers import Noise, Stochastic
from ompcli.archs.libraries import is_foreign
from ompcli.archs.network import Network
from ompcli.core.errors import DataUnavailableError, InputError
from ompcli.core.specs import ModelConfig, Preprocessing, TrainingFiles
from ompcli.data import check_pixel_max, data_paths, load_split
from ompcli.data.classes import class_numbers, class_order
from ompcli.data.split import Split
from ompcli.defences import defence_of, method_of
from ompcli.store.checkpoints import STATE_DICT
from ompcli.store.origins import Origin
from ompcli.store.runs import RECORD, RESULT
from ompcli.store.training_files import find_training_files, run_labels
from ompcli.store.zoo import CARD, CONFIG, WEIGHTS

AUTHORS = "the OMP authors"
"""The origin of weights that state no licence, and of any that began as those."""


@dataclass(frozen=True, kw_only=True)
class Model:
    """Anything that MODEL can name."""

    name: str
    config: ModelConfig
    own_data: Path | None = None
    """Where a run found its user's data."""
    chosen_as: str = ""
    """Why this model was taken, if the user named none."""

    @property
    def paths(self) -> int | None:
        """The number of paths, or None for a model without any."""
        return None

    @property
    def stem(self) -> str:
        """The name, fit to begin a file's."""
        name = Path(self.name).resolve().name.removesuffix(".pth")
        return re.sub(r"(\.py)?:|@", "-", name)

    @property
    def is_random(self) -> bool:
        """Whether its layers are known to draw noise."""
        return False

    @property
    def protocol(self) -> str:
        """The attack that `--protocol paper` means for it."""
        return defence_of(self.config).protocol or "omp"

    def describe(self) -> str:
        parts = [self.config.arch, method_of(self.config)]
        if self.paths:
            parts.append(f"{self.paths} path{'s' * (self.paths > 1)}")
        reason = f", {self.chosen_as}" if self.chosen_as else ""
        return f"{self.name} ({', '.join(parts)}){reason}"

    @property
    def default_data(self) -> str | Path | None:
        return self.config.data or self.own_data

    def files(self) -> list[Path]:
        """Return the files that it was read from."""
        return []

    def inputs(self, data: str | Path | None) -> list[Path]:
        """Return what no output may replace: its files, its own data and `data`."""
        sets = [each for each in (data, self.default_data) if each]
        labels = self.own_labels()
        paths = [path for each in sets for path in data_paths(each)]
        return self.files() + paths + ([Path(labels)] if labels else [])

    def training_files(self) -> TrainingFiles:
        return self.config.training_files

    def own_labels(self) -> str | None:
        """Return the file that holds the labels of `own_data`, if they lie apart."""
        return None

    def load_data(
        self,
        data: str | Path | None,
        part: str,
        limit: int | None,
        seed: int,
        pixel_max: float | None = None,
        *,
        classes: tuple[str, ...] | None = None,
        trained_on: Iterable[TrainingFiles] | None = None,
        labels: str | Path | None = None,
        unlabelled: bool = False,
    ) -> Split:
        """Return images that fit this model: its own, unless `data` names others.

        `classes` are other names for its own, and the other keywords are as for `load_split`.
        """
        source = data or self.default_data
        if source is None:
            raise DataUnavailableError(f"{self.name} does not say where its data is: give --data")
        check_pixel_max(source, pixel_max)
        inputs = self.config.preprocessing.with_pixel_max(pixel_max)
        config = self.config.model_copy(update={"classes": classes or self.config.classes})
        # The records are found only if the data needs them, and then once for both loads.
        first, second = itertools.tee(trained_on or (each.training_files() for each in [self]))
        if labels is None and Path(source).expanduser().resolve() == self.own_data:
            labels = self.own_labels()
        load = partial(load_split, source, part, limit=limit, seed=seed, model=config)
        load = partial(load, labels=labels, unlabelled=unlabelled)
        split = load(inputs=inputs, trained_on=first)
        if inputs.rounds_to_8_bits and self._is_too_dark(split):
            inputs = inputs.model_copy(update={"rounds_to_8_bits": False})
            split = load(inputs=inputs, trained_on=second)
        return split

    def _is_too_dark(self, split: Split) -> bool:
        """Whether the brightest pixel is below the mean that was measured on its training data."""
        config, options = self.config, self.config.training.get("options")
        inherited = not isinstance(options, dict) or options.get("init") or is_foreign(config.arch)
        mean = () if inherited else config.preprocessing.mean
        return bool(mean and split[:: 1 + len(split) // 64].images().max() < min(mean))


@dataclass(frozen=True, kw_only=True)
class TorchModel(Model):
    """One of ompcli's own."""

    net: Network
    folder: Path | None = None

    @property
    def paths(self) -> int | None:
        return self.net.paths if self.net.has_paths else None

    @property
    def is_random(self) -> bool:
        return any(isinstance(layer, Noise | Stochastic) for layer in self.net.modules())

    @property
    def is_authors(self) -> bool:
        return self.config.training.get("origin") == AUTHORS

    def files(self) -> list[Path]:
        if self.folder is None:
            return [Path(self.name)]
        return [self.folder / name for name in (CONFIG, WEIGHTS, CARD, RECORD, RESULT, STATE_DICT)]

    def training_files(self) -> TrainingFiles:
        if self.folder is None:
            return self.config.training_files
        return find_training_files(self.config, self.folder)

    def own_labels(self) -> str | None:
        return run_labels(self.folder) if self.folder else None

    def weights_hash(self) -> str:
        """Return the SHA-256 of the tensors' bytes, in the order of their names."""
        digest = hashlib.sha256()
        for _, tensor in sorted(self.net.state_dict().items()):
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()


@dataclass(frozen=True)
class Original:
    """Someone else's network as its own code made it, and what training it needs to know."""

    network: nn.Module
    frozen: frozenset[nn.Parameter]
    """The parameters that its own code does not train."""
    inputs: Preprocessing
    """With the normalisation that it expects of its caller."""
    origin: Origin | None = None
    """None for random weights."""
    has_trained_head: bool = True
    library: str = ""
    save: Callable[[nn.Module, ModelConfig, Path], None] | None = None
    """Writes a trained copy as a folder of that library. None: its state dict is all it needs."""


@dataclass(frozen=True, kw_only=True)
class ForeignModel(Model):
    """Someone else's network."""

    module: nn.Module
    """Takes images in 0 to 1, and gives [N, classes]."""
    sources: tuple[Path, ...] = ()
    facts: tuple[str, ...] = ()
    """Which weights it has, and how its images are normalised."""
    original: Original | None = None

    def files(self) -> list[Path]:
        return list(self.sources)

    def describe(self) -> str:
        shape = "x".join(map(str, self.config.preprocessing.shape))
        parts = [f"{shape} images, {len(self.config.classes):,} classes", *self.facts]
        return f"{self.name} ({'; '.join(parts)})"


@dataclass(frozen=True, kw_only=True)
class OnnxModel(Model):
    file: Path
    weight_files: tuple[Path, ...]
    graph: bytes = field(repr=False)
    """The file's graph, up to its logits."""
    layout: str
    """The axes of its input, as `laid_out` takes them."""
    batch: int | None
    """The size of batch that it is fixed at."""
    before: nn.Module
    """Turns pixels in 0 to 1 into the values that it takes."""
    one_output: Literal["logit", "probability"] | None
    """What it gives, if that is one number for two classes."""
    after: tuple[nn.Module, ...] = ()
    """What is done to its logits."""
    facts: tuple[str, ...]
    source_name: str
    source_hash: str | None
    """`TorchModel.weights_hash` of the model that one of our exports came from."""
    source_path: int | str

    def files(self) -> list[Path]:
        return [self.file, *self.weight_files]

    def describe(self) -> str:
        return f"{self.name} ({'; '.join(['ONNX', *self.facts])})"


def naming_model(models: Sequence[Model]) -> Model:
    """Return the first model whose classes have names and not numbers, or else the first."""
    return next((model for model in models if not class_numbers(model.config.classes)), models[0])


def check_alike(models: Sequence[Model], *, resized: bool = False) -> None:
    """Refuse models that cannot be scored on the same images. `resized`: each gets its own size."""
    # Numbered classes go with any names, so the others are held to a model that has names.
    first = naming_model(models)
    for model in models:
        ours, theirs = first.config, model.config
        if ours.preprocessing.shape != theirs.preprocessing.shape and not resized:
            mine, other = ("x".join(map(str, c.preprocessing.shape)) for c in (ours, theirs))
            fault = f"{first.name} takes {mine} images and {model.name} takes {other}"
        elif len(ours.classes) != len(theirs.classes):
            mine, other = (str(len(c.classes)) for c in (ours, theirs))
            fault = f"{first.name} has {mine} classes and {model.name} has {other}"
        elif class_order(theirs.classes, ours.classes) is None:
            pairs = zip(ours.classes, theirs.classes, strict=True)
            mine, other = next(pair for pair in pairs if pair[0] != pair[1])
            fault = f"{first.name} has the class '{mine}' where {model.name} has '{other}'"
        else:
            continue
        raise InputError(f"{fault}: name models that were made for the same data")
