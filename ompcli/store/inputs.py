"""The images that a network gets, where it does not say so itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from ompcli.core.errors import InputError
from ompcli.core.specs import Preprocessing
from ompcli.data import has_one_size, is_folder, natural_shape
from ompcli.data.named import NAMED

Found = TypeVar("Found")


@dataclass(frozen=True)
class Images:
    """What the user says of the images."""

    data: str | Path | None = None
    part: str = "test"
    size: int | None = None
    labels: str | Path | None = None

    def fitting(
        self, name: object, stated: Sequence[int], attempt: Callable[[Preprocessing], Found]
    ) -> Found:
        """Return the first attempt that raises no InputError, in the data's colours and then not.

        Args:
            stated: The channels, height and width that the network takes, with 0 for any.
        """
        channels, height, width = stated
        height, width = self.size or height, self.size or width
        choices = [channels or 3, channels or 1]
        if not (height and width) or (not channels and self.data is not None):
            if self.data is None:
                raise InputError(f"{name} does not say what images it takes: give --data")
            if not height and is_folder(self.data) and not has_one_size(self.data, self.part):
                raise InputError(f"{self.data} has images of several sizes: give --image-size")
            shape = natural_shape(self.data, self.part, labels=self.labels)
            height, width = height or shape[1], width or shape[2]
            other = shape[0] if self.data in NAMED else {1: 3, 3: 1}.get(shape[0], shape[0])
            choices = [channels or shape[0], channels or other]
        errors = []
        for count in dict.fromkeys(choices):
            sizes = {"channels": count, "height": height, "width": width}
            try:
                return attempt(Preprocessing.model_validate(sizes | {"resizes": bool(self.size)}))
            except InputError as error:
                errors.append(error)
        raise errors[0]
