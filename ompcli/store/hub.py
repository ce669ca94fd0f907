"""Model folders on the Hugging Face Hub, through its own client and cache."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ompcli.core.errors import InputError, OmpError, first_line
from ompcli.core.files import cache_folder, write_text
from ompcli.store.downloads import downloading
from ompcli.store.folder import load_folder, read_config
from ompcli.store.weights import check_not_text, file_hashes
from ompcli.store.zoo import CARD, CONFIG, WEIGHTS

SCHEME = "hf://"


def parse_repository(reference: str) -> tuple[str, str | None]:
    """Return the repository and the revision of [hf://]owner/repo[@revision]."""
    match = re.fullmatch(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*)/?(?:@([\w./-]+))?", reference)
    if not match or ".." in reference:
        raise InputError(
            f"cannot read the repository '{reference}': write hf://owner/repo[@revision]"
        )
    return match[1], match[2]


def fetch_folder(reference: str, sha256: str | None = None) -> Path:
    """Return a repository's model folder in the Hub's cache. A failure adds nothing to it."""
    from huggingface_hub import constants, errors  # Slow to import.

    repository, revision = parse_repository(reference)
    name = SCHEME + reference.removeprefix(SCHEME)
    cached = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    with downloading(cached.name), _undone_on_failure(cached), explained(name):
        folder = _fetch_file(repository, CONFIG, revision).parent
        read_config(folder, name)  # Before the weights of a model that is not ours are fetched.
        weights = _fetch_file(repository, WEIGHTS, folder.name)
        if sha256 and file_hashes(weights)["sha256"] != sha256:
            raise OmpError(f"the weights of {name} have the wrong hash, and were not kept")
        load_folder(folder, name)
        with suppress(errors.EntryNotFoundError):
            _fetch_file(repository, CARD, folder.name)
    return folder


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn the client's errors into ours."""
    from huggingface_hub import errors

    try:
        yield
    except OmpError:
        raise
    except errors.GatedRepoError:
        raise InputError(
            f"{name} is gated: ask for access on its page, then hf auth login"
        ) from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"{name} does not exist, or is private: check the name, or log in with hf auth login"
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{name} has no such revision: name a branch, a tag or a commit") from None
    except errors.HFValidationError as error:
        raise InputError(f"{name} is no repository name: {first_line(error)}") from None
    except errors.LocalEntryNotFoundError as error:
        reason = first_line(error.__cause__ or error)
        raise OmpError(f"{name} is not cached, and the Hub cannot be reached ({reason})") from None
    except errors.EntryNotFoundError:
        raise InputError(f"{name} is not an ompcli model: it lacks {CONFIG} or {WEIGHTS}") from None
    except Exception as error:  # The client passes on those of its HTTP library.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (409, 412):
            raise OmpError(f"{name} was changed during the push: run the command again") from None
        if status in (401, 403):
            raise InputError(
                f"the Hub refuses you access to {name}: log in with hf auth login, "
                "with a token that allows it"
            ) from None
        raise OmpError(
            f"the connection for {name} failed ({first_line(error)}): try again"
        ) from None


def _fetch_file(repository: str, filename: str, revision: str | None) -> Path:
    """Return a file in the Hub's cache. One that lacks the Hub's hash for it is fetched again."""
    from huggingface_hub import constants, hf_hub_download

    file = Path(hf_hub_download(repository, filename, revision=revision))
    expected = _expected_hash(repository, file)
    if expected is None or expected in file_hashes(file).values():
        return file
    name = f"{SCHEME}{repository}/{filename}"
    if constants.HF_HUB_OFFLINE:
        raise OmpError(f"the cached {name} is damaged: unset HF_HUB_OFFLINE, to fetch it again")
    file.unlink()  # Without symlinks, some releases of the client never replace a cached file.
    hf_hub_download(repository, filename, revision=file.parent.name, force_download=True)
    if expected not in file_hashes(file).values():
        if filename == WEIGHTS:
            check_not_text(file, name)
        raise OmpError(f"{name} has the wrong hash, and was not kept: try again")
    return file


def _expected_hash(repository: str, file: Path) -> str | None:
    """Return the Hub's hash of a cached file, or None if that cannot be learnt.

    The cache links to a blob that is named after it. Without symlinks the cache does not keep
    it, so the Hub is asked once and its answer is kept for use offline.
    """
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    commit, given = file.parent.name, ""
    kept = cache_folder() / "hub-hashes" / repository / commit / file.name
    if file.is_symlink():
        given = file.readlink().name
    elif kept.is_file():
        given = kept.read_text(encoding="utf-8")
    else:
        with suppress(Exception):  # A cached model needs no network, whatever the client raises.
            url = hf_hub_url(repository, file.name, revision=commit)
            write_text(kept, given := get_hf_file_metadata(url).etag or "")
    return given if re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", given) else None


@contextmanager
def _undone_on_failure(cached: Path) -> Iterator[None]:
    def contents() -> set[Path]:
        return {cached, *cached.rglob("*")} if cached.exists() else set()

    before = contents()
    # A branch must go on pointing at the last commit that worked.
    branches = {file: file.read_bytes() for file in cached.glob("refs/**/*") if file.is_file()}
    try:
        yield
    except BaseException:
        with suppress(OSError):
            for path in sorted(contents() - before, reverse=True):
                (os.rmdir if path.is_dir() else os.unlink)(path)
            for file, commit in branches.items():
                file.write_bytes(commit)
        raise
