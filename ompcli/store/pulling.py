"""Getting a zoo entry's weights onto this machine."""

import os
import re
import urllib.request
from http.client import HTTPException
from pathlib import Path

from ompcli.core.entries import Pulled, Source, ZooEntry
from ompcli.core.errors import InputError, OmpError, first_line
from ompcli.core.files import cache_lock, write_text
from ompcli.core.progress import Advance, Note, Progress, silent
from ompcli.defences import method_of
from ompcli.store.authors import load_checkpoint
from ompcli.store.card import model_card
from ompcli.store.downloads import downloading
from ompcli.store.folder import load_folder, save_folder
from ompcli.store.hub import SCHEME, fetch_folder
from ompcli.store.weights import check_not_text, file_hashes
from ompcli.store.zoo import CONFIG, ENTRY, pulled_folder, zoo_folders, zoo_list, zoo_show

_LARGEST_DOWNLOAD = 2**31


def zoo_pull(name: str, *, progress: Progress = silent) -> Pulled:
    """Fetch a zoo entry, or hf://owner/repo[@revision], into the cache, and check it.

    With OMPCLI_ZOO_OWNER set, a name that has no weights or source here is that account's
    repository.
    """
    owner = os.environ.get("OMPCLI_ZOO_OWNER")
    if name.startswith(SCHEME):
        return Pulled(name=name, folder=fetch_folder(name))
    if owner and name not in zoo_folders():
        return Pulled(name=name, folder=fetch_folder(f"{owner}/{name}"))
    entry = zoo_show(name)
    source = entry.source
    if entry.bundled:
        folder = zoo_folders()[name]
    elif source and source.hub:
        folder = fetch_folder(source.hub, source.sha256)
    elif source:
        folder = _converted(entry, source, progress)
    elif entry.cached:
        folder = pulled_folder(name)
    elif owner:
        folder = fetch_folder(f"{owner}/{name}")
    else:
        raise InputError(f"the weights of {name} are not published: train them with {entry.recipe}")
    return Pulled(name=name, folder=folder)


def zoo_import(file: str | Path, *, name: str | None = None, progress: Progress = silent) -> Pulled:
    """Convert a checkpoint in the OMP authors' layout, and keep it in the cache.

    One of their published files is known by its hash, and becomes its zoo entry. Any other gets
    `name`, by default the file's own.
    """
    file = Path(file).expanduser()
    if not file.is_file():
        raise InputError(f"there is no file at '{file}': name one of the OMP authors' .pth files")
    check_not_text(file)
    published = [(e, e.source) for e in zoo_list().models if e.source and e.source.url]
    hashes = file_hashes(file)
    for entry, source in published:
        if not name and _matches(source, hashes):
            with cache_lock(entry.name):
                return Pulled(name=entry.name, folder=_convert(file, entry))
    config, net = load_checkpoint(file)
    if not name and any(str(source.url).endswith(f"/{file.name}") for _, source in published):
        raise InputError(
            f"{file} does not have the hash of the authors' file of that name: fetch it again, "
            "or keep it under another --name"
        )
    name = name or re.sub(r"[^\w.-]+", "-", file.stem).strip(".-")
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise InputError(f"'{name}' cannot name an entry: use letters, digits, - and _")
    entry = ZooEntry(
        arch=config.arch,
        defence=method_of(config),
        paths=net.paths if net.has_paths else None,
        data=config.data,
        licence="none stated",
        recipe=f"imported from a file with SHA-256 {hashes['sha256']}",
        bytes=file.stat().st_size,
    )
    with cache_lock(name):
        if name in zoo_folders() and zoo_show(name).recipe != entry.recipe:
            raise InputError(f"the zoo already has another {name}: give a new --name")
        folder = _convert(file, entry.model_copy(update={"name": name}))
        write_text(folder / ENTRY, entry.model_dump_json(indent=2, exclude_defaults=True))
    return Pulled(name=name, folder=folder)


def _converted(entry: ZooEntry, source: Source, progress: Progress) -> Path:
    folder = pulled_folder(entry.name)
    with downloading(entry.name) as scratch:
        if (folder / CONFIG).is_file():
            try:
                load_folder(folder)
                return folder
            except InputError:
                progress(Note(f"The cached {entry.name} is damaged, and is fetched again"))
        url = str(source.url)
        if mirror := os.environ.get("OMPCLI_MIRROR"):
            url = f"{mirror.rstrip('/')}/{url.rpartition('/')[2]}"
        _download(url, file := scratch / "download.pth", progress)
        check_not_text(file, url)
        if not _matches(source, file_hashes(file)):
            raise OmpError(f"{url} has the wrong hash, and was not kept: try again")
        return _convert(file, entry)


def _download(url: str, file: Path, progress: Progress) -> None:
    if not url.startswith(("https://", "http://")):
        raise InputError(f"{url} is no web address: for a local file, use ompcli zoo import")
    try:
        with urllib.request.urlopen(url, timeout=60) as response, file.open("wb") as stream:
            total = response.length
            while stream.tell() < _LARGEST_DOWNLOAD and (chunk := response.read(2**20)):
                stream.write(chunk)
                progress(Advance("downloading", stream.tell(), total or _LARGEST_DOWNLOAD))
            if response.length:
                raise ConnectionError(f"it ended after {stream.tell():,} of {total:,} bytes")
    except (OSError, HTTPException) as error:
        raise OmpError(
            f"the download of {url} failed ({first_line(error)}): try again, or fetch it "
            "elsewhere and use ompcli zoo import"
        ) from None


def _matches(source: Source, hashes: dict[str, str]) -> bool:
    pinned = source.model_dump(include=set(hashes), exclude_none=True)
    return bool(pinned) and pinned.items() <= hashes.items()


def _convert(file: Path, entry: ZooEntry) -> Path:
    config, net = load_checkpoint(file)
    save_folder(pulled_folder(entry.name), config, net, model_card(config, entry.measured))
    return pulled_folder(entry.name)
