"""The files that --save-adv and --save-png ask for."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ompcli.core.errors import InputError
from ompcli.core.files import check_new_folder, output_path, replacing
from ompcli.core.radius import format_radius
from ompcli.core.results import Row, path_suffix
from ompcli.data.split import Split
from ompcli.evaluation.runner import Outcome


class ImageFiles:
    """Checks the names before any work is done, and writes the files after it."""

    def __init__(self, arrays: str | Path | None, pictures: str | Path | None) -> None:
        self._arrays = None if arrays is None else output_path(arrays, ".npz")
        self._pictures = None if pictures is None else Path(pictures).expanduser()
        self.wanted = bool(self._arrays or self._pictures)
        if self._pictures:
            check_new_folder(self._pictures, "--save-png")

    def check(self, split: Split, sources: Sequence[str | Path | None]) -> None:
        file = self._arrays
        if file and file.resolve() in [Path(s).expanduser().resolve() for s in sources if s]:
            raise InputError(f"--save-adv would overwrite the data in {file}: choose another name")
        if not self._pictures:
            return
        levels = (255 * chunk.images() for chunk in split.chunks(256))
        if split.shape[0] not in (1, 3) or any((x - x.round()).abs().max() > 1e-3 for x in levels):
            raise InputError(f"{split.name} is not of 8-bit grey or colour images: use --save-adv")

    def write(self, outcomes: Sequence[Outcome], split: Split) -> list[Path]:
        files = []
        for outcome in outcomes:
            if outcome.images is None:
                continue
            suffix = _suffix(outcome.row) * (len(outcomes) > 1)
            if self._arrays:
                files.append(self._arrays.with_stem(self._arrays.stem + suffix))
                labels, index = split.labels.numpy(), split.index.numpy()
                with replacing(files[-1]) as scratch, scratch.open("wb") as stream:
                    np.savez(stream, x_adv=outcome.images.numpy(), y=labels, index=index)
            if self._pictures:
                files.append(self._pictures / suffix.removeprefix("-"))
                _write_pictures(files[-1] / "test", outcome.images, split)
        return files


def _write_pictures(root: Path, images: torch.Tensor, split: Split) -> None:
    """Write class folders, which --data reads again."""
    for image, label, index in zip(
        images, split.labels.tolist(), split.index.tolist(), strict=True
    ):
        folder = root / re.sub(r'^\.|[/\\:*?"<>|\0]', "_", split.classes[label])
        folder.mkdir(parents=True, exist_ok=True)
        pixels = (255 * image).round().byte().permute(1, 2, 0).squeeze(2)
        Image.fromarray(pixels.numpy()).save(folder / f"{index:06}.png")


def _suffix(row: Row) -> str:
    return f"-{row.attack}-{format_radius(row.eps).replace('/', '_')}{path_suffix(row.path)}"
