"""Fills someone else's network from a checkpoint, however their training loop laid that out."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ompcli.core.errors import InputError, first_line
from ompcli.store.weights import USUAL_KEYS, no_state_dict, plain_key, read_checkpoint, state_dicts

STATE_DICT = "state_dict.pt"
"""The file in which a run gives back the weights of someone else's network."""
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?)(?![a-z])", re.IGNORECASE)
_BOOKKEEPING = re.compile(
    r"(num_batches_tracked|n_averaged|total_ops|total_params)$|^(criterion|loss\w*)\."
)
"""Keys that do not bear on a network's answers, so that either side may lack them."""


@dataclass(frozen=True)
class _Match:
    """One way to read a part of the file as the network's state dict."""

    place: str
    state: dict[str, Any]
    """By the network's own keys."""
    faults: dict[str, list[str]]
    left_out: list[str]

    @property
    def is_averaged(self) -> bool:
        return bool(_AVERAGED.search(self.place))

    @property
    def rank(self) -> tuple[bool, bool]:
        return not self.is_averaged, self.place.partition(".")[0] not in USUAL_KEYS


def split_key(reference: str | Path) -> tuple[Path, str]:
    """Return the two parts of FILE[:KEY]."""
    name, key = str(reference), ""
    if ":" in name and not Path(name).expanduser().exists():
        name, _, key = name.rpartition(":")
    return Path(name).expanduser(), key


class Checkpoint:
    def __init__(self, reference: str | Path) -> None:
        """Read FILE, or FILE:KEY for the weights under one of its keys, or a run's folder."""
        self.file, self._key = split_key(reference)
        if self.file.is_dir():
            self.file /= STATE_DICT
        self.new_head: list[str] = []
        """The keys that `fill` left as they were."""
        if not self.file.is_file():
            raise InputError(f"there is no file at '{reference}': give --weights a checkpoint")
        self._held = read_checkpoint(self.file)
        self._states = dict(state_dicts(self._held))
        if not self._states:
            raise no_state_dict(self.file)

    def settings(self, key: str) -> dict[str, Any]:
        """Return the plain values that the training script saved under a key, such as `args`."""
        saved = self._held.get(key) if isinstance(self._held, dict) else None
        fields = saved if isinstance(saved, dict) else getattr(saved, "__dict__", {})
        return {name: value for name, value in fields.items() if _is_plain(value)}

    def shape_of(self, key: str) -> torch.Size | None:
        """Return the shape of a network's weight, whatever prefix it has here."""
        pairs = (pair for state in self._states.values() for pair in state.items())
        named = [(name, v) for name, v in pairs if f".{name}".endswith(f".{key}")]
        return min(named, key=lambda pair: len(pair[0]))[1].shape if named else None

    def fill(self, module: nn.Module, any_head: bool = False) -> str:
        """Load the weights that fit the module, and return a phrase that says which they were.

        With `any_head`, the file may lack the head, or have one for another number of classes.
        """
        state = module.state_dict()
        matches = [match for match in self._matches(module) if self._is_asked_for(match)]
        if any_head and all(match.faults for match in matches):
            matches = [_without_head(match, state) for match in matches]
        fitting = sorted((match for match in matches if not match.faults), key=lambda m: m.rank)
        if not fitting:
            raise self._mismatch(matches)
        best, *others = fitting
        others = [match for match in others if not _are_equal(match.state, best.state)]
        if others and others[0].rank == best.rank:
            raise InputError(
                f"{self.file} has several sets of weights that fit, '{best.place}' and "
                f"'{others[0].place}': choose one, as in --weights {self.file}:{best.place}"
            )
        self.new_head = [key for key in state if key not in best.state and _counts(key)]
        state.update(best.state)  # It keeps the versions of the layers, which torch reads.
        try:
            module.load_state_dict(state)
        except RuntimeError as error:
            raise InputError(f"{self.file} does not fit the network: {first_line(error)}") from None
        said = f"{'averaged (EMA) ' * best.is_averaged}weights from {self.file}"
        said += f":{best.place}" if best.place else ""
        said += f", not those of :{others[0].place}" if others else ""
        said += f", and a new {_some(self.new_head)}" if self.new_head else ""
        left_out = [key for key in best.left_out if not _AVERAGED.search(key) and not others]
        return said + (f", without {_some(left_out)}" if left_out else "")

    def _is_asked_for(self, match: _Match) -> bool:
        return not self._key or f".{self._key}." in f".{match.place}."

    def _matches(self, module: nn.Module) -> Iterator[_Match]:
        own = module.state_dict()
        # The module may be a wrapper, around the network whose weights were saved.
        names = [_canonical(name) for name, _ in module.named_parameters()]
        shared = os.path.commonprefix(names).split(".")[:-1]  # noqa: RUF071
        for depth in range(max(1, len(shared) + (len(names) > 2))):
            inner = "".join(f"{part}." for part in shared[:depth])
            wanted = {
                _canonical(key).removeprefix(inner): key
                for key in own
                if _canonical(key).startswith(inner)
            }
            for place, state in self._states.items():
                held = {_canonical(key): value for key, value in state.items()}
                for prefix in _prefixes(list(held), list(wanted)):
                    yield _match(f"{place}.{prefix}".strip("."), held, prefix, wanted, own)

    def _mismatch(self, matches: list[_Match]) -> InputError:
        if not matches:
            places = _some([place for place in self._states if place]) or "none"
            return InputError(f"{self.file} has no weights under '{self._key}': it has {places}")
        nearest = max(matches, key=lambda match: (len(match.state), not match.place))
        if not nearest.state:
            nearest = max(matches, key=lambda m: len(m.faults.get("the network lacks", ())))
        faults = "; ".join(f"{fault} {_some(keys)}" for fault, keys in nearest.faults.items())
        return InputError(
            f"{self.file} does not fit the network: {faults}. Name the class that it was saved "
            "from, and give its arguments with --model-arg NAME=VALUE"
        )


def _prefixes(held: list[str], wanted: list[str]) -> list[str]:
    """Return what the file's keys may have in front of the network's."""
    ends = [f".{key}" for key in (*wanted[:1], *wanted[-2:])]
    found = (key[: 1 - len(end)] for key in held for end in ends if key.endswith(end))
    return list(dict.fromkeys(["", *found]))


def _match(
    place: str, held: dict[str, Any], prefix: str, wanted: dict[str, str], own: dict[str, Any]
) -> _Match:
    under = {key.removeprefix(prefix): v for key, v in held.items() if key.startswith(prefix)}
    state = {name: under[key] for key, name in wanted.items() if key in under}
    tensors = [key for key, value in held.items() if _counts(key) and isinstance(value, Tensor)]
    inside = [key.removeprefix(prefix) for key in tensors if key.startswith(prefix)]
    shapes = {name: (_shape(value), _shape(own[name])) for name, value in state.items()}
    faults = {
        "the file lacks": [
            name for key, name in wanted.items() if key not in under and _counts(key)
        ],
        "the network lacks": [
            key
            for key in inside
            if key not in wanted and _counts(key) and not _AVERAGED.search(key)
        ],
        "shapes differ for": [
            f"{name} ({theirs} in the file, {ours} in the network)"
            for name, (theirs, ours) in shapes.items()
            if theirs != ours and None not in (theirs, ours)
        ],
    }
    left_out = [key for key in tensors if not key.startswith(prefix)]
    return _Match(place, state, {fault: keys for fault, keys in faults.items() if keys}, left_out)


def _without_head(match: _Match, own: dict[str, Any]) -> _Match:
    """Return a match that has no faults, if they all lie in the network's head."""
    shapes = {key: (_shape(value), _shape(own[key])) for key, value in match.state.items()}
    other = {key: (a, b) for key, (a, b) in shapes.items() if a != b and a and b}
    matrices = [key for key, value in own.items() if len(_shape(value) or ()) > 1]
    lacking = {key.rpartition(".")[0] for key in match.faults.get("the file lacks", ())}
    # A hidden layer of another width would change the input of the next.
    if (
        any(theirs[1:] != ours[1:] for theirs, ours in other.values())
        or "the network lacks" in match.faults
        or not lacking <= {key.rpartition(".")[0] for key in matrices[1:][-1:]}
    ):
        return match
    state = {key: value for key, value in match.state.items() if key not in other}
    return replace(match, state=state, faults={})


def _canonical(key: str) -> str:
    """Return one spelling for a key under any wrapper, and under both forms of weight_norm."""
    key = re.sub(r"parametrizations\.(\w+)\.original0$", r"\1_g", plain_key(key))
    return re.sub(r"parametrizations\.(\w+)\.original1$", r"\1_v", key)


def _counts(key: str) -> bool:
    return not _BOOKKEEPING.search(key)


def _shape(value: object) -> tuple[int, ...] | None:
    known = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    return tuple(value.shape) if known and isinstance(value, Tensor) else None


def _are_equal(one: dict[str, Any], other: dict[str, Any]) -> bool:
    tensors = {key: value for key, value in one.items() if isinstance(value, Tensor)}
    return all(torch.equal(value, other.get(key, value)) for key, value in tensors.items())


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float)


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
