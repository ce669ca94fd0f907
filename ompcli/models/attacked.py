"""The attacked model: how it is run, and what counts as fooling it."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from ompcli.core.devices import batch_size_for, exact_float32, mixed_precision, padded_size, precise
from ompcli.core.draws import Draws
from ompcli.models.logits import LARGEST, is_right, margin, split_logits
from ompcli.models.replay import Replay


@dataclass(eq=False)
class AttackedModel:
    """One or more classifiers, its members, that are attacked with one perturbation.

    Its logits are [members, batch, classes]. Subclasses are models that answer at random.
    """

    module: nn.Module
    """Frozen. Gives [members, batch, classes], or [batch, classes] for a single member."""
    device: torch.device
    batch_size: int | None = None
    probabilities: bool = False
    """Whether the module ends in a softmax, which is then undone."""
    channels_last: bool = True
    has_gradients: bool = True
    autocast: bool = True
    """Whether an attack may run it in bfloat16."""
    width: int | None = None
    """As `batch_size_for` takes it."""
    members: int = 1
    batch_dependent: bool = False
    """Whether an image's answer depends on the others in its batch. It is then scored alone."""
    users_code: bool = False
    """Whether the module is someone else's, whose code may change between two runs."""
    replays: bool = False
    """Whether a GPU may replay the passes of an attack's search as CUDA graphs."""

    is_noisy: ClassVar[bool] = False
    """Whether its answers vary from query to query."""
    is_random: ClassVar[bool] = False
    """Whether even `forward` and `logits` vary, since the noise cannot be switched off."""
    eot_draws: ClassVar[int] = 0
    """The draws that `forward` gives as members, over which a gradient is averaged (EOT)."""

    right = staticmethod(is_right)

    def batch_for(self, images: Tensor | torch.Size, draws: int = 0) -> int:
        """Return the images in a batch, if each is to get `eot_logits` with this many draws."""
        shape = images.shape if isinstance(images, Tensor) else images
        return self.batch_size or batch_size_for(self.device, shape, self.width)

    def forward(self, images: Tensor, bfloat16: bool = False) -> Tensor:
        """Return the logits that an attack differentiates, for one batch."""
        return self._run(images, bfloat16, searching=True)

    def logits(self, images: Tensor, *, searching: bool = False) -> Tensor:
        """Return the logits that count: in float32, for any number of images.

        They come from the module's own code, and from a replay only for an attack's search.
        """
        size = 1 if self.batch_dependent else AttackedModel.batch_for(self, images)
        with torch.no_grad(), exact_float32():
            return torch.cat(
                [self._run(batch, False, searching) for batch in images.split(size)], 1
            )

    def query(self, images: Tensor) -> Tensor:
        """Return what one query gives: each member's logits, with a fresh draw of any noise."""
        return self._run(images, bfloat16=False)

    def eot_logits(self, images: Tensor, draws: Draws, key: str, count: int) -> Tensor:
        """Return `count` draws of a random model's logits, as members."""
        return self.forward(images)

    def chances(
        self, images: Tensor, logits: Tensor, labels: Tensor, draws: Draws, count: int
    ) -> Tensor:
        """Return [members, batch]: the chance of a right answer, on draws that no attack saw."""
        return precise(is_right(logits, labels))

    def never_gives(self, logits: Tensor, classes: Tensor) -> Tensor:
        """Return [batch]: whether no member answers with the image's class."""
        return ~is_right(logits, classes).any(0)

    def always_gives(self, logits: Tensor, classes: Tensor) -> Tensor:
        """Return [batch]: whether every member answers with the image's class."""
        return is_right(logits, classes).all(0)

    def score(self, logits: Tensor, labels: Tensor, lead: Tensor | None = None) -> Tensor:
        """Return [batch], which ranks an image's candidates: the higher, the more adversarial.

        It is the number of members that are wrong, and then the mean of their `lead`: by default
        the margin.
        """
        lead = margin(logits, labels) if lead is None else lead
        mean = precise(lead.nan_to_num(torch.inf)).mean(0)
        return (~is_right(logits, labels)).sum(0) + mean.atan() / math.pi

    def class_margins(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return [members, batch, classes]: what each class must gain to start changing answers.

        It is infinite for the true class, and for a member that is already wrong.
        """
        true, others = split_logits(logits, labels)
        wrong = ~is_right(logits, labels)
        return (true[..., None] - others).masked_fill(wrong[..., None], torch.inf)

    def _run(self, images: Tensor, bfloat16: bool, searching: bool = False) -> Tensor:
        count, is_small = len(images), False
        if self.device.type == "cuda" and not self.batch_dependent:
            if extra := padded_size(count, AttackedModel.batch_for(self, images)) - count:
                images = torch.cat([images, images[:1].detach().expand(extra, -1, -1, -1)])
            # A larger batch keeps the GPU busy anyway, and its graph would hold much memory.
            is_small = 4 * len(images) <= batch_size_for(self.device, images.shape, self.width)
        if searching and is_small and self.replays:
            logits = self._replay(images, bfloat16)
        else:
            logits = _call(self.module, self.device, self.channels_last, images, bfloat16)
        if self.probabilities:
            logits = logits.clamp_min(torch.finfo(torch.float32).tiny).log()
        return (logits if logits.ndim == 3 else logits[None])[:, :count].clamp(-LARGEST, LARGEST)

    @cached_property
    def _replay(self) -> Replay:
        return Replay(partial(_call, self.module, self.device, self.channels_last))


def _call(
    module: nn.Module, device: torch.device, channels_last: bool, images: Tensor, bfloat16: bool
) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    with mixed_precision(device, bfloat16):
        # A copy, since a module may normalise its input in place.
        return module(images.clone(memory_format=layout)).float()
