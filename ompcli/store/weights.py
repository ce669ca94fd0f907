"""Reading a file of weights, and naming what it is when it holds none."""

import hashlib
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.serialization import safe_globals

from ompcli.core.errors import InputError

USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net")
_CODE = ("exec", "eval", "open", "__import__")
"""A checkpoint that calls these is refused, though they too would only be skipped."""
_MOST_SKIPPED = 200
_SAVE = "save the weights alone, with torch.save(net.state_dict(), FILE)"


class _Skipped(list[object]):
    """Stands in for any class or function that a checkpoint names, so that none is imported.

    It is a list, since `weights_only` appends to nothing else.
    """

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class _SkippedDict:
    """Stands in for a subclass of dict, since `weights_only` sets items on plain ones alone."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def read_checkpoint(file: Path) -> Any:
    """Return what a file holds. An object in it is an empty shell with the object's attributes."""
    check_not_text(file)
    if form := program_form(file):
        raise InputError(
            f"{file} is a program, which can run code: if you trust it, name it as {form}:{file}. "
            "Plain weights go with net.py:Class --weights FILE"
        )
    skipped: dict[str, type] = {}
    while True:
        try:
            if file.suffix == ".safetensors":
                return safetensors.torch.load_file(file)
            stand_ins: Any = [
                (stand_in, name if "." in name else f"builtins.{name}")
                for name, stand_in in skipped.items()
            ]
            with warnings.catch_warnings(action="ignore"), safe_globals(stand_ins):
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # The unpickler raises whatever the damage leads it to.
            named = re.search(r"GLOBAL (\S+) was not an allowed global", str(error))
            if named and named[1] not in (*skipped, *_CODE) and len(skipped) < _MOST_SKIPPED:
                skipped[named[1]] = type(named[1], (_Skipped,), {})
                continue
            wants_items = re.search(r"SETITEMS? .* <class '[\w.]*?weights\.(\S+)'>", str(error))
            if wants_items and skipped.get(wants_items[1], _SkippedDict) is not _SkippedDict:
                skipped[wants_items[1]] = _SkippedDict
                continue
            if skipped or "GLOBAL" in str(error):
                raise InputError(
                    f"{file} holds more than plain weights, and is not unpickled: {_SAVE}"
                ) from None
            if "Unsupported operand 149" in str(error):
                raise InputError(f"{file} has a pickle protocol above 3: {_SAVE}") from None
            raise InputError(f"{file} is truncated or damaged: fetch it again") from None


def program_form(file: Path) -> str | None:
    """Return the prefix of MODEL that a TorchScript or torch.export file needs."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        names = {name.rpartition("/")[2] for name in archive.namelist()}
        if names & {"archive_format", "serialized_exported_program.json"}:
            return "pt2"
        if "constants.pkl" in names:
            return "torchscript"
    return None


def state_dicts(held: Any, place: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each state dict in a checkpoint, with the keys that lead to it."""
    if isinstance(held, _Skipped) and "_modules" in vars(held):
        yield place, dict(_module_state(held))
    elif isinstance(held, dict | list | tuple) and place.count(".") < 3:
        items = dict(held if isinstance(held, dict) else enumerate(held))
        if any(isinstance(key, str) and isinstance(items[key], Tensor) for key in items):
            yield place, {str(key): value for key, value in items.items()}
        for key, value in items.items():
            yield from state_dicts(value, f"{place}.{key}".lstrip("."))


def read_weights(file: Path) -> dict[str, Tensor]:
    """Return a file's plain state dict, without the names that torch's wrappers add to its keys."""
    found = dict(state_dicts(read_checkpoint(file)))
    state = next((found[key] for key in (*USUAL_KEYS, *found) if key in found), None)
    if state is None:
        raise no_state_dict(file)
    return {plain_key(key): value for key, value in state.items() if isinstance(value, Tensor)}


def no_state_dict(file: Path) -> InputError:
    return InputError(f"{file} holds no state dict: {_SAVE}")


def plain_key(key: str) -> str:
    """Return a key as it would be without DataParallel and torch.compile."""
    return re.sub(r"(?<![^.])(module|_orig_mod)\.", "", key)


def check_not_text(file: Path, name: object = None) -> None:
    """Refuse what a download leaves in place of a large file."""
    with file.open("rb") as stream:
        start = stream.read(512).lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{name or file} is a Git LFS pointer, not weights: run git lfs pull")
    if start.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        raise InputError(f"{name or file} is an HTML page, not weights: download the raw file")


def file_hashes(file: Path) -> dict[str, str]:
    """Return the file's SHA-256, and the name that git gives its content."""
    starts = {"sha256": hashlib.sha256, "git_blob_sha1": lambda: _blob(file.stat().st_size)}
    hashes = {}
    for name, start in starts.items():
        with file.open("rb") as stream:
            hashes[name] = hashlib.file_digest(stream, start).hexdigest()
    return hashes


def _blob(size: int) -> "hashlib._Hash":
    return hashlib.sha1(b"blob %d\0" % size)


def _module_state(module: _Skipped, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield the state dict of a module that was pickled whole."""
    fields = vars(module)
    for name, tensor in (fields.get("_parameters", {}) | fields.get("_buffers", {})).items():
        if tensor is not None and name not in fields.get("_non_persistent_buffers_set", ()):
            yield prefix + name, tensor
    for name, child in fields.get("_modules", {}).items():
        if isinstance(child, _Skipped) and prefix.count(".") < 50:
            yield from _module_state(child, f"{prefix}{name}.")
