"""Tables, Parquet, array pairs and flat folders give the images and labels that were put in."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from scipy.io import savemat

import ompcli
from helpers import config, save_model
from ompcli import InputError
from ompcli.data import load_split
from ompcli.data.class_files import read_classes
from ompcli.data.classes import imagenet_classes
from ompcli.data.spool import Spool
from ompcli.store.resolve import resolve

PIXELS = np.random.default_rng(0).integers(0, 256, (30, 28, 28, 3), np.uint8)
LABELS = [2, 0, 1, 1, 0, 2] * 5
NAMES = ("ship", "cat", "großer Hund")
NAMED, UNNAMED = (config(shape=(3, 28, 28), classes=classes) for classes in (NAMES, 3))


def put(pattern, rows=range(6)):
    for row in rows:
        file = Path(pattern.format(row, NAMES[LABELS[row]]))
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[row]).save(file, "png")


def lines(pattern, rows=range(6)):
    return "".join(pattern.format(row, NAMES[LABELS[row]], LABELS[row]) + "\n" for row in rows)


def write(name, text, encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def check(data, rows=range(6), model=NAMED, part="test", **options):
    split = load_split(data, part, model=model, **options)
    assert split.labels.tolist() == [LABELS[row] for row in rows]
    assert np.array_equal(split.pixels.to("cpu").permute(0, 2, 3, 1), PIXELS[list(rows)])
    return split


def write_parquet(name, rows=range(6), names=NAMES, labels=None):
    def cell(row):
        Image.fromarray(PIXELS[row]).save(stream := io.BytesIO(), "png")
        return {"bytes": stream.getvalue(), "path": f"{row}.png"}

    labels = labels or [names.index(NAMES[LABELS[row]]) for row in rows]
    facts = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    table = pa.table({"img": [cell(row) for row in rows], "label": labels})
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    table = table.replace_schema_metadata({"huggingface": json.dumps(facts)})
    parquet.write_table(table, name, row_group_size=4)
    return name


@pytest.mark.parametrize(
    ("head", "line", "encoding"),
    [
        ("file,label\n", "img/{0}.png,{1}", "utf-8-sig"),
        ("", "img/{0}.png\t{1}", "utf-16"),
        ("sep=;\nMy photos;;\n;;\nKlasse;Datei;\n", "{1};img\\{0}.png;\r\n;;", "cp1252"),
        (",Image Path,score,Class\n", '{0}, "img/{0}.png" ,0.5,{2}.0', "utf-8"),
        ("ImageId,TargetClass,TrueLabel\n", "{0},0,{2}", "utf-8"),
        ("label,id\n", "{2}E+00,{0}", "utf-8"),
        ("", "{0}.png {2}", "utf-8"),
    ],
)
def test_tables_as_people_save_them(head, line, encoding):
    put("set/img/{}.png")
    check(write("set/labels.csv", head + lines(line), encoding))


def test_a_table_with_a_column_per_class():
    put("{}.png")
    rows = "".join(f"{row},{','.join(map(str, np.eye(3)[LABELS[row]]))}\n" for row in range(6))
    check(write("truth.csv", f"image,{','.join(NAMES)}\n{rows}"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gone.png,cat\n0.png,cat", "line 1 of t.csv names 'gone.png'"),
        ("id,label\ngone,cat\n0,cat", "line 2 of t.csv names 'gone'"),
        ("0.png,\n1.png,cat", "line 1 of t.csv has no label"),
        ("file,label\n0.png,cat\n1.png,#N/A", "line 3 of t.csv has no label"),
        ("file,label\n0.png,cat\n0.png,ship", "lines 2 and 3"),
        ("file,label\n0.png,cat, tabby", "more cells"),
        ("file,size,kind\n0.png,3,cat", "which of size, kind"),
        ("file,label\n0.png,unicorn", "label 'unicorn'"),
        ("file,label\n", "names no image"),
    ],
)
def test_a_fault_in_a_table_is_named(text, message):
    put("{}.png")
    with pytest.raises(InputError, match=message):
        load_split(write("t.csv", text), "test", model=NAMED)


def test_a_name_in_two_folders_is_never_guessed():
    put("train/{}.png")
    put("test/{}.png", range(6, 12))
    for row in range(6):
        Path(f"test/{row + 6}.png").rename(f"test/{row}.png")
    check(write("test.csv", lines("{0}.png,{1}")), range(6, 12))
    with pytest.raises(InputError, match="is in both"):
        check(write("all.csv", lines("{0}.png,{1}")))
    check("train", labels="all.csv")


def test_a_column_of_splits():
    put("{}.png", range(9))
    text = lines("{0}.png,{1},Training") + lines("{0}.png,{1},val", range(6, 9))
    check(write("t.csv", "path,label,split\n" + text), range(6, 9))
    check("t.csv", part="train")


def test_parquet_by_name_or_in_its_stated_order():
    split = check(write_parquet("x.parquet", names=NAMES[::-1]))
    assert split.file_names() == [f"{row}.png" for row in range(6)]
    assert check(write_parquet("x.parquet"), model=UNNAMED).classes == NAMES
    Path("x.parquet").write_bytes(Path("x.parquet").read_bytes()[:-9])
    with pytest.raises(InputError, match="download or save it again"):
        check("x.parquet")


def test_parquet_shards_stream_and_secret_labels_give_way(monkeypatch):
    monkeypatch.setattr("ompcli.data.spool.IN_MEMORY", 1000)
    write_parquet("set/data/train-00000-of-00002.parquet", range(9))
    write_parquet("set/data/train-00001-of-00002.parquet", range(9, 20))
    write_parquet("set/data/validation-00000-of-00001.parquet", range(20, 26))
    write_parquet("set/data/test-00000-of-00001.parquet", range(26, 30), labels=[-1] * 4)
    assert isinstance(check("set", range(20), part="train").pixels, Spool)
    check("set", range(20, 26))
    some = load_split("set", "train", model=NAMED, limit=5)
    check("set", some.index.tolist(), part="train", limit=5)


def test_a_missing_pyarrow_is_named(monkeypatch):
    write_parquet("x.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"parquet extra: pip install .*pyarrow"):
        check("x.parquet")


def test_npy_pairs():
    np.save("x.npy", PIXELS[:6])
    np.save("y.npy", np.array(LABELS[:6], np.uint8))
    np.save("names.npy", np.array([NAMES[label] for label in LABELS[:6]]))
    texts = [write("y.txt", lines("{1}")), write("y.csv", "id,label\n" + lines("{0},{2}"))]
    for labels in ("y.npy", "names.npy", *texts):
        check("x.npy", labels=labels)
    np.save("y.npy", LABELS)
    with pytest.raises(InputError, match="6 images and 30 labels"):
        check("x.npy", labels="y.npy")


@pytest.mark.parametrize(
    "keys", ["X_test Y_TEST", "test_images test_labels", "images labels", "x_adv y", "arr_0 arr_1"]
)
def test_the_keys_of_an_npz(keys):
    np.savez("data.npz", **dict(zip(keys.split(), (PIXELS[:6], LABELS[:6]), strict=True)))
    check("data.npz")


def test_labels_under_an_unknown_key_are_not_passed_over():
    np.savez("data.npz", x_test=PIXELS, truth=LABELS)
    with pytest.raises(InputError, match="holds x_test, truth"):
        load_split("data.npz", "test", model=NAMED, unlabelled=True)
    np.savez("data.npz", x_test=PIXELS, y=LABELS)
    with pytest.raises(InputError, match="holds x_test, y"):
        load_split("data.npz", "test", model=NAMED, unlabelled=True)
    np.savez("data.npz", x_test=PIXELS[:6], y_test=LABELS[:6], labels=NAMES)
    check("data.npz")


def test_the_model_decides_the_channels():
    grey = np.stack([Image.fromarray(image).convert("L") for image in PIXELS])
    np.savez("colour.npz", x=PIXELS, y=LABELS)
    np.savez("grey.npz", x=grey, y=LABELS)
    found = load_split("colour.npz", "test", model=config()).pixels[:, 0].numpy()
    assert np.abs(found.astype(int) - grey).max() <= 1
    assert (load_split("grey.npz", "test", model=NAMED).pixels.numpy() == grey[:, None]).all()


def test_tiny_imagenet():
    put("tiny/train/{1}/images/{0}.JPEG", range(6, 12))
    put("tiny/val/images/val_{}.JPEG")
    put("tiny/test/images/test_{}.JPEG", range(12, 15))
    write("tiny/val/val_annotations.txt", lines("val_{0}.JPEG\t{1}\t0\t1\t20\t21"))
    check("tiny")
    check("tiny/val")
    assert len(load_split("tiny", "train", model=NAMED)) == 6


def test_imagenet_from_kaggle_and_with_the_devkit():
    ids, model = ["n01440764", "n01443537", "n01484850"], config(shape=(3, 28, 28), classes=1000)
    for root in ("kaggle/ILSVRC/Data/CLS-LOC/val", "official/val"):
        Path(root).mkdir(parents=True)
        for row in range(6):
            Image.fromarray(PIXELS[row]).save(f"{root}/ILSVRC2012_val_{row + 1:08}.JPEG", "png")
    rows = (f"ILSVRC2012_val_{row + 1:08},{ids[LABELS[row]]} 1 2 3 4\n" for row in range(6))
    write("kaggle/LOC_val_solution.csv", "ImageId,PredictionString\n" + "".join(rows))
    check("kaggle", model=model)
    (kit := Path("official/ILSVRC2012_devkit_t12/data")).mkdir(parents=True)
    synsets = [(3 - label, wnid) for label, wnid in enumerate(ids)]
    savemat(kit / "meta.mat", {"synsets": np.array(synsets, [("ID", "O"), ("WNID", "O")])})
    write(kit / "ILSVRC2012_validation_ground_truth.txt", "".join(f"{3 - n}\n" for n in LABELS))
    spelled_out = tuple(f"{name}, or so" for name in imagenet_classes())
    check("official", model=config(shape=(3, 28, 28), classes=spelled_out))


def test_the_order_of_unnamed_classes_is_printed_or_given(cli):
    put("photos/{1}/{0}.png")
    save_model(Path("model"), shape=(3, 28, 28), classes=3)

    def classes(*more):
        finished = cli("attack model --data photos --clean --json", *more)
        found = finished.json["results"][0]["per_class"]
        return [each["name"] for each in sorted(found, key=lambda c: c["label"])], finished.err

    taken, said = classes()
    assert taken == sorted(NAMES)
    assert "in this order: cat, großer Hund, ship" in said
    taken, said = classes("--classes", write("classes.txt", "\r\n".join(NAMES), "utf-8-sig"))
    assert taken == list(NAMES)
    assert "in this order" not in said
    assert "names 2 classes" in cli("attack model --classes", write("two.txt", "a\nb")).err


@pytest.mark.parametrize("form", ["csv", "parquet", "npy"])
def test_training_holds_images_out_and_evaluation_knows_them(form):
    put("img/{}.png", range(30))
    write("set.csv", lines("img/{0}.png,{1}", range(30)))
    write_parquet("set.parquet", range(30))
    np.save("set.npy", PIXELS)
    options = {"labels": write("y.txt", lines("{1}", range(30)))} if form == "npy" else {}
    trained = ompcli.train(data=f"set.{form}", epochs=1, **options)
    count = resolve(trained.run).config.training["images"]
    (row,) = ompcli.attack(trained.run, clean=True).results
    assert 0 < row.n == trained.n == 30 - count
    assert (row.measure, row.left_out) == ("accuracy", {"the model was trained on": count})
    other = save_model(Path("other"), shape=(3, 28, 28), classes=3)
    rows = ompcli.compare(other, trained.run, clean=True).results
    assert [(each.measure, each.n) for each in rows] == [("accuracy", row.n)] * 2
    assert str(Path.cwd()) not in (trained.run / "config.json").read_text()


def test_training_refuses_what_would_give_wrong_classes():
    put("flat/{}.png")
    with pytest.raises(InputError, match="has no labels"):
        ompcli.train(data="flat")
    with pytest.raises(InputError, match="'Cat' and 'cat'"):
        ompcli.train(data=write("t.csv", lines("flat/{0}.png,{1}").replace("cat", "Cat", 1)))


def test_saved_images_are_not_cropped_again():
    put("photos/{1}/{0}.png")
    inputs = NAMED.preprocessing.model_copy(update={"crop": 0.8})
    folder = save_model(Path("model"), shape=(3, 28, 28), classes=NAMES)
    cropping = resolve(folder).config.model_copy(update={"preprocessing": inputs})
    (folder / "config.json").write_text(cropping.model_dump_json(), "utf-8")
    ompcli.attack(folder, data="photos", fgsm=0.1, save_png="out", save_adv="out.npz")
    files, arrays = (load_split(data, "test", model=cropping) for data in ("out", "out.npz"))
    torch.testing.assert_close(files.images(), arrays.images())
    assert torch.equal(files.labels, arrays.labels)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.txt", "cat\n\ndog, tame\n"),
        ("c.txt", "class\ncat\ndog, tame\n"),
        ("c.csv", "cat\ndog, tame\n"),
        ("c.csv", 'sep=,\n"cat",\n"dog, tame",\n'),
        ("c.csv", "Our pets;;\nid;name;photos\n1;dog, tame;3\n0;cat;70\n"),
        ("c.csv", ',label,class_name\n0,1,"dog, tame"\n1,0,cat\n'),
        ("c.tsv", "0\tcat\n1\tdog, tame\n"),
    ],
)
def test_class_names_as_a_list_or_a_table(name, text):
    Path(name).write_text(text)
    assert read_classes(Path(name), 2) == ("cat", "dog, tame")


def test_a_table_of_classes_must_say_which_column_names_them():
    Path("c.csv").write_text("cat,Katze\ndog,Hund\n")
    with pytest.raises(ompcli.InputError, match="which column"):
        read_classes(Path("c.csv"), 2)
