import itertools
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from helpers import config, warmed
from ompcli.archs import ARCHS
from ompcli.defences import build_network, defence_of
from ompcli.defences.base import CLEAN, Batch
from ompcli.defences.omp import omp_layer
from ompcli.models.folding import classifier
from plugins import install


@pytest.mark.parametrize("position", "abc")
@pytest.mark.parametrize("arch", ARCHS)
def test_a_frozen_path_is_the_networks_own(arch, position):
    model = config(arch, 7, (2, 28, 37), omp={"layer": omp_layer(arch, position), "paths": 2})
    net, images = warmed(model), torch.rand(3, 2, 28, 37)
    with torch.no_grad():
        logits = net(images)
    assert logits.shape == (2, 3, 7)
    assert not torch.allclose(logits[0], logits[1])
    torch.testing.assert_close(classifier(net, 1)(images), logits[1], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("arch", "count"), [("resnet20", 269_722), ("resnet32", 464_154), ("resnet18", 11_173_962)]
)
def test_the_well_known_parameter_counts(arch, count):
    net = build_network(config(arch, shape=(3, 32, 32)))
    assert sum(parameter.numel() for parameter in net.parameters()) == count


def test_each_path_keeps_its_own_statistics():
    net = build_network(config(omp={"layer": "conv1", "paths": 3})).train()
    images = torch.rand(8, 1, 28, 28)
    net(images, [1])
    means = net.layers.norm1.running_mean
    torch.testing.assert_close(means[1], 0.1 * net.branch[1](images).mean((0, 2, 3)))
    assert not means[[0, 2]].any()


def weights_of(path):
    return [parameter.flatten() for parameter in path.parameters() if parameter.ndim > 1]


@pytest.mark.parametrize("layer", ["conv1", "block2_2", "block2_1", "linear"])
def test_the_loss_is_the_papers(layer):
    model = config(omp={"layer": layer, "paths": 3, "weight": 0.1})
    net = warmed(model)
    batch = Batch(torch.rand(4, 1, 28, 28), torch.arange(4), torch.arange(4), range(3))
    entropy = sum(functional.cross_entropy(z, batch.labels) for z in net(batch.images)) / 3
    products = [
        a @ b
        for first, second in itertools.combinations(net.branch, 2)
        for a, b in itertools.product(weights_of(first), weights_of(second))
        if a.shape == b.shape
    ]
    (loss,) = defence_of(model).losses(net, batch, CLEAN)
    torch.testing.assert_close(loss, entropy + 0.1 * sum(product**2 for product in products))


@pytest.mark.parametrize("name", ARCHS)
def test_an_architectures_facts_are_true(name):
    arch, net = ARCHS[name], build_network(config(name))
    layers = dict(net.layers.named_children())
    assert {arch.first, arch.middle, arch.first_activation} <= layers.keys()
    assert net.width == arch.width == layers[arch.first].out_channels


@pytest.mark.parametrize(
    ("options", "source", "message"),
    [
        ("", "ARCH = 1 / 0", "cannot be imported from"),
        ("", "ARCH = 3", "is no architecture"),
        ("", "ARCH = Arch(lambda *_: {}, Schedule(1, 0.1, 8))", "has no classifier"),
        ("--omp a", "ARCH = Arch(dict, Schedule(1, 0.1, 8))", "names no layer for --omp a"),
        ("--recipe paper", "ARCH = Arch(dict, Schedule(1, 0.1, 8))", "have no recipe"),
    ],
)
def test_a_faulty_plug_in_gets_one_line(options, source, message, cli, tiny, monkeypatch, tmp_path):
    Path(f"{tmp_path.name}.py").write_text(f"from ompcli.archs.base import *\n{source}")
    points = f'{{"ompcli.archs" = {{mine = "{tmp_path.name}:ARCH"}}}}'
    Path("pyproject.toml").write_text(f'[project]\nname = "mine"\nentry-points = {points}')
    install(tmp_path, monkeypatch)
    status, _, err = cli(f"train --arch mine --data {tiny} {options}")
    assert (status, err.count("\n")) == (2, 1)
    assert message in err
