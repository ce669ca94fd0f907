"""The defences, by the name that config.json gives them."""

from ompcli.archs import Own, build_layers, feature_width, is_our_arch
from ompcli.archs.network import Network
from ompcli.core.entry_points import load_entry_point
from ompcli.core.errors import InputError
from ompcli.core.specs import ModelConfig
from ompcli.defences.adv_bnn import AdvBnn
from ompcli.defences.base import Combined, Defence, Plain
from ompcli.defences.l2p import Learn2Perturb
from ompcli.defences.omp import Omp
from ompcli.defences.pni import Pni
from ompcli.defences.se_snn import SeSnn
from ompcli.defences.wca import Wca

_COMPOSING: dict[str, type[Defence]] = {"wca": Wca, "omp": Omp}
"""In the order in which they change a network."""
BASELINES: dict[str, type[Defence]] = {
    "pni": Pni,
    "adv-bnn": AdvBnn,
    "l2p": Learn2Perturb,
    "se-snn": SeSnn,
}


def find_baseline(name: str) -> type[Defence]:
    """Return one of our baselines, or a defence that an installed package has registered."""
    if name in BASELINES:
        return BASELINES[name]
    kind = load_entry_point("ompcli.defences", "defence", name, BASELINES)
    if not (isinstance(kind, type) and issubclass(kind, Defence)):
        raise InputError(f"the entry point '{name}' is no defence: point it at a Defence class")
    return kind


def defence_of(config: ModelConfig) -> Defence:
    kinds = {name: kind for name, kind in _COMPOSING.items() if name in config.defences}
    others = {name: find_baseline(name) for name in config.defences if name not in kinds}
    if others and len(config.defences) > 1:
        raise InputError(f"{next(iter(others))} cannot be combined with another defence")
    parts = [kind.model_validate(config.defences[name]) for name, kind in (kinds | others).items()]
    if len(parts) > 1:
        return Combined(parts=tuple(parts))
    return parts[0] if parts else Plain()


def method_of(config: ModelConfig) -> str:
    """Return a few words on how a model is defended."""
    options, command = config.training.get("options"), str(config.training.get("command"))
    is_adversarial = options.get("adv") if isinstance(options, dict) else " --adv " in command
    if is_adversarial and not config.defences:
        return "adversarially trained"
    return defence_of(config).label


def build_network(config: ModelConfig, pretrained: bool = False, own: Own | None = None) -> Network:
    """Return the network that a config describes. The rest is as for `build_layers`."""
    layers = build_layers(config, pretrained, own)
    layers = defence_of(config).modify(layers, config.preprocessing.shape)
    return Network(layers, feature_width(config.arch))


def is_built_in(config: ModelConfig) -> bool:
    """Whether all of the network's code is ompcli's, and none a library's or a plug-in's."""
    return is_our_arch(config.arch) and config.defences.keys() <= {*_COMPOSING, *BASELINES}
