import gzip
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from helpers import OMP, config, sample, weights, write_npz
from ompcli import InputError, attack, train
from ompcli.data import load_split
from ompcli.data.augment import crop_and_flip
from ompcli.data.classes import imagenet_classes, labels_by_name
from ompcli.data.spool import Spool

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 3, 28, 30), np.uint8)
LABELS = np.array([0, 1, 2, 0, 1, 2])


@pytest.mark.parametrize(
    "x",
    [
        PIXELS,
        PIXELS.transpose(0, 2, 3, 1),
        PIXELS / 255,
        PIXELS.astype(int),
        np.asfortranarray(PIXELS),
        (PIXELS / 255 * (1 + 1e-7)).astype(">f4"),
    ],
)
@pytest.mark.parametrize("y", [LABELS, LABELS[:, None], np.eye(3)[LABELS]])
def test_arrays_as_people_hold_them(x, y):
    np.savez("data.npz", x_test=x, y_test=y)
    split = load_split("data.npz", "test")
    torch.testing.assert_close(split.images(), torch.from_numpy(PIXELS) / 255)
    assert split.labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x_test": PIXELS / 127.5 - 1}, "from -1 to 1"),
        ({"x_test": np.ones(PIXELS.shape) * np.arange(6)[:, None, None, None]}, "from 0 to 5"),
        ({"x_test": PIXELS * np.nan}, "nan"),
        ({"x_test": PIXELS.reshape(6, -1)}, "has shape"),
        ({"y_test": LABELS[:5]}, "6 test images and 5 labels"),
        ({"y_test": LABELS - 1}, "whole class numbers"),
        ({"y_test": np.array(list("abcabc"))}, "whole class numbers"),
    ],
)
def test_bad_arrays_are_named(arrays, message, monkeypatch):
    monkeypatch.setattr("ompcli.data.arrays.CHUNK", 1)
    np.savez("data.npz", **{"x_test": PIXELS, "y_test": LABELS} | arrays)
    with pytest.raises(InputError, match=message):
        load_split("data.npz", "test")


def test_a_limit_draws_across_the_classes_of_sorted_data():
    labels = np.repeat([0, 1, 2], [60, 30, 10])
    np.savez(
        "data.npz",
        x_test=np.arange(100, dtype=np.uint8).repeat(784).reshape(-1, 28, 28),
        y_test=labels,
    )
    split = load_split("data.npz", "test", limit=10)
    assert split.labels.bincount().tolist() == [6, 3, 1]
    assert split.pixels[:, 0, 0, 0].tolist() == split.index.tolist()
    assert split.index.tolist() != load_split("data.npz", "test", limit=10, seed=1).index.tolist()


def save(image, name, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    image.save(name, **options)


def test_photos_as_people_save_them():
    grey = PIXELS[0, 0, :, :28].copy()
    grey[:4] = 255
    image, turned = Image.fromarray(grey), Image.Exif()
    turned[0x0112] = 6
    clear = np.dstack([grey] * 3 + [np.full_like(grey, 255)])
    clear[:4] = 0
    save(image, "photos/test/b/grey.PNG")
    save(image.convert("P"), "photos/test/b/palette é.bmp")
    save(image, "photos/test/b/lossless.WEBP", lossless=True)
    save(Image.fromarray(grey.astype(">u2") * 257), "photos/test/b/deep.tif")
    save(image, "photos/__MACOSX/test/b/grey.png")
    save(image.convert("CMYK"), "photos/test/b/cmyk.tiff")
    save(Image.fromarray(clear), "photos/test/b/alpha.png")
    save(Image.fromarray(grey.astype(np.uint16) * 257), "photos/test/b/deep.png")
    save(image.rotate(90), "photos/test/b/turned.png", exif=turned)
    for junk in (".DS_Store", "Thumbs.db", "._grey.png"):
        Path("photos/test/b", junk).write_bytes(b"junk")
    split = load_split("photos", "test", model=config(classes=("a", "B")))
    assert split.labels.tolist() == [1] * 8
    assert (split.pixels == torch.from_numpy(grey)).all()

    Path("photos/test/b/broken.jpg").write_bytes(b"junk")
    with pytest.raises(InputError, match=r"broken\.jpg"):
        load_split("photos", "test", model=config(classes=("a", "b")))
    with pytest.raises(InputError, match="folder 'b'"):
        load_split("photos", "test", model=config(classes=("cat", "dog")))


def test_adding_photos_never_moves_one_into_the_training_part():
    def trained(count):
        for shade in range(count):
            save(Image.new("L", (28, 28), shade), f"photos/{shade % 2}/{999 - shade}.png")
        return set(load_split("photos", "train", model=config()).pixels[:, 0, 0, 0].tolist())

    first, later = trained(40), trained(80)
    assert 24 <= len(first) < 40
    assert first == later & set(range(40)) < later


@pytest.mark.parametrize(("flip", "count"), [(False, 25), (True, 50)])
def test_augmentation_gives_every_crop_and_nothing_else(flip, count, device):
    image = torch.rand(1, 2, 6, 7, device=device)
    padded = functional.pad(image, (2, 2, 2, 2))[0]
    crops = [padded[:, top : top + 6, left : left + 7] for top in range(5) for left in range(5)]
    crops += [crop.flip(-1) for crop in crops] * flip
    found = crop_and_flip(image.expand(1000, -1, -1, -1), 2, flip).unique(dim=0)
    assert len(found) == count
    assert torch.equal(found, torch.stack(crops).unique(dim=0))


def test_an_image_past_the_limit_is_refused_before_it_is_decoded():
    save(Image.new("L", (28, 28)), file := Path("photos/test/0/huge.png"))
    content = bytearray(file.read_bytes())
    content[16:24] = struct.pack(">II", 12_000, 12_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    file.write_bytes(content)
    with pytest.raises(InputError, match=r"huge\.png has more than 120 megapixels"):
        load_split("photos", "test", model=config())


def test_imagenet_folders_by_id_or_name():
    names = ["n01440764", "Golden_Retriever", "tabby cat", "n03126707"]
    assert labels_by_name(names, imagenet_classes(), "photos").tolist() == [0, 207, 281, 517]
    with pytest.raises(InputError, match="fits 2"):
        labels_by_name(["crane"], imagenet_classes(), "photos")
    with pytest.raises(InputError, match="none of the model's"):
        labels_by_name(["unicorn"], imagenet_classes(), "photos")


def test_data_on_disk_gives_what_it_gives_in_memory(monkeypatch):
    data, results = write_npz("data.npz", train=100, test=70), []
    for on_disk in (False, True):
        if on_disk:
            monkeypatch.setattr("ompcli.data.spool.IN_MEMORY", 1000)
            monkeypatch.setattr("ompcli.data.arrays.CHUNK", 5000)
            monkeypatch.setattr("ompcli.training.trainer._RESIDENT", 0)
        split = load_split(data, "test", limit=50)
        assert isinstance(split.pixels, Spool) == on_disk
        run = train(data=data, epochs=1, batch_size=16, device="cpu").run
        (row,) = attack(run, fgsm=0.1, batch_size=2, device="cpu").results
        results.append((split.digest(), weights(run), row.robust_accuracy))
    assert results[0] == results[1]


def test_arrays_are_resized_only_for_a_model_that_was_trained_so(tiny):
    run = train(data=tiny, image_size=32, epochs=1).run
    assert attack(run, fgsm=0, save_adv="seen.npz").results[0].n == 12
    assert np.load("seen.npz")["x_adv"].shape == (12, 1, 32, 32)
    np.savez("large.npz", x_test=np.zeros((2, 32, 32), np.uint8), y_test=[0, 1])
    with pytest.raises(InputError, match="1x32x32 images and the model takes 1x28x28"):
        attack(OMP, data="large.npz")


@pytest.mark.parametrize("options", [{"pgd": 0.05}, {"pgd": 1.0, "norm": "l2"}, {"audit": 0.05}])
def test_images_saved_as_png_score_as_reported(options):
    (row,) = attack("sample-wca", limit=30, save_png="out", **options).results
    (again,) = attack("sample-wca", data="out", fgsm=0).results
    assert row.robust_accuracy < row.clean_accuracy - 0.2
    assert again.clean_accuracy == pytest.approx(row.robust_accuracy, abs=0.02)
    saved = np.asarray(Image.open(next(Path("out").rglob("000003.png")))) / 255
    change = torch.from_numpy(saved) - sample(4).images()[3, 0]
    assert change.norm(2 if "norm" in options else torch.inf) <= row.eps + 1e-6


def test_a_data_set_that_was_cut_short_is_fetched_again(monkeypatch):
    def content(name):
        shape = (5, 28, 28) if "images" in name else (5,)
        return struct.pack(f">{len(shape) + 1}I", 0x800 + len(shape), *shape) + bytes(
            np.prod(shape)
        )

    def download(url, root, filename, md5):
        Path(root, filename).write_bytes(gzip.compress(content(filename)))

    monkeypatch.setattr("torchvision.datasets.utils.download_url", download)
    monkeypatch.setenv("OMPCLI_DATA", "root")
    assert len(load_split("mnist", "test")) == 5
    file = Path("root/MNIST/raw/t10k-images-idx3-ubyte")
    file.write_bytes(file.read_bytes()[:900])
    assert len(load_split("mnist", "test")) == 5
    assert file.read_bytes() == content(file.name)


@pytest.mark.parametrize(
    ("key", "shape", "dtype"),
    [
        ("y_test", (10**9,), "u1"),
        ("y_train", (10**9,), "u1"),
        ("y_test", (6, 10**8), "u1"),
        ("y_test", (6,), "S1000000000"),
        ("x_test", (6, 50_000, 50_000), "u1"),
    ],
)
def test_a_bomb_is_refused_from_its_header(key, shape, dtype):
    np.savez("data.npz", **{k: v for k, v in (("x_test", PIXELS), ("y_test", LABELS)) if k != key})
    with zipfile.ZipFile("data.npz", "a") as archive, archive.open(f"{key}.npy", "w") as stream:
        header = {"descr": dtype, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(stream, header)
    # No values follow the header, so reading any would be another error.
    with pytest.raises(InputError, match=r"one per image|too large|whole class numbers|256 MB"):
        load_split("data.npz", "test")
