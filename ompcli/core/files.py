"""Writing files so that a reader finds the old content or the new, never a part."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs
from filelock import FileLock

from ompcli.core.errors import InputError, OmpError

_LONGEST_NAME = 200
"""Of a file system's 255 bytes, this leaves room for a row's suffix and a scratch file's."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block ends well, and vanishes if not."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.stem}.{uuid.uuid4().hex[:8]}.partial{path.suffix}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OmpError(
            f"there is no room for {path}, and nothing older was touched: free some space, "
            "then run the command again (train takes --resume)"
        ) from None
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def read_text(path: Path) -> str:
    """Return a user's text file, in any of the encodings that spreadsheets and Windows save."""
    from charset_normalizer import from_bytes  # Few commands need it.

    if not path.is_file():
        raise InputError(f"there is no file at '{path}'")
    text = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if text is None:
        raise InputError(f"{path} is not text in a usual encoding: save it as UTF-8")
    return str(text)


def remove_leftovers(folder: Path) -> None:
    """Remove what a killed command was writing, from a folder that no other is using."""
    for scratch in folder.glob(".*.partial*"):
        scratch.unlink()


def cache_folder() -> Path:
    return Path(
        os.environ.get("OMPCLI_CACHE") or platformdirs.user_cache_dir("ompcli")
    ).expanduser()


def cache_lock(name: str) -> FileLock:
    """Return the lock that two commands take in turn to fill one place of the cache."""
    (folder := cache_folder() / "locks").mkdir(parents=True, exist_ok=True)
    return FileLock(folder / f"{name}.lock")


def output_path(name: str | Path, suffix: str, *others: str) -> Path:
    """Check, before any work is done, that a file of one of these kinds can be written here."""
    path = Path(name).expanduser()
    if len(os.fsencode(path.name)) > _LONGEST_NAME:
        raise InputError(f"{path} has a name of over {_LONGEST_NAME} bytes: choose a shorter one")
    if path.is_dir():
        raise InputError(f"{path} is a folder: name a file, such as {path / ('out' + suffix)}")
    if path.suffix.lower() not in (suffix, *others):
        kinds = " or ".join((suffix, *others))
        raise InputError(f"{path} must end in {kinds}: did you mean {path.with_suffix(suffix)}?")
    check_writable(path.parent)
    return path


def check_new_folder(folder: Path, flag: str) -> None:
    if folder.is_dir() and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise InputError(
            f"{folder} is not empty, and {flag} takes a folder of its own: give a new one"
        )
    check_writable(folder)


def check_writable(folder: Path) -> None:
    """Refuse a folder that neither takes new files nor can be made."""
    nearest = next(p for p in (folder, *folder.absolute().parents) if p.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest} is not a folder that can be written to: choose another place")
