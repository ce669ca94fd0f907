"""Which image files a model was trained on, known by their content, and which are held out."""

import base64
import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from ompcli.core.errors import InputError
from ompcli.core.specs import TrainingFiles
from ompcli.data.folders import split_kind

_TEST_SHARE = 0.2
_DIGEST_BYTES = 6
_MOST_RECORDED = 500_000
"""Their digests take 4 MB, which is half of what a config may."""


def record_files(files: Iterable[Path], earlier: TrainingFiles | None = None) -> TrainingFiles:
    """Return the record of these files, and of those that the first weights were trained on."""
    earlier = earlier or TrainingFiles()
    digests = sorted(_recorded(earlier).union(map(_digest, files)))
    if len(digests) > _MOST_RECORDED:
        return TrainingFiles(complete=False)
    packed = base64.b64encode(b"".join(digests)).decode()
    return TrainingFiles(digests=packed, complete=earlier.complete)


def training_rows(files: Sequence[Path], records: Sequence[TrainingFiles] = ()) -> list[int]:
    """Return the files that models were trained on, or else those that training would take."""
    digests, known = [_digest(file) for file in files], set().union(*map(_recorded, records))
    rows = [row for row, digest in enumerate(digests) if digest in known]
    return rows or [row for row, digest in enumerate(digests) if not _is_held_out(digest)]


def unseen_rows(
    root: Path, files: Sequence[Path], records: Sequence[TrainingFiles]
) -> tuple[list[int], dict[str, int]]:
    """Return the files that no model was trained on, and how many others there are, by reason."""
    known = set().union(*map(_recorded, records))
    # Without a full record, any file that training would take may have been taken.
    place, tests = root.resolve(), ("test", "val")
    unsure = not all(record.complete for record in records) and split_kind(place.name) not in tests
    taken_whole = split_kind(place.name) == "train" and any(
        split_kind(beside.name) in tests for beside in place.parent.iterdir()
    )
    if not (known or unsure):
        return list(range(len(files))), {}
    who = "the model" if len(records) == 1 else "one of the models"
    rows, left_out = [], Counter[str]()
    for row, digest in enumerate(map(_digest, files)):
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
            f"{root} has no test images, as {who} {was} trained on all {len(files):,}: add others, "
            "or score these with --split train"
        )
    return rows, dict(left_out)


def _digest(file: Path) -> bytes:
    try:
        with file.open("rb", buffering=0) as stream:
            return hashlib.sha256(stream.read()).digest()[:_DIGEST_BYTES]
    except OSError as error:
        raise InputError(f"cannot read {file} ({error.strerror}): mend or remove it") from None


def _recorded(record: TrainingFiles) -> set[bytes]:
    packed = base64.b64decode(record.digests)
    return {packed[at : at + _DIGEST_BYTES] for at in range(0, len(packed), _DIGEST_BYTES)}


def _is_held_out(digest: bytes) -> bool:
    # By content, so that adding or renaming photos never moves one between the parts.
    return digest[0] < 256 * _TEST_SHARE
