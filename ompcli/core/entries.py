"""A zoo entry, its figures, and what the zoo's functions return."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, model_validator

from ompcli.core.radius import format_radius
from ompcli.core.results import Row

Visibility = Literal["public", "private"]


class Measurement(BaseModel):
    """One accuracy of a model, on test images."""

    attack: str
    """"clean", or a row's attack."""
    accuracy: float
    protocol: str = "default"
    norm: str = "linf"
    eps: float | None = None
    path: int | str | None = None
    """A number, or "mean" or "least" over paths."""
    n: int | None = None
    command: str | None = None

    @staticmethod
    def of(row: Row) -> "Measurement":
        same = row.model_dump(include={"attack", "protocol", "norm", "eps", "path", "n"})
        return Measurement(accuracy=row.robust_accuracy, **same)

    def title(self) -> str:
        names = {"fgsm": "FGSM", "pgd": "PGD", "apgd": "APGD", "autoattack": "AutoAttack"}
        parts = [names.get(self.attack, self.attack.capitalize())]
        if self.eps is not None:
            parts[0] += f" {self.norm.capitalize()} {format_radius(self.eps)}"
        if self.protocol != "default":
            parts.append(f"the {self.protocol.upper()} paper's protocol")
        elif self.attack in ("fgsm", "pgd"):
            parts[0] = f"Margin {parts[0]}"
        if self.path is not None:
            parts.append(
                f"path {self.path}" if isinstance(self.path, int) else f"{self.path} of paths"
            )
        return ", ".join(parts)


class Source(BaseModel):
    """Where an entry's weights are: a repository of the Hub, or one of the OMP authors' files."""

    hub: str | None = None
    """owner/repo[@revision]."""
    url: str | None = None
    sha256: str | None = None
    git_blob_sha1: str | None = None

    @model_validator(mode="after")
    def _is_one_pinned_place(self) -> Self:
        if bool(self.hub) == bool(self.url) or (
            self.url and not (self.sha256 or self.git_blob_sha1)
        ):
            raise ValueError("give a hub, or a url and its sha256")
        return self


class ZooEntry(BaseModel):
    """An entry.json. The first three fields are found when it is read."""

    name: str = ""
    bundled: bool = False
    cached: bool = False
    arch: str
    defence: str
    paths: int | None = None
    data: str | None = None
    licence: str = "none stated"
    recipe: str = ""
    bytes: int | None = None
    source: Source | None = None
    reported: list[Measurement] = []
    """What a paper reported."""
    measured: list[Measurement] = []
    checks: list[Measurement] = []
    """Figures on so few images that a test can compute them again."""


class ZooList(BaseModel):
    models: list[ZooEntry]


class Pulled(BaseModel):
    name: str
    folder: Path


class Pushed(BaseModel):
    models: list[str]
    visibility: dict[str, Visibility]
    """Who can see each of those repositories."""
