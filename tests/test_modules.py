"""Modules as people write them, in ompcli.audit and ompcli.pgd."""

import threading
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import ompcli
from ompcli.core.devices import has_bfloat16, pick_device
from own_network import (
    EFFORT,
    EPS,
    MEAN,
    STD,
    Around,
    figures,
    held_out,
    normalising,
    reference,
    trained,
)

pytestmark = pytest.mark.filterwarnings("ignore")
Pair = namedtuple("Pair", "aux_logits logits")


def features(net, images):
    return net.inner.features((images - MEAN) / STD)


OUTPUTS = {
    "logits first": lambda net, x: (net(x), features(net, x)),
    "features first": lambda net, x: [features(net, x), net(x)],
    "label first": lambda net, x: (net(x).argmax(1), net(x).softmax(1)),
    "dict": lambda net, x: {"embedding": net(x).flip(1), "out": net(x), "loss": None},
    "attribute": lambda net, x: SimpleNamespace(logits=net(x)),
    "named tuple": lambda net, x: Pair(-net(x), net(x)),
    "pooled": lambda net, x: net(x)[..., None, None],
}
CALLS = OUTPUTS | {
    "squeezed": lambda net, x: net(x).squeeze().log_softmax(1),
    "batch of 1": lambda net, x: net(x.view(1, 1, 28, 28)),
    "batch of 16": lambda net, x: net(x.view(16, 1, 28, 28)),
    "batch of at most 8": lambda net, x: net(x + torch.zeros(8, 1, 1, 1)[: len(x)]),
    "numpy": lambda net, x: net(torch.from_numpy(x.numpy())),
}


def audit(module):
    return ompcli.audit(module, *held_out(), EPS, effort=EFFORT, device="cpu")


@pytest.mark.parametrize("name", CALLS)
def test_a_forward_pass_of_any_habit_gets_the_plain_figures(name):
    assert figures(audit(Around(normalising(), CALLS[name]))) == figures(reference())


@pytest.mark.parametrize("name", OUTPUTS)
def test_pgd_finds_the_logits(name):
    found, wanted = (
        ompcli.pgd(module, *held_out(), EPS, random_start=False, steps=3)
        for module in (Around(normalising(), OUTPUTS[name]), normalising())
    )
    assert (found == wanted).float().mean() > (0.6 if name == "label first" else 0.99)


def with_a_lock():
    module = normalising()
    module.lock = threading.Lock()
    return module


def with_a_hook_that_writes_to_the_original():
    module = Around(normalising(), lambda net, x: (net(x), net.seen)[1])
    module.inner.inner.register_forward_hook(lambda *call: setattr(module.inner, "seen", call[2]))
    return module


def reparametrised(change):
    net = trained()
    change(net.conv)
    return normalising(net)


MODULES = {
    "lock": with_a_lock,
    "hook": with_a_hook_that_writes_to_the_original,
    "weight_norm": lambda: reparametrised(nn.utils.weight_norm),
    "parametrised": lambda: reparametrised(parametrizations.weight_norm),
    "pruned": lambda: reparametrised(lambda layer: prune.identity(layer, "weight")),
    "float64": lambda: normalising().double(),
    "casts its input": lambda: Around(normalising().double(), lambda net, x: net(x.double())),
    "parallel": lambda: nn.DataParallel(normalising()),
    "compiled": lambda: torch.compile(normalising(), backend="eager"),
    "traced": lambda: torch.jit.trace(normalising(), held_out()[0][:2]),
    "frozen": lambda: torch.jit.freeze(torch.jit.trace(normalising(), held_out()[0][:2])),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_of_any_make_gets_the_plain_figures_and_is_left_as_it_was(name):
    module = MODULES[name]() if name in ("traced", "frozen") else MODULES[name]().train()
    before = {key: value.clone() for key, value in module.state_dict().items()}
    assert figures(audit(module)) == figures(reference())
    torch.testing.assert_close(dict(module.state_dict()), before, rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in module.parameters())
    assert name in ("traced", "frozen") or all(layer.training for layer in module.modules())


@pytest.mark.parametrize("name", ["half", "int8"])
def test_low_precision_ends_no_higher_than_by_transfer(name):
    labels, half = held_out()[1], normalising().half()
    module = torch.ao.quantization.quantize_dynamic(normalising()) if name == "int8" else half
    examples = reference().adversarial.to(torch.half if name == "half" else torch.float32)
    answers = torch.cat([module(image[None]) for image in examples]).argmax(1)
    assert audit(module).robust_accuracy <= (answers == labels).double().mean() + 0.02


@pytest.mark.parametrize(
    "last", [lambda s: s, lambda s: s[:, 0], torch.sigmoid, lambda s: (40 * s).sigmoid().squeeze()]
)
def test_one_output_for_two_classes_gets_the_exact_figure(last):
    images, linear = held_out()[0], nn.Sequential(nn.Flatten(), nn.Linear(784, 1))
    weight = linear[1].weight.detach().view(1, 1, 28, 28)
    labels = (linear(images)[:, 0] > 0).long()
    side = (2 * labels - 1).view(-1, 1, 1, 1)
    worst = (images - 0.01 * side * weight.sign()).clamp(0, 1)
    standing = (linear(worst)[:, 0] > 0) == labels
    module = Around(linear, lambda net, x: last(net(x)))
    found = ompcli.audit(module, images, labels, 0.01)
    assert 0 < standing.sum() < len(images)
    assert (found.clean_accuracy, found.scores.bool().tolist()) == (1, standing.tolist())


def test_a_module_that_gives_no_scores_is_refused():
    with pytest.raises(ompcli.InputError, match=r"gave torch\.int64 \(2,\): return its logits"):
        audit(Around(normalising(), lambda net, x: net(x).argmax(1)))


def test_mps_is_chosen_only_by_name(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(ompcli.InputError, match="needs an Apple GPU"):
        pick_device("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert pick_device("mps").type == "mps" != pick_device("auto").type
    assert not has_bfloat16(pick_device("mps"))
