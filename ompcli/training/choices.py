"""The options that the user set for a run: one spelling of each, and which go together."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ompcli.archs.layers import layers_of
from ompcli.archs.libraries import is_foreign
from ompcli.core.errors import InputError
from ompcli.core.options import TrainOptions, complete, flag, given
from ompcli.data import is_named
from ompcli.store.resolve import resolve
from ompcli.store.traced import Traced
from ompcli.store.trainable import (
    spelled,
)
from ompcli.threats import parse_threat

_NEEDS = {
    "paths": ("omp", "omp_at"),
    "lambda_": ("omp", "omp_at"),
    "all_paths": ("omp", "omp_at"),
    "omp_fixed": ("omp", "omp_at"),
    "wca_loss": ("wca",),
    "wca_features": ("wca",),
    "eps": ("adv", "baseline"),
    "norm": ("adv", "baseline"),
    "finish": ("adv", "baseline"),
    "adv_steps": ("adv", "baseline"),
    "beta": ("adv", "baseline"),
    "radius_warmup": ("adv", "baseline"),
    "awp": ("adv",),
    "extra_share": ("extra_data",),
}
"""Options that would be ignored without one of these others."""


def canonical(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that were set and that shape a run, each in one spelling."""
    checked = dict(complete(TrainOptions, options))
    chosen: dict[str, Any] = {name: checked[name] for name in given(options) if name != "device"}
    chosen = spelled(chosen)
    if "eps" in chosen:
        norm, chosen["eps"] = parse_threat(chosen["eps"], "--eps", str(checked["norm"]))
        if norm != checked["norm"]:
            chosen["norm"] = norm
    if "init" in chosen:
        init = resolve(chosen["init"])
        if layers_of(init.net, Traced):
            raise InputError(
                f"--init {init.name} holds a graph, which cannot be trained: give the weights that "
                "its run gave back to --arch or --weights"
            )
        inherited = {"arch": init.config.arch, "data": init.config.data or init.own_data}
        if "data" not in chosen:
            inherited["labels"] = init.own_labels()
        if not is_foreign(init.config.arch):
            inherited["activation"] = init.config.activation
        chosen = given(inherited) | chosen | {"init": _absolute(chosen["init"])}
    for name in ("data", "extra_data"):
        if name in chosen and not is_named(chosen[name]):
            chosen[name] = _absolute(chosen[name])
    if "labels" in chosen:
        chosen["labels"] = _absolute(chosen["labels"])
    return chosen


def check_together(chosen: Mapping[str, Any]) -> None:
    for name, others in _NEEDS.items():
        if chosen.get(name, False) is not False and not chosen.keys() & others:
            raise InputError(f"{flag(name)} has no effect without {flag(others[0])}: add that")
    if chosen.get("from_scratch") and "init" in chosen:
        raise InputError("--from-scratch takes no --init: drop one of them")
    if {"omp", "omp_at"} <= chosen.keys():
        raise InputError("--omp and --omp-at both place the block: give one of them")
    if "baseline" in chosen and chosen.keys() & {"omp", "omp_at", "wca"}:
        raise InputError("--baseline is a rival of --omp and --wca: give one of them")
    if chosen.get("adv") == "nfgsm" and "adv_steps" in chosen and "finish" not in chosen:
        raise InputError("N-FGSM takes one step: drop --adv-steps, or use --adv pgd")
    if chosen.get("awp") and "baseline" in chosen:
        raise InputError("--awp perturbs the weights that --baseline trains its own way: drop one")
    if chosen.get("adv") == "auto" and chosen.get("recipe") == "paper":
        raise InputError("--adv auto and --recipe paper both choose the recipe: drop one of them")
    has_own_layers = chosen.get("omp", "c") != "c" or chosen.keys() & {"omp_at", "baseline"}
    if chosen.get("freeze") and has_own_layers:
        raise InputError("--freeze trains the head alone: it goes with --omp c and --wca only")
    if is_foreign(chosen.get("arch")):
        if chosen.get("omp", "c") != "c" or chosen.get("omp_at", "linear") != "linear":
            raise InputError(f"{chosen['arch']} takes paths at its classifier only: use --omp c")
        if "activation" in chosen:
            raise InputError(f"{chosen['arch']} keeps its own activation: drop --activation")


def _absolute(reference: str | Path) -> str:
    path = Path(reference).expanduser()
    return str(path.resolve() if path.exists() else reference)
