"""A network as a peer's user would hold it: none of ompcli's care for layout and precision."""

from torch import Tensor, nn
from torch.nn import functional

from ompcli.archs.layers import Classifier, GlobalPool, replace_layers
from ompcli.archs.network import Network
from ompcli.archs.resnet import PaddedShortcut


class _Shortcut(PaddedShortcut):
    def forward(self, features: Tensor) -> Tensor:
        return functional.pad(features[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.extra))


def unfolded(net: Network, path: int = 0) -> nn.Module:
    """Return a path as an ordinary module in evaluation mode."""
    module = net.copy_stem() + net.copy_head(path)
    _usual_layers(module)
    return module.eval().requires_grad_(False)


def in_default_layout(net: Network) -> Network:
    """Change a network in place, so that nothing in it turns to channels-last."""
    _usual_layers(net)
    net._stem = lambda images: net.layers[: net._cut](images)
    return net


def _linear(ours: Classifier) -> nn.Linear:
    layer = nn.Linear(ours.in_features, ours.out_features)
    layer.weight, layer.bias = ours.weight, ours.bias
    return layer


def _usual_layers(module: nn.Module) -> None:
    pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    replace_layers(module, Classifier, _linear)
    replace_layers(module, GlobalPool, lambda _: pool)
    replace_layers(module, PaddedShortcut, lambda ours: _Shortcut(ours.extra))
