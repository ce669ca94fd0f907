import json
import os
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import ompcli
from helpers import save_model, write_npz
from ompcli.api import closing
from ompcli.attacks.planning import plan_attacks
from ompcli.cli import main


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Every test has its own working folder and cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMPCLI_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setenv("COLUMNS", "80")
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def short_closing_audit():
    """The hundred runs of these tests would spend minutes on the audits that they end with."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(closing, "_MOST_AUDITED", 1)
        patch.setattr(closing, "plan_attacks", lambda given: plan_attacks(given | {"effort": 0.02}))
        yield


@pytest.fixture(scope="session")
def cifar():
    root = os.environ.get("OMPCLI_DATA")
    if not root or not Path(root, "cifar-10-batches-py").is_dir():
        pytest.skip("needs CIFAR-10: set OMPCLI_DATA to the folder that holds cifar-10-batches-py")
    from ompcli.data import load_split

    return load_split("cifar10", "test")


@pytest.fixture(scope="session")
def authors():
    root = os.environ.get("OMPCLI_AUTHORS")
    if not root or not Path(root, "figures.json").is_file():
        pytest.skip("needs the OMP authors' checkpoints and figures.json: set OMPCLI_AUTHORS")
    return Path(root)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Data that is learned in a few steps: three classes, told apart by brightness."""
    return write_npz(tmp_path_factory.mktemp("data") / "tiny.npz")


@pytest.fixture(scope="session")
def omp_a(tmp_path_factory):
    """A briefly trained model whose three paths really differ."""
    out = tmp_path_factory.mktemp("runs") / "omp-a"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(out.parent)
        options = {"limit": 320, "epochs": 3, "batch_size": 32, "lr": 0.05}
        return ompcli.train(data="sample", omp="a", paths=3, out=out, **options).run


@pytest.fixture(scope="session")
def colour_model(tmp_path_factory):
    """An untrained model for 32-pixel colour images."""
    return save_model(tmp_path_factory.mktemp("models") / "colour", shape=(3, 32, 32))


class Finished(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process."""

    def run(line, *more):
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), *map(str, more)])
        return Finished(stop.value.code, *capsys.readouterr())

    return run
