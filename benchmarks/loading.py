"""Loading the same images from a folder, a CSV and Parquet: seconds, and peak memory at 10x.

python benchmarks/loading.py [--images 10000] [--side 32] [--rounds 5]
"""

import argparse
import io
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from records import record

from ompcli.core.specs import Preprocessing
from ompcli.data import load_split

FORMS = {"folder": "images", "CSV": "labels.csv", "Parquet": "set.parquet"}
_DISTINCT = 500


def write(root: Path, count: int, side: int) -> None:
    """Write JPEG files in class folders, their table, and Parquet in a single row group."""
    import pyarrow as pa
    from pyarrow import parquet

    rng, encoded, cells = np.random.default_rng(0), [], []
    for _ in range(_DISTINCT):
        coarse = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8))
        coarse.resize((side, side)).save(stream := io.BytesIO(), "jpeg")
        encoded.append(stream.getvalue())
    labels = [row * 10 // count for row in range(count)]
    for label in set(labels):
        (root / "images" / str(label)).mkdir(parents=True)
    for row, label in enumerate(labels):
        cells.append({"bytes": encoded[row % _DISTINCT], "path": f"images/{label}/{row:07}.jpg"})
        (root / cells[-1]["path"]).write_bytes(cells[-1]["bytes"])
    lines = (f"{cell['path']},{label}\n" for cell, label in zip(cells, labels, strict=True))
    (root / FORMS["CSV"]).write_text("file,label\n" + "".join(lines))
    # A dictionary would store each repeated image once, as real data never allows.
    table = pa.table({"image": cells, "label": labels})
    parquet.write_table(table, root / FORMS["Parquet"], use_dictionary=False)


def load(data: Path, side: int) -> tuple[float, str]:
    """Return the seconds of loading, and a hash from reading every image back."""
    started = time.perf_counter()
    split = load_split(data, "test", inputs=Preprocessing(channels=3, height=side, width=side))
    return time.perf_counter() - started, split.digest()


def peak_megabytes(data: Path, side: int) -> float:
    load(data, side)
    # Unlike ru_maxrss, Linux's VmHWM is not inherited from the parent.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def in_new_process(data: Path, side: int) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(peak_megabytes, data, side).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("images", 10_000), ("side", 32), ("rounds", 5)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        write(small, options.images, options.side)
        write(large, 10 * options.images, options.side)
        runs: dict[str, list[tuple[float, str]]] = {form: [] for form in FORMS}
        for _ in range(options.rounds):  # They take turns, so that drift slows all alike.
            for form, name in FORMS.items():
                runs[form].append(load(small / name, options.side))
        if len({digest for each in runs.values() for *_, digest in each}) > 1:
            raise SystemExit("the forms gave different images")
        for form, name in FORMS.items():
            seconds = statistics.median(seconds for seconds, _ in runs[form])
            low, high = (in_new_process(root / name, options.side) for root in (small, large))
            result = {"images": options.images, "seconds": round(seconds, 2)}
            result |= {"peak_mb": round(low), "peak_mb_at_10x": round(high)}
            record("loading", form, result, torch.device("cpu"))


if __name__ == "__main__":
    main()
