"""What an output may replace."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import ompcli
from helpers import OMP, WCA, save_model, write_npz, write_photos
from ompcli import InputError
from ompcli.data import load_split
from ompcli.store.resolve import resolve

QUICK = {"fgsm": 0.1, "limit": 4, "path": 0}


@pytest.fixture
def photo_model():
    write_photos("photos", count=2)
    return save_model(Path("model"), shape=(3, 28, 28), classes=("blue", "red"))


@pytest.mark.parametrize(
    ("line", "file"),
    [
        (f"attack {WCA} --fgsm 0 --save-adv mine.npz", "mine.npz"),
        (f"attack {WCA} --fgsm 0,2/255 --save-adv mine.npz", "mine-fgsm-2_255.npz"),
        (f"attack {WCA} --fgsm 0 --plot mine.png", "mine.png"),
        (f"transfer {WCA} {WCA} --fgsm 0 --plot mine.pdf", "mine.pdf"),
        (f"compare {WCA} --fgsm 0 --report mine.html", "mine.html"),
        (f"inspect {WCA} --plot mine.svg", "mine.svg"),
        (f"study bound {WCA} --pgd 0", "bound.png"),
    ],
)
def test_only_an_empty_file_or_our_own_is_replaced_unasked(cli, line, file):
    line, file = f"{line} --limit 2", Path(file)
    file.write_text("the user's")
    status, out, err = cli(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "--overwrite" in err
    assert [path.read_text() for path in Path().glob("[!.]*")] == ["the user's"]
    assert cli(f"{line} --overwrite").status == 0
    assert cli(line).status == 0
    file.write_bytes(b"")
    assert cli(line).status == 0
    assert file.stat().st_size > 1000


def test_export_replaces_its_own_file_and_not_one_made_from_it(cli):
    assert cli(f"export {WCA} --limit 2").status == cli(f"export {WCA} --limit 2").status == 0
    graph = onnx.load("sample-wca.onnx")
    graph.producer_name = "onnx.quantize"
    onnx.save(graph, "sample-wca.onnx")
    Path("noise.png").write_text("the user's")
    for line in (f"export {WCA}", f"study noise {WCA}"):
        status, out, err = cli(line)
        assert (status, out, "--overwrite" in err) == (2, "", True)


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_an_input_is_never_replaced(link, photo_model):
    Image.new("RGB", (28, 28)).save("photos/test/red/new.png")
    Path("photos/index.html").write_text("the user's")
    Image.new("RGB", (28, 28)).save("outside.png")
    Path("photos/test/red/linked.png").symlink_to(Path("outside.png").resolve())
    grey, arrays = save_model(Path("grey")), write_npz("data.npz")
    for model, data, option, file in [
        (grey, arrays, "save_adv", arrays),
        (photo_model, "photos", "plot", "photos/test/red/new.png"),
        (photo_model, "photos", "plot", "outside.png"),
        (photo_model, "photos", "report", "photos/index.html"),
        *[(grey, arrays, "save_adv", "grey/model.safetensors")] * bool(link),
    ]:
        before, out = Path(file).read_bytes(), Path(file)
        if link:
            out = Path(f"to-{out.stem}{'.npz' if option == 'save_adv' else out.suffix}")
            link(Path(file).resolve(), out)
        with pytest.raises(InputError, match=r"an input|into the data"):
            ompcli.attack(model, data=data, overwrite=True, **QUICK, **{option: out})
        assert out.read_bytes() == before


def test_a_suffixed_file_is_checked_against_the_data():
    write_npz("adv-fgsm-0.npz")
    with pytest.raises(InputError, match="an input"):
        ompcli.attack(WCA, data="adv-fgsm-0.npz", fgsm=[0, 0.1], save_adv="adv.npz", overwrite=True)


@pytest.mark.parametrize("folder", ["photos", "photos/new", "photos/test/red/adv", "link/adv"])
def test_pictures_are_not_saved_into_the_data(folder, photo_model):
    Path("link").symlink_to("photos/test")
    before = sorted(Path("photos").rglob("*"))
    with pytest.raises(InputError, match="into the data"):
        ompcli.attack(photo_model, data="photos", save_png=folder, overwrite=True, **QUICK)
    assert sorted(Path("photos").rglob("*")) == before


def test_saved_pictures_replace_earlier_ones_and_nothing_else():
    ompcli.attack(WCA, save_png="out", fgsm=[0, 0.1], limit=6)
    ompcli.attack(WCA, save_png="out", **QUICK)
    assert [path.name for path in Path("out").iterdir()] == ["test"]
    for data in ("out", "out/test"):
        with pytest.raises(InputError, match="the data"):
            ompcli.attack(WCA, data=data, save_png="out", overwrite=True, **QUICK)
    Path("out/notes.txt").write_text("the user's")
    with pytest.raises(InputError, match="--overwrite"):
        ompcli.attack(WCA, save_png="out", **QUICK)
    ompcli.attack(WCA, save_png="out", overwrite=True, **QUICK)
    assert Path("out/notes.txt").read_text() == "the user's"
    assert len(list(Path("out").rglob("*.png"))) == 4


@pytest.mark.parametrize(
    "classes",
    [
        ("a:b", "a?b", "a_b", "a_b-0", "Cat", "cat", "..", ".x", "", "nul", "a/b", "é" * 300),
        ("crane", "crane", "test", "train", "1", "__MACOSX", "e\u0301", "é", "x ", "x", "\x1b"),
        tuple(sorted(map(str, range(12)))),
    ],
)
def test_saved_pictures_read_back_with_their_labels(classes):
    model, count = save_model(Path("model"), classes=classes), len(classes)
    shades = np.arange(count, dtype=np.uint8).repeat(784).reshape(-1, 28, 28) * 20
    np.savez("data.npz", x_test=shades, y_test=np.arange(count))
    ompcli.attack(model, data="data.npz", fgsm=0, save_png="out")
    assert len({folder.name.casefold() for folder in Path("out/test").iterdir()}) == count
    given, read = (load_split(d, "test", model=resolve(model).config) for d in ("data.npz", "out"))
    order = read.pixels[:, 0, 0, 0].argsort()
    assert torch.equal(read.pixels[order], given.pixels)
    assert torch.equal(read.labels[order], given.labels)


def test_a_graph_too_large_for_one_file_is_refused_at_once(monkeypatch):
    monkeypatch.setattr("ompcli.exporting.graph._LARGEST", 10**5)
    events = []
    with pytest.raises(InputError, match="an ONNX file holds 2 GB"):
        ompcli.export(OMP, progress=events.append)
    assert events == []
