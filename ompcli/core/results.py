"""What the public functions return. `--json` prints these, field for field."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from ompcli.core.specs import AttackSpec

CLEAN = "clean"
"""The attack of a row that --clean asked for."""
Measure = Literal["accuracy", "stability"]
"""Stability: the images had no labels, so the model's own clean answers stood for them."""


class ClassAccuracy(BaseModel):
    label: int
    name: str
    n: int
    clean_accuracy: float
    robust_accuracy: float


class Row(AttackSpec):
    """One classifier under one attack at one radius. Accuracies are fractions."""

    model: str
    name: str | None = None
    """What --name calls the model in tables."""
    measure: Measure = "accuracy"
    stability: float | None = None
    """Without labels, the share of images whose answer the attack did not change."""
    path: int | str | None
    """A number, "random", "ensemble", or None for a model without paths."""
    mode: str
    """What the attack aimed at: "single" for the row's classifier, "all" paths, or "transfer"."""
    source: str | None = None
    """In a transfer, the model that the images were made on."""
    source_path: int | str | None = None
    noisy: bool
    """Whether accuracies are expectations over the model's noise."""
    data: str
    split: str
    n: int
    left_out: dict[str, int] = Field(default_factory=dict)
    """The images of the data that were not scored, counted by the reason."""
    seed: int
    clean_accuracy: float
    robust_accuracy: float
    interval: tuple[float, float]
    """The 95% Wilson interval of `robust_accuracy`, over images."""
    clean_interval: tuple[float, float]
    balanced_clean_accuracy: float
    balanced_robust_accuracy: float
    majority_share: float
    unbalanced: bool
    every_path_accuracy: float | None = None
    """For path "random": the share of images that stay right on every path."""
    zero_gradients: int
    """Images on which every run of the attack began at a zero or non-finite gradient."""
    stages: dict[str, float] = Field(default_factory=dict)
    """For a schedule of attacks: the images that each stage broke."""
    signs: list[str] = Field(default_factory=list)
    """The signs of gradient masking that the attack found."""
    reliable: bool = True
    """False if the attack knows that it could not see the model: the figure may be far too high."""
    masked: int = 0
    """Standing images on which no gradient predicted what the model does."""
    broken_late: float = 0
    """Images that the audit's last stages broke: its restarts, longer runs and Square."""
    broken_alone: float | None = None
    """Where both the audit and AutoAttack ran: images that this one broke and the other did not."""
    batch_dependent: bool = False
    """Whether the model's answers depend on its batch, so that each image was scored alone."""
    method: str = ""
    """How the attack ran."""
    seconds: float
    kept: bool = False
    """Whether `compare` took the row from its kept results."""
    per_class: list[ClassAccuracy] = Field(default_factory=list, repr=False)
    """The classes that have images, worst first."""

    @property
    def is_black_box(self) -> bool:
        return self.attack == "black-box"


def path_suffix(path: int | str | None) -> str:
    """Return what a row's path adds to a file's name."""
    if path is None:
        return ""
    return f"-path{path}" if isinstance(path, int) else f"-{path}"


class Spread(BaseModel):
    mean: float
    std: float
    """The sample deviation."""
    min: float
    max: float


class Summary(BaseModel):
    """The rows of one attack and radius, over a model's paths."""

    model: str
    attack: str
    protocol: str
    norm: str = "linf"
    eps: float
    source_path: int | str | None
    paths: int
    clean_accuracy: Spread
    robust_accuracy: Spread


class Difference(BaseModel):
    """An entry's robust accuracy less the first entry's, on the same images."""

    mean: float
    interval: tuple[float, float]
    test: str
    p_value: float
    """Two-sided, with Holm's correction for the entries under one attack."""
    significant: bool = False


class Entry(BaseModel):
    """A model, or runs that differ only in seed, under one attack: means over paths and runs."""

    name: str
    models: list[str]
    attack: AttackSpec
    measure: Measure = "accuracy"
    clean_accuracy: float
    robust_accuracy: float
    balanced_robust_accuracy: float
    interval: tuple[float, float]
    reliable: bool = True
    black_box: bool = False
    over_seeds: Spread | None
    difference: Difference | None
    per_class: list[ClassAccuracy] = Field(default_factory=list, repr=False)


class Gate(BaseModel):
    """What --fail-under found."""

    fail_under: float
    """In percent."""
    passed: bool
    failures: list[str]


class AttackResult(BaseModel):
    results: list[Row]
    summary: list[Summary] = []
    entries: list[Entry] = []
    gate: Gate | None = None
    files: list[Path] = []
    """The files that were written."""
    images_per_rank: list[int] = []


class TransferResult(AttackResult):
    """Its rows are the targets'."""


class CompareResult(AttackResult):
    """Its entries are tested against the first."""


class TrainResult(BaseModel):
    run: Path
    epochs: int
    kept_epoch: int
    """The epoch, from 1, whose weights were kept."""
    adversarial: bool
    n: int
    """The test images behind `clean_accuracy`."""
    clean_accuracy: list[float]
    """One figure per path."""
    pgd: Row
    """The default PGD on path 0, on a slice of the test split."""
    audit: Row | None = None
    """The audit of path 0, on a smaller slice. A short run of a random model has none."""
    recoveries: list[int] = []
    """The epochs, from 1, at which training had collapsed and went on with more attack steps."""
    failed: bool = False
    """Whether adversarial training gave almost no robustness, or a network that names one class."""
    measures: dict[str, float]
    """What the defences report of themselves, such as the largest cosine between two paths."""
    seconds: float
    images_per_rank: list[int] = []
    """Each rank's share of the training images."""
    weights: Path | None = None
    """For someone else's network: the file or folder that its own class or library loads."""


class ExportResult(BaseModel):
    file: Path
    model: str
    path: int | str | None
    graph: Literal["deterministic", "noise-free", "noise-input"]
    """For a random model: whether the noise is left out, or drawn by the caller."""
    bytes: int = 0
    provider: str
    """The onnxruntime provider that really ran the check."""
    data: str | None
    """None where the data could not be had, and the check ran on seeded noise."""
    n: int
    left_out: dict[str, int] = Field(default_factory=dict)
    """The images of the data that were not scored, counted by the reason."""
    max_difference: float
    """The largest gap between the file's logits and torch's, over the largest logit."""
    images_per_second: float
    clean_accuracy: float | None = None
    torch_clean_accuracy: float | None = None
    eps: float | None = None
    robust_accuracy: float | None = None
    """The file's accuracy on the images that the default PGD made on the model."""


class BoundPoint(BaseModel):
    eps: float
    gap: float
    """Clean accuracy less accuracy under attack."""
    bound: float


class BoundStudy(BaseModel):
    model: str
    n: int
    points: list[BoundPoint]
    file: Path


class NoisePanel(BaseModel):
    noise: str
    clean_accuracy: float
    alignment: float
    """The mean over classes of w^T Sigma w / (|w|^2 trace Sigma). 0.5 is no alignment."""


class NoiseStudy(BaseModel):
    model: str
    panels: list[NoisePanel]
    file: Path


class LayerChange(BaseModel):
    """Means over images of a layer's output, each in Linf."""

    name: str
    change: float
    size: float


class Inspection(BaseModel):
    model: str
    path: int | None
    source: str
    """The model that the adversarial images were made on."""
    n: int
    eps: float
    clean_accuracy: list[float]
    cosines: list[list[float]] | None
    measures: dict[str, float]
    layers: list[LayerChange]
    file: Path | None


class Recalibration(BaseModel):
    model: str
    folder: Path
    n: int
    before: list[float]
    """Each path's clean accuracy."""
    after: list[float]


class DemoResult(BaseModel):
    train: TrainResult
    attack: AttackResult
    export: ExportResult
