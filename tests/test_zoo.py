import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, constants, file_download

import ompcli
from helpers import NETWORK, OMP, SLOW, WCA
from loopback import Hub
from ompcli.store.zoo import zoo_folders

ENTRIES = ompcli.zoo_list().models
BUNDLED = [entry for entry in ENTRIES if entry.bundled]
NAME, FILE = "authors-resnet20", "CIFAR10-resnet20.pth"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The real client, pointed at loopback and at an empty cache."""
    server = Hub()
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / ".hub"),
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_OFFLINE": False,
        "HF_TOKEN_PATH": str(tmp_path / "no-token"),
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    monkeypatch.setenv("HF_TOKEN", "owner")
    monkeypatch.setenv("OMPCLI_MIRROR", f"{server.url}/files")
    yield server
    server.shutdown()
    server.server_close()


def cached_files():
    return [
        p for root in (".hub", ".cache/zoo") for p in Path(root).glob("[!.]*/**/*") if p.is_file()
    ]


def clean_accuracy(model):
    return ompcli.attack(model, fgsm=0, path=0, limit=50).results[0].clean_accuracy


def test_the_list_and_an_entry(cli):
    models = {model["name"]: model for model in cli("zoo list --json").json["models"]}
    assert sum(name.startswith("authors-") for name in models) == 22
    wanted = {"arch": "resnet20", "paths": 10, "data": "sample", "bundled": True}
    assert models[OMP].items() >= wanted.items()
    assert all(f["command"] and f["n"] for model in models.values() for f in model["measured"])
    said = cli("zoo show authors-vgg16-omp-c-adv").out
    assert "50.60%" in said.partition("Reported by the paper")[2]
    assert "none stated" in said


def test_the_bundled_models_fit_in_16_mb():
    assert (
        sum(f.stat().st_size for folder in zoo_folders().values() for f in folder.iterdir()) < 16e6
    )


def test_the_authors_entries_are_pinned_as_published(authors):
    published = json.loads((authors / "files.json").read_text())
    sources = {e.source.url.rpartition("/")[2]: e.source for e in ENTRIES if e.source}
    for file in published["files"]:
        source = sources[file["file"]]
        assert published["commit"] in source.url
        assert (source.git_blob_sha1, source.sha256) == (file["git_blob_sha1"], file.get("sha256"))


@pytest.mark.parametrize("entry", BUNDLED, ids=lambda entry: entry.name)
@pytest.mark.parametrize("attack", ["clean", "pgd", pytest.param("audit", marks=SLOW)])
def test_a_slice_of_an_entrys_figures(entry, attack, cli, request):
    """test_verdicts.py holds the audit of bundled models to AutoAttack's verdicts in every run."""
    if entry.data == "cifar10":
        request.getfixturevalue("cifar")
    (figure,) = (figure for figure in entry.checks if figure.attack == attack)
    (row,) = cli("", *shlex.split(figure.command)[1:], "--json").json["results"]
    found = row["clean_accuracy" if attack == "clean" else "robust_accuracy"]
    # Another machine's rounding may turn one image under attack.
    slack = (0.3 if attack == "clean" else 1.1) / figure.n
    assert found == pytest.approx(figure.accuracy, abs=slack)


def test_push_pull_and_attack(hub, cli, tiny, monkeypatch):
    run = ompcli.train(data=tiny, epochs=1).run
    with (run / "README.md").open("a") as card:
        card.write("\nMy own words.\n")
    assert cli("zoo push", run, "me/mine").out.endswith("Pushed hf://me/mine (private)\n")
    files = hub.repos["me/mine"]
    assert (set(files), hub.private["me/mine"]) == (
        {"README.md", "config.json", "model.safetensors"},
        True,
    )
    assert not any(str(tiny.parent).encode() in content for content in files.values())
    card = ModelCard(files["README.md"].decode())
    assert "My own words." in card.text
    assert len(card.data.eval_results) == 3  # clean, PGD and the audit

    Path("entries/theirs").mkdir(parents=True)
    entry = {
        "arch": "resnet20",
        "defence": "plain",
        "source": {"hub": f"me/mine@{hub.commit('me/mine')}"},
    }
    Path("entries/theirs/entry.json").write_text(json.dumps(entry))
    monkeypatch.setenv("OMPCLI_ZOO", "entries")
    assert Path(cli("zoo pull theirs --json").json["folder"], "README.md").is_file()
    rows = [ompcli.attack(m, data=tiny).results[0] for m in (run, "theirs", "hf://me/mine")]
    assert rows[0].robust_accuracy == rows[1].robust_accuracy == rows[2].robust_accuracy


def test_publishing_the_zoo_to_ones_own_account(hub, cli, monkeypatch):
    assert cli("zoo push all me --public").status == 0
    assert hub.private == {f"me/{entry.name}": False for entry in BUNDLED}
    assert ModelCard(hub.repos[f"me/{OMP}"]["README.md"].decode()).data.eval_results
    hub.repos["me/extra"] = hub.repos[f"me/{WCA}"]
    monkeypatch.setenv("OMPCLI_ZOO_OWNER", "me")
    assert clean_accuracy("extra") == clean_accuracy(WCA)


@pytest.mark.parametrize("how", ["offline", "down"])
def test_a_cached_model_needs_no_network(hub, how, monkeypatch):
    ompcli.zoo_push(OMP, "me/model")
    ompcli.zoo_pull("hf://me/model")
    if how == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        hub.shutdown()
        hub.server_close()
    assert clean_accuracy("hf://me/model") == clean_accuracy(OMP)
    with pytest.raises(ompcli.OmpError, match="not cached, and the Hub cannot be reached"):
        ompcli.zoo_pull("hf://me/other")


def weights_only(change):
    return lambda name, content: (
        change(content) if name.endswith((".safetensors", ".pth")) else content
    )


FAULTS = {
    "wrong hash": weights_only(lambda content: content[:-1] + bytes([content[-1] ^ 1])),
    "failed": weights_only(lambda content: content[:1000]),
    "an HTML page": weights_only(lambda content: b"<html>".ljust(len(content))),
}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing", "does not exist, or is private"),
        ("private", "does not exist, or is private"),
        ("gated", "is gated"),
        ("revision", "no such revision"),
        ("foreign", "not an ompcli model"),
        ("empty", "not an ompcli model"),
        *((fault, fault) for fault in FAULTS),
    ],
)
def test_a_pull_that_fails_says_why_and_leaves_the_cache_clean(
    fault, message, hub, cli, monkeypatch
):
    ompcli.zoo_push(OMP, "me/model", public=fault != "private")
    monkeypatch.delenv("HF_TOKEN")
    hub.tamper = FAULTS.get(fault, hub.tamper)
    hub.gated = {"me/model"} if fault == "gated" else set()
    if fault == "foreign":
        hub.repos["me/model"]["config.json"] = b'{"architecture": "resnet18"}'
    elif fault == "empty":
        hub.repos["me/model"].clear()
    suffix = {"missing": "-gone", "revision": "@v2"}.get(fault, "")
    status, out, err = cli(f"zoo pull hf://me/model{suffix}")
    assert (status > 0, out) == (True, "")
    assert message in err.splitlines()[-1]
    assert cached_files() == []


def test_a_bad_update_leaves_the_cached_model_usable(hub, monkeypatch):
    ompcli.zoo_push(OMP, "me/model")
    ompcli.zoo_pull("hf://me/model")
    ompcli.zoo_push(WCA, "me/model", overwrite=True)
    hub.tamper = FAULTS["wrong hash"]
    with pytest.raises(ompcli.OmpError, match="wrong hash"):
        ompcli.zoo_pull("hf://me/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert clean_accuracy("hf://me/model") == clean_accuracy(OMP)


def test_a_public_repository_needs_public(hub, cli):
    hub.repos["me/open"], hub.private["me/open"] = {}, False
    for more in ("", "--overwrite"):
        status, _, err = cli(f"zoo push {OMP} me/open {more}")
        assert (status, hub.repos["me/open"], hub.blobs) == (2, {}, {})
        assert "is public: add --public" in err
    assert cli(f"zoo push {OMP} me/open --public --json").json == {
        "models": ["hf://me/open"],
        "visibility": {"hf://me/open": "public"},
    }


def test_a_private_repository_stays_private_and_is_called_so(hub):
    ompcli.zoo_push(OMP, "me/model")
    assert ompcli.zoo_push(OMP, "me/model", public=True).visibility == {"hf://me/model": "private"}
    assert hub.private["me/model"]


@pytest.mark.parametrize(
    ("keeps_ours", "file", "message"),
    [
        (True, "model.safetensors", "a different model"),
        (True, "README.md", "README.md that differs"),
        (True, "config.json", "config.json that differs"),
        (False, "README.md", "other files"),
        (False, "pytorch_model.bin", "other files"),
    ],
)
def test_only_overwrite_replaces_what_others_put_there(keeps_ours, file, message, hub, cli):
    ompcli.zoo_push(OMP, "me/model")
    ours = hub.repos["me/model"]
    theirs = (ours if keeps_ours else {}) | {file: b"theirs"}
    hub.repos["me/model"] = dict(theirs)
    status, _, err = cli(f"zoo push {OMP} me/model")
    assert (status, hub.repos["me/model"]) == (2, theirs)
    assert message in err
    assert cli(f"zoo push {OMP} me/model --overwrite").status == 0
    assert hub.repos["me/model"] == theirs | ours


def test_ones_own_card_can_be_updated(hub):
    shutil.copytree(zoo_folders()[OMP], "mine")
    ompcli.zoo_push("mine", "me/model")
    Path("mine/README.md").write_text("New words.")
    ompcli.zoo_push("mine", "me/model")
    assert b"New words." in hub.repos["me/model"]["README.md"]


def test_push_all_checks_every_repository_first(hub, cli):
    last = f"me/{BUNDLED[-1].name}"
    hub.repos[last], hub.private[last] = {}, False
    assert f"{last} is public" in cli("zoo push all me").err
    assert (hub.repos, hub.blobs) == ({last: {}}, {})


@pytest.mark.parametrize("existed", [False, True])
def test_a_repository_that_changes_after_the_check_is_left_alone(existed, hub):
    if existed:
        hub.repos["me/model"], hub.private["me/model"] = {}, True

    def intrude(event):
        hub.repos["me/model"] = {"README.md": b"theirs"}

    with pytest.raises(ompcli.OmpError, match="was changed during the push"):
        ompcli.zoo_push(OMP, "me/model", progress=intrude)
    assert hub.repos["me/model"] == {"README.md": b"theirs"}


@pytest.mark.parametrize("symlinks", [True, False])
@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_damaged_cached_file_is_fetched_again(name, symlinks, hub, monkeypatch):
    monkeypatch.setattr(file_download, "are_symlinks_supported", lambda *_: symlinks)
    ompcli.zoo_push(OMP, "me/model")
    file, whole = ompcli.zoo_pull("hf://me/model").folder / name, hub.repos["me/model"][name]
    assert file.is_symlink() == symlinks
    for damaged in (whole[:100], whole[:-1] + b" "):
        file.write_bytes(damaged)
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            with pytest.raises(ompcli.OmpError, match="is damaged"):
                ompcli.zoo_pull("hf://me/model")
        ompcli.zoo_pull("hf://me/model")
        assert file.read_bytes() == whole


def test_a_bad_first_download_is_refused_without_symlinks(hub, monkeypatch):
    monkeypatch.setattr(file_download, "are_symlinks_supported", lambda *_: False)
    ompcli.zoo_push(OMP, "me/model")
    hub.tamper = FAULTS["wrong hash"]
    with pytest.raises(ompcli.OmpError, match="wrong hash"):
        ompcli.zoo_pull("hf://me/model")
    assert cached_files() == []


@pytest.mark.parametrize(
    ("name", "leftover"), [("hf://me/model", "*.incomplete"), (NAME, "download.pth")]
)
def test_the_next_pull_removes_what_a_killed_one_left(name, leftover, hub):
    for repository in ("me/model", "me/other"):
        ompcli.zoo_push(OMP, repository)
    hub.files[FILE], hub.stalled = bytes(2**20), threading.Event()
    places = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    quiet = {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-m", "ompcli", "zoo", "pull", name]
    with subprocess.Popen(command, env=os.environ | places | quiet) as process:
        try:
            assert hub.stalled.wait(120)
            hub.stalled = None
            while not list(Path().rglob(leftover)):
                assert process.poll() is None
            ompcli.zoo_pull("hf://me/other")
            assert list(Path().rglob(leftover)), "a download that is under way must stay"
        finally:
            process.kill()
    ompcli.zoo_pull("hf://me/other")
    assert not list(Path().rglob(leftover))


def test_a_push_without_a_token(hub, cli, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in cli(f"zoo push {OMP} me/model").err
    assert hub.repos == {}


def test_an_authors_file_is_pulled_once_and_again_if_damaged(hub, authors, cifar, cli):
    hub.files[FILE] = (authors / FILE).read_bytes()
    with ThreadPoolExecutor(2) as workers:
        first, second = workers.map(ompcli.zoo_pull, [NAME, NAME])
    assert first == second
    assert clean_accuracy(NAME) == clean_accuracy(authors / FILE)
    assert len(hub.requests) == 1
    (first.folder / "model.safetensors").write_bytes(b"cut short")
    assert clean_accuracy(NAME) == clean_accuracy(authors / FILE)
    assert "no licence" in cli("zoo push", first.folder, "me/theirs").err
    assert "no licence" in cli("zoo push", authors / FILE, "me/theirs").err


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_download_of_an_authors_file(fault, hub, authors, cli):
    hub.files[FILE], hub.tamper = (authors / FILE).read_bytes(), FAULTS[fault]
    assert fault in cli("zoo pull", NAME).err
    assert cached_files() == []
    assert not ompcli.zoo_show(NAME).cached


def test_importing_a_file(authors, cli):
    shutil.copyfile(authors / FILE, "renamed.pth")
    assert cli("zoo import renamed.pth --json").json["name"] == NAME
    assert ompcli.zoo_show(NAME).cached
    shutil.copyfile(authors / "CIFAR10-OMPc-resnet20-lamb-0.1-path-10.pth", FILE)
    with Path(FILE).open("ab") as file:
        file.write(b"\0")
    assert "does not have the hash" in cli("zoo import", FILE).err
    assert cli("zoo import --name mine", FILE).status == 0
    assert ompcli.zoo_show("mine").paths == 10
    assert "already has another" in cli("zoo import renamed.pth --name mine").err
    assert "cannot name an entry" in cli("zoo import renamed.pth --name ../up").err


@NETWORK
def test_a_real_repository_that_is_not_ours(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / ".hub"))
    assert "not an ompcli model" in cli("zoo pull hf://timm/resnet18.a1_in1k").err
    assert cached_files() == []
