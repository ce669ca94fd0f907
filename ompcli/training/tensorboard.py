"""A run's metrics as TensorBoard scalars, where TensorBoard is installed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from ompcli.core import distributed

EVENTS = "tensorboard"


@contextmanager
def scalars(folder: Path, first_epoch: int) -> Iterator[Callable[[dict[str, float]], None]]:
    """Yield a function that logs an epoch's line. Earlier events from `first_epoch` on are void."""
    if not (distributed.is_first() and find_spec("tensorboard")):
        yield lambda line: None
        return
    from torch.utils.tensorboard import SummaryWriter

    def log(line: dict[str, float]) -> None:
        for name in line.keys() - {"epoch"}:
            writer.add_scalar(name, line[name], line["epoch"])
        writer.flush()

    with SummaryWriter(folder / EVENTS, purge_step=first_epoch) as writer:
        yield log
