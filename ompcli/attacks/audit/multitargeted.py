"""MultiTargeted (Gowal et al., 2019): a run for each pair of an image and a target class."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ompcli.attacks.criteria import Targeted
from ompcli.attacks.losses import pair_margin
from ompcli.attacks.problem import CustomLoss, Problem
from ompcli.attacks.step import Runs
from ompcli.attacks.verifier import Verifier
from ompcli.core.rows import Rows
from ompcli.core.specs import Loss
from ompcli.models.logits import of_class

CLASSES_AT_ONCE = 9


@dataclass(frozen=True)
class Pairs(Rows):
    """One row for each image and target class. Margins are [pairs, members]."""

    image: Tensor
    """The image's row in the problem."""
    target: Tensor
    points: Tensor
    """The best point so far."""
    clean_margin: Tensor
    margin: Tensor
    """What the target class must still gain at `points`. Infinite on a member that has fallen."""
    rounds: Tensor
    """The keys of the rounds that it has been through, on any path, as bits."""

    @staticmethod
    def nearest(verifier: Verifier, rows: Tensor, count: int, skip: int = 0) -> "Pairs":
        """Pair these images with the `count` classes that are nearest when clean and under attack.

        `skip` passes over that many nearer ones.
        """
        problem, labels = verifier.problem, verifier.problem.labels[rows]
        clean, found = (
            problem.model.class_margins(logits[:, rows], labels)
            for logits in (verifier.clean_logits, verifier.logits)
        )
        distance = (clean + found).nan_to_num(posinf=1e30).amin(0)
        order = distance.scatter(1, labels[:, None], torch.inf).argsort(dim=1, stable=True)
        targets = order[:, :-1][:, skip : skip + count]
        if isinstance(problem.criterion, Targeted):
            targets = problem.criterion.classes(labels)[:, None]
        image, target = rows.repeat_interleave(targets.shape[1]), targets.flatten()
        margin = margins(problem, verifier.clean_logits[:, image], image, target)
        points, unplayed = problem.clean[image], torch.zeros_like(image)
        return Pairs(image, target, points, margin, margin.clone(), unplayed)

    def gap(self) -> Tensor:
        """Return remaining margin / margin gained, for the member on which that is least."""
        gaps = self.margin.clamp_min(0) / (self.clean_margin - self.margin).clamp_min(1e-30)
        return gaps.nan_to_num(torch.inf, torch.inf).amin(1)

    def rank(self) -> Tensor:
        """Return each pair's place among its image's, from the smallest margin."""
        order = self.margin.amin(1).argsort(stable=True)
        order = order[self.image[order].argsort(stable=True)]
        images = self.image[order]
        places = torch.arange(len(self), device=images.device) - torch.searchsorted(images, images)
        return places[order.argsort()]

    def still_open(self, verifier: Verifier) -> Tensor:
        return torch.isin(self.image, verifier.open_rows())

    def offer(self, problem: Problem, rows: Tensor, points: Tensor, logits: Tensor) -> None:
        """Give each of these pairs its point, where that beats its best."""
        new, old = margins(problem, logits, self.image[rows], self.target[rows]), self.margin[rows]
        fallen = new.isinf().sum(1) - old.isinf().sum(1)
        better = (fallen > 0) | ((fallen == 0) & (new.amin(1) < old.amin(1)))
        self.points[rows[better]], self.margin[rows[better]] = points[better], new[better]

    def loss(self, problem: Problem, nearest_members: bool) -> Loss | CustomLoss:
        """Return the loss of each pair's run. `problem` has a row for each pair."""
        if isinstance(problem.criterion, Targeted):
            return "margin"

        def loss(images: Tensor, runs: Runs, bfloat16: bool) -> tuple[Tensor, Tensor, Tensor]:
            logits = problem.model.forward(images, bfloat16)
            labels, targets = problem.labels[runs.row], self.target[runs.row]
            lead = (of_class(logits, targets) - of_class(logits, labels)).detach()
            score = problem.model.score(logits.detach(), labels, lead)
            return logits, pair_margin(logits, labels, targets, nearest_members), score

        return loss


def margins(problem: Problem, logits: Tensor, image: Tensor, target: Tensor) -> Tensor:
    """Return [pairs, members], from the logits of one point for each pair."""
    criterion, labels = problem.criterion, problem.labels[image]
    if not isinstance(criterion, Targeted):
        return of_class(problem.model.class_margins(logits, labels), target).T
    margin = criterion.margin(logits, labels)
    if problem.model.is_noisy:
        return margin.mean(0)[:, None]
    return margin.masked_fill(~criterion.stands(logits, labels), torch.inf).T
