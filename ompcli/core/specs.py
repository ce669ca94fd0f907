"""Plain descriptions of a model and of an attack."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

FORMAT_VERSION = 3
SMALLEST_IMAGE = 28
DRAWS = 50

Norm = Literal["linf", "l2"]
Loss = Literal["margin", "ce"]
Activation = Literal["relu", "silu"]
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
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    resizes: bool = False
    """Whether arrays of another size are resized, as photos always are, and not refused."""

    @model_validator(mode="after")
    def _one_value_per_channel(self) -> Self:
        counts = (0, 1, 3) if self.channels == 1 else (0, self.channels)
        if len(self.mean) != len(self.std) or len(self.mean) not in counts:
            raise ValueError("mean and std need one value per channel, or none")
        return self

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width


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


class AttackSpec(Spec):
    """One attack at one radius, with everything that decides its result but the seed."""

    attack: Literal["fgsm", "pgd", "audit", "autoattack", "black-box"]
    norm: Norm
    eps: float
    protocol: str
    """"default", or the paper whose rules these are."""
    loss: Loss
    steps: int
    """0 for an attack with a schedule of its own."""
    step_size: float | None
    """None: a step that falls from twice the radius to 0."""
    restarts: int
    random_start: bool
    """Whether the first run starts at a random point. Restarts always do."""
    keep: Literal["worst", "last"]
    """The iterate that is scored. The worst may be the clean image itself."""
    gradient_draws: int
    """Draws of a random model's noise behind each gradient. 0: its noise-free logits."""
    draws: int
    """Fresh draws that a random model is scored on."""
    eight_bit: bool = False
    """Whether candidates are rounded to 8 bits before they are scored."""

    @property
    def is_thorough(self) -> bool:
        """Whether it is a schedule of attacks, and not one."""
        return self.attack not in ("fgsm", "pgd")

    @property
    def starts_at_image(self) -> bool:
        """Whether its first step follows the gradient at the clean image."""
        return self.eps > 0 and not (self.is_thorough or self.random_start)
