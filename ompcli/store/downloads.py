"""Scratch space for downloads, and clearing up after a command that was killed during one."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ompcli.core.files import cache_folder, cache_lock, remove_leftovers
from ompcli.store.zoo import pulled_folder


@contextmanager
def downloading(name: str) -> Iterator[Path]:
    """Lock a zoo entry or a folder of the Hub's cache, and yield an empty scratch folder.

    A scratch folder whose lock is free shows that its command was killed, so each call first
    removes what such commands left.
    """
    downloads = cache_folder() / "downloads"
    for abandoned in downloads.glob("*"):
        # A lock that is taken raises an OSError too.
        with suppress(OSError), cache_lock(abandoned.name).acquire(blocking=False):
            _clear(abandoned)
    with cache_lock(name):
        (scratch := downloads / name).mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _clear(scratch: Path) -> None:
    from huggingface_hub import constants  # Slow to import.

    hub = Path(constants.HF_HUB_CACHE)
    for part in (hub / scratch.name).glob("blobs/*.incomplete"):
        # Another program that is fetching the same file holds the client's own lock.
        lock = hub / ".locks" / scratch.name / f"{part.name.partition('.')[0]}.lock"
        with FileLock(lock).acquire(blocking=False):
            part.unlink()
    remove_leftovers(pulled_folder(scratch.name))
    shutil.rmtree(scratch)
