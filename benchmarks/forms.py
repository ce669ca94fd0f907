"""Times the audit of an ONNX file beside that of its torch source.

python benchmarks/forms.py cifar10-plain-adv --limit 200
python benchmarks/forms.py net.py:build --data cifar10 --eps 2/255 --batch-of-1 --int8
"""

import argparse
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from onnxruntime import quantization
from records import record

import ompcli
from ompcli.core.devices import pick_device
from ompcli.models.selection import plain_module
from ompcli.store.resolve import resolve_any


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, images: torch.Tensor) -> None:
        self._feeds = ({"images": image[None].numpy()} for image in images)

    def get_next(self) -> dict | None:
        return next(self._feeds, None)


def write_files(arguments: argparse.Namespace, folder: Path) -> tuple[dict[str, Path], object]:
    """Export the model as its owner would, with torch alone. Return the files, and the data."""
    model = resolve_any(arguments.model, arguments.data)
    images = model.load_data(arguments.data, "test", 64, 0).images()
    module, files = plain_module(model, 0), {"ONNX": folder / "any.onnx"}
    settings = {"input_names": ["images"], "verbose": False}
    torch.onnx.export(module, (images[:2],), files["ONNX"], dynamic_shapes=[{0: "n"}], **settings)
    if arguments.batch_of_1:
        files["ONNX, batch of 1"] = folder / "one.onnx"
        torch.onnx.export(module, (images[:1],), folder / "one.onnx", **settings)
    if arguments.int8:
        files["ONNX, int8"] = folder / "int8.onnx"
        quantization.quantize_static(files["ONNX"], folder / "int8.onnx", Calibration(images))
    return files, arguments.data or model.default_data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="cifar10-plain-adv")
    parser.add_argument("--data")
    parser.add_argument("--eps", default="8/255")
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--batch-of-1", action="store_true", help="Also a file fixed at that.")
    parser.add_argument("--int8", action="store_true", help="Also a quantised file.")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with TemporaryDirectory() as scratch:
        files, data = write_files(arguments, Path(scratch))
        options = {"data": data, "device": arguments.device, "path": 0}
        forms = {}
        for name, model in ({"torch": arguments.model} | files).items():
            ompcli.attack(model, fgsm=arguments.eps, limit=2, **options)  # Pays for the imports.
            started = time.perf_counter()
            result = ompcli.attack(model, audit=arguments.eps, limit=arguments.limit, **options)
            seconds, (row,) = round(time.perf_counter() - started, 2), result.results
            forms[name] = {"seconds": seconds, "standing": round(row.n * row.robust_accuracy)}
    found = {"images": row.n, "forms": forms}
    record("forms", arguments.model, found, pick_device(arguments.device))


if __name__ == "__main__":
    main()
