"""The README.md of a model folder: a Hugging Face model card. It is shared, so it names no path."""

import re
import statistics
from collections.abc import Sequence
from typing import Any

import yaml

from ompcli.core.entries import Measurement
from ompcli.core.errors import first_line
from ompcli.core.results import TrainResult
from ompcli.core.specs import ModelConfig
from ompcli.defences import method_of
from ompcli.store.origins import BASE_MODEL

_NOT_ROBUST = 0.02


def run_figures(result: TrainResult) -> list[Measurement]:
    """Return what a run measured of itself."""
    clean = Measurement(
        attack="clean",
        accuracy=statistics.fmean(result.clean_accuracy),
        n=result.n,
        path="mean" if len(result.clean_accuracy) > 1 else None,
    )
    return [clean, *(Measurement.of(row) for row in (result.pgd, result.audit) if row)]


def model_card(
    config: ModelConfig, figures: Sequence[Measurement], licence: str | None = None
) -> str:
    shape = " x ".join(map(str, config.preprocessing.shape))
    lines = [
        f"# {config.arch}, {method_of(config)}",
        "",
        f"An ompcli model for {len(config.classes)} classes. It takes {shape} images in 0 to 1;",
        "`config.json` lists the classes.",
    ]
    lines += _base_lines(config)
    if command := config.training.get("command"):
        lines += ["", f"    {' '.join(str(command).splitlines())}"]
    audits = [each.accuracy for each in figures if each.attack == "audit"]
    if audits and max(audits) < _NOT_ROBUST:
        lines += ["", "**This model is not robust**: the audit breaks it on almost every image."]
    if figures:
        lines += ["", "| Test images | Number | Accuracy |", "|---|---|---|"]
        lines += [f"| {each.title()} | {each.n:,} | {each.accuracy:.2%} |" for each in figures]
        lines += ["", "Accuracy under attack is an upper bound on robust accuracy, not a proof."]
    return with_metadata("\n".join(lines) + "\n", config, figures, licence)


def library_card(config: ModelConfig, library: str) -> str:
    """Return the card of the folder that a run gives back for timm or transformers."""
    lines = ["---", f"library_name: {library}", "---", "", f"# {config.arch}, {method_of(config)}"]
    return with_metadata("\n".join([*lines, *_base_lines(config)]) + "\n", config, [])


def with_metadata(
    card: str, config: ModelConfig, figures: Sequence[Measurement], licence: str | None = None
) -> str:
    """Return the card with the metadata that the Hub reads. What it already states stays."""
    metadata: dict[str, Any] = {
        "library_name": "ompcli",
        "pipeline_tag": "image-classification",
        "tags": ["adversarial-robustness"],
    } | ({"license": licence.lower()} if licence else {})
    if base := _base_model(config):
        # The Hub takes nothing but one of its own repositories as a base_model.
        key = "base_model" if base.get("repository") else "base_model_name"
        metadata[key] = base.get("repository") or base.get("name")
        metadata["base_model_license"] = base.get("licence") or "unknown"
    if figures:
        data = config.data or "own-data"
        metrics = [
            {
                "type": "accuracy",
                "name": f"{f.title()}, {f.n} images",
                "value": round(f.accuracy, 4),
            }
            for f in figures
        ]
        result = {
            "task": {"type": "image-classification"},
            "dataset": {"name": data, "type": data, "split": "test"},
            "metrics": metrics,
        }
        name = f"{config.arch}, {method_of(config)}"
        metadata["model-index"] = [{"name": name, "results": [result]}]
    if head := re.match(r"\s*---\n(.*?)\n---\n\n?", card, re.DOTALL):
        try:
            metadata |= yaml.safe_load(head[1]) or {}
        except (yaml.YAMLError, TypeError) as error:
            raise ValueError(first_line(error)) from None
        card = card[head.end() :]
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---\n\n{card}"


def _base_model(config: ModelConfig) -> dict[str, Any]:
    base = config.training.get(BASE_MODEL)
    return base if isinstance(base, dict) else {}


def _base_lines(config: ModelConfig) -> list[str]:
    if not (base := _base_model(config)):
        return []
    terms = base.get("licence") or "unknown: find it out before you share this model"
    return ["", f"It was fine-tuned from `{base.get('name')}`, whose licence is {terms}."]
