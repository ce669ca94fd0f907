"""Networks from timm and torchvision."""

import re
from dataclasses import dataclass
from types import ModuleType

from torch import nn

from ompcli.archs.layers import Classifier, Layers
from ompcli.core.errors import InputError, OmpError, did_you_mean, first_line, needing
from ompcli.core.specs import Preprocessing


def is_foreign(name: object) -> bool:
    return isinstance(name, str) and name.startswith(("timm:", "torchvision:"))


@dataclass(frozen=True)
class Foreign:
    """A library's network, and what its pretrained weights expect."""

    name: str
    preprocessing: Preprocessing

    def build(self, pretrained: bool) -> nn.Module:
        """Return the network. It takes normalised images."""
        library, _, name = self.name.partition(":")
        try:
            if library == "timm":
                return _timm().create_model(name, pretrained=pretrained)
            from torchvision import models

            if not pretrained and name in ("googlenet", "inception_v3"):
                # These two are laid out otherwise when they come with weights.
                return models.get_model(name, transform_input=True, init_weights=False)
            return models.get_model(name, weights="DEFAULT" if pretrained else None)
        except Exception as error:  # Each library, and its downloader, has errors of its own.
            raise OmpError(
                f"cannot get the weights of {self.name} ({first_line(error)}): "
                "check the network connection"
            ) from None

    def layers(self, classes: int, pretrained: bool) -> Layers:
        """Return the network as a backbone and a fresh classifier."""
        backbone = self.build(pretrained)
        if self.name.startswith("timm:"):
            backbone.reset_classifier(0)  # type: ignore[operator]
            features = getattr(backbone, "head_hidden_size", backbone.num_features)
            return {"backbone": backbone, "linear": Classifier(features, classes)}  # type: ignore[arg-type]
        place, last = [item for item in backbone.named_modules() if _has_weights(item[1])][-1]
        if not isinstance(last, nn.Linear) or hasattr(backbone, "aux_logits"):
            raise InputError(f"{self.name} has no single linear classifier: choose another --arch")
        backbone.set_submodule(place, nn.Identity())
        return {"backbone": backbone, "linear": Classifier(last.in_features, classes)}


def find_foreign(reference: str) -> Foreign:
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
        mode = facts.crop_mode or "center"
    else:
        from torchvision import models

        if name not in models.list_models(models):
            raise _unknown(reference, models.list_models(models))
        facts = models.get_model_weights(name).DEFAULT.transforms()
        side, method = facts.crop_size[0], facts.interpolation.value
        crop, mode = side / facts.resize_size[0], "center"
    inputs = Preprocessing(
        channels=3,
        height=side,
        width=side,
        mean=facts.mean,
        std=facts.std,
        crop=crop,
        crop_mode=mode,
        interpolation="bilinear" if method == "bilinear" else "bicubic",
        resizes=True,
    )
    return Foreign(reference, inputs)


def _has_weights(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Conv2d | nn.Linear)


def _timm() -> ModuleType:
    return needing("timm", "timm")


def _unknown(reference: str, names: list[str]) -> InputError:
    library, _, name = reference.partition(":")
    hint = did_you_mean(name, names)
    return InputError(f"{library} has no '{name}': {hint}See {library}'s list_models()")
