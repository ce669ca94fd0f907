"""Data that does not have 8 bits, or does not fill its type."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ompcli
from helpers import config
from ompcli import InputError
from ompcli.data import load_split

TWELVE = np.random.default_rng(0).integers(0, 4096, (28, 28, 3), np.uint16)


def read(data, pixel_max=None, channels=3):
    inputs = config(shape=(channels, 28, 28)).preprocessing.with_pixel_max(pixel_max)
    return load_split(data, "test", inputs=inputs).images().permute(0, 2, 3, 1).numpy()


def write_png(file, values):
    """Pillow writes no 16-bit colour."""

    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    kind = {1: 0, 2: 4, 3: 2, 4: 6}[values.shape[2]]
    header = b"IHDR" + struct.pack(">IIBBBBB", 28, 28, 16, kind, 0, 0, 0)
    lines = zlib.compress(b"".join(b"\0" + line.astype(">u2").tobytes() for line in values))
    file.write_bytes(
        b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [header, b"IDAT" + lines, b"IEND"]))
    )


def write_tiff(file, values, compression):
    strip = values.astype("<u2").tobytes()
    strip = zlib.compress(strip) if compression == 8 else strip
    tags = {256: 28, 257: 28, 258: 16, 259: compression, 262: 2, 273: 122, 277: 3, 278: 28}
    entries = b"".join(
        struct.pack("<HHII", k, 4, 1, v) for k, v in (tags | {279: len(strip)}).items()
    )
    file.write_bytes(b"II*\0" + struct.pack("<IH", 8, 9) + entries + bytes(4) + strip)


@pytest.mark.parametrize(
    ("name", "channels", "write"),
    [
        ("grey.png", 1, write_png),
        ("grey.tif", 1, lambda file, x: Image.fromarray(x[..., 0]).save(file)),
        ("wide.tif", 1, lambda file, x: Image.fromarray(x[..., 0].astype(np.int32)).save(file)),
        ("colour.png", 3, write_png),
        ("alpha.png", 1, lambda file, x: write_png(file, np.dstack([x, 0 * x + 65535]))),
        ("rgba.png", 3, lambda file, x: write_png(file, np.dstack([x, 0 * x[..., 0] + 65535]))),
        ("colour.tif", 3, lambda file, x: write_tiff(file, x, 1)),
        ("deflated.tif", 3, lambda file, x: write_tiff(file, x, 8)),
    ],
)
def test_12_bits_in_a_file_keep_their_precision(name, channels, write):
    (folder := Path("data/test/0")).mkdir(parents=True)
    values = TWELVE[..., :channels]
    write(folder / name, values)
    with pytest.raises(InputError, match=r"from \d+ to 40\d\d.*--pixel-max 4095"):
        read("data")
    with pytest.raises(InputError, match="above a white of 1023"):
        read("data", 1023)
    np.testing.assert_allclose(read("data", 4095, channels)[0], values / 4095, atol=1e-6)
    write(folder / name, 16 * values)
    np.testing.assert_allclose(read("data", None, channels)[0], values * 16 / 65535, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.float32])
def test_12_bits_in_an_array_keep_their_precision(dtype, monkeypatch):
    monkeypatch.setattr("ompcli.data.arrays.CHUNK", 1)
    values = np.stack([0 * TWELVE, TWELVE // 32, TWELVE])
    np.savez("data.npz", x_test=values.astype(dtype), y_test=[0, 1, 0])
    with pytest.raises(InputError, match="--pixel-max 4095"):
        read("data.npz")
    np.testing.assert_allclose(read("data.npz", 4095), values / 4095, atol=1e-6)


def test_only_0_and_1_are_black_and_white(monkeypatch):
    monkeypatch.setattr("ompcli.data.arrays.CHUNK", 1)
    mask = (TWELVE > 2000).astype(np.uint8)
    np.savez("masks.npz", x_test=[0 * mask, mask], y_test=[0, 1])
    Path("masks/0").mkdir(parents=True)
    Image.fromarray(mask).save("masks/0/mask.png")
    assert (read("masks.npz")[1] == mask).all()
    assert (read("masks")[0] == mask).all()
    np.savez("dark.npz", x_test=[mask, 200 * mask], y_test=[0, 1])
    assert read("dark.npz")[0].max() == read("masks.npz", 255).max() == np.float32(1 / 255)


def test_a_model_remembers_its_white(cli):
    images, labels = np.stack([TWELVE // 2, TWELVE] * 4), np.arange(8) % 2
    np.savez("data.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    assert "--pixel-max 4095" in cli("train --data data.npz").err
    assert cli("train --data data.npz --pixel-max 4095 --epochs 1").status == 0
    np.savez("bytes.npz", x_test=(images // 16).astype(np.uint8), y_test=labels)
    for options, expected in [
        ({}, images / 4095),
        ({"pixel_max": 8191}, images / 8191),
        ({"data": "bytes.npz"}, images // 16 / 255),
    ]:
        ompcli.attack(fgsm=0, save_adv="seen.npz", **options)
        seen = np.load("seen.npz")["x_adv"].transpose(0, 2, 3, 1)
        np.testing.assert_allclose(seen, expected, atol=1e-6)
    assert "drop --pixel-max" in cli("attack sample-wca --pixel-max 4095").err


def test_the_audit_needs_no_cache(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("OMPCLI_CACHE", "file/cache")
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 3))
    images = torch.rand(4, 1, 4, 4)
    assert ompcli.audit(module, images, module(images).argmax(1)).adversarial.shape == images.shape
