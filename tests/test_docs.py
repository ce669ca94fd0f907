import re
import shlex
import subprocess
import sys
from pathlib import Path

import torch
from PIL import Image
from torchvision.transforms.functional import to_pil_image, to_tensor

import ompcli
from helpers import NETWORK, SLOW
from plugins import install

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)


def run_commands(cli, block, more):
    """Runs a page's commands, each with further options that keep it short."""
    for line in block.splitlines():
        _, command, *words = shlex.split(line, comments=True)
        extra = more.get(command, "").split()
        for flag in set(extra[::2]) & set(words):
            del words[words.index(flag) : words.index(flag) + 2]
        finished = cli(command, *words, *extra)
        assert finished.status == 0, finished.err
    return finished


def test_the_python_examples_run(capsys):
    names = {}
    for page in ("docs/python.md", "docs/audit.md"):
        (code,) = blocks(page, "python")
        exec(code, names)
    assert any(Path(line).is_file() for line in capsys.readouterr().out.splitlines())
    assert names["module"](torch.rand(2, 1, 28, 28)).shape == (2, 10)
    assert names["found"].n == 16


@NETWORK
@SLOW
def test_from_photos_to_a_robust_model_and_a_label(cli, cifar):
    for name in ("cat", "ship", "truck"):
        photos = cifar[(cifar.labels == cifar.classes.index(name)).nonzero()[:126, 0]].images()
        for number, photo in enumerate(photos):
            folder = Path("photos", "train" if number < 96 else "test", name)
            folder.mkdir(parents=True, exist_ok=True)
            to_pil_image(photo).save(folder / f"{number}.png")
    (commands,), (code,) = (blocks("docs/your-classifier.md", kind) for kind in ("sh", "python"))
    assert commands in (ROOT / "README.md").read_text("utf-8")
    training, attacking, exporting = commands.splitlines()
    more = {"train": "--image-size 32 --epochs 10", "attack": "--json", "export": "--limit 6"}
    run_commands(cli, training, more)
    (row,) = run_commands(cli, attacking, more).json["results"]
    assert (row["attack"], row["n"]) == ("audit", 90)
    assert row["robust_accuracy"] > 0.55  # A constant answer gets a third.
    run_commands(cli, exporting, more)
    module = ompcli.load("runs/mine")
    for name in ("cat", "ship"):
        Image.open(f"photos/test/{name}/100.png").save("new.jpg")
        label = ("cat", "ship", "truck")[module(to_tensor(Image.open("new.jpg"))[None]).argmax()]
        checked = code + "import sys; assert not {'torch', 'ompcli'} & sys.modules.keys()"
        assert subprocess.check_output([sys.executable, "-c", checked], text=True) == f"{label}\n"


def test_a_defence_from_another_package(cli, monkeypatch):
    example = ROOT / "examples/jitter"
    assert blocks("docs/defences.md", "python") == [(example / "ompcli_jitter.py").read_text()]
    install(example, monkeypatch)
    more = {"train": "--limit 4", "attack": "--limit 1 --draws 2", "export": "--limit 4"}
    exported = run_commands(cli, blocks("docs/defences.md", "sh")[0], more)
    assert "Jitter" in exported.out
    assert "noise-free graph" in exported.out


def test_an_architecture_from_another_package(cli, monkeypatch):
    example, page = ROOT / "examples/plainnet", "docs/architectures.md"
    assert blocks(page, "python") == [(example / "ompcli_plainnet.py").read_text()]
    install(example, monkeypatch)
    more = {"train": "--limit 1000", "attack": "--json", "export": "--limit 100 --json"}
    training, attacking, exporting = blocks(page, "sh")[0].splitlines()
    assert "plainnet, OMP at middle, 3 paths" in run_commands(cli, training, more).out
    (row,) = run_commands(cli, attacking, more).json["results"]
    assert row["robust_accuracy"] <= row["clean_accuracy"]
    exported = run_commands(cli, exporting, more).json
    assert exported["clean_accuracy"] == exported["torch_clean_accuracy"] > 0.25
    assert cli("inspect --limit 2 --plot maps.png").status == 0
    assert Path("maps.png").is_file()


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    links = [
        (page.parent / file if file else page, anchor)
        for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8"))
    ]
    assert links
    assert [file for file, _ in links if not file.exists()] == []
    assert [
        (file, anchor) for file, anchor in links if anchor and anchor not in anchors(file)
    ] == []
