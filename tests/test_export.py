import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import ompcli
from helpers import OMP, SLOW, WCA, sample, save_model
from ompcli.archs import ARCHS
from ompcli.models.logits import largest_difference
from ompcli.store.resolve import resolve, resolve_any
from ompcli.store.runtime import OnnxModule


def run(file, **feeds):
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(["logits"], {k: v.numpy() for k, v in feeds.items()})[0])


def test_a_path_holds_no_other_paths_weights(device):
    result = ompcli.export(OMP, path=3, limit=50, device=device)
    assert [file.name for file in Path().glob("[!.]*")] == ["sample-omp-c-path3.onnx"]
    assert result.provider.lower().startswith(device)
    net, images, content = resolve(OMP).net, sample(7).images(), result.file.read_bytes()
    held = [path.weight[0].detach().numpy().tobytes() in content for path in net.branch]
    assert held == [path == 3 for path in range(10)]
    assert b".py" not in content
    assert str(Path(ompcli.__file__).parent).encode() not in content
    onnx.checker.check_model(result.file)
    for count in (1, 7):
        expected = net(images[:count])[3]
        torch.testing.assert_close(
            run(result.file, images=images[:count]), expected, rtol=0, atol=1e-4
        )
    (row,) = ompcli.attack(OMP, path=3, fgsm=0, limit=50).results
    assert result.clean_accuracy == row.clean_accuracy


def test_the_ensemble_of_a_model_whose_data_is_gone():
    save_model(Path("model"), arch="vgg11", shape=(3, 28, 33), omp={"layer": "conv8", "paths": 2})
    result = ompcli.export("model", path="ensemble", out="deep/mean.onnx")
    assert (result.data, result.clean_accuracy) == (None, None)
    images = torch.rand(3, 3, 28, 33)
    expected = resolve("model").net(images).mean(0)
    torch.testing.assert_close(run("deep/mean.onnx", images=images), expected, rtol=0, atol=1e-4)


def test_the_noise_graph_is_the_slides_model(cli):
    said = cli(f"export {WCA} --noise --limit 20 --out noisy.onnx")
    assert "second input" in said.out
    layers, images, draw = resolve(WCA).net.layers, sample(5).images(), torch.randn(5, 32)
    expected = layers.linear(layers[:-1](images) + draw @ layers.noise.factor().T)  # Eq. 1
    found = run("noisy.onnx", images=images, noise=draw)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
    # As a target, the file is the same random model as its source.
    model, file = ompcli.transfer(OMP, WCA, "noisy.onnx", fgsm="8/255", limit=100).results
    assert file.noisy
    assert file.robust_accuracy == pytest.approx(model.robust_accuracy, abs=0.01)


def test_the_default_graph_of_a_random_model_is_noise_free(cli):
    assert "noise-free graph" in cli(f"export {WCA} --limit 20").out
    images = sample(5).images()
    expected = resolve(WCA).net(images)[0]
    found = run("sample-wca.onnx", images=images)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def test_a_graph_that_disagrees_is_not_written(monkeypatch):
    monkeypatch.setattr("ompcli.api.export.OnnxModule.forward", lambda _, x: torch.ones(len(x), 10))
    Path("model.onnx").write_text("the earlier file")
    with pytest.raises(ompcli.OmpError, match="differs from torch"):
        ompcli.export(OMP, out="model.onnx", limit=8, overwrite=True)
    assert Path("model.onnx").read_text() == "the earlier file"


def test_the_file_says_what_it_is_and_how_it_scored(device):
    result = ompcli.export(WCA, pgd="4/255", limit=60, device=device)
    facts = {p.key: json.loads(p.value) for p in onnx.load(result.file).metadata_props}
    assert facts["ompcli.classes"][-1] == "ankle boot"
    assert facts["ompcli.preprocessing"]["height"] == 28
    assert facts["ompcli.source"] == {"name": WCA, "sha256": resolve(WCA).weights_hash()}
    figures = facts["ompcli.figures"]
    assert (figures["eps"], figures["n"], figures["provider"]) == (4 / 255, 60, result.provider)
    assert figures["images_per_second"] > 0
    (row,) = ompcli.attack(WCA, pgd="4/255", limit=60).results
    assert figures["robust_accuracy"] == pytest.approx(row.robust_accuracy, abs=0.05)
    assert figures["robust_accuracy"] < figures["clean_accuracy"] - 0.1


def test_an_export_is_audited_as_its_source_is(cli, omp_a, monkeypatch):
    shutil.copytree(omp_a, "far/away")
    file = ompcli.export("far/away", path=2, out="shipped/model.onnx", limit=8).file
    assert str(Path.cwd()).encode() not in file.read_bytes()
    options = {"audit": "8/255", "limit": 20}
    (own,) = ompcli.attack(omp_a, path=2, **options).results
    (converted,) = ompcli.attack(file, **options).results
    assert (converted.attack, converted.source) == ("audit", None)
    assert converted.robust_accuracy == own.robust_accuracy
    # Where the conversion fails, the source stands in while it is at hand.
    monkeypatch.setattr("onnx2pytorch.ConvertModel.forward", None)
    (through,) = ompcli.attack(file, **options).results
    assert (through.attack, through.model, through.source_path) == ("black-box", str(file), 2)
    assert through.robust_accuracy == own.robust_accuracy
    shutil.rmtree("far")
    assert "no gradients" in cli("attack --pgd 8/255", file).err
    (alone,) = ompcli.attack(file, audit="64/255", limit=4).results
    assert (alone.attack, alone.source, alone.robust_accuracy) == ("black-box", None, 0)
    assert alone.stages["Square"] == 4 * alone.clean_accuracy > 0


FAST = ("vgg11", "resnet20")


@pytest.mark.parametrize(
    "arch", [arch if arch in FAST else pytest.param(arch, marks=SLOW) for arch in ARCHS]
)
def test_an_exported_path_is_the_plain_network(arch, device):
    save_model(Path("plain"), arch=arch)
    save_model(Path("omp"), arch=arch, omp={"layer": ARCHS[arch].middle, "paths": 3})
    plain, path = ompcli.export("plain", device=device), ompcli.export("omp", path=2, device=device)
    assert path.bytes == pytest.approx(plain.bytes, rel=0.01)
    graphs = [onnx.load(result.file).graph for result in (plain, path)]
    assert [n.op_type for n in graphs[0].node] == [n.op_type for n in graphs[1].node]
    for images in (torch.rand(1, 1, 28, 28), torch.rand(7, 1, 28, 28)):
        expected = resolve("omp").net(images)[2]
        assert (run(path.file, images=images) - expected).abs().max() < 1e-4 * expected.abs().max()


def test_a_network_that_torch_cannot_export_gets_one_line(cli):
    Path("net.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x.flatten(1)[:, :10] * (1 if x.sum() > 0 else -1)\n"
    )
    status, _, err = cli("export net.py:Net --data sample --limit 4")
    assert (status, err.count("\n")) == (2, 1)
    assert "torch cannot export" in err


MASKED = """
import torch
class Net(torch.nn.Module):
    def forward(self, x):  # The nearest of three greys, and a class that is switched off.
        logits = -100 * (x.mean((1, 2, 3))[:, None] - torch.tensor([30, 120, 210, 0]) / 255) ** 2
        return logits.masked_fill(torch.arange(4) == 3, -torch.inf)
"""


def test_labels_and_class_names_with_a_class_that_is_switched_off(cli, tiny, monkeypatch):
    Path("net.py").write_text(MASKED)
    Path("names.txt").write_text("dark\ngrey\nlight\noff\n")
    with np.load(tiny) as arrays:
        np.save("x.npy", arrays["x_train"]), np.save("y.npy", arrays["y_train"])
    seen, forward = [], OnnxModule.forward
    monkeypatch.setattr(OnnxModule, "forward", lambda it, x: seen.append(len(x)) or forward(it, x))
    result = cli("export net.py:Net --data x.npy --labels y.npy --classes names.txt --json").json
    # The greys lie 90/255 apart, so no image can fall.
    assert (result["n"], result["clean_accuracy"], result["robust_accuracy"]) == (48, 1, 1)
    assert result["max_difference"] < 1e-5
    assert seen.count(48) == 2  # The clean images, and the adversarial ones.
    assert resolve_any(result["file"]).config.classes == ("dark", "grey", "light", "off")
    assert run(result["file"], images=torch.rand(2, 1, 28, 28))[:, 3].isneginf().all()


@pytest.mark.parametrize("mask", [-torch.inf, -1e4, -1e9])
def test_a_masked_class_hides_no_difference(mask):
    logits = torch.tensor([[4.0, 1.0, mask], [-2.0, 0.0, mask]])
    assert largest_difference(logits, logits + torch.tensor([0, 1, 0])) == 0.25
    assert not largest_difference(logits, logits.clamp_min(-5)) < 0.9
