"""Networks from timm and torchvision."""

import copy
import functools
import re
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ompcli.archs.layers import BACKBONE, CLASSIFIER, Classifier, Layers
from ompcli.core.errors import InputError, OmpError, did_you_mean, first_line, needing
from ompcli.core.specs import Preprocessing

_FOREIGN = r"(timm|torchvision|transformers):|.+\.py(:[\w.]+)?$"
_SHAPE_ERRORS = (AssertionError, RuntimeError, TypeError, ValueError)


def is_foreign(name: object) -> bool:
    """Whether a name is that of someone else's network: a library's, or a class in a file."""
    return isinstance(name, str) and bool(re.match(_FOREIGN, name))


@dataclass(frozen=True)
class Foreign:
    """A library's network, and the images that it is built for."""

    name: str
    preprocessing: Preprocessing
    pretrained_side: int
    """The side of the images that its weights were trained on."""

    def build(self, pretrained: bool) -> nn.Module:
        """Return the network, resized if it has a fixed input size. It takes normalised images."""
        library, _, name = self.name.partition(":")
        size = self.preprocessing.shape[1:]
        try:
            return (_from_timm if library == "timm" else _from_torchvision)(name, size, pretrained)
        except OmpError:
            raise
        except Exception as error:  # Each library, and its downloader, has errors of its own.
            side, reason = self.pretrained_side, first_line(error)
            if isinstance(error, _SHAPE_ERRORS) and size != (side, side):
                raise InputError(
                    f"{library} cannot build {name} for {size[0]}x{size[1]} images ({reason}): "
                    f"give --image-size {side}"
                ) from None
            raise OmpError(
                f"cannot get the weights of {self.name} ({reason}): check the network connection"
            ) from None

    def layers(self, classes: int, pretrained: bool) -> Layers:
        """Return the network as a backbone and a fresh classifier."""
        backbone = self.build(pretrained)
        if self.name.startswith("timm:"):
            backbone.reset_classifier(0)  # type: ignore[operator]
            features = getattr(backbone, "head_hidden_size", None) or backbone.num_features
            return {BACKBONE: backbone, CLASSIFIER: Classifier(features, classes)}  # type: ignore[arg-type]
        place, last = _last_layer(backbone)
        if not isinstance(last, nn.Linear) or hasattr(backbone, "aux_logits"):
            raise InputError(f"{self.name} has no single linear classifier: choose another --arch")
        backbone.set_submodule(place, nn.Identity())
        return {BACKBONE: backbone, CLASSIFIER: Classifier(last.in_features, classes)}

    @torch.no_grad()
    def joined(
        self, backbone: nn.Module, classifier: nn.Module, images: Tensor
    ) -> nn.Module | None:
        """Return the library's network with these `layers`' weights, if it gives their logits."""
        backbone, last = (copy.deepcopy(each).cpu().eval() for each in (backbone, classifier))
        weight, bias = last.get_parameter("weight"), last.state_dict().get("bias")
        with torch.random.fork_rng(devices=[]):
            network: Any = self.build(pretrained=False)
            if self.name.startswith("timm:"):
                network.reset_classifier(len(weight))
            else:
                network.set_submodule(_last_layer(network)[0], nn.Linear(*weight.shape[::-1]))
        missing = network.eval().load_state_dict(backbone.state_dict(), strict=False).missing_keys
        # A head may be a convolution, and a distilled network has two.
        for name, head in network.named_modules():
            if f"{name}.weight" in missing and head.weight.numel() == weight.numel():
                head.weight.copy_(weight.view_as(head.weight))
                if head.bias is not None:
                    head.bias.copy_(torch.zeros(()) if bias is None else bias)
        is_same = torch.allclose(network(images), last(backbone(images)), 1e-3, 1e-3)
        return network if is_same else None


def find_foreign(reference: str, size: tuple[int, int] | None = None) -> Foreign:
    """Return timm:NAME or torchvision:NAME for images of this size, by default its own."""
    library, _, name = reference.partition(":")
    if library == "timm":
        timm = _timm()
        # timm also takes folders and repositories as names, which a model's config must not give.
        if not re.fullmatch(r"[\w.-]+", name) or not timm.is_model(name):
            raise _unknown(reference, timm.list_models())
        if "." in name and name not in timm.list_pretrained():
            raise _unknown(reference, timm.list_pretrained())
        facts = timm.get_pretrained_cfg(name)
        side, crop, method = facts.input_size[-1], min(1, facts.crop_pct), facts.interpolation
        mode: Any = facts.crop_mode or "center"
    else:
        from torchvision import models

        if library != "torchvision":
            raise InputError(f"the weights of {reference} lack its graph: copy the model again")
        if name not in models.list_models(models):
            raise _unknown(reference, models.list_models(models))
        facts = models.get_model_weights(name).DEFAULT.transforms()
        side, method = facts.crop_size[0], facts.interpolation.value
        crop, mode = side / facts.resize_size[0], "center"
    height, width = size or (side, side)
    inputs = Preprocessing(
        channels=3,
        height=height,
        width=width,
        mean=facts.mean,
        std=facts.std,
        crop=crop,
        crop_mode=mode,
        interpolation="bilinear" if method == "bilinear" else "bicubic",
        resizes=True,
    )
    return Foreign(reference, inputs, side)


def _from_timm(name: str, size: tuple[int, int], pretrained: bool) -> nn.Module:
    if pretrained and not _timm().get_pretrained_cfg(name).has_weights:
        raise InputError(f"timm has no weights for {name}: choose from its list_pretrained()")
    resized = {"img_size": size[0] if size[0] == size[1] else size}
    arguments = resized if _must_be_resized(name, size) else {}
    return _timm().create_model(name, pretrained=pretrained, **arguments)


@functools.cache
def _must_be_resized(name: str, size: tuple[int, int]) -> bool:
    """Whether a timm network refuses this size. Some that state a fixed size take others too."""
    facts = _timm().get_pretrained_cfg(name)
    if not facts.fixed_input_size or size == tuple(facts.input_size[1:]):
        return False
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            _timm().create_model(name).eval()(torch.zeros(2, 3, *size))
    except _SHAPE_ERRORS:
        return True
    return False


def _from_torchvision(name: str, size: tuple[int, int], pretrained: bool) -> nn.Module:
    from torchvision import models

    if name.startswith("vit_"):
        vit = models.get_model(name, image_size=size[0])
        if pretrained:
            state = models.get_model_weights(name).DEFAULT.get_state_dict(check_hash=True)
            resize = models.vision_transformer.interpolate_embeddings
            vit.load_state_dict(resize(size[0], vit.patch_size, state))
        return vit
    if not pretrained and name in ("googlenet", "inception_v3"):
        # These two are laid out otherwise when they come with weights.
        return models.get_model(name, transform_input=True, init_weights=False)
    return models.get_model(name, weights="DEFAULT" if pretrained else None)


def _last_layer(network: nn.Module) -> tuple[str, nn.Module]:
    return [each for each in network.named_modules() if isinstance(each[1], nn.Conv2d | nn.Linear)][
        -1
    ]


def _timm() -> ModuleType:
    return needing("timm", "timm")


def _unknown(reference: str, names: list[str]) -> InputError:
    library, _, name = reference.partition(":")
    hint = did_you_mean(name, names)
    return InputError(f"{library} has no '{name}': {hint}See {library}'s list_models()")
