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
from PIL import Image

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


def load(data: Path, side: int) -> tuple[float, float, str]:
    """Return the wall and CPU seconds of loading, and a hash from reading every image back."""
    wall, cpu = time.perf_counter(), time.process_time()
    split = load_split(data, "test", inputs=Preprocessing(channels=3, height=side, width=side))
    return time.perf_counter() - wall, time.process_time() - cpu, split.digest()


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
        runs: dict[str, list[tuple[float, float, str]]] = {form: [] for form in FORMS}
        for _ in range(options.rounds):  # They take turns, so that drift slows all alike.
            for form, name in FORMS.items():
                runs[form].append(load(small / name, options.side))
        if len({digest for each in runs.values() for *_, digest in each}) > 1:
            raise SystemExit("the forms gave different images")
        print(f"| {options.images:,} images | wall s | CPU s | peak MB | at 10x |")
        print("|---|--:|--:|--:|--:|")
        for form, name in FORMS.items():
            wall, cpu = (statistics.median(run[n] for run in runs[form]) for n in (0, 1))
            low, high = (in_new_process(root / name, options.side) for root in (small, large))
            print(f"| {form} | {wall:.2f} | {cpu:.2f} | {low:.0f} | {high:.0f} |")


if __name__ == "__main__":
    main()
