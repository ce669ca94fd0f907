"""Which image files a model was trained on, known by their content, and which are held out."""

import base64
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ompcli.core.errors import InputError
from ompcli.core.specs import TrainingFiles
from ompcli.data.listing import ImageFile, mentioned_split, split_kind
from ompcli.data.split import Split

_TEST_SHARE = 0.2
_DIGEST_BYTES = 6
_MOST_RECORDED = 500_000
"""Their digests take 4 MB, which is half of what a config may."""


def file_digests(files: Iterable[ImageFile]) -> Iterator[bytes]:
    for file in files:
        try:
            yield digest_of(file.read_bytes())
        except OSError as error:
            raise InputError(f"cannot read {file} ({error.strerror}): mend or remove it") from None


def digest_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:_DIGEST_BYTES]


def split_digests(split: Split) -> Iterable[bytes]:
    """Return the digests of a split's images, unless they are arrays with a test part apart."""
    if split.row_digests:
        return [split.row_digests[row] for row in split.index.tolist()]
    return file_digests(split.taken_files())


def record_files(trained: Iterable[bytes], earlier: TrainingFiles | None = None) -> TrainingFiles:
    """Return the record of these digests, and of what the first weights were trained on."""
    earlier = earlier or TrainingFiles()
    digests = sorted(_recorded(earlier).union(trained))
    if len(digests) > _MOST_RECORDED:
        return TrainingFiles(complete=False)
    packed = base64.b64encode(b"".join(digests)).decode()
    return TrainingFiles(digests=packed, complete=earlier.complete)


def training_rows(images: Iterable[bytes], records: Sequence[TrainingFiles] = ()) -> list[int]:
    """Return, by their digests, the images that models were trained on or training would take."""
    digests, known = list(images), set().union(*map(_recorded, records))
    rows = [row for row, digest in enumerate(digests) if digest in known]
    return rows or [row for row, digest in enumerate(digests) if not _is_held_out(digest)]


def unseen_rows(
    root: Path, digests: Iterable[bytes], count: int, records: Sequence[TrainingFiles]
) -> tuple[list[int], dict[str, int]]:
    """Return the files that no model was trained on, and how many others there are, by reason."""
    known = set().union(*map(_recorded, records))
    # Without a full record, any file that training would take may have been taken.
    place, tests = root.resolve(), ("test", "val")
    kind = split_kind(place.name) if place.is_dir() else mentioned_split(place.stem)
    unsure = not all(record.complete for record in records) and kind not in tests
    taken_whole = (
        place.is_dir()
        and kind == "train"
        and any(split_kind(beside.name) in tests for beside in place.parent.iterdir())
    )
    if not (known or unsure):
        return list(range(count)), {}
    who = "the model" if len(records) == 1 else "one of the models"
    rows, left_out = [], Counter[str]()
    for row, digest in enumerate(digests):
        if digest in known:
            left_out[f"{who} was trained on"] += 1
        elif unsure and (taken_whole or not _is_held_out(digest)):
            reason = "as it has no record of its training files; under test/, all are scored"
            left_out[f"{who} may have been trained on, {reason}"] += 1
        else:
            rows.append(row)
    if not rows:
        was = "may have been" if unsure else "was"
        raise InputError(
            f"{root} has no test images, as {who} {was} trained on all {count:,}: add others, "
            "or score these with --split train"
        )
    return rows, dict(left_out)


def _recorded(record: TrainingFiles) -> set[bytes]:
    packed = base64.b64decode(record.digests)
    return {packed[at : at + _DIGEST_BYTES] for at in range(0, len(packed), _DIGEST_BYTES)}


def _is_held_out(digest: bytes) -> bool:
    # By content, so that adding or renaming photos never moves one between the parts.
    return digest[0] < 256 * _TEST_SHARE
