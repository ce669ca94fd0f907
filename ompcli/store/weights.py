"""Reading a file of weights, and naming what it is when it holds none."""

import hashlib
import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ompcli.core.errors import InputError

_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")
_PREFIXES = ("module.", "_orig_mod.")


def read_weights(file: Path) -> dict[str, Tensor]:
    """Return a state dict, bare and with plain keys. Nothing but tensors is unpickled."""
    check_not_text(file)
    state: Any
    try:
        if file.suffix == ".safetensors":
            state = safetensors.torch.load_file(file)
        else:
            with warnings.catch_warnings(action="ignore"):
                state = torch.load(file, map_location="cpu", weights_only=True)
    except Exception:  # The unpickler raises whatever the damage leads it to.
        raise InputError(
            f"{file} is truncated or damaged, or holds more than plain weights: fetch it again"
        ) from None
    if isinstance(state, dict):
        state = next((state[key] for key in _WRAPPERS if isinstance(state.get(key), dict)), state)
    if not isinstance(state, dict) or not all(isinstance(v, Tensor) for v in state.values()):
        raise InputError(f"{file} holds no state dict: save one with torch.save(net.state_dict())")
    return {_plain(str(key)): value for key, value in state.items()}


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


def _plain(key: str) -> str:
    while key.startswith(_PREFIXES):
        key = key.partition(".")[2]
    return key
