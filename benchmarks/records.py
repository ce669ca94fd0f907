"""The benchmarks' results, kept as JSON. `figures.py` makes the docs' tables from them."""

import json
import os
from pathlib import Path

import torch

from ompcli.core.devices import device_name

RESULTS = Path(os.environ.get("OMPCLI_RESULTS") or Path(__file__).with_name("results"))


def record(benchmark: str, name: str, result: dict, device: torch.device) -> None:
    """Print one result, and put it in place of the last of that name. A GPU has its own file."""
    file = RESULTS / f"{benchmark}{'-gpu' if device.type == 'cuda' else ''}.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(file.read_text()) if file.is_file() else {}
    machine = f"{device_name(device)}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    results[name] = result | {"machine": machine}
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in results.items())
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if benchmark != "commands":  # That prints a table of its own.
        print(name, json.dumps(result), flush=True)
