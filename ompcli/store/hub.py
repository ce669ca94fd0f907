"""Model folders on the Hugging Face Hub, through its own client and cache."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ompcli.core.errors import InputError, OmpError, first_line
from ompcli.core.files import cache_lock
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
    from huggingface_hub import constants, errors, hf_hub_download  # Slow to import.

    repository, revision = parse_repository(reference)
    name = SCHEME + reference.removeprefix(SCHEME)
    cached = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    with cache_lock(cached.name), _undone_on_failure(cached), explained(name):
        folder = Path(hf_hub_download(repository, CONFIG, revision=revision)).parent
        read_config(folder, name)  # Before the weights of a model that is not ours are fetched.
        commit, weights = folder.name, folder / WEIGHTS
        damaged = weights.is_file() and not _is_whole(weights, None)
        hf_hub_download(repository, WEIGHTS, revision=commit, force_download=damaged)
        check_not_text(weights, f"{name}/{WEIGHTS}")
        if not _is_whole(weights, sha256):
            raise OmpError(f"the weights of {name} have the wrong hash, and were not kept")
        load_folder(folder, name)
        with suppress(errors.EntryNotFoundError):
            hf_hub_download(repository, CARD, revision=commit)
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
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            raise InputError(
                f"the Hub refuses you access to {name}: log in with hf auth login, "
                "with a token that allows it"
            ) from None
        raise OmpError(
            f"the connection for {name} failed ({first_line(error)}): try again"
        ) from None


def _is_whole(weights: Path, sha256: str | None) -> bool:
    # The cache links to a blob that is named after the hash which the Hub gave.
    given = weights.readlink().name if weights.is_symlink() else ""
    wanted = {sha256, given if re.fullmatch(r"[0-9a-f]{64}", given) else None} - {None}
    return wanted <= {file_hashes(weights)["sha256"]}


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
