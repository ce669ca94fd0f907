"""What an output may replace: never an input, and another program's file only when asked."""

import codecs
import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path

from ompcli.core.errors import InputError

Recogniser = Callable[[Path], bool]
"""Whether a file is ompcli's own output, of the kind that is about to be written."""

_END = 2**16
PER_IMAGE_COLUMNS = ("index", "file", "label", "clean_prediction", "adversarial_prediction")
"""The first columns that --per-image writes."""


class Guard:
    """Checks the places of a command's outputs against its inputs, which are files and folders."""

    def __init__(self, inputs: Iterable[Path], overwrite: bool) -> None:
        self._given, self._overwrite = inputs, overwrite

    @cached_property
    def _inputs(self) -> list[Path]:
        """Listed only when an output needs it, as a table may name many files."""
        return [path for path in dict.fromkeys(self._given) if path.exists()]

    def check_file(self, file: Path, flag: str, is_own: Recogniser) -> None:
        # In a class folder, or a flat one, a picture would be read as one of the images.
        if file.suffix.lower() == ".png" and self._is_in_data(
            file.parent, root_too=not any(file.parent.glob("[!.]*/"))
        ):
            raise InputError(f"{flag} would write {file} into the data: choose another place")
        if not file.exists():
            return
        own = file.is_file() and is_own(file)
        self.check_not_input(file, flag, inside_too=not own)
        if file.is_dir():
            raise InputError(f"{flag} would write {file}, which is a folder: choose another name")
        if not (own or self._overwrite or (file.is_file() and file.stat().st_size == 0)):
            raise InputError(
                f"{file} exists, and is not known as an output of {flag}: choose another name, "
                "or add --overwrite"
            )

    def check_not_input(self, file: Path, flag: str, *, inside_too: bool = False) -> None:
        if file.exists() and (
            any(map(file.samefile, self._inputs))
            or (inside_too and _identity(file) in self._inside)
        ):
            raise InputError(f"{flag} would overwrite {file}, an input: choose another name")

    def check_folder(
        self, folder: Path, flag: str, is_own: Recogniser, filled: Iterable[Path]
    ) -> None:
        """Check a folder whose earlier output is replaced. Its `filled` parts hold nothing else."""
        filled, files = list(filled), visible_files(folder)
        inputs = self._inside | set(map(_identity, self._inputs))
        if any(self._is_in_data(place, root_too=True) for place in (folder, *filled)):
            raise InputError(f"{flag} would write into the data: give a folder outside it")
        if any(is_own(file) and _identity(file) in inputs for file in files):
            raise InputError(f"{flag} would overwrite the data in {folder}: give a new folder")
        for file in files:
            in_the_way = any(file.is_relative_to(p) or p.is_relative_to(file) for p in filled)
            if (in_the_way or not self._overwrite) and not is_own(file):
                raise InputError(
                    f"{folder} is not empty, and {file.name} there is not known as an output of "
                    f"{flag}: give a new folder{'' if in_the_way else ', or add --overwrite'}"
                )

    def _is_in_data(self, folder: Path, *, root_too: bool) -> bool:
        place = folder.resolve()
        if not root_too and place.exists() and any(map(place.samefile, self._inputs)):
            return False
        folders = self._inside | {_identity(path) for path in self._inputs if path.is_dir()}
        return any(each.exists() and _identity(each) in folders for each in (place, *place.parents))

    @cached_property
    def _inside(self) -> set[tuple[int, int]]:
        """What the input folders hold, and what their links lead to."""
        found: set[tuple[int, int]] = set()
        for root in self._inputs:
            for folder, inner, files in os.walk(root, followlinks=True):
                inner[:] = [name for name in inner if _identity(Path(folder, name)) not in found]
                paths = (Path(folder, name) for name in (*inner, *files))
                found.update(_identity(path) for path in paths if path.exists())
        return found


def visible_files(folder: Path) -> list[Path]:
    """Return the files under a folder that are not hidden. A link counts as a file."""

    def walk(place: Path) -> Iterator[Path]:
        for path in sorted(place.glob("[!.]*")):
            yield from walk(path) if path.is_dir() and not path.is_symlink() else [path]

    return list(walk(folder))


def is_per_image_table(file: Path) -> bool:
    start = file_ends(file).removeprefix(codecs.BOM_UTF8)
    return start.startswith(",".join(PER_IMAGE_COLUMNS).encode())


def file_ends(file: Path) -> bytes:
    """Return the beginning and the end of a file, where formats keep their metadata."""
    with file.open("rb") as stream:
        start = stream.read(_END)
        stream.seek(max(0, file.stat().st_size - _END))
        return start + stream.read()


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
