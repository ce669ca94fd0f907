"""Plain descriptions of a model and of an attack."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

FORMAT_VERSION = 3
SMALLEST_IMAGE = 28
DRAWS = 50

Loss = Literal["margin", "ce"]
Activation = Literal["relu", "silu"]
Augmentation = Literal["none", "crop", "crop-flip", "strong", "strong-flip"]
Optimiser = Literal["muon", "sgd", "adam", "lamb"]
Side = Annotated[int, Field(ge=1, le=4096)]


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Preprocessing(Spec):
    """The images that a model takes, in 0 to 1, and how it normalises them inside."""

    channels: Annotated[int, Field(ge=1, le=1024)]
    height: Side
    width: Side
    mean: tuple[float, ...] = ()
    std: tuple[Annotated[float, Field(gt=0)], ...] = ()
    """With three values for one channel, the grey image is repeated."""
    crop: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The middle share of a photo's side that is kept when it is resized."""
    crop_mode: Literal["center", "squash", "border"] = "center"
    """timm's names. A photo is cropped to the model's shape, stretched to it, or padded to it."""
    interpolation: Literal["bilinear", "bicubic", "nearest", "lanczos"] = "bilinear"
    resizes: bool = False
    """Whether arrays of another size are resized, as photos always are, and not refused."""
    resize_first: bool = False
    """Whether a photo is resized and then cropped at whole pixels, as timm and torchvision do."""
    crop_rounds_down: bool = Field(default=False, exclude_if=lambda value: not value)
    """Whether a crop between two pixels starts at the first, as in transformers."""
    pixel_max: Annotated[float, Field(gt=0)] | None = None
    """The value of white in data that does not fill its type."""
    rounds_to_8_bits: bool = False
    """As formats 1 and 2 were trained: a type's largest value is white, and 8 bits are kept."""

    @model_validator(mode="after")
    def _one_value_per_channel(self) -> Self:
        counts = (0, 1, 3) if self.channels == 1 else (0, self.channels)
        if len(self.mean) != len(self.std) or len(self.mean) not in counts:
            raise ValueError("mean and std need one value per channel, or none")
        return self

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    @property
    def border(self) -> tuple[float, ...]:
        """The colour that pads a photo: the mean, with three values at least."""
        return self.mean if len(self.mean) >= 3 else (self.mean or (0.0,))[:1] * 3

    def before_the_network(self) -> dict[str, object]:
        """Return the fields that decide a network's input. It normalises that by itself."""
        # The mean is also the colour of a border.
        return self.model_dump(exclude=set() if self.crop_mode == "border" else {"mean", "std"})

    def with_pixel_max(self, pixel_max: float | None) -> Self:
        """Return it with the value of white that the user gave, if they gave one."""
        if pixel_max is None:
            return self
        return self.model_copy(update={"pixel_max": pixel_max, "rounds_to_8_bits": False})


class TrainingFiles(Spec):
    """The image files that a model was trained on, by their content and never by name."""

    digests: Annotated[str, Field(pattern=r"^([A-Za-z0-9+/]{8})*$")] = ""
    """The first six bytes of each file's SHA-256: sorted, joined and in base64."""
    complete: bool = True
    """False: there may be others, of which there is no record."""


class ModelConfig(Spec):
    """A model folder's config.json."""

    format_version: int = FORMAT_VERSION
    arch: str
    activation: Activation = "relu"
    classes: Annotated[tuple[str, ...], Field(min_length=2, max_length=100_000)]
    preprocessing: Preprocessing
    defences: dict[str, dict[str, JsonValue]] = {}
    """Each defence's name and its options."""
    data: str | None = None
    """The named data set it was trained on. None for a user's own, whose path stays in the run."""
    training: dict[str, JsonValue] = {}
    """How it was made. Loading a model never depends on it."""
    training_files: TrainingFiles = TrainingFiles()

    def with_format_2_defaults(self) -> Self:
        """Return it with what formats 1 and 2 left unsaid of a model of the user's own data."""
        if self.data:
            return self
        inputs = self.preprocessing.model_copy(update={"rounds_to_8_bits": True})
        options = self.training.get("options")
        # The weights of --init may have seen files, even where this run read arrays.
        arrays = isinstance(options, dict) and str(options.get("data")).endswith(".npz")
        complete = arrays and isinstance(options, dict) and not options.get("init")
        files = TrainingFiles(complete=complete)
        return self.model_copy(update={"preprocessing": inputs, "training_files": files})


class AttackSpec(Spec):
    """One attack at one radius, with everything that decides its result but the seed."""

    attack: str
    """The name of its flag, or "black-box" for the audit of a model without gradients."""
    norm: str
    eps: float
    protocol: str = "default"
    """"default", or the paper whose rules these are."""
    loss: Loss = "margin"
    steps: int = 0
    """0 for an attack with a schedule of its own."""
    step_size: float | None = None
    """None: the attack sets it, step by step."""
    restarts: int = 1
    random_start: bool = False
    """Whether the first run starts at a random point. Restarts always do."""
    keep: Literal["worst", "last"] = "worst"
    """The iterate that is scored. The worst may be the clean image itself."""
    gradient_draws: int = 0
    """Draws of a random model's noise behind each gradient. 0: its noise-free logits."""
    draws: int = DRAWS
    """Fresh draws that a random model is scored on."""
    eight_bit: bool = False
    """Whether candidates are rounded to 8 bits before they are scored."""
    target: int | None = None
    """In a targeted attack, the class that an image must be given to fall."""
    target_name: str | None = None
    effort: float = 1.0
    title: str = ""
    """Its name in tables. Empty in results of formats 1 and 2."""

    @property
    def is_thorough(self) -> bool:
        """Whether it is a schedule of attacks, and not one."""
        return self.steps == 0
