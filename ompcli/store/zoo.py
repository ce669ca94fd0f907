"""The zoo's entries. Listing them needs neither torch nor the network."""

import os
from pathlib import Path

from pydantic import ValidationError

from ompcli.core.entries import ZooEntry, ZooList
from ompcli.core.errors import InputError, did_you_mean
from ompcli.core.files import cache_folder
from ompcli.core.progress import Progress, silent

CONFIG, WEIGHTS, CARD = "config.json", "model.safetensors", "README.md"
ENTRY = "entry.json"
DEFAULT_MODEL = "sample-omp-c"


def zoo_folders() -> dict[str, Path]:
    """Return each entry's folder by its name: ours, then those under OMPCLI_ZOO, then imports."""
    package = Path(__file__).parents[1]
    # A wheel carries the zoo inside the package; a checkout has it beside.
    ours = package / "_zoo" if (package / "_zoo").is_dir() else package.parent / "zoo"
    theirs = [
        Path(root).expanduser()
        for root in os.environ.get("OMPCLI_ZOO", "").split(os.pathsep)
        if root
    ]
    folders: dict[str, Path] = {}
    for root in (ours, *theirs, pulled_folder("")):
        for file in sorted(root.glob(f"*/{ENTRY}")):
            folders.setdefault(file.parent.name, file.parent)
    return folders


def pulled_folder(name: str) -> Path:
    """Return where an entry is kept once it has been converted."""
    return cache_folder() / "zoo" / name


def zoo_list(*, progress: Progress = silent) -> ZooList:
    """Return every entry of the zoo."""
    return ZooList(models=[_read(folder) for folder in zoo_folders().values()])


def zoo_show(name: str, *, progress: Progress = silent) -> ZooEntry:
    """Return one entry: its recipe, size, licence, and reported and measured figures."""
    folders = zoo_folders()
    if name not in folders:
        raise InputError(
            f"the zoo has no '{name}': {did_you_mean(name, folders)}See ompcli zoo list"
        )
    return _read(folders[name])


def _read(folder: Path) -> ZooEntry:
    try:
        entry = ZooEntry.model_validate_json((folder / ENTRY).read_bytes())
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"])) or "form"
        raise InputError(f"{folder / ENTRY} has a bad {where}: {fault['msg']}") from None
    pulled = pulled_folder(folder.name)
    found = {"bundled": folder != pulled and (folder / WEIGHTS).is_file()}
    return entry.model_copy(
        update=found | {"name": folder.name, "cached": (pulled / CONFIG).is_file()}
    )
