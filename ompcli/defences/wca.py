"""Weight-Covariance Alignment: learned noise before the classifier, aligned with its weights."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from ompcli.archs.layers import (
    BOTTLENECK,
    CLASSIFIER,
    BatchNorm,
    Classifier,
    Layers,
    Noise,
    alternatives,
)
from ompcli.archs.network import Network
from ompcli.defences.base import Batch, Defence

_AUTHORS_DECAY = 1e-4
_SHARED_LENGTH = 30.0
_TINY = 1e-12


class Anisotropic(Noise):
    """A full covariance, L L^T with L lower triangular."""

    def __init__(self, features: int, trace: float | None) -> None:
        super().__init__()
        root = torch.rand(features, features).tril()
        if trace is not None:
            root *= (trace / root.square().sum()).sqrt()
        self.root = nn.Parameter(root)

    def factor(self) -> Tensor:
        return self.root.tril()


class Isotropic(Noise):
    """A deviation per feature. The authors' name: the covariance is diagonal."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.raw = nn.Parameter(torch.rand(features))

    def factor(self) -> Tensor:
        return functional.softplus(self.raw).diag()


class AlignedClassifier(Classifier):
    """A classifier whose rows start with a large common component, which changes no decision.

    The alignment term pushes each class away from w^T Sigma w = 0, on the side where it began.
    From an ordinary start the classes take both sides, and the noise between them drowns the
    features.
    """

    def reset_parameters(self) -> None:
        super().reset_parameters()
        shared = functional.normalize(torch.randn(self.in_features), dim=0)
        self.weight.data += _SHARED_LENGTH * shared


class Wca(Defence):
    replayable = True
    noise: Literal["aniso", "iso"]
    features: Annotated[int, Field(ge=1, le=4096)]
    """The width of the bottleneck that the noise is added to."""
    loss: Literal["slides", "code"] = "slides"
    trace: Annotated[float, Field(gt=0)] | None = None
    """The trace of the covariance at which its decay balances the alignment term.

    None: the authors' head and weight decay, under which the noise grows too large for SGD.
    """

    @property
    def protocol(self) -> str:
        return "wca"

    @property
    def label(self) -> str:
        return f"WCA {self.noise}"

    def modify(self, layers: Layers, shape: tuple[int, ...]) -> Layers:
        *body, (_, last) = layers.items()
        assert isinstance(last, nn.Linear)
        full = self.noise == "aniso"
        authors = self.trace is None
        head: Layers = {BOTTLENECK: nn.Linear(last.in_features, self.features)}
        if not authors:
            # Without it, half the features die at SGD's rate. It folds into the layer before.
            head["bottleneck_norm"] = BatchNorm(self.features)
        head["bottleneck_relu"] = nn.ReLU()
        head["noise"] = Anisotropic(self.features, self.trace) if full else Isotropic(self.features)
        classifier = Classifier if authors else AlignedClassifier
        return dict(body) | head | {CLASSIFIER: classifier(self.features, last.out_features)}

    def penalty(self, net: Network, batch: Batch) -> Tensor:
        noise, factors = net.noise, net.logit_noise()
        assert noise is not None
        assert factors is not None
        variances = factors.square().sum(-1)  # w_i^T Sigma w_i, for each path and class
        if self.loss == "code":
            variances = variances.sum(-1, keepdim=True)
        alignment = (variances + _TINY).log().sum(-1).mean()
        if self.trace is None:
            decayed = [*noise.parameters(), *net.layers[-1].parameters()]
            return _AUTHORS_DECAY / 2 * sum(p.square().sum() for p in decayed) - alignment
        # Scaling Sigma by s adds ln s to each logarithm, so the two balance at this trace.
        return variances.shape[-1] * noise.factor().square().sum() / self.trace - alignment

    @torch.no_grad()
    def measure(self, net: Network) -> dict[str, float]:
        factors = net.logit_noise()
        assert factors is not None
        # Noise that moves all logits together changes no decision.
        deciding = factors - factors.mean(1, keepdim=True)
        return {
            "alignment": alignment(net),
            "logit_noise": factors.norm(dim=-1).mean().item(),
            "deciding_noise": deciding.norm(dim=-1).mean().item(),
        }


def alignment(net: Network) -> float:
    """Return the mean share of the noise's variance that lies along a class's weights."""
    assert net.noise is not None
    weights = torch.cat([last.get_parameter("weight") for last in alternatives(net.layers[-1])])
    factor = net.noise.factor()
    along = (weights @ factor).square().sum(1) / (weights.square().sum(1) * factor.square().sum())
    return along.mean().item()
