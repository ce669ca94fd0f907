"""Folders as people lay them out, and which of their images a model is scored on."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import ompcli
from helpers import config, save_model, stop_after, weights, write_photos
from ompcli import InputError
from ompcli.data import load_split
from ompcli.data.classes import imagenet_classes, labels_by_name, numbered_classes
from ompcli.store.folder import load_folder, save_folder

INPUTS = config(shape=(3, 28, 28)).preprocessing
TRAINED = "the model was trained on"


def fill(folder, count=1):
    """Write images that differ from those of any other folder, whatever the test's folder is."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        rng = np.random.default_rng([number, *str(folder).encode()])
        Image.fromarray(rng.integers(0, 256, (28, 28, 3), np.uint8)).save(f"{folder}/{number}.png")


def scored(model, data):
    (row,) = ompcli.attack(model, data=data, fgsm=0).results
    return row.n, row.left_out


def as_format_2(run):
    """Remove what format 3 added to a run's files."""
    record = json.loads(Path(run, "run.json").read_text())
    del record["settled"]["pixel_max"]
    started = Path(run, "run.json").stat().st_mtime_ns
    Path(run, "run.json").write_text(json.dumps(record | {"format_version": 2}))
    os.utime(Path(run, "run.json"), ns=(started, started))
    if (file := Path(run, "config.json")).exists():
        fields = json.loads(file.read_text()) | {"format_version": 2}
        del fields["training_files"]
        for added in ("crop_mode", "resize_first", "pixel_max", "rounds_to_8_bits"):
            del fields["preprocessing"][added]
        file.write_text(json.dumps(fields))


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Training", "Testing"),
        ("training_set/training_set", "test_set/test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("TRAIN", "validation"),
        ("Train Data", "Test Data"),
        ("fruits_train", "fruitsVal"),
        ("archive/train2017", "archive/val2017"),
    ],
)
def test_the_usual_spellings_of_splits(train, test):
    for name in ("cat", "dog"):
        fill(f"data/{train}/{name}", 3)
        fill(f"data/{test}/{name}", 2)
    if "archive" not in train:
        fill("data/seg_pred")
    splits = [load_split("data", part, inputs=INPUTS) for part in ("train", "test")]
    assert [(len(s), s.classes) for s in splits] == [(6, ("cat", "dog")), (4, ("cat", "dog"))]


@pytest.mark.parametrize(
    "folders", [("Training", "Testing"), ("cat", "dog", "test"), ("cat", "dog", "Testing/cat")]
)
def test_a_split_is_never_learnt_as_a_class(folders):
    for folder in folders:
        fill(f"data/{folder}", 3)
    with pytest.raises(InputError, match="a folder per class under train/ and test/"):
        load_split("data", "train", inputs=INPUTS)


@pytest.mark.parametrize(
    "classes", [("bus", "train"), ("invalid", "valid"), ("bullet_train", "test_tube")]
)
def test_a_class_may_sound_like_a_split(classes):
    for name in classes:
        fill(f"data/{name}", 4)
    assert load_split("data", "train", inputs=INPUTS).classes == classes


@pytest.mark.parametrize("spelling", ["{}", "{:03}"])
def test_folders_that_are_numbers(spelling):
    for number in range(12):
        fill(f"data/train/{spelling.format(number)}")
        fill(f"data/test/{spelling.format(number)}")
    assert list(map(int, load_split("data", "train", inputs=INPUTS).classes)) == list(range(12))
    for classes in (numbered_classes(12), imagenet_classes()):
        assert labels_by_name([spelling.format(10), "02"], classes, "data").tolist() == [10, 2]


def test_classes_that_were_stored_in_the_order_of_text():
    defences = {"omp": {"layer": "linear", "paths": 2}, "wca": {"noise": "iso", "features": 8}}
    model, net = load_folder(save_model(Path("new"), classes=12, **defences))
    images = torch.rand(60, 1, 28, 28)
    mean = net.layers[:-1](images).mean(0).data
    for classifier in net.branch:  # Answers that differ from image to image.
        classifier.weight.data -= classifier(mean).data[:, None] * mean / mean.square().sum()
        classifier.weight.data *= 10_000
    net.noise.raw.data.fill_(-30)
    save_folder(Path("new"), model, net, "")
    answers = net(images)[0].argmax(1)
    np.savez("data.npz", x_test=images, y_test=answers)
    order = sorted(range(12), key=str)
    for classifier in net.branch:
        classifier.load_state_dict({k: v[order] for k, v in classifier.state_dict().items()})
    save_folder(Path("old"), model.model_copy(update={"classes": tuple(map(str, order))}), net, "")
    options = {"data": "data.npz", "fgsm": 0, "path": 0}
    graph = ompcli.export("old", data="data.npz", limit=8).file
    rows = [
        *ompcli.compare("new", "old", **options).results,
        *ompcli.transfer("new", "old", graph, **options).results,
        *ompcli.transfer("old", "new", **options).results,
    ]
    assert len(set(answers.tolist())) > 4
    assert [row.clean_accuracy for row in rows] == pytest.approx([1] * 5, abs=0.05)
    np.savez("both.npz", x_train=images, y_train=np.arange(60) % 12, x_test=images, y_test=answers)
    tuned = ompcli.train(
        data="both.npz", init="old", wca="iso", wca_features=8, epochs=1, lr=1e-12
    ).run
    heads = [load_folder(run)[1].layers.linear for run in (tuned, Path("new"))]
    torch.testing.assert_close(heads[0].weight, heads[1][0].weight)


def test_a_named_set_follows_the_models_numbers():
    backwards = config(classes=numbered_classes(10)[::-1])
    plain, turned = (load_split("sample", "test", limit=20, model=m) for m in (None, backwards))
    assert (turned.labels.tolist(), turned.classes) == (
        (9 - plain.labels).tolist(),
        plain.classes[::-1],
    )


def test_labels_of_a_model_whose_folders_counted_from_1():
    def labels(classes, given):
        np.savez("data.npz", x_test=np.zeros((2, 28, 28), np.uint8), y_test=given)
        return load_split("data.npz", "test", model=config(classes=classes)).labels.tolist()

    assert labels(("1", "2", "3"), [1, 3]) == labels(("1", "2", "3"), [0, 2]) == [0, 2]
    assert labels(("1", "10", "2"), [10, 2]) == [1, 2]
    with pytest.raises(InputError, match="has labels from 0 to 2"):
        labels(("1", "10", "2"), [0, 2])


@pytest.fixture
def run():
    for name in "ab":
        fill(f"data/{name}", 15)
    return ompcli.train(data="data", epochs=1, out="run").run


def held_out(root):
    return sum(hashlib.sha256(f.read_bytes()).digest()[0] < 51.2 for f in Path(root).rglob("*.png"))


def test_evaluation_takes_every_image_but_those_trained_on(cli, run):
    held = held_out("data")
    assert scored(run, None) == (held, {TRAINED: 30 - held})
    Path("data").rename("copy")
    Path("copy/a/0.png").rename("copy/a/renamed.png")
    fill("copy/b/more", 10)
    Path(run, "run.json").unlink()
    assert scored(run, "copy") == (held + 10, {TRAINED: 30 - held})
    said = cli("export run --data copy --out far/model.onnx").out
    assert f"Left out {30 - held} images that {TRAINED}" in said
    shutil.copy(Path(run, "config.json"), "config.json")
    other = save_model(Path("other"), shape=(3, 28, 28), classes=("a", "b"))
    assert scored(other, "copy") == (40, {})
    for models in ((other, run), (run, other)):
        rows = ompcli.compare(*models, data="copy", fgsm=0).results
        assert [row.n for row in rows] == [held + 10] * 2
    shutil.rmtree(run)
    (row,) = ompcli.transfer(other, "far/model.onnx", data="copy", fgsm=0).results
    assert (row.n, row.left_out) == (held + 10, {"one of the models was trained on": 30 - held})
    facts = str(onnx.load("far/model.onnx").metadata_props)
    for shared in (Path("config.json").read_text(), facts):
        assert ".png" not in shared
        assert str(Path.cwd()) not in shared


def test_a_model_inherits_the_files_that_its_first_weights_saw():
    photos = write_photos("photos", count=4)
    first = ompcli.train(data=photos, epochs=1).run
    with pytest.raises(InputError, match="trained on all 8"):
        scored(first, photos / "train")
    assert ompcli.attack(first, data=photos / "train", split="train", fgsm=0).results[0].n == 8
    for name in ("blue", "red"):
        fill(f"more/train/{name}", 4)
        fill(f"more/test/{name}")
    second = ompcli.train(data="more", init=first, epochs=1).run
    fill("photos/train/red/new", 3)
    assert scored(second, photos / "train") == (3, {TRAINED: 8})


def test_a_model_of_format_2_is_not_scored_on_its_training_images(run):
    as_format_2(run)
    held = held_out("data")
    for name in "ab":
        fill(f"fresh/{name}", 10)
    assert scored(run, "fresh") == (20, {})
    fill("data/a/later", 10)
    assert scored(run, None) == (held + 10, {TRAINED: 30 - held})
    # Without its run, all that is known is which images training would have taken.
    Path(run, "run.json").unlink()
    count, left_out = scored(run, "data")
    assert count == held_out("data") == 40 - sum(left_out.values())
    assert "may have been trained on" in next(iter(left_out))
    assert scored(run, Path("fresh").rename("val")) == (20, {})
    with pytest.raises(InputError, match="may have been trained on all 40"):
        scored(run, Path("data").rename("train"))


def test_a_run_of_format_2_resumes_with_its_class_order_and_pixels(monkeypatch):
    from ompcli.training import plan

    for part in ("train", "test"):
        for number in (1, 2, 10):
            Path(f"data/{part}/{number}").mkdir(parents=True)
            dim = np.random.default_rng(number).integers(0, 4096, (28, 28), np.uint16)
            Image.fromarray(dim).save(f"data/{part}/{number}/0.png")
    with monkeypatch.context() as patch:
        # A plan that is given values without --pixel-max reads the data as format 2 did.
        patch.setattr("ompcli.api.train.make_plan", lambda chosen, _: plan.make_plan(chosen, {}))
        whole = ompcli.train(data="data", epochs=2).run
        with pytest.raises(KeyboardInterrupt):
            ompcli.train(data="data", epochs=2, out="old", progress=stop_after(1))
    as_format_2("old")
    assert weights(ompcli.train(out="old", resume=True).run) == weights(whole)
    as_format_2(whole)
    for run in (Path("old"), whole):
        assert load_folder(run)[0].classes == ("1", "10", "2")
        ompcli.attack(run, fgsm=0, save_adv="seen.npz")
        assert np.unique((255 * np.load("seen.npz")["x_adv"]).round(3)).tolist() == [*range(17)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("photo.NEF", b"II*\0"),
        ("photo.avif", b"junk"),
        ("photo.heic", b"junk"),
        ("scan.dcm", b"junk"),
        ("IM0001", bytes(128) + b"DICM"),
    ],
)
def test_a_photo_that_pillow_cannot_read_is_named(name, content):
    fill("data/test/0")
    Path("data/test/0", name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        load_split("data", "test", inputs=INPUTS)


def test_other_files_are_read_or_counted():
    fill("data/0", 2)
    fill("data")
    Path("data/0/1.png").rename("data/0/download")
    for name in ("clip.mp4", "labels.txt"):
        Path("data/0", name).write_bytes(b"junk")
    split = load_split("data", "test", inputs=INPUTS)
    assert len(split) == 2
    assert split.left_out == {"are in no class folder": 1, "are in no format that Pillow reads": 1}
