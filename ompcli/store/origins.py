"""The model that a run began as, and its licence, as the run's card states them."""

from contextlib import suppress
from pathlib import Path

from ompcli.core.errors import needing
from ompcli.store.zoo import CARD

BASE_MODEL = "base_model"
"""The key of `ModelConfig.training` that holds an `Origin`."""
Origin = dict[str, str | None]
"""A model's `name`, its `repository` on the Hub and its `licence`. The last two may be unknown."""


def origin(name: str, repository: str | None = None, licence: object = None) -> Origin:
    return {"name": name, "repository": repository, "licence": str(licence) if licence else None}


def library_origin(reference: str) -> Origin:
    """Return what timm or torchvision says of its pretrained weights."""
    library, _, name = reference.partition(":")
    if library == "timm":
        facts = needing("timm", "timm").get_pretrained_cfg(name)
        return origin(facts.hf_hub_id or reference, facts.hf_hub_id, facts.license)
    from torchvision import models

    weights = models.get_model_weights(name).DEFAULT
    return origin(f"torchvision's {weights}", None, weights.meta.get("license"))


def saved_origin(source: str, revision: str | None, licence: object = None) -> Origin:
    """Return what the card of a folder or a repository says. `licence` is for one that does not."""
    from huggingface_hub import hf_hub_download, metadata_load  # Slow to import.

    folder = Path(source).expanduser()
    with suppress(Exception):  # It has no card, or a damaged one, or the Hub cannot be reached.
        card = (
            folder / CARD if folder.is_dir() else hf_hub_download(source, CARD, revision=revision)
        )
        stated = metadata_load(card) or {}
        if stated.get("base_model_license", "unknown") != "unknown":  # A run gave it back.
            licence = stated["base_model_license"]
        found = stated.get("license_name") or stated.get("license") or licence
        licence = ", ".join(found) if isinstance(found, list) else found
    if folder.is_dir():
        return origin(folder.resolve().name, None, licence)
    return origin(source, source, licence)
