"""The files that --save-adv and --save-png ask for."""

import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ompcli.core.errors import InputError
from ompcli.core.files import check_writable, output_path, replacing
from ompcli.core.outputs import Guard, visible_files
from ompcli.core.radius import format_radius
from ompcli.core.results import path_suffix
from ompcli.core.specs import AttackSpec
from ompcli.data.classes import folder_names
from ompcli.data.photos import OWN_PNG, is_own_png
from ompcli.data.split import Split
from ompcli.evaluation.runner import Outcome

_ARRAYS = ("x_adv", "y", "index")


class ImageFiles:
    """Checks the names before any work is done, and writes the files after it."""

    def __init__(self, arrays: str | Path | None, pictures: str | Path | None) -> None:
        self._arrays = None if arrays is None else output_path(arrays, ".npz")
        self._pictures = None if pictures is None else Path(pictures).expanduser()
        self.wanted = bool(self._arrays or self._pictures)
        if self._pictures:
            check_writable(self._pictures)

    def check(
        self,
        guard: Guard,
        split: Split,
        specs: Sequence[AttackSpec],
        paths: Sequence[int | str | None],
    ) -> None:
        """Check the places of every row's images. There is a row for each attack and path."""
        suffixes = _suffixes([(spec, path) for spec in specs for path in paths])
        if self.wanted and len(set(suffixes)) < len(suffixes):
            raise InputError(
                "two radii are so close that their images would share a file: drop one"
            )
        if self._arrays:
            guard.check_not_input(self._arrays, "--save-adv")  # Even where suffixes would save it.
            for suffix in suffixes:
                guard.check_file(_suffixed(self._arrays, suffix), "--save-adv", _is_own_arrays)
        if not self._pictures:
            return
        filled = [self._pictures / suffix.removeprefix("-") / "test" for suffix in suffixes]
        guard.check_folder(self._pictures, "--save-png", _is_own_picture, filled)
        levels = (255 * chunk.images() for chunk in split.chunks(256))
        if split.shape[0] not in (1, 3) or any((x - x.round()).abs().max() > 1e-3 for x in levels):
            raise InputError(f"{split.name} is not of 8-bit grey or colour images: use --save-adv")

    def write(self, outcomes: Sequence[Outcome], classes: tuple[str, ...]) -> list[Path]:
        """Write the files. Folders are named for the model's `classes`, so that it reads them."""
        files = []
        if self._pictures:
            _remove_own_pictures(self._pictures)
        suffixes = _suffixes([(outcome.row, outcome.row.path) for outcome in outcomes])
        for outcome, suffix in zip(outcomes, suffixes, strict=True):
            split = outcome.split
            if outcome.images is None:
                continue
            if self._arrays:
                files.append(_suffixed(self._arrays, suffix))
                labels, index = split.labels.numpy(), split.index.numpy()
                with replacing(files[-1]) as scratch, scratch.open("wb") as stream:
                    np.savez(stream, x_adv=outcome.images.numpy(), y=labels, index=index)
            if self._pictures:
                files.append(self._pictures / suffix.removeprefix("-"))
                _write_pictures(files[-1] / "test", outcome.images, replace(split, classes=classes))
        return files


def _write_pictures(root: Path, images: torch.Tensor, split: Split) -> None:
    """Write class folders, which --data reads again."""
    names, mark = folder_names(split.classes), PngInfo()
    for key, text in OWN_PNG.items():
        mark.add_text(key, text)
    for image, label, index in zip(
        images, split.labels.tolist(), split.index.tolist(), strict=True
    ):
        (folder := root / names[label]).mkdir(parents=True, exist_ok=True)
        pixels = (255 * image).round().byte().permute(1, 2, 0).squeeze(2)
        Image.fromarray(pixels.numpy()).save(folder / f"{index:06}.png", pnginfo=mark)


def _remove_own_pictures(root: Path) -> None:
    """Remove an earlier command's images, which would be read back among the new ones."""
    files = list(filter(_is_own_picture, visible_files(root)))
    for file in files:
        file.unlink()
    folders = {root / folder for file in files for folder in file.relative_to(root).parents[:-1]}
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):  # It holds something else too.
            folder.rmdir()


def _is_own_picture(file: Path) -> bool:
    with (
        suppress(OSError, Image.DecompressionBombError),
        Image.open(file, formats=["PNG"]) as image,
    ):
        return is_own_png(image)
    return False


def _is_own_arrays(file: Path) -> bool:
    """Whether it holds the arrays that --save-adv writes, in their order, and nothing else."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        return archive.namelist() == [f"{name}.npy" for name in _ARRAYS]
    return False


def _suffixed(file: Path, suffix: str) -> Path:
    return file.with_stem(file.stem + suffix)


def _suffixes(rows: Sequence[tuple[AttackSpec, int | str | None]]) -> list[str]:
    """Return what sets each row's name apart. A single row needs nothing."""
    if len(rows) == 1:
        return [""]
    several_norms = len({spec.norm for spec, _ in rows}) > 1
    return [
        f"-{spec.attack}{f'-{spec.norm}' if several_norms else ''}"
        f"-{format_radius(spec.eps).replace('/', '_')}{path_suffix(path)}"
        for spec, path in rows
    ]
