from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from helpers import config
from ompcli import InputError
from ompcli.data import load_split
from ompcli.data.augment import crop_and_flip

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 3, 28, 30), np.uint8)
LABELS = np.array([0, 1, 2, 0, 1, 2])


@pytest.mark.parametrize(
    "x", [PIXELS, PIXELS.transpose(0, 2, 3, 1), PIXELS / 255, PIXELS.astype(int)]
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
        ({"x_test": PIXELS * np.nan}, "nan"),
        ({"x_test": PIXELS.reshape(6, -1)}, "has shape"),
        ({"y_test": LABELS[:5]}, "6 test images and 5 labels"),
        ({"y_test": LABELS - 1}, "whole class numbers"),
        ({"y_test": np.array(list("abcabc"))}, "whole class numbers"),
    ],
)
def test_bad_arrays_are_named(arrays, message):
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
    save(image.convert("CMYK"), "photos/test/b/cmyk.tiff")
    save(Image.fromarray(clear), "photos/test/b/alpha.png")
    save(Image.fromarray(grey.astype(np.uint16) * 257), "photos/test/b/deep.png")
    save(image.rotate(90), "photos/test/b/turned.png", exif=turned)
    for junk in (".DS_Store", "Thumbs.db", "._grey.png"):
        Path("photos/test/b", junk).write_bytes(b"junk")
    split = load_split("photos", "test", model=config(classes=("a", "B")))
    assert split.labels.tolist() == [1] * 6
    assert (split.pixels == torch.from_numpy(grey)).all()

    Path("photos/test/b/broken.jpg").write_bytes(b"junk")
    with pytest.raises(InputError, match=r"broken\.jpg"):
        load_split("photos", "test", model=config(classes=("a", "b")))
    with pytest.raises(InputError, match="folder 'b'"):
        load_split("photos", "test", model=config(classes=("cat", "dog")))


def test_adding_photos_never_moves_one_into_the_test_part():
    def shades(part, count):
        for shade in range(count):
            save(Image.new("L", (28, 28), shade), f"photos/{shade % 2}/{999 - shade}.png")
        return set(load_split("photos", part).pixels[:, 0, 0, 0].tolist())

    trained, tested = shades("train", 40), shades("test", 40)
    assert trained | tested == set(range(40))
    assert tested < shades("test", 80)
    assert not trained & shades("test", 80)


@pytest.mark.parametrize(("flip", "count"), [(False, 25), (True, 50)])
def test_augmentation_gives_every_crop_and_nothing_else(flip, count, device):
    image = torch.rand(1, 2, 6, 7, device=device)
    padded = functional.pad(image, (2, 2, 2, 2))[0]
    crops = [padded[:, top : top + 6, left : left + 7] for top in range(5) for left in range(5)]
    crops += [crop.flip(-1) for crop in crops] * flip
    found = crop_and_flip(image.expand(1000, -1, -1, -1), 2, flip).unique(dim=0)
    assert len(found) == count
    assert torch.equal(found, torch.stack(crops).unique(dim=0))
