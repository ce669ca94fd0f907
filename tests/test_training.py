import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ompcli
from helpers import OMP, SLOW, SMALL, config, sample, stop_after, warmed, weights, write_npz
from ompcli.archs.layers import Paths
from ompcli.archs.network import Network
from ompcli.defences import build_network
from ompcli.defences.base import Batch, Defence
from ompcli.defences.omp import Omp
from ompcli.store.resolve import resolve
from ompcli.training import fit
from ompcli.training.choices import canonical
from ompcli.training.initial import inherit
from ompcli.training.muon import Muon, orthogonalised
from ompcli.training.plan import make_plan
from ompcli.training.trainer import Trainer
from ompcli.training.validation import Validated, hold_out


def plan(**options):
    return make_plan(canonical({"data": "sample", "limit": 64} | options))


@pytest.mark.parametrize(
    ("options", "batch", "rates"),
    [
        ({"arch": "vgg16"}, 512, [0.05] * 60 + [5e-3] * 60 + [5e-4] * 40 + [5e-5] * 40),
        ({"arch": "resnet20"}, 512, [0.1] * 150 + [0.01] * 100 + [0.001] * 100),
        ({"wca": "aniso"}, 128, [0.01] * 200 + [1e-3] * 200 + [1e-4] * 200),
    ],
)
def test_the_papers_schedules(options, batch, rates):
    recipe = plan(recipe="paper", **options).recipe
    assert [recipe.rate(epoch, 0.5) for epoch in range(recipe.epochs)] == pytest.approx(rates)
    assert recipe.batch_size == batch


@pytest.mark.parametrize("arch", ["vgg16", "resnet20"])
def test_the_papers_adversary(arch):
    made = plan(recipe="paper", arch=arch, omp="a", adv="pgd")
    adversary = made.recipe.adversary_in(10)
    assert made.recipe.adversary_in(9) is None
    assert (adversary.eps, adversary.steps, adversary.step_size) == (0.013, 7, 0.01)
    assert made.config.preprocessing.mean == ()
    assert not made.recipe.caps_penalties
    assert made.config.defences["omp"]["shared_statistics"]


def test_algorithm_1_takes_a_clean_step_and_then_an_adversarial_one():
    made = plan(recipe="paper", omp="c", paths=4, adv="pgd", augment="none", limit=4)
    net, calls = build_network(made.config), []
    net.register_forward_pre_hook(lambda _, args: calls.append((net.training, *args)))
    ascended = []

    def watch(_, inputs, logits):
        logits.register_hook(
            lambda g: ascended.append(g.flatten(1).any(1).nonzero()[:, 0].tolist())
        )

    net.register_forward_hook(watch)
    trainer = Trainer(net, Defence(), made.recipe, made.train, torch.device("cpu"))
    trainer.optimisers.each["optimiser"].register_step_post_hook(
        lambda *_: calls.append(("step", None, ()))
    )
    trainer.epoch(10, lambda share: None)
    update = [(True, 4), ("step", 0)]
    assert [(mode, len(paths)) for mode, _, paths in calls] == update + [(False, 4)] * 7 + update
    # All paths cost one pass, and the adversary ascends the loss of one that it draws at each step.
    assert [len(paths) for paths in ascended] == [4] + [1] * 7 + [4]
    assert len({paths[0] for paths in ascended[1:8]}) > 1
    assert (calls[9][1] - calls[0][1]).abs().max().item() == pytest.approx(0.013, abs=1e-6)


@pytest.mark.parametrize(
    ("adv", "noise", "reach"),
    [("nfgsm", None, 3), ("nfgsm", 1, 2), ("auto", 0, 1), ("pgd", None, 1)],
)
def test_the_fast_adversaries_reach(adv, noise, reach):
    net, images = warmed(config()), torch.full((8, 1, 28, 28), 0.5)
    batch = Batch(images, torch.arange(8), torch.arange(8), [0])
    moved = plan(adv=adv, adv_noise=noise).recipe.adversary(net, batch) - images
    assert moved.abs().max().item() == pytest.approx(reach * 8 / 255, rel=0.01)


@pytest.mark.parametrize("options", [{}, {"adv": "pgd"}, {"adv": "auto", "eps": 0.3}], ids=str)
def test_noise_that_no_adversary_would_take_is_refused(options):
    with pytest.raises(ompcli.InputError, match="--adv-noise is N-FGSM's"):
        plan(adv_noise=1, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"omp": "b", "paths": 3, "arch": SMALL},
        pytest.param({"omp": "c", "adv": "nfgsm", "finish": "pgd", "adv_steps": 2}, marks=SLOW),
        {
            "omp": "b",
            "paths": 2,
            "all_paths": True,
            "adv": "nfgsm",
            "optimiser": "sgd",
            "arch": SMALL,
        },
        {"wca": "iso", "omp": "a", "paths": 2, "adv": "nfgsm", "arch": SMALL},
        {"wca": "aniso", "recipe": "paper", "lr": 0.003},
    ],
)
def test_a_run_learns(options, tiny, device):
    result = ompcli.train(
        **{"lr": 0.02} | options, data=tiny, epochs=9, batch_size=8, device=device
    )
    assert min(result.clean_accuracy) > 0.8
    assert result.measures.get("max_cosine", 0) < 0.1
    lines = (result.run / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["epoch"] for line in lines] == list(range(1, 10))
    assert all(
        str(tiny.parent) not in (result.run / f).read_text() for f in ("config.json", "README.md")
    )


def test_training_in_bfloat16_learns(tiny, monkeypatch):
    monkeypatch.setattr("ompcli.training.trainer.has_bfloat16", lambda device: True)
    options = {"omp": "b", "paths": 2, "wca": "aniso", "limit": 24}
    result = ompcli.train(data=tiny, epochs=4, batch_size=6, lr=0.02, **options)
    losses = [
        json.loads(x)["loss"] for x in (result.run / "metrics.jsonl").read_text().splitlines()
    ]
    assert losses[-1] < losses[0]


@SLOW
def test_a_wide_layers_penalty_does_not_diverge(tiny):
    result = ompcli.train(
        optimiser="sgd",
        arch="vgg11",
        omp_at="conv7",
        paths=3,
        data=tiny,
        limit=12,
        epochs=2,
        batch_size=2,
        lr=0.02,
    )
    assert result.measures["max_cosine"] < 1e-2


def test_a_resumed_run_is_the_unbroken_one(tiny):
    options = {"data": tiny, "omp": "b", "paths": 4, "wca": "aniso", "adv": "nfgsm", "epochs": 3}
    options |= {"arch": SMALL, "batch_size": 16, "device": "cpu"}
    whole = ompcli.train(**options)
    with pytest.raises(KeyboardInterrupt):
        ompcli.train(out="broken", resume=True, progress=stop_after(1), **options)
    with pytest.raises(ompcli.InputError, match="unfinished"):
        ompcli.attack()
    with pytest.raises(ompcli.InputError, match=r"--epochs 3 \(now 4\)"):
        ompcli.train(out="broken", resume=True, **options | {"epochs": 4})
    resumed = ompcli.train(resume=True, device="cpu")
    assert weights("broken") == weights(whole.run)
    assert ompcli.train(out="broken", resume=True, **options) == resumed


def test_resuming_on_other_data_is_refused():
    with pytest.raises(KeyboardInterrupt):
        ompcli.train(data=write_npz("data.npz"), epochs=2, progress=stop_after(1))
    with pytest.raises(ompcli.InputError, match="data has changed"):
        ompcli.train(data=write_npz("data.npz", seed=1), epochs=2, resume=True)


def test_a_run_never_overwrites_another(tiny):
    first = ompcli.train(data=tiny, epochs=1).run
    before = weights(first)
    second = ompcli.train(data=tiny, epochs=1, lr=0.01).run
    assert (first, second) == (Path("runs/tiny-resnet20"), Path("runs/tiny-resnet20-2"))
    for out, message in ((first, "holds a run"), ("runs", "not empty")):
        with pytest.raises(ompcli.InputError, match=message):
            ompcli.train(data=tiny, epochs=1, out=out)
    assert weights(first) == before != weights(second)
    assert resolve(None).name == str(second)


def test_two_commands_cannot_train_one_folder(tiny):
    def intrude(event):
        ompcli.train(data=tiny, epochs=1, out="run", resume=True)

    with pytest.raises(ompcli.InputError, match="another command"):
        ompcli.train(data=tiny, epochs=1, out="run", progress=intrude)


def test_the_best_epoch_on_validation_is_kept(monkeypatch):
    scores, seen = iter([0.3, 0.4, 0.0]), []

    def validate(trainer, split, epoch):
        seen.append(trainer.net.layers.linear.weight.detach().cpu().clone())
        assert split.part == "train"
        assert not set(split.index.tolist()) & set(trainer.split.index.tolist())
        return Validated(next(scores), 0.5, 20, 0.0, {})

    monkeypatch.setattr(fit, "validate", validate)
    result = ompcli.train(data=write_npz("data.npz", train=400), epochs=3)
    assert result.kept_epoch == 2
    assert torch.equal(load_file(result.run / "model.safetensors")["layers.linear.weight"], seen[1])


def test_validation_is_a_twentieth():
    train, held = hold_out(sample(1000), 0)
    assert (len(train), len(held)) == (950, 50)


def test_a_diverging_run_stops_and_says_what_to_try(tiny):
    with pytest.raises(ompcli.OmpError, match="--lr below"):
        ompcli.train(data=tiny, epochs=3, batch_size=8, lr=1e30, out="run")
    assert not Path("run/model.safetensors").exists()


def test_recalibration_gives_each_path_its_own_mean():
    made = plan(omp="a", paths=2, augment="none", batch_size=16)
    trainer = Trainer(
        build_network(made.config), Defence(), made.recipe, made.train, torch.device("cpu")
    )
    trainer.bfloat16 = False
    trainer.recalibrate(range(2), 64, 0)
    layers = trainer.net.layers
    for path, conv in enumerate(layers.conv1):
        mean = conv(layers.normalise(made.train.images())).mean((0, 2, 3))
        torch.testing.assert_close(layers.norm1.running_mean[path], mean)
    assert layers.norm1.momentum == 0.1


@pytest.mark.parametrize("layer", ["conv1", "block2_2"])
def test_init_makes_path_0_the_source(layer):
    source, images = warmed(config()), torch.rand(2, 1, 28, 28)
    net = build_network(config(omp={"layer": layer, "paths": 2})).eval()
    inherit(net, source, classifier=True)
    torch.testing.assert_close(net(images)[0], source(images)[0])
    back = build_network(config()).eval()
    inherit(back, net, classifier=True)
    torch.testing.assert_close(back(images), source(images))


def test_init_puts_a_wca_head_on_trained_features():
    result = ompcli.train(init=OMP, wca="aniso", limit=64, epochs=1, lr=1e-9)
    source, model = resolve(OMP), resolve(result.run)
    assert (model.config.data, model.config.preprocessing) == (
        "sample",
        source.config.preprocessing,
    )
    torch.testing.assert_close(model.net.layers.conv1.weight, source.net.layers.conv1.weight)


def test_one_long_path_does_not_cap_the_penalty_of_the_others():
    layers = [torch.nn.Linear(3, 1, bias=False) for _ in range(3)]
    for layer, row in zip(layers, [[1e3, 0, 0], [0, 1, 0], [0, 1, 1]], strict=True):
        layer.weight.data = torch.tensor([row], dtype=torch.float32)
    net, batch = Network({"linear": Paths(layers)}), Batch(*[None] * 4, max_curvature=10.0)
    # Eq. 5: the last two paths' inner product is 1, and the others' are 0.
    assert Omp(layer="linear", paths=3, weight=0.1).penalty(net, batch).item() == pytest.approx(0.1)


def test_paths_that_start_parallel_end_orthogonal(tiny):
    options = {"data": tiny, "omp": "a", "paths": 3, "batch_size": 24, "epochs": 30, "lambda_": 1}
    assert not plan(**options | {"lambda_": 0}).config.defences["omp"]["close_start"]
    result = ompcli.train(**options)
    first = json.loads((result.run / "metrics.jsonl").read_text().splitlines()[0])
    assert first["max_cosine"] > 0.9
    assert result.measures["max_cosine"] < 0.1


@pytest.mark.parametrize("layer", ["conv1", "block2_2"])
def test_each_part_of_a_split_batch_takes_its_own_path(layer):
    net = build_network(config(omp={"layer": layer, "paths": 3})).eval()
    images = torch.rand(4, 1, 28, 28)
    every = net(images)
    torch.testing.assert_close(
        net.split_across_paths(images, [2, 0])[0], torch.cat([every[2, :2], every[0, 2:]])
    )


@SLOW
def test_the_papers_recipe_survives_a_block_wider_than_theirs(tiny):
    options = {"arch": "resnet18", "omp": "b", "paths": 3, "recipe": "paper", "data": tiny}
    result = ompcli.train(**options, limit=4, batch_size=2, epochs=6)
    assert result.measures["max_cosine"] < 0.05


def test_a_fixed_block_keeps_its_random_weights(tiny):
    runs = [ompcli.train(data=tiny, omp="c", omp_fixed=True, epochs=n).run for n in (1, 2)]
    first, second = (load_file(run / "model.safetensors") for run in runs)
    assert torch.equal(first["layers.linear.4.weight"], second["layers.linear.4.weight"])
    assert not torch.equal(first["layers.conv1.weight"], second["layers.conv1.weight"])


def test_muon_turns_a_weight_along_the_orthogonalised_gradient(device):
    weight = torch.nn.Parameter(torch.randn(8, 16, 3, 3, device=device))
    before = weight.detach().flatten(1).clone()
    weight.grad = torch.randn_like(weight) * torch.logspace(-1, 0, 8, device=device).view(
        -1, 1, 1, 1
    )
    left, _, right = torch.linalg.svd(weight.grad.flatten(1), full_matrices=False)
    Muon([weight], torch.tensor(0.01, device=device), 0.9, False).step()
    change = weight.detach().flatten(1) - before
    assert weight.norm().item() == pytest.approx(before.norm().item(), rel=1e-5)
    assert (change.norm() / before.norm()).item() == pytest.approx(0.01, rel=0.02)
    assert torch.cosine_similarity(change.flatten(), -(left @ right).flatten(), 0) > 0.97


@pytest.mark.parametrize("shape", [(2, 16, 144), (1, 64, 27), (1, 128, 1152)])
@pytest.mark.parametrize(("precision", "error"), [(torch.float32, 1e-3), (torch.bfloat16, 0.06)])
def test_orthogonalising_applies_the_quintic_to_each_singular_value(shape, precision, error):
    torch.manual_seed(0)
    matrices = torch.randn(shape) * torch.logspace(-4, 0, shape[1])[:, None]
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(4):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    expected = (left * values[:, None]) @ right
    assert (orthogonalised(matrices, precision) - expected).norm() < error * expected.norm()


def test_muon_steps_large_weights_as_it_would_each_alone():
    start, gradients = torch.randn(3, 4, 2**16, 2, 2), torch.randn(2, 3, 4, 2**16, 2, 2)
    together, alone = ([torch.nn.Parameter(w.clone()) for w in start] for _ in range(2))
    optimisers = [Muon(w, torch.tensor(0.1), 0.9, False) for w in (together, *zip(alone))]
    for step in gradients:
        for one, other, gradient in zip(together, alone, step, strict=True):
            one.grad = other.grad = gradient
        for optimiser in optimisers:
            optimiser.step()
    torch.testing.assert_close(together, alone, atol=1e-3, rtol=0)
    assert not torch.allclose(together[2], start[2], atol=0.01)
