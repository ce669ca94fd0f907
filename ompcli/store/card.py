"""The README.md of a model folder: a Hugging Face model card."""

import statistics

from ompcli.defences import defence_of
from ompcli.radius import format_radius
from ompcli.results import TrainResult
from ompcli.specs import ModelConfig


def model_card(config: ModelConfig, result: TrainResult) -> str:
    """Return the card. It is meant to be shared, so it names no path."""
    pgd = result.pgd
    shape = " x ".join(map(str, config.preprocessing.shape))
    several = len(result.clean_accuracy) > 1
    clean = statistics.fmean(result.clean_accuracy)
    low, high = pgd.interval
    training = "with adversarial training" if result.adversarial else "on clean images only"
    return f"""---
library_name: ompcli
pipeline_tag: image-classification
tags:
- adversarial-robustness
---

# {config.arch}, {defence_of(config).label}

An ompcli model for {len(config.classes)} classes, trained {training}.
It takes {shape} images in 0 to 1; `config.json` lists the classes.

    {config.training["command"]}

| Test images | Number | Accuracy |
|---|---|---|
| Clean{", mean over paths" * several} | {result.n:,} | {clean:.2%} |
| PGD-{pgd.steps}, Linf {format_radius(pgd.eps)}{", path 0" * several} | {pgd.n:,} | \
{pgd.robust_accuracy:.2%} (95% interval {low:.1%} to {high:.1%}) |

Accuracy under one attack is an upper bound on robust accuracy, not a proof of it.
"""
