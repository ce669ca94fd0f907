"""ompcli.demo."""

from ompcli.api.attack import attack
from ompcli.api.export import export
from ompcli.api.train import run_training
from ompcli.core.devices import pick_device
from ompcli.core.options import CommonOptions, complete
from ompcli.core.progress import Advance, Note, Progress, silent
from ompcli.core.results import DemoResult
from ompcli.training.places import new_folder


def demo(*, device: str = "auto", seed: int = 0, progress: Progress = silent) -> DemoResult:
    """Train a small OMP-c network on the bundled data, attack it and export one path, offline.

    Everything goes into a new folder, runs/demo, which does not become the default model.
    """
    seed = complete(CommonOptions, {"device": device, "seed": seed})["seed"]
    pick_device(device)
    folder = new_folder("demo")
    options = {"omp": "c", "paths": 4, "adv": "nfgsm", "data": "sample", "limit": 1600}
    options |= {"epochs": 2, "batch_size": 32, "lr": 0.05, "device": device, "seed": seed}
    progress(Note("1. Train"))
    trained = run_training(folder, False, progress, options, remember=False, attacked=100)

    def bar_only(event: Note | Advance) -> None:
        if isinstance(event, Advance):
            progress(event)

    attacked = attack(folder, pgd="8/255", limit=200, device=device, seed=seed, progress=bar_only)
    exported = export(
        folder, path=3, out=folder / "path3.onnx", limit=200, device=device, progress=bar_only
    )
    return DemoResult(train=trained, attack=attacked, export=exported)
