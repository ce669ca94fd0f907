"""What the public functions return. `--json` prints these, field for field."""

from pathlib import Path

from pydantic import BaseModel

from ompcli.specs import AttackSpec


class Row(AttackSpec):
    """One classifier under one attack at one radius. Accuracies are fractions."""

    model: str
    path: int | str | None
    """A number, "random", "ensemble", or None for a model without paths."""
    mode: str
    """What the attack aimed at: "single" for this row's own classifier, "all" for every path."""
    data: str
    split: str
    n: int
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
    """Images on which the attack's first gradient was zero or not finite."""
    seconds: float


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
    eps: float
    paths: int
    clean_accuracy: Spread
    robust_accuracy: Spread


class AttackResult(BaseModel):
    results: list[Row]
    summary: list[Summary] = []
    files: list[Path] = []
    """The files that were written."""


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
    measures: dict[str, float]
    """What the defences report of themselves, such as the largest cosine between two paths."""
    seconds: float


class ExportResult(BaseModel):
    file: Path
    model: str
    path: int | str | None
    bytes: int
    provider: str
    """The onnxruntime provider that really ran the check."""
    data: str | None
    """None where the data could not be had, and the check ran on seeded noise."""
    n: int
    max_difference: float
    """The largest gap between the file's logits and torch's, over the largest logit."""
    clean_accuracy: float | None
    torch_clean_accuracy: float | None


class DemoResult(BaseModel):
    train: TrainResult
    attack: AttackResult
    export: ExportResult
