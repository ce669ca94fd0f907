"""The rules of FGSM and PGD: ours, or a paper's."""

from typing import Any

from ompcli.core.options import AttackOptions, given

LOSS_NAMES = {"margin": "the soft margin", "ce": "cross-entropy"}


def protocol_settings(options: AttackOptions, eps: float) -> dict[str, Any]:
    """Return the protocol's fields of `AttackSpec`, with the user's loss."""
    protocol = options["protocol"]
    theirs = {"loss": "ce", "random_start": True, "keep": "last", "gradient_draws": 1}
    rules: dict[str, dict[str, Any]] = {
        "default": {"loss": "margin", "steps": 20},
        "madry": theirs | {"steps": 20, "step_size": eps / 4},
        "omp": theirs | {"steps": 7, "step_size": 0.01},
        "wca": theirs | {"steps": 10, "step_size": eps / 10, "gradient_draws": options["draws"]},
    }
    return {"protocol": protocol} | rules[protocol] | given({"loss": options["loss"]})


def titled(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Add the title. A bare FGSM or PGD means the literature's, so ours says what it ascends."""
    if settings["loss"] == "margin":
        name = f"margin {name}"
    elif settings["protocol"] == "default" and settings["steps"] > 1:
        name = f"CE {name}"
    return settings | {"title": name}
