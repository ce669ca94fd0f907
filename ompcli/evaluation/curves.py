"""One attack at several radii. What falls at one radius has fallen at every larger one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ompcli.attacks.base import Attack
from ompcli.attacks.planning import find_attack
from ompcli.attacks.problem import Problem, radii
from ompcli.attacks.verifier import Verifier
from ompcli.core.specs import AttackSpec


def curves(specs: Sequence[AttackSpec]) -> list[list[AttackSpec]]:
    """Group the specs that differ only in radius, from the smallest.

    A protocol that scores the last iterate has no smaller ball inside it, and stands alone.
    """
    groups: dict[object, list[AttackSpec]] = {}
    for spec in dict.fromkeys(specs):
        step = None if spec.steps == 1 else spec.step_size
        alike = spec.model_copy(update={"eps": -1, "step_size": step})
        groups.setdefault(alike if spec.keep == "worst" and spec.eps else spec, []).append(spec)
    return [sorted(group, key=lambda spec: spec.eps) for group in groups.values()]


class Curve:
    """The attacks of one group, on one chunk of images."""

    def __init__(self, specs: Sequence[AttackSpec]) -> None:
        self.specs, self._kind = specs, find_attack(specs[0].attack)
        self._attacks = [self._kind(spec) for spec in specs]
        self.uses_clean_gradient = specs[0].eps > 0 and self._attacks[0].uses_clean_gradient

    def run(self, problem: Problem, clean_logits: Tensor) -> Iterator[Verifier]:
        """Attack one path, and yield the result at each radius in turn."""
        # Only a single fixed classifier simply stands or falls.
        is_binary = len(clean_logits) == 1 and not problem.model.is_noisy
        if len(self.specs) > 1 and self._kind.descends and is_binary:
            return self._descending(problem, clean_logits)
        return self._ascending(problem, clean_logits)

    def _ascending(self, problem: Problem, clean_logits: Tensor) -> Iterator[Verifier]:
        """Start each radius from the last one's candidates, so that fallen images are left out."""
        earlier = None
        for place, attack in enumerate(self._attacks):
            part = replace(problem, eps=radii(attack.spec.eps, problem.clean))
            verifier = Verifier(_reporting(part, place, len(self.specs)), clean_logits)
            if earlier:
                verifier.adopt(slice(None), earlier, slice(None))
            if attack.spec.eps > 0:
                attack.screen(verifier.problem, verifier)
                attack.run(verifier.problem, verifier)
            yield (earlier := verifier)

    def _descending(self, problem: Problem, clean_logits: Tensor) -> Iterator[Verifier]:
        """Walk each image down from the largest radius, and stop at the first that it withstands.

        The attack's cheap part does the walking. Its whole then runs once for all images together,
        each at its own radius, and those that fall to it walk on.
        """
        sizes = problem.eps.new_tensor([spec.eps for spec in self.specs]).view(-1, 1, 1, 1)
        fallen, standing = Verifier(problem, clean_logits), Verifier(problem, clean_logits)
        level = torch.full_like(problem.labels, len(sizes) - 1)
        walking, waiting = standing.open_rows(), level[:0]
        while len(walking) or len(waiting):
            attack: Attack = self._kind(self.specs[-1], on_curve=True)
            rows = walking if len(walking) else waiting.sort().values
            part = replace(problem[rows], eps=sizes[level[rows]])
            verifier = Verifier(_reporting(part, 0, 1), clean_logits[:, rows])
            if len(walking):
                attack.screen(part, verifier)
            else:
                verifier.adopt(slice(None), standing, rows)
                attack.run(part, verifier)
            stood = torch.zeros_like(rows, dtype=torch.bool).index_fill_(0, verifier.open_rows(), 1)
            standing.adopt(rows[stood], verifier, stood)
            fallen.adopt(rows[~stood], verifier, ~stood)
            waiting = torch.cat([waiting, rows[stood]]) if len(walking) else waiting[:0]
            level[rows[~stood]] -= 1
            walking = rows[~stood & (level[rows] >= 0)]
        for place, spec in enumerate(self.specs):
            verifier = Verifier(replace(problem, eps=radii(spec.eps, problem.clean)), clean_logits)
            verifier.adopt(level < place, fallen, level < place)
            verifier.adopt(level == place, standing, level == place)
            for flags in ("masked", "zero_gradient", "within_reach"):
                getattr(verifier, flags)[level > place] = getattr(standing, flags)[level > place]
            yield verifier


def _reporting(problem: Problem, place: int, count: int) -> Problem:
    return replace(problem, report=lambda share: problem.report((place + share) / count))
